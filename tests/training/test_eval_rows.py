"""Each eval row's figures, which a run keeps for the verdict."""

from dataclasses import astuple

import pytest
import torch

from sapwood.config.inference import eval_config
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.evaluation.evaluate import evaluate
from sapwood.evaluation.figures import JUDGED, means
from sapwood.report.history import History
from sapwood.report.verdict import verdict
from sapwood.training.evals import Evals
from sapwood.training.events import Callback
from tests.support import plain, steps
from tests.support.launch import train_on
from tests.support.runs import PPO
from tests.support.tiny import make_model

PAIRS = steps.pairs(7, start=20)
EVAL = {"data": {"eval": PAIRS}, "train": {"steps": 2, "micro_batch_tokens": 90}}
SCORED = [
    {"prompt": f"Say {i}", "completion": " red" * (1 + j), "score": j % 2} for i in range(4) for j in range(2 + i)
]


def kept(run):
    evals = Evals(run.output / "evals")
    return {step: evals.read(step) for step in evals.steps()}


@pytest.mark.parametrize(
    ("layer", "judged"),
    [
        ({"method": "sft", "eval": {"metrics": "f1"}, "rollout": {"max_new_tokens": 2}}, "f1"),
        ({"method": "sft"}, "loss"),
        ({"method": "orpo"}, "reward_accuracy"),
        ({"method": "reward"}, "reward_accuracy"),
        ({"method": "kto"}, "balanced_accuracy"),
        ({"method": "pairwise_opmd", "data": {"train": SCORED, "eval": SCORED}}, "ranking_accuracy"),
        (PPO, "reward"),
    ],
)
def test_the_rows_give_the_lines_means(layer, judged, train, monkeypatch):
    monkeypatch.setattr("sapwood.training.batches.EVAL_BATCH", 3)
    run = train(EVAL, layer)
    for line in (run.metrics[0], run.metrics[-1]):
        found = means(kept(run)[line["step"]].rows)
        found.pop("perplexity", None)
        assert found == pytest.approx({name: line[f"eval_{name}"] for name in found}, rel=1e-5, abs=1e-6)
        assert next(name for name in JUDGED if f"eval_{name}" in line) == judged
        assert {name for name in JUDGED if f"eval_{name}" in line} <= found.keys()


def test_each_row_has_its_own_figures_on_any_number_of_processes(train, tiny_model, tmp_path):
    layers = {"method": "dpo", "model": tiny_model, "data": steps.pairs(10), "log": {"samples": 0}}, EVAL
    layers += ({"train": {"batch_size": 4, "learning_rate": 1e-3}},)
    alone, together = train(*layers), train_on(2, steps.settings(*layers, {"output": str(tmp_path / "two")}))
    examples = prepare_data(Config(method="dpo", model=tiny_model, data=PAIRS)).train
    with torch.no_grad():
        sums = [
            each.sum().item() for each in plain.token_logps(make_model(), plain.branches_of(e.tree for e in examples))
        ]
    for run in (alone, together):
        found = [row[f"logprob_{side}"][0] for row in kept(run)[0].rows for side in ("chosen", "rejected")]
        assert found == pytest.approx(sums, rel=1e-5)
    margins = [[row["reward_margin"][0] for row in kept(run)[2].rows] for run in (alone, together)]
    assert margins[0] == pytest.approx(margins[1], abs=1e-3) and kept(alone)[2].key == kept(together)[2].key


@pytest.mark.parametrize("method", ["dpo", "grpo", "sft"])
def test_copies_of_a_prompt_are_no_further_evidence(method, train, tiny_model, tmp_path):
    def row(prompt, copy):
        completions = {"dpo": {"chosen": " red", "rejected": " cat"}, "sft": {"completion": " red" * (1 + copy)}}
        return {"prompt": f"Say {prompt}", **completions.get(method, {})}

    layer = {"method": method, "data": {"train": [row(9, 0), row(8, 0)]}, "train": {"steps": 1, "batch_size": 2}}
    layer["data"]["eval"] = steps.write_rows(tmp_path / "eval.jsonl", [row(p, c) for c in range(4) for p in range(3)])
    if method != "dpo":
        (tmp_path / "r.py").write_text("def f(completion_ids):\n    return [sum(ids) % 5 for ids in completion_ids]\n")
        layer |= {"reward": f"{tmp_path}/r.py:f", "rollout": {"max_new_tokens": 2}}
    run = train(layer, {"data": {"train": steps.write_rows(tmp_path / "train.jsonl", layer["data"]["train"])}})
    assert kept(run)[1].groups == [0, 1, 2] * 4
    assert "on 12 rows (which count as 3, " in verdict(History.read(run.output)).detail
    settings = eval_config([str(run.output / "config.yaml"), f"model={run.output}", f"eval.baseline={tiny_model}"])
    assert evaluate(settings, Callback()).judged[1].groups == 3


def test_a_resume_and_a_fork_keep_them(train):
    layers = EVAL, {"train": {"steps": 4, "eval_every": 1, "checkpoint_every": 2}}
    whole = train(*layers, output="whole")
    train(*layers, callbacks=[lambda line: line["step"] == 1])
    fork = train(*layers, {"train": {"from": whole.output / "checkpoints/step-00000002"}}, output="fork")
    assert kept(train(*layers)) == kept(fork) == kept(whole) and list(kept(whole)) == [0, 1, 2, 3, 4]


def test_kto_gains_nothing_by_making_every_completion_likelier(train, capsys):
    rows = [{"prompt": f"Say {i}", "completion": " red cat", "label": i % 8 > 0} for i in range(72)]
    run = train({"method": "kto", "data": {"train": rows[:32], "eval": rows[32:]}})
    assert (run.metrics[-1]["eval_reward_accuracy"], run.metrics[-1]["eval_balanced_accuracy"]) == pytest.approx(
        (7 / 8, 0.5)
    )
    assert "improved" not in capsys.readouterr().err
    good = train({"method": "kto", "data": {"train": rows[:8], "eval": rows[33:40] + rows[41:48]}}, output="good")
    said = capsys.readouterr().err
    assert good.metrics[-1]["eval_reward_accuracy"] == 1 and "improved" not in said and said.count("same label") == 2


@pytest.mark.parametrize(("method", "name"), [("kto", "balanced_accuracy"), ("dpo", "relative_accuracy")])
def test_eval_against_the_start_agrees_with_the_verdict(method, name, train, tiny_model, tmp_path):
    labelled = [{"prompt": f"Say {i}", "completion": " red" * (1 + i % 4), "label": i % 3 > 0} for i in range(15)]
    rows = labelled if method == "kto" else PAIRS
    files = {"train": tmp_path / "train.jsonl", "eval": tmp_path / "eval.jsonl"}
    steps.write_rows(files["train"], rows[:6]), steps.write_rows(files["eval"], rows)
    run = train({"method": method, "data": files})
    ours = verdict(History.read(run.output)).changes[0].difference
    settings = eval_config([str(run.output / "config.yaml"), f"model={run.output}", f"eval.baseline={tiny_model}"])
    metric, theirs = evaluate(settings, Callback()).judged
    assert metric == name and astuple(theirs) == pytest.approx(astuple(ours), abs=1e-6)
