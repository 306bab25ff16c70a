"""Rows from files that join each step beside its own rollouts: logged rollouts, and an expert's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sapwood.client.passes import ForwardPass
from sapwood.config.data import DataSettings, Sources
from sapwood.config.inference import RENDERING_KEYS
from sapwood.config.off_policy import Correction, OffPolicySettings, ReplaySettings
from sapwood.config.root import Config
from sapwood.data.prepare import prepare
from sapwood.data.records import Example, Kind
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context
from sapwood.methods.rl import logged
from sapwood.methods.rl.rollouts import Rollout
from sapwood.methods.supervised import likelihood_pass
from sapwood.runtime.hashing import derive

# The reading keys of `data` describe its own files. These sources state theirs.
SHARED_KEYS = (RENDERING_KEYS - {"style"}) | {"truncation", "skip_malformed", "workers", "cache"}


class Cycle:
    """Rows that are gone through in a new, seeded order each time, so that a step's follow from its number."""

    def __init__(self, config: Config, sources: Sources, kind: Kind, count: int | None) -> None:
        shared = {key: getattr(config.data, key) for key in SHARED_KEYS}
        self.data = prepare(DataSettings(train=sources, **shared), config.model, kind, config.train.seed)
        self._seed, self._count = derive(config.train.seed, kind), count or config.train.batch_size

    def batch(self, step: int) -> list[Example]:
        examples = self.data.train
        places = [divmod(place, len(examples)) for place in range((step - 1) * self._count, step * self._count)]
        epochs = {epoch for epoch, _ in places}
        orders = {each: np.random.default_rng(derive(self._seed, each)).permutation(len(examples)) for each in epochs}
        return [examples[int(orders[epoch][index])] for epoch, index in places]


class Mixture:
    def __init__(self, context: Context, settings: OffPolicySettings, correction: Correction | None) -> None:
        self._config = config = context.config
        self._expert_weight = settings.expert_weight
        self.expert = Cycle(config, settings.expert, "supervised", settings.expert_rows) if settings.expert else None
        self.replay: Cycle | None = None
        if isinstance(settings, ReplaySettings) and settings.replay:
            self.replay = Cycle(config, settings.replay, "scored", settings.replay_groups)
            logged.check(self.replay.data.train, "method.replay", correction)

    def replayed(self, step: int, first_group: int) -> list[Rollout]:
        return logged.collect(self.replay.batch(step), first_group).rollouts if self.replay else []

    def expert_passes(self, step: int, device: torch.device) -> list[ForwardPass]:
        if not self.expert:
            return []
        return [likelihood_pass(self.expert.batch(step), device, "expert_loss", self._expert_weight)]

    def state(self) -> dict[str, Any]:
        cycles = {"method.replay": self.replay, "method.expert": self.expert}
        return {key: cycle.data.fingerprint for key, cycle in cycles.items() if cycle}

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, fingerprint in self.state().items():
            if state.get(key, fingerprint) != fingerprint and not self._config.train.from_:  # a fork may have others
                raise SapwoodError(
                    f"The rows of {key} are not those that the run in {self._config.output} started with. "
                    f"Restore them, or go on in another output with train.from={self._config.output}."
                )
