"""Lays a chat record out as paths of text, with each trained turn after the prompt that it is served with."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from sapwood.data.reasoning_tags import THINK
from sapwood.data.records import Kind, Record, RowError
from sapwood.data.templates import probes
from sapwood.data.templates.controls import Escaper
from sapwood.data.templates.coverage import check_text
from sapwood.data.templates.dialect import Dialect
from sapwood.data.templates.encoder import TextSegment
from sapwood.data.templates.limits import Usage
from sapwood.data.templates.modes import Mode, Modes
from sapwood.data.templates.reasoning import FIELDS
from sapwood.data.templates.template import REMEDY, Chat, Tools
from sapwood.data.templates.turns import TurnWriter
from sapwood.data.templates.windows import write_turns
from sapwood.data.weights import Span, spans_of

Path = list[TextSegment]

_TURNS_AT_ONCE = 16
_CUT = probes.tag(999_998)


@dataclass
class Remarks:
    """What laying a row out has shown."""

    warnings: list[str] = field(default_factory=list)
    used: set[Usage] = field(default_factory=set)


@dataclass(frozen=True)
class _Row:
    """A record on its way through the template."""

    writer: TurnWriter
    mode: Mode
    tools: Tools
    escaper: Escaper
    warnings: list[str]

    def prepare(self, chat: Chat) -> Chat:
        """The messages as the template is to see them."""
        return [
            self._completion(message) if message["role"] == "assistant" else self._escaped(message) for message in chat
        ]

    def _completion(self, message: Mapping[str, Any]) -> dict[str, Any]:
        reasoning, block = self.mode.reasoning, self.mode.reasoning.block
        escaped = self._escaped(message, keep=(block.open, block.close))
        if "reasoning_content" in escaped and reasoning.place(escaped) not in FIELDS:
            self.warnings.append(
                "The chat template does not show reasoning, so it is written before the answer, "
                f"between {block.open} and {block.close}."
            )
        return reasoning.respell(escaped)

    def _escaped(self, message: Mapping[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
        escaped = {"content": self.escaper.text(message["content"], keep)}
        for key, value in message.items():
            if value and key not in ("content", "weight", "train_detail"):
                escaped[key] = self.escaper.value(value)
        return escaped


@dataclass(frozen=True)
class ChatLayout:
    modes: Modes
    dialect: Dialect
    whole: bool  # each completion's path is the finished chat in one piece, as a classifier reads it

    def paths(
        self, record: Record, kind: Kind, escaper: Escaper, too_long: Callable[[str], bool], remarks: Remarks
    ) -> list[Path]:
        """One path for each trained turn of a supervised chat, and otherwise one for each completion."""
        completions = [] if kind == "prompts" else [_messages(completion) for completion in record.completions]
        weights = [_weights(completion, len(_messages(record.prompt)), kind) for completion in completions]
        row = self._row(record, completions, escaper, remarks)
        prompt = row.prepare(_messages(record.prompt))
        if kind == "prompts":
            is_prefilled = record.is_prefilled and prompt[-1]["role"] == "assistant"
            return (
                [_prefilled_path(row, _messages(record.prompt)) if is_prefilled else _prompt_path(row, prompt)]
                if prompt
                else []
            )
        chats = [
            ([*prompt, *row.prepare(completion)], turns) for completion, turns in zip(completions, weights, strict=True)
        ]
        if kind == "supervised":
            return [path for chat, turns in chats for path in _each_turn(row, chat, turns, too_long)]
        # Completions that begin with a trained turn have one prompt, which is rendered once.
        direct = [bool(prompt) and len(prompt) in turns for turns in weights]
        shared = row.writer.prompt(prompt, row.tools) if any(direct) else None
        paths = [_one_path(row, *chat, shared if flag else None) for chat, flag in zip(chats, direct, strict=True)]
        if self.whole and all(paths):  # laying the turns out has checked that the template shows all of them
            return [
                [TextSegment(""), TextSegment(row.writer.template.render(chat, row.tools), "", 1.0)]
                for chat, _ in chats
            ]
        return paths

    def _row(self, record: Record, completions: list[Chat], escaper: Escaper, remarks: Remarks) -> _Row:
        said = [message for completion in completions for message in completion]
        trained = [message for message in said if message["role"] == "assistant" and message.get("weight", 1)]
        mode = self.modes.choose(escaper.value(record.template_options), trained, remarks.warnings)
        tools = escaper.value(record.tools) or None
        needed = self.dialect.needed([*_messages(record.prompt), *said], tools)
        remarks.used.add("template")
        for warning in filter(None, (patch.warning for patch in needed)):
            remarks.warnings.append(warning)
            remarks.used.add("fallbacks")
        return _Row(mode.patched if needed else mode.stock, mode, tools, escaper, remarks.warnings)


def _messages(content: object) -> Chat:
    return content if isinstance(content, list) else []


@dataclass(frozen=True)
class _Trained:
    weight: float
    message: Mapping[str, Any]  # as the row has it


Turns = dict[int, _Trained]


def _weights(completion: Chat, offset: int, kind: Kind) -> Turns:
    """The trained turns, by their places in the whole chat."""
    turns = {}
    for index, message in enumerate(completion, offset):
        if message["role"] != "assistant" or not (weight := message.get("weight", 1.0)):
            continue
        if not 0 < weight < math.inf:
            raise RowError(f"message {index + 1} has the weight {weight}. Give it a finite weight of 0 or more.")
        for each in (weight, *(detail["weight"] for detail in message.get("train_detail", ()))):
            if each not in (0, 1) and kind != "supervised":
                raise RowError(
                    f"message {index + 1} has the weight {each}, but only supervised training weighs turns. "
                    "Make it 0 or 1."
                )
        turns[index] = _Trained(float(weight), message)
    return turns


def _segments(row: _Row, context: Chat, turn: _Trained, prompt: str, completion: str) -> Path:
    """A completion, cut wherever its weight changes. What the template adds to the text has the turn's weight."""
    if "train_detail" not in turn.message:
        return [TextSegment(completion, prompt, turn.weight)]
    texts, factors = zip(*spans_of(turn.message), strict=True)
    # Reasoning is known by the tag that the content begins with, so nothing may come before that.
    reasons = texts[0].lstrip().startswith((THINK.open, row.mode.reasoning.block.open))
    (tagged,) = row.prepare([{**turn.message, "content": _CUT * (not reasons) + _CUT.join(texts) + _CUT}])
    pieces = row.writer.completion(context, tagged, row.tools, prompt).split(_CUT)
    factors = (1.0,) * (not reasons) + factors + (1.0,)
    if len(pieces) != len(factors) or "".join("".join(pieces).split()) != "".join(completion.split()):
        raise RowError(f"the chat template rewrites message {len(context) + 1}, so its mask has no place. {REMEDY}")
    path = []
    for text, factor in _aligned([*zip(pieces, factors, strict=True)], completion):
        path.append(TextSegment(text, prompt, turn.weight * factor))
        prompt += text
    return path


def _aligned(spans: list[Span], text: str) -> Iterator[Span]:
    """`text` cut as the spans are, from which it differs only in white space that the template has trimmed."""
    start = stop = 0
    for (piece, factor), (_, following) in pairwise(spans):
        for character in piece:
            while not character.isspace() and text[stop].isspace():
                stop += 1
            stop += text[stop : stop + 1] == character
        if factor != following and stop > start:
            # A space belongs to the token of the next word.
            cut = stop - (text[stop - 1] == " " and text[stop : stop + 1].isalnum())
            yield text[start:cut], factor
            start = cut
    yield text[start:], spans[-1][1]


def _prefilled_path(row: _Row, chat: Chat) -> Path:
    """The prompt of a chat's last turn, and then as much of that turn as the row gives."""
    if chat[-1].get("tool_calls"):
        raise RowError("it ends in tool calls that have no results. Add a message with the role 'tool' for each.")
    context, started, block = row.prepare(chat[:-1]), chat[-1]["content"], row.mode.reasoning.block
    prompt = _prompt_path(row, context)[0].text
    if started.lstrip().startswith(block.open) and block.is_open(started):
        started = row.escaper.text(started, keep=(block.open,))
        return [TextSegment(prompt + (block.without_opening(started) if block.ends_open(prompt) else started))]
    (tagged,) = row.prepare([{**chat[-1], "content": started + _CUT}])
    completion, found, _ = row.writer.completion(context, tagged, row.tools, prompt).partition(_CUT)
    if not found:
        raise RowError(f"the chat template leaves out the assistant turn that the prompt ends in. {REMEDY}")
    return [TextSegment(prompt + completion)]


def _prompt_path(row: _Row, prompt: Chat) -> Path:
    row.mode.coverage.check(row.writer, prompt, row.tools, completions=False, whole=True)
    return [TextSegment(row.writer.prompt(prompt, row.tools))]


def _trainable(row: _Row, chat: Chat, weights: Turns) -> list[int]:
    """The turns to train. Many templates cannot write a prompt for a turn that nothing precedes."""
    turns = list(weights)
    if 0 in weights:
        prompt = row.writer.template.attempt([], row.tools, prompt=True)
        if not prompt or not row.writer.template.attempt(chat[:1], row.tools).startswith(prompt):
            row.warnings.append("An assistant turn that opens a chat has no prompt, so it is not trained.")
            return turns[1:]
    return turns


def _check_shape(row: _Row, chat: Chat, index: int, *, is_last: bool) -> None:
    row.mode.coverage.check(row.writer, chat[: index + 1], row.tools, completions=True, whole=is_last)


def _each_turn(row: _Row, chat: Chat, weights: Turns, too_long: Callable[[str], bool]) -> Iterator[Path]:
    turns = _trainable(row, chat, weights)
    while turns:
        group, turns = turns[:_TURNS_AT_ONCE], turns[_TURNS_AT_ONCE:]
        for index in group:
            _check_shape(row, chat, index, is_last=not turns and index == group[-1])
        for index, (prompt, completion) in zip(group, write_turns(row.writer, chat, row.tools, group), strict=True):
            check_text(chat[index]["content"], prompt, completion, index + 1)
            yield [TextSegment(prompt), *_segments(row, chat[:index], weights[index], prompt, completion)]
        # Once past the limit, only the last turn is rendered, to say how long the chat is.
        if len(turns) > 1 and too_long(prompt) and too_long(_lasting_text(row, chat[: turns[0]])):
            turns = turns[-1:]


def _lasting_text(row: _Row, context: Chat) -> str:
    """The context without its reasoning, which a template may drop later. No later prompt is shorter."""
    bare = [{key: value for key, value in message.items() if key not in FIELDS} for message in context]
    for message in bare:
        message["content"] = row.mode.reasoning.split(message)[1]
    return row.writer.template.attempt(bare, row.tools, prompt=True)


def _one_path(row: _Row, chat: Chat, weights: Turns, first_prompt: str | None) -> Path:
    """A completion as one sequence. Each of its turns stays as the model wrote it."""
    path: Path = []
    turns = _trainable(row, chat, weights)
    so_far, written, previous = "", "", 0
    for index in turns:
        prompt = first_prompt if first_prompt and not path else row.writer.prompt(chat[:index], row.tools)
        if prompt.startswith(so_far):
            context = prompt[len(so_far) :]
        else:
            context = row.writer.bridge(chat[:index], previous, row.tools)
            row.warnings.append(
                "The chat template rewrites earlier turns, but a completion with several turns must be one "
                "sequence, so its earlier turns stay as the model would have written them."
            )
        _check_shape(row, chat, index, is_last=index == turns[-1])
        completion = row.writer.completion(chat[:index], chat[index], row.tools, prompt)
        check_text(chat[index]["content"], prompt, completion, index + 1)
        path += [TextSegment(context, written), *_segments(row, chat[:index], weights[index], prompt, completion)]
        so_far, written, previous = prompt + completion, completion, index
    return path
