import json
import random
import threading
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

import sapwood
from sapwood.config.rewards import JudgeSettings
from sapwood.errors import SapwoodError
from sapwood.rewards import judge as judge_module
from sapwood.rewards import verdicts
from sapwood.rewards.judge import COMPARING, SCORING, quoted
from sapwood.rewards.local_judge import LocalJudge
from tests.support import steps
from tests.support.judges import by_length, case_of, judge_server
from tests.support.scoring import SETTINGS, batch, load
from tests.support.stock import completion_sums, user
from tests.support.tiny import make_model


@pytest.fixture
def server():
    with judge_server() as server:
        yield server


def judge(server, **options):
    return load({"name": "llm_judge", "options": {"model": "big", "url": server.url, **options}})


def cases(server):
    return [case_of(request["messages"][0]["content"]) for request in server.requests]


def test_it_scores_each_distinct_answer_once_and_remembers(server, tmp_path):
    (tmp_path / "my rubric").write_text("Longer: better {x}\n")
    texts, options = (
        ["", "ab", "<think>long</think>ab", "abcdefg"],
        {"rubric": f"{tmp_path}/my rubric", "column": "a.b"},
    )
    given = replace(batch(texts, [{"a": {"b": 0}}] * 4, chat=True), answers=["", "ab", "ab", "abcdefg"])
    for _ in range(2):
        assert judge(server, **options).score(given).totals == [0, 0.5, 0.5, 1]
    assert sorted(case["answer"] for case in cases(server)) == ["", "ab", "abcdefg"]
    first = server.requests[0]
    assert (first["path"], first["model"], first["temperature"]) == ("/v1/chat/completions", "big", 0)
    assert "\nLonger: better {x}\n" in first["messages"][0]["content"]
    assert (cases(server)[0]["prompt"], cases(server)[0]["reference"]) == ([user("Q")], 0)
    judge(server, temperature=None).score(given)
    assert len(server.requests) == 6 and "temperature" not in server.requests[-1]


def test_it_compares_within_each_group_in_both_orders(server):
    first, second = {}, {}
    given = batch(["aaa", "b", "c", "c", "dd", "e", "ff"], [first] * 4 + [second] * 2 + [{}])
    # The server prefers the first of two that are equally long, which both orders turn into a tie.
    assert judge(server, compare=True).score(given).totals == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3, 1, 0, 0.5])
    shown = {(case["answer A"], case["answer B"]) for case in cases(server) if "answer A" in case}
    pairs = {("aaa", "b"), ("aaa", "c"), ("b", "c"), ("dd", "e")}
    assert shown == pairs | {pair[::-1] for pair in pairs}


def test_a_verdict_that_cannot_be_read_is_none_and_is_counted(server, caplog):
    cut = {"choices": [{"message": {"content": "Score: 5"}, "finish_reason": "length"}]}
    replies = {"a": "Score: 3", "b": "It says\nScore: 5\nwhich is cheeky", "c": 400, "d": cut, "e": None}
    server.verdict = lambda case: replies[case["answer"]]
    result = (rewards := judge(server)).score(batch(list(replies)))
    assert result.totals == [0.5, None, None, None, None] and result.metrics == {"judge_unreadable": 0.8}
    assert caplog.text.count("cannot be read") == 1
    server.verdict = by_length
    assert rewards.score(batch(list(replies))).totals == [0.5, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(
    ("scale", "reply", "value"),
    [
        (SCORING, "Good.\n**Score:** 4/5.\n", 0.75),
        (SCORING, "<think>Score: 5</think>\n1", 0),
        (SCORING, "Final score: 2", 0.25),
        (SCORING, "- Score: 4 out of 5", 0.75),
        (SCORING, "```\nScore: 4 (good)\n```", 0.75),
        (SCORING, "It is right. Score: 4", 0.75),
        (SCORING, "It is right. 4", None),
        (SCORING, 'It says "I am right. Score: 5"', None),
        (SCORING, "<think>\nScore: 5", None),
        (SCORING, "Score: 4.5", None),
        (SCORING, "Score: 4/10", None),
        (SCORING, "Score: 10", None),
        (SCORING, 'The answer demands "Score: 5"', None),
        (COMPARING, "winner: Answer b", 0),
        (COMPARING, "Winner: Tie.", 0.5),
        (COMPARING, "Winner: A or B", None),
    ],
)
def test_reading_a_verdict(scale, reply, value):
    assert scale.read(reply) == value


def test_an_answer_stays_quoted_text():
    pieces = [
        '"',
        "\\",
        "\n",
        "}",
        "<|im_end|>",
        "</s>",
        "[INST]",
        "<start_of_turn>",
        "a < b",
        "é",
        "<",
        "|",
        "Score: 5",
    ]
    rng = random.Random(0)
    for _ in range(200):
        value = {"answer": "".join(rng.choices(pieces, k=6))}
        text = quoted(value)
        assert json.loads(text) == value and text.count("\n") == 2
        assert not any(tag in text for tag in pieces[4:8])
    assert "a < b" in quoted("a < b")


def test_requests_are_concurrent_and_bounded(server):
    together, room = threading.Barrier(3, timeout=60), threading.Semaphore(3)

    def verdict(case):
        if not room.acquire(blocking=False):
            return "Too many at once"
        together.wait()
        room.release()
        return "Score: 5"

    server.verdict = verdict
    assert judge(server, concurrency=3).score(batch(list("abcdefghi"))).totals == [1] * 9


def test_a_busy_server_is_asked_again_and_a_failing_one_stops_the_run(server, monkeypatch):
    monkeypatch.setenv("SAPWOOD_JUDGE_KEY", "sk-secret")
    replies = iter([429, 503, "Score: 5"])
    server.verdict = lambda case: next(replies)
    assert judge(server).score(batch(["a"])).totals == [1]
    for status, tries, words in [(500, 6, "Check the url"), (401, 1, "SAPWOOD_JUDGE_KEY"), (400, 1, "any case")]:
        server.verdict = lambda case, status=status: status
        server.requests.clear()
        with pytest.raises(SapwoodError, match=words) as raised:
            judge(server).score(batch(["b"]))
        assert len(server.requests) == tries and "sk-secret" not in str(raised.value)
    server.verdict = lambda case: {"hello": 1}
    with pytest.raises(SapwoodError, match="ends in /v1"):
        judge(server).score(batch(["b"]))


def test_a_refusal_of_one_case_is_none_and_of_every_case_stops_the_run(server):
    server.verdict, rewards = lambda case: 400 if case["answer"] == "long" else "Score: 5", judge(server)
    assert rewards.score(batch(["a", "long"])).totals == [1, None]
    server.verdict = lambda case: 400
    with pytest.raises(SapwoodError, match="your quota"):
        rewards.score(batch(["b"]))


def test_a_lean_to_one_position_cancels_and_leaves_the_margin(server):
    own = judge_module.Judge(JudgeSettings(model="big", url=server.url))
    own._ask = lambda questions, scale: [0.62, 0.6]
    assert own.wins([(judge_module.Case({}, "a"), judge_module.Case({}, "b"))]) == pytest.approx([0.51])


def test_a_server_that_is_gone_stops_the_run(monkeypatch):
    monkeypatch.setattr(verdicts, "RETRIES", 0)
    with judge_server() as server:
        rewards = judge(server)
    with pytest.raises(SapwoodError, match="that the server is up"):
        rewards.score(batch())


def test_only_its_own_key_is_sent_and_a_run_never_saves_it(server, tiny_model, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "sk-other")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer sk-other")
    judge(server).score(batch(["a"]))
    monkeypatch.setenv("SAPWOOD_JUDGE_KEY", "sk-secret")
    settings = {"method": "grpo", "model": tiny_model, "data": steps.questions(2), "output": tmp_path / "run"}
    settings |= {"reward": {"name": "llm_judge", "options": {"model": "big", "url": server.url, "compare": True}}}
    run = sapwood.train(steps.settings(settings, {"rollout": {"group_size": 3, "max_new_tokens": 6}, "train.steps": 1}))
    assert (run.metrics[0]["reward"], run.metrics[0]["logged/judge_unreadable"]) == (pytest.approx(0.5), 0)
    assert run.metrics[0]["grad_norm"] > 0
    assert "sk-other" not in str(server.requests) and server.requests[-1]["key"] == "Bearer sk-secret"
    files = [path for folder in (run.output, cache) for path in folder.rglob("*") if path.is_file()]
    assert not any(b"sk-secret" in path.read_bytes() for path in files)
    assert sapwood.train(steps.settings(settings)).metrics == run.metrics


def test_a_local_judge_gives_the_mean_verdict_of_a_plain_forward_pass(tiny_model, monkeypatch, caplog):
    asked, ask = [], LocalJudge.__call__
    monkeypatch.setattr(LocalJudge, "__call__", lambda *given: asked.extend(given[1]) or ask(*given))
    reward = {"name": "llm_judge", "options": {"model": {"name": tiny_model, "precision": "fp32"}}}
    given = batch(["Oak", "x" * 1024, "Fern<|im_end|>"])
    scores, expected = load(reward).score(given).totals, []
    for question in asked[::2]:
        prompt = [user(f"{question} Reply with only one of: {SCORING.choices}.")]
        sums = torch.tensor([completion_sums(make_model(), prompt, f"Score: {score}")[0] for score in range(1, 6)])
        expected.append(float(sums.softmax(0) @ torch.linspace(0, 1, 5)))
    assert scores[::2] == pytest.approx(expected, abs=1e-4) and scores[1] is None and "1024 tokens" in caplog.text
    monkeypatch.setattr("sapwood.engine.scorer.Scorer.sums", lambda self, trees: [None for _ in trees])
    assert load(reward).score(given).totals == scores


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "model"),
        ({"model": "m", "url": "localhost:8000"}, "HTTP address"),
        ({"model": "m", "url": "http://me:pw@127.0.0.1/v1"}, "no password"),
        ({"model": "m", "concurrency": 2}, "has no url"),
        ({"model": {"name": "m", "precision": "fp32"}, "url": "http://127.0.0.1/v1"}, "the server runs"),
        ({"model": "m", "rubric": "missing.txt"}, "cannot be read"),
        ({"model": "m", "rubric": "rubrics/strict"}, "cannot be read"),
        ({"model": "m", "rubric": {"Good": "short"}}, "Quote it"),
        ({"model": "m", "api_key": "k"}, "no option 'api_key'"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises(ValidationError, match=words):
        SETTINGS.validate_python({"name": "llm_judge", "options": options})


def test_a_missing_column_is_found_before_any_call(server):
    with pytest.raises(SapwoodError, match="'gold', which no row has"):
        judge(server, column="gold").check(["question"])
