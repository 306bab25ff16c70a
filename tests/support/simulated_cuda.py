"""A device that says it is CUDA, and computes on the CPU.

    with cuda() as card:                # a real GPU if there is one; `simulated_cuda` never is
        model.to("cuda")
        with card.counted() as counts:
            ...
        assert not counts.reads and counts.calls["_varlen_attn"] == 2

Its tensors are ordinary ones whose storage is on a list. A function mode answers for them as CUDA would, and a
dispatch mode lists what is made of them, refuses to mix them with the host's, counts, and records CUDA graphs.
It has no generator, autocast or NCCL of its own, and other threads do not see it.
"""

import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

from sapwood.engine.attention import varlen
from sapwood.runtime.imports import import_bitsandbytes
from tests.support.simulated_flash import simulated_flash

CUDA = torch.device("cuda", 0)
# The host needs a value, or the size of a result.
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
READS |= {"bincount", "allclose"}
METADATA = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.requires_grad.__get__, Tensor.size}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Counts:
    calls: Counter = field(default_factory=Counter)  # of kernels on the device, by name. A graph's replay is one.
    reads: list[str] = field(default_factory=list)  # where the host waited for a value
    uploads: list[str] = field(default_factory=list)  # where it waited for a copy to the device, as `send` does not


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _caller():
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    outside = (f for f in frames if f.f_code.co_filename != __file__ and "/torch/" not in f.f_code.co_filename)
    frame = next(outside, frames[-1])  # a real GPU's backward pass has a thread of its own
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@cache
def _about(operator):
    """Its name, and the places and names of the arguments that it writes."""
    arguments = enumerate(operator._schema.arguments)
    return operator._opname, [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(operator, arguments, options):
    return list(_tensors(arguments[i] if i < len(arguments) else options.get(name) for i, name in _about(operator)[1]))


class Card(TorchDispatchMode):
    """Counts what a real GPU does."""

    is_simulated = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled under it, and the guard costs more than a small kernel

    def __init__(self):
        super().__init__()
        self._counts = []

    @contextmanager
    def counted(self):
        self._counts.append(counts := Counts())
        try:
            with nullcontext() if self.is_simulated or len(self._counts) > 1 else self:
                yield counts
        finally:
            self._counts.pop()

    def holds(self, tensor):
        return tensor.is_cuda

    def note(self, kind):
        for counts in self._counts:
            getattr(counts, kind).append(_caller())

    def count(self, name):
        for counts in self._counts:
            counts.calls[name] += 1

    def observe(self, operator, arguments, options):
        """Of an operator that has a tensor on the device."""
        name = _about(operator)[0]
        if not operator.is_view:
            self.count(name)
        if name in READS or (operator is torch.ops.aten.repeat_interleave.Tensor and "output_size" not in options):
            self.note("reads")
        elif name in INDEXING:
            indices = list(_tensors(arguments[1]))
            is_fill = name != "index" and len(indices) == 1 and not arguments[2].ndim and not self.holds(arguments[2])
            if any(index.dtype == torch.bool and self.holds(index) for index in indices) and not is_fill:
                self.note("reads")
            if not all(map(self.holds, indices)):
                self.note("uploads")
        elif name == "copy_" and self.holds(arguments[0]) != self.holds(arguments[1]):
            self.copied(self.holds(arguments[0]), arguments[2:] == (True,))

    def copied(self, to_device, non_blocking):
        if not (to_device and non_blocking):
            self.note("uploads" if to_device else "reads")

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options := options or {}))
        if operator is torch.ops.aten._to_copy.default and result.is_cuda != arguments[0].is_cuda:
            self.copied(result.is_cuda, options.get("non_blocking"))
        elif any(map(self.holds, _tensors([arguments, result]))):
            self.observe(operator, arguments, options)
        return result


class SimulatedCard(Card):
    is_simulated = True

    def __init__(self, memory):
        super().__init__()
        self.memory, self.allocated, self.peak = memory, 0, 0  # in bytes. A kernel's own workspace does not count.
        self._storages = {}
        self.target = None  # whether the call in progress has named the device, or the host
        self.given = None  # that call's arguments. There is none in the backward pass of a built-in operator.
        self.graph = None  # that is being captured

    def holds(self, tensor):
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()._cdata in self._storages

    def take(self, tensor):
        if tensor.is_sparse:
            self.take(tensor._indices())
            self.take(tensor._values())
        elif (storage := tensor.untyped_storage())._cdata not in self._storages and not tensor.is_meta:
            if self.allocated + (size := storage.nbytes()) > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self._storages[storage._cdata] = weakref.ref(storage, partial(self._free, storage._cdata, size))
            self.allocated += size
            self.peak = max(self.peak, self.allocated)

    def _free(self, key, size, reference):
        del self._storages[key]
        self.allocated -= size

    def note(self, kind):
        if self.graph is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        super().note(kind)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            options, target = options or {}, self.target
            if getattr(options.get("device"), "type", None) == "cuda":
                options, target = options | {"device": torch.device("cpu")}, True
            tensors = list(_tensors([arguments, tuple(options.values())]))
            on_host = [tensor for tensor in tensors if not self.holds(tensor)]
            is_here = len(on_host) < len(tensors)
            if is_here and on_host and target is None:
                self._check_mixing(operator, arguments, options, on_host)
            if not tensors and target is None:  # what an operator makes for itself goes with its arguments
                target = self.given is None or any(map(self.holds, _tensors(self.given)))
            if not (is_here or target):
                return operator(*arguments, **options)
            if is_here or not tensors:
                self.observe(operator, arguments, options)
            written = _written(operator, arguments, options)
            if self.graph is not None:
                self.graph.before += [(tensor, tensor.detach().clone()) for tensor in written]
            result = operator(*arguments, **options)
            if target is not False and not (written or operator.is_view):
                for tensor in _tensors([result]):
                    self.take(tensor)
            if self.graph is not None and not operator.is_view:
                self.graph.steps.append((operator, arguments, options, None if written else result))
            return result

    def _check_mixing(self, operator, arguments, options, on_host):
        name = _about(operator)[0]
        if name == "copy_":
            return
        allowed = list(_tensors(arguments[1])) if name in INDEXING else []
        needed = [
            *_written(operator, arguments, options),
            *(tensor for tensor in on_host if tensor.ndim or name in ("cat", "stack")),
        ]
        if any(not self.holds(tensor) and all(tensor is not each for each in allowed) for tensor in needed):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu, in {name}")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, card, to_device):
        ctx.card, ctx.to_device = card, to_device
        with torch._C.DisableTorchFunction(), _aimed(card, to_device):
            return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.card, not ctx.to_device), None, None


@contextmanager
def _aimed(card, target):
    before, card.target = card.target, target
    try:
        yield
    finally:
        card.target = before


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Answers(TorchFunctionMode):
    """What Python sees of a tensor's place, and how it moves one."""

    def __init__(self, card):
        super().__init__()
        self.card, holds = card, card.holds
        self._own = {
            Tensor.device.__get__: lambda tensor: CUDA if holds(tensor) else tensor.device,
            Tensor.is_cuda.__get__: holds,
            Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not holds(tensor),
            Tensor.get_device: lambda tensor: 0 if holds(tensor) else -1,
            Tensor.to: self._to,
            Tensor.cuda: lambda tensor, device=None, **options: self._to(tensor, CUDA, **options),
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.type_as: self._to,
            Tensor.pin_memory: self._pinned,
            Tensor.record_stream: lambda tensor, stream: None,
            Tensor.numpy: lambda tensor, force=False: (
                self._to(tensor, "cpu") if force else self._on_host(tensor)
            ).numpy(force=force),
            Tensor.__array__: lambda tensor, *rest: self._on_host(tensor).__array__(*rest),
            Tensor.tolist: lambda tensor: self._to(tensor.detach(), "cpu").tolist(),
            Tensor.__deepcopy__: lambda tensor, memo: tensor.detach().clone().requires_grad_(tensor.requires_grad),
            torch.histc: lambda tensor, **options: torch.histc(tensor.float(), **options).to(tensor.dtype),
            Tensor.new_tensor: self._new_tensor,
            **{each: partial(self._from_data, each) for each in (torch.tensor, torch.as_tensor, torch.asarray)},
        }

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in METADATA:
            return function(*arguments, **options or {})
        card, options = self.card, options or {}
        before, card.given = card.given, [arguments, tuple(options.values())]
        try:
            if own := self._own.get(function):
                return own(*arguments, **options)
            if function is torch.nn.functional.scaled_dot_product_attention and card.holds(arguments[0]):
                card.count("sdpa" if _has_fused_kernel(*arguments, **options) else "quadratic_sdpa")
                if torch.backends.cuda.cudnn_sdp_enabled():
                    card.count("sdpa_that_may_take_cudnn")
            if options.get("pin_memory"):
                options = options | {"pin_memory": False}
            if (device := options.get("device")) is None:
                return function(*arguments, **options)
            with _aimed(card, _is_cuda(device)):
                return function(*arguments, **options | ({"device": "cpu"} if _is_cuda(device) else {}))
        finally:
            card.given = before

    def _on_host(self, tensor):
        if self.card.holds(tensor):
            raise TypeError("can't convert or pin a cuda:0 tensor. Use Tensor.cpu() to copy it to host memory first.")
        return tensor

    def _pinned(self, tensor):
        """The copy keeps the strides, so an expanded tensor is refused."""
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(self._on_host(tensor))

    def _to(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], Tensor) and self.card.holds(arguments[0]):
            device = CUDA
        if device is None or device.type == "meta" or tensor.is_meta:
            return tensor.to(device, dtype, copy=copy)
        if (to_device := _is_cuda(device)) == self.card.holds(tensor):
            return tensor.to(dtype=dtype, copy=copy)
        self.card.copied(to_device, non_blocking)
        return _Move.apply(tensor.to(dtype=dtype), self.card, to_device)

    def _new_tensor(self, tensor, data, dtype=None, device=None):
        own = CUDA if self.card.holds(tensor) else "cpu"
        return self._from_data(torch.tensor, data, dtype or tensor.dtype, device=device or own)

    def _from_data(self, make, data, dtype=None, device=None, *, pin_memory=False, requires_grad=None, **options):
        if not isinstance(data, Tensor) and any(map(self.card.holds, _tensors([data]))):
            self.card.note("reads")
        tensor = make(data, dtype=dtype, **options)
        tensor = tensor if device is None else self._to(tensor, device)
        return tensor.requires_grad_() if requires_grad else tensor


def _has_fused_kernel(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Whether CUDA's SDPA would take FlashAttention or the memory-efficient kernel, as in torch's sdp_utils.cpp."""
    is_square = not is_causal or q.shape[-2] == k.shape[-2]
    flash = q.dtype.itemsize == 2 and attn_mask is None and is_square and q.shape[-1] == v.shape[-1] <= 256
    is_aligned = all(each.shape[-1] * each.dtype.itemsize % 16 == 0 for each in (q, v))
    return q.ndim == 4 and (flash or (q.shape[1] == k.shape[1] and is_aligned))


class _Graph:
    """Replays the kernels of its capture on the same memory, with whatever Python values they had then."""

    def __init__(self, card):
        self._card, self.steps, self.before = card, [], []

    @contextmanager
    def capture(self, *_, **__):
        self._card.graph = self
        try:
            yield
        finally:
            self._card.graph = None
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
                while self.before:  # a capture runs nothing
                    Tensor.copy_(*self.before.pop())

    def replay(self):
        self._card.count("graph")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
            for operator, arguments, options, kept in self.steps:
                for old, new in zip(_tensors([kept]), _tensors([operator(*arguments, **options)]), strict=False):
                    old.copy_(new)

    def pool(self):
        return (0, 0)

    def reset(self):
        self.steps = []


class _Idle:
    """A stream, an event or a device's context. The work is always done already."""

    def __init__(self, *_, **__):
        pass

    __enter__ = __exit__ = wait_stream = wait_event = wait = record = synchronize = __init__

    def query(self):
        return True


def _module(card):
    """What `torch.cuda` says."""
    properties = {"name": "Simulated", "major": 9, "minor": 0, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
    answers = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda: "Simulated",
        "get_device_capability": lambda: (9, 0),
        "get_device_properties": lambda: SimpleNamespace(**properties, total_memory=card.memory),
        "mem_get_info": lambda: (card.memory - card.allocated, card.memory),
        "memory_allocated": lambda: card.allocated,
        "memory_reserved": lambda: card.allocated,
        "max_memory_allocated": lambda: card.peak,
        "reset_peak_memory_stats": lambda: setattr(card, "peak", card.allocated),
        "synchronize": lambda: card.note("reads"),
        "is_current_stream_capturing": lambda: card.graph is not None,
        "graph_pool_handle": lambda: (0, 0),
        "CUDAGraph": lambda: _Graph(card),
        "get_rng_state": torch.get_rng_state,
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all"], lambda: None),
        **dict.fromkeys(["set_rng_state", "set_sync_debug_mode"], lambda: None),
        "get_sync_debug_mode": lambda: 0,
    }
    module = {name: partial(lambda answer, *_, **__: answer(), answer) for name, answer in answers.items()}
    return (
        module
        | dict.fromkeys(["Stream", "Event", "stream", "current_stream", "device"], _Idle)
        | {"graph": _Graph.capture}
    )


@contextmanager
def simulated_cuda(*, memory=1 << 30, float32_flash=False, torch_2_11=False):
    """Past `memory` bytes it raises `torch.OutOfMemoryError`. The other options are those of `simulated_flash`."""
    import_bitsandbytes()  # peft imports it late, and it picks its kernels then, for good
    card, run_backward = SimulatedCard(memory), torch.autograd._engine_run_backward
    answers = _Answers(card)

    def backward(*arguments, **options):  # torch lifts a function mode for the length of a call that it handles
        with answers, patch.object(card, "given", None):
            return run_backward(*arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(simulated_flash(float32=float32_flash, torch_2_11=torch_2_11))
        if float32_flash:
            stack.enter_context(patch.object(varlen, "DTYPES", (*varlen.DTYPES, torch.float32)))
        stack.enter_context(patch.multiple(torch.cuda, **_module(card)))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        # A saved tensor's device would be asked for now within such a call, and now outside one.
        stack.enter_context(patch.dict(_allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape}))
        stack.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.enter_context(answers)
        yield stack.enter_context(card)


def cuda(**options):
    """A real GPU if there is one, and else `simulated_cuda(**options)`. Mark the test `gpu`."""
    return nullcontext(Card()) if torch.cuda.is_available() else simulated_cuda(**options)
