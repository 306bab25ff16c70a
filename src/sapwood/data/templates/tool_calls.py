"""Parses sampled ids into an assistant's message: its reasoning, its text and its tool calls.

transformers' `parse_response` needs a description for each family, which few tokenizers have, and it raises on a
malformed call or drops part of it. Here the syntax is read off the completions that the renderer would train.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.data.reasoning_tags import HARMONY, Block, find_block
from sapwood.data.records import Message, Record, RowError
from sapwood.data.templates import probes
from sapwood.data.templates.branches import Ids
from sapwood.data.templates.call_syntax import (
    ARGUMENTS,
    CALL_ID,
    GRANITE_3,
    NAME,
    TOO_DEEP,
    CallSyntax,
    Cursor,
    Schemas,
    ToolCall,
)
from sapwood.data.templates.renderer import Renderer
from sapwood.data.templates.template import REMEDY, Tools
from sapwood.errors import SapwoodError

Prompt = Sequence[int] | Ids

PROMPT_TAIL = 32  # tokens, enough to show whether the prompt has opened a block of reasoning
NO_TOOL_TEMPLATE = (
    "The model's chat template has no tool calls, so Sapwood lists the tools in the system message and reads calls as "
    "JSON inside <tool_call> tags. The model may never have seen that form. If it calls no tool, first train it with "
    "method=sft on chats that have tool calls, or name a model that was trained to call tools."
)

_HARMONY_MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|\Z)", re.DOTALL)
_KINDS = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
_CHECKED = {"city": "Saint Denis, near Paris", "code": "93200", "days": 3, "hourly": True, "where": {"at": [1.5, "N"]}}


@dataclass(frozen=True)
class Malformed:
    text: str
    reason: str  # a clause that the model can be shown

    @classmethod
    def of(cls, text: str, error: Exception) -> "Malformed":
        return cls(text.strip(), TOO_DEEP if isinstance(error, RecursionError) else str(error))


@dataclass
class Response:
    content: str = ""  # with the text of any malformed call
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    malformed: list[Malformed] = field(default_factory=list)

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [_written(call) for call in self.calls]
        return message


class ResponseParser:
    """Once it is made, any thread may `parse`."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._backend = renderer, renderer.tokenizer.backend_tokenizer
        tags = renderer.reasoning_tags
        self._is_harmony = tags == HARMONY
        self._block = known if (known := find_block(tags[0])).open == tags[0] else Block(*tags, label="", gap="")
        self._hidden: Collection[int] = ()
        call = ToolCall(NAME, ARGUMENTS)
        (answer, _), (once, warnings), (twice, _) = (self._probe(calls) for calls in ([], [call], [call, call]))
        self.warning = NO_TOOL_TEMPLATE if any("tool calls" in warning for warning in warnings) else None
        """For whoever offers the model tools."""
        self._pads_answers = answer[:1].isspace()
        syntax = None if self._is_harmony else CallSyntax.of(once, twice)
        self._syntaxes: list[CallSyntax] = [syntax] if syntax else []
        if self.warning and GRANITE_3.trigger in renderer.tokenizer.chat_template:
            self._syntaxes, self.warning = [*self._syntaxes, GRANITE_3], None
        if not self._is_harmony:
            markup, added = "".join([*tags, once, twice, GRANITE_3.opening]), self._backend.get_added_tokens_decoder()
            self._hidden = {i for i, token in added.items() if token.special and token.content not in markup}
        self._fault = self._round_trip()

    @classmethod
    def of(cls, renderer: Renderer) -> "ResponseParser":
        return cls(renderer)

    def check(self) -> None:
        """Raises unless calls that the template writes are parsed back as they were."""
        if self._fault:
            raise SapwoodError(f"The model cannot be given tools. {self._fault}")

    def _round_trip(self) -> str | None:
        full, bare = ToolCall("look_up", _CHECKED), ToolCall("get_time", {})
        turns = [[full], [bare], *([[full, bare]] if self._syntaxes and self._syntaxes[0].between is not None else [])]
        for calls in turns:
            try:
                prompt, ids, _ = self._render(calls)
            except RowError as error:
                return f"In a chat with a tool call, {error}"
            if self.parse(prompt, ids, _tools(calls)).calls != calls:
                return (
                    f"Sapwood cannot parse a call as its chat template writes it: {self._decode(ids).strip()!r}. "
                    "Name another model, or train this one on tool calls with method=sft and data.template=chatml."
                )
        return None

    def parse(self, prompt: Prompt, ids: Sequence[int], tools: Tools, *, is_whole: bool = True) -> Response:
        """Calls are looked for only if there are `tools`, but they may name any tool.

        Until the ids are whole there are no calls, and the content and reasoning are prefixes of what they will be.
        """
        text = self._decode(ids)
        if not is_whole:
            text = text.rstrip("\ufffd")  # the first bytes of a character
        if self._is_harmony:
            return _harmony(text, is_whole, has_tools=bool(tools))
        reasoning, text = self._split(prompt, text, is_whole)
        response = Response(text.lstrip() if self._pads_answers else text, reasoning.strip())
        for syntax in self._syntaxes if tools else ():
            if is_whole:
                _read_calls(response, syntax, _schemas(tools or ()))
            else:
                response.content = _before_calls(response.content, syntax).rstrip()
        return response

    def _decode(self, ids: Prompt) -> str:
        """Without the stop token, or any special token that is no part of reasoning or calls."""
        ids = ids[: len(ids) - (ids[-1] in self._renderer.stop_ids)] if len(ids) else ids
        return str(self._backend.decode([int(i) for i in ids if i not in self._hidden], skip_special_tokens=False))

    def _split(self, prompt: Prompt, text: str, is_whole: bool) -> tuple[str, str]:
        """The reasoning that a completion starts with, and the rest."""
        block, start = self._block, text.lstrip()
        if not is_whole and (block.open + block.label).startswith(start):
            return "", ""
        if not (start.startswith(block.open) or block.ends_open(self._decode(prompt[-PROMPT_TAIL:]))):
            return "", text
        reasoning, closed, rest = block.without_opening(text).partition(block.close)
        return reasoning if closed or is_whole else without_start_of(reasoning, block.close), rest.lstrip()

    def _render(self, calls: list[ToolCall]) -> tuple[list[int], list[int], Sequence[str]]:
        """The prompt's ids and the completion's, for a turn that makes `calls`, and the renderer's warnings."""
        turn: Any = probes.ANSWERS
        if calls:
            turn = {**probes.CALLS, "tool_calls": [{**_written(call), "id": CALL_ID} for call in calls]}
        record = Record([{"role": "user", "content": probes.QUESTION}], ([turn],), tools=_tools(calls))
        (rendered,) = self._renderer.render([record], "supervised", max_length=1 << 20, truncation="truncate")
        if isinstance(rendered, RowError):
            raise rendered
        if rendered.tree is None:
            raise RowError(f"{rendered.reason}. {REMEDY}")
        branch = rendered.tree.branches[0]
        return branch.ids[~branch.trained].tolist(), branch.ids[branch.trained].tolist(), rendered.warnings

    def _probe(self, calls: list[ToolCall]) -> tuple[str, Sequence[str]]:
        """That completion's text after its reasoning, and the warnings. It is empty where the template refuses."""
        try:
            prompt, ids, warnings = self._render(calls)
        except RowError:
            return "", ()
        return self._split(prompt, self._decode(ids), is_whole=True)[1], warnings


def without_start_of(text: str, *markers: str) -> str:
    """`text` without an ending that may yet grow into one of `markers`."""
    sizes = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return text[: len(text) - max(sizes, default=0)]


def _before_calls(text: str, syntax: CallSyntax) -> str:
    if syntax.trigger:
        return text[: text.index(syntax.trigger)] if syntax.trigger in text else without_start_of(text, syntax.trigger)
    return "" if text.lstrip().startswith(syntax.opening[:1] or "{") else text


def _read_calls(response: Response, syntax: CallSyntax, schemas: Schemas) -> None:
    """Moves the calls out of the response's content."""
    text, trigger = response.content, syntax.trigger
    place = text.find(trigger) if trigger else -1 if _before_calls(text, syntax) else 0
    kept, rest = "", 0
    while place >= 0:
        cursor = Cursor(text, place)
        try:
            response.calls += syntax.read(cursor, schemas)
            kept, rest = kept + text[rest:place], cursor.place
            place = text.find(trigger, rest) if trigger else -1
        except (ValueError, RecursionError) as error:
            start, place = place, text.find(trigger, place + 1) if trigger else -1
            # With no trigger, it may be an answer in JSON.
            if trigger or any(name in text for name in schemas):
                response.malformed.append(Malformed.of(text[start : place if place >= 0 else None], error))
    if response.calls:
        response.content = (kept + text[rest:]).rstrip()


def _harmony(text: str, is_whole: bool, *, has_tools: bool) -> Response:
    """gpt-oss writes several messages. It names a tool before or after the channel, and its template only before."""
    response, end = Response(), 0
    thoughts: list[str] = []
    texts: list[str] = []
    for match in _HARMONY_MESSAGE.finditer(text):
        (header, body), end = match.groups(), match.end()
        if not (has_tools and (recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", header))):
            (thoughts if "<|channel|>analysis" in header else texts).append(body)
        elif not is_whole:
            break
        else:
            try:
                cursor = Cursor(body)
                call = ToolCall(recipient[1], cursor.json())
                if body[cursor.place :].strip():
                    raise ValueError("text follows its JSON")
                response.calls.append(call)
            except (ValueError, RecursionError) as error:
                response.malformed.append(Malformed.of(match[0], error))
                texts.append(match[0])
    if is_whole and (rest := text[end:]) and ("to=" in rest or "<|channel|>" not in rest):
        texts.append(rest.removeprefix("<|start|>assistant"))
        if has_tools and "to=functions" in rest:
            response.malformed.append(Malformed(rest, "it has no arguments"))
    response.reasoning, response.content = "\n".join(thoughts), "\n".join(filter(None, texts))
    return response


def _written(call: ToolCall) -> dict[str, Any]:
    return {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _tools(calls: list[ToolCall]) -> Tools:
    """Definitions that these calls fit."""

    def definition(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        properties = {key: {"type": _KINDS[type(value)], "description": "A value."} for key, value in arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": list(arguments)}
        return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}

    return list({call.name: definition(call.name, call.arguments) for call in calls}.values()) or None


def _schemas(tools: Sequence[Mapping[str, Any]]) -> Schemas:
    def part(mapping: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        return value if isinstance(value := mapping.get(key), Mapping) else {}

    functions = (part(tool, "function") or tool for tool in tools)
    return {str(function.get("name")): part(part(function, "parameters"), "properties") for function in functions}
