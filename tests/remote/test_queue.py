"""The order in which groups are trained, under any order of their ending, with no model and no clock."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from sapwood.config.root import Config
from sapwood.methods.rl.queue import RolloutQueue

STEPS = 14


def batch(step):
    return [f"{step}.{row}" for row in range(1 if step % 4 == 0 else 3)]  # an epoch's last step is short


class Served:
    """Whenever a step waits, one more group ends, and most often the newest."""

    def __init__(self, rng):
        self.rng, self.version, self.started, self.ended = rng, 0, {}, set()

    def start(self, work):
        assert self.started.keys().isdisjoint(key for key, _ in work)
        self.started |= {key: self.version for key, _ in work}

    def wait(self, choose):
        while (chosen := choose(self.ended)) is None:
            running = [key for key in self.started if key not in self.ended]
            self.ended.add(running[-min(len(running), self.rng.geometric(0.3))])
        return {key: self.started[key] for key in chosen}


@pytest.mark.parametrize("staleness", [1, 2, 4, 7])
def test_every_prompt_is_trained_once_and_in_time_whenever_the_run_is_killed(staleness):
    rollout = {"server": "http://a:1", "max_staleness": staleness}
    config = Config(method="grpo", model="m", data="d.jsonl", reward="length", rollout=rollout)
    for rng in map(np.random.default_rng, range(30)):
        saved, trained = ("{}", []), []
        while len(trained) < STEPS:
            trained, served = list(saved[1]), Served(rng)
            data = SimpleNamespace(fingerprint="rows")
            queue = RolloutQueue(
                SimpleNamespace(config=config, data=data, start=len(trained), steps=STEPS, batch=batch), served, print
            )
            queue.restore(json.loads(saved[0]))
            for step in range(len(trained) + 1, STEPS + 1):
                served.version = step - 1
                _, prompts, versions = queue.take(step)
                assert len(prompts) == len(batch(step))
                assert step - 1 - min(versions) <= staleness
                if (fate := rng.random()) < 0.1:  # a reward fails, and the step before is saved
                    saved = json.dumps(queue.state(step - 1)), list(trained)
                if fate < 0.2:
                    break
                trained.append(prompts)
                if step % 3 == 0:
                    saved = json.dumps(queue.state(step)), list(trained)
        everything = [prompt for step in range(1, STEPS + 1) for prompt in batch(step)]
        assert sorted(prompt for prompts in trained for prompt in prompts) == sorted(everything)
