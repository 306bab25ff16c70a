"""Holds the docs and the layout to the code."""

import ast
import re
from pathlib import Path

import pytest

from sapwood.config.load import from_arguments
from sapwood.config.methods import METHODS
from sapwood.config.reference import markdown

ROOT = Path(__file__).parents[1]
LAYERS = ["functional", "trees", "config", "runtime", "hub", "distributed", "data", "models", "engine", "sampling"]
LAYERS += ["rewards", "serving", "client", "episodes", "methods", "evaluation", "training", "exporting", "report"]
LAYERS += ["sweep", "api", "cli"]


def nodes_of(layer):
    paths = [*ROOT.glob(f"src/sapwood/{layer}/**/*.py"), *ROOT.glob(f"src/sapwood/{layer}.py")]
    assert paths
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def imports_of(layer):
    """Each imported name, with its module before it."""
    imports = [node for node in nodes_of(layer) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for node in imports for each in node.names}


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == markdown()
    assert "| None" not in markdown()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    used = {name.split(".")[1] for name in imports_of(layer) if name.startswith("sapwood.")}
    assert not used & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_every_package_has_its_place_in_that_order():
    assert {path.parent.name for path in ROOT.glob("src/sapwood/*/__init__.py")} <= {*LAYERS, "samples"}


def test_methods_know_nothing_of_ranks_or_of_packing():
    forbidden = (
        "sapwood.distributed",
        "torch.distributed",
        "sapwood.trees.packing.deal",
        "sapwood.trees.packing.group",
    )
    assert not [name for name in imports_of("methods") if name.startswith(forbidden)]
    attributes = {node.attr for node in nodes_of("methods") if isinstance(node, ast.Attribute)}
    assert not attributes & {"processes", "_processes", "parallel", "distributed", "fsdp", "micro_batch_tokens"}


@pytest.mark.parametrize("layer", ["client", "training"])
def test_the_loop_and_the_client_know_no_method(layer):
    allowed = ("sapwood.methods.base.", "sapwood.methods.build_method", "sapwood.config.methods.METHODS")
    of_methods = [name for name in imports_of(layer) if re.match(r"sapwood\.(config\.)?(methods|latent)\b", name)]
    assert all(name.startswith(allowed) for name in of_methods)
    texts = {node.value for node in nodes_of(layer) if isinstance(node, ast.Constant)}
    assert not texts & METHODS.keys()


def test_tests_share_code_only_through_the_support_package():
    shared = re.compile(r"^\s*from (tests[\w.]*) import", re.MULTILINE)
    for path in ROOT.glob("tests/**/*.py"):
        assert all(name.startswith("tests.support") for name in shared.findall(path.read_text(encoding="utf-8"))), path


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_example_settings_are_valid(path):
    assert from_arguments([str(path)]).method.name
