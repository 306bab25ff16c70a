"""What `sapwood inspect` shows: the rows as the model would see them, and what would be trained."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich.console import Console
from rich.text import Text

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.data.records import Example, Kind
from sapwood.data.store import DROPPED
from sapwood.data.table import Indices, RowResult, Table
from sapwood.data.wording import count, printable
from sapwood.report.spans import picture
from sapwood.trees.tree import Branch, Image, common_prefix
from sapwood.trees.visibility import SLOT_TOKEN

_SAMPLES = 3
_BRANCHES = 4
_SPAN = 600  # characters of one trained or untrained stretch, beyond which its middle is left out
_LONGEST_OPENING = 20_000  # characters of an episode's first prompt
_BINS = 10
_BAR = 40
_TRAINED = "bold green"
_STYLES = {"trained": _TRAINED, "context": "dim", "image": "magenta"}
_SLOTS = re.compile(f"(?:{SLOT_TOKEN}){{2,}}")


Stretch = tuple[str, Literal["trained", "context", "image"]]


@dataclass(frozen=True)
class Shown:
    """One branch of a sample row."""

    name: str
    facts: str
    stretches: list[Stretch]


def summary(prepared: Prepared) -> dict[str, Any]:
    """What `show` prints, in brief and as plain values, for the report."""
    table = prepared.train.table
    rows = [
        {"origin": _origin(result), "branches": list(map(asdict, _branches(result, prepared)))}
        for result in islice(_samples(table), 2 * _SAMPLES)
    ]
    return {"kind": prepared.kind, "totals": prepared.totals(), "lengths": _bins(_lengths(table)), "rows": rows}


def json_rows(prepared: Prepared, config: Config | None = None) -> Iterator[dict[str, Any]]:
    """One object for each training input row, in file order."""
    with _first_prompts(prepared, config) as first_prompt:
        for result in prepared.rows():
            branches = result.example.tree.branches if result.example else ()
            branches = (opening,) if result.example and (opening := first_prompt(result.example)) else branches
            sequences = [{"ids": b.ids.tolist(), "trained": b.trained.astype(int).tolist()} for b in branches]
            yield {"row": result.row, "status": result.status, "reason": result.reason, "sequences": sequences}


@contextmanager
def _first_prompts(prepared: Prepared, config: Config | None) -> Iterator[Callable[[Example], Branch | None]]:
    """Gives what opens a row's episode, which has the tools and the environment's text that the row itself lacks."""
    if not (config and config.rollout.has_episodes) or config.rollout.agent:
        yield lambda example: None
        return
    from sapwood.episodes.player import Player  # rows of any other kind need no model code

    with closing(Player(config, prepared.renderer, prepared.max_length)) as player:
        yield player.first_prompt


def show(prepared: Prepared, console: Console, config: Config | None = None) -> None:
    """Prints sample rows, a histogram of lengths, every truncated or dropped row, and then the totals."""
    plain = not console.encoding.startswith("utf")
    for line in _lines(prepared, config, marks=("[[", "]]") if plain else ("⟦", "⟧"), block="#" if plain else "█"):
        if plain:
            line = Text().join(_encodable(piece, console.encoding) for piece in _pieces(line))
        # Text objects are never read as markup, and rewrapping would change the whitespace on show.
        console.print(line, soft_wrap=True)


def _pieces(line: Text) -> list[Text]:
    return list(line.divide(sorted({edge for span in line.spans for edge in (span.start, span.end)})))


def _encodable(piece: Text, encoding: str) -> Text:
    style = piece.spans[0].style if piece.spans else piece.style
    return Text(piece.plain.encode(encoding, "backslashreplace").decode(encoding), style)


def _lines(prepared: Prepared, config: Config | None, marks: tuple[str, str], block: str) -> Iterator[Text]:
    table = prepared.train.table
    if len(table.units):
        if config and config.rollout.has_episodes:
            yield from _opening(prepared, config, marks)
            yield _heading("Sample rows, as they are before their episodes begin")
        elif prepared.kind == "prompts":
            yield _heading("Sample prompts, each up to where the model's completion begins")
        else:
            yield _heading("Sample rows; trained tokens are ").append("like this".join(marks), _TRAINED)
        for number, result in enumerate(_samples(table)):
            yield from _sample(result, prepared, marks)
            if not number:
                yield from _picture(result, prepared, block)
        yield Text()
        yield _heading("Tokens in each row's longest sequence")
        yield from _histogram(table, block)
        yield Text()
    yield from _troubled(table, "Truncated and dropped rows")
    if prepared.eval.table is not table:
        yield from _troubled(prepared.eval.table, "Truncated and dropped eval rows")
    yield _heading("Totals")
    yield from map(Text, prepared.totals())


def _opening(prepared: Prepared, config: Config, marks: tuple[str, str]) -> Iterator[Text]:
    example = next(_samples(prepared.train.table)).example
    assert example is not None
    with _first_prompts(prepared, config) as first_prompt:
        branch = first_prompt(example)
    yield _heading("The first prompt of an episode, with its tools")
    if branch is None:
        yield Text("rollout.agent writes its own prompts. A run's report shows them.")
    else:
        yield Text(f"{printable(example.origin)}: {count(len(branch), 'token')}", "cyan")
        yield _marked(stretches(branch, 0, prepared.renderer.tokenizer, _LONGEST_OPENING), marks)
    yield Text()


def _heading(words: str) -> Text:
    return Text.assemble((words, "bold"))


def _samples(table: Table) -> Iterator[RowResult]:
    """The first rows, from every source."""
    each = max(1, _SAMPLES // len(table.parts))
    for position in range(len(table.parts)):
        yield from map(table.result, table.units_of(position)[:each].tolist())


def _sample(result: RowResult, prepared: Prepared, marks: tuple[str, str]) -> Iterator[Text]:
    assert result.example is not None
    yield Text()
    yield Text(_origin(result), "bold cyan")
    for branch in _branches(result, prepared):
        yield Text(f"{branch.name}: {branch.facts}", "cyan")
        yield _marked(branch.stretches, marks)
    if (more := len(result.example.tree.branches) - _BRANCHES) > 0:
        yield Text(f"and {more:,} more; --json gives them all", "cyan")


def _origin(result: RowResult) -> str:
    return printable(result.origin) + (" (truncated)" if result.status == "truncated" else "")


def _branches(result: RowResult, prepared: Prepared) -> Iterator[Shown]:
    assert result.example is not None
    branches, tokenizer = result.example.tree.branches, prepared.renderer.tokenizer
    for index, branch in enumerate(islice(branches, _BRANCHES)):
        shared = min(common_prefix(branches[0].symbols, branch.symbols), branch.prompt_length) if index else 0
        facts = f"{count(len(branch), 'token')}, {branch.trained_count:,} trained"
        facts += f"; the first {shared:,} are as above" if shared else ""
        if branch.weights is not None:
            facts += f"; weights {', '.join(f'{weight:g}' for weight in np.unique(branch.weights))}"
        yield Shown(_branch_name(prepared.kind, result.example, index), facts, stretches(branch, shared, tokenizer))
    for branch in result.example.teacher.branches if result.example.teacher else ():
        yield Shown("teacher", count(len(branch), "token"), stretches(branch, 0, tokenizer))


def _marked(parts: list[Stretch], marks: tuple[str, str]) -> Text:
    text = Text()
    for words, kind in parts:
        for mark in marks if marks[0] == "⟦" else ():
            words = words.replace(mark, ascii(mark)[1:-1])  # so that a row's text cannot pass for a mark
        text.append(words.join(marks) if kind == "trained" else words, _STYLES[kind])
    return text


def _picture(result: RowResult, prepared: Prepared, block: str) -> Iterator[Text]:
    assert result.example is not None
    branches, latent = result.example.tree.branches[:_BRANCHES], prepared.renderer.latent
    names = [_branch_name(prepared.kind, result.example, index) for index in range(len(branches))]
    yield Text()
    yield from picture(branches, names, latent.rules if latent else None, block)


def _branch_name(kind: Kind, example: Example, index: int) -> str:
    if kind == "pairs":
        return ("chosen", "rejected")[index]
    if kind == "labelled":
        return "good" if example.labels[index] else "bad"
    if kind == "scored":
        return f"score {example.labels[index]:g}"
    return f"path {index + 1}" if len(example.tree.branches) > 1 else "sequence"


def stretches(branch: Branch, start: int, tokenizer: Any, span: int = _SPAN) -> list[Stretch]:
    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    found: list[Stretch] = []
    ids = branch.ids.tolist()
    kinds: list[bool | Image] = branch.trained.tolist()
    for image in branch.images:
        kinds[image.start : image.stop] = [image] * (image.stop - image.start)
    for trained, flags in groupby(kinds[start:]):
        end = start + len(list(flags))
        if isinstance(trained, Image):
            found.append((_image_words(trained), "image"))
            start = end
            continue
        # Some tokenizers drop a leading space unless the token before it is decoded too.
        before = ids[max(0, start - 1) : start]
        lead, joined = decode(before), decode(before + ids[start:end])
        words = _shorten(joined.removeprefix(lead) if joined.startswith(lead) else decode(ids[start:end]), span)
        words = _SLOTS.sub(lambda run: f"<{run[0].count(SLOT_TOKEN)} slots>", printable(words, keep="\n"))
        found.append((words, "trained" if trained else "context"))
        start = end
    return found


def _image_words(image: Image) -> str:
    name = f" {printable(Path(image.source).name)}" if isinstance(image.source, str) else ""
    return f"<image{name}, {image.size[0]}x{image.size[1]}, {count(image.stop - image.start, 'token')}>"


def _shorten(words: str, span: int) -> str:
    if len(words) <= span + 100:
        return words
    return f"{words[: span // 2]} [... {len(words) - span:,} characters ...] {words[-span // 2 :]}"


def _lengths(table: Table) -> Indices:
    return table.index["depth"][table.index["status"] != DROPPED]


def _bins(lengths: Indices) -> list[tuple[int, int, int]]:
    """Each bin's lowest and highest length, and its number of rows."""
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BINS + 1
    counts, lows = np.bincount((lengths - shortest) // width).tolist(), range(shortest, longest + 1, width)
    return [(low, min(low + width - 1, longest), rows) for low, rows in zip(lows, counts, strict=True)]


def _histogram(table: Table, block: str) -> Iterator[Text]:
    lengths = _lengths(table)
    bins, digits = _bins(lengths), len(f"{lengths.max():,}")
    most = max(rows for _, _, rows in bins)
    for low, high, rows in bins:
        label = f"{low:>{digits},} - {high:>{digits},} "
        yield Text.assemble(label, (block * -(-rows * _BAR // most), "cyan"), f" {rows:,}")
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
