"""Signs that a row, though it can be trained, may not say what its author meant."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

from sapwood.config.rewards import ANSWER_COLUMNS
from sapwood.data.formats.accounting import MASK, REASONING, REJECTED, WEIGHT, is_blank, is_missing, strings
from sapwood.data.formats.convert import is_chosen_from
from sapwood.data.formats.fields import REFERENCES, SPELLINGS, TEMPLATE, Fields
from sapwood.data.formats.recognise import ParsedRow
from sapwood.data.records import Kind, Message, Record, Tokens

_PROMPT_PARTS = ("prompt", "question", "input", "system", "history", "tools")
_COMPLETIONS = ("completion", "chosen", "rejected")
_COPIES = (*SPELLINGS["messages"], *SPELLINGS["text"])  # pairs often come with their chosen chat
_CLASSES = ("category", "topic")  # metadata, unless the row has nothing else but a text
_IN_VERL = ("extra_info.question", "extra_info.answer")  # what the row was made from
_LEAST_REPEAT = 12  # characters; a shorter text may be in the row by chance
_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
_WRITTEN_SIZE = re.compile(rf"""["']({"|".join(_SIZE_KEYS)})["']\s*:\s*\d""")

CUT = (
    "only the turns before the first answer are asked, because nothing can stand in for an answer's latents. "
    "Check that any answer column is for that question, or split the chat."
)


def row_warnings(fields: Fields, parsed: ParsedRow, style: str | None, wanted: Kind) -> Iterator[str]:
    """Each is worded to follow the row's place and a colon."""
    prompt = parsed.record.prompt
    yield from fields.ledger.warnings
    if not isinstance(prompt, Tokens):
        yield from _blank_columns(fields)
        yield from _unread_columns(fields, parsed, wanted)
        yield from _about_chat(fields, parsed.record) if isinstance(prompt, list) else _about_text(fields, parsed)
    yield from _about_scores(parsed, wanted)
    if parsed.record.is_cut:
        yield CUT
    if parsed.record.images and (key := next(_size_keys([fields.row.get(name) for name in fields.used]), None)):
        yield f"'{key}' of an image is ignored. Set the size of images with data.image_tokens."
    if style and not isinstance(prompt, list if style == "chat" else str):
        yield f"data.style={style} has no effect, because it does not apply to {parsed.format}."


def _about_scores(parsed: ParsedRow, wanted: Kind) -> Iterator[str]:
    is_set, is_scored = parsed.threshold is not None, parsed.kind == "scored"
    if is_set and not is_chosen_from(parsed, wanted):
        yield "data.score_threshold has no effect. It is for scored completions in sft, kto and the pair methods."
    if is_scored and wanted == "supervised" and not is_chosen_from(parsed, wanted):
        yield "its completion is trained, whatever its score. To train only good ones, set data.score_threshold."
    if is_scored and wanted == "labelled" and not is_set and not set(parsed.record.labels) <= {-1, 0, 1}:
        yield "its scores are split into good and bad at 0. If that is not meant, set data.score_threshold."


def _size_keys(value: Any) -> Iterator[str]:
    """The keys by which Qwen's own tools resize an image, also in a cell that holds JSON."""
    if isinstance(value, str):
        yield from _WRITTEN_SIZE.findall(value)
    elif isinstance(value, Mapping):
        yield from (key for key in _SIZE_KEYS if not is_missing(value.get(key)))
        yield from _size_keys(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _size_keys(item)


def unread_keys(fields: Fields, parsed: ParsedRow, wanted: Kind) -> dict[str, str | None]:
    """The paths of the keys to name, each with what it looks like if that would change what is trained."""
    found: dict[str, str | None] = {}
    read = None
    has_target = fields.is_taken("completion") and fields.name("completion").lower() == "target"
    for leftover in fields.leftovers():
        may_be_the_answer = parsed.record.prompt == "" and leftover.key in _CLASSES and not is_blank(leftover.value)
        may_be_asked = leftover.path.lower() == "source" and has_target and not is_blank(leftover.value)
        if (leftover.is_harmless and not may_be_the_answer and not may_be_asked) or (
            leftover.is_column and _is_accounted_for(leftover.path, fields, parsed, wanted)
        ):
            continue
        sign = None if fields.was_reached(leftover.path) else leftover.sign
        if leftover.in_metadata and not sign:
            continue
        are_its_tools = leftover.key == "tools" and not parsed.record.tools
        if leftover.in_metadata and leftover.is_column and sign not in (MASK, WEIGHT) and not are_its_tools:
            sign = None  # a note on how the row came about
        if sign == REASONING and leftover.is_column and parsed.kind != "supervised" and "chosen" not in leftover.key:
            sign = None  # a judge's, for its verdict
        if sign == REJECTED and parsed.kind == "pairs" and "image" not in leftover.key:
            sign = None  # a note on the side that is read
        if sign or leftover.key in _COPIES:
            read = read or " ".join(strings([parsed.record.prompt, parsed.record.completions]))
            if _repeats(leftover.value, read):
                if not sign:
                    continue
                sign = None
        found[leftover.path] = found.get(leftover.path) or sign
    return found


def _is_accounted_for(column: str, fields: Fields, parsed: ParsedRow, wanted: Kind) -> bool:
    """Answers are there to check completions against, and `_unread_columns` speaks of the parts of a prompt."""
    if column.lower() in (*REFERENCES, *ANSWER_COLUMNS, *_IN_VERL):
        return True
    roles: tuple[str, ...] = () if isinstance(parsed.record.prompt, Tokens) else (*_PROMPT_PARTS, "completion")
    roles += ("messages", *_COMPLETIONS, "completions", "label", "score", "scores") if wanted == "prompts" else ()
    return any(role in fields and fields.name(role) == column for role in roles)


def _repeats(value: Any, read: str) -> bool:
    """Whether the longest text in a value is in what the row trains or is asked."""
    return len(text := max(strings(value), key=len, default="")) > _LEAST_REPEAT and text in read


def _blank_columns(fields: Fields) -> Iterator[str]:
    for role in ("question", "prompt", *_COMPLETIONS):
        if _is_blank(fields.peek(role)) and fields.name(role) in fields.used:
            stands_in = role == "question" and fields.name("input") in fields.used and fields.peek("input") != ""
            if not stands_in:
                yield f"'{fields.name(role)}' is blank, and is read as empty text. To drop such rows, use data.filter."


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _unread_columns(fields: Fields, parsed: ParsedRow, wanted: Kind) -> Iterator[str]:
    """Columns that are named like a part of the row, and whose text is nowhere in it."""
    # Beside a chat or a pair, an `answer` is there to check completions against.
    is_reference = parsed.record.prompt != "" and fields.name("completion").lower() in REFERENCES
    roles = _PROMPT_PARTS if wanted == "prompts" or is_reference else (*_PROMPT_PARTS, "completion")
    unread = [role for role in roles if role in fields and not fields.is_taken(role)]
    if not unread:
        return
    record = parsed.record
    origins = {fields.name(role).partition(".")[0] for role in unread}  # a format may have opened them
    others = [fields.row.get(name) for name in fields.used if name not in origins]
    read = " ".join(strings([record.prompt, record.completions, others]))
    for role in unread:
        if fields.peek(role) == "[]" or all(text in read for text in strings(fields.peek(role))):
            continue
        if (name := fields.name(role)) == TEMPLATE:
            yield f"{TEMPLATE} has no effect, because the completions hold their own prompt."
        else:
            yield (
                f"'{name}' is left out, because it has no place in {parsed.format}. Name the parts with "
                f"data.columns or data.prompt_template, or set data.columns.{role}=null if it is not needed."
            )


def _is_empty_answer(message: Message) -> bool:
    is_trained = message["role"] == "assistant" and message.get("weight") != 0
    return is_trained and _is_blank(message["content"]) and not message.keys() & {"tool_calls", "reasoning_content"}


def _about_chat(fields: Fields, record: Record) -> Iterator[str]:
    completions = [completion for completion in record.completions if isinstance(completion, list) and completion]
    if not any(_is_blank(fields.peek(role)) for role in _COMPLETIONS) and any(
        map(_is_empty_answer, chain(*completions))
    ):
        yield "an assistant turn is blank, and is trained to end at once. To drop such rows, use data.filter."
    chats = [chat for chat in (record.prompt, *completions) if isinstance(chat, list)]
    if any(first["role"] == second["role"] == "assistant" for chat in chats for first, second in pairwise(chat)):
        yield "two assistant turns follow each other, so the first has an end token. If they are one turn, join them."
    last = record.prompt[-1] if isinstance(record.prompt, list) and record.prompt else None
    if last and last["role"] == "assistant" and any(completion[0]["role"] == "assistant" for completion in completions):
        yield (
            "the prompt ends with an assistant turn, and the completion is a second one. "
            "If the completion continues that turn, join the two."
        )


def _about_text(fields: Fields, parsed: ParsedRow) -> Iterator[str]:
    prompt, completions = str(parsed.record.prompt), parsed.record.completions
    if prompt.strip() and completions and all(str(completion).startswith(prompt) for completion in completions):
        yield "the completion begins with the prompt, so the prompt occurs twice. If that is not meant, take it out."
