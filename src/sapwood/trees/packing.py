"""Shares a step's trees out among micro-batches, under a token budget."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

from sapwood.trees.tree import Tree, common_prefix, sort_key


def group_packed(trees: Sequence[Tree], budget: int) -> list[list[int]]:
    """Groups of indices into `trees`, each within `budget` tokens once its common prefixes are merged."""
    order = sorted(range(len(trees)), key=lambda index: sort_key(trees[index].branches[0]))
    firsts = [trees[index].branches[0].symbols for index in order]
    shared = [0, *(common_prefix(a, b) for a, b in pairwise(firsts))]

    def fill(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        used = 0
        for index, saved in zip(order, shared, strict=False):
            used += trees[index].size - saved
            if not groups or used > limit:
                groups.append([])
                used = trees[index].size
            groups[-1].append(index)
        return groups

    return _even_out(fill, budget)


def group_padded(trees: Sequence[Tree], budget: int) -> list[list[int]]:
    """Groups of indices into `trees`, each within `budget` tokens as padded rows, one for each branch."""
    order = sorted(range(len(trees)), key=lambda index: trees[index].depth)

    def fill(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        rows = 0
        for index in order:
            rows += len(trees[index].branches)
            if not groups or rows * trees[index].depth > limit:
                groups.append([])
                rows = len(trees[index].branches)
            groups[-1].append(index)
        return groups

    return _even_out(fill, budget)


def _even_out(fill: Callable[[int], list[list[int]]], budget: int) -> list[list[int]]:
    """Fills to the lowest limit that needs no more groups than `budget` does: memory peaks at the largest."""
    count = len(fill(budget))
    return fill(bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= count))
