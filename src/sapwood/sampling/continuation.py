"""Attention for new tokens that go on from cached pages, as an episode's next turn does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.attention import varlen
from sapwood.engine.attention.blocks import LONG_BLOCK, attend
from sapwood.engine.attention.interface import Layer
from sapwood.runtime.device import send
from sapwood.sampling.kv_cache import KVCache
from sapwood.trees.packing import Indices


@dataclass(frozen=True)
class Continuation:
    queries: range  # of the pass. They are the row's last tokens.
    length: int  # of the whole row
    pages: Indices


class ContinuationAttention:
    """The `Attention` of one pass. Each layer's new keys and values must be in the cache before it is called."""

    def __init__(self, cache: KVCache, rows: Sequence[Continuation], *, has_varlen: bool) -> None:
        self._cache, self._rows, self._has_varlen = cache, rows, has_varlen
        self._calls: dict[tuple[object, ...], list[varlen.Call]] = {}
        self._index = -1  # of the layer

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self._index += 1
        is_sized = key.shape[-1] == value.shape[-1] and key.shape[-1] % 8 == 0
        if self._has_varlen and is_sized and varlen.takes(query, value, layer):
            return self._at_once(query, layer)
        return self._row_by_row(query, layer)

    def _at_once(self, query: Tensor, layer: Layer) -> Tensor:
        keys, values = (part.flatten(0, 1) for part in self._cache.layers[self._index])
        if (kind := (layer.window and layer.window.size, query.shape, keys.shape)) not in self._calls:
            size = self._cache.page_size
            places = ((row.pages[:, None] * size + np.arange(size)).ravel()[: row.length] for row in self._rows)
            paths = zip((row.queries for row in self._rows), places, strict=True)
            self._calls[kind] = varlen.plan(paths, layer.window, query, keys)
        return varlen.attend_in(self._calls[kind], query.contiguous(), keys, values, layer.scale)

    @cached_property
    def _tables(self) -> list[Tensor]:
        return [send(row.pages, self._cache.layers[0][0].device) for row in self._rows]

    def _row_by_row(self, query: Tensor, layer: Layer) -> Tensor:
        outputs, device = [], query.device
        for row, table in zip(self._rows, self._tables, strict=True):
            keys, values = (part.to(query.dtype).contiguous() for part in self._cache.gather(self._index, table))
            start = row.length - len(row.queries)
            for queries in query[row.queries.start : row.queries.stop].split(LONG_BLOCK):
                stop = start + len(queries)
                first = max(0, start - layer.window.size) if layer.window else 0
                seen, own = torch.arange(first, stop, device=device), torch.arange(start, stop, device=device)
                visible = seen <= own[:, None]
                if layer.window:
                    visible &= layer.window.allows(own[:, None], seen[None])
                outputs.append(attend(queries, keys[first:stop], values[first:stop], layer, visible))
                start = stop
        return torch.cat(outputs)
