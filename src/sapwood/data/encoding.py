"""The work done for each row: recognise it, convert it, render it and encode it for the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sapwood.config.data import Reading
from sapwood.data.formats.convert import WORDS, convert, note_on
from sapwood.data.formats.fields import Fields
from sapwood.data.formats.monet import with_answer
from sapwood.data.formats.recognise import UNANSWERED, ParsedRow, recognise
from sapwood.data.formats.rollouts import read_rollout
from sapwood.data.formats.warnings import row_warnings, unread_keys
from sapwood.data.marks import without_unused_images
from sapwood.data.privileged import with_teacher
from sapwood.data.readers.rows import RawRow, place
from sapwood.data.records import Example, Kind, LeftOut, Record, RowError, Unusable
from sapwood.data.store import Chunk, Encoded, encode, encode_dropped
from sapwood.data.summary import Summary
from sapwood.data.templates import Rendered, Renderer
from sapwood.data.vision.finding import Finder
from sapwood.data.vision.held import with_plain_paths
from sapwood.data.wording import printable
from sapwood.errors import SapwoodError

_MOST_COLUMNS = 100
_PLAIN = "Plain text is used as it is, with no chat template."
_PLAIN_PROMPTS = f"{_PLAIN} To send these prompts through the template, set data.style=chat."
_PREFILLED = "Where a prompt ends in an assistant turn, sampling continues that turn."


@dataclass(frozen=True)
class Job:
    """All that is needed to turn one source's rows into chunks. It is sent to worker processes."""

    renderer: Renderer
    reading: Reading
    names: Sequence[str]  # of the source's files
    holds: Kind | None  # the kind of most of the source's first rows
    kind: Kind
    max_length: int
    reserve: int
    truncation: Literal["truncate", "drop"]
    skip_malformed: bool
    finder: Finder
    for_episodes: bool = False  # every prompt is a chat, and an environment or an agent may write all of it

    def __call__(self, rows: Sequence[RawRow]) -> Chunk:
        summary = Summary()
        read = list(self._load_all(rows, summary))
        records = [record for _, record in read if isinstance(record, Record)]
        rendered = iter(self._render(records))
        encoded = []
        for row, record in read:
            try:
                if isinstance(record, RowError):
                    raise record
                if isinstance(record, LeftOut):
                    encoded.append(encode_dropped(row, record.reason))
                else:
                    encoded.append(self._encode(row, record, next(rendered), summary))
            except RowError as error:
                encoded.append(self._skip(row, error))
        return Chunk.of(encoded, summary)

    def _render(self, records: Sequence[Record]) -> list[Rendered | RowError]:
        limit = self.max_length - self.reserve
        return self.renderer.render(records, self.kind, max_length=limit, truncation=self.truncation)

    def _load_all(
        self, rows: Sequence[RawRow], summary: Summary
    ) -> Iterator[tuple[RawRow, Record | LeftOut | RowError]]:
        """A ranking's pairs share their prompt and chosen side. Where only those are taken, they count once."""
        previous = None
        for row in rows:
            record = self.load(row, summary)
            if (current := (row.file, row.number, record)) != previous:
                yield row, record
            previous = current

    def read(self, row: RawRow, summary: Summary) -> Record | LeftOut | RowError:
        if row.values is None:
            return RowError(row.reason) if row.malformed else LeftOut(row.reason)
        try:
            fields = Fields(row.values, self.reading)
            parsed = self._recognise(fields)
            if parsed.format == UNANSWERED and self.kind != "prompts":
                return LeftOut("it has no assistant turn to train")
            self._check_like_the_rest(parsed)
            latent = self.renderer.latent
            record = convert(parsed, self.kind, require_observation=bool(latent and latent.require_observation))
        except Unusable as error:
            return LeftOut(str(error))
        except RowError as error:
            return error
        self._describe(row, fields, parsed, summary)
        return without_unused_images(record) if isinstance(record, Record) else record

    def _recognise(self, fields: Fields) -> ParsedRow:
        if self.kind == "scored" and (logged := read_rollout(fields, self.renderer.tokenizer.decode)):
            return logged
        if not self.for_episodes:
            return recognise(fields, self.reading, prompt_only=self.kind == "prompts")
        if not any(role in fields for role in ("messages", "prompt", "question", "input")):
            fields.give("prompt", "prompt", [{"role": "user", "content": ""}])
        parsed = recognise(fields, self.reading.model_copy(update={"style": "chat"}), prompt_only=True)
        if not isinstance(parsed.record.prompt, list):
            raise RowError("it is tokenised already, and an episode is a chat. Write its prompt as text or messages.")
        return parsed

    def load(self, row: RawRow, summary: Summary) -> Record | LeftOut | RowError:
        """As `read`, with the record's images found and checked."""
        record = self.read(row, summary)
        if not isinstance(record, Record) or not record.images:
            return record
        where = printable(place(self.names[row.file], row.number, row.line))
        self.renderer.check_takes_images(where, "leave the images out with data.columns.images=null or data.transform")
        summary.image_folders = list(self.finder.folders)
        try:
            return self.finder.find_all(record, row.file, summary.image_files)
        except RowError as error:
            return error

    def _check_like_the_rest(self, parsed: ParsedRow) -> None:
        """A row that has lost a field, such as its label, must not pass as a row of another format."""
        if self.kind == "prompts" or self.holds in (None, parsed.kind):
            return
        if self.holds in ("supervised", "latent") and parsed.kind != "prompts":
            return
        lacking = {"pairs": "'chosen' and 'rejected'", "labelled": "'label'", "scored": "'score'"}
        needs = lacking.get(self.holds or "") if parsed.kind != "prompts" or self.holds == "pairs" else None
        raise RowError(
            f"it lacks {needs or 'a completion (a completion, or an assistant turn)'}: the rows around it hold "
            f"{WORDS[self.holds or self.kind]}. Complete it, or move it to another source."
        )

    def _describe(self, row: RawRow, fields: Fields, parsed: ParsedRow, summary: Summary) -> None:
        summary.formats[parsed.format] += 1
        if len(summary.columns) < _MOST_COLUMNS:
            summary.columns.update({name: False for name in fields.row if name not in summary.columns})
        summary.columns.update({name: True for name in fields.used if name in fields.row or fields.mapping})
        if note := note_on(parsed, self.kind):
            (summary.warnings if parsed.kind == "latent" else summary.notes)[note] = None
        for warn_of_rows in row_warnings(fields, parsed, self.reading.style, self.kind):
            summary.warn_of_rows(warn_of_rows, (1, row.file, row.number, row.line))
        for path, sign in unread_keys(fields, parsed, self.kind).items():
            summary.leave_unread(path, sign, (1, row.file, row.number, row.line))
        summary.ignored.update(fields.ledger.ignored)
        if parsed.record.is_prefilled:
            summary.notes[_PREFILLED] = None
        if isinstance(parsed.record.prompt, str) and self.renderer.has_chat_template and not self.reading.style:
            summary.notes[_PLAIN_PROMPTS if "prompt" in fields else _PLAIN] = None

    def _encode(self, row: RawRow, record: Record, rendered: Rendered | RowError, summary: Summary) -> Encoded:
        if isinstance(rendered, RowError):
            raise rendered
        if template := self.reading.teacher_prompt:
            rendered = with_teacher(rendered, record, Fields(row.values or {}, self.reading), template, self._render)
        summary.warnings.update(dict.fromkeys(rendered.warnings))
        summary.used.update(dict.fromkeys(sorted(rendered.used)))
        if rendered.tree is None:
            return encode_dropped(row, self._with_reserve(rendered.reason or ""))
        sampled = (record.sampled,) if record.sampled else ()
        example = Example(rendered.tree, labels=record.labels, teacher=rendered.teacher, sampled=sampled)
        if self.kind == "prompts":
            prompt, columns = self.renderer.prompt_of(record), with_answer(row.values or {}, record)
            columns = with_plain_paths(columns) if record.images else columns
            example = replace(example, prompt=prompt, tools=record.tools, columns=columns)
        return encode(row, example, rendered.status, rendered.reason)

    def _with_reserve(self, reason: str) -> str:
        """The renderer knows only what the reserve leaves of the limit."""
        left = f"data.max_length={self.max_length - self.reserve}"
        whole = f"data.max_length={self.max_length} less the {self.reserve} kept for the completion"
        return reason.replace(left, whole) if self.reserve else reason

    def _skip(self, row: RawRow, error: RowError) -> Encoded:
        if self.skip_malformed:
            return encode_dropped(row, f"malformed: {error}")
        where = place(self.names[row.file], row.number, row.line)
        message = f"{where}: {error} To drop such rows, set data.skip_malformed=true."
        raise SapwoodError(printable(message)) from None
