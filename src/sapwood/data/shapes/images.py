"""Finds a row's images, and the place of each in its text."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sapwood.data.marks import IMAGES, MOST_IMAGES, UNNUMBERED, image_mark, map_texts, texts
from sapwood.data.reading.rows import describe
from sapwood.data.records import Content, Picture, Record, RowError, Tokens
from sapwood.data.shapes.fields import Fields, as_list, as_text, is_missing
from sapwood.data.wording import count

MARKER = "<image>"
PART_TYPES = ("image", "image_url", "input_image")
_WRITTEN_LIST = re.compile(r"""\s*\[\s*["'{]""")
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value")


def as_picture(value: Any, field: str) -> Picture | None:
    """From a content part or a column's entry; None for a part that only marks an image's place."""
    while isinstance(value, dict):
        key = next((key for key in _KEYS if not is_missing(value.get(key)) and value[key] not in ("", b"")), None)
        if key is None:
            return None
        value = value[key]
        if key in ("base64", "data") and isinstance(value, str) and not value.startswith("data:"):
            value = f"data:;base64,{value}"
    if isinstance(value, bytes | bytearray):
        return Picture(bytes(value), field)
    if not isinstance(value, str):
        raise RowError(f"'{field}' is {describe(value)}, where an image is needed. Give a path, bytes or a data URI.")
    return Picture(as_text(value, field), field)


def with_images(fields: Fields, record: Record) -> Record:
    """The record with a numbered mark in its text for each image, from its parts and from its column."""
    column = _column(fields)
    contents = (record.prompt, *record.replies)
    if not column and not any("images" in message for chat in contents if isinstance(chat, list) for message in chat):
        return record
    name = fields.name("images")
    if isinstance(record.prompt, Tokens):
        raise RowError(f"it is tokenised already, so '{name}' has no place in it. Write the row as messages.")
    as_text(json.dumps(record.template_options, ensure_ascii=False, default=str), "chat_template_kwargs")
    given = [part for chat in contents if isinstance(chat, list) for m in chat for part in m.get("images", ())]
    if column and not given:
        record = _with_places(record, len(column))
        given = [None] * sum(text.count(UNNUMBERED) for _, text in texts(record))
    if (places := given.count(None)) != len(column):
        remedy = "Make the two agree" if places else "If the column only repeats them, set data.columns.images=null"
        raise RowError(
            f"'{name}' has {count(len(column), 'image')}, but the row has {count(places, 'empty place')} for one "
            f"({MARKER} markers, or image parts with no image of their own). {remedy}."
        )
    if len(given) > MOST_IMAGES:
        raise RowError(f"it has {len(given):,} images, over the limit of {MOST_IMAGES:,}. Split it.")
    rest = iter(column)
    images = {image_mark(number): picture or next(rest) for number, picture in enumerate(given)}
    marks = iter(images)
    record = map_texts(record, lambda _, text: _filled(text, UNNUMBERED, marks))
    return replace(record, prompt=_bare(record.prompt), replies=tuple(map(_bare, record.replies)), images=images)


def at_markers(text: str, marker: str) -> str:
    """Moves a text's images to its markers, if it has one for each."""
    marks = IMAGES.findall(text)
    return _filled(IMAGES.sub("", text), marker, iter(marks)) if len(marks) == text.count(marker) else text


def _filled(text: str, marker: str, marks: Iterator[str]) -> str:
    first, *rest = text.split(marker)
    return first + "".join(next(marks) + part for part in rest)


def _bare(content: Content) -> Content:
    if isinstance(content, list):
        content = [message.copy() for message in content]
        for message in content:
            message.pop("images", None)
    return content


def has_image_column(fields: Fields) -> bool:
    value = fields.peek("images")
    return (value.strip() if isinstance(value, str) else value) not in (None, "", [], "[]")


def _column(fields: Fields) -> list[Picture]:
    if not has_image_column(fields):
        return []
    name, value = fields.name("images"), fields.take("images")
    if isinstance(value, dict) and isinstance(value.get("bytes"), list):  # a list of objects, as an object of lists
        value = [dict(zip(value, entry, strict=False)) for entry in zip(*value.values(), strict=False)]
    if isinstance(value, list | tuple) or (isinstance(value, str) and _WRITTEN_LIST.match(value)):
        entries = {f"{name}[{index}]": entry for index, entry in enumerate(as_list(value, name))}
    else:
        entries = {name: value}
    return [picture for field, entry in entries.items() if entry is not None and (picture := as_picture(entry, field))]


def _with_places(record: Record, wanted: int) -> Record:
    """Turns markers into places. With no marker, the images open the first question."""
    asked = sum(text.count(MARKER) for role, text in texts(record) if role != "assistant")
    if asked or sum(text.count(MARKER) for _, text in texts(record)) == wanted:
        # An answer that speaks of a marker stays text, unless an image is left over for it.
        return map_texts(
            record,
            lambda role, text: text if role == "assistant" and asked >= wanted else text.replace(MARKER, UNNUMBERED),
        )
    openings = iter([UNNUMBERED * wanted])
    return map_texts(record, lambda role, text: next(openings, "") + text if role == "user" else text)
