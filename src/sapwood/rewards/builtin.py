"""The rewards that need no code. Each is an ordinary reward function, made from its options."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from sapwood.config.rewards import ANSWER_COLUMNS
from sapwood.data.formats.accounting import is_missing
from sapwood.data.formats.fields import cell
from sapwood.data.readers.rows import column_key
from sapwood.errors import SapwoodError
from sapwood.rewards.answers import after_reasoning, completion_text, final_number, marked_answer, without_text_commands
from sapwood.rewards.batch import Text
from sapwood.rewards.judge import JudgeReward
from sapwood.rewards.symbolic import SymbolicJudge

Agreement = Callable[[str, str], bool | None]
"""Whether an answer agrees with a reference, or None when that cannot be told."""


@dataclass(frozen=True)
class AgainstReference:
    """1 when the answer agrees with the row's reference, else 0; None where the row has no usable one."""

    judge: Agreement
    column: str | None
    reasoning_tags: Sequence[str] | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if self.column else ANSWER_COLUMNS

    def among(self, names: Collection[str]) -> list[str]:
        """Those of a row's columns that hold a reference, or lead to one."""
        keys = {column_key(each) for column in self.columns for each in (column, column.partition(".")[0])}
        return [name for name in names if column_key(name) in keys]

    def references(self, row: Mapping[str, Any]) -> list[str]:
        """A row's right answers, of which any one will do."""
        found = next(filter(None, (_references(name, cell(row, name)) for name in self.columns)), [])
        return [self._answer(reference).strip() or reference for reference in found]

    def score(self, answer: str, references: Sequence[str]) -> float | None:
        verdicts = {self.judge(self._answer(answer), reference) for reference in references} - {None}
        return float(any(verdicts)) if verdicts else None

    def __call__(self, completions: list[Text], **columns: Any) -> list[float | None]:
        rows = ({name: values[index] for name, values in columns.items()} for index in range(len(completions)))
        return [self.score(completion_text(c), self.references(row)) for c, row in zip(completions, rows, strict=True)]

    def _answer(self, text: str) -> str:
        return after_reasoning(text, [(tags[0], tags[1])] if (tags := self.reasoning_tags) else ())


def _references(column: str, value: Any) -> list[str]:
    """A list holds alternatives, and a blank holds none."""
    if isinstance(value, dict) and (key := next(filter(value.__contains__, (*ANSWER_COLUMNS, "target")), None)):
        return _references(f"{column}.{key}", value[key])
    values = [each for each in (value if isinstance(value, list | tuple) else [value]) if not is_missing(each)]
    if any(isinstance(each, dict | list) for each in values):
        part = f"{column}.{next(iter(value))}" if isinstance(value, dict) and value else f"{column}.0"
        raise SapwoodError(
            f"The column '{column}' holds {value!r:.60}, which is not text or a number. "
            f"Name another column with reward.options.column, or a part of this one, such as {part}."
        )
    return [text for each in values if (text := str(each).strip())]


def same_text(answer: str, reference: str, *, ignore_case: bool) -> bool:
    """Where the reference marks its answer, that counts too, bare or marked."""

    def words(text: str) -> list[str]:
        return (text.casefold() if ignore_case else text).split()

    if words(answer) == words(reference):
        return True
    given, right = map(without_text_commands, (marked_answer(answer) or answer, marked_answer(reference) or ""))
    return bool(right.strip()) and words(given) == words(right)


def same_number(answer: str, reference: str) -> bool | None:
    given, right = final_number(answer), final_number(reference)
    if right is None:
        return None
    # Loose enough for 0.3333333 against 1/3, and never so loose that two integers agree.
    return given is not None and abs(given - right) * 10**6 <= min(Fraction(1), abs(right))


def _regex(completions: list[Text], *, pattern: re.Pattern[str]) -> list[float]:
    return [float(pattern.search(completion_text(completion)) is not None) for completion in completions]


def _length(completion_ids: list[list[int]], *, allowance: int) -> list[float]:
    return [float(min(0, allowance - len(ids))) for ids in completion_ids]


BUILT_INS: dict[str, Callable[..., Callable[..., Any]]] = {
    "exact_match": lambda ignore_case, **options: AgainstReference(
        partial(same_text, ignore_case=ignore_case), **options
    ),
    "number": lambda **options: AgainstReference(same_number, **options),
    "regex": lambda pattern: partial(_regex, pattern=re.compile(pattern)),
    "length": lambda allowance: partial(_length, allowance=allowance),
    "math_verify": lambda **options: AgainstReference(SymbolicJudge(), **options),
    "llm_judge": JudgeReward,
}
"""Makes each built-in from the options that `config.rewards` declares for it."""
