"""Finds which column plays which part in a row, and reads simple values from it."""

import ast
import json
import math
import re
import string
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from sapwood.config.data import ROLES, Reading
from sapwood.data.formats.accounting import CONTAINERS, METADATA, Keys, Ledger, Leftover, is_missing, key_of, path_of
from sapwood.data.readers.rows import TOO_DEEP, checked, column_key, describe
from sapwood.data.records import RowError
from sapwood.errors import suggest

SPELLINGS = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "dialog", "chat"),
    "prompt": ("prompt",),
    "question": ("instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "context", "inputs"),
    "completion": (
        *("completion", "response", "output", "reply", "assistant"),
        *("solution", "answer", "target", "targets"),
    ),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "response_rejected", "dispreferred"),
    "label": ("label", "kto_tag"),
    "completions": ("completions", "replies", "responses"),
    "score": ("score", "reward"),
    "scores": ("scores", "rewards"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text", "content"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "template_options": ("chat_template_kwargs",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "mask": ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "response_mask"),
    "attention_mask": ("attention_mask",),
    "prompt_ids": ("prompt_ids", "prompt_input_ids"),
    "completion_ids": ("completion_ids", "completion_input_ids"),
    "chosen_ids": ("chosen_ids", "chosen_input_ids"),
    "rejected_ids": ("rejected_ids", "rejected_input_ids"),
    "prompt_attention_mask": ("prompt_attention_mask", "prompt_mask"),
    "completion_attention_mask": ("completion_attention_mask",),
    "chosen_attention_mask": ("chosen_attention_mask",),
    "rejected_attention_mask": ("rejected_attention_mask",),
    "chosen_labels": ("chosen_labels",),
    "rejected_labels": ("rejected_labels",),
    "images": ("images", "image"),
    "media": ("videos", "video", "audios", "audio"),
}
TEMPLATE = "data.prompt_template"  # stands where a column's name would
TEACHER_PROMPT = "data.teacher_prompt"
_ROLE_OF = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}
# Beside a completion, these hold the reference answer that it is checked against.
REFERENCES = ("solution", "answer", "target", "targets")
_FOREIGN = ("contents", "thread", "preferred_output", "input_text", "text_input")  # see `foreign.py`
_TOKENS = tuple(role for role in SPELLINGS if role.endswith("_ids"))
_OTHER_PROMPTS = ("prompt", "question", "input", "messages", *_TOKENS)
# A column that the user names takes the place of those that would give the row another format.
_DISPLACED = {
    "prompt": _OTHER_PROMPTS,
    "question": _OTHER_PROMPTS,
    "messages": ("prompt", "question", "input", *_TOKENS),
    "completion": ("chosen", "rejected", "completions", *_TOKENS),
    "completions": ("chosen", "rejected", "completion", *_TOKENS),
    "chosen": _TOKENS,
    "score": ("label",),
    "text": tuple(role for role in SPELLINGS if role != "images"),
}
_NO_NUMBER = ("", "nan", "na", "n/a", "none", "null")
_SURROGATE = re.compile("[\ud800-\udfff]")


def known_columns(settings: Reading) -> frozenset[str]:
    """The keys of all the columns that mean something under `settings`."""
    named = [
        *filter(None, (settings.columns or {}).values()),
        *_template_columns(settings.prompt_template or ""),
    ]
    return frozenset({*_ROLE_OF, *_FOREIGN}) | {column_key(name) for name in named}


def _template_columns(template: str) -> list[str]:
    return [name for _, name, _, _ in string.Formatter().parse(template) if name]


@lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...], mapping: tuple[tuple[str, str | None], ...]) -> dict[str, list[str]]:
    """For each part, the columns whose names fit it, best first."""
    assigned = dict(mapping)
    for role, column in mapping:
        if column is not None:
            assigned = dict.fromkeys(_DISPLACED.get(role, ())) | assigned
    taken = {column_key(column) for column in assigned.values() if column}
    found: dict[str, list[str]] = {}
    for name in names:
        key = column_key(name)
        if key in _ROLE_OF and _ROLE_OF[key] not in assigned and key not in taken:
            found.setdefault(_ROLE_OF[key], []).append(name)
    return {role: sorted(fits, key=lambda n: SPELLINGS[role].index(column_key(n))) for role, fits in found.items()}


class Fields:
    """A row's values by the part that they play. It remembers which columns were used."""

    def __init__(self, row: Mapping[str, Any], settings: Reading) -> None:
        self.ledger = Ledger(settings.ignore or ())
        self.row = row = self.ledger.without_ignored(row, "")
        self.used: dict[str, None] = {}
        self._taken: set[str] = set()
        self.mapping = mapping = settings.columns or {}
        self.has_own_prompt = bool(settings.prompt_template or any(map(mapping.get, (*_OTHER_PROMPTS, "text"))))
        self._picked: set[str] = set()  # the columns that settings name
        self._reached: dict[str, Keys] = {}  # the objects that dotted names go through
        self._named = _candidates(tuple(row), tuple(mapping.items()))
        self._found = {
            role: filled
            for role, names in self._named.items()
            if (filled := [(name, row[name]) for name in names if not is_missing(row[name])])
        }
        for role, column in mapping.items():
            if column is not None:
                value = self._look_up(column, f"data.columns.{role}")
                self._found.update({} if is_missing(value) else {role: [(column, value)]})
        self._template_columns = _template_columns(settings.prompt_template or "")
        if settings.prompt_template:
            self._fill(settings.prompt_template, keep_input=bool(mapping.get("input")))
        for column in (each for each in _template_columns(settings.teacher_prompt or "") if each != "prompt"):
            self._look_up(column, TEACHER_PROMPT)
            self.used[column] = None
            # A column such as `context` would otherwise join the question, where the student would read it too.
            if "input" not in mapping and column_key(column) == column_key(self.name("input")):
                self.withdraw("input")

    def __contains__(self, role: str) -> bool:
        return role in self._found

    def give(self, role: str, name: str, value: Any) -> None:
        """Has a value play a part, unless the user has said what plays it."""
        if role not in self.mapping:
            self._found[role] = [(name, value)]

    def withdraw(self, *roles: str) -> None:
        """For columns that a format has read as something else."""
        self._named = {role: names for role, names in self._named.items() if role not in roles}
        for role in roles:
            self._found.pop(role, None)

    def leftovers(self) -> Iterator[Leftover]:
        """What nothing has read, but for the columns whose part the user has turned off or given to another."""
        named = {name for names in self._named.values() for name in names}
        # A setting may spell a column otherwise, or reach inside it.
        given = (name for name in (*self.used, *self._template_columns) if name in self._picked)
        used = {column_key(each) for name in given for each in (name, name.partition(".")[0])}
        for name, value in self.row.items():
            if name in self.used or (key := column_key(name)) in used:
                continue
            if key not in _ROLE_OF or name in named or not self.mapping:
                yield from self._unpacked(Leftover(name, key_of(name), value, is_column=True))
        for leftover in self.ledger.leftovers():
            yield from self._unpacked(leftover)

    def _unpacked(self, leftover: Leftover) -> Iterator[Leftover]:
        """For an object of metadata, its keys in place of itself."""
        path = leftover.path
        inside: Mapping[str, Any] | None = None
        if leftover.key in CONTAINERS or (leftover.in_metadata and isinstance(leftover.value, dict)):
            with suppress(RowError):
                inside = as_object(leftover.value, path, Ledger(), "").item
        if inside is None or (leftover.in_metadata and leftover.sign):
            yield leftover
            return
        in_metadata = leftover.in_metadata or leftover.key in METADATA
        for name, value in self.ledger.without_ignored(inside, path).items():
            yield from self._unpacked(
                Leftover(path_of(path, name), key_of(name), value, leftover.is_column, in_metadata)
            )

    def is_null(self, role: str) -> bool:
        """Whether the row has a column for this part, but nothing in it."""
        return role in self._named and role not in self._found

    def is_taken(self, role: str) -> bool:
        return role in self._taken

    def name(self, role: str) -> str:
        return self._found[role][0][0] if role in self._found else self._named.get(role, [role])[0]

    def peek(self, role: str) -> Any:
        return self._found[role][0][1] if role in self._found else None

    def take(self, role: str) -> Any:
        if role not in self._found:
            state = "null" if self.is_null(role) else "missing"
            raise RowError(f"'{self.name(role)}' is {state}. Fill it in, or remove the row.")
        (name, value), *rivals = self._found[role]
        for rival, other in rivals:
            same_name = column_key(rival) == column_key(name)
            if other != value and other != "" and (same_name or column_key(rival) not in REFERENCES):
                remedy = f"Choose one, as in data.columns.{role}={name}" if role in ROLES else "Keep one of them"
                raise RowError(f"both '{name}' and '{rival}' could be the {role}. {remedy}.")
            if other == value:
                self.used[rival] = None
        self._taken.add(role)
        self.used.update(dict.fromkeys(self._template_columns if name == TEMPLATE else [name]))
        return value

    def text(self, role: str) -> str:
        return as_text(self.take(role), self.name(role))

    def optional(self, role: str) -> Any:
        """A list or object that may be absent, blank or written as JSON; None if it is empty."""
        if role not in self:
            return None
        value = self.take(role)
        return (value.strip() and as_structure(value, self.name(role)) if isinstance(value, str) else value) or None

    def _look_up(self, column: str, setting: str) -> Any:
        self._picked.add(column)
        value: Any = self.row
        for place, inside, step in walk(self.row, column):
            if step is None:
                last = column.removeprefix(place).strip(".").partition(".")[0]
                remedy = suggest(last, map(str, inside)) if isinstance(inside, Mapping) and inside else "Check the row."
                raise RowError(f"{setting} names the column '{column}', which the row lacks. {remedy}")
            if place and isinstance(inside, Mapping):
                if place not in self._reached:
                    self._reached[place] = self.ledger.open(inside, place)
                self._reached[place].read[step] = None
            value = inside[step]
        return value

    def was_reached(self, path: str) -> bool:
        """Whether a key lies beside one that the user has picked with a dotted name."""
        return path.rpartition(".")[0] in self._reached

    def written(self, column: str, setting: str) -> str:
        """A column's value, as the template in `setting` writes it."""
        value = self._look_up(column, setting)
        if isinstance(value, list | dict | bool):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return "" if is_missing(value) else as_text(value, column)

    def _fill(self, template: str, keep_input: bool) -> None:
        parts = string.Formatter().parse(template)
        pieces = [literal + (self.written(column, TEMPLATE) if column else "") for literal, column, _, _ in parts]
        role = "prompt" if isinstance(self.peek("prompt"), str) else "question"
        for replaced in set(_OTHER_PROMPTS) - ({"input"} if keep_input else set()):
            self._found.pop(replaced, None)
        self._found[role] = [(TEMPLATE, "".join(pieces))]


def walk(row: Mapping[str, Any], column: str) -> Iterator[tuple[str, Any, Any]]:
    """The steps to a column. A dotted name reaches inside one, as `answers.text.0` does.

    Each is the name so far, what that holds, and the key or index to take there, which is None if there is none.
    """
    value: Any = row
    steps = [column] if _match(row, column) else column.split(".")
    for depth, name in enumerate(steps):
        step: Any = None
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = as_structure(value, ".".join(steps[:depth]))
        if isinstance(value, list) and re.fullmatch(r"-?\d+", name) and -len(value) <= int(name) < len(value):
            step = int(name)
        elif isinstance(value, Mapping):
            step = _match(value, name)
        yield ".".join(steps[:depth]), value, step
        if step is None:
            return
        value = value[step]


def cell(row: Mapping[str, Any], column: str) -> Any:
    """The value of a column, whose name may be dotted; None if the row lacks it."""
    try:
        *_, (_, inside, step) = walk(row, column)
    except RowError:
        return None
    return None if step is None else inside[step]


def _match(row: Mapping[Any, Any], column: str) -> str | None:
    if column in row:
        return column
    return next((name for name in row if column_key(str(name)) == column_key(column)), None)


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise RowError(f"'{field}' holds half of a character, {half[0]!a}. Remove it or restore the other half.")
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"'{field}' is {describe(value)}, where text is needed. Write it as a string.")


def as_structure(value: Any, field: str) -> Any:
    """A list or object, parsed if a table's cell holds it as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    try:
        parsed = json.loads(value, strict=False)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        try:
            # NumPy, and so `Dataset.to_csv`, prints a list's items on separate lines with no commas.
            parsed = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise RowError(f"'{field}' is a string that is not valid JSON ({error}). Write it as JSON.") from None
    return checked({field: parsed})[field]


def as_object(value: Any, field: str, ledger: Ledger, example: str) -> Keys:
    """The one way to an object's keys, which enters them in the row's ledger."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = as_structure(value, field)
    if not isinstance(value, dict):
        raise RowError(f"'{field}' is {describe(value)}. Write it as {example}.")
    return ledger.open(value, field)


def as_json(value: Any, field: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), field)
    except (TypeError, ValueError) as error:
        raise RowError(f"'{field}' holds a value that JSON cannot ({error}). Write it as a string.") from None


def as_list(value: Any, field: str) -> list[Any]:
    value = as_structure(value, field)
    if not isinstance(value, list):
        raise RowError(f"'{field}' is {describe(value)}. Make it a list.")
    return value


_FLAGS = {
    **dict.fromkeys(("1", "1.0", "+1", "true", "yes", "y", "good", "desirable", "chosen"), 1.0),
    **dict.fromkeys(("0", "0.0", "-1", "false", "no", "n", "bad", "undesirable", "rejected"), 0.0),
}


def as_label(value: Any, field: str) -> float:
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise RowError(
            f"'{field}' is {word[:40]!r}, which says neither good nor bad. Use true or false (1 or 0); "
            "if the column means something else, set data.columns.label=null."
        )
    return _FLAGS[word]


def as_number(value: Any, field: str) -> float | None:
    """None for a null, or for what a table holds in place of one."""
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip()
    if is_missing(value) or (isinstance(value, str) and value.lower() in _NO_NUMBER):
        return None
    # A comma is a decimal mark, unless it could as well set off thousands.
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*", value):
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"'{field}' is {str(value)[:40]!r}. Write a finite number, such as 0.5.")
    return number
