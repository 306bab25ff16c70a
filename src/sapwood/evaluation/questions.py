"""Asks a row of any format as a prompt, and finds the answers that it holds."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from sapwood.config.data import Reading
from sapwood.config.rewards import ANSWER_COLUMNS
from sapwood.data.formats.accounting import Ledger, is_blank
from sapwood.data.formats.fields import Fields, cell, is_missing
from sapwood.data.formats.messages import last_answer
from sapwood.data.formats.monet import first_completion, has_markup, with_answer
from sapwood.data.formats.recognise import recognise
from sapwood.data.formats.tools import as_calls
from sapwood.data.formats.warnings import CUT
from sapwood.data.marks import IMAGES, without_unused_images
from sapwood.data.readers.rows import RawRow
from sapwood.data.records import Content, Example, LeftOut, Message, Record, RowError, Tokens
from sapwood.data.summary import Summary
from sapwood.data.table import Part, Table
from sapwood.data.templates import Renderer
from sapwood.data.wording import count, printable
from sapwood.errors import SapwoodError
from sapwood.evaluation.figures import groups_of
from sapwood.rewards.answers import after_reasoning, completion_text
from sapwood.rewards.model import UNLIMITED
from sapwood.runtime.hashing import digest

logger = logging.getLogger(__name__)


class TooLong(RowError):
    """A prompt leaves no room for its completion."""


@dataclass(frozen=True)
class Question:
    row: int  # from 0
    example: Example  # of the prompts kind
    record: Record  # which that was rendered from
    reading: Reading
    cells: Mapping[str, Any] = field(default_factory=dict)  # the row as it was read
    turn: Message | None = None  # where an earlier turn than the last is asked for, what the row has there

    def references(self, column: str | None, renderer: Renderer, *, structured: bool = False) -> list[str]:
        """The right answers, of which any one will do. If `structured`, a cell's object or list is one, as JSON."""
        for name in [column] if column else ANSWER_COLUMNS:
            if found := _cell(self.cells, name, structured):
                return found
        own = None if column else self._own
        if isinstance(own, Tokens):
            own = renderer.tokenizer.decode(list(own.ids), skip_special_tokens=True)
        completion = after_reasoning(IMAGES.sub("", completion_text(own or ""))).strip()
        return [completion] if completion else []

    def calls(self, column: str | None) -> list[dict[str, Any]] | None:
        """The right tool calls. They are none where the row answers in words, and None where it has no answer."""
        if column is None:
            return _first_calls(self._own)
        if is_missing(value := cell(self.cells, column)):
            return None
        try:
            return [] if is_blank(value) else as_calls(value, column, Ledger())
        except RowError as error:
            raise SapwoodError(printable(f"{self.example.origin}: {error}")) from None

    @property
    def _own(self) -> Content | None:
        return [self.turn] if self.turn else _own_completion(self.cells, self.reading)


def _own_completion(cells: Mapping[str, Any], reading: Reading) -> Content | None:
    """A row's final completion, if it is one to imitate: not a rejected, bad or merely scored one."""
    try:
        parsed = recognise(Fields(cells, reading), reading)
    except RowError:  # rows that are read as prompts may hold anything besides
        return None
    if parsed.kind in ("prompts", "scored") or (parsed.kind == "labelled" and not parsed.record.labels[0]):
        return None
    record = parsed.record
    if parsed.is_monet and has_markup(record):
        return first_completion(record)
    completion = record.completions[0]
    return completion[last_answer(completion) :] if isinstance(completion, list) and not record.prompt else completion


def _first_calls(completion: Content | None) -> list[dict[str, Any]] | None:
    """Those of the turn that follows the prompt. A completion may go on with their results and an answer."""
    turns = [turn for turn in completion if turn["role"] == "assistant"] if isinstance(completion, list) else []
    return turns[0].get("tool_calls", []) if turns else None


def row_groups(table: Table, rows: Iterable[int], questions: Iterable[Question]) -> list[int]:
    """Rows are no independent evidence if they hold the same sequence, or if the model is asked the same in them."""
    if table.parts[0].job.for_episodes:  # an environment may set each of them another task
        return [index for index, _ in enumerate(rows)]
    asked = {question.row: question.example.tree.branches for question in questions}
    sequences = ((*table.example(row).tree.branches, *asked.get(row, ())) for row in rows)
    return groups_of([digest(*branch.content()) for branch in branches] for branches in sequences)


def _cell(row: Mapping[str, Any], column: str, structured: bool) -> list[str]:
    try:
        cell = Fields(row, Reading(columns={"completion": column})).peek("completion")
    except RowError:
        return []
    values = [value for value in (cell if isinstance(cell, list | tuple) else [cell]) if not is_missing(value)]
    if values and all(isinstance(value, dict) and {"role", "content"} <= value.keys() for value in values):
        values = [completion_text(values)]
    elif structured and isinstance(cell, dict | list):
        values = [json.dumps(cell, default=str)]
    if any(isinstance(value, dict | list) for value in values):
        raise SapwoodError(
            f"The column '{column}' holds {cell!r:.60}, which is not text or a number. "
            f"Name another with eval.column, or a part of it, as in eval.column={column}.text."
        )
    return [text for value in values if (text := str(value).strip())]


@dataclass(frozen=True)
class Asker:
    """Renders prompts as training does, leaving room for a completion."""

    renderer: Renderer
    room: int  # the most tokens in a prompt
    system: str | None = None
    at_call: bool = False  # a chat that has tool calls is asked for the last turn that makes one

    def __call__(self, record: Record, style: str | None = None) -> tuple[Example, Sequence[str]]:
        """The prompt and the renderer's warnings. Raises `RowError` if it cannot be asked."""
        record = replace(record, prompt=self._with_system(record.prompt, style))
        (rendered,) = self.renderer.render([record], "prompts", max_length=UNLIMITED, truncation="drop")
        if isinstance(rendered, RowError):
            raise rendered
        if rendered.tree is None:
            raise RowError(f"{rendered.reason}.")
        if rendered.tree.depth > self.room:
            raise TooLong(
                f"it has {rendered.tree.depth:,} tokens, and {max(self.room, 0):,} fit beside the completion. "
                "Lower rollout.max_new_tokens, or raise data.max_length if the model's context allows."
            )
        return Example(rendered.tree, prompt=self.renderer.prompt_of(record), tools=record.tools), rendered.warnings

    def _with_system(self, prompt: str | list[Message] | Tokens, style: str | None) -> str | list[Message] | Tokens:
        """The same rule as for a row's `system` column."""
        if not self.system:
            return prompt
        if isinstance(prompt, Tokens):
            raise RowError("it is tokenised already, so no system message can be added. Remove system.")
        if isinstance(prompt, str) and style == "plain":
            return f"{self.system}\n\n{prompt}"
        chat: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return (
            chat if chat[0]["role"] in ("system", "developer") else [{"role": "system", "content": self.system}, *chat]
        )

    def questions(self, table: Table, rows: Collection[int]) -> list[Question]:
        """Those of a table's `rows` that can be asked, in file order. One warning counts the others."""
        asked = list(self.each(table, rows))
        questions = [each for each in asked if isinstance(each, Question)]
        faults = [each for each in asked if isinstance(each, str)]
        if faults and not questions:
            raise SapwoodError(f"No row gives a prompt to answer. {faults[0]}")
        if faults:
            logger.warning("No completion is generated for %s. The first is %s", count(len(faults), "row"), faults[0])
        cut = [question.example.origin for question in questions if question.record.is_cut]
        if cut and table.parts[0].job.kind != "prompts":  # which were warned of when they were read
            logger.warning("In %s, the first at %s, %s", count(len(cut), "row"), printable(cut[0]), CUT)
        return questions

    def each(self, table: Table, rows: Collection[int]) -> Iterator[Question | str]:
        """For each of `rows`, in file order, its question or why it has none."""
        for row, values, reading, record in _records(table, set(rows)):
            origin = table.result(row).origin
            try:
                if not isinstance(record, Record):
                    raise record if isinstance(record, RowError) else RowError(record.reason)
                question = self._question(row, record, reading, values)
                yield replace(question, example=replace(question.example, origin=origin))
            except RowError as error:
                yield printable(f"{origin}: {error}")

    def _question(self, row: int, record: Record, reading: Reading, values: Mapping[str, Any]) -> Question:
        record, turn = replace(record, prompt=self._with_system(record.prompt, reading.style)), None
        if self.at_call and isinstance(chat := record.prompt, list):
            calling = [index for index, message in enumerate(chat) if "tool_calls" in message]
            if calling and _first_calls(_own_completion(values, reading)) == []:
                record, turn = without_unused_images(replace(record, prompt=chat[: calling[-1]])), chat[calling[-1]]
        example = replace(self(record, reading.style)[0], columns=with_answer(values, record))
        return Question(row, example, record, reading, values, turn)


def _records(
    table: Table, rows: Collection[int]
) -> Iterator[tuple[int, Mapping[str, Any], Reading, Record | LeftOut | RowError]]:
    """The rows are read again, because a rendered chat or pair keeps neither its text nor its columns."""
    for part, start in zip(table.parts, table.starts, strict=False):
        job = replace(part.job, kind="prompts")
        for row, raw in enumerate(_stored_rows(part), start):
            if row in rows:
                yield row, raw.values or {}, job.reading, job.load(raw, Summary())


def _stored_rows(part: Part) -> Iterator[RawRow]:
    """As the store has them: of the examples that one input row holds, those that are read alike count once."""
    for _, group in groupby(part.rows, lambda raw: (raw.file, raw.number)):
        if len(raws := list(group)) > 1:
            raws = [next(alike) for _, alike in groupby(raws, lambda raw: part.job.load(raw, Summary()))]
        yield from raws
