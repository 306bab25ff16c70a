"""A run's rewards, loaded from its settings and summed with their weights."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from sapwood.config.rewards import UNSAVED, RewardSettings, callable_name
from sapwood.data.records import Example
from sapwood.data.wording import printable
from sapwood.errors import SapwoodError
from sapwood.rewards.arguments import Log
from sapwood.rewards.awaiting import run_together
from sapwood.rewards.batch import RewardBatch, RewardResult, opened_reasoning
from sapwood.rewards.builtin import BUILT_INS, AgainstReference
from sapwood.rewards.reward import Reward, Score
from sapwood.rewards.trial import Trial
from sapwood.runtime.functions import load_function

if TYPE_CHECKING:
    from sapwood.data.templates import Renderer

__all__ = ["RewardBatch", "RewardResult", "Rewards"]

logger = logging.getLogger(__name__)

LoadModel = Callable[[str], Callable[..., list[float | None]]]


class Rewards:
    def __init__(self, rewards: Sequence[Reward], *, per_token: bool) -> None:
        self._rewards = rewards
        self._per_token = per_token
        self._columns: set[str] = set()

    @classmethod
    def load(cls, settings: Sequence[RewardSettings], *, load_model: LoadModel, per_token: bool) -> "Rewards":
        """`load_model` makes a reward function of a reward model; `per_token` allows per-token rewards."""
        if not settings:
            raise SapwoodError(
                f"No reward is set. Set it to file.py:name, a reward model or one of: {', '.join(BUILT_INS)}."
            )
        rewards: list[Reward] = []
        if not any(entry.weight for entry in settings):
            raise SapwoodError("Every reward has the weight 0, so nothing would be learned. Give one a weight.")
        for entry in settings:
            name, function = _resolve(entry, load_model)
            name = _unique(name, [reward.name for reward in rewards])
            rewards.append(Reward(name, function, entry.weight, entry.timeout))
        return cls(rewards, per_token=per_token)

    def check(self, columns: Collection[str]) -> None:
        """Fails if a reward needs a column that the data lacks.

        From here on these columns are always passed, even for a batch in which no row has them.
        """
        for reward in self._rewards:
            reward.check(columns)
        self._columns.update(columns)

    def check_examples(self, examples: Iterable[Example], renderer: "Renderer", offered: Collection[str] = ()) -> None:
        """Before any completion is sampled: checks the columns, and tries the built-in rewards on the references.

        `offered` are the names that rewards may take besides the columns.
        """
        trials = [Trial(r.name, r.function) for r in self._rewards if isinstance(r.function, AgainstReference)]
        columns = set(offered)
        opened = ""
        for index, example in enumerate(examples):
            columns.update(example.columns)
            for trial in trials:
                trial.add(example)
            if not index and isinstance(example.prompt, str) and len(trials) < len(self._rewards):
                opened = opened_reasoning(example, renderer).strip()
        self.check(columns)
        for warning in (warning for trial in trials for warning in trial.warnings()):
            logger.warning("%s", printable(warning))
        if opened:
            logger.warning(
                "The plain prompts end in %s, and a reward gets only the text after it. "
                "One that looks for the whole block must put the tag back.",
                printable(opened),
            )

    def score(self, batch: RewardBatch) -> RewardResult:
        logs = {reward.name: Log() for reward in self._rewards}
        results = self._results(batch, logs) if len(batch) else {name: [] for name in logs}
        scores = {
            reward.name: reward.scores(results[reward.name], batch, logs[reward.name], per_token=self._per_token)
            for reward in self._rewards
        }
        weights = [reward.weight for reward in self._rewards]
        completions = [_combine(weights, completion) for completion in zip(*scores.values(), strict=True)]
        return RewardResult(
            totals=[total for total, _ in completions],
            per_token=[tokens for _, tokens in completions],
            parts={name: [_summed(score) for score in part] for name, part in scores.items()},
            metrics=_mean_metrics(logs),
            extras=_merged_extras(logs),
        )

    def _results(self, batch: RewardBatch, logs: dict[str, Log]) -> dict[str, Any]:
        """Calls the sync rewards in order, and then awaits the async ones together, as TRL does."""
        columns = sorted(self._columns.union(*batch.columns), key=str)
        results: dict[str, Any] = {}
        try:
            for reward in self._rewards:
                results[reward.name] = reward.call(batch, columns, logs[reward.name])
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, results.values()):
                coroutine.close()  # or Python adds a warning that it was never awaited
            raise
        jobs = {
            reward.name: reward.job(results[reward.name])
            for reward in self._rewards
            if inspect.isawaitable(results[reward.name])
        }
        return results | dict(zip(jobs, run_together(list(jobs.values())), strict=True))


def _resolve(settings: RewardSettings, load_model: LoadModel) -> tuple[str, Callable[..., Any]]:
    """The name that a reward is logged under, and its function."""
    name = settings.name
    if not isinstance(name, str):
        return callable_name(name), name
    if name in BUILT_INS:
        return name, BUILT_INS[name](**settings.options)
    if name.startswith(UNSAVED):
        raise SapwoodError(
            f"The reward {name} was a Python callable, which a saved config cannot hold. "
            "Pass it to sapwood.train again, or put it in a file and set reward=file.py:name."
        )
    path = Path(name).expanduser()
    if not path.is_dir():
        if ":" in name or name.endswith(".py"):
            return name.rpartition(":")[2], load_function(name, "reward")
        if "/" not in name and (nearest := get_close_matches(name.lower(), BUILT_INS, n=1)):
            raise SapwoodError(f"reward={name} is not a built-in reward or a folder. Did you mean '{nearest[0]}'?")
    return path.resolve().name, load_model(name)


def _unique(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in count(2))
    return next(other for other in numbered if other not in taken) if name in taken else name


def _summed(score: Score) -> float | None:
    return float(sum(score)) if isinstance(score, list) else score


def _combine(weights: Sequence[float], scores: Sequence[Score]) -> tuple[float | None, list[float] | None]:
    """One completion's total, and the share of it that belongs to each token."""
    # A part that is only logged must not turn an unscored completion into a zero.
    weighted = [(weight, score) for weight, score in zip(weights, scores, strict=True) if weight]
    terms = [weight * value for weight, score in weighted if (value := _summed(score)) is not None]
    rows = [[weight * value for value in score] for weight, score in weighted if isinstance(score, list)]
    return sum(terms) if terms else None, [sum(token) for token in zip(*rows, strict=True)] if rows else None


def _mean_metrics(logs: dict[str, Log]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for log in logs.values():
        for name, logged in log.metrics.items():
            values.setdefault(name, []).extend(logged)
    return {name: fmean(logged) for name, logged in values.items()}


def _merged_extras(logs: dict[str, Log]) -> dict[str, list[Any]]:
    """A column that an earlier reward has logged too is kept apart, as `reward/column`."""
    extras: dict[str, list[Any]] = {}
    for reward, log in logs.items():
        for column, values in log.extras.items():
            extras[f"{reward}/{column}" if column in extras else column] = values
    return extras
