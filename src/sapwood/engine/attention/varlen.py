"""Attention over a pack as one call a layer of FlashAttention's variable-length kernel, for CUDA.

Each span of the pack is a sequence, whose keys are its ancestors' and then its own. The kernel lines its causal mask
up with the last key, which is just the rule of a tree, and a sliding window then goes by depth.
"""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import pad

from sapwood.engine.attention.blocks import FLASH_HEAD, PackAttention
from sapwood.engine.attention.interface import Layer, Window
from sapwood.runtime.device import send, without_cudnn
from sapwood.trees.packing import Indices, Pack

DTYPES = (torch.bfloat16, torch.float16)
WORKSPACE_SHARE = 1 / 16  # of the device's memory. A pack whose gathered keys would take more runs in several calls.
TILE = 128  # the backward kernel pads each sequence's queries by this many


def takes(query: Tensor, value: Tensor, layer: Layer) -> bool:
    """Whether the kernel can do what `layer` asks."""
    fits = query.is_cuda and query.dtype in DTYPES and max(query.shape[-1], value.shape[-1]) <= FLASH_HEAD
    return fits and layer.is_plain and not layer.dropout and (layer.window is None or layer.window.slides)


@dataclass(frozen=True)
class Call:
    """Consecutive spans, as the kernel takes them."""

    queries: slice  # of the pack
    keys: Tensor | None  # [keys], positions in the pack. With None, they are the whole pack as it lies.
    lengths: tuple[Tensor, Tensor, int, int]  # cu_seq_q, cu_seq_k, max_q and max_k
    window: tuple[int, int]  # how many keys a query sees before its own and after it; -1 is all

    def gathered(self, states: Tensor) -> Tensor:
        return states if self.keys is None else states.index_select(0, self.keys)


class VarlenAttention(PackAttention):
    """Layers that the kernel does not take are left to `PackAttention`."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self._calls: dict[tuple[object, ...], list[Call]] = {}

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer, window: Window | None) -> Tensor:
        if not takes(query, value, layer):
            return super()._attend(query, key, value, layer, window)
        # The kernel needs one head size, and a multiple of 8. Zeros change no product.
        size = -(-max(query.shape[-1], value.shape[-1]) // 8) * 8
        q, k, v = (_padded(states, size) for states in (query, key, value))
        if (kind := (window and window.size, q.shape, k.shape)) not in self._calls:
            self._calls[kind] = plan(self._paths(), window, q, k)
        output = attend_in(self._calls[kind], q, k, v, layer.scale)
        return output if size == value.shape[-1] else output[..., : value.shape[-1]]

    def _paths(self) -> Iterator[tuple[range, Indices]]:
        path = np.empty(0, dtype=np.int64)
        for span in self.pack.spans():
            path = np.concatenate([path[: self.pack.depths[span.start]], np.arange(span.start, span.stop)])
            yield span, path


def plan(paths: Iterable[tuple[range, Indices]], window: Window | None, q: Tensor, k: Tensor) -> list[Call]:
    """For consecutive spans of `q`, each with the places in `k` of its path from the root to its own last token."""
    left = window.size - 1 if window else -1
    # In the backward pass a key or value has a copy, a gradient, one for each query head, and one in float32.
    key_bytes = 2 * ((2 * k[0].numel() + q[0].numel()) * k.itemsize + 4 * k[0].numel())
    room = WORKSPACE_SHARE * torch.cuda.get_device_properties(q.device).total_memory
    groups: list[tuple[list[range], list[Indices]]] = []
    used = 0
    for span, path in paths:
        seen = path[max(0, len(path) - len(span) - left) :] if window else path
        needed = (len(seen) - len(span)) * key_bytes + TILE * 4 * q[0].numel()
        if not groups or used + needed > room:
            groups.append(([], []))
            used = 0
        groups[-1][0].append(span)
        groups[-1][1].append(seen)
        used += needed
    return [_call(spans, keys, left, k) for spans, keys in groups]


def _call(spans: list[range], keys: list[Indices], left: int, k: Tensor) -> Call:
    counts = np.array([[0, *map(len, spans)], [0, *map(len, keys)]])
    cu_seq_q, cu_seq_k = send(counts.cumsum(1, dtype=np.int32), k.device)
    # Given one query a sequence, the kernel takes a path that is meant for decoding.
    max_q, max_k = np.maximum(counts.max(1), 2).tolist()
    is_as_it_lies = counts[0].sum() == counts[1].sum() == len(k)
    gathered = None if is_as_it_lies else send(np.concatenate(keys), k.device)
    return Call(slice(spans[0].start, spans[-1].stop), gathered, (cu_seq_q, cu_seq_k, max_q, max_k), (left, 0))


def attend_in(calls: list[Call], q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All three have one head size, which is a multiple of 8."""
    with without_cudnn():  # the backward pass is FlashAttention's
        return _Attend.apply(q, k, v, calls, scale)


def _padded(states: Tensor, size: int) -> Tensor:
    return (states if states.shape[-1] == size else pad(states, (0, size - states.shape[-1]))).contiguous()


class _Attend(torch.autograd.Function):
    """It keeps no gathered keys for the backward pass, and there sums the gradients of a key's copies in float32."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: list[Call], scale: float) -> Tensor:
        options: dict[str, Any] = {"scale": scale, "return_aux": varlen.AuxRequest(lse=True)}
        if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:  # torch 2.11 groups heads unasked
            options["enable_gqa"] = True
        outputs, lses = [], []
        for call in calls:
            output, lse = varlen.varlen_attn(
                q[call.queries], call.gathered(k), call.gathered(v), *call.lengths, window_size=call.window, **options
            )
            outputs.append(output)
            lses.append(lse)
        output = _joined(outputs)
        ctx.calls, ctx.scale = calls, scale
        ctx.save_for_backward(q, k, v, output, *lses)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        gradient, (q, k, v, output, *lses) = gradients[0].contiguous(), ctx.saved_tensors
        rng_state = q.new_zeros(2, dtype=torch.uint64)  # only dropout would read it

        def of(call: Call, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            given = gradient[call.queries], q[call.queries], call.gathered(k), call.gathered(v), output[call.queries]
            return torch.ops.torch_attn._varlen_attn_backward(
                *given, lse, *call.lengths, call.window[0] < 0, rng_state, ctx.scale, list(call.window)
            )

        if ctx.calls[0].keys is None:
            return *of(ctx.calls[0], lses[0]), None, None
        of_q = []
        of_k, of_v = k.new_zeros(2, *k.shape, dtype=torch.float32)
        for call, lse in zip(ctx.calls, lses, strict=True):
            own_q, own_k, own_v = of(call, lse)
            of_q.append(own_q)
            of_k.index_add_(0, call.keys, own_k.float())
            of_v.index_add_(0, call.keys, own_v.float())
            del own_k, own_v  # before the next call's are made
        return _joined(of_q), of_k.to(k.dtype), of_v.to(v.dtype), None, None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
