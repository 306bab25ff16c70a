"""Monet's rows (Wang et al., arXiv 2511.21395): chats whose answers hold auxiliary images and observations."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sapwood.data import marks
from sapwood.data.boxed import last_boxed
from sapwood.data.marks import IMAGES, map_texts, texts
from sapwood.data.observations import strip_tags, with_tags
from sapwood.data.reading.rows import column_key
from sapwood.data.records import LeftOut, Record, RowError
from sapwood.data.shapes.images import MARKER, at_markers
from sapwood.data.shapes.messages import as_messages
from sapwood.data.wording import count
from sapwood.trees.roles import CLOSE_TOKEN, END_TOKEN, OPEN_TOKEN, START_TOKEN

PLACEHOLDER = START_TOKEN + END_TOKEN
_TAGS = re.compile(f"{OPEN_TOKEN}|{CLOSE_TOKEN}")
_STEPS = re.compile(f"(?:{PLACEHOLDER}|{IMAGES.pattern})+")
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def chat_column(row: Mapping[str, Any]) -> str | None:
    """Monet keeps a row's chat under `data`, a name too common to stand for a chat whatever it holds."""
    for name, value in row.items():
        if column_key(name) == "data":
            first = value[0] if isinstance(value, list) and value else None
            if (isinstance(first, dict) and "role" in first) or (isinstance(value, str) and _CHAT.match(value)):
                return name
    return None


def with_answer(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """For rewards. A row with latent markup has its answer in its last box, and seldom in a column."""
    if (name := chat_column(row)) and not row.keys() & {"answer", "solution", "ground_truth"}:
        with suppress(RowError):
            chat = as_messages(row[name], name)
            if has_markup(Record(chat)) and (answer := last_boxed(_TAGS.sub("", chat[-1]["content"]))):
                return {**row, "answer": answer}
    return row


def has_markup(record: Record) -> bool:
    return any(role == "assistant" and (START_TOKEN in text or OPEN_TOKEN in text) for role, text in texts(record))


def with_questions_placed(record: Record) -> Record:
    """A question may have both an image part and a marker, which says where that image goes."""
    return map_texts(record, lambda role, text: text if role == "assistant" else at_markers(text, MARKER))


def opening(record: Record) -> Record:
    """The turns before the first answer. Nothing could stand in for an earlier answer's latents."""
    chat = [message for part in (record.prompt, *record.replies) if isinstance(part, list) for message in part]
    return replace(record, prompt=list(takewhile(lambda message: message["role"] != "assistant", chat)), replies=())


def without_markup(record: Record) -> Record:
    """The chat that a model with no latents could write: its answers' words alone."""

    def words(role: str, text: str) -> str:
        if role != "assistant":
            return text
        first, *rest = _STEPS.split(_TAGS.sub("", text))
        for part in rest:
            first += " " + part if first[-1:].strip() and part[:1].strip() else part
        return first

    return map_texts(record, words)


def cleaned(record: Record, require_observation: bool) -> Record | LeftOut:
    """Each auxiliary image moves to its placeholder, and marks enclose each observation that follows one."""
    if not isinstance(record.prompt, list):
        return LeftOut("it is not a chat, so it has no place for latent reasoning")
    answers = [text for role, text in texts(record) if role == "assistant"]
    auxiliary = [mark for text in answers for mark in IMAGES.findall(text)]
    if fault := _fault(answers, len(auxiliary)):
        return LeftOut(fault)
    waiting, has_looked = iter(auxiliary), False

    def clean(role: str, text: str) -> str:
        nonlocal has_looked
        if role != "assistant":
            return text
        if not has_looked:
            first = image.start() if (image := IMAGES.search(text)) else len(text)
            text, has_looked = _TAGS.sub("", text[:first]) + text[first:], bool(image)
        text = re.sub(PLACEHOLDER, lambda _: next(waiting), IMAGES.sub("", text))
        return with_tags(*strip_tags(text, OPEN_TOKEN, CLOSE_TOKEN), marks.OPEN, marks.CLOSE)

    record = map_texts(record, clean)
    if require_observation and not any(marks.OPEN in text for _, text in texts(record)):
        return LeftOut("it has no observation after an auxiliary image (method.require_observation=false keeps it)")
    return record


def _fault(answers: list[str], images: int) -> str | None:
    for text in answers:
        if any(before and PLACEHOLDER not in before for before in IMAGES.split(text)[:-1]):
            return f"an auxiliary image follows text that lacks the placeholder {PLACEHOLDER}"
    placeholders = sum(IMAGES.sub("", text).count(PLACEHOLDER) for text in answers)
    if placeholders != images:
        return f"it has {count(placeholders, 'placeholder')} for {count(images, 'auxiliary image')}"
    if any(sum(text.count(token) for text in answers) != placeholders for token in (START_TOKEN, END_TOKEN)):
        return f"an answer has {START_TOKEN} or {END_TOKEN} outside an empty placeholder"
    return None
