"""Whole runs on episodes: rewards at each turn, images, the official client, several processes and kills."""

import asyncio
import gc
import math
import random
import signal
import threading
import time
import weakref
from contextlib import closing

import numpy as np
import openai
import pytest
import torch

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.episodes import pacing
from sapwood.errors import SapwoodError
from sapwood.sampling.kv_cache import KVCache
from tests.support import parallel, plain, plain_vision, runs, steps
from tests.support.episodes import Game, game, samples, train_and_die
from tests.support.image_rows import question
from tests.support.launch import finish, start, train_on
from tests.support.tiny_vision import folder_of, picture


@pytest.fixture
def settings(tiny_model, tmp_path):
    def settings(*layers, output="run"):
        common = {"method": "grpo", "model": {"name": tiny_model, "device": "cpu"}, "log": {"samples": 0}}
        train = {"batch_size": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
        return steps.settings(common, {"train": train, "output": str(tmp_path / output)}, *layers)

    return settings


@pytest.fixture
def patient(monkeypatch):
    for name in ("PATIENCE_SECONDS", "LONGEST_WAIT_SECONDS"):
        monkeypatch.setattr(pacing, name, math.inf)


def one_step(given):
    with closing(steps.build(given)) as method:
        return method, method.worker.collect(list(prepare_data(Config(**given)).train)[:2], 1)


def test_a_turns_reward_lies_on_its_last_token_and_remax_plays_greedily(settings):
    method, collected = one_step(settings(game(), {"method": "remax"}))
    assert len(collected.rollouts) == len(collected.samples) == 6
    for rollout, line in zip(collected.rollouts, collected.samples, strict=True):
        said = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
        earned = [sum(text.encode()) % 11 / 10 for text in said]
        assert line["reward"] == line["rewards"]["Game"] == pytest.approx(sum(earned)) and line["turns"] == len(said)
        if len(rollout.per_token) == 4 * len(said):  # no turn ended early
            assert rollout.per_token == [each for reward in earned for each in (0, 0, 0, reward)]
    assert len({(each.group, each.baseline) for each in collected.rollouts}) == 2
    assert len({str(line["prompt"]) for line in collected.samples}) == 2  # a group faces one task
    assert steps.run(method.learn(collected.rollouts, 1))["replies"] == 6


def test_timing_changes_not_even_the_rounding(settings, patient):
    class Uneven(Game):
        def step(self, text):
            time.sleep(random.uniform(0, 0.02))
            return super().step(text)

    given = settings(game(), {"rollout": {"environment": Uneven, "max_new_tokens": 11, "concurrency": 4}})
    first, second = ([each.sampled_logp for each in one_step(given)[1].rollouts] for _ in range(2))
    assert first == second


def test_decoding_goes_on_without_a_slow_step(settings):
    ended = threading.Semaphore(0)

    class Stuck(Game):
        def reset(self, seed, id):
            self.is_slow = id == 0
            return super().reset(seed)

        def step(self, text):
            if self.is_slow and self.left == 2:
                ended.acquire()
            return super().step(text)

        def get_reward(self):
            ended.release()

    _, collected = one_step(settings(game(), {"rollout": {"environment": Stuck}}))
    assert [line["finish"] != "failed" for line in collected.samples] == [True] * 6


class Gallery:
    def reset(self):
        self.seen = 0

    def step(self, text):
        self.seen += 1
        shown = [{"type": "text", "text": "Next:"}, {"type": "image", "image": picture(sum(text.encode()))}]
        return shown if self.seen == 1 else shown[1]["image"], sum(text.encode()) % 7, self.seen == 3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_images_in_observations_train_as_in_a_plain_forward(family, settings):
    rollout = {"environment": Gallery, "group_size": 2, "max_new_tokens": 3}
    rows = [{"prompt": question(number)} for number in (0, 2)]
    method, collected = one_step(
        settings({"method": "opmd", "model": folder_of(family), "data": rows, "rollout": rollout})
    )
    twin, banned, losses = plain_vision.stock(folder_of(family)), method.options.distribution.banned, []
    assert [max(len(branch.images) for branch in each.branches) for each in collected.rollouts] == [3, 3, 2, 2]
    for each in collected.rollouts:
        advantage = each.score - np.mean([other.score for other in collected.rollouts if other.group == each.group])
        losses += [-advantage * plain_vision.token_logps(twin, b, banned=banned) / 2 for b in each.branches]
    torch.cat(losses).mean().backward()
    assert steps.run(method.learn(collected.rollouts, 1))["sampler_gap"] < 1e-4
    gradients, expected = plain.gradients(method.policy.model), plain.gradients(twin)
    plain.assert_same_gradients(gradients, {name: expected[name] for name in gradients})
    assert collected.samples[0]["messages"][2]["content"] == [{"type": "text", "text": "Next:"}, {"type": "image"}]


async def chatty(row, base_url):
    """It streams, asks twice at once, and would never stop."""
    if row["answer"] == "0":
        raise RuntimeError("Crashed")
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:

        async def ask(text):
            chat = [{"role": "user", "content": text}]
            chunks = await client.chat.completions.create(model="any", messages=chat, temperature=0.1, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

        while True:
            await asyncio.gather(ask(row["question"]), ask("Again"))


def test_an_agent_that_crashes_is_left_out_and_one_that_runs_out_of_turns_is_scored(settings, caplog):
    rollout = {"agent": chatty, "group_size": 2, "max_turns": 2, "max_new_tokens": 3, "log_groups": 3}
    given = {"data": {"train": steps.questions(3), "shuffle": False}, "rollout": rollout, "reward": steps.varied}
    run = sapwood.train(settings(given, {"train": {"batch_size": 3}, "adapter": {"type": "lora", "r": 2}}))
    (line,) = run.metrics
    assert (line["failed"], line["out_of_turns"], line["turns"], line["replies"]) == (pytest.approx(1 / 3), 1, 2, 4)
    assert line["sampler_gap"] < 1e-4 < line["grad_norm"] and caplog.text.count("temperature of its own") == 1
    assert [(each["finish"], each["reward"] is None) for each in samples(run)[1:3]] == [
        ("failed", True),
        ("turns", False),
    ]
    with pytest.raises(SapwoodError, match=r"2 of 2 episodes failed.*chatty raised RuntimeError: Crashed \(at "):
        sapwood.train(settings(given, {"train": {"batch_size": 1}}, output="stops"))


def test_an_agents_error_keeps_no_kv_cache_alive_through_training(settings, monkeypatch):
    caches, alive, grow = weakref.WeakSet(), [], KVCache.grow
    monkeypatch.setattr(KVCache, "grow", lambda cache, capacity: caches.add(cache) or grow(cache, capacity))
    rollout = {"agent": chatty, "group_size": 2, "max_turns": 2, "max_new_tokens": 3}
    given = {"data": {"train": steps.questions(3)[1:]}, "rollout": rollout, "reward": steps.varied}
    gc.disable()
    try:
        sapwood.train(settings(given), [lambda line: alive.append(len(caches))])
    finally:
        gc.enable()
    assert alive == [0]


def test_an_environment_that_gives_no_reward_needs_one(settings):
    with pytest.raises(SapwoodError, match="Nothing would score an episode"):
        sapwood.train(settings(game(), {"rollout": {"environment": type("Mute", (), {"reset": Game.reset})}}))


def test_a_kill_in_mid_episode_resumes_to_the_same_weights(settings, tmp_path, patient):
    log, layers = (
        tmp_path / "log",
        [{"method": "ppo", "model": {"precision": "bf16"}, "train": {"checkpoint_every": 1}}],
    )
    expected = sapwood.train(settings(game(log), *layers, output="unbroken"))
    moment = log.stat().st_size - 5  # in the last step
    log.unlink()
    assert finish(*start({}, train_and_die, settings(game(log), *layers), moment)).status == -signal.SIGKILL
    run = sapwood.train(settings(game(log), *layers))
    runs.assert_same(run, expected)
    assert samples(run) == samples(expected) and moment < log.stat().st_size < 2 * moment


@pytest.mark.parametrize("layout", [{"shard": 2}, {"tensor": 2}], ids=str)
def test_processes_learn_what_one_does_and_run_each_step_once(layout, settings, tmp_path):
    logs, scored = [tmp_path / "together.log", tmp_path / "alone.log"], {"reward": "tests.support.episodes:turns_left"}
    together = train_on(2, settings(game(logs[0], 3), scored, {"parallel": layout}))
    parallel.assert_alike(together, sapwood.train(settings(game(logs[1], 3), scored, output="alone")))
    assert logs[0].read_text() == logs[1].read_text()
