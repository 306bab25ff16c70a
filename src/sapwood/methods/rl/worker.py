"""Collects a step's rollouts: samples completions or plays episodes, and has the rewards score them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np

from sapwood.client.client import TrainingClient
from sapwood.client.passes import LossTerm
from sapwood.client.served import ServedPolicy
from sapwood.data.records import Example
from sapwood.engine.setup import make_scorer
from sapwood.episodes.episode import Episode
from sapwood.episodes.player import Player, Task, check_failures
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context
from sapwood.methods.rl.queue import Place, RolloutQueue
from sapwood.methods.rl.rollouts import Rollout
from sapwood.models.load import load_classifier
from sapwood.rewards.batch import RewardResult, reward_batch
from sapwood.rewards.combined import Rewards
from sapwood.rewards.model import RewardModelFunction
from sapwood.runtime.hashing import derive
from sapwood.sampling.completions import Request
from sapwood.sampling.sampler import Sampler


@dataclass(frozen=True)
class Draw:
    """A group that is to be sampled."""

    example: Example
    seeds: Sequence[int | None]  # one for each episode; None is greedy
    row_seed: int  # as in `Task`


@dataclass(frozen=True)
class Outcome:
    """An episode, of one turn if it is a plain completion, and what the rewards made of it."""

    episode: Episode
    score: float | None
    per_token: list[float] | None
    parts: Mapping[str, float | None]
    extras: Mapping[str, Any]
    logged: Mapping[str, float]  # what the rewards logged for the call that it was in


Group = list[Outcome]


@dataclass(frozen=True)
class Collected:
    rollouts: list[Rollout]  # those to train on
    metrics: dict[str, LossTerm]
    samples: Sequence[Mapping[str, Any]] = ()


def load_rewards(context: Context, per_token: bool) -> Rewards | None:
    config, data = context.config, context.data
    if not config.reward:
        return None

    def load_model(name: str) -> Any:
        placement = context.setup.placement
        return RewardModelFunction(name, lambda name: make_scorer(load_classifier(name, placement), config))

    rewards = Rewards.load(config.reward, load_model=load_model, per_token=per_token)
    offered = ["environments"] if config.rollout.environment else []
    rewards.check_examples(chain(data.train, data.eval), data.renderer, offered)
    return rewards


class RolloutWorker:
    def __init__(
        self,
        context: Context,
        policy: TrainingClient,
        rewards: Rewards | None,
        *,
        greedy_baseline: bool = False,
        trains_slots: bool = False,
        mask_truncated: bool = False,
        resample: int = 0,
        keeps_unscored: bool = False,
    ) -> None:
        """With `keeps_unscored`, for a method that needs no reward, an episode that has none counts as scoring 0."""
        self._context, self._policy, self._rewards = context, policy, rewards
        self._greedy, self._trains_slots, self._mask_truncated = greedy_baseline, trains_slots, mask_truncated
        self._attempts, self._keeps_unscored = resample, keeps_unscored
        config, data = context.config, context.data
        self._served = ServedPolicy(policy, context.setup) if config.rollout.server else None
        self._queue = (
            RolloutQueue(context, self._served, self._play_at)
            if config.rollout.max_staleness and self._served
            else None
        )
        has_images = any(each.table.index["images"].any() for each in (data.train, data.eval))
        if has_images and (config.rollout.server or config.rollout.log_rollouts):
            key = "server" if config.rollout.server else "log_rollouts"
            raise SapwoodError(f"Some prompts have images, and rollout.{key} takes only token ids. Remove it.")
        self._player = Player(config, data.renderer, data.max_length) if config.rollout.has_episodes else None
        self._has_scores = bool(rewards or (self._player and self._player.reward_name))
        if not (self._has_scores or keeps_unscored):
            self.close()
            raise SapwoodError(
                "Nothing would score an episode: rollout.environment has no get_reward() and no step(text). "
                "Add one, or set a reward, such as reward=rewards.py:name."
            )

    def collect(self, examples: Sequence[Example], step: int) -> Collected:
        """Where sampling runs ahead, the step gets the groups that have ended, which need not be for `examples`."""
        began = time.monotonic()
        if self._queue:
            places, examples, played = self._queue.take(step)
        else:
            places = [Place(step, row) for row in range(len(examples))]
            played = self._play_now(list(map(self._draw, examples, places)))
        waited, groups = time.monotonic() - began, self._scored(examples, played, step - 1)
        baselines = [group.pop().score if self._greedy else 0.0 for group in groups]
        # Resampling favours the prompts that the model sometimes fails, so the figures are of the first draw.
        metrics = self._describe([outcome for group in groups for outcome in group])
        if None in baselines:  # a group with no baseline is as good as unscored
            pairs = zip(groups, baselines, strict=True)
            metrics["unscored"] = mean_of([None in (o.score, baseline) for group, baseline in pairs for o in group])
        if self._attempts:
            metrics["resampled"] = LossTerm(self._resample(examples, places, groups, step), len(groups))
        if self._served:
            metrics |= _staleness(groups, self._policy.step)
            metrics |= {"rollout_wait": LossTerm(waited, 1), "servers": LossTerm(self._served.ready, 1)}
        settings = self._context.config.rollout
        shown = None if settings.log_rollouts else settings.log_groups
        samples = self._samples(examples[:shown], groups[:shown], step, is_eval=False)
        return Collected(self._rollouts(examples, groups, baselines), metrics, samples)

    def evaluate(self, examples: Sequence[Example], step: int) -> Collected:
        """The greedy episode for each eval prompt, whose environment is given the same seed every time."""
        seed = self._context.config.train.seed
        draws = [Draw(each, [None], derive(seed, "held out", each.origin)) for each in examples]
        groups = self._scored(examples, self._play_now(draws), step)
        metrics = self._describe([group[0] for group in groups])
        samples = self._samples(examples, groups, step, is_eval=True)
        return Collected(self._rollouts(examples, groups, [0.0] * len(groups)), metrics, samples)

    def state(self) -> dict[str, Any]:
        """For its method's."""
        return {"queue": self._queue.state(self._policy.step)} if self._queue else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._queue:
            self._queue.restore(state.get("queue", {}))

    def close(self) -> None:
        if self._player:
            self._player.close()
        if self._served:
            self._served.close()

    def _draw(self, example: Example, place: Place, attempt: int = 0) -> Draw:
        seed, size = self._context.config.train.seed, self._context.config.rollout.group_size
        seeds = [derive(seed, "reply", *place, i, attempt) for i in range(size)]
        return Draw(example, [*seeds, *[None] * self._greedy], derive(seed, "row", *place, attempt))

    def _resample(self, examples: Sequence[Example], places: Sequence[Place], groups: list[Group], step: int) -> int:
        """Replaces the groups that have no signal. Returns how many more groups were sampled."""
        count = 0
        for attempt in range(1, self._attempts + 1):
            flat = [row for row, group in enumerate(groups) if len({o.score for o in self._usable(group)}) < 2]
            if not flat:
                break
            played = self._play_now([self._draw(examples[row], places[row], attempt) for row in flat])
            for row, group in zip(flat, self._scored([examples[row] for row in flat], played, step - 1), strict=True):
                groups[row] = group
            count += len(flat)
        return count

    def _play_now(self, draws: Sequence[Draw]) -> list[list[Episode]]:
        if self._served:
            return self._served.run(partial(self.play, draws=draws))
        return self._policy.sampling(draws, self.play, self._context.config.rollout, once=self._player is not None)

    def _play_at(self, example: Example, place: Place, sampler: Sampler) -> list[Episode]:
        return self.play(sampler, [self._draw(example, place)])[0]

    def _scored(self, examples: Sequence[Example], played: Sequence[list[Episode]], steps_done: int) -> list[Group]:
        """An episode is scored by the process that played it, which has its environment."""
        check_failures([episode for group in played for episode in group])
        jobs, score = list(zip(examples, played, strict=True)), partial(self._score, steps_done)
        if self._served and self._context.config.rollout.environment:  # the first has played them all
            return self._policy.map([jobs], lambda own: [score(own[0])])[0]
        return self._policy.map(jobs, score)

    def play(self, sampler: Sampler, draws: Sequence[Draw]) -> list[list[Episode]]:
        """It needs only the sampler, and any thread may call it."""
        if self._player is None:
            prompts = [(draw.example.tree.branches[0], draw.seeds) for draw in draws]
            groups = sampler.sample([Request(prompt.ids, seeds, prompt.images) for prompt, seeds in prompts])
            return [list(map(Episode.of, group)) for group in groups]
        tasks = [Task(draw.example, seed, draw.row_seed) for draw in draws for seed in draw.seeds]
        episodes = iter(self._player.play(tasks, sampler))
        return [[next(episodes) for _ in draw.seeds] for draw in draws]

    def _score(self, steps_done: int, jobs: Sequence[tuple[Example, list[Episode]]]) -> list[Group]:
        owners = [example for example, group in jobs for _ in group]
        episodes, context = [episode for _, group in jobs for episode in group], self._context
        progress = steps_done, context.steps, steps_done * context.config.train.batch_size / len(context.data.train)
        if self._player:
            result = self._player.score(self._rewards, owners, episodes, *progress)
        elif self._rewards:
            completions = [episode.completions[0] for episode in episodes]
            result = self._rewards.score(reward_batch(owners, completions, context.data.renderer, *progress))
        else:
            result = RewardResult([None] * len(episodes), [None] * len(episodes), {}, {}, {})
        outcomes = (
            Outcome(
                episode,
                result.totals[i],
                result.per_token[i],
                {name: scores[i] for name, scores in result.parts.items()},
                {name: values[i] for name, values in result.extras.items()},
                result.metrics,
            )
            for i, episode in enumerate(episodes)
        )
        return [[next(outcomes) for _ in group] for _, group in jobs]

    def _usable(self, group: Group) -> Group:
        left_out = ("failed", "length") if self._mask_truncated else ("failed",)
        return [o for o in group if o.episode.finish not in left_out and (o.score is not None or self._keeps_unscored)]

    def _rollouts(
        self, examples: Sequence[Example], groups: Sequence[Group], baselines: Sequence[float | None]
    ) -> list[Rollout]:
        return [
            replace(self._rollout(outcome, row, baseline), teacher_prompt=examples[row].teacher)
            for row, (group, baseline) in enumerate(zip(groups, baselines, strict=True))
            if baseline is not None
            for outcome in self._usable(group)
        ]

    def _rollout(self, outcome: Outcome, row: int, baseline: float) -> Rollout:
        episode, per_token = outcome.episode, outcome.per_token
        turns = [completion.branch(train_slots=self._trains_slots) for completion in episode.completions]
        pairs = zip(turns, episode.completions, strict=True)
        columns = np.flatnonzero(np.concatenate([turn.trained[len(each.prompt) :] for turn, each in pairs]))
        if per_token is not None:  # the reward of a token that is not trained goes to the last one that is
            per_token = np.add.reduceat(per_token, np.r_[0, columns[1:]]).tolist()
        logprobs = np.concatenate([completion.logprobs for completion in episode.completions])[columns].tolist()
        branch, *forks = episode.branches if self._player else turns
        places = episode.places if forks else ()
        return Rollout(
            branch, row, outcome.score or 0.0, per_token, baseline, logprobs, outcome.parts, tuple(forks), places
        )

    def _describe(self, everything: list[Outcome]) -> dict[str, LossTerm]:
        outcomes = [o for o in everything if not o.episode.failure]
        episodes, logged = [o.episode for o in outcomes], dict.fromkeys(name for o in outcomes for name in o.logged)
        completions = [completion for episode in episodes for completion in episode.completions]
        metrics = {
            "reward": mean_of([o.score for o in outcomes]),
            **{f"reward/{name}": mean_of([o.parts[name] for o in outcomes]) for name in everything[0].parts},
            **{f"logged/{name}": mean_of([o.logged.get(name) for o in outcomes]) for name in logged},
            "reply_length": mean_of([len(episode.ids) for episode in episodes]),
            "entropy": mean_of([each for c in completions for each in compress(c.entropy, c.chosen)]),
            "truncated": mean_of([episode.finish == "length" for episode in episodes]),
            "unscored": mean_of([o.score is None for o in outcomes]),
        }
        if self._served:
            del metrics["entropy"]
        if not self._has_scores:
            del metrics["reward"], metrics["unscored"]
        if self._player:
            metrics |= {
                "turns": mean_of([episode.turns for episode in episodes]),
                "out_of_turns": mean_of([episode.finish == "turns" for episode in episodes]),
                "failed": LossTerm(len(everything) - len(outcomes), len(everything)),
            }
        if any(episode.tools for episode in episodes):
            calls = [episode.tool_calls for episode in episodes]
            metrics["tool_calls"] = mean_of(calls)
            metrics["tool_errors"] = LossTerm(sum(episode.tool_errors for episode in episodes), sum(calls))
        return metrics

    def _samples(
        self, examples: Sequence[Example], groups: Sequence[Group], step: int, *, is_eval: bool
    ) -> list[dict[str, Any]]:
        return [
            {"step": step, "held_out": is_eval, "origin": example.origin, "prompt": o.episode.prompt or example.prompt}
            | (o.episode.line() if self._player else {"reply": o.episode.completions[0].text})
            | (self._tokens(o) if self._context.config.rollout.log_rollouts and not o.episode.failure else {})
            | {"finish": o.episode.finish, "reward": o.score, "rewards": o.parts}
            | ({"extras": o.extras} if o.extras else {})
            for example, group in zip(examples, groups, strict=True)
            for o in group
        ]

    def _tokens(self, outcome: Outcome) -> dict[str, Any]:
        """What a later run needs to train on it."""
        rollout = self._rollout(outcome, 0, 0.0)
        if any(branch.images or branch.latents is not None for branch in rollout.branches):
            raise SapwoodError("A rollout has images or latents, and rollout.log_rollouts takes only ids. Remove it.")
        logprobs, places = np.array(rollout.sampled_logp), rollout.places or [np.arange(rollout.length)]
        return {
            "sequences": outcome.episode.line()["sequences"],
            "logprobs": [logprobs[each].tolist() for each in places],
        }


def _staleness(groups: Sequence[Group], steps_done: int) -> dict[str, LossTerm]:
    completions = (completion for group in groups for o in group for completion in o.episode.completions)
    ages = [steps_done - version for completion in completions for version in completion.versions]
    return {"staleness": mean_of(ages), "staleness_max": LossTerm(max(ages, default=0), 1)}


def mean_of(values: Sequence[float | None]) -> LossTerm:
    """A mean that leaves None out."""
    known = [value for value in values if value is not None]
    return LossTerm(sum(known), len(known))
