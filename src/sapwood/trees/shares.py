"""Deals a step's trees out among processes."""

import heapq
from collections.abc import Sequence

from sapwood.trees.tree import Tree


def deal_trees(trees: Sequence[Tree], count: int) -> list[list[int]]:
    """`count` lists of indices into `trees` with nearly equal tokens: the largest tree left goes to the lightest."""
    if count == 1:
        return [list(range(len(trees)))]
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for index in sorted(range(len(trees)), key=lambda index: -trees[index].size):
        load, share = loads[0]
        shares[share].append(index)
        heapq.heapreplace(loads, (load + trees[index].size, share))
    return [sorted(share) for share in shares]
