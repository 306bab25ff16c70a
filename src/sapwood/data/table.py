"""The rendered rows of several sources as one table, and lazy sequences of examples drawn from it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import overload

import numpy as np
from numpy.typing import NDArray

from sapwood.data.encoding import Job
from sapwood.data.readers.rows import place
from sapwood.data.readers.sources import Rows
from sapwood.data.records import Example
from sapwood.data.store import DROPPED, INDEX, STATUSES, Status, Store
from sapwood.trees.tree import Tree

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class RowResult:
    row: int  # from 1, running on through all the training sources
    source: str  # the file or dataset
    origin: str  # the source, with the row's place in it
    status: Status
    reason: str | None
    example: Example | None


@dataclass(frozen=True)
class Part:
    """One source, rendered."""

    rows: Rows
    job: Job
    store: Store


class Table:
    """Rows count from 0. A *unit* is a usable row, or all those with one prompt when they are merged."""

    def __init__(self, parts: Sequence[Part], merge: bool) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(len(part.store) for part in parts)]
        self.index = np.concatenate([np.empty(0, INDEX), *(part.store.index for part in parts)])
        usable = np.flatnonzero(self.index["status"] != DROPPED)
        leaders = usable
        if merge:
            _, first, group = np.unique(self.index["prompt_key"][usable], return_index=True, return_inverse=True)
            leaders = usable[first][group]
        order = np.argsort(leaders, kind="stable")
        self._members, self._leaders = usable[order], leaders[order]
        self.units: Indices = np.unique(leaders)  # each is named by its first row

    def __len__(self) -> int:
        return len(self.index)

    def units_of(self, part: int) -> Indices:
        return self.units[(self.units >= self.starts[part]) & (self.units < self.starts[part + 1])]

    def members(self, unit: int) -> list[int]:
        start, end = np.searchsorted(self._leaders, [unit, unit + 1])
        return self._members[start:end].tolist()

    def content_keys(self, units: Indices) -> NDArray[np.uint64]:
        """A key for each unit, which changes with any of its rows or with their order."""
        rank = np.arange(len(self._members)) - np.searchsorted(self._leaders, self._leaders)
        keys = np.zeros(len(self), np.uint64)
        np.add.at(keys, self._leaders, self.index["content_key"][self._members] * (2 * rank + 1).astype(np.uint64))
        return keys[units]

    def result(self, row: int) -> RowResult:
        position = bisect_right(self.starts, row) - 1
        part, entry = self.parts[position], self.index[row]
        name = part.rows.names[entry["file"]]
        origin = place(name, int(entry["number"]), int(entry["line"]))
        reason, example = part.store.read(row - self.starts[position], origin)
        return RowResult(row + 1, name, origin, STATUSES[entry["status"]], reason, example)

    def example(self, unit: int) -> Example:
        examples = [example for row in self.members(unit) if (example := self.result(row).example)]
        if len(examples) == 1:
            return examples[0]
        tree = Tree(tuple(branch for example in examples for branch in example.tree.branches))
        labels = tuple(label for each in examples for label in each.labels)
        sampled = tuple(rollout for each in examples for rollout in each.rollouts)
        return replace(examples[0], tree=tree, labels=labels, sampled=sampled)


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    table: Table
    units: Indices

    def __len__(self) -> int:
        return len(self.units)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return Examples(self.table, self.units[index])
        return self.table.example(int(self.units[index]))
