"""One reward function, guarded: whatever goes wrong in it stops the run, and is never taken for a score."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from functools import cached_property, partial
from numbers import Real
from typing import Any

from sapwood.errors import SapwoodError
from sapwood.rewards.arguments import ALWAYS, WHEN_NAMED, Log, Signature, plain
from sapwood.rewards.awaiting import Job
from sapwood.rewards.batch import RewardBatch
from sapwood.rewards.builtin import AgainstReference
from sapwood.rewards.deadline import call_within
from sapwood.rewards.judge import JudgeReward
from sapwood.runtime.functions import describe_failure

Score = float | list[float] | None


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    timeout: float | None

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(self.function)

    def check(self, columns: Collection[str]) -> None:
        """Fails unless every argument that the function needs can be given."""
        if isinstance(self.function, JudgeReward):
            return self.function.judge.check(columns)
        present = f"The data has: {', '.join(sorted(columns)) or 'no columns'}."
        if isinstance(self.function, AgainstReference) and not self.function.among(columns):
            wanted = " or ".join(map(repr, self.function.columns[:3]))
            raise SapwoodError(
                f"The reward {self.name} needs right answers in a column {wanted}. {present} "
                "Name the column with reward.options.column."
            )
        if self.signature.positional_only:
            raise self._fault(f"takes '{self.signature.positional_only[0]}' by position only", "Drop the /.")
        offered = [*ALWAYS, *WHEN_NAMED, *columns]
        for name in self.signature.required:
            if name not in offered:
                nearest = get_close_matches(name, offered, n=1, cutoff=0.75)
                remedy = f"Did you mean '{nearest[0]}'?" if nearest else "Add it, or rename the argument."
                raise self._fault(f"needs a column '{name}', which the data lacks", f"{present} {remedy}")
        return None

    def call(self, batch: RewardBatch, columns: Collection[str], log: Log) -> Any:
        """What the function returns, which for an async one is yet to be awaited."""
        arguments = self._arguments(batch, columns, log)

        def run() -> Any:
            with self._blamed():
                result = self.function(**arguments)
                return list(result) if isinstance(result, Iterator) else result

        return call_within(self.timeout, run, self._overdue)

    def _arguments(self, batch: RewardBatch, columns: Collection[str], log: Log) -> dict[str, Any]:
        if isinstance(self.function, JudgeReward):
            return {"batch": batch, "log": log}
        if not isinstance(self.function, AgainstReference):
            return self.signature.arguments(batch, columns, log)
        columns = self.function.among(columns)  # so that no image is opened for it
        batch = replace(batch, completions=list(batch.answers or batch.completions))
        arguments = self.signature.arguments(batch, columns, log)
        return {name: arguments[name] for name in ("completions", *columns)}

    def job(self, awaitable: Awaitable[Any]) -> Job:
        async def run() -> Any:
            with self._blamed():
                try:
                    result = await awaitable
                except asyncio.CancelledError:
                    task = asyncio.current_task()
                    if task and task.cancelling():  # by `run_together`, which has an error to report already
                        return None
                    raise
                return list(result) if isinstance(result, Iterator) else result

        return Job(run(), self.timeout, self._overdue)

    def scores(self, result: Any, batch: RewardBatch, log: Log, *, per_token: bool) -> list[Score]:
        """The function's result as Python floats, once it is found sound."""
        remedy = "Return a list with one number, or None, per completion."
        values = plain(result)
        if not isinstance(values, list | tuple):
            raise self._fault(f"returned {values!r:.60}, which is not a list", remedy)
        if len(values) != len(batch):
            raise self._fault(f"returned {len(values)} scores for {len(batch)} completions", remedy)
        for column, extras in log.extras.items():
            if len(extras) != len(batch):
                cause = f"gave log_extra {len(extras)} values of '{column}' for {len(batch)} completions"
                raise self._fault(cause, "Log one per completion.")
        values = [*map(plain, values)]
        if all(value is None or (isinstance(value, list | tuple) and len(value) == 1) for value in values):
            values = [value and plain(value[0]) for value in values]  # of shape (N, 1), as a classifier's logits are
        return [self._score(value, batch, index, per_token) for index, value in enumerate(values)]

    def _score(self, value: Any, batch: RewardBatch, index: int, per_token: bool) -> Score:
        if value is None:
            return None
        if not isinstance(value, list | tuple):
            return self._number(value, index, "Return a finite number, or None to leave a completion unscored.")
        if not per_token:
            raise self._fault(
                f"returned a list for completion {index + 1}, but this method cannot use per-token rewards",
                "Return one number per completion, or choose a method that can, such as ppo.",
            )
        remedy = "A per-token reward has one finite number per completion id."
        if len(value) != (tokens := len(batch.completion_ids[index])):
            raise self._fault(f"returned {len(value)} scores for the {tokens} tokens of completion {index + 1}", remedy)
        return [self._number(plain(entry), index, remedy) for entry in value]

    def _number(self, value: Any, index: int, remedy: str) -> float:
        with suppress(OverflowError):
            if isinstance(value, Real | Decimal) and math.isfinite(value):
                return float(value)
        raise self._fault(f"returned {value!r:.60} for completion {index + 1}", remedy)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except SapwoodError as error:
            raise SapwoodError(f"The reward {self.name} failed. {error}") from error
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise SapwoodError(
                f"The reward {self.name} raised {describe_failure(error)}. "
                "Fix it, or return None for a completion that it cannot score."
            ) from error

    def _overdue(self, place: str | None) -> SapwoodError:
        where = f" (it had reached {place})" if place else ""
        return SapwoodError(
            f"The reward {self.name} did not return within {self.timeout:g} seconds{where}. "
            "Fix it, or raise reward.timeout."
            if self.timeout
            else f"The reward {self.name} blocked the other async rewards{where}. Await its slow calls."
        )

    def _fault(self, cause: str, remedy: str) -> SapwoodError:
        function: Any = self.function
        while isinstance(function, partial):
            function = function.func
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        code = getattr(function, "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return SapwoodError(f"The reward {self.name}{where} {cause}. {remedy}")
