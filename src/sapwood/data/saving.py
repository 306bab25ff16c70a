"""Writes the mix as JSON Lines that can be read back with no settings."""

import json
import tempfile
from base64 import b64encode
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.data import marks
from sapwood.data.formats.fields import SPELLINGS
from sapwood.data.formats.images import MARKER
from sapwood.data.formats.monet import PLACEHOLDER, with_answer
from sapwood.data.readers.rows import column_key
from sapwood.data.records import Content, Kind, Record, Tokens
from sapwood.data.summary import Summary
from sapwood.data.table import Examples
from sapwood.data.templates.images import as_parts
from sapwood.errors import SapwoodError
from sapwood.runtime.files import atomic
from sapwood.trees.visibility import CLOSE_TOKEN, OPEN_TOKEN

_CHAT_COLUMNS = {spelling for role in ("system", "history", "tools") for spelling in SPELLINGS[role]}


def save_mix(name: str, kind: Kind, train: Examples, eval_set: Examples) -> None:
    path = Path(name).expanduser()
    targets = {path: train} | ({path.with_suffix(".eval.jsonl"): eval_set} if eval_set else {})
    opened = [part.rows for examples in (train, eval_set) for part in examples.table.parts if part.rows.files]
    sources = {place.resolve() for rows in opened for place in [Path(rows.name).expanduser(), *rows.files]}
    for target in targets:
        if not sources.isdisjoint([target.resolve(), *target.resolve().parents]):
            raise SapwoodError(f"data.save_mix would write {target}, which is part of a source. Save it elsewhere.")
    for target, examples in targets.items():
        with atomic(target) as draft:
            target.parent.mkdir(parents=True, exist_ok=True)
            _write(draft, kind, examples)


def _write(path: Path, kind: Kind, examples: Examples) -> None:
    table = examples.table
    order = [row for unit in examples.units.tolist() for row in table.members(unit)]
    offsets = dict.fromkeys(order, 0)
    # Sources are read forwards, but the mix repeats and reorders their rows.
    with tempfile.TemporaryFile() as lines, path.open("wb") as file:
        for start, part in zip(table.starts, table.parts, strict=False):
            # Labels that were made of scores are written as scores of 1 and 0, which one format holds for any number.
            written = "scored" if (kind, part.job.holds) == ("labelled", "scored") else kind
            for number, row in enumerate(part.rows, start):
                if number in offsets and isinstance(record := part.job.load(row, Summary()), Record):
                    offsets[number] = lines.tell()
                    text = json.dumps(as_row(record, written, row.values or {}), ensure_ascii=False, default=str)
                    lines.write(text.encode(errors="backslashreplace") + b"\n")
        for number in order:
            lines.seek(offsets[number])
            file.write(lines.readline())


def as_row(record: Record, kind: Kind, columns: dict[str, Any]) -> dict[str, Any]:
    extras: dict[str, Any] = {"tools": record.tools, "chat_template_kwargs": dict(record.template_options)}
    record, extras["images"] = _unmarked(record, kind)
    if any(record.unfinished):
        extras["finishes"] = ["length" if flag else "stop" for flag in record.unfinished]
    row = _contents(record, kind) | {name: value for name, value in extras.items() if value}
    if kind != "prompts":
        return row
    # Rewards read the other columns. Those that would change how the prompt is read are already in it.
    absorbed = {
        "prompt",
        *(SPELLINGS["images"] if record.images else ()),
        *(_CHAT_COLUMNS | set(SPELLINGS["messages"]) if isinstance(record.prompt, str) else ()),
    }
    kept = with_answer(columns, record)
    return row | {name: value for name, value in kept.items() if column_key(name) not in {*absorbed, *row}}


def _unmarked(record: Record, kind: Kind) -> tuple[Record, list[str]]:
    """Images become parts of their messages. Those of plain text become markers, and are returned for a column."""
    if not record.images:
        return record, []
    written = {
        mark: image.source if isinstance(image.source, str) else f"data:;base64,{b64encode(image.source).decode()}"
        for mark, image in record.images.items()
    }
    if not isinstance(record.prompt, list):
        return marks.map_texts(record, lambda _, text: marks.IMAGES.sub(MARKER, text)), list(written.values())

    def with_parts(message: Any) -> Any:
        text = message["content"].replace(marks.OPEN, OPEN_TOKEN).replace(marks.CLOSE, CLOSE_TOKEN)
        if kind == "latent" and message["role"] == "assistant":
            text = marks.IMAGES.sub(lambda mark: PLACEHOLDER + mark[0], text)
        images = (written[mark] for mark in marks.IMAGES.findall(text))
        parts = [part | {"image": next(images)} if part["type"] == "image" else part for part in as_parts(text)]
        return {**message, "content": parts if marks.IMAGES.search(text) else text}

    prompt, *completions = (
        [*map(with_parts, chat)] for chat in (record.prompt, *record.completions) if isinstance(chat, list)
    )
    return replace(record, prompt=prompt, completions=tuple(completions)), []


def _contents(record: Record, kind: Kind) -> dict[str, Any]:
    prompt, completions = record.prompt, record.completions
    if len(completions) == 2 and (kind in ("pairs", "labelled") or isinstance(prompt, Tokens) or not prompt):
        named = _named("chosen", completions[0]) | _named("rejected", completions[1])
        return (_named("prompt", prompt) if prompt else {}) | named
    if kind == "prompts":
        return _named("prompt", prompt)
    if len(completions) > 1:
        return {"prompt": prompt, "completions": list(completions), "scores": list(record.labels)}
    label = {"label" if kind == "labelled" else "score": value for value in record.labels}
    completion = completions[0]
    if isinstance(prompt, Tokens) and isinstance(completion, Tokens):
        mask = [False] * len(prompt.ids) + list(completion.trained or [True] * len(completion.ids))
        return {"input_ids": prompt.ids + completion.ids, "completion_mask": list(map(int, mask))} | label
    if prompt or label:
        return {"prompt": prompt, "completion": completion} | label
    return {"messages" if isinstance(completion, list) else "text": completion}


def _named(name: str, content: Content) -> dict[str, Any]:
    if not isinstance(content, Tokens):
        return {name: content}
    if content.trained is None:
        return {f"{name}_ids": content.ids}
    labels = [token if trained else -100 for token, trained in zip(content.ids, content.trained, strict=True)]
    return {f"{name}_ids": content.ids, f"{name}_labels": labels}
