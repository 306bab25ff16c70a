"""What a sampler is asked for, and what it gives."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sapwood.config.rollout import RolloutSettings
from sapwood.trees.tree import Branch, Distribution, Image, Tree

SHOWN_BLOCK = "<latent>"


@dataclass(frozen=True)
class Request:
    prompt: NDArray[np.int32]
    seeds: Sequence[int | None]  # one for each completion, which decides it alone; None asks for the greedy completion
    images: tuple[Image, ...] = ()
    latents: NDArray[np.float32] | None = None  # [any, width or 1], fed in turn in place of the model's own
    settings: RolloutSettings | None = None  # its own limit, temperature, top-k, top-p, penalty and stop strings
    keep: bool = False  # a later request will go on from this one, so its keys and values stay while there is room
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place
    stop_ids: Collection[int] | None = None  # in place of the model's own stop tokens

    @cached_property
    def branch(self) -> Branch:
        return Branch.completion(self.prompt, [], self.images)


@dataclass
class Completion:
    """`logprobs`, `entropy` and `top` are under `distribution`, before a repetition penalty, top-k and top-p.

    The first two are zero at a token that was forced: a slot, or the end of a block of latent thinking.
    """

    prompt: Branch = field(repr=False, compare=False)
    distribution: Distribution = field(default=Distribution(), repr=False)
    text: str = ""
    ids: list[int] = field(default_factory=list)  # with the stop token, if there was one
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    truncated: bool = True
    blocks: list[range] = field(default_factory=list)  # of latent thinking, as places in `ids`; the last may be cut
    forced: list[int] = field(default_factory=list)  # places in `ids`
    slots: list[int] = field(default_factory=list)  # those of `forced` that took a latent
    latents: list[NDArray[np.float32]] = field(default_factory=list)  # [width] for each of `slots`
    top: list[dict[int, float]] = field(default_factory=list)  # on request: the likeliest ids first, at each place
    versions: list[int] = field(default_factory=list)  # from a server: for each of `ids`, its weights' steps so far

    def decode(self, stop_ids: Collection[int], decode: Callable[..., str]) -> str:
        """Its text so far, without the stop token, and without any other special token."""
        starts = [0, *(block.stop for block in self.blocks)]
        stops = [*(block.start for block in self.blocks), len(self.ids) - (self.ids[-1] in stop_ids)]
        pieces = (self.ids[start:stop] for start, stop in zip(starts, stops, strict=True))
        return SHOWN_BLOCK.join(decode(piece, skip_special_tokens=True) for piece in pieces)

    @property
    def chosen(self) -> NDArray[np.bool_]:
        """For each of `ids`, whether the model chose it."""
        return ~np.isin(np.arange(len(self.ids)), self.forced)

    @cached_property
    def tree(self) -> Tree:
        """To train on. It is the same object each time, so it can be a key."""
        return Tree((self.branch(),), self.distribution)

    def branch(self, *, train_slots: bool = False) -> Branch:
        """The prompt and then this completion, with its latents as inputs. The tokens that were chosen are trained."""
        prompt = self.prompt
        branch = Branch.completion(prompt.ids, self.ids, prompt.images)
        if not self.slots:
            return branch
        trained, slots = np.concatenate([np.zeros_like(prompt.trained), self.chosen]), np.add(self.slots, len(prompt))
        trained[slots] = train_slots
        return replace(branch, trained=trained, latents=np.stack(self.latents), slots=slots)


@dataclass(eq=False)
class Job:
    """One completion on its way through a sampler."""

    request: Request
    seed: int | None
    settings: RolloutSettings
    completion: Completion
    drawn: int = 0  # its tokens, with those that have not yet been read from the device
    is_done: bool = False  # it has stopped, been cancelled or failed
    error: BaseException | None = None
    watchers: list[Callable[["Job"], None]] = field(default_factory=list, repr=False)  # run in the sampler's thread
    seen: Tensor | None = field(default=None, repr=False)  # [vocabulary] on the device, for a repetition penalty
    _uniforms: list[float] = field(default_factory=list, init=False, repr=False)

    def notify(self) -> None:
        """For a sampler to call once the completion has gained tokens."""
        for watcher in tuple(self.watchers):
            watcher(self)

    def finish(self, error: BaseException | None = None) -> None:
        """For a sampler to call, once."""
        self.error, self.seen = error, None
        self.is_done = True
        self.notify()

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.drawn

    @property
    def longest(self) -> int:
        """The most tokens that may run. A completion's last one never does."""
        return len(self.request.prompt) + self.settings.max_new_tokens - 1

    def branch(self) -> Branch:
        """All that has been read so far."""
        return self.completion.branch() if self.completion.ids else self.request.branch

    def uniform(self) -> float:
        """The number in [0, 1) that decides its next token. A token that is drawn again gets the same."""
        while len(self._uniforms) <= self.drawn:
            self._uniforms.append(self._generator.random())
        return self._uniforms[self.drawn]

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed or 0)
