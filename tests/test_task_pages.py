"""Runs the commands of the task pages, in order, on a tiny model and a few rows."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import sapwood
from sapwood.cli import main
from tests.support import steps
from tests.support.pages import commands

DOCS, EXAMPLES = (Path(__file__).parents[1] / name for name in ("docs", "examples"))
MODELS = re.compile(r"(HuggingFaceTB|meta-llama|ibm-granite)/[\w.-]+")
PAGES = ["fine-tune", "preference-tuning", "rl-with-your-reward", "sweeps", "qlora", "ollama"]
PAGES += ["agents", "distillation", "best-of-n", "judges", "coming-from"]
SHORT = ["rollout.max_new_tokens=3"]
SMALL = {"train": ["data.limit=10", "train.steps=1", "train.batch_size=2", "log.samples=0"]}
SMALL |= {"eval": ["data.limit=2", *SHORT], "generate": SHORT}


@pytest.mark.parametrize("name", PAGES)
def test_a_task_pages_commands_work(name, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / f"{name}.md").read_text(encoding="utf-8")
    assert re.search(r"```.*\n(\w+)", text)[1] == "sapwood"
    steps.write_rows(Path("chats.jsonl"), steps.questions(4))  # for the reader's own files
    Path("faq.csv").write_text("question,answer\nWhy?,Because.\nWhen?,Now.\n")
    for code, file in re.findall(r"^```\w+\n(# ([\w.-]+)\n.*?)^```", text, re.MULTILINE | re.DOTALL):
        Path(file).write_text(code)
    Path("examples").mkdir()
    for file in (*EXAMPLES.glob("*.yaml"), *EXAMPLES.glob("*.py")):
        Path("examples", file.name).write_text(MODELS.sub(tiny_model, file.read_text(encoding="utf-8")), "utf-8")
    for line in re.findall(r"^python (examples/.*)", text, re.MULTILINE):
        monkeypatch.setattr(sys, "argv", line.split())
        runpy.run_path(sys.argv[0], run_name="__main__")
    for index, (command, *arguments) in enumerate(commands(MODELS.sub(tiny_model, text))):
        arguments = [re.sub(r"^data\.eval=(.*)", r"data.eval={path: '\1', rows: 2}", each) for each in arguments]
        small = SMALL.get(command, []) + SHORT * any(each.startswith("rollout.") for each in arguments)
        small += ["data.score_threshold=-1"] * ("data=samples.jsonl" in arguments)  # a random model is never right
        if command == "train" and " output=" not in " ".join(arguments):  # the default is named after the model
            small.append(f"output=runs/{index}")
        monkeypatch.setattr(sys, "argv", ["sapwood", command, *arguments, *small])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == 0, (arguments, capsys.readouterr().err)
    for path in re.findall(r"`(runs/[^`]+)`", text):
        assert Path(path).exists(), path


def test_the_rows_that_the_pages_show_are_read_whole(tiny_model):
    text = "".join((DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("data", *PAGES))
    rows = [
        json.loads(line) for block in re.findall(r"```jsonl\n(.*?)```", text, re.DOTALL) for line in block.splitlines()
    ]
    assert len(rows) > 10
    for row in rows:
        assert [line["status"] for line in sapwood.inspect({"model": tiny_model, "data": [row]})] == ["ok"], row
