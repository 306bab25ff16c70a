"""Tools: how a Python function is shown to the model, and what the model is told of a call."""

import inspect
import re
import socket
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import httpx
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from sapwood.config.episodes import EpisodeSettings
from sapwood.data.formats.images import PART_TYPES
from sapwood.data.records import RowError
from sapwood.data.vision import held
from sapwood.episodes.user_code import Raised, SetupFailure, Worker
from sapwood.errors import SapwoodError, first_line

OUTAGES = (ConnectionError, socket.gaierror, httpx.RemoteProtocolError, TimeoutError, MemoryError)

Content = str | list[dict[str, Any]]  # of a message: text, or parts of text and images


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]  # as chat templates take it
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise SapwoodError(f"Two tools are named {tool.name}, so the model could not tell them apart. Rename one.")
    return named


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """What transformers makes of its type hints and its docstring, which need not describe the arguments."""
    if not inspect.isroutine(function):
        raise SapwoodError(f"The tool {function!r:.80} is not a function. Call it from one that has a docstring.")

    @wraps(function)
    def described() -> None: ...

    doc, names = inspect.getdoc(function), list(inspect.signature(function).parameters)
    if doc and names and "Args:" not in doc:
        arguments = "".join(f"\n    {name}: {name.replace('_', ' ')}" for name in names)
        described.__doc__ = re.sub(r"(?=\n\s*(Returns|Raises):|\Z)", f"\n\nArgs:{arguments}", doc, count=1)
    try:
        return dict(get_json_schema(described))
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise SapwoodError(
            f"The tool {function.__qualname__} cannot be described to the model: {first_line(error).rstrip('!')}. "
            "Give it type hints and a docstring, or if it is a method and no tool, start its name with an underscore."
        ) from None


async def call_tool(
    tools: Mapping[str, Tool], call: Mapping[str, Any], worker: Worker, settings: EpisodeSettings
) -> tuple[Content, bool]:
    """The tool's result or what the model got wrong, and whether it is the latter."""
    name, arguments, limit = call["name"], deepcopy(call["arguments"]), settings.max_tool_output
    if name not in tools:
        return as_error(f"Tool {name} not found.", limit), True
    try:
        result = await worker.call(
            f"The tool {name}", partial(tools[name].function, **arguments), settings.tool_timeout
        )
        return as_content(result, limit), False
    except Raised as raised:
        if raised.is_bound_to_a_thread or _is_outage(raised.error):
            raise
        return as_error(str(raised.error) or type(raised.error).__name__, limit), True
    except ValueError as error:  # the model can ask for a number with more digits than Python will print
        return as_error(str(error), limit), True


def as_error(cause: str, limit: int) -> str:
    return _cut(str({"error": cause}), limit)  # as TRL writes it, so that a model that was trained there knows it


def _is_outage(error: BaseException) -> bool:
    """No argument explains a dead server. HTTP clients and task groups wrap its error in their own."""
    related = [error]
    for each in related:
        inner = (each.__cause__ or each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        related += [found for found in inner if found and found not in related]
    return any(isinstance(each, OUTAGES) for each in related)


def as_parts(result: Any) -> list[dict[str, Any]] | None:
    """An image, or a list of content parts, as the latter. None for anything else."""
    try:
        result = held.stored({"result": result})["result"]
    except RowError as error:
        raise SetupFailure(str(error).rstrip(".")) from None
    if isinstance(result, dict) and result.keys() == {"bytes", "path"}:
        return [{"type": "image", "image": result}]
    return result if isinstance(result, list) and result and all(map(_is_part, result)) else None


def as_content(result: Any, limit: int) -> Content:
    """Its parts, or failing that its `str`. Text is cut at `limit` characters."""
    if (given := as_parts(result)) is None:
        return _cut(str(result), limit)
    parts = []
    for part in given:
        if part["type"] != "text":
            parts.append(part)
        elif limit >= 0:
            text = str(part.get("text", ""))
            parts.append({"type": "text", "text": _cut(text, limit)})
            limit -= len(text)
    return parts


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", *PART_TYPES)


def _cut(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}\n[The rest is cut.]"
    return text.encode(errors="replace").decode()  # half of a surrogate pair is no text
