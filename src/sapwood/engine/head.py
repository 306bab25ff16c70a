"""The output head, applied to the trained positions only and a chunk at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sapwood.trees.pack import Indices

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 27}  # the default chunk holds this many logits
BANNED_LOGIT = -1e4  # its probability is exactly 0, and unlike with minus infinity, p * log p is too


@dataclass(frozen=True)
class Head:
    """Turns states [positions, width] into float32 logits [positions, vocabulary], as the model would."""

    projection: nn.Module
    scale: float = 1.0
    softcap: float | None = None
    weights: Callable[[], AbstractContextManager[None]] = nullcontext  # as in `Runner`
    banned: tuple[int, ...] = ()  # the ids of tokens that get no probability

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        """The head as the model's config describes it. The self-check holds it to the model's own logits."""
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(model.get_output_embeddings(), scale, softcap)

    def __call__(self, states: Tensor) -> Tensor:
        with self.weights():
            logits = self.projection(states).to(states.device, torch.float32)
        if self.scale != 1.0:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        for token in self.banned:
            logits[..., token] = BANNED_LOGIT
        return logits

    def log_softmax(self, states: Tensor, temperature: float) -> Tensor:
        logits = self(states)
        return (logits if temperature == 1.0 else logits / temperature).log_softmax(-1)


Statistic = Callable[[Tensor, slice], Tensor]
"""From a chunk's log-probabilities [chunk, vocabulary] and its place among the states, one number a position."""


def entropy(logp: Tensor, chunk: slice) -> Tensor:
    return -(logp.exp() * logp).sum(-1)


def likeliest(logp: Tensor, chunk: slice) -> Tensor:
    """The id of the likeliest token, which float32 holds exactly."""
    return logp.argmax(-1).to(logp.dtype)


def kl_to(head: Head, states: Tensor, temperature: float) -> Statistic:
    """The exact KL, over the whole vocabulary, from the scored model to another with these `states`."""

    def kl(logp: Tensor, chunk: slice) -> Tensor:
        with torch.no_grad():
            other = head.log_softmax(states[chunk], temperature)
        return (logp.exp() * (logp - other)).sum(-1)

    return kl


def read_targets(
    head: Head,
    states: Tensor,
    sources: Indices,
    tokens: Indices,
    *,
    chunk_size: int,
    temperature: float,
    statistics: dict[str, Statistic],
) -> dict[str, Tensor]:
    """For each target `i`, `logp` of `tokens[i]` at `states[sources[i]]`, and each of `statistics` there."""

    def read(chunk: slice, rows: Tensor, columns: Tensor, part: Tensor) -> Tensor:
        logp = head.log_softmax(part, temperature)
        return torch.stack([logp[rows, columns], *(each(logp, chunk)[rows] for each in statistics.values())])

    order = np.argsort(sources, kind="stable")
    sorted_sources = sources[order]
    rows, columns, restore = torch.from_numpy(
        np.stack([sorted_sources % chunk_size, tokens[order], np.argsort(order)])
    ).to(states.device)
    results = []
    for index, part in enumerate(states.split(chunk_size)):
        chunk = slice(index * chunk_size, (index + 1) * chunk_size)
        first, last = np.searchsorted(sorted_sources, [chunk.start, chunk.stop])
        run = partial(read, chunk, rows[first:last], columns[first:last])
        # The backward pass starts with the last chunk, so keeping that one costs no more than computing it again.
        keep = chunk.stop >= len(states) or not torch.is_grad_enabled()
        results.append(run(part) if keep else checkpoint(run, part, use_reentrant=False))
    return dict(zip(["logp", *statistics], torch.cat(results, 1)[:, restore], strict=True))
