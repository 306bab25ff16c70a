"""A sampler that follows a script, since a random model calls no tool, and environments for runs of one."""

import json
import math
import os
import signal
from contextlib import closing, nullcontext
from functools import cache
from pathlib import Path

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.episodes import pacing
from sapwood.episodes.player import Player, Task
from sapwood.sampling.completions import Completion, Job
from sapwood.sampling.sampler import Sampler
from tests.support import steps
from tests.support.tiny import make_tokenizer

END = 2
tokenizer = cache(make_tokenizer)


class Scripted(Sampler):
    """Gives each turn's text, a byte to a token, which is not how the tokenizer would write it. The last repeats."""

    def __init__(self, *turns):
        self.turns, self.prompts = turns, []

    def submit(self, request):
        self.prompts.append(prompt := tokenizer().decode(request.prompt))
        turn = min(request.prompt.tolist().count(END) - prompt.count("<|im_start|>system") - 1, 2 * len(self.turns) - 1)
        text, limit = self.turns[turn // 2], request.settings.max_new_tokens
        ids = [token for character in text for token in tokenizer().encode(character)] + [END]
        completion = Completion(request.branch, text=text, ids=ids[:limit], truncated=len(ids) > limit)
        completion.logprobs = completion.entropy = [0.0] * len(completion.ids)
        return [Job(request, seed, request.settings, completion, is_done=True) for seed in request.seeds]

    def cancel(self, job):
        pass

    def result(self, job):
        if job.error:
            raise job.error
        return job.completion

    def serving(self):
        return nullcontext()


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def player_of(model, rollout, rows=({"prompt": "Go."},), **others):
    """A player to close, and the rows' examples."""
    config = Config(
        **steps.settings({"model": model, "data": list(rows), "rollout": rollout}, {"method": "grpo"}, others)
    )
    data = prepare_data(config)
    return closing(Player(config, data.renderer, data.max_length)), list(data.train)


def play(model, sampler, rollout, rows=({"prompt": "Go."},), **others):
    opened, examples = player_of(model, rollout, rows, **others)
    with opened as player:
        return player.play([Task(example, row, row) for row, example in enumerate(examples)], sampler)


def samples(run):
    return [json.loads(line) for line in (run.output / "samples.jsonl").read_text().splitlines()]


class Game:
    """Its length, its observations and its rewards follow from the seed and from what the model says."""

    def reset(self, seed, log=None):
        self.left, self.log = 2 + seed % 2, log
        return f"Game {seed % 100}."

    def step(self, text):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(".")
            if Path(self.log).stat().st_size == int(os.environ.get("DIE_AT_STEP", -1)):
                os.kill(os.getpid(), signal.SIGKILL)
        self.left -= 1
        number = sum(text.encode()) % 11
        return f"Got {number}.", number / 10, not self.left


def game(log=None, count=6):
    """Settings for a run on it."""
    rows = [{"id": number, "log": log and str(log)} for number in range(count)]
    rollout = {"environment": Game, "group_size": 3, "max_new_tokens": 4, "log_groups": 9}
    return {"data": {"train": rows, "eval": [{"id": -1}]}, "rollout": rollout}


def train_and_die(settings, moment):
    os.environ["DIE_AT_STEP"] = str(moment)
    pacing.PATIENCE_SECONDS = pacing.LONGEST_WAIT_SECONDS = math.inf  # however busy the machine is
    return sapwood.train(settings)


def turns_left(environments):
    return [each.left for each in environments]
