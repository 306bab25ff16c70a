import json
import os

import pytest

from sapwood import SapwoodError
from sapwood.engine.scorer import Scorer
from sapwood.report import page
from sapwood.training.loop import Trainer
from tests.support import runs, steps
from tests.support.folders import Page

QUICK = {"train": {"steps": 2, "batch_size": 2}, "data": {"eval": steps.pairs(3, start=20)}}


def test_a_sweep_trains_each_combination_as_it_would_alone_and_resumes(train, tmp_path, cache, monkeypatch, capsys):
    rates = {"train": {"learning_rate": [1e-3, 1e-2]}}

    def interrupt(line):
        if line["step"] == 1 and line["learning_rate"] == 1e-2:
            os.kill(os.getpid(), 2)

    with pytest.raises(KeyboardInterrupt):
        train(QUICK, rates, callbacks=[interrupt])
    assert "Step 1 of 2" in Page(tmp_path / "run/report.html").text
    seen = []
    monkeypatch.setattr(Scorer, "sums", lambda self, trees: 1 / 0 if trees else [])  # the reference's are all cached
    sweep = train(QUICK, rates, callbacks=[seen.append])
    assert [line["step"] for line in seen] == [2, 2] and len(list(cache.glob("scores/*"))) == 1
    names = ["learning_rate=0.001", "learning_rate=0.01"]
    assert sweep.output == tmp_path / "run" and sorted(each.output.name for each in sweep.runs) == names
    assert json.loads((sweep.output / "sweep.json").read_text())[names[1]] == {"train.learning_rate": "0.01"}
    said = capsys.readouterr().err
    assert "train.learning_rate  Eval reward accuracy" in said and said.endswith(f"{sweep.output}/report.html\n")
    written = (sweep.output / "report.html").read_bytes()
    assert page.report([sweep.output], None).read_bytes() == written
    resumed = next(each for each in sweep.runs if each.output.name == names[1])
    runs.assert_same(resumed, train(QUICK, {"train": {"learning_rate": 1e-2}}, output="alone"))
    with pytest.raises(SapwoodError, match="is a sweep"):
        train({"model": str(sweep.output)}, output="next")
    with pytest.raises(SapwoodError, match="alone holds a single run"):
        train(QUICK, rates, output="alone")
    with pytest.raises(SapwoodError, match=r"learning_rate=0.001: .* Changed: method.beta"):
        train(QUICK, {"train": {"learning_rate": [0.5, 1e-3]}, "method": {"beta": 1}})
    assert len(list(sweep.output.glob("*/status.json"))) == 2


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_system_prompts_are_ranked_by_the_answers_though_their_tokens_differ(method, train, tmp_path, capsys):
    rows = steps.questions(6)
    asked = {"method": method, "data": {"train": rows[:2], "eval": rows[2:4]}, "reward": steps.varied}
    asked |= {"rollout": {"max_new_tokens": 2}, "train": {"steps": 1}}
    sweep = train(asked, {"sweep": {"data.system": ["Be brief.", "Say it all."]}})
    assert "By eval reward on the same 2 rows" in capsys.readouterr().err
    other = train(asked, {"data": {"eval": rows[4:]}}, output="other")
    assert "different eval rows" in Page(page.report([sweep.output, other.output], tmp_path / "all.html")).text


@pytest.mark.parametrize(
    ("swept", "words"),
    [
        ({"data": [steps.pairs(2), "nothing.jsonl"]}, "data=nothing.jsonl: .*nothing.jsonl"),
        ({"data.max_length": [512, 4]}, "max_length=4: .*No usable row"),
        ({"method.reference": [None, "./nothing"]}, "nothing does not exist"),
        ({"method.loss": [None, "nothing.py:f"]}, "cannot read"),
        ({"method": ["grpo"], "reward": ["length", "nothing.py:f"]}, "cannot read"),
        ({"train.schedule": ["linear", "reduce_lr_on_plateau"]}, "eval"),
    ],
)
def test_every_combination_is_checked_before_the_first_trains(swept, words, tiny_model, tmp_path):
    import sapwood

    settings = {"method": "dpo", "model": tiny_model, "data": steps.pairs(2), "output": tmp_path / "all"}
    with pytest.raises(SapwoodError, match=words):
        sapwood.train(settings | {"sweep": swept})
    assert not (tmp_path / "all").exists()


def test_a_run_that_fails_does_not_stop_the_others(train, tmp_path, monkeypatch):
    train_step = Trainer.train_step

    def short_of_memory(trainer, step):
        if trainer.config.train.batch_size == 3:
            raise MemoryError
        train_step(trainer, step)

    monkeypatch.setattr(Trainer, "train_step", short_of_memory)
    with pytest.raises(SapwoodError, match=r"1 of the sweep's 2 runs failed.* In batch_size=3: The device ran out"):
        train({"method": "sft", "train": {"steps": 1, "batch_size": [3, 2]}})
    assert (tmp_path / "run/batch_size=2/model").is_dir() and (tmp_path / "run/report.html").is_file()


def test_runs_between_which_a_file_was_edited_are_not_taken_to_differ_only_in_their_settings(train, tmp_path, capsys):
    def sweep(rates, scale=1, first=0, **more):
        (code := tmp_path / "own.py").write_text(f"def size(completions): return [{scale}] * len(completions)")
        rows = steps.write_rows(tmp_path / "rows.jsonl", steps.questions(6)[first : first + 2])
        given = {"method": "grpo", "data": {"train": rows, "eval": steps.questions(2)}, "reward": f"{code}:size"}
        train(given, {"rollout": {"max_new_tokens": 1}, "train": {"steps": 1, "learning_rate": rates}}, **more)
        return " ".join(capsys.readouterr().err.split())

    assert "edited" not in sweep([1e-3, 2e-3])
    assert "training rows differ too" in sweep([3e-3], first=2)
    assert "cannot be ranked. The reward's code was edited" in sweep([4e-3], scale=10)
