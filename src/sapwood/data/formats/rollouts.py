"""Lines of a run's samples.jsonl, as the tokens that were sampled."""

from collections.abc import Callable
from itertools import chain, compress
from math import isfinite
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from sapwood.data.formats.fields import Fields, as_number
from sapwood.data.formats.recognise import ParsedRow
from sapwood.data.records import Record, RowError, Tokens, Unusable

# What else a run writes there. It describes the rollout, and the tokens say it all.
_DESCRIPTIONS = (
    *("step", "held_out", "origin", "prompt", "reply", "messages", "finish", "rewards", "extras"),
    *("tools", "turns", "tool_calls", "tool_errors", "failure"),
)


class _Sequence(BaseModel):
    ids: list[NonNegativeInt]
    trained: list[bool]


class _Line(BaseModel):
    sequences: list[_Sequence] = Field(min_length=1)
    logprobs: list[list[float]] | None = None  # for each sequence, of its trained tokens


def read_rollout(fields: Fields, decode: Callable[..., Any]) -> ParsedRow | None:
    """None unless the row is such a line. `decode` is the tokenizer's."""
    row = fields.row
    if row.get("sequences") is None:
        return None
    if row.get("held_out") is True:
        raise Unusable("it answers an eval row")
    if row.get("failure"):
        raise Unusable("its episode failed")
    try:
        line = _Line.model_validate(row)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise RowError(f"'{place}' is not as samples.jsonl has it: {problem['msg']}. Mend it.") from None
    if any(len(each.ids) != len(each.trained) or not any(each.trained) or each.trained[0] for each in line.sequences):
        raise RowError("'sequences' needs a flag in 'trained' for each id: 0 for the first, and 1 for some. Mend it.")
    counts, logprobs = [sum(each.trained) for each in line.sequences], line.logprobs
    if logprobs is not None and ([*map(len, logprobs)] != counts or not all(map(isfinite, chain(*logprobs)))):
        raise RowError("'logprobs' needs a list for each sequence, with a number for each trained token. Mend it.")
    _check_tokenizer(row.get("reply"), line.sequences, decode)
    score = as_number(fields.take("score"), fields.name("score")) if "score" in fields else None
    fields.used.update(dict.fromkeys(key for key in (*_Line.model_fields, *_DESCRIPTIONS) if key in row))
    record = Record(
        Tokens(()),
        tuple(Tokens(tuple(each.ids), tuple(each.trained)) for each in line.sequences),
        () if score is None else (score,) * len(counts),
        sampled=tuple(map(tuple, logprobs or [[]] * len(counts))),
    )
    return ParsedRow("scored", "logged rollouts", record)


def _check_tokenizer(reply: Any, sequences: list[_Sequence], decode: Callable[..., Any]) -> None:
    """Ids mean nothing under another tokenizer, and would be trained all the same."""
    start = "".join(reply.split()[:1])[:8] if isinstance(reply, str) else ""
    ids = [token for each in sequences for token in compress(each.ids, each.trained) if token < 2**31]
    if not any(start in decode(ids, skip_special_tokens=skip) for skip in (True, False)):
        raise RowError(
            "its ids do not spell its 'reply' under this model's tokenizer. Train a model with the tokenizer that "
            "logged it, or use its text with data.ignore=sequences."
        )
