"""Attention over a pack, at the cost of its trees.

The pack is cut into blocks of consecutive tokens. In depth-first order, all that a block can see
before itself is its first token's ancestors, so each block attends to those and to itself.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from sapwood.engine.attention.explicit import Tile, attend_explicitly
from sapwood.engine.attention.interface import Layer, Window
from sapwood.runtime.device import send, without_cudnn
from sapwood.trees.packing import Pack

SHORT_BLOCK = 96  # short spans share a block of up to this many tokens, to save on kernel launches
LONG_BLOCK = 512  # the most queries in a block that needs a mask
KEPT_KEYS = 4  # for each token of a pack. Past that, a block that needs a mask keeps nothing for the backward pass.
SHALLOW, TILE = 320, 64  # in bf16 on a CPU, a pack of a lower mean depth keeps its weights, in tiles of TILE queries
FLASH_HEAD = 256  # the largest head size that FlashAttention takes


@dataclass(frozen=True)
class Block:
    queries: range
    keys: Tensor  # [keys], positions in the pack
    causal: bool  # a single span, which needs no mask
    recomputed: bool  # built again in the backward pass, so that memory stays linear in the pack


@dataclass(frozen=True)
class BlockMasks:
    """The blocks for one kind of layer. Layers of a kind share their masks."""

    blocks: list[Block]
    kept_keys: Tensor  # the keys of every block that is not recomputed, end to end
    biases: dict[range, Tensor]


class PackAttention:
    """The `Attention` of one forward pass over a pack."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack = pack
        self.depths = send(pack.depths, device)
        self.used = False
        self.wanted: Tensor | None = None  # the only positions whose last states will be read, if that is known
        self._ends = send(pack.ends, device)
        self._deepest = int(pack.depths.max())
        self._is_shallow = device.type == "cpu" and pack.depths.mean() < SHALLOW
        self._block_masks: dict[tuple[Window | None, bool], BlockMasks] = {}
        self._tiles: dict[tuple[Window | None, int], list[Tile]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.used = True
        window = layer.window if layer.window and layer.window.size <= self._deepest else None
        return self._attend(query, key, value, layer, window)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer, window: Window | None) -> Tensor:
        fused = layer.is_plain
        if self._is_shallow and fused and query.dtype == torch.bfloat16 and not layer.dropout:
            if (kind := (window, query.shape[1] // key.shape[1])) not in self._tiles:
                self._tiles[kind] = list(self._tiled(*kind))
            return attend_explicitly(query, key, value, layer.scale, self._tiles[kind])
        if (window, fused) not in self._block_masks:
            self._block_masks[window, fused] = self._masks_for(window, fused, query.dtype)
        masks = self._block_masks[window, fused]
        # One gather and one split, because the backward pass of each slice would fill a whole pack with zeros.
        sizes = [0 if block.recomputed else len(block.keys) for block in masks.blocks]
        keys, values = (states.index_select(0, masks.kept_keys).split(sizes) for states in (key, value))
        queries = query.split([len(block.queries) for block in masks.blocks])
        outputs = []
        for block, q, k, v in zip(masks.blocks, queries, keys, values, strict=True):
            if block.recomputed:
                attend = partial(self._gather_and_attend, block, layer, window)
                outputs.append(checkpoint(attend, q, key, value, use_reentrant=False))
            elif block.causal:
                # Blank queries in the ancestors' places line the span up with the kernel's own causal rule.
                ancestors = len(k) - len(q)
                outputs.append(_fused(pad(q, (0, 0, 0, 0, ancestors, 0)), k, v, layer, None)[ancestors:])
            else:
                outputs.append(_fused(q, k, v, layer, masks.biases[block.queries]))
        return torch.cat(outputs)

    def _tiled(self, window: Window | None, repeats: int) -> Iterator[Tile]:
        for start in range(0, len(self.pack), TILE):
            queries = range(start, min(start + TILE, len(self.pack)))
            block = Block(queries, self._keys(queries, window), causal=False, recomputed=False)
            bias = _bias(self._visible(block, window), torch.float32).repeat_interleave(repeats, 0)
            yield Tile(slice(queries.start, queries.stop), block.keys, bias)

    def _masks_for(self, window: Window | None, fused: bool, dtype: torch.dtype) -> BlockMasks:
        blocks = list(self._blocks(window, fused))
        kept = [block for block in blocks if not block.recomputed]
        biases = {b.queries: _bias(self._visible(b, window), dtype) for b in kept if not b.causal}
        return BlockMasks(blocks, torch.cat([self._ends[:0], *(block.keys for block in kept)]), biases)

    def _blocks(self, window: Window | None, fused: bool) -> Iterator[Block]:
        room = KEPT_KEYS * len(self.pack)
        for stretch, single in _merge_short(self.pack.spans()):
            # Blank queries waste at most a quarter of the work while the ancestors are the fewer.
            causal = single and fused and window is None and self.pack.depths[stretch.start] <= len(stretch)
            length = len(stretch) if causal else LONG_BLOCK
            for offset in range(0, len(stretch), length):
                queries = stretch[offset : offset + length]
                keys = self._keys(queries, window)
                recomputed = not causal and (not fused or len(keys) > room)
                room -= 0 if recomputed else len(keys)
                yield Block(queries, keys, bool(causal), recomputed)

    def _keys(self, queries: range, window: Window | None) -> Tensor:
        keys = np.concatenate([self.pack.ancestors(queries.start), np.arange(queries.start, queries.stop)])
        if window is not None:
            shallowest = self.pack.depths[queries.start : queries.stop].min()
            keys = keys[self.pack.depths[keys] > shallowest - window.size]
        return send(keys, self.depths.device)

    def _visible(self, block: Block, window: Window | None) -> Tensor:
        """[queries, keys]"""
        queries = torch.arange(block.queries.start, block.queries.stop, device=block.keys.device)[:, None]
        visible = (block.keys <= queries) & (queries < self._ends[block.keys])
        if window is not None:
            visible &= window.allows(self.depths[queries], self.depths[block.keys][None])
        return visible

    def _gather_and_attend(
        self, block: Block, layer: Layer, window: Window | None, q: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        k, v = key.index_select(0, block.keys), value.index_select(0, block.keys)
        return attend(q, k, v, layer, self._visible(block, window))


def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer, visible: Tensor | None) -> Tensor:
    """Attention over [tokens, heads, head size]. With no `visible` [queries, keys], it is causal and square."""
    if layer.is_plain:
        return _fused(q, k, v, layer, None if visible is None else _bias(visible, q.dtype))
    if visible is None:
        visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril()
    k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
    weights = layer.weights(torch.einsum("qhd,khd->hqk", q.float(), k.float()), visible)
    return torch.einsum("hqk,khd->qhd", weights.to(v.dtype), v)


def _merge_short(spans: list[range]) -> list[tuple[range, bool]]:
    """Joins neighbouring short spans. Each stretch comes with whether it is still a single span."""
    stretches = [(spans[0], True)]
    for span in spans[1:]:
        joined = range(stretches[-1][0].start, span.stop)
        if len(joined) <= SHORT_BLOCK:
            stretches[-1] = (joined, False)
        else:
            stretches.append((span, True))
    return stretches


def _bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _fused(q: Tensor, k: Tensor, v: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
    """SDPA over [tokens, heads, head size], which is causal when there is no `bias`."""
    if (size := v.shape[-1]) < q.shape[-1]:  # as in latent attention. FlashAttention needs one head size.
        return _fused(q, k, pad(v, (0, q.shape[-1] - size)), layer, bias)[..., :size]
    is_flash = bias is None and q.dtype != torch.float32 and q.shape[-1] == size <= FLASH_HEAD
    if q.is_cuda and not is_flash:
        # CUDA's other fused kernel has no grouped heads, and the fallback is quadratic in memory.
        k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
    q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in (q, k, v))
    with without_cudnn() if q.is_cuda else nullcontext():
        output = scaled_dot_product_attention(
            q, k, v, bias, layer.dropout, bias is None, scale=layer.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return output.squeeze(0).transpose(0, 1)
