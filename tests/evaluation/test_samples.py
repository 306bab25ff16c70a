"""`sapwood generate` with `n`, a reward and a file."""

import json
from pathlib import Path

import pytest
from filelock import FileLock

import sapwood as api
from sapwood.evaluation import grading
from tests.support import steps
from tests.support.stock import assistant, greedy, user
from tests.support.tiny import save_model
from tests.support.tiny_vision import folder_of, picture

BEST_OF_3 = ["data=rows.jsonl", "n=3", "reward=own.py:size", "rollout.max_new_tokens=6"]
REWARD = """
from pathlib import Path

def size(completions, answer):
    if Path("broken").exists() and "6" in answer:
        raise OSError("gone")
    return [len(completion[0]["content"].encode()) % 4 for completion in completions]
"""


@pytest.fixture(autouse=True)
def files(sapwood):
    rows = steps.questions(4)
    steps.write_rows(Path("rows.jsonl"), [rows[0], {"question": "x" * 2000, "answer": "1"}, *rows[1:]])
    Path("own.py").write_text(REWARD)


def read(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def test_a_line_has_every_sample_with_its_prompt_and_score_and_trains_as_it_is(sapwood):
    outcome = sapwood("generate", *BEST_OF_3, "system=Hi", "output=out/samples.jsonl", "--json")
    lines = outcome.lines
    assert lines == read("out/samples.jsonl") and [line["row"] for line in lines] == [1, 2, 3, 4, 5]
    assert (lines[1]["text"], lines[1]["finish"]) == (None, "dropped") and "The mean score is" in outcome.err
    alone = sapwood("generate", "data=rows.jsonl", "system=Hi", "rollout.temperature=1", BEST_OF_3[-1], "--json").lines
    for line, row, first in zip([lines[0], *lines[2:]], steps.questions(4), [alone[0], *alone[2:]], strict=True):
        texts = [completion[0]["content"] for completion in line["completions"]]
        assert line["prompt"] == [{"role": "system", "content": "Hi"}, user(row["question"])]
        assert len(set(texts)) == 3 and texts[0] == first["text"]
        assert line["scores"] == [len(text.encode()) % 4 for text in texts]
        assert line["text"] == texts[line["scores"].index(max(line["scores"]))]
    for method in ("sft", "dpo", "kto", "opmd"):
        trained = sapwood("train", f"method={method}", "data=out/samples.jsonl", "train.steps=1", f"output={method}")
        assert trained.status == 0 and "not read" not in trained.err, trained.err
        assert read(f"{method}/metrics.jsonl")[0]["grad_norm"] > 0


def test_it_goes_on_after_a_kill_at_any_byte(sapwood, monkeypatch):
    monkeypatch.setattr(grading, "ROWS_AT_ONCE", 3)
    assert sapwood("generate", *BEST_OF_3, "output=whole.jsonl")[:2] == (0, "")
    whole, path = Path("whole.jsonl").read_bytes(), Path("parts.jsonl")
    Path("broken").touch()
    assert sapwood("generate", *BEST_OF_3, "output=parts.jsonl").status == 2 and len(read(path)) == 4
    Path("broken").unlink()
    for length in (None, 5, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 30, len(whole)):
        path.write_bytes(whole[:length] if length else path.read_bytes())
        outcome = sapwood("generate", *BEST_OF_3, "output=parts.jsonl", "rollout.cache_tokens=99", "--json")
        assert path.read_bytes() == whole and outcome.lines == read(path)
    assert "5 of 5 rows already" in outcome.err


def test_a_file_of_other_samples_is_never_overwritten(sapwood, tmp_path):
    sapwood("generate", *BEST_OF_3, "data.limit=1", "output=out.jsonl")
    before, other = Path("out.jsonl").read_bytes(), f"model={save_model(tmp_path / 'other', seed=1)}"
    for change in ("n=2", "train.seed=1", "system=Hi", "reward=length", "rollout.top_k=9", other, "output=rows.jsonl"):
        outcome = sapwood("generate", *BEST_OF_3, "output=out.jsonl", change)
        assert outcome.status == 2 and "line 1: it was not written with this" in outcome.err
    with FileLock(".out.jsonl.lock"):
        assert "Another process" in sapwood("generate", *BEST_OF_3, "output=out.jsonl").err
    assert Path("out.jsonl").read_bytes() == before
    assert len(sapwood("generate", *BEST_OF_3, "output=out.jsonl", "--json").lines) == 5


def test_a_typed_prompt_takes_n_and_rewards_too(sapwood, tiny_model):
    settings = {"model": {"name": tiny_model, "precision": "fp32"}, "prompt": "Hi", "rollout.max_new_tokens": 6}
    (line,) = api.generate(settings | {"reward": ["length", lambda completions: [None]]})
    assert (line["text"], line["prompt"]) == (greedy([user("Hi")]), [user("Hi")])
    assert (line["scores"], line["score_parts"]) == ([-6], {"length": [-6], "lambda": [None]})
    out = sapwood("generate", "n=2", "reward=length", BEST_OF_3[-1], piped="Hi").out
    assert "--- row 1, sample 2 (length, score -6.0)" in out


def test_a_started_answer_is_written_whole_and_a_file_of_samples_can_be_asked_again(sapwood):
    steps.write_rows(Path("rows.jsonl"), [{"prompt": [user("A"), assistant("So")]}, {"prompt": [user("B")]}])
    first, _ = sapwood("generate", "data=rows.jsonl", "n=2", BEST_OF_3[-1], "output=out.jsonl", "--json").lines
    assert first["prompt"] == [user("A")] and first["completions"][0] == [assistant("So" + first["text"])]
    again = sapwood("generate", "data=out.jsonl", BEST_OF_3[-1], "--json").lines
    assert [line["text"] for line in again] == [greedy([user("A")]), greedy([user("B")])]


def test_a_line_keeps_its_images_wherever_it_is_written(sapwood):
    picture(0).save("oak.png")
    steps.write_rows(Path("rows.jsonl"), [{"question": "What?", "image": "oak.png"}])
    model, options = f"model={folder_of('idefics3')}", [BEST_OF_3[-1], "output=out/samples.jsonl"]
    assert sapwood("generate", model, "data=rows.jsonl", *options).status == 0
    (asked,), (trained,) = (
        sapwood("inspect", model, f"data={name}", "--json").lines[0]["sequences"]
        for name in ("rows.jsonl", "out/samples.jsonl")
    )
    assert trained["ids"][: len(asked["ids"])] == asked["ids"]
    (typed,) = sapwood("generate", model, "prompt=What?", "image=oak.png", options[0], "output=a.jsonl", "--json").lines
    assert {**typed, "hash": None} == {**read("out/samples.jsonl")[0], "hash": None}
