"""Attention for one decoding step: each row's new token against its own pages. Logits are always float32."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import pad, scaled_dot_product_attention

from sapwood.engine.attention.interface import Layer, Window
from sapwood.runtime.device import without_cudnn
from sapwood.sampling.kv_cache import KVCache, LayerShape

GATHERED = 1 << 27  # the most numbers in one copy of keys


class StepAttention:
    """The `Attention` of one pass, in which row `i` is at `depths[i]` and has the pages `table[i]`."""

    name: ClassVar[str]
    page_size: ClassVar[int] = 64
    by_columns: ClassVar[bool] = False

    def __init__(self, cache: KVCache, depths: Tensor, table: Tensor) -> None:
        self._cache, self._depths, self._table = cache, depths, table
        self._places = table.gather(1, depths[:, None] // cache.page_size)[:, 0], depths % cache.page_size
        self._masks: dict[Window | None, Tensor] = {}
        self._index = -1  # of the layer

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self._index += 1
        self._cache.write(self._index, self._places, key, value)
        return self._attend(query, layer).contiguous()  # some models view it

    def _attend(self, query: Tensor, layer: Layer) -> Tensor:
        raise NotImplementedError

    def _visible(self, window: Window | None) -> Tensor:
        """[rows, keys]"""
        if window not in self._masks:
            depths = self._depths[:, None]
            keys = torch.arange(self._table.shape[1] * self._cache.page_size, device=depths.device)[None]
            self._masks[window] = (keys <= depths) & window.allows(depths, keys) if window else keys <= depths
        return self._masks[window]


@dataclass(frozen=True)
class _Tiles:
    """A tile is one query head against one page. They go by key head, row, query head and page, in that order."""

    queries: Tensor  # [tiles], each one's row and query head, as one index
    places: Tensor  # [tiles], where it lies among all tiles, with those that hold nothing visible
    keys: Tensor  # [tiles * head size], its page's columns
    key_starts: Tensor  # [all tiles], into `keys`
    values: Tensor  # [tiles * page size], its page's rows
    value_starts: Tensor  # [key heads * rows * query heads to each], into `values`
    bias: Tensor  # [rows, 1, keys]


class InPlaceAttention(StepAttention):
    """For a CPU, where a copy of the pages would cost as much as attention does.

    Logits are a weighted sum of a page's columns, and the output is one of its rows. `embedding_bag` forms such sums
    where the pages lie. A group's rows are neighbours, so their prompt's pages come from memory once.
    """

    name, by_columns = "pages in place", True

    def __init__(self, cache: KVCache, depths: Tensor, table: Tensor) -> None:
        super().__init__(cache, depths, table)
        self._tiles: dict[tuple[object, ...], _Tiles] = {}

    def _attend(self, query: Tensor, layer: Layer) -> Tensor:
        (rows, heads, size), shape, page = query.shape, self._cache.shapes[self._index], self._cache.page_size
        if (kind := (layer.window, heads, shape.heads, size)) not in self._tiles:
            self._tiles[kind] = self._tiled(layer.window, shape, heads // shape.heads)
        tiles, (keys, values) = self._tiles[kind], self._cache.layers[self._index]
        queries = query.reshape(-1, size).float().mul(layer.scale if layer.is_plain else 1.0)
        columns = keys.permute(0, 2, 3, 1).view(-1, page)
        logits = _weighted_sums(columns, tiles.keys, tiles.key_starts, queries.index_select(0, tiles.queries))
        logits = logits.view(shape.heads, rows, heads // shape.heads, -1)
        if layer.is_plain:
            weights = logits.add_(tiles.bias).softmax(-1)
        else:
            by_row = logits.transpose(0, 1).reshape(rows, heads, 1, -1)
            weights = layer.weights(by_row, self._visible(layer.window)[:, None, None])
            weights = weights.unflatten(1, (shape.heads, -1)).transpose(0, 1)
        weights = weights.reshape(-1, page).index_select(0, tiles.places).to(values.dtype)
        outputs = _weighted_sums(
            values.transpose(1, 2).view(-1, shape.value_size), tiles.values, tiles.value_starts, weights
        )
        return outputs.view(shape.heads, rows, -1).transpose(0, 1).reshape(rows, heads, -1)

    def _tiled(self, window: Window | None, shape: LayerShape, repeats: int) -> _Tiles:
        visible, page, (rows, width) = self._visible(window), self._cache.page_size, self._table.shape
        is_read = visible.view(1, rows, 1, width, page).any(-1).expand(shape.heads, rows, repeats, width)
        head, row, repeat, column = is_read.nonzero().unbind(1)
        blocks = (self._table[row, column] * shape.heads + head).int()[:, None]
        is_read = is_read.flatten().int()
        before = is_read.cumsum(0, dtype=torch.int32) - is_read
        return _Tiles(
            (row * shape.heads + head) * repeats + repeat,
            is_read.nonzero()[:, 0],
            (blocks * shape.key_size + torch.arange(shape.key_size, dtype=torch.int32)).flatten(),
            before * shape.key_size,
            (blocks * page + torch.arange(page, dtype=torch.int32)).flatten(),
            before[::width] * page,
            torch.where(visible, 0.0, -torch.inf)[:, None],
        )


def _weighted_sums(vectors: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(vectors, indices, starts, per_sample_weights=weights.view(-1))[0]


class GatheredAttention(StepAttention):
    """Copies each row's pages, in shapes that depend only on the table's. It serves any layer on any device."""

    name = "gathered pages"

    def _attend(self, query: Tensor, layer: Layer) -> Tensor:
        shape, visible = self._cache.shapes[self._index], self._visible(layer.window)[:, None, None]
        rows = max(1, GATHERED // (visible.shape[-1] * shape.heads * shape.key_size))
        parts = zip(query.split(rows), self._table.split(rows), visible.split(rows), strict=True)
        return torch.cat([self._attend_rows(*part, layer) for part in parts])

    def _attend_rows(self, query: Tensor, table: Tensor, visible: Tensor, layer: Layer) -> Tensor:
        keys, values = (part.transpose(1, 2) for part in self._cache.gather(self._index, table))
        # The query heads of one key head stand in the place of tokens, so that its keys are not repeated.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        if layer.is_plain:
            with without_cudnn():
                return scaled_dot_product_attention(grouped, keys, values, visible, scale=layer.scale).flatten(1, 2)
        logits = grouped.float() @ keys.float().mT
        weights = layer.weights(logits.flatten(1, 2)[:, :, None], visible)
        return (weights.reshape(logits.shape).to(values.dtype) @ values).flatten(1, 2)


class VarlenAttention(GatheredAttention):
    """One call of FlashAttention, which reads the pages through their table. A layer that it cannot do is gathered."""

    name, page_size = "varlen_attn on pages", 256  # FlashAttention 2 takes no smaller page

    @staticmethod
    def serves(shape: LayerShape) -> bool:
        is_sized = shape.key_size == shape.value_size <= 256 and shape.key_size % 8 == 0
        has_pages = "block_table" in inspect.signature(varlen.varlen_attn).parameters  # from torch 2.12
        return has_pages and is_sized and shape.slides and shape.dtype != torch.float32

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        lengths = (self._depths + 1).int()
        rows = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        return rows, pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), lengths, self._table.int().contiguous()

    def _attend(self, query: Tensor, layer: Layer) -> Tensor:
        if not (layer.is_plain and self.serves(self._cache.shapes[self._index])):
            return super()._attend(query, layer)
        (keys, values), (rows, starts, lengths, table) = self._cache.layers[self._index], self._layout
        output = varlen.varlen_attn(
            query.contiguous(),
            keys,
            values,
            rows,
            starts,
            1,
            table.shape[1] * self._cache.page_size,
            scale=layer.scale,
            window_size=(layer.window.size - 1, 0) if layer.window else (-1, -1),
            enable_gqa=query.shape[1] != keys.shape[2],
            seqused_k=lengths,
            block_table=table,
            # Left to choose, it splits long rows, and then can leave all outputs but the first unwritten (torch 2.13).
            num_splits=1,
        )
        assert isinstance(output, Tensor)
        return output
