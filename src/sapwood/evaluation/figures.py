"""What is measured on each row, and the statistics over the rows: behind `eval`, the verdict and the ranking of runs.

Every figure is a ratio of two sums over the rows. Its interval is Student's, with the delta method for the ratio,
and for a single share Wilson's. Rows of one group, which are not independent, are added up and count as one.
"""

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

RISK = 0.05  # that an interval misses the truth
POWER = 0.8  # the chance that `Difference.rows_to_settle` rows do settle it
SLIGHT = 0.01  # a relative change below this is no change
FEWEST_ROWS = 20  # on which a figure can be said to have stayed as it was
_LARGEST_LOSS = 700.0  # beyond it, a perplexity is no float
_SHARE = re.compile(
    r"(\w+_)?accuracy(_norm)?|exact_match|f1|rouge\w|truncated|unscored|latent_rate|win_rate|unjudged|success|pass@\d+"
    r"|failed|out_of_turns|tool_errors|valid_\w+|no_class|macro_\w+|(precision|recall|f1|acc|acc_norm|exact_match)/.+",
    re.DOTALL,
)

# The first of these that was measured judges a model. 1 marks those in which more is better. Preferences come before
# the loss, which a likelihood term can lower whatever the labels are.
JUDGED = {
    **dict.fromkeys(("reward", "win_rate", "class_accuracy", "tool_call_accuracy", "json_accuracy", "valid_schema"), 1),
    **dict.fromkeys(("valid_json", "balanced_accuracy", "reward_accuracy", "relative_accuracy", "accuracy"), 1),
    **{"ranking_accuracy": 1, "exact_match": 1, "f1": 1, "rougeL": 1, "text_loss": -1, "loss": -1},
}

Figures = dict[str, tuple[float, float]]
"""For each name, a row's sum and the count that it is over. A mean divides once, over all rows."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # None where a single row has the figure


@dataclass(frozen=True)
class Difference:
    """Of one figure between two models, on the same rows."""

    before: float
    after: float
    rows: int
    error: float  # the standard error, which is infinite on a single row
    picks: int = 1  # the comparisons that this one was picked from. They share the risk (Bonferroni).
    is_paired: bool = True  # or else only the means were known, and `error` is an upper bound
    groups: int | None = None  # how many independent ones the rows form, if that is fewer
    limit: float = math.inf  # the largest size that it can have
    has_moved: bool = True  # on any row

    @property
    def value(self) -> float:
        return self.after - self.before

    @property
    def margin(self) -> float:
        return student_quantile(RISK / self.picks, (self.groups or self.rows) - 1) * self.error

    @property
    def interval(self) -> tuple[float, float]:
        return max(self.value - self.margin, -self.limit), min(self.value + self.margin, self.limit)

    @property
    def is_certain(self) -> bool:
        return abs(self.value) > self.margin

    @property
    def is_slight(self) -> bool:
        """Whether it is known to be too small to matter."""
        if not self.has_moved and (self.groups or self.rows) >= FEWEST_ROWS:
            return True
        return abs(self.value) + (0 if self.is_certain else self.margin) <= self._slight

    @property
    def rows_to_settle(self) -> int | None:
        """About how many rows would show a difference of this size, or else that it is slight."""
        size, normal = max(abs(self.value), self._slight), NormalDist()
        if not (size and math.isfinite(self.error)):
            return None
        errors = normal.inv_cdf(1 - RISK / self.picks / 2) + normal.inv_cdf(POWER)
        return int(float(f"{max(FEWEST_ROWS, 2 * self.rows, self.rows * (errors * self.error / size) ** 2):.2g}"))

    @property
    def _slight(self) -> float:
        return SLIGHT * max(abs(self.before), abs(self.after))


@dataclass(frozen=True)
class Evaluation:
    """What `sapwood eval` found."""

    models: dict[str, str]  # the name of `model`, and of any `baseline`
    rows: int
    metrics: dict[str, dict[str, Estimate]]
    lines: list[dict[str, Any]]  # one for each input row
    judged: tuple[str, Difference] | None = None  # with a baseline, the figure that decides between the two
    success: float | None = None  # the least reward that counted as one


def is_share(name: str) -> bool:
    """Whether a figure lies between 0 and 1."""
    return bool(_SHARE.fullmatch(name))


def once(values: Mapping[str, float | None]) -> Figures:
    """Figures that count a row once. None leaves the row out of that mean."""
    return {name: (float(value), 1.0) for name, value in values.items() if value is not None}


def summed(samples: Iterable[Figures]) -> Figures:
    """A row's figures, from those of its samples."""
    row: Figures = {}
    for name, (total, count) in (item for sample in samples for item in sample.items()):
        before = row.get(name, (0.0, 0.0))
        row[name] = before[0] + total, before[1] + count
    return row


def pass_rates(successes: Sequence[bool], n: int) -> Figures:
    """The unbiased pass@k = 1 − C(wrong, k) / C(all, k) (arXiv 2107.03374), for n and the powers of 2 below it."""
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))} - {1})
    wrong, known = successes.count(False), len(successes)
    rates = once({f"pass@{k}": 1 - math.comb(wrong, k) / math.comb(known, k) for k in sizes if k <= known})
    return {"success": (known - wrong, known), **rates} if known else {}


def mean_of_figures(rows: Sequence[Figures], names: Sequence[str]) -> list[float]:
    """A value for each row, whose mean is the mean of these figures and, to first order, has its variance.

    A figure that no row has counts as 0.
    """
    columns = (_column(rows, name) for name in names)
    total = sum((_linearised(column) for column in columns if column[:, 1].any()), np.zeros(len(rows)))
    return list((total / len(names)).tolist())


def rewards_of(sample: Mapping[str, Any]) -> Figures:
    """Of a line of samples.jsonl."""
    return once({"reward": sample["reward"], **{f"reward/{name}": score for name, score in sample["rewards"].items()}})


def wins(margin: float) -> float:
    """A tie counts as half, as in training."""
    return (float(np.sign(margin)) + 1) / 2


def means(rows: Sequence[Figures]) -> dict[str, float]:
    return {name: _mean(_column(rows, name), name) for name in _names(rows)}


def groups_of(keys: Iterable[Iterable[Hashable]]) -> list[int]:
    """Each row's group, named by its first row. Rows that share a key, or are linked by others that do, form one."""
    leaders: list[int] = []
    first: dict[Hashable, int] = {}

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for row, own in enumerate(keys):
        leaders.append(row)
        for key in own:
            earlier, later = sorted((leader(first.setdefault(key, row)), leader(row)))
            leaders[later] = earlier
    return list(map(leader, range(len(leaders))))


def estimates(
    rows: Sequence[Figures], baseline: Sequence[Figures] | None, groups: Sequence[int] = ()
) -> dict[str, dict[str, Estimate]]:
    """For each figure, its estimate for `model`, and with a baseline also for `baseline` and `difference`."""
    results: dict[str, dict[str, Estimate]] = {}
    for side, figures in {"model": rows, "baseline": baseline or ()}.items():
        for name in _names(figures):
            column = _column(figures, name)
            is_rate = is_share(name) or _is_binary_reward(column, name)
            results.setdefault(name, {})[side] = _estimate(_by_group(column, groups), name, is_rate)
    for name, sides in results.items():
        if baseline and (found := difference(baseline, rows, name, groups=groups)):
            sides["difference"] = Estimate(found.value, found.interval if math.isfinite(found.error) else None)
    return results


def difference(
    before: Sequence[Figures], after: Sequence[Figures], name: str, picks: int = 1, groups: Sequence[int] = ()
) -> Difference | None:
    """Paired by row, so that a row's difficulty cancels. None unless both sides have the figure."""
    columns = _column(before, name), _column(after, name)
    ends = [_mean(column, name) for column in columns]
    if len(before) != len(after) or not all(map(math.isfinite, ends)):
        return None
    rows = int(np.count_nonzero(columns[0][:, 1] + columns[1][:, 1]))
    is_from_ties = np.allclose(2 * columns[0][:, 0], columns[0][:, 1])  # as a model is against itself
    limit = (0.5 if is_from_ties else 1.0) if is_share(name) else math.inf
    is_right_or_wrong = is_share(name) or bool(np.isin(columns[0][:, 0], (0, 1)).all())
    columns = _by_group(columns[0], groups), _by_group(columns[1], groups)
    used = (columns[0][:, 1] > 0) | (columns[1][:, 1] > 0)
    changes = _linearised(columns[1][used], name) - _linearised(columns[0][used], name)
    # A few rows that all move one way have almost no spread, and prove little. So two more are imagined, one gain and
    # one loss of the usual size. On scores of 0 or 1 that is Bonett and Price's adjustment (2012).
    has_moved = bool(changes.any())
    usual = float(np.square(changes).sum() / np.abs(changes).sum()) if has_moved else min(limit, 1) * is_right_or_wrong
    several = all(np.count_nonzero(column[:, 1]) > 1 for column in columns)
    error, fewer = _error(changes, 2 * usual**2) if several else math.inf, len(changes) if len(changes) < rows else None
    limit = max(limit, abs(ends[1] - ends[0]))
    return Difference(ends[0], ends[1], rows, error, picks, groups=fewer, limit=limit, has_moved=has_moved)


def difference_of_shares(before: float, after: float, rows: int, picks: int = 1) -> Difference:
    """From the means alone, of scores from 0 to 1. It takes the rows to be paired in the way that proves least."""
    spread = sum(math.sqrt(max(share * (1 - share), 0)) for share in (before, after))
    error = math.sqrt((rows * spread**2 + 2) / (rows * (rows - 1))) if rows > 1 else math.inf
    return Difference(before, after, rows, error, picks, is_paired=False, limit=1.0)


@cache
def student_quantile(risk: float, degrees: int) -> float:
    """The t that |T| passes with this probability. With T = √ν·tan θ, the density of θ is cos^(ν−1)."""
    degrees = min(max(degrees, 1), 10_000)
    edges = np.linspace(0, math.pi / 2, 50_001)
    mass = np.r_[0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))]
    return math.sqrt(degrees) * math.tan(np.interp((1 - risk) * mass[-1], mass, edges))


def _names(rows: Sequence[Figures]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [each for name in names for each in ((name, "perplexity") if name == "loss" else (name,))]


def _column(rows: Sequence[Figures], name: str) -> NDArray[np.float64]:
    """[rows, 2]"""
    name = "loss" if name == "perplexity" else name
    return np.array([row.get(name, (0.0, 0.0)) for row in rows], dtype=np.float64).reshape(len(rows), 2)


def _by_group(column: NDArray[np.float64], groups: Sequence[int]) -> NDArray[np.float64]:
    """[groups, 2]. With none given, each row is its own."""
    return np.stack([np.bincount(groups, each) for each in column.T], 1) if groups else column


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_LOSS))


def _mean(column: NDArray[np.float64], name: str = "") -> float:
    total, count = column.sum(0).tolist()
    mean = total / count if count > 0 else math.nan
    return _perplexity(mean) if name == "perplexity" else mean


def _linearised(column: NDArray[np.float64], name: str = "") -> NDArray[np.float64]:
    """A value for each row, whose plain mean has the figure's value and, to first order, its variance."""
    sums, counts = column.T
    deviations = (sums - _mean(column) * counts) / counts.mean()
    return _mean(column, name) * (1 + deviations) if name == "perplexity" else _mean(column) + deviations


def _error(values: NDArray[np.float64], more_squares: float = 0.0) -> float:
    return math.sqrt((np.square(values - values.mean()).sum() + more_squares) / (len(values) * (len(values) - 1)))


def _estimate(column: NDArray[np.float64], name: str, is_rate: bool) -> Estimate:
    column = column[column[:, 1] > 0]
    if len(column) < 2:
        return Estimate(_mean(column, name), None)
    mean, error, quantile = _mean(column), _error(_linearised(column)), student_quantile(RISK, len(column) - 1)
    if is_rate:
        variance = mean * (1 - mean)
        return Estimate(
            mean, _wilson(mean, variance / error**2 if min(variance, error) > 1e-9 else len(column), quantile)
        )
    low, high = mean - quantile * error, mean + quantile * error
    if name == "perplexity":
        return Estimate(_perplexity(mean), (_perplexity(low), _perplexity(high)))
    return Estimate(mean, (low, high))


def _is_binary_reward(column: NDArray[np.float64], name: str) -> bool:
    """A sum over several samples does not show what each was given. Such rows have `success`."""
    return "reward" in name.split("/") and bool(np.isin(column, (0, 1)).all())


def _wilson(share: float, trials: float, quantile: float) -> tuple[float, float]:
    """It stays within 0 and 1, and has a width even if every row is right. `trials` are the effective number."""
    extra = quantile**2 / trials
    margin = math.sqrt(max(extra * share * (1 - share), 0) + extra**2 / 4)
    low, high = ((share + extra / 2 + sign * margin) / (1 + extra) for sign in (-1, 1))
    return min(share, max(low, 0.0)), max(share, min(high, 1.0))
