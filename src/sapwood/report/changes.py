"""A figure before and after, with what the rows say of the difference, in words."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from sapwood.data.wording import count
from sapwood.evaluation.figures import JUDGED, SLIGHT, Difference
from sapwood.report.figures import figure, in_sentence, is_share

Tone = Literal["better", "worse", "level"]


@dataclass(frozen=True)
class Change:
    metric: str
    before: float
    after: float
    difference: Difference | None = None  # None without each row's figures, and then nothing is certain

    @classmethod
    def of(cls, metric: str, difference: Difference) -> Self:
        return cls(metric, difference.before, difference.after, difference)

    @property
    def is_slight(self) -> bool:
        return self.difference.is_slight if self.difference else self._looks_slight

    @property
    def _looks_slight(self) -> bool:
        return abs(self.after - self.before) <= SLIGHT * max(abs(self.before), abs(self.after))

    @property
    def is_open(self) -> bool:
        """Whether it may be real, and may be chance."""
        return not (self.is_slight or (self.difference and self.difference.is_certain))

    @property
    def tone(self) -> Tone:
        if self.is_slight or self.is_open or self.metric not in JUDGED:
            return "level"
        return "better" if (self.after - self.before) * JUDGED[self.metric] > 0 else "worse"

    @property
    def interval(self) -> str:
        """Such as "+12 points [+3, +21]"."""
        if not (self.difference and 0 < self.difference.error < math.inf):
            return ""
        scale, unit = (100, " points") if is_share(self.metric) else (1, "")
        is_rounding = abs(self.difference.value) < 1e-4 * self.difference.error
        numbers = [0.0 if is_rounding else self.difference.value, *self.difference.interval]
        value, low, high = ("+" * (number > 0) + figure("", scale * number) for number in numbers)
        return f"{value}{unit} [{low}, {high}]"

    @property
    def what_would_settle(self) -> str:
        if not (self.difference and (rows := self.difference.rows_to_settle)):
            return "More eval rows would settle it."
        size = f"as small as {SLIGHT:.0%} of the figure" if self._looks_slight else "as large as it looks"
        return f"If the difference is {size}, about {count(rows, 'eval row')} would settle it."

    @property
    def name(self) -> str:
        return in_sentence(self.metric)

    def __str__(self) -> str:
        before, after = figure(self.metric, self.before), figure(self.metric, self.after)
        if before == after:
            return f"{self.name} stayed at {after}"
        return f"{self.name} {'rose' if self.after > self.before else 'fell'} from {before} to {after}"
