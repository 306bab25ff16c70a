"""Holds the docs and the layout to the code."""

import ast
import re
from pathlib import Path

import pytest

from sapwood.config.load import from_arguments
from sapwood.config.reference import markdown

ROOT = Path(__file__).parents[1]
LAYERS = ["functional", "trees", "config", "runtime", "data", "models", "engine", "rewards", "methods", "inference"]
LAYERS += ["training", "exporting", "report", "api", "cli"]


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == markdown()
    assert "| None" not in markdown()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    paths = [*ROOT.glob(f"src/sapwood/{layer}/**/*.py"), *ROOT.glob(f"src/sapwood/{layer}.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [f"{node.module}.{node.names[0].name}" for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {module.split(".")[1] for module in modules if module.startswith("sapwood.")}
    assert paths and not used & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_example_settings_are_valid(path):
    assert from_arguments([str(path)]).method.name
