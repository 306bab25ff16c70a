"""VLPO (arXiv 2511.21395): GRPO in which latents are actions too, each with a Gaussian's log-probability."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.client.passes import LossTerm
from sapwood.config.methods import VLPOSettings
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.methods.base import Context, StepPlan
from sapwood.methods.latent.lineage import check_stage
from sapwood.methods.rl.outcomes import mean_of
from sapwood.methods.rl.policy_gradient import PolicyGradient
from sapwood.methods.rl.rollouts import Rollout
from sapwood.runtime.hashing import digest
from sapwood.trees.visibility import Rules

logger = logging.getLogger(__name__)


class VLPO(PolicyGradient):
    settings: VLPOSettings

    def __init__(self, context: Context) -> None:
        config = context.config
        record = check_stage(config.model, "model", (3,), "vlpo starts from")
        if not (config.rollout.latent_slots or (record and record.slots)):
            raise SapwoodError(
                f"{config.model.name} does not record how many latents make a block. Set rollout.latent_slots."
            )
        super().__init__(context)
        self.options = replace(self.options, latent_sigma=self.settings.sigma)
        thinking = self.policy.scorer.runner.controls.thinking(config.rollout)
        assert thinking is not None
        record = replace(record or LatentRecord(3, None, Rules()), slots=thinking.slots, shifted=thinking.shifted)
        record.write(self.policy.model.generation_config)
        self._shortest: dict[str, int] = {}  # by prompt, the length of its shortest correct completion in earlier steps
        self._correct: list[Rollout] = []  # of the step that is under way
        self._has_compared = False  # the latents within the groups of a step

    def learn(self, completions: Sequence[Rollout], step: int) -> StepPlan:
        self._correct = list(filter(_is_correct, completions))
        penalties = [self._length_penalty(completion) for completion in completions]
        groups: dict[int, list[Rollout]] = defaultdict(list)
        for completion, penalty in zip(completions, penalties, strict=True):
            groups[completion.group].append(replace(completion, score=completion.score - penalty))
        most = self.settings.max_accuracy
        kept = [group for group in groups.values() if most is None or 0 < fmean(map(_is_correct, group)) <= most]
        plan = super().learn([completion for group in kept for completion in group], step)
        if kept and not self._has_compared:
            self._has_compared = True
            if not any(map(_latents_differ, kept)):
                logger.warning(
                    "At step %d, the completions of each group have the same latents, since the same text comes before "
                    "them. While that holds, the latents' own term cancels, and vlpo trains the text as grpo would.",
                    step,
                )
        if not plan.metrics:
            remedy = "Use harder prompts, or raise rollout.temperature or method.max_accuracy"
            logger.warning(
                "Step %d is skipped: no group was kept. A completion is correct when the first reward gives it 1, and "
                "%d of %d were. %s.",
                *(step, len(self._correct), len(completions)),
                remedy if self._correct else "Check that reward in samples.jsonl, or use easier prompts",
            )
        metrics = {
            "accuracy": LossTerm(len(self._correct), len(completions)),
            "kept_share": LossTerm(len(kept), len(groups)),
            "length_penalty": mean_of(penalties),
            "latent_rate": mean_of([completion.branch.latents is not None for completion in completions]),
        }
        return replace(plan, metrics={**metrics, **plan.metrics})

    def _length_penalty(self, completion: Rollout) -> float:
        shortest = self._shortest.get(_prompt_key(completion), _length(completion))
        return self.settings.length_penalty * max(0, _length(completion) - shortest)

    def observe(self, metrics: Mapping[str, Any]) -> None:
        super().observe(metrics)
        for completion in self._correct if self.settings.length_penalty else ():
            key = _prompt_key(completion)
            self._shortest[key] = min(_length(completion), self._shortest.get(key, _length(completion)))

    def state(self) -> dict[str, Any]:
        return super().state() | {"shortest_correct": self._shortest}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._shortest = dict(state.get("shortest_correct", {}))


def _is_correct(completion: Rollout) -> bool:
    return next(iter(completion.parts.values())) == 1


def _latents_differ(group: Sequence[Rollout]) -> bool:
    """They follow from the ids before them."""
    branches = [each.branch for each in group]
    return len({b"" if each.slots is None else each.ids[: each.slots[-1]].tobytes() for each in branches}) > 1


def _length(completion: Rollout) -> int:
    return len(completion.branch) - completion.branch.prompt_length


def _prompt_key(completion: Rollout) -> str:
    return digest(*completion.branch.prefix(completion.branch.prompt_length).content())
