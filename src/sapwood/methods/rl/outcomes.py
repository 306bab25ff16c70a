"""Episodes with their scores, and the three things that come of them: rollouts, metrics and lines of samples.jsonl."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from sapwood.client.passes import LossTerm
from sapwood.config.rollout import RolloutSettings
from sapwood.data.records import Example
from sapwood.episodes.episode import Episode
from sapwood.errors import SapwoodError
from sapwood.methods.rl.rollouts import Rollout
from sapwood.rewards.batch import RewardResult


@dataclass(frozen=True)
class Outcome:
    """An episode, of one turn if it is a plain completion, and what the rewards made of it."""

    episode: Episode
    score: float | None
    per_token: list[float] | None
    parts: Mapping[str, float | None]
    extras: Mapping[str, Any]
    logged: Mapping[str, float]  # what the rewards logged for the call that it was in

    @classmethod
    def of(cls, episode: Episode, result: RewardResult, index: int) -> "Outcome":
        parts = {name: scores[index] for name, scores in result.parts.items()}
        extras = {name: values[index] for name, values in result.extras.items()}
        return cls(episode, result.totals[index], result.per_token[index], parts, extras, result.metrics)

    def rollout(self, *, trains_slots: bool = False) -> Rollout:
        """On its own, as yet in no group."""
        episode, per_token = self.episode, self.per_token
        turns = [completion.branch(train_slots=trains_slots) for completion in episode.completions]
        pairs = zip(turns, episode.completions, strict=True)
        trained = np.flatnonzero(np.concatenate([turn.trained[len(each.prompt) :] for turn, each in pairs]))
        if per_token is not None:  # the reward of a token that is not trained goes to the last one that is
            per_token = np.add.reduceat(per_token, np.r_[0, trained[1:]]).tolist()
        branch, *forks = episode.branches if len(turns) > 1 else turns
        return Rollout(
            branch,
            group=0,
            score=self.score or 0.0,
            per_token=per_token,
            sampled_logp=np.concatenate([each.logprobs for each in episode.completions])[trained].tolist(),
            parts=self.parts,
            forks=tuple(forks),
            places=episode.places if forks else (),
        )


@dataclass(frozen=True)
class Group:
    """The outcomes of one prompt."""

    example: Example
    outcomes: Sequence[Outcome]
    baseline: float | None = 0.0  # for ReMax, the greedy episode's score. With None, the group is as good as unscored.


def describe(groups: Sequence[Group], settings: RolloutSettings, *, has_scores: bool) -> dict[str, LossTerm]:
    """Episodes that failed count only in `failed`."""
    everything = [o for group in groups for o in group.outcomes]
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
        "unscored": mean_of(
            [None in (o.score, group.baseline) for group in groups for o in group.outcomes if not o.episode.failure]
        ),
    }
    if settings.server:
        del metrics["entropy"]
    if not has_scores:
        del metrics["reward"], metrics["unscored"]
    if settings.has_episodes:
        metrics["turns"] = mean_of([episode.turns for episode in episodes])
        metrics["out_of_turns"] = mean_of([episode.finish == "turns" for episode in episodes])
        metrics["failed"] = LossTerm(len(everything) - len(outcomes), len(everything))
    if any(episode.tools for episode in episodes):
        calls = [episode.tool_calls for episode in episodes]
        metrics["tool_calls"] = mean_of(calls)
        metrics["tool_errors"] = LossTerm(sum(episode.tool_errors for episode in episodes), sum(calls))
    return metrics


def staleness(groups: Sequence[Group], steps_done: int) -> dict[str, LossTerm]:
    completions = (completion for group in groups for o in group.outcomes for completion in o.episode.completions)
    ages = [steps_done - version for completion in completions for version in completion.versions]
    return {"staleness": mean_of(ages), "staleness_max": LossTerm(max(ages, default=0), 1)}


def mean_of(values: Sequence[float | None]) -> LossTerm:
    """A mean that leaves None out."""
    known = [value for value in values if value is not None]
    return LossTerm(sum(known), len(known))


def sample_lines(
    groups: Sequence[Group], settings: RolloutSettings, step: int, *, held_out: bool
) -> list[dict[str, Any]]:
    shown = groups if held_out or settings.log_rollouts else groups[: settings.log_groups]
    return [
        {"step": step, "held_out": held_out, "origin": group.example.origin}
        | {"prompt": o.episode.prompt or group.example.prompt}
        | (o.episode.line() if settings.has_episodes else {"reply": o.episode.completions[0].text})
        | (_tokens(o) if settings.log_rollouts and not o.episode.failure else {})
        | {"finish": o.episode.finish, "reward": o.score, "rewards": o.parts}
        | ({"extras": o.extras} if o.extras else {})
        for group in shown
        for o in group.outcomes
    ]


def _tokens(outcome: Outcome) -> dict[str, Any]:
    """What a later run needs to train on it."""
    rollout = outcome.rollout()
    if any(branch.images or branch.latents is not None for branch in rollout.branches):
        raise SapwoodError("A rollout has images or latents, and rollout.log_rollouts takes only ids. Remove it.")
    logprobs, places = np.array(rollout.sampled_logp), rollout.places or [np.arange(rollout.length)]
    return {"sequences": outcome.episode.line()["sequences"], "logprobs": [logprobs[each].tolist() for each in places]}
