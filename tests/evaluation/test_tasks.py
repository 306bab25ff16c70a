import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import steps
from tests.support.tiny import make_model, make_tokenizer, save_model

manager = pytest.importorskip("lm_eval.tasks")

ROWS = [{"q": f"Colour {i}:", "choices": ["red", "cat", "tan"], "gold": i % 3} for i in range(7)]


@torch.no_grad()
def is_right(model, row):
    prompt, sums = make_tokenizer().encode(row["q"]), []
    for choice in row["choices"]:
        ids = torch.tensor(make_tokenizer().encode(f"{row['q']} {choice}"))
        logp = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        sums.append(logp[len(prompt) - 1 :].sum())
    return float(torch.stack(sums).argmax() == row["gold"])


def test_a_task_file_gives_the_figures_of_a_plain_forward_pass(sapwood, tmp_path, monkeypatch):
    own = partial(manager.TaskManager, include_path=tmp_path / "tasks", include_defaults=False)
    monkeypatch.setattr(manager, "TaskManager", own)  # in place of the built-in tasks, whose data is not here
    Path("tasks").mkdir()
    files = {"data_files": {"test": steps.write_rows(tmp_path / "rows.jsonl", ROWS)}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    choice = {"task": "pick", "output_type": "multiple_choice", "doc_to_text": "q", "doc_to_choice": "choices"}
    choice |= {"doc_to_target": "gold", "metric_list": [{"metric": "acc"}]}
    text = {"task": "read", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
    group = {"group": "all", "task": [common | choice], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/group.yaml").write_text(yaml.dump(group))
    Path("text.yml").write_text(yaml.dump(common | text | {"metric_list": [{"metric": "bits_per_byte"}]}))
    options = ["eval.tasks=all,text.yml", "data.limit=6", f"eval.baseline={save_model(tmp_path / 'b', seed=1)}"]
    lines = sapwood("eval", *options, "--json", "--summary", "summary.json").lines
    metrics = json.loads(Path("summary.json").read_text())["metrics"]
    ours, theirs = ([is_right(make_model(seed=seed), row) for row in ROWS[:6]] for seed in (0, 1))
    picks = [line for line in lines if "acc/all" in line]
    assert ([line["acc/all"] for line in picks], [line["baseline"]["acc/all"] for line in picks]) == (ours, theirs)
    assert metrics["acc/all"]["difference"]["value"] == pytest.approx((sum(ours) - sum(theirs)) / 6)
    assert all(map(math.isfinite, metrics["acc/all"]["model"]["interval"]))
    assert (
        metrics["bits_per_byte/read"]["model"]["value"] > 1 and not metrics["bits_per_byte/read"]["model"]["interval"]
    )
    assert "neither a task" in sapwood("eval", "eval.tasks=nothing").err
