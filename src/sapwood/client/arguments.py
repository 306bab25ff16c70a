"""Checks what a user's own loop hands the client."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sapwood.config.rollout import RolloutSettings
from sapwood.distributed.state import ParallelState, SharedError
from sapwood.errors import SapwoodError
from sapwood.runtime.hashing import digest
from sapwood.sampling.completions import Completion
from sapwood.trees.tree import Branch, Tree


def check_same_call(processes: ParallelState, call: str, trees: Sequence[Tree], *others: object) -> None:
    """Each process runs a share of its own list, and takes the others' results by position."""
    if processes.world_size == 1:
        return
    keys = (
        digest(repr(tree.distribution), *(p for branch in tree.branches for p in branch.content())) for tree in trees
    )
    own = call, digest(*keys), others
    for rank, theirs in enumerate(calls := processes.all_gather(lambda: own)):
        if theirs != calls[0]:
            what = f"called {theirs[0]} with other arguments than process 0"
            if theirs[0] != calls[0][0]:
                what = f"called {theirs[0]} while process 0 called {calls[0][0]}"
            raise SharedError(
                f"Process {rank} {what}. Make the same calls in every process, since the client shares the work out: "
                "seed whatever chooses the rows, and do not split them by rank."
            )


REMEDIES: dict[type, str] = {  # for what is given in place of a tree
    Completion: "Pass its .tree",
    list: 'Pass one flat list of trees, and render messages as {"messages": [...]}',
    str: 'Make one with client.render({"question": ...})',
}


def checked_trees(given: Any, vocabulary: int) -> list[Tree]:
    is_row = isinstance(given, Mapping) and any(isinstance(key, str) for key in given)  # others are keyed by tree
    is_many = isinstance(given, Iterable) and not isinstance(given, Tree | str) and not is_row
    trees = list(given) if is_many else [given]
    for index, tree in enumerate(trees):
        if not isinstance(tree, Tree):
            remedy = REMEDIES.get(type(tree), "Make one with client.render(row)")
            raise SapwoodError(f"Item {index} is a {type(tree).__name__}, not a tree. {remedy}.")
        if (highest := max(branch.ids.max() for branch in tree.branches)) >= vocabulary:
            raise SapwoodError(
                f"Tree {index} has the token id {highest:,}, outside this model's vocabulary of {vocabulary:,}. "
                "Render its row with this client."
            )
    return trees


def prompt_of(tree: Tree, row: int, settings: RolloutSettings, context: int | None) -> Branch:
    if tree.trained_count:
        raise SapwoodError(f"Prompt {row} holds a completion already. Pass its row itself, which is read as a prompt.")
    if context and tree.depth + settings.max_new_tokens > context:
        raise SapwoodError(
            f"Prompt {row} has {tree.depth:,} tokens, and with {settings.max_new_tokens:,} new ones it would pass "
            f"the model's context of {context:,}. Lower max_new_tokens."
        )
    return tree.branches[0]
