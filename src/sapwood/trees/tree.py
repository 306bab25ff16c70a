"""An example as a tree of tokens, written down as its root-to-leaf paths."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Image:
    """An image in a branch. Its pixels are read only when its features are needed."""

    start: int  # its tokens are those from `start` up to `stop`, delimiters included
    stop: int
    key: str  # over its content and over all that decides its pixels
    source: str | bytes  # a file's path, or a file's content
    size: tuple[int, int]  # the width and height that it is resized to


@dataclass(frozen=True, eq=False)
class Branch:
    """One root-to-leaf path. A trained token is predicted from those before it, so the first never is."""

    ids: NDArray[np.int32]  # [length]
    trained: NDArray[np.bool_]  # [length]
    weights: NDArray[np.float32] | None = None  # [trained tokens]; None stands for all ones
    images: tuple[Image, ...] = ()  # in order
    roles: NDArray[np.uint8] | None = None  # [length], each token's `Role`, in a row for `latent_sft`
    latents: NDArray[np.float32] | None = None  # [slots, width], the inputs that a sampled reply's slots had

    def __post_init__(self) -> None:
        if self.ids.ndim != 1 or not len(self.ids) or self.ids.shape != self.trained.shape:
            raise ValueError(f"a branch needs one flag per id, got {self.ids.shape} and {self.trained.shape}")
        if self.trained[0]:
            raise ValueError("nothing predicts a branch's first token, so it cannot be trained")
        if self.weights is not None and len(self.weights) != self.trained_count:
            raise ValueError(f"{len(self.weights)} weights for {self.trained_count} trained tokens")

    @classmethod
    def of(cls, ids: ArrayLike, trained: ArrayLike, weights: ArrayLike | None = None) -> "Branch":
        return cls(
            np.asarray(ids, dtype=np.int32),
            np.asarray(trained, dtype=np.bool_),
            None if weights is None else np.asarray(weights, dtype=np.float32),
        )

    @classmethod
    def reply(cls, prompt: ArrayLike, reply: ArrayLike) -> "Branch":
        """`prompt` as context, then `reply` with every token trained."""
        prompt, reply = np.asarray(prompt, dtype=np.int32), np.asarray(reply, dtype=np.int32)
        ids = np.concatenate([prompt, reply])
        return cls(ids, np.arange(len(ids)) >= len(prompt))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first trained one."""
        return int(self.trained.argmax()) if self.trained.any() else len(self)


@dataclass(frozen=True, eq=False)
class Tree:
    """Branches that belong to one example. Whatever prefix they have in common runs once."""

    branches: tuple[Branch, ...]

    @cached_property
    def size(self) -> int:
        """The number of tokens that run."""
        return distinct_tokens(self.branches)

    @property
    def depth(self) -> int:
        return max(map(len, self.branches))

    @property
    def trained_count(self) -> int:
        return sum(branch.trained_count for branch in self.branches)


def common_prefix(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def sort_key(branch: Branch) -> bytes:
    """Orders branches as a depth-first walk meets them: a branch shares most with its neighbours."""
    return branch.ids.astype(">i4").tobytes()


def depth_first(branches: Sequence[Branch]) -> Iterator[tuple[int, int]]:
    """Yields each branch's index in depth-first order, and how many tokens it shares with the one before."""
    previous = np.empty(0, dtype=np.int32)
    for index in sorted(range(len(branches)), key=lambda i: sort_key(branches[i])):
        yield index, common_prefix(previous, branches[index].ids)
        previous = branches[index].ids


def distinct_tokens(branches: Iterable[Branch]) -> int:
    """The number of tokens left once common prefixes are merged."""
    branches = list(branches)
    return sum(len(branches[index]) - shared for index, shared in depth_first(branches))
