"""The frozen teacher's states, which the student's are aligned with: cached before training, or made at each step."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sapwood.client.client import TrainingClient
from sapwood.config.latent import LatentSettings
from sapwood.data.records import Example
from sapwood.engine.latents import Layers, Row
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context
from sapwood.methods.latent.lineage import check_packed, check_teacher
from sapwood.runtime.caches import TensorCache
from sapwood.runtime.hashing import digest
from sapwood.trees.packing import Indices
from sapwood.trees.tree import Branch
from sapwood.trees.visibility import Role, attention_mask


@dataclass(frozen=True)
class Alignment:
    """Which states of the student and the teacher are compared. Positions are matched in order."""

    settings: LatentSettings

    @property
    def layers(self) -> Layers:
        # Stage 3's last output is the latent itself, which is its slot's input.
        return (
            "input"
            if self.settings.stage == 3 and self.settings.alignment_layers == "last"
            else self.settings.alignment_layers
        )

    def in_student(self, branch: Branch) -> Indices:
        if self.settings.stage == 3:
            return np.flatnonzero(branch.roles == Role.SLOT)
        roles = (Role.END,) if self.settings.alignment_at == "end" else (Role.OPEN, Role.OBSERVATION)
        return np.flatnonzero(np.isin(np.asarray(branch.roles), roles))

    def in_teacher(self, branch: Branch) -> Indices:
        if self.settings.alignment_at != "end":
            return self.in_student(branch)
        auxiliary = np.isin(np.asarray(branch.roles), (Role.AUXILIARY_PATCH, Role.AUXILIARY_FRAME))
        return np.array([image.stop - 1 for image in branch.images if auxiliary[image.start]], dtype=np.int64)


class Teacher:
    def __init__(self, context: Context, settings: LatentSettings) -> None:
        self._alignment = Alignment(settings)
        model, self._rules = check_teacher(context, settings)
        client = TrainingClient.frozen(context.setup, model)
        check_packed(client.scorer)
        keys = client.scorer.fingerprint(client.adapter)
        if context.saved_reference not in (None, keys.weights):
            raise SapwoodError(
                f"The weights of the teacher {model.name} are not those that the run in {context.config.output} "
                "started with. Restore its files, or set another output."
            )
        self.key = keys.weights
        self._online = client if settings.online_teacher else None
        if self._online is None:
            self._cache = TensorCache(f"teacher/{keys.scores}")
            with client.unsharded():  # once, and not for each batch
                for examples in context.upcoming("Teacher states", False):
                    self._fill(client, [row for row in map(self._row, examples) if row])
            del client
            gc.collect()  # the teacher leaves memory before the student comes in

    def __call__(self, examples: Sequence[Example]) -> dict[int, Tensor]:
        """For the index of each of `examples` that has any, the states [layers, positions, width]."""
        rows = {index: row for index, example in enumerate(examples) if (row := self._row(example))}
        if self._online is None:
            return {index: self._cached(row, examples[index].origin) for index, row in rows.items()}
        return dict(
            zip(rows, self._online.scorer.hidden_states(list(rows.values()), self._alignment.layers), strict=True)
        )

    def _row(self, example: Example) -> Row | None:
        assert example.teacher is not None
        branch = example.teacher.branches[0]
        watched, own = self._alignment.in_teacher(branch), self._alignment.in_student(example.tree.branches[0])
        if len(watched) != len(own):
            raise SapwoodError(
                f"{example.origin} has {len(own)} positions to align in the student's layout and {len(watched)} in "
                "the teacher's. Check its markup, or raise data.max_length."
            )
        if not len(watched):
            return None
        branch = branch.prefix(watched[-1] + 1)  # what follows changes nothing that is watched
        return Row(branch, attention_mask(np.asarray(branch.roles), self._rules), watched)

    def _key(self, row: Row) -> str:
        arrays = np.asarray(row.branch.roles), row.watched
        return digest(*row.branch.content(), *arrays, repr(self._rules), self._alignment.layers)

    def _fill(self, client: TrainingClient, rows: list[Row]) -> None:
        keyed = {self._key(row): row for row in rows}
        lacking = dict.fromkeys(key for key in keyed if self._cache.get(key) is None)
        missing = sorted(client.union(lacking))
        computed = client.scorer.hidden_states([keyed[key] for key in missing], self._alignment.layers)
        for key, states in zip(missing, computed, strict=True):
            if key in lacking:
                self._cache.put(key, states)

    def _cached(self, row: Row, origin: str) -> Tensor:
        if (states := self._cache.get(self._key(row))) is None:
            raise SapwoodError(
                f"The teacher's states for {origin} have gone from the cache. Run the same command to rebuild them."
            )
        return states
