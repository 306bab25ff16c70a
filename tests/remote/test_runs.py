"""Runs whose rollouts come from servers."""

import json
import threading
import time
from collections import Counter
from itertools import chain
from types import SimpleNamespace

import pytest
import torch

import sapwood
from sapwood.client import served as served_policy
from sapwood.errors import SapwoodError
from sapwood.methods.rl.worker import RolloutWorker
from tests.support import steps
from tests.support.episodes import Game, game, samples, turns_left
from tests.support.launch import train_on
from tests.support.parallel import LORA, weights
from tests.support.runs import Crash, after_step, column, crash
from tests.support.servers import served
from tests.support.tiny import save_model
from tests.support.vllm import Proxy, as_vllm

TRAINABLE = "serve.trainable=true"


def on(server, **more):
    return {"rollout": {"server": server, **more}}


def assert_as_local(run, local):
    for key in ("loss", "grad_norm", "reward", "eval_reward"):
        assert column(run, key) == pytest.approx(column(local, key), rel=1e-4, abs=1e-5)
    assert [line["reply"] for line in samples(run)] == [line["reply"] for line in samples(local)]
    torch.testing.assert_close(weights(run), weights(local), atol=1e-4, rtol=0)
    assert set(column(run, "staleness_max")) == {0}
    assert column(run, "effective_sample_size") == pytest.approx([1] * 3)


def test_a_synchronous_run_is_the_local_one_through_vllms_protocol(train, url, monkeypatch):
    options = {"rollout": {"temperature": 0.7}, "data": {"eval": steps.questions(1)}, "method": {"updates": 2}}
    with as_vllm(url, monkeypatch) as proxy:
        run = train(options, on(proxy.url))
    assert_as_local(run, train(options, output="local"))
    assert Counter(proxy.received) == dict.fromkeys(weights(run), 4)
    assert proxy.paths.count("/update_weights") == 4 * 5  # the embeddings, two layers, the norm and the head


def test_only_the_adapter_is_sent(train, tiny_model):
    with served(tiny_model, TRAINABLE) as (_, url), Proxy(url, checks=True) as proxy:
        run = train(LORA, on(proxy.url))
        assert_as_local(run, train(LORA, output="local"))
        assert "/update_weights" not in proxy.paths
        assert not (run.output / ".served").exists()
        train(on(url), {"train": {"steps": 1}}, output="full")  # which must first unload what that run left
        with pytest.raises(SapwoodError, match=r"changed the weights of .* the adapter's base"):
            train(LORA, on(url), output="on another base")


def test_an_update_that_a_killed_run_left_open_is_finished_first(train, url, monkeypatch):
    with as_vllm(url, monkeypatch) as proxy:
        with monkeypatch.context() as patched, pytest.raises(Crash):
            sent = served_policy.layers
            patched.setattr(served_policy, "layers", lambda runner: chain(sent(runner), iter(crash, None)))
            train(on(proxy.url))
        assert column(train(on(proxy.url)), "step") == [1, 2, 3]
    assert proxy.paths.count("/finish_weight_update") == proxy.paths.count("/start_weight_update") == 4


@pytest.mark.parametrize(("status", "remedy"), [(404, "can read the run's output"), (500, "within --max-lora-rank")])
def test_an_adapter_that_vllm_refuses_is_no_passing_fault(status, remedy, train, tiny_model):
    def refuse(path, body):
        return path == "/v1/load_lora_adapter" and (status, {"error": {"message": "No"}})

    with served(tiny_model, TRAINABLE) as (_, url), Proxy(url, refuse) as proxy:
        with pytest.raises(SapwoodError, match=remedy):
            train(LORA, on(proxy.url))
        assert proxy.paths.count("/v1/load_lora_adapter") == 1


def test_two_sharded_processes_play_the_episodes_of_one_local_process(settings, url):
    options = {**game(), "reward": turns_left}
    run = train_on(2, settings(options, on(url), {"parallel": {"shard": 2}}))
    assert_as_local(run, sapwood.train(settings(options, output="local")))


def test_a_wrong_model_stops_the_run_before_its_weights_are_replaced(train, tmp_path):
    with served(save_model(tmp_path / "other", seed=1), TRAINABLE) as (_, url), Proxy(url) as proxy:
        with pytest.raises(SapwoodError, match=f"{proxy.url} has a wrong model: it serves .*other"):
            train(on(proxy.url))
        assert "/update_weights" not in proxy.paths
        with pytest.raises(SapwoodError, match="has a wrong model"):
            train(LORA, on(url), output="lora")


@pytest.mark.parametrize("temperature", [0.6, 0.999])
def test_a_wrong_temperature_stops_the_run(temperature, train, url):
    def untempered(path, body):
        if path == "/v1/completions" and body["temperature"]:
            body["temperature"] = 1.0

    with Proxy(url, untempered) as proxy, pytest.raises(SapwoodError, match=r"wrong temperature.*processed_logprobs"):
        train(on(proxy.url, temperature=temperature))


@pytest.mark.parametrize("rate", [1e-6, 1e-2])
def test_an_update_that_did_nothing_stops_the_run_at_step_2(rate, train, url):
    def swallow(path, body):
        return proxy.paths.count("/pause") > 1 and path.endswith(("_update", "_weights")) and (200, {})

    with Proxy(url, swallow) as proxy, pytest.raises(SapwoodError, match=r"after step 1 did nothing.*Step 1 is saved"):
        train(on(proxy.url), {"train": {"learning_rate": rate}})


def test_a_server_that_takes_no_weights_is_told_how_to(train, tiny_model):
    with served(tiny_model) as (_, url), pytest.raises(SapwoodError, match=r"serve\.trainable=true"):
        train(on(url))


def test_a_run_outlives_one_server_and_takes_it_back_once_it_has_started_again(train, url, tiny_model):
    with served(tiny_model, TRAINABLE) as (_, first), served(tiny_model, TRAINABLE) as (_, second):

        def restart_unseen(path, body):
            """In the middle of step 2's requests, so that no connection fails."""
            if path == "/v1/completions" and body["max_tokens"] == 4 and proxy.paths.count("/pause") == 2:
                proxy.behind = second

        def lose(line):
            if line["step"] == 2:
                other.behind = None

        with Proxy(first, restart_unseen) as proxy, Proxy(url) as other:
            run = train(on([proxy.url, other.url]), callbacks=[lose])
    assert column(run, "servers")[::2] == [2, 1]
    assert_as_local(run, train(output="local"))


def test_with_every_server_gone_the_run_saves_names_them_and_resumes_elsewhere(train, url, monkeypatch):
    def lose(line):
        proxy.behind = proxy.behind if line["step"] < 2 else None

    monkeypatch.setattr("sapwood.sampling.servers.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
    with Proxy(url) as proxy, Proxy(None) as dead:
        gone = f"is gone: {proxy.url} .*; {dead.url} .*Step 2 is saved"
        with pytest.raises(SapwoodError, match=gone):
            train(on([proxy.url, dead.url]), callbacks=[lose])
    assert_as_local(train(on(url)), train(output="local"))


def test_a_second_run_on_the_same_server_is_noticed(train, url):
    def take_over(path, body):
        return path == "/weight_info" and proxy.paths.count("/pause") and (200, {"weight_version": "sapwood-other-1"})

    with Proxy(url, take_over) as proxy, pytest.raises(SapwoodError, match="Another run has sent its weights"):
        train(on(proxy.url))


class Held(Game):
    """The first row's episodes wait until they are released."""

    release = threading.Event()

    def reset(self, seed, id):
        self.is_held = id == 0
        return super().reset(seed)

    def step(self, text):
        assert not self.is_held or self.release.wait(60)
        return super().step(text)


def test_a_long_episode_holds_up_no_step_and_is_owed_across_a_crash(train, url, monkeypatch, caplog):
    options = [game(count=12), on(url, environment=Held, max_staleness=4), {"reward": None, "data": {"shuffle": False}}]
    options += [{"train": {"steps": 6, "checkpoint_every": 2}}]
    after_step(monkeypatch, 3, crash)
    with pytest.raises(Crash):
        train(*options)
    first = train(*options, callbacks=[lambda line: True]).output
    fork = {"rollout": {"environment": Game}, "reward": None, "train": {"from": str(first), "steps": 4}}
    train(game(count=12), fork, output="fork")
    assert "ahead of their turn" in caplog.text
    run = train(*options, callbacks=[lambda line: line["step"] == 4 and Held.release.set()])
    trained = [line for line in samples(run) if not line["held_out"]]
    assert Counter(line["origin"] for line in trained) == dict.fromkeys({line["origin"] for line in trained}, 3)
    assert Counter(line["step"] for line in trained) == dict.fromkeys(range(1, 7), 6)
    assert {line["step"] for line in trained if line["origin"].endswith("row 1")} <= {5, 6}
    assert 0 < max(column(run, "staleness_max")) <= 4
    assert min(column(run, "effective_sample_size")) < 0.9999


def test_each_token_has_the_version_of_the_weights_that_sampled_it(train, url, monkeypatch):
    """Every request is cut short, and the second prompt's third token waits for the next update."""
    seen, scored, updated = [], RolloutWorker._scored, threading.Event()

    def split(path, body):
        if path == "/resume" and proxy.paths.count(path) == 2:
            updated.set()
        if path == "/v1/completions" and body["max_tokens"] in (2, 4):
            if body["max_tokens"] == 2 and len(body["prompt"]) % 2:
                assert updated.wait(60)
            body["max_tokens"] = 2

    def record(worker, examples, played, steps_done):
        seen.extend(episode.completions[0] for group in played for episode in group)
        return scored(worker, examples, played, steps_done)

    monkeypatch.setattr(RolloutWorker, "_scored", record)
    rows = [{"prompt_ids": [5] * length} for length in (4, 5)]
    options = {"data": {"train": rows, "shuffle": False}, "train": {"batch_size": 1, "steps": 2}}
    with Proxy(url, split) as proxy:
        run = train(options, on(proxy.url, max_staleness=1))
    assert [each.versions for each in seen if len(each.ids) == 4][-1] == [0, 0, 1, 1]
    assert column(run, "staleness_max") == [0, 1]
    state = json.loads(next(run.output.glob("checkpoints/*/state.json")).read_text())
    assert state["method"]["queue"]["owed"] == []
