"""Runs the examples, and holds the commands and settings in the docs to the code."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import typer

import sapwood
from sapwood.cli import app
from sapwood.config.inference import doctor_config, eval_config, generate_config
from sapwood.config.load import from_arguments, read_file
from sapwood.config.methods import METHODS
from sapwood.config.overrides import merge
from sapwood.config.plan import plan_config
from sapwood.config.root import Config
from sapwood.config.serve import serve_config
from sapwood.config.sweep import combinations, settings_with_sweep, split_axes
from sapwood.samples import sample_path
from tests.support.pages import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
LATENT = ("latent_sft", "vlpo")  # theirs need a vision model, and run in tests/latent
EXAMPLES = [
    path for path in sorted(ROOT.glob("examples/*.yaml")) if from_arguments([str(path)]).method.name not in LATENT
]


def train_config(arguments):
    """The last of a sweep's, which are all checked."""
    return combinations(*split_axes([settings_with_sweep(arguments)]))[-1].config


READERS = {"train": train_config, "doctor": doctor_config, "eval": eval_config, "generate": generate_config}
READERS |= {"plan": plan_config, "serve": serve_config}


def test_every_method_has_an_example():
    assert {from_arguments([str(path)]).method.name for path in ROOT.glob("examples/**/*.yaml")} == set(METHODS)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_trains(path, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = read_file(path)
    small = {"model": tiny_model, "output": tmp_path / "run", "log": {"samples": 0}}
    small |= {"data": {"limit": 4, "eval": {"path": settings["data"]["eval"], "rows": 2}}}
    small |= {"train": {"steps": 1, "batch_size": 2, "checkpoint_every": None}}
    small |= {"method": {"teacher": tiny_model}} if path.stem == "distill" else {}
    run = sapwood.train(merge(settings, small | ({"rollout": {"max_new_tokens": 3}} if "rollout" in settings else {})))
    assert [line["step"] for line in run.metrics] == [0, 1, 1] and math.isfinite(run.metrics[1]["loss"])
    assert (run.output / "report.html").is_file()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_valid_and_says_that_it_has_not_run(path):
    assert from_arguments([str(path)]).parallel.shard == 8 and path.read_text().startswith("# NOT RUN")


def test_the_samples_hold_out_other_rows_and_the_sums_are_right():
    def rows(name):
        return [json.loads(line) for line in sample_path(name).read_text(encoding="utf-8").splitlines()]

    for name, key in (("pairs", "prompt"), ("sums", "question")):
        assert not {str(row[key]) for row in rows(name)} & {str(row[key]) for row in rows(f"{name}-held-out")}
    for row in rows("sums") + rows("sums-held-out"):
        assert sum(map(int, re.findall(r"\d+", row["question"]))) == int(row["answer"])
    with pytest.raises(sapwood.SapwoodError, match="Did you mean 'sample:pairs'"):
        sample_path("pair")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_in_a_page_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (stand_in := tmp_path / "run.yaml").write_text("{method: dpo, model: org/model, data: pairs.jsonl}")
    text, group = page.read_text(encoding="utf-8"), typer.main.get_command(app)
    for name, *arguments in commands(text):
        parsed = group.commands[name].make_context(name, arguments).params
        if (settings := list(parsed.get("settings") or ())) and not parsed.get("show_help"):
            if settings[0].endswith(".yaml") and not settings[0].startswith("examples/"):
                settings[0] = str(stand_in)  # for the reader's own file
            config = READERS.get(name, from_arguments)(settings)
            assert name != "train" or config.method, settings
    assert set(re.findall(r"`sapwood ([a-z]+)", text)) <= set(group.commands)
    for name in re.findall(r"\bsample:([a-z-]+)", text):
        sample_path(name)
    for path in re.findall(r"\bexamples/[\w/-]+\.\w+", text):
        assert Path(path).is_file(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_settings_that_a_page_names_exist(page):
    known = {key for method in METHODS for key in Config.known_keys(method)} | {"eval.baseline", "eval.ablations"}
    leaves = {key for key in known if not any(other.startswith(f"{key}.") for other in known)}
    text = page.read_text(encoding="utf-8")
    if page.name == "coming-from.md":  # only the last column is ours
        text = re.sub(r"^\|.*\|(?=[^|]*\|$)", "", text, flags=re.MULTILINE)
    sections = "|".join(key for key in Config.model_fields if f"{key}." in str(known))
    for code in re.findall(r"`([^`\n]+)`", text):
        for key in re.findall(rf"(?:^| )((?:{sections})(?:\.[a-z_0-9]+)+)(?=[= ]|$)", code):
            is_file = re.search(r"\.(jsonl?|yaml|py|csv|txt|log|safetensors|parquet|gguf)$", key)
            assert is_file or key in known or any(key.startswith(f"{leaf}.") for leaf in leaves), key


@pytest.mark.parametrize("name", ["client_rl", "client_preference"])
def test_the_loops_on_the_client_run(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, tiny_model, "2"])
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert sapwood.TrainingClient.load(f"runs/{name.replace('_', '-')}").step == 2


def test_the_python_page_runs(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    for block in blocks:
        exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model), {})
    assert len(list(tmp_path.glob("runs/*/model"))) >= 3
