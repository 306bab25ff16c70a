"""Scored completions: reads their scores, and makes of them an answer to imitate, a pair or labelled completions."""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.data.formats.fields import Fields, as_list, as_number
from sapwood.data.records import Kind, LeftOut, Record, RowError

_FINISHES = ("stop", "length", "turns")


def read_score(fields: Fields) -> tuple[float, ...]:
    """Of a row with one completion. It is empty if the score is null."""
    try:
        score = as_number(fields.take("score"), fields.name("score")) if "score" in fields else None
    except RowError as error:
        raise RowError(f"{error} If the column means something else, set data.columns.score=null.") from None
    return () if score is None else (score,)


def read_scores(fields: Fields) -> list[float | None]:
    """Of a row with a list of completions."""
    name = fields.name("completions")
    completions, scores = (
        as_list(fields.take("completions"), name),
        as_list(fields.take("scores"), fields.name("scores")),
    )
    if len(scores) != len(completions):
        raise RowError(
            f"'{name}' has {len(completions)} completions, but '{fields.name('scores')}' has {len(scores)} scores. "
            "Give one for each, and null for a completion that has none."
        )
    return [as_number(score, f"{fields.name('scores')}[{index}]") for index, score in enumerate(scores)]


def with_finishes(fields: Fields, record: Record) -> Record:
    """`finishes` says how each completion ended, as `sapwood generate` writes it."""
    finishes = fields.row.get("finishes")
    if not (isinstance(finishes, list) and finishes and all(finish in _FINISHES for finish in finishes)):
        return record
    scores = read_scores(fields) if fields.is_taken("scores") else [0.0] * len(record.completions)
    if len(finishes) != len(scores):
        raise RowError(f"'finishes' has {len(finishes)} entries for {len(scores)} completions. Give one for each.")
    fields.used["finishes"] = None
    kept = (finish for finish, score in zip(finishes, scores, strict=True) if score is not None)
    return replace(record, unfinished=tuple(finish == "length" for finish in kept))


def choose(record: Record, wanted: Kind, threshold: float | None) -> Record | LeftOut:
    """Of equal scores, a completion that finished is the better, and then the earlier one."""
    scores, bar = record.labels, threshold or 0.0
    if wanted == "labelled":
        return replace(record, labels=tuple(float(score > bar) for score in scores))
    unfinished = record.unfinished or (False,) * len(scores)
    ranked = sorted(range(len(scores)), key=lambda index: (-scores[index], unfinished[index]))
    best, worst = ranked[0], ranked[-1]
    # A pair teaches by its difference, so it needs no good side unless the user asks for one.
    if scores[best] <= bar and (wanted == "supervised" or threshold is not None):
        return LeftOut(f"its best score, {scores[best]:g}, is not above data.score_threshold={bar:g}")
    if wanted == "supervised":
        return _only(record, [best])
    return _only(record, [best, worst]) if scores[best] > scores[worst] else LeftOut("its scores do not differ")


def _only(record: Record, kept: Sequence[int]) -> Record:
    unfinished = tuple(record.unfinished[index] for index in kept if record.unfinished)
    return replace(record, completions=tuple(record.completions[i] for i in kept), labels=(), unfinished=unfinished)
