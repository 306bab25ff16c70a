"""Collects a step's rollouts: samples completions or plays episodes, and has the rewards score them."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from sapwood.client.client import TrainingClient
from sapwood.client.passes import LossTerm
from sapwood.client.served import ServedPolicy
from sapwood.data.records import Example
from sapwood.engine.setup import make_scorer
from sapwood.episodes.episode import Episode
from sapwood.episodes.player import Player, Task, check_failures
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context
from sapwood.methods.rl.outcomes import Group, Outcome, describe, sample_lines, staleness
from sapwood.methods.rl.queue import Place, RolloutQueue
from sapwood.methods.rl.rollouts import Rollout
from sapwood.models.load import load_classifier
from sapwood.rewards.batch import RewardResult, reward_batch
from sapwood.rewards.combined import Rewards
from sapwood.rewards.model import RewardModelFunction
from sapwood.runtime.hashing import derive
from sapwood.sampling.completions import Request
from sapwood.sampling.sampler import Sampler

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    """A group that is to be sampled."""

    example: Example
    seeds: Sequence[int | None]  # one for each episode; None is greedy
    row_seed: int  # as in `Task`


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
        config, data, settings = context.config, context.data, context.config.rollout
        self._context, self._settings, self._policy, self._rewards = context, settings, policy, rewards
        self._greedy, self._trains_slots, self._mask_truncated = greedy_baseline, trains_slots, mask_truncated
        self._attempts, self._keeps_unscored = resample, keeps_unscored
        has_images = any(each.table.index["images"].any() for each in (data.train, data.eval))
        if has_images and (settings.server or settings.log_rollouts):
            key = "server" if settings.server else "log_rollouts"
            raise SapwoodError(f"Some prompts have images, and rollout.{key} takes only token ids. Remove it.")
        self._served = served = ServedPolicy(policy, context.setup) if settings.server else None
        self._queue = RolloutQueue(context, served, self._play_at) if served and settings.max_staleness else None
        self._player = Player(config, data.renderer, data.max_length) if settings.has_episodes else None
        self._has_scores = bool(rewards or (self._player and self._player.gives_rewards))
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
        waited = time.monotonic() - began
        groups = self._scored(examples, played, step - 1)
        if self._greedy:
            groups = [Group(group.example, group.outcomes[:-1], group.outcomes[-1].score) for group in groups]
        # Resampling favours the prompts that the model sometimes fails, so the figures are of the first draw.
        metrics = describe(groups, self._settings, has_scores=self._has_scores)
        if self._attempts:
            metrics["resampled"] = LossTerm(self._resample(groups, places, step), len(groups))
        if self._served:
            metrics |= staleness(groups, self._policy.step)
            metrics |= {"rollout_wait": LossTerm(waited, 1), "servers": LossTerm(self._served.ready, 1)}
        return Collected(self._rollouts(groups), metrics, sample_lines(groups, self._settings, step, held_out=False))

    def evaluate(self, examples: Sequence[Example], step: int) -> Collected:
        """The greedy episode for each eval prompt, whose environment is given the same seed every time."""
        seed = self._context.config.train.seed
        draws = [Draw(each, [None], derive(seed, "held out", each.origin)) for each in examples]
        groups = self._scored(examples, self._play_now(draws), step)
        metrics = describe(groups, self._settings, has_scores=self._has_scores)
        return Collected(self._rollouts(groups), metrics, sample_lines(groups, self._settings, step, held_out=True))

    def state(self) -> dict[str, Any]:
        return {"queue": self._queue.state(self._policy.step)} if self._queue else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        saved = state.get("queue", {})
        if self._queue:
            self._queue.restore(saved)
        elif late := sum(step <= self._context.start for step, _ in saved.get("owed", ())):
            logger.warning(
                "The forked run had trained %d prompts ahead of their turn, in place of slower ones. With no "
                "rollout.max_staleness, those are trained again and the slower ones are not.",
                late,
            )

    def close(self) -> None:
        if self._player:
            self._player.close()
        if self._served:
            self._served.close()

    def _draw(self, example: Example, place: Place, attempt: int = 0) -> Draw:
        """A greedy baseline's episode comes last."""
        seed = self._context.config.train.seed
        seeds = [derive(seed, "reply", *place, i, attempt) for i in range(self._settings.group_size)]
        return Draw(example, [*seeds, *[None] * self._greedy], derive(seed, "row", *place, attempt))

    def _play(self, sampler: Sampler, draws: Sequence[Draw]) -> list[list[Episode]]:
        """It needs only the sampler, and any thread may call it."""
        if self._player is None:
            prompts = [(draw.example.tree.branches[0], draw.seeds) for draw in draws]
            groups = sampler.sample([Request(prompt.ids, seeds, prompt.images) for prompt, seeds in prompts])
            return [list(map(Episode.of, group)) for group in groups]
        tasks = [Task(draw.example, seed, draw.row_seed) for draw in draws for seed in draw.seeds]
        episodes = iter(self._player.play(tasks, sampler))
        return [[next(episodes) for _ in draw.seeds] for draw in draws]

    def _play_now(self, draws: Sequence[Draw]) -> list[list[Episode]]:
        """On the weights as they are."""
        if self._served:
            return self._served.run(partial(self._play, draws=draws))
        return self._policy.sampling(draws, self._play, self._settings, once=self._player is not None)

    def _play_at(self, example: Example, place: Place, sampler: Sampler) -> list[Episode]:
        """For the queue."""
        return self._play(sampler, [self._draw(example, place)])[0]

    def _scored(self, examples: Sequence[Example], played: Sequence[list[Episode]], steps_done: int) -> list[Group]:
        """An episode is scored by the process that played it, which has its environment."""
        check_failures([episode for group in played for episode in group])
        jobs, score = list(zip(examples, played, strict=True)), partial(self._score, steps_done)
        if self._served and self._settings.environment:  # the first has played them all
            outcomes = self._policy.map([jobs], lambda own: [score(own[0])])[0]
        else:
            outcomes = self._policy.map(jobs, score)
        return list(map(Group, examples, outcomes))

    def _score(self, steps_done: int, jobs: Sequence[tuple[Example, list[Episode]]]) -> list[list[Outcome]]:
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
        outcomes = (Outcome.of(episode, result, index) for index, episode in enumerate(episodes))
        return [[next(outcomes) for _ in group] for _, group in jobs]

    def _resample(self, groups: list[Group], places: Sequence[Place], step: int) -> int:
        """Replaces the groups that have no signal. Returns how many more groups were sampled."""
        count = 0
        for attempt in range(1, self._attempts + 1):
            flat = [row for row, group in enumerate(groups) if len({o.score for o in self._usable(group)}) < 2]
            if not flat:
                break
            examples = [groups[row].example for row in flat]
            played = self._play_now([self._draw(groups[row].example, places[row], attempt) for row in flat])
            for row, group in zip(flat, self._scored(examples, played, step - 1), strict=True):
                groups[row] = group
            count += len(flat)
        return count

    def _usable(self, group: Group) -> list[Outcome]:
        left_out = ("failed", "length") if self._mask_truncated else ("failed",)
        scored = [o for o in group.outcomes if o.score is not None or self._keeps_unscored]
        return [o for o in scored if o.episode.finish not in left_out]

    def _rollouts(self, groups: Sequence[Group]) -> list[Rollout]:
        return [
            replace(rollout, group=row, baseline=group.baseline, teacher_prompt=group.example.teacher)
            for row, group in enumerate(groups)
            if group.baseline is not None
            for rollout in (o.rollout(trains_slots=self._trains_slots) for o in self._usable(group))
        ]
