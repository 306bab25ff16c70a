"""Rendered rows on disk: a memory-mapped Arrow file with a line for each input row, its summary, and a checksum."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from sapwood.data import tagged_json
from sapwood.data.readers.rows import RawRow
from sapwood.data.records import Example, RowError
from sapwood.data.summary import Summary
from sapwood.errors import first_line
from sapwood.runtime.hashing import digest, file_digest
from sapwood.trees.tree import Branch, Image, Tree

Status = Literal["ok", "truncated", "dropped"]
STATUSES: tuple[Status, ...] = ("ok", "truncated", "dropped")
TRUNCATED, DROPPED = 1, 2

INDEX = np.dtype(
    [
        *[(name, "<i8") for name in ("file", "number", "line", "status")],
        *[(name, "<i8") for name in ("tokens", "unshared", "trained", "depth", "images", "image_tokens")],
        *[(name, "<u8") for name in ("content_key", "tree_key", "prompt_key")],
    ]
)

# Each is an array's bytes: int32, bool, float32 and uint8. The last two are empty where a branch has none.
_ARRAYS = ("ids", "trained", "weights", "roles")
_TREE = pa.large_list(pa.struct([(name, pa.large_binary()) for name in _ARRAYS]))
_CONTENT = pa.schema(
    {"branches": _TREE, "teacher": _TREE, "details": pa.large_string(), "blobs": pa.large_list(pa.large_binary())}
)
SCHEMA = pa.schema([*((name, pa.from_numpy_dtype(INDEX[name])) for name in INDEX.names or ()), *_CONTENT])
ROWS, SUMMARY, CHECKSUM = "rows.arrow", "summary.json", "checksum"

Encoded = tuple[Any, ...]  # a row's values, in the order of `SCHEMA`


def encode_dropped(row: RawRow, reason: str) -> Encoded:
    return row.file, row.number, row.line, DROPPED, *[0] * 9, [], [], *tagged_json.dumps([reason])


def encode(row: RawRow, example: Example, status: str, reason: str | None) -> Encoded:
    tree, taught = example.tree, example.teacher.branches if example.teacher else ()
    branches, teacher = list(map(_arrays, tree.branches)), list(map(_arrays, taught))
    extras: tuple[Any, ...] = (example.labels, example.prompt, example.tools, dict(example.columns))
    extras += (example.sampled,) if example.sampled else ()  # runs record a hash of what other rows have
    pictures = [list(map(astuple, branch.images)) for branch in (*tree.branches, *taught)]
    try:
        details = tagged_json.dumps([reason, pictures, *extras])
    except (TypeError, ValueError) as error:
        raise RowError(
            f"a column cannot be kept for the rewards ({first_line(error)}). Make it a string, number, list or dict."
        ) from error
    tokens = b"".join(map(_content, [*tree.branches, *taught]))
    weights = b"".join(weights or b"-" for _, _, weights, _ in branches)
    first = tree.branches[0]
    prompt = first.ids[: first.prompt_length].tobytes() + _image_keys(first, first.prompt_length)
    contents = (tokens + weights + ascii(extras).encode(), tokens, prompt)
    images = {(image.start, image.key): image.stop - image.start for b in tree.branches for image in b.images}
    counts = (
        tree.size,
        sum(map(len, tree.branches)),
        tree.trained_count,
        tree.depth,
        len(images),
        sum(images.values()),
    )
    where = (row.file, row.number, row.line, STATUSES.index(status))
    return *where, *counts, *map(xxhash.xxh3_64_intdigest, contents), branches, teacher, *details


def _arrays(branch: Branch) -> tuple[bytes, ...]:
    arrays = (branch.ids, branch.trained, branch.weights, branch.roles)
    return tuple(b"" if array is None else array.tobytes() for array in arrays)


def _content(branch: Branch) -> bytes:
    """Runs record a hash of this, so what a branch of text alone gives must never change."""
    ids, roles = branch.ids.tobytes(), b"" if branch.roles is None else branch.roles.tobytes()
    return len(ids).to_bytes(8, "little") + ids + branch.trained.tobytes() + roles + _image_keys(branch, len(branch))


def _image_keys(branch: Branch, length: int) -> bytes:
    return "".join(image.key for image in branch.images if image.stop <= length).encode()


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows, ready to be written."""

    rows: list[Encoded]
    summary: Summary

    @classmethod
    def of(cls, rows: list[Encoded], summary: Summary) -> "Chunk":
        return cls(rows, summary)


def write_store(folder: Path, chunks: Iterable[Chunk]) -> None:
    folder.mkdir()
    summary = Summary()
    with (folder / ROWS).open("wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for chunk in chunks:
            if chunk.rows:
                columns = map(_column, zip(*chunk.rows, strict=True), SCHEMA.types)
                writer.write_batch(pa.RecordBatch.from_arrays(list(columns), schema=SCHEMA))
            summary.add(chunk.summary)
            summary.file_warnings += chunk.summary.file_warnings
    (folder / SUMMARY).write_text(json.dumps(vars(summary)), encoding="utf-8")
    (folder / CHECKSUM).write_text(_checksum(folder))


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """As `pa.array`, which like `to_numpy` would spend half a second importing pandas."""
    children, buffers = None, list[Any]()
    if pa.types.is_integer(kind):
        buffers = [np.array(values, str(kind))]
    elif pa.types.is_struct(kind):
        children = [_column([value[index] for value in values], field.type) for index, field in enumerate(kind)]
    elif pa.types.is_large_list(kind):
        buffers, children = [_offsets(values)], [_column(list(chain(*values)), kind.value_type)]
    else:
        values = [value.encode() if isinstance(value, str) else value for value in values]
        buffers = [_offsets(values), b"".join(values)]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)], children=children)


def _offsets(values: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, values)], dtype=np.int64)


def _checksum(folder: Path) -> str:
    return digest(file_digest(folder / ROWS), file_digest(folder / SUMMARY))


class Store:
    """A written folder, opened. It raises OSError or ValueError if any part is missing or damaged."""

    def __init__(self, folder: Path) -> None:
        if (folder / CHECKSUM).read_text() != _checksum(folder):
            raise ValueError(f"{folder} is damaged")
        saved, blank = json.loads((folder / SUMMARY).read_bytes()), vars(Summary())
        self.summary = Summary(**saved | {key: Counter(saved[key]) for key in saved if type(blank[key]) is Counter})
        reader = pa.ipc.open_file(pa.memory_map(str(folder / ROWS)))
        batches = list(map(reader.get_batch, range(reader.num_record_batches)))
        self._starts = [0, *accumulate(map(len, batches))]
        self._contents = [batch.select(_CONTENT.names) for batch in batches]
        self.index = np.empty(self._starts[-1], INDEX)
        for batch, start in zip(batches, self._starts, strict=False):
            for name in INDEX.names or ():
                self.index[name][start : start + len(batch)] = np.from_dlpack(batch[name])

    def __len__(self) -> int:
        return len(self.index)

    def read(self, row: int, origin: str) -> tuple[str | None, Example | None]:
        """Why the row was truncated or dropped, and its example unless it was dropped."""
        batch = bisect_right(self._starts, row) - 1
        (found,) = self._contents[batch].slice(row - self._starts[batch], 1).to_pylist()
        reason, *rest = tagged_json.loads(found["details"], found["blobs"])
        if not rest:
            return reason, None
        pictures, labels, prompt, tools, columns, *sampled = rest
        branches, own = tuple(map(_branch, found["branches"] + found["teacher"], pictures)), len(found["branches"])
        teacher = Tree(branches[own:]) if found["teacher"] else None
        return reason, Example(Tree(branches[:own]), origin, labels, prompt, tools, columns, teacher, *sampled)


def _branch(arrays: dict[str, Any], images: list[tuple[Any, ...]]) -> Branch:
    def array(name: str, kind: type) -> Any:
        # A copy, because torch warns about arrays that cannot be written to.
        return np.frombuffer(arrays[name], kind).copy() if arrays[name] else None

    return Branch(
        array("ids", np.int32),
        array("trained", np.bool_),
        array("weights", np.float32),
        tuple(Image(*image) for image in images),
        array("roles", np.uint8),
    )
