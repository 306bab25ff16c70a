import json
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from sapwood.evaluation import evaluate
from tests.support import steps
from tests.support.stock import assistant, completion_sums, greedy, user
from tests.support.tiny import make_model, make_tokenizer, save_model

SHORT = "rollout.max_new_tokens=6"


@pytest.fixture
def measure(sapwood):
    """Evaluates rows. Gives the lines, and the summary's metrics."""

    def run(rows, *arguments):
        steps.write_rows(Path("rows.jsonl"), rows)
        lines = sapwood("eval", "data=rows.jsonl", *arguments, "--json", "--summary", "summary.json").lines
        return lines, json.loads(Path("summary.json").read_text())["metrics"]

    return run


def values(metrics, side="model"):
    return {name: sides[side]["value"] for name, sides in metrics.items() if side in sides}


def side_sums(model, rows):
    """[rows, chosen and rejected, the three sums]"""
    sides = ("chosen", "rejected")
    return np.array(
        [[completion_sums(model, row["prompt"], row[side][0]["content"]) for side in sides] for row in rows]
    )


def test_loss_perplexity_and_token_accuracy(measure):
    chats = [([user(f"Q{i}")], greedy([user(f"Q{i}")], 1) * i + "cat") for i in range(12)]
    chats = [(prompt, completion) for prompt, completion in chats if completion.isascii()]
    rows = [{"messages": [*prompt, assistant(completion)]} for prompt, completion in chats]
    lines, metrics = measure([{"messages": [user("x" * 2000), assistant("y")]}, *rows], "train.head_chunk_tokens=3")
    sums = np.array([completion_sums(make_model(), *chat) for chat in chats])
    logp, hits, tokens = sums.sum(0)
    expected = {"loss": -logp / tokens, "perplexity": math.exp(-logp / tokens), "token_accuracy": hits / tokens}
    assert hits and values(metrics) == pytest.approx(expected, rel=1e-4)
    assert (lines[0]["row"], lines[0]["status"]) == (1, "dropped")
    assert [line["loss"] * line["tokens"] for line in lines[1:]] == pytest.approx(-sums[:, 0], rel=1e-4)


def test_pairs_alone_and_against_a_baseline_with_one_model_in_memory(measure, tmp_path, monkeypatch):
    load, loaded = evaluate.load_language_model, []

    def load_alone(*arguments):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(evaluate, "load_language_model", load_alone)
    rows = steps.pairs(8)
    lines, metrics = measure(rows, f"eval.baseline={save_model(tmp_path / 'other', seed=1)}")
    ours, theirs = side_sums(make_model(), rows), side_sums(make_model(seed=1), rows)
    margins, others = (sums[:, 0, 0] - sums[:, 1, 0] for sums in (ours, theirs))
    per_token = ours[..., 0] / ours[..., 2]
    expected = {"accuracy": margins > 0, "margin": margins, "accuracy_norm": per_token[:, 0] > per_token[:, 1]}
    expected |= {"relative_accuracy": margins > others, "relative_margin": margins - others}
    assert values(metrics) == pytest.approx({name: each.mean() for name, each in expected.items()}, abs=1e-3)
    assert [line["baseline"]["margin"] for line in lines] == pytest.approx(others, abs=1e-3)
    assert metrics["margin"]["difference"]["interval"] == pytest.approx(metrics["relative_margin"]["model"]["interval"])
    assert len(loaded) == 2


def test_a_baseline_reads_the_rows_through_its_own_template_and_context(measure, tmp_path):
    base = save_model(tmp_path / "base", template=None, max_position_embeddings=64)
    rows = [{"question": "Hi", "answer": "Yo"}, {"question": "x" * 99, "answer": "Yo"}]
    lines, _ = measure(rows, f"eval.baseline={base}", "eval.metrics=f1", SHORT)
    assert (lines[0]["text"], lines[0]["baseline"]["text"]) == (greedy([user("Hi")]), greedy("User: Hi\n\nAssistant:"))
    assert lines[1]["status"] == "dropped"


def test_a_loss_does_not_judge_between_two_vocabularies(sapwood, tiny_model, tmp_path):
    base, tokenizer = save_model(tmp_path / "base", vocab_size=300), make_tokenizer()
    tokenizer.add_tokens(["a red cat"])
    tokenizer.save_pretrained(base)
    steps.write_rows(Path("rows.jsonl"), [{"question": f"Q{i}", "answer": "a red cat"} for i in range(4)])
    assert "By loss" in sapwood("eval", "data=rows.jsonl", f"eval.baseline={tiny_model}").out
    other = sapwood("eval", "data=rows.jsonl", f"eval.baseline={base}")
    assert other.status == 0 and "another vocabulary" in other.err and "By loss" not in other.out
    assert "By f1" in sapwood("eval", "data=rows.jsonl", f"eval.baseline={base}", "eval.metrics=f1", SHORT).out


def test_a_reward_model_is_judged_by_its_scores_and_can_judge_completions(measure, sapwood, tiny_model):
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1, pad_token_id=0).eval()
    judge.save_pretrained("judge")
    make_tokenizer().save_pretrained("judge")

    def score(chat):
        return judge(torch.tensor([make_tokenizer().apply_chat_template(chat, return_dict=False)])).logits.item()

    rows = steps.pairs(3)
    margins = [score(row["prompt"] + row["chosen"]) - score(row["prompt"] + row["rejected"]) for row in rows]
    assert [line["margin"] for line in measure(rows, "model=judge")[0]] == pytest.approx(margins, abs=1e-3)
    (line,), _ = measure(rows[:1], "reward=judge", SHORT)
    assert line["reward"] == pytest.approx(score([*rows[0]["prompt"], assistant(line["text"])]), abs=1e-3)
    assert "not a sequence classifier" in sapwood("eval", "data=rows.jsonl", f"reward={tiny_model}").err
    assert "of the same kind" in sapwood("eval", "data=rows.jsonl", "eval.baseline=judge").err
    assert "writes no completions" in sapwood("eval", "data=rows.jsonl", "model=judge", "eval.metrics=f1").err


def test_rewards_see_real_generations_and_the_rows_columns(measure):
    Path("own.py").write_text(
        "def size(completions, bonus):\n"
        "    return [b and len(c[0]['content']) + b for c, b in zip(completions, bonus)]\n"
    )
    _, metrics = measure([{"question": "A", "bonus": 10}, {"question": "B"}], "reward=own.py:size", SHORT)
    reward = len(greedy([user("A")])) + 10
    expected = {"reward": reward, "reward/size": reward, "unscored": 0.5, "reply_length": 6, "truncated": 1}
    assert values(metrics) == expected


def test_the_reference_is_a_column_or_the_rows_own_final_completion(measure):
    chat = [user("A"), assistant("B"), user("C")]
    right = greedy(chat)
    rows = [
        {"messages": [*chat, assistant(right)], "gold": {"text": ["zzzz"]}},
        {"messages": [*chat, assistant(right)], "answer": "zzzz"},
        {"messages": [*chat, assistant("zzzz")], "gold": {"text": ["zzzz", right]}},
    ]
    lines, metrics = measure(rows, "eval.metrics=exact_match,f1,rouge", SHORT)
    assert [line["exact_match"] for line in lines] == [1, 0, 0]
    assert {"loss", "f1", "rouge1", "rouge2", "rougeL"} < metrics.keys()
    lines, _ = measure(rows, "eval.metrics=exact_match", "eval.column=gold.text", SHORT)
    assert [line.get("exact_match") for line in lines] == [0, None, 1]


def test_labelled_and_scored_rows(measure):
    rows = [
        {"question": "Q", "completion": completion, "label": completion == "Good"} for completion in ("Good", "Bad")
    ]
    logp, _, tokens = completion_sums(make_model(), [user("Q")], "Good")
    assert values(measure(rows)[1])["loss"] == pytest.approx(-logp / tokens, rel=1e-4)
    sums = {
        completion: completion_sums(make_model(), [user("Q")], completion) for completion in ("One", "Two", "Three")
    }
    scores = [logp / tokens for logp, _, tokens in sums.values()]
    for sign in (1, -1):
        rows = [{"question": "Q", "completion": r, "score": sign * s} for r, s in zip(sums, scores, strict=True)]
        assert values(measure(rows)[1]) == {"ranking_accuracy": sign > 0}


def test_held_out_rows_are_those_of_training(measure, sapwood):
    lines, metrics = measure(steps.questions(8), "data.eval_fraction=0.25")
    options = ["data=rows.jsonl", "data.eval_fraction=0.25", "method=sft", "train.steps=1", "output=run"]
    assert sapwood("train", *options).status == 0
    before = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert len(lines) == 2 and values(metrics)["loss"] == pytest.approx(before["eval_loss"], rel=1e-5)
    assert sapwood("eval", "run/config.yaml", "--json").lines == lines
    steps.write_rows(Path("other.jsonl"), steps.questions(3))
    alone = sapwood("eval", "data.eval=other.jsonl", "--json").lines
    assert len(alone) == 3 and alone == sapwood("eval", "data=rows.jsonl", "data.eval=other.jsonl", "--json").lines


def test_the_table_is_on_standard_output(sapwood, tiny_model):
    steps.write_rows(Path("rows.jsonl"), [{"text": "A red cat"}, {"text": "No no"}])
    status, out, _ = sapwood("eval", "data=rows.jsonl", f"eval.baseline={tiny_model}")
    assert status == 0 and "2 rows" in out and out.count("+0 [+0, +0]") == 2  # the loss and the perplexity
    assert out.count("+0 [-1, +1]") == 1  # two rows say nothing of a share


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "data is missing"),
        ("data=prompts.jsonl", "no completion to score"),
        ("data=prompts.jsonl eval.metrics=f1", "no row has one"),
        ("data=prompts.jsonl reward=number", "needs right answers"),
        ("data=prompts.jsonl eval.metrics=bleu", "'exact_match', 'f1', 'rouge', 'classes', 'json' or 'tool_calls'"),
        ("data=prompts.jsonl eval.metrics=tool_calls", "needs rows that have 'tools'"),
        ("data=prompts.jsonl eval.json_schema=s.json", "does not name json"),
        ("data=prompts.jsonl reward=length eval.success=2", "success would have no effect"),
        ("data=prompts.jsonl eval.tasks=gsm8k", "would ignore data.train"),
        ("data=texts.jsonl n=2", "n would have no effect"),
        ("data=texts.jsonl eval.metrics=f1", "No row gives a prompt"),
        ("data=texts.jsonl rollout.temperature=1", "would have no effect"),
        ("data=texts.jsonl eval.column=a", "would have no effect"),
        ("data=texts.jsonl method=dpo method.beta=1", "would ignore method.beta"),
        ("data=texts.jsonl eval.baseline=./nothing", "does not exist"),
        ("data=texts.jsonl baseline=b", "Did you mean eval.baseline?"),
        ("data=texts.jsonl --summary nowhere/s.json", "folder that exists"),
    ],
)
def test_a_mistake_gets_one_message(arguments, words, sapwood):
    steps.write_rows(Path("prompts.jsonl"), [{"question": "Hi"}])
    steps.write_rows(Path("texts.jsonl"), [{"text": "Hi there"}])
    status, out, err = sapwood("eval", *arguments.split())
    assert (status, out, err.count("Error: ")) == (2, "", 1) and words in err
