"""Classes, JSON, tool calls, win rates, pass@k and episodes, on scripted samples."""

import json
import math
import random
from itertools import combinations, compress
from pathlib import Path

import numpy as np
import pytest

from sapwood.evaluation import generator
from sapwood.evaluation.classes import Classes, class_figures, with_macro_means
from sapwood.evaluation.figures import estimates, means, pass_rates
from sapwood.sampling.completions import Completion, Job
from sapwood.training.evals import Evals
from tests.support import steps
from tests.support.episodes import END, Scripted, call, tokenizer
from tests.support.judges import judge_server
from tests.support.stock import assistant, user
from tests.support.tiny import VOCABULARY, make_tokenizer, save_model

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]


class Answering(Scripted):
    def __init__(self, answer):
        self.answer = answer

    def submit(self, request):
        said = (
            tokenizer().decode(request.prompt).split("<|im_start|>")[-2].partition("\n")[2].removesuffix("<|im_end|>\n")
        )
        jobs = []
        for index, seed in enumerate(request.seeds):
            text = self.answer(said) if isinstance(self.answer(said), str) else self.answer(said)[index]
            completion = Completion(request.branch, text=text, ids=[*tokenizer().encode(text), END], truncated=False)
            jobs.append(Job(request, seed, request.settings, completion, is_done=True))
        return jobs


@pytest.fixture
def script(monkeypatch):
    """Each model in turn, and then the last, answers with a function of the last message. A list has each sample."""

    def install(*answers):
        left = list(answers)
        monkeypatch.setattr(generator.LocalSampler, "of", lambda *_: Answering(left.pop(0) if left[1:] else left[0]))

    return install


@pytest.fixture
def measure(sapwood):
    def run(rows, *arguments):
        steps.write_rows(Path("rows.jsonl"), rows)
        outcome = sapwood("eval", "data=rows.jsonl", *arguments, "--json", "--summary", "summary.json")
        lines, metrics = outcome.lines, json.loads(Path("summary.json").read_text())["metrics"]
        return lines, {name: sides["model"]["value"] for name, sides in metrics.items() if "model" in sides}, metrics

    return run


def among(values, expected):
    return {name: values.get(name) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (' "SPAM." ', "spam"),
        ("It is not spam, I think", "not spam"),
        ("spam, or not spam", ""),
        ("spammy", ""),
        ("This is a case of B.", "B"),
        ("a", "A"),
        ("Rating: -1", "-1"),
        ("1.5", ""),
        ("It is C++ code", "C++"),
    ],
)
def test_the_class_that_a_completion_names(text, named):
    assert Classes(["spam", "not spam", "A", "B", "C", "C++", "1", "-1"]).of(text) == named


def test_macro_means_and_their_interval_are_those_of_a_confusion_matrix():
    rng = np.random.default_rng(0)
    true = rng.choice(4, 400, p=[0.5, 0.3, 0.1, 0.1])
    predicted = np.where((rng.random(400) < 0.6) & (true != 3), true, rng.choice([0, 1, 2, 4], 400))

    def by_hand(rows):
        matrix = np.bincount(5 * true[rows] + predicted[rows], minlength=20).reshape(4, 5)
        hits, given, actual = matrix.diagonal(), matrix.sum(0)[:4], matrix.sum(1)
        return np.mean([hits / np.maximum(given, 1), hits / actual, 2 * hits / (given + actual)], 1)

    rows = [class_figures(str(a), str(b) if b < 4 else "") for a, b in zip(true, predicted, strict=True)]
    found = estimates(with_macro_means(rows), None)
    resampled = np.std([by_hand(rng.integers(400, size=400)) for _ in range(1000)], 0)
    for name, value, error in zip(("precision", "recall", "f1"), by_hand(slice(None)), resampled, strict=True):
        estimate = found[f"macro_{name}"]["model"]
        assert estimate.value == pytest.approx(value)
        assert estimate.interval[1] - estimate.interval[0] == pytest.approx(2 * 1.96 * error, rel=0.12)


def test_a_classifier_is_measured_in_its_run_and_beside_its_start(sapwood, script, measure, tiny_model):
    rows = [{"text": text, "label": label} for text, label in zip("abcde", "xxxyz", strict=True)]
    steps.write_rows(Path("rows.jsonl"), rows)
    tuned = dict(zip("abcde", ["x", "X.", "y", "It is y", "no idea"], strict=True)).get
    script(lambda text: "x", tuned)
    options = ["method=sft", "data=rows.jsonl", "data.eval=rows.jsonl", "train.steps=1", "eval.metrics=classes"]
    assert sapwood("train", *options, "output=run").status == 0
    before, after = (Evals(Path("run/evals")).read(step) for step in (0, 1))
    assert before.confusion == {"x": {"x": 3}, "y": {"x": 1}, "z": {"x": 1}}
    assert after.confusion == {"x": {"x": 2, "y": 1}, "y": {"y": 1}, "z": {"": 1}}
    expected = {"class_accuracy": 0.6, "no_class": 0.2, "macro_precision": 1.5 / 3, "macro_f1": (0.8 + 2 / 3) / 3}
    assert among({name.removeprefix("eval_"): value for name, value in after.line.items()}, expected)
    assert among(means(after.rows), expected) and not any("/" in name for name in after.line)
    script(tuned, lambda text: "x")
    lines, values, metrics = measure(rows, "model=run/model", "eval.metrics=classes")
    assert among(values, expected | {"precision/y": 0.5, "recall/x": 2 / 3, "recall/z": 0, "precision/z": None})
    assert (lines[3]["class"], lines[3]["predicted"], lines[3]["baseline"]["predicted"]) == ("y", "y", "x")
    assert metrics["macro_recall"]["difference"]["value"] == pytest.approx(5 / 9 - 1 / 3)
    assert json.loads(Path("summary.json").read_text())["baseline"] == tiny_model
    assert "baseline" not in measure(rows, "model=run", "eval.metrics=classes", "eval.baseline=null")[0][0]
    assert "By class_accuracy" in sapwood("eval", "run/config.yaml", "model=run").out
    either = [{"question": "a", "gold": ["y", "x"]}, {"question": "b", "gold": ["y", "z"]}]
    lines = measure(either, "eval.metrics=classes", "eval.column=gold")[0]
    assert [(line["class"], line["class_accuracy"]) for line in lines] == [("x", 1), ("y", 0)]


def test_json_is_held_to_its_syntax_its_schema_and_its_reference(script, measure, sapwood):
    said = [
        '{"b": [1.0], "a": 1}',
        '{"a": true, "b": [1]}',
        '{"a": 2}',
        '```json\n{"a": 1}\n```',
        '{"a": NaN}',
        "[" * 900,
    ]
    rows = [{"question": str(index), "gold": {"a": 1, "b": [1]}} for index in range(6)]
    script(lambda text: said[int(text)])
    schema = {"$defs": {"n": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
    Path("schema.json").write_text(json.dumps(schema))
    options = ["eval.metrics=json", "eval.json_schema=schema.json"]
    lines, _, _ = measure(rows, *options, "eval.column=gold")
    assert [[line[name] for line in lines] for name in ("valid_json", "valid_schema", "json_accuracy")] == [
        [1, 1, 1, 0, 0, 0],
        [1, 0, 1, 0, 0, 0],
        [1, 0, 0, 0, 0, 0],
    ]
    assert "json_accuracy" not in measure(rows, *options)[1]
    assert "No row has JSON in the column 'god'" in sapwood("eval", "data=rows.jsonl", *options, "eval.column=god").err
    faults = [({"type": 3}, "no JSON Schema"), ({"name": "order", "schema": schema}, "any JSON would fit")]
    with judge_server() as server:
        for faulty, words in [*faults, ({"$ref": server.url}, "outside it")]:
            Path("schema.json").write_text(json.dumps(faulty))
            assert words in sapwood("eval", "data=rows.jsonl", *options).err


def test_tool_calls_are_asked_for_where_the_row_makes_them(script, measure, sapwood):
    def calls(*names):
        return {"role": "assistant", "tool_calls": [{"name": name, "arguments": {"x": 1}} for name in names]}

    said = {
        "right": f"{call('g', x=1)}\n{call('f', x=1.0)}",
        "argument": call("f", x="1"),
        "name": call("g", x=1),
        "broken": '<tool_call>\n{"name": "f", "arguments": {"x": 1\n</tool_call>',
        "silent": "No.",
        "chat": "Hello.",
        "eager": call("f"),
    }
    result = [{"role": "tool", "content": "2"}, assistant("It is 2.")]
    chats = [[user("right"), calls("f", "g")], [user("argument"), calls("f"), *result]]
    chats += [[user(name), calls("f")] for name in ("name", "broken", "silent")]
    rows = [
        {"messages": chat, "tools": TOOLS}
        for chat in [*chats, *([user(q), assistant("Hi")] for q in ("chat", "eager"))]
    ]
    script(said.get)
    expected = {
        "tool_call_accuracy": 1 / 5,
        "tool_name_accuracy": 2 / 5,
        "valid_calls": 4 / 5,
        "no_call_accuracy": 1 / 2,
    }
    assert among(measure(rows, "eval.metrics=tool_calls")[1], expected)
    options = ["data=rows.jsonl", "data.eval=rows.jsonl", "train.steps=1", "eval.metrics=tool_calls"]
    assert sapwood("train", "method=sft", *options, "output=run").status == 0
    assert among(means(Evals(Path("run/evals")).read(1).rows), expected)
    row = {"question": "name", "tools": TOOLS, "gold": '[{"name": "g", "arguments": {"x": 1}}]'}
    assert measure([row], "eval.metrics=tool_calls", "eval.column=gold")[1]["tool_call_accuracy"] == 1
    row = {"prompt": [user("name")], "completion": [calls("g"), *result], "tools": TOOLS}
    assert measure([row], "eval.metrics=tool_calls")[1]["tool_call_accuracy"] == 1


def test_generate_writes_a_call_whose_mark_is_a_special_token_so_that_it_trains(sapwood, monkeypatch, tmp_path):
    model, marking = save_model(tmp_path / "model", vocab_size=VOCABULARY + 1), make_tokenizer()
    marking.add_special_tokens({"additional_special_tokens": ["<tool_call>"]})
    marking.save_pretrained(model)
    ids = [*marking.encode(call("f", x=1)), END]

    def submit(self, request):
        text = marking.decode(ids, skip_special_tokens=True)
        completion = Completion(request.branch, text=text, ids=ids, truncated=False)
        return [Job(request, None, request.settings, completion, is_done=True)]

    monkeypatch.setattr(Scripted, "submit", submit)
    monkeypatch.setattr(generator.LocalSampler, "of", lambda *_: Scripted())
    steps.write_rows(Path("rows.jsonl"), [{"question": "Go.", "tools": TOOLS}])
    assert sapwood("generate", f"model={model}", "data=rows.jsonl", "output=out.jsonl").status == 0
    (sequence,) = sapwood("inspect", f"model={model}", "method=sft", "data=out.jsonl", "--json").lines[0]["sequences"]
    assert list(compress(sequence["ids"], sequence["trained"])) == ids


def test_a_judge_or_a_reward_gives_a_win_rate(script, measure, sapwood, tmp_path):
    ours, theirs = ["long"] * 14 + ["a", "same", "x", "?"], ["b"] * 14 + ["longer", "same", "y", "bb"]
    rows, other = [{"question": str(row)} for row in range(18)], f"eval.baseline={save_model(tmp_path / 'b', seed=1)}"
    answers = [lambda text: ours[int(text)], lambda text: theirs[int(text)]]
    with judge_server() as server:
        by_length, judge = server.verdict, ["eval.judge=big", f"eval.judge.url={server.url}"]
        server.verdict = lambda case: "Hm" if case.get("answer A") == "?" else by_length(case)
        script(*answers)
        lines, values, metrics = measure(rows, other, *judge)
        assert [line.get("win_rate") for line in lines[13:]] == [1, 0, 0.5, 0.5, None] and len(server.requests) == 35
        assert among(values, {"win_rate": 15 / 17, "unjudged": 1 / 18})
        low, high = metrics["win_rate"]["model"]["interval"]
        assert 0.5 < low < 15 / 17 < high < 1
        script(*answers)
        assert "By win_rate, the model is better" in sapwood("eval", "data=rows.jsonl", other, *judge).out
        server.verdict = lambda case: "Hm"
        script(*answers)
        assert "There is no win rate" in sapwood("eval", "data=rows.jsonl", other, *judge, "eval.judge.rubric=Good").err
        comparing = "reward={name: llm_judge, options: {model: big, compare: true}}"
        assert "against itself" in sapwood("eval", "data=rows.jsonl", other, comparing, "n=2").err
        assert "compares two models" in sapwood("eval", "data=rows.jsonl", *judge).err
        server.verdict = lambda case: 404
        refused = sapwood("eval", "data=rows.jsonl", other, *judge, "eval.judge.model=typo").err
        assert "Check the url and model" in refused and "Completions" not in refused
    script(*answers)
    assert measure(rows, other, "reward=length")[1]["win_rate"] == pytest.approx(3 / 18)


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    rng = random.Random(0)
    for n in range(1, 10):
        wins = [rng.random() < 0.3 for _ in range(n)]
        expected = {f"pass@{k}": np.mean([*map(any, combinations(wins, k))]) for k in {2, 4, 8, n} if 1 < k <= n}
        assert means([pass_rates(wins, n)]) == pytest.approx(expected | {"success": np.mean(wins)})


def test_eval_takes_several_samples(script, measure):
    script({"a": ["1", "2", "1"], "b": ["3"] * 3}.get)
    values = measure([{"question": q, "answer": "2"} for q in "ab"], "n=3", "reward=number")[1]
    assert among(values, {"reward": 1 / 6, "success": 1 / 6, "pass@2": 1 / 3, "pass@3": 1 / 2})


SHOP = '''
class Shop:
    def reset(self, item):
        if item == "crash":
            raise OSError("closed")
        self.bought = None
        return item

    def buy(self, item: str) -> str:
        """Buys it.

        Args:
            item: What to buy.
        """
        self.bought = item
        return "Done"

    def get_reward(self):
        return float(self.bought == "tea")
'''


def test_eval_and_generate_run_episodes(script, measure, sapwood):
    Path("shop.py").write_text(SHOP)
    said = {"tea": call("buy", item="tea"), "jam": call("steal"), "loop": call("buy", item="Again")}
    script(lambda text: said.get(text, "Bye."))
    rows, shop = [{"item": item} for item in ("tea", "tea", "jam", "hi", "crash")], "rollout.environment=shop.py:Shop"
    lines, values, metrics = measure(rows, shop, "n=2")
    expected = {"success": 0.5, "pass@2": 0.5, "turns": 7 / 4, "tool_calls": 3 / 4, "tool_errors": 1 / 3, "failed": 0.2}
    assert among(values, expected) and all(map(math.isfinite, metrics["success"]["model"]["interval"]))
    assert [message["role"] for message in lines[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert "at least 1 (eval.success)" in sapwood("eval", "data=rows.jsonl", shop, "rollout.concurrency=1").out
    lines = sapwood("generate", "data=rows.jsonl", shop, "n=2", "output=out.jsonl", "--json").lines
    assert [line.get("scores") for line in lines] == [[1, 1], [1, 1], [0, 0], [0, 0], None]
    assert (lines[0]["text"], lines[0]["turns"], lines[4]["finish"]) == ("Bye.", [2, 2], "failed")
    shown = sapwood("inspect", "method=sft", "data=out.jsonl", "--json")
    assert [row["status"] for row in shown.lines] == ["ok"] * 2 + ["dropped"] * 3 and "not read" not in shown.err
    (sequence,) = shown.lines[0]["sequences"]
    trained = [token for token, flag in zip(sequence["ids"], sequence["trained"], strict=True) if flag]
    assert tokenizer().decode(trained) == f"{said['tea']}<|im_end|>Bye.<|im_end|>"
    assert "Buys it." in tokenizer().decode(sequence["ids"])
