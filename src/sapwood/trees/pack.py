"""A micro-batch: trees laid end to end in depth-first order, with every common prefix merged."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sapwood.trees.tree import Branch, depth_first

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Pack:
    """Token `q` sees token `k` when `k <= q < ends[k]`: that is, when `k` is `q` or one of its ancestors."""

    ids: Indices  # [tokens]
    depths: Indices  # [tokens], each token's position in its branches
    ends: Indices  # [tokens], one past each token's last descendant
    paths: tuple[Indices, ...]  # for each branch, in the order given, where its tokens lie

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> "Pack":
        paths = [np.empty(0, dtype=np.int64)] * len(branches)
        order = list(depth_first(branches))
        size = sum(len(branches[index]) - shared for index, shared in order)
        ids, depths, ends = np.empty((3, size), dtype=np.int64)
        path, start = paths[0], 0
        for index, shared in order:
            branch = branches[index]
            stop = start + len(branch) - shared
            path = paths[index] = np.concatenate([path[:shared], np.arange(start, stop)])
            ids[start:stop] = branch.ids[shared:]
            depths[start:stop] = np.arange(shared, len(branch))
            ends[path] = start = stop
        return cls(ids, depths, ends, tuple(paths))

    def __len__(self) -> int:
        return len(self.ids)

    def ancestors(self, token: int) -> Indices:
        return np.flatnonzero(self.ends[:token] > token)

    def spans(self) -> list[range]:
        """The longest stretches in which each token is the child of the one before."""
        starts = [0, *(np.flatnonzero(np.diff(self.depths) != 1) + 1).tolist()]
        return list(map(range, starts, [*starts[1:], len(self)]))
