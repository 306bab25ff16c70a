"""Rows that are already tokenised."""

from collections.abc import Sequence
from typing import Any

from sapwood.data.records import Kind, Record, RowError, Tokens
from sapwood.data.shapes.fields import Fields, as_list

_IGNORED = -100  # the label with which transformers leaves a token out of the loss
_NO_PROMPT = Tokens(())


def read_tokens(fields: Fields) -> tuple[Kind, Record] | None:
    """None unless the row holds token ids."""
    prompt = Tokens(_ids(fields, "prompt_ids")) if "prompt_ids" in fields else _NO_PROMPT
    if "chosen_ids" in fields or "rejected_ids" in fields:
        replies = [_side(fields, side) for side in ("chosen", "rejected")]
        if prompt.ids and all(reply.ids[: len(prompt.ids)] == prompt.ids for reply in replies):
            replies = [_tail(reply, len(prompt.ids)) for reply in replies]
        return "pairs", Record(prompt, tuple(replies))
    if "completion_ids" in fields and prompt.ids:
        return "supervised", Record(prompt, (Tokens(_ids(fields, "completion_ids")),))
    if "input_ids" in fields:
        return "supervised", _sequence(fields)
    return ("prompts", Record(prompt)) if prompt.ids else None


def _integers(fields: Fields, role: str) -> tuple[int, ...]:
    values = as_list(fields.take(role), fields.name(role))
    if not all(type(value) is int or (type(value) is bool and "mask" in role) for value in values):
        raise RowError(f"'{fields.name(role)}' holds something other than whole numbers. Give one flat list.")
    return tuple(values)


def _ids(fields: Fields, role: str) -> tuple[int, ...]:
    ids = _integers(fields, role)
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise RowError(f"'{fields.name(role)}' holds a number that is no token id. Use the tokenizer's ids.")
    return ids


def _aligned(fields: Fields, role: str, ids: Sequence[int]) -> tuple[int, ...]:
    values = _integers(fields, role)
    if len(values) != len(ids):
        raise RowError(f"'{fields.name(role)}' has {len(values)} entries for {len(ids)} ids. Give one for each.")
    return values


def _mask(fields: Fields, role: str, ids: Sequence[int]) -> tuple[bool, ...]:
    values = _aligned(fields, role, ids)
    if not set(values) <= {0, 1}:
        raise RowError(f"'{fields.name(role)}' holds numbers other than 0 and 1. Give one sequence in a row.")
    return tuple(map(bool, values))


def _labelled(fields: Fields, role: str, ids: Sequence[int]) -> tuple[bool, ...]:
    labels = _aligned(fields, role, ids)
    if any(label not in (_IGNORED, token) for label, token in zip(labels, ids, strict=True)):
        raise RowError(f"'{fields.name(role)}' differs from the ids. Make each label its id or -100, unshifted.")
    return tuple(label != _IGNORED for label in labels)


def _side(fields: Fields, side: str) -> Tokens:
    ids = _ids(fields, f"{side}_ids")
    return Tokens(ids, _labelled(fields, f"{side}_labels", ids) if f"{side}_labels" in fields else None)


def _tail(tokens: Tokens, start: int) -> Tokens:
    return Tokens(tokens.ids[start:], tokens.trained and tokens.trained[start:])


def _sequence(fields: Fields) -> Record:
    ids = _ids(fields, "input_ids")
    flags: list[Sequence[Any]] = [[True] * len(ids)]
    if "labels" in fields:
        flags.append(_labelled(fields, "labels", ids))
    if "mask" in fields:
        flags.append(_mask(fields, "mask", ids))
    real = _mask(fields, "attention_mask", ids) if "attention_mask" in fields else flags[0]
    kept = [index for index in range(len(ids)) if real[index]]
    trained = tuple(all(flag[index] for flag in flags) for index in kept)
    whole = Tokens(tuple(ids[index] for index in kept), trained)
    start = trained.index(True) if any(trained) else 0
    return Record(Tokens(whole.ids[:start]), (_tail(whole, start),))
