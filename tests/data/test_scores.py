"""What each method makes of scored completions, and of the lines that `sapwood generate` writes."""

import random

import pytest

from sapwood.errors import SapwoodError
from tests.support import runs
from tests.support.rows import asked, assistant, load, marked, user, write_jsonl

END = "<|im_end|>"


def line(texts, scores=None, finishes=None, prompt="q"):
    row = {"row": 1, "text": texts[0], "finish": "stop", "prompt": [user(prompt)]}
    row |= {"completions": [[assistant(text)] for text in texts], "finishes": finishes or ["stop"] * len(texts)}
    return row | ({"scores": scores} if scores else {})


def trained(prepared):
    return [[text.partition("[")[2][:-1] for text in marked(prepared, example)] for example in prepared.train]


@pytest.mark.parametrize("threshold", [None, 1])
def test_each_method_takes_what_a_hand_count_gives(threshold, tiny_model, tmp_path):
    rng, rows, groups, bar = random.Random(0), [], [], threshold or 0
    for number in range(40):
        size = rng.randint(1, 4)
        scores, finishes = rng.choices([None, -1, 0, 1, 2], k=size), rng.choices(["stop", "length"], k=size)
        rows.append(line([f"a{i}" for i in range(size)], scores, finishes, f"q{number}"))
        texts = [f"a{i}" + END * (finish == "stop") for i, finish in enumerate(finishes)]
        if group := [(score, text) for score, text in zip(scores, texts, strict=True) if score is not None]:
            groups.append(group)

    def merit(sample):
        return sample[0], sample[1].endswith(END)

    def examples(kind):
        options = {"score_threshold": threshold if kind != "scored" else None}
        prepared = load(tiny_model, rows, kind, save_mix=str(tmp_path / "mix.jsonl"), **options)
        again = load(tiny_model, str(tmp_path / "mix.jsonl"), kind)
        labels = [each.labels for each in prepared.train]
        assert (trained(again), [each.labels for each in again.train]) == (trained(prepared), labels)
        return trained(prepared), labels

    ends = [(max(group, key=merit), min(reversed(group), key=merit)) for group in groups]
    assert examples("supervised")[0] == [[best[1]] for best, _ in ends if best[0] > bar]
    pairs = [(best, worst) for best, worst in ends if best[0] > worst[0] and (threshold is None or best[0] > bar)]
    assert examples("pairs")[0] == [[best[1], worst[1]] for best, worst in pairs]
    texts = [[text for _, text in group] for group in groups]
    assert examples("labelled") == (texts, [tuple(score > bar for score, _ in group) for group in groups])
    assert examples("scored") == (texts, [tuple(score for score, _ in group) for group in groups])


def test_with_no_scores_every_completion_is_imitated(tiny_model, caplog):
    dropped = {"row": 2, "text": None, "finish": "dropped"}
    plain = {"row": 3, "text": " red", "finish": "length", "prompt": "Hue:", "completions": [" red"]}
    prepared = load(tiny_model, [line(["ab", "ac"]), dropped, plain | {"finishes": ["length"]}], "supervised")
    expected = [[f"{asked('q')}[ab{END}]"], [f"{asked('q')}[ac{END}]"], ["Hue:[ red]"]]
    assert [marked(prepared, example) for example in prepared.train] == expected
    assert "could not answer" in caplog.text and "not read" not in caplog.text


def test_lines_without_their_prompts_are_refused(tiny_model, tmp_path):
    rows = [{"row": 1, "text": "Paris.", "finish": "stop"}, {"row": 2, "text": None, "finish": "dropped"}]
    path = str(write_jsonl(tmp_path / "old.jsonl", rows))
    with pytest.raises(SapwoodError, match=r"row 1.*without its prompt.*data\.columns\.text=text"):
        load(tiny_model, path, "supervised")
    assert len(load(tiny_model, path, "supervised", columns={"text": "text"}, skip_malformed=True).train) == 1
    joined = load(tiny_model, [rows[0] | {"question": "q"}], "supervised", columns={"completion": "text"})
    assert marked(joined, joined.train[0]) == [f"{asked('q')}[Paris.{END}]"]


def test_a_run_that_started_on_such_lines_resumes(train, tmp_path, caplog):
    """They were read as any other rows with a 'text' are."""
    rows = [{"row": row, "text": f"Paris {row}."} for row in range(8)]
    layer = {"method": "sft", "data": write_jsonl(tmp_path / "old.jsonl", rows)}
    unbroken = train(layer, output="unbroken")
    assert train(layer, callbacks=[lambda line: True]).stopped
    write_jsonl(layer["data"], [row | {"finish": "stop"} for row in rows])
    runs.assert_same(train(layer), unbroken)
    assert "without its prompt" in caplog.text
    with pytest.raises(SapwoodError, match="without its prompt"):
        train(layer, {"data": {"skip_malformed": True}}, output="new")


def test_a_lone_score_decides_only_with_a_threshold(tiny_model, caplog):
    rows = [{"question": "q", "completion": text, "score": score} for text, score in (("a", 0), ("b", 0.7))]
    assert len(load(tiny_model, rows, "supervised").train) == 2 and "whatever its score" in caplog.text
    assert trained(load(tiny_model, rows, "supervised", score_threshold=0.5)) == [[f"b{END}"]]
    assert [each.labels for each in load(tiny_model, rows, "labelled").train] == [(0,), (1,)]
    assert "good and bad at 0" in caplog.text
    with pytest.raises(SapwoodError, match="in one row"):
        load(tiny_model, rows, "pairs")
    load(tiny_model, rows, "scored", score_threshold=0.5)
    assert "score_threshold has no effect" in caplog.text


def test_a_file_with_no_good_completion_says_why(tiny_model):
    with pytest.raises(SapwoodError, match=r"best score, -1, is not above data\.score_threshold=0"):
        load(tiny_model, [line(["a", "b"], [-1, -2])], "supervised")
