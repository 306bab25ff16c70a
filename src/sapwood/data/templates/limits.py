"""Fits a row's branches to the length limit, and drops a row that would teach nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sapwood.data.records import Kind
from sapwood.trees.tree import Branch, Tree

Truncation = Literal["truncate", "drop"]
Usage = Literal["template", "fallbacks", "images"]
"""What a row was rendered with, and so what a model trained on it must be served with."""


@dataclass(frozen=True)
class Rendered:
    tree: Tree | None  # None when the row is dropped
    status: Literal["ok", "truncated", "dropped"] = "ok"
    reason: str | None = None
    warnings: tuple[str, ...] = ()  # sentences that name no row, so that each can be shown once
    used: frozenset[Usage] = frozenset()
    teacher: Tree | None = None


def fit(branches: Sequence[Branch], kind: Kind, max_length: int, truncation: Truncation) -> Rendered:
    """Cuts each branch after a trained token, so never in a prompt or an image. A cut end token is not replaced."""
    if kind == "prompts":
        if not branches:
            return dropped("its prompt is empty")
        if len(branches[0]) > max_length:
            return dropped(f"its prompt has {len(branches[0])} tokens, over data.max_length={max_length}")
        return Rendered(Tree(tuple(branches)))
    whole = _trimmed(branches, kind, None)
    if not whole:
        return dropped("it has nothing to train" if kind == "supervised" else "a completion has nothing to train")
    if _identical_pair(whole, kind):
        return dropped("its chosen and rejected completions are identical once rendered")
    depth = max(map(len, whole))
    if depth <= max_length:
        return Rendered(Tree(whole))
    excess = f"it has {depth} tokens, over data.max_length={max_length}"
    if truncation == "drop":
        return dropped(excess)
    cut = _trimmed(whole, kind, max_length)
    if not cut:
        prompt = (min if kind == "supervised" else max)(branch.prompt_length for branch in whole)
        return dropped(f"its prompt of {prompt} tokens leaves no room in data.max_length={max_length}")
    if _identical_pair(cut, kind):
        return dropped(f"its chosen and rejected completions are identical up to data.max_length={max_length}")
    return Rendered(Tree(cut), "truncated", excess)


def unended(branches: Sequence[Branch], unfinished: Sequence[bool], stops: Collection[int]) -> list[Branch]:
    """A completion that a limit cut loses its end token, which would teach the model to stop in mid-sentence."""
    result = list(branches)
    for index in range(-min(len(branches), len(unfinished)), 0):  # from the end, since a chat's earlier turns may fork
        trained = np.flatnonzero(branches[index].trained)
        if unfinished[index] and len(trained) and branches[index].ids[trained[-1]] in stops:
            result[index] = branches[index].prefix(trained[-1])
    return result


def dropped(reason: str) -> Rendered:
    return Rendered(None, "dropped", reason)


def _trimmed(branches: Sequence[Branch], kind: Kind, limit: int | None) -> tuple[Branch, ...]:
    """The branches that still train something; none if that would part a completion from its label."""
    kept = tuple(short for branch in branches if (short := _trim(branch, limit)) is not None)
    return kept if kind == "supervised" or len(kept) == len(branches) else ()


def _trim(branch: Branch, limit: int | None) -> Branch | None:
    """The branch up to its last trained token within the limit."""
    if branch.trained[-1] and (limit is None or len(branch) <= limit):
        return branch
    positions = np.flatnonzero(branch.trained[:limit])
    if not len(positions):
        return None
    return branch.prefix(positions[-1] + 1)


def _identical_pair(branches: Sequence[Branch], kind: Kind) -> bool:
    if kind != "pairs":
        return False
    chosen, rejected = branches
    return np.array_equal(chosen.symbols, rejected.symbols) and np.array_equal(chosen.trained, rejected.trained)
