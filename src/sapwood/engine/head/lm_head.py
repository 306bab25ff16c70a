"""The output head, applied to the trained positions only and a chunk at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sapwood.engine.head.fused import Chunk, Reading, read_fused
from sapwood.engine.size import Size
from sapwood.runtime.device import send
from sapwood.runtime.matmul import is_plain_linear
from sapwood.runtime.meter import FLOPS
from sapwood.trees.packing import Indices

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 27}  # the default chunk holds this many logits
BANNED_LOGIT = -1e4  # its probability is exactly 0, and unlike with minus infinity, p * log p is too


@dataclass(frozen=True)
class LMHead:
    """Turns states [positions, width] into float32 logits [positions, vocabulary], as the model would."""

    projection: nn.Module
    scale: float = 1.0
    softcap: float | None = None
    weights: Callable[[], AbstractContextManager[None]] = nullcontext  # as in `ModelRunner`
    banned: tuple[int, ...] = ()  # the ids of tokens that get no probability

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LMHead":
        """The head as the model's config describes it. The self-check holds it to the model's own logits."""
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(model.get_output_embeddings(), scale, softcap)

    @property
    def size(self) -> Size:
        return Size.of(self.projection, None)

    @property
    def linear(self) -> nn.Linear | None:
        """The projection, if it is just `states @ weight.T` and no hook expects to see it run."""
        layer = self.projection
        is_hooked = layer._forward_hooks or layer._forward_pre_hooks
        return layer if is_plain_linear(layer) and layer.bias is None and not is_hooked else None

    @property
    def plain_layer(self) -> nn.Linear | None:
        """`linear`, if the logits are a multiple of its outputs."""
        return None if self.softcap else self.linear

    def project(self, states: Tensor) -> Tensor:
        with self.weights():
            return self.projection(states).to(states.device)

    def logits(self, outputs: Tensor) -> Tensor:
        """From the projection's `outputs`, with no token banned."""
        logits = outputs.float() if self.scale == 1.0 else outputs.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def __call__(self, states: Tensor) -> Tensor:
        logits = self.logits(self.project(states))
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


def kl_to(head: LMHead, states: Tensor, temperature: float) -> Statistic:
    """The exact KL, over the whole vocabulary, from the scored model to another with these `states`."""

    def kl(logp: Tensor, chunk: slice) -> Tensor:
        with torch.no_grad():
            other = head.log_softmax(states[chunk], temperature)
        return (logp.exp() * (logp - other)).sum(-1)

    return kl


def read_targets(
    head: LMHead,
    states: Tensor,
    sources: Indices,
    tokens: Indices,
    *,
    chunk_size: int,
    temperature: float,
    statistics: dict[str, Statistic],
    grad_output: Tensor | None = None,
) -> dict[str, Tensor]:
    """For each target `i`, `logp` of `tokens[i]` at `states[sources[i]]`, and each of `statistics` there.

    `grad_output` [targets] promises the gradient that one backward pass will bring to `logp`.
    """
    pairs, inverse = np.unique(sources.astype(np.int64) << 32 | tokens, return_inverse=True)
    positions = pairs >> 32
    # The backward pass starts with the last chunk, so that one is kept, and is the full one.
    bounds = [0, *range(len(states), 0, -chunk_size)[::-1]] if len(states) else [0, 0]
    firsts = np.searchsorted(positions, bounds).tolist()
    chunks = [Chunk(slice(*a), slice(*b)) for a, b in zip(pairwise(bounds), pairwise(firsts), strict=True)]
    rows, columns, restore = (send(each, states.device) for each in (positions, pairs & 0xFFFFFFFF, inverse))
    FLOPS.total += head.size.flops(len(states))
    if statistics or (layer := head.plain_layer) is None:
        results = _read_by_autograd(head, states, rows, columns, chunks, temperature, list(statistics.values()))
        return dict(zip(["logp", *statistics], results.index_select(1, restore), strict=True))
    grad_output = None if grad_output is None else grad_output.new_zeros(len(pairs)).index_add_(0, restore, grad_output)
    banned = dict.fromkeys(head.banned, BANNED_LOGIT / head.scale)
    reading = Reading(rows, columns, chunks, head.scale / temperature, banned, grad_output)
    with head.weights():
        return {"logp": read_fused(states, layer.weight, reading).index_select(0, restore)}


def _read_by_autograd(
    head: LMHead,
    states: Tensor,
    sources: Tensor,
    tokens: Tensor,
    chunks: list[Chunk],
    temperature: float,
    statistics: list[Statistic],
) -> Tensor:
    """[1 + statistics, targets], for any head. Every chunk but the last is computed again in the backward pass."""

    def read(chunk: Chunk, part: Tensor) -> Tensor:
        logp, rows = head.log_softmax(part, temperature), sources[chunk.targets] - chunk.positions.start
        own = logp[rows, tokens[chunk.targets]]
        return torch.stack([own, *(each(logp, chunk.positions)[rows] for each in statistics)])

    results = []
    parts = states.split([chunk.positions.stop - chunk.positions.start for chunk in chunks])
    for chunk, part in zip(chunks, parts, strict=True):
        keep = chunk is chunks[-1] or not torch.is_grad_enabled()
        results.append(read(chunk, part) if keep else checkpoint(read, chunk, part, use_reentrant=False))
    return torch.cat(results, 1)
