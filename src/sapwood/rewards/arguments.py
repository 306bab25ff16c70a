"""The keyword arguments of a reward function, which are those of TRL's GRPO trainer."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sapwood.rewards import images
from sapwood.rewards.batch import RewardBatch

ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
WHEN_NAMED = ("truncated", "tools")


@dataclass(frozen=True)
class TrainerState:
    """The attributes of `transformers.TrainerState` that rewards read."""

    global_step: int
    max_steps: int
    epoch: float
    is_world_process_zero: bool
    is_local_process_zero: bool


@dataclass(frozen=True)
class Log:
    """What one reward logs during one call."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):  # the mean of an empty selection is no reason to stop a run
            self.metrics.setdefault(str(name), []).append(value)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(plain, values))


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: tuple[str, ...]
    positional_only: tuple[str, ...]  # those of `required` that no keyword can fill
    bound: frozenset[str]  # by a partial, whose choice a column of the same name must not replace
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        bound = frozenset(function.keywords if isinstance(function, partial) else ())
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # compiled functions may have none
            return cls(frozenset(), (), (), bound, takes_any=True)
        single = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p for p in single if p.default is p.empty]
        return cls(
            named=frozenset(p.name for p in single if p.kind != p.POSITIONAL_ONLY),
            required=tuple(p.name for p in required),
            positional_only=tuple(p.name for p in required if p.kind == p.POSITIONAL_ONLY),
            bound=bound,
            takes_any=any(p.kind == p.VAR_KEYWORD for p in parameters),
        )

    def arguments(self, batch: RewardBatch, columns: Collection[str], log: Log) -> dict[str, Any]:
        """What to call the function with. All but environments is copied, so that the function may change it."""
        always = (*ALWAYS, "environments") if batch.environments else ALWAYS
        offered = dict.fromkeys([*always, *WHEN_NAMED, *self.required, *columns])
        return {
            name: self._argument(name, batch, log)
            for name in offered
            if name not in self.bound
            and (name in self.named or (self.takes_any and (name in always or name in columns)))
        }

    def _argument(self, name: str, batch: RewardBatch, log: Log) -> Any:
        if name in ("log_metric", "log_extra"):
            return getattr(log, name)
        if name == "trainer_state":
            first, first_here = (os.environ.get(rank, "0") == "0" for rank in ("RANK", "LOCAL_RANK"))
            return TrainerState(batch.step, batch.total_steps, batch.epoch, first, first_here)
        if name == "environments" and batch.environments:
            return list(batch.environments)
        if name == "completion_ids":
            return [list(ids) for ids in batch.completion_ids]
        if name in ALWAYS or (name in WHEN_NAMED and name in self.named):
            values = getattr(batch, name)
        else:
            values = [row.get(name) for row in batch.columns]
        values = [deepcopy(value) for value in values]  # one by one: a group's completions share their row
        if batch.images and name == "prompts":
            return list(map(images.in_prompt, values, batch.images))
        if batch.images and name in images.COLUMNS:
            return [images.in_column(cell, shown, name) for cell, shown in zip(values, batch.images, strict=True)]
        return values


def plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars as Python lists and numbers; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value
