"""What `sapwood inspect` shows: the rows as the model would see them, and what would be trained."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from sapwood.data.prepare import Prepared
from sapwood.data.records import Example, Kind
from sapwood.data.store import DROPPED
from sapwood.data.table import RowResult, Table
from sapwood.data.wording import count, printable
from sapwood.trees.tree import Branch, common_prefix

_SAMPLES = 3
_BRANCHES = 4
_SPAN = 600  # characters of one trained or untrained stretch, beyond which its middle is left out
_BINS = 10
_BAR = 40
_TRAINED = "bold green"


def json_rows(prepared: Prepared) -> Iterator[dict[str, Any]]:
    """One object for each training input row, in file order."""
    for result in prepared.rows():
        branches = result.example.tree.branches if result.example else ()
        sequences = [{"ids": b.ids.tolist(), "trained": b.trained.astype(int).tolist()} for b in branches]
        yield {"row": result.row, "status": result.status, "reason": result.reason, "sequences": sequences}


def show(prepared: Prepared, console: Console) -> None:
    """Prints sample rows, a histogram of lengths, every truncated or dropped row, and then the totals."""
    plain = not console.encoding.startswith("utf")
    for line in _lines(prepared, marks=("[[", "]]") if plain else ("⟦", "⟧"), block="#" if plain else "█"):
        if plain:
            line = Text().join(_encodable(piece, console.encoding) for piece in _pieces(line))
        # Text objects are never read as markup, and rewrapping would change the whitespace on show.
        console.print(line, soft_wrap=True)


def _pieces(line: Text) -> list[Text]:
    return list(line.divide(sorted({edge for span in line.spans for edge in (span.start, span.end)})))


def _encodable(piece: Text, encoding: str) -> Text:
    style = piece.spans[0].style if piece.spans else piece.style
    return Text(piece.plain.encode(encoding, "backslashreplace").decode(encoding), style)


def _lines(prepared: Prepared, marks: tuple[str, str], block: str) -> Iterator[Text]:
    table = prepared.train.table
    if len(table.units):
        if prepared.kind == "prompts":
            yield _heading("Sample prompts, each up to where the model's reply begins")
        else:
            yield _heading("Sample rows; trained tokens are ").append("like this".join(marks), _TRAINED)
        for result in _samples(table):
            yield from _sample(result, prepared, marks)
        yield Text()
        yield _heading("Tokens in each row's longest sequence")
        yield from _histogram(table, block)
        yield Text()
    yield from _troubled(table, "Truncated and dropped rows")
    if prepared.eval.table is not table:
        yield from _troubled(prepared.eval.table, "Truncated and dropped held-out rows")
    yield _heading("Totals")
    yield from map(Text, prepared.totals())


def _heading(words: str) -> Text:
    return Text.assemble((words, "bold"))


def _samples(table: Table) -> Iterator[RowResult]:
    """The first rows, from every source."""
    each = max(1, _SAMPLES // len(table.parts))
    for position in range(len(table.parts)):
        yield from map(table.result, table.units_of(position)[:each].tolist())


def _sample(result: RowResult, prepared: Prepared, marks: tuple[str, str]) -> Iterator[Text]:
    assert result.example is not None
    branches = result.example.tree.branches
    yield Text()
    yield Text(printable(result.origin) + (" (truncated)" if result.status == "truncated" else ""), "bold cyan")
    for index, branch in enumerate(islice(branches, _BRANCHES)):
        shared = min(common_prefix(branches[0].ids, branch.ids), branch.prompt_length) if index else 0
        facts = f"{count(len(branch), 'token')}, {branch.trained_count:,} trained"
        facts += f"; the first {shared:,} are as above" if shared else ""
        if branch.weights is not None:
            facts += f"; weights {', '.join(f'{weight:g}' for weight in np.unique(branch.weights))}"
        yield Text(f"{_branch_name(prepared.kind, result.example, index)}: {facts}", "cyan")
        yield _branch_text(branch, shared, prepared.renderer.tokenizer, marks)
    if len(branches) > _BRANCHES:
        yield Text(f"and {len(branches) - _BRANCHES:,} more; --json gives them all", "cyan")


def _branch_name(kind: Kind, example: Example, index: int) -> str:
    if kind == "pairs":
        return ("chosen", "rejected")[index]
    if kind == "labelled":
        return "good" if example.labels[index] else "bad"
    if kind == "scored":
        return f"score {example.labels[index]:g}"
    return f"path {index + 1}" if len(example.tree.branches) > 1 else "sequence"


def _branch_text(branch: Branch, start: int, tokenizer: Any, marks: tuple[str, str]) -> Text:
    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    text, ids = Text(), branch.ids.tolist()
    for trained, flags in groupby(branch.trained[start:].tolist()):
        end = start + len(list(flags))
        # Some tokenizers drop a leading space unless the token before it is decoded too.
        before = ids[max(0, start - 1) : start]
        lead, joined = decode(before), decode(before + ids[start:end])
        words = _shorten(joined.removeprefix(lead) if joined.startswith(lead) else decode(ids[start:end]))
        for mark in marks if marks[0] == "⟦" else ():
            words = words.replace(mark, ascii(mark)[1:-1])  # so that a row's text cannot pass for a mark
        words = printable(words, keep="\n")
        text.append(words.join(marks) if trained else words, _TRAINED if trained else "dim")
        start = end
    return text


def _shorten(words: str) -> str:
    if len(words) <= _SPAN + 100:
        return words
    return f"{words[: _SPAN // 2]} [... {len(words) - _SPAN:,} characters ...] {words[-_SPAN // 2 :]}"


def _histogram(table: Table, block: str) -> Iterator[Text]:
    lengths = table.index["depth"][table.index["status"] != DROPPED]
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width)
    digits = len(f"{longest:,}")
    for index, rows in enumerate(counts.tolist()):
        low = shortest + index * width
        label = f"{low:>{digits},} - {min(low + width - 1, longest):>{digits},} "
        yield Text.assemble(label, (block * -(-rows * _BAR // int(counts.max())), "cyan"), f" {rows:,}")
    median, high = np.percentile(lengths, [50, 95], method="higher").tolist()
    yield Text(f"Half have at most {median:,} tokens, and 95% at most {high:,}.")


def _troubled(table: Table, title: str) -> Iterator[Text]:
    rows = np.flatnonzero(table.index["status"]).tolist()
    if rows:
        yield _heading(title)
        for result in map(table.result, rows):
            status = (result.status, "red" if result.status == "dropped" else "yellow")
            yield Text.assemble(printable(result.origin), ": ", status, ": ", printable(result.reason or ""))
        yield Text()
