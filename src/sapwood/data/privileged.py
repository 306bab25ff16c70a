"""Renders a row again as its teacher reads it, with `data.teacher_prompt` around the user's last message."""

import string
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sapwood.data.formats.fields import TEACHER_PROMPT, Fields
from sapwood.data.records import Content, Record, RowError
from sapwood.data.templates.limits import Rendered, dropped
from sapwood.trees.tree import Tree

Render = Callable[[list[Record]], list[Rendered | RowError]]


def with_teacher(rendered: Rendered, record: Record, fields: Fields, template: str, render: Render) -> Rendered:
    """`rendered` with the teacher's tree, whose branches train the same tokens as the student's."""
    if rendered.tree is None:
        return rendered
    (theirs,) = render([_privileged(record, fields, template)])
    if isinstance(theirs, RowError):
        raise theirs
    if theirs.tree is None:
        return dropped(f"with {TEACHER_PROMPT}, {theirs.reason}")
    tree = rendered.tree
    if theirs.status == "truncated":  # its prompt is longer, so the student's completions are cut to match
        pairs = zip(tree.branches, theirs.tree.branches, strict=False)
        tree = Tree(tuple(own.prefix(np.flatnonzero(own.trained)[: b.trained_count][-1] + 1) for own, b in pairs))
        rendered = replace(rendered, status="truncated", reason=f"with {TEACHER_PROMPT}, {theirs.reason}")
    if _trained(tree) != _trained(theirs.tree):
        return dropped(f"with {TEACHER_PROMPT}, its completion has other tokens")
    return replace(rendered, tree=tree, teacher=theirs.tree)


def _trained(tree: Tree) -> list[list[int]]:
    return [branch.ids[branch.trained].tolist() for branch in tree.branches]


def _privileged(record: Record, fields: Fields, template: str) -> Record:
    def around(prompt: str) -> str:
        return "".join(
            literal + ("" if column is None else prompt if column == "prompt" else _needed(fields, column))
            for literal, column, _, _ in string.Formatter().parse(template)
        )

    if isinstance(record.prompt, str):
        return replace(record, prompt=around(record.prompt))
    parts: list[Content] = [record.prompt, *record.completions]
    for place, chat in reversed(list(enumerate(parts))):
        if isinstance(chat, list) and (asked := [i for i, message in enumerate(chat) if message["role"] == "user"]):
            last = chat[asked[-1]].copy()
            last["content"] = around(last["content"])
            parts[place] = [*chat[: asked[-1]], last, *chat[asked[-1] + 1 :]]
            return replace(record, prompt=parts[0], completions=tuple(parts[1:]))
    raise RowError(f"it has no message of the user's for {TEACHER_PROMPT} to go around. Give its prompt as text.")


def _needed(fields: Fields, column: str) -> str:
    if not (text := fields.written(column, TEACHER_PROMPT)).strip():
        raise RowError(f"'{column}' is empty, and {TEACHER_PROMPT} needs it. Fill it in, or remove the row.")
    return text
