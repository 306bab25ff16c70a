"""What is said about prepared data: its totals, and the warnings."""

import re
from collections.abc import Iterator

import numpy as np

from sapwood.data.formats.fields import SPELLINGS
from sapwood.data.readers.rows import column_key, place
from sapwood.data.records import Kind
from sapwood.data.store import DROPPED, TRUNCATED
from sapwood.data.table import Examples, Indices, Part, Table
from sapwood.data.wording import count, listed

_NAMED = 3
_IMAGE_COLUMN = re.compile("image|img|picture|photo|screenshot|^(jpe?g|png|file_name)$")


def total_lines(kind: Kind, train: Examples, eval_set: Examples, max_length: int) -> Iterator[str]:
    table = train.table
    for part in table.parts:
        yield _format_line(part)
    yield from dict.fromkeys(note for part in table.parts for note in part.store.summary.notes)
    yield f"Rows: {_row_counts(table)}"
    if len(table.units):
        yield _token_line(table, kind, max_length)
    if images := int(table.index["images"].sum()):
        rows, tokens = np.count_nonzero(table.index["images"]), table.index["image_tokens"].sum()
        yield f"Images: {images:,} in {count(int(rows), 'row')}, which take {tokens:,} of those tokens"
    if len(table.units) < np.count_nonzero(table.index["status"] != DROPPED):
        yield f"Rows with the same prompt are merged, which leaves {count(len(table.units), 'example')}."
    if len(table.parts) > 1 or len(train) + len(eval_set) * (eval_set.table is table) != len(table.units):
        amounts = np.histogram(train.units, np.array(table.starts) - 0.5)[0]
        shares = [f"{amount:,} from {part.rows.name}" for amount, part in zip(amounts, table.parts, strict=True)]
        yield f"Mix: {count(len(train), 'example')} = {' + '.join(shares)}"
    if eval_set.table is not table:
        yield f"Eval: {count(len(eval_set), 'example')}; rows: {_row_counts(eval_set.table)}"
    elif eval_set:
        yield f"Eval: {count(len(eval_set), 'example')}, which leaves {len(train):,} for training"


def _format_line(part: Part) -> str:
    summary, files = part.store.summary, part.rows.files
    formats = [f"{s} in {count(n, 'row')}" if len(summary.formats) > 1 else s for s, n in summary.formats.most_common()]
    name = part.rows.names[0] if len(files) < 2 else f"{part.rows.name} ({len(files)} files)"
    line = f"{name}: {'; '.join(formats) or 'no rows of a known format'}"
    used = [column for column, is_used in summary.columns.items() if is_used]
    unused = [column for column, is_used in summary.columns.items() if not is_used]
    line += f", from {listed(used)}" if used else ""
    return line + (f" (other columns: {listed(unused)})" if unused else "")


def _row_counts(table: Table) -> str:
    dropped, truncated = (np.count_nonzero(table.index["status"] == status) for status in (DROPPED, TRUNCATED))
    return f"{len(table):,} read = {len(table) - dropped:,} used + {dropped:,} dropped; {truncated:,} truncated"


def _token_line(table: Table, kind: Kind, max_length: int) -> str:
    tokens, unshared, trained = (int(table.index[name].sum()) for name in ("tokens", "unshared", "trained"))
    longest = f"the longest sequence has {table.index['depth'].max():,} of at most {max_length:,}"
    if kind == "prompts":
        return f"Tokens: {tokens:,} in prompts; {longest}"
    if kind == "scored":
        tokens -= _saved_by_merging(table)
    saved = f"{unshared - tokens:,} saved by sharing ({1 - tokens / unshared:.0%})"
    return f"Tokens: {tokens:,} to run, {trained:,} trained, {saved}; {longest}"


def _saved_by_merging(table: Table) -> int:
    groups = (rows for unit in table.units.tolist() if len(rows := table.members(unit)) > 1)
    return sum(int(table.index["tokens"][rows].sum()) - table.example(rows[0]).tree.size for rows in groups)


def warning_lines(kind: Kind, train: Examples, eval_set: Examples) -> Iterator[str]:
    tables = {"": train.table} | ({} if eval_set.table is train.table else {"eval ": eval_set.table})
    for adjective, table in tables.items():
        for part in table.parts:
            yield from (f"{part.rows.names[file]}: {said}" for file, said in part.store.summary.file_warnings)
            yield from part.store.summary.warnings
            yield from _row_warning_lines(part)
            yield from _unread_image_lines(part)
        for status, verb in ((DROPPED, "Dropped"), (TRUNCATED, "Truncated")):
            if len(rows := np.flatnonzero(table.index["status"] == status)):
                total = count(len(table), f"{adjective}row")
                yield f"{verb} {len(rows):,} of {total}. {name_rows(table, rows)}"
    key = "prompt_key" if kind == "scored" else "tree_key"
    if any(part.job.for_episodes for part in train.table.parts):  # whose task may lie in any column
        key = "content_key"
    leaked = eval_set.units[np.isin(eval_set.table.index[key][eval_set.units], train.table.index[key][train.units])]
    if len(leaked):
        yield (
            f"Eval examples also occur in the training data ({len(leaked):,} of {len(eval_set):,}), "
            f"the first at {eval_set.table.result(int(leaked[0])).origin}. "
            "Eval metrics will look better than they are, so remove the duplicates."
        )


def _row_warning_lines(part: Part) -> Iterator[str]:
    summary = part.store.summary
    for clause, (rows, file, number, line) in summary.row_warnings.items():
        others = f" and {count(rows - 1, 'later row')}" if rows > 1 else ""
        yield f"{place(part.rows.names[file], number, line)}{others}: {clause}"
    if 0 < (plain := sum(n for name, n in summary.formats.items() if "plain text" in name)) < summary.formats.total():
        yield (
            f"{part.rows.name} mixes two styles: {plain:,} of its {summary.formats.total():,} rows are plain text, "
            "with no chat template. If that is not meant, look for a stray file, or set data.style."
        )


def _unread_image_lines(part: Part) -> Iterator[str]:
    summary, job = part.store.summary, part.job
    if job.renderer.image_processor is None or "images" in summary.used or "images" in (job.reading.columns or {}):
        return
    unused = {name: column_key(name) for name, is_used in summary.columns.items() if not is_used}
    if names := [name for name, key in unused.items() if _IMAGE_COLUMN.search(key) and key not in SPELLINGS["images"]]:
        yield (
            f"No row of {part.rows.name} has an image, and the model is not shown {listed(names)}. If the images are "
            f"there, name their column, as in data.columns.images={names[0]}; if not, set data.columns.images=null."
        )


def name_rows(table: Table, rows: Indices) -> str:
    results = [table.result(row) for row in rows[:_NAMED].tolist()]
    named = " ".join(f"{result.origin}: {(result.reason or '').rstrip('.')}." for result in results)
    return named + (" `sapwood inspect` lists the rest." if len(rows) > _NAMED else "")
