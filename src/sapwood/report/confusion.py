"""A classifier's confusion matrix, at a run's start and at its end."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sapwood.report.history import History

MOST_CLASSES = 20  # in the grid, which then keeps those with the most mistakes
Counts = Mapping[str, Mapping[str, int]]  # rows, by their true class and then the predicted one, which is "" for none


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[int]  # by the predicted class, and last, every other answer
    recall: float | None
    precision: float | None


@dataclass(frozen=True)
class Matrix:
    step: int
    rows: list[Row]
    left_out: int  # classes


def matrices(run: History) -> list[Matrix]:
    """They show the same classes, in the same order."""
    steps = sorted({*run.curves.measured[:1], *run.curves.measured[-1:]})
    counts = {step: found.confusion for step in steps if (found := run.eval_at(step)) and found.confusion}
    if not counts:
        return []
    latest = counts[max(counts)]
    mistakes = Counter(dict.fromkeys(latest, 0))
    for true, row in latest.items():
        for predicted, rows in row.items():
            mistakes.update({name: rows for name in (true, predicted) if name in latest and true != predicted})
    kept = dict(mistakes.most_common(MOST_CLASSES))
    names = [name for name in latest if name in kept]
    return [
        Matrix(step, [_row(name, names, each) for name in names], len(latest) - len(names))
        for step, each in counts.items()
    ]


def _row(name: str, names: list[str], counts: Counts) -> Row:
    own = counts.get(name, {})
    cells, right, total = [own.get(each, 0) for each in names], own.get(name, 0), sum(own.values())
    predicted = sum(row.get(name, 0) for row in counts.values())
    shares = (right / rows if rows else None for rows in (total, predicted))
    return Row(name, [*cells, total - sum(cells)], *shares)
