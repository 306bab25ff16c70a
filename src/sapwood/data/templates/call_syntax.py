"""How a chat template writes tool calls, read off its renderings of made-up ones.

A turn's calls are `opening CALL (between CALL)* closing`. The three texts come from the template, and a call is in one
of four notations. White space in the template's own text is never demanded of a model.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.data.readers.rows import checked
from sapwood.data.records import RowError
from sapwood.data.templates import probes

NAME, CALL_ID = "made_up_tool", "madeup0id"  # Mistral's templates demand an id of nine characters
ARGUMENTS = {"first_key": probes.tag(900_100), "second_key": probes.tag(900_101)}
TOO_DEEP = "it is nested too deeply"

Schemas = Mapping[str, Mapping[str, Any]]
"""For each tool's name, the JSON Schema of each of its parameters."""

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NAME = re.compile(r"\s*([\w.-]+)")
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.arguments, dict):
            raise ValueError("it needs a name, and an object of arguments")
        try:  # the chat that holds it must be within a row's limits
            checked({"messages": [{"tool_calls": [{"function": {"arguments": self.arguments}}]}]})
        except RowError:
            raise ValueError(TOO_DEEP) from None
        try:  # NaN, a Python set or half of a surrogate pair could be neither sent to a client nor rendered again
            json.dumps([self.name, self.arguments], ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError):
            raise ValueError("an argument is not a JSON value") from None


class Cursor:
    """A place in a text. What cannot be read there raises a ValueError, whose message is for the model."""

    def __init__(self, text: str, place: int = 0) -> None:
        self.text, self.place = text, place

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.place):
            self.place = match.end()
        return match

    def accept(self, literal: str) -> bool:
        return self.take(re.compile(_loosely(literal))) is not None

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise ValueError(f"it lacks {literal.strip().replace(CALL_ID, 'ID')}")

    def name(self) -> str:
        if not (match := self.take(_NAME)):
            raise ValueError("it names no tool")
        return match[1]

    def json(self) -> Any:
        self.take(re.compile(r"\s*"))
        try:
            value, self.place = json.JSONDecoder().raw_decode(self.text, self.place)
        except json.JSONDecodeError as error:
            raise ValueError(f"its JSON is not valid ({error.msg.removesuffix(' at')})") from None
        return value


def _loosely(literal: str) -> str:
    words = re.findall(r"\w+|\S", literal)
    return "".join(r"\s*" + (r"\w+" if word == CALL_ID else re.escape(word)) for word in words)


class Notation(Protocol):
    def read(self, cursor: Cursor, schemas: Schemas) -> ToolCall:
        """The call at the cursor, which moves to its end."""


@dataclass(frozen=True)
class _Object:
    """`{"name": "f", "arguments": {"x": 1}}`, as Qwen, Llama and Granite write it."""

    name_key: str
    arguments_key: str

    def read(self, cursor: Cursor, schemas: Schemas) -> ToolCall:
        call = cursor.json()
        if not isinstance(call, dict) or not call.keys() >= {self.name_key, self.arguments_key}:
            raise ValueError(f'it must be a JSON object with "{self.name_key}" and "{self.arguments_key}"')
        return ToolCall(call[self.name_key], call[self.arguments_key])


@dataclass(frozen=True)
class _Named:
    """`f[ARGS]{"x": 1}`, as Mistral and DeepSeek write it. Gemma has bare keys, and a `quote` of its own."""

    middle: str
    quote: str | None = None

    def read(self, cursor: Cursor, schemas: Schemas) -> ToolCall:
        name = cursor.name()
        cursor.expect(self.middle)
        return ToolCall(name, _requoted(cursor, self.quote) if self.quote else cursor.json())


def _requoted(cursor: Cursor, quote: str) -> Any:
    """The object at the cursor, whose strings stand unescaped between two `quote`s."""
    quoted = re.escape(quote)
    piece = re.compile(rf"\s*(?:{quoted}(.*?){quoted}|([{{}}\[\],:])|([^{{}}\[\],:]+))", re.DOTALL)
    written, depth = "", 0
    while (depth or not written) and (match := cursor.take(piece)):
        string, mark, word = match.groups()
        if word and not cursor.text.startswith(":", cursor.place):
            written += json.dumps(_WORDS[word]) if word in _WORDS else word
        else:
            written += mark or json.dumps(word.strip() if word else string)
        depth += (mark in ("{", "[")) - (mark in ("}", "]"))
    return Cursor(written).json()


@dataclass(frozen=True)
class _Tagged:
    """`f><parameter=x>1</parameter>`, as Qwen3.5 and GLM write it. Only the schema tells "1" from 1."""

    name_end: str
    key_start: str
    key_end: str
    value_end: str

    def read(self, cursor: Cursor, schemas: Schemas) -> ToolCall:
        name, arguments = cursor.name(), {}
        cursor.expect(self.name_end)
        # A value keeps all its white space but what the template itself puts around it.
        before, after = self.key_end[len(self.key_end.rstrip()) :], self.value_end[: -len(self.value_end.lstrip())]
        pair = rf"([^<>\n]+?){_loosely(self.key_end)}(?:{before})?(.*?)(?:{after})?{re.escape(self.value_end.strip())}"
        while cursor.accept(self.key_start):
            if not (match := cursor.take(re.compile(pair, re.DOTALL))):
                raise ValueError(f"an argument lacks {self.key_end.strip()} or {self.value_end.strip()}")
            key = match[1].strip()
            arguments[key] = _typed(match[2], _types(schemas.get(name, {}).get(key)))
        return ToolCall(name, arguments)


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type") or []
    choices = schema.get("anyOf") or schema.get("oneOf")
    nested = [kind for choice in choices for kind in _types(choice)] if isinstance(choices, list) else []
    return [*(own if isinstance(own, list) else [own]), *nested, *(["null"] if schema.get("nullable") else [])]


def _typed(text: str, types: list[Any]) -> Any:
    word = text.strip()
    if "string" in types:
        return None if "null" in types and word in ("null", "None") else text
    with suppress(ValueError):
        return json.loads(word)
    if word in _WORDS or word.startswith(("[", "{")):  # some templates print a value as Python does
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(word)
    return text


class _Python:
    """`f(x=1)`, as LFM2 and OLMo 3 write it. It is parsed, and never run."""

    def read(self, cursor: Cursor, schemas: Schemas) -> ToolCall:
        name, start = cursor.name(), cursor.place
        while cursor.take(re.compile(r"[^)]*\)")):
            with suppress(SyntaxError, MemoryError):  # that bracket is inside an argument, or the parser overflows
                call = _Constants().visit(ast.parse("f" + cursor.text[start : cursor.place], mode="eval").body)
                if isinstance(call, ast.Call) and not call.args and all(each.arg for each in call.keywords):
                    with suppress(ValueError, TypeError):
                        return ToolCall(name, {str(each.arg): ast.literal_eval(each.value) for each in call.keywords})
                break
        raise ValueError("its arguments must be written as (name=value, ...), with plain values")


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


@dataclass(frozen=True)
class CallSyntax:
    opening: str
    notation: Notation
    between: str | None  # None where the template shows one call in a turn
    closing: str
    lone_closing: str  # after a single call, where DeepSeek-R1's template writes less

    @classmethod
    def of(cls, once: str, twice: str) -> "CallSyntax | None":
        """From the completions that call `NAME` with `ARGUMENTS` once and twice. None if no notation reads them."""
        for find in _FINDERS:
            with suppress(ValueError):
                start, notation = find(once)
                cursor = Cursor(once, start)
                if notation.read(cursor, {NAME: {key: {"type": "string"} for key in ARGUMENTS}}).arguments != ARGUMENTS:
                    continue
                opening, closing = once[:start].strip(), once[cursor.place :].strip()
                if twice.count(NAME) != 2:
                    return cls(opening, notation, None, closing, closing)
                rest = twice[cursor.place :]
                second = find(rest)[0]
                notation.read(cursor := Cursor(rest, second), {})
                return cls(opening, notation, rest[:second], rest[cursor.place :].strip(), closing)
        return None

    @property
    def trigger(self) -> str | None:
        """What shows that a call has begun. None where calls are bare, and so can only open a completion."""
        if tag := _TAG.match(self.opening):
            return tag[0]
        return self.opening if re.search(r"\w", self.opening) else None

    def read(self, cursor: Cursor, schemas: Schemas) -> list[ToolCall]:
        """The calls from an opening to its closing."""
        cursor.expect(self.opening)
        calls = [self.notation.read(cursor, schemas)]
        while not cursor.accept(self.closing):
            if self.between is None or not cursor.text[cursor.place :].strip() or not cursor.accept(self.between):
                cursor.expect(self.lone_closing)
                break
            calls.append(self.notation.read(cursor, schemas))
        return calls


GRANITE_3 = CallSyntax("<|tool_call|>[", _Object("name", "arguments"), ",", "]", "]")
"""Its template asks for this form in words, and shows no call."""


# Each finder gives where the first call starts in a rendering, and its notation, or else raises a ValueError.


def _find_object(text: str) -> tuple[int, Notation]:
    for start in reversed([brace.start() for brace in re.finditer("{", text[: text.index(NAME)])]):
        with suppress(ValueError):
            call = Cursor(text, start).json()
            keys, values = list(call), list(call.values())
            return start, _Object(keys[values.index(NAME)], keys[values.index(ARGUMENTS)])
    raise ValueError


def _find_named(text: str) -> tuple[int, Notation]:
    start, (lead, key_end, _) = _gaps(text)
    middle, brace, rest = lead.rpartition("{")
    if not brace:
        raise ValueError
    return start, _Named(middle, None if '"' in rest else key_end.removeprefix(":").strip())


def _find_tagged(text: str) -> tuple[int, Notation]:
    start, (lead, key_end, gap) = _gaps(text)
    if not (tag := _TAG.search(gap)) or not (key_start := gap[tag.end() :].strip()):
        raise ValueError
    return start, _Tagged(lead.rstrip().removesuffix(key_start), key_start, key_end, gap[: tag.end()])


def _gaps(text: str) -> tuple[int, tuple[str, ...]]:
    """Where the name starts, and the texts after it, after the first key and after the first value."""
    (key, value), (second, _) = ARGUMENTS.items()
    if not (match := re.search("(.*?)".join([NAME, key, value, second]), text, re.DOTALL)):
        raise ValueError
    return match.start(), match.groups()


_FINDERS: tuple[Callable[[str], tuple[int, Notation]], ...] = (
    _find_object,
    _find_named,
    lambda text: (text.index(NAME), _Python()),
    _find_tagged,
)
