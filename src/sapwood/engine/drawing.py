"""Draws a token from each row of probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256  # a draw finds its block of this many tokens first, which spares a cumulative sum over the vocabulary
BELOW_ONE = 1 - 2**-50


def draw(probabilities: Tensor, uniforms: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """One token for each row of `probabilities`, by inverting its cumulative sum at that row's uniform in [0, 1)."""
    if top_k is None and top_p >= 1:
        return _invert_by_blocks(probabilities, uniforms)
    vocabulary = probabilities.shape[-1]
    likeliest, candidates = probabilities.topk(min(top_k or 256, vocabulary))
    # Sorting a whole vocabulary is slow, and is needed only when the likeliest few fall short of top_p.
    if top_k is None and (likeliest.sum(-1) < top_p).any():
        likeliest, candidates = probabilities.topk(vocabulary)
    if top_k is not None:
        likeliest = likeliest / likeliest.sum(-1, keepdim=True)
    picks, _ = _invert(likeliest * (likeliest.cumsum(-1) - likeliest < top_p), uniforms)
    return candidates.gather(1, picks)[:, 0]


def _invert_by_blocks(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    spare = -probabilities.shape[1] % BLOCK
    blocks = (pad(probabilities, (0, spare)) if spare else probabilities).unflatten(1, (-1, BLOCK))
    block, remainders = _invert(blocks.sum(-1), uniforms)
    place, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0], remainders)
    return (block * BLOCK + place)[:, 0]


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry [rows, 1] in which each uniform falls, and how far into it [rows], which is again a uniform."""
    cumulative = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    points = uniforms[:, None] * cumulative[:, -1:]
    after = torch.searchsorted(cumulative, points, right=True)
    low, high = cumulative.gather(1, after - 1), cumulative.gather(1, after)
    return after - 1, ((points - low) / (high - low)).clamp(max=BELOW_ONE)[:, 0]
