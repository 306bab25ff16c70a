"""VLPO (arXiv 2511.21395): GRPO in which a reply's latents are actions too, each with a Gaussian's log-probability."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sapwood.config.methods import VLPOSettings
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context, Term, Work
from sapwood.methods.latent.lineage import check_stage
from sapwood.methods.policy.collector import mean_of
from sapwood.methods.policy.gradient import PolicyGradient
from sapwood.methods.policy.rollouts import Scored
from sapwood.runtime.files import digest
from sapwood.runtime.latent_record import LatentRecord
from sapwood.trees.visibility import Rules

logger = logging.getLogger(__name__)


class VLPO(PolicyGradient):
    settings: VLPOSettings

    def __init__(self, context: Context) -> None:
        config = context.config
        record = check_stage(config.model, "model", (3,), "vlpo starts from")
        slots = config.rollout.latent_slots or (record.slots if record else None)
        if slots is None:
            raise SapwoodError(
                f"{config.model.name} does not record how many latents make a block. Set rollout.latent_slots."
            )
        super().__init__(context)
        self.ask = replace(self.ask, latent_sigma=self.settings.sigma)
        rules = record.rules if record else Rules()
        LatentRecord(3, slots, rules).write(self.policy.scorer.runner.model.generation_config)
        self._shortest: dict[str, int] = {}  # by prompt, the length of its shortest correct reply in earlier steps
        self._correct: list[Scored] = []  # of the step that is under way

    def learn(self, replies: Sequence[Scored], step: int) -> Work:
        self._correct = list(filter(_is_correct, replies))
        penalties = [self._length_penalty(reply) for reply in replies]
        groups: dict[int, list[Scored]] = defaultdict(list)
        for reply, penalty in zip(replies, penalties, strict=True):
            groups[reply.group].append(replace(reply, score=reply.score - penalty))
        most = self.settings.max_accuracy
        kept = [group for group in groups.values() if most is None or 0 < fmean(map(_is_correct, group)) <= most]
        work = super().learn([reply for group in kept for reply in group], step)
        if not work.metrics:
            remedy = "Use harder prompts, or raise rollout.temperature or method.max_accuracy"
            logger.warning(
                "Step %d is skipped: no group was kept. A reply is correct when the first reward gives it 1, and "
                "%d of %d were. %s.",
                *(step, len(self._correct), len(replies)),
                remedy if self._correct else "Check that reward in samples.jsonl, or use easier prompts",
            )
        metrics = {
            "accuracy": Term(len(self._correct), len(replies)),
            "kept_share": Term(len(kept), len(groups)),
            "length_penalty": mean_of(penalties),
            "latent_rate": mean_of([reply.branch.latents is not None for reply in replies]),
        }
        return replace(work, metrics={**metrics, **work.metrics})

    def _length_penalty(self, reply: Scored) -> float:
        shortest = self._shortest.get(_prompt_key(reply), _length(reply))
        return self.settings.length_penalty * max(0, _length(reply) - shortest)

    def observe(self, metrics: Mapping[str, Any]) -> None:
        super().observe(metrics)
        for reply in self._correct if self.settings.length_penalty else ():
            key = _prompt_key(reply)
            self._shortest[key] = min(_length(reply), self._shortest.get(key, _length(reply)))

    def state(self) -> dict[str, Any]:
        return super().state() | {"shortest_correct": self._shortest}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._shortest = dict(state.get("shortest_correct", {}))


def _is_correct(reply: Scored) -> bool:
    return next(iter(reply.parts.values())) == 1


def _length(reply: Scored) -> int:
    return len(reply.branch) - reply.branch.prompt_length


def _prompt_key(reply: Scored) -> str:
    return digest(*reply.branch.prefix(reply.branch.prompt_length).content())
