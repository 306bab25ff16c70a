"""A model whose weights are shared out among processes, with FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.distributed.state import ParallelState
from sapwood.distributed.tensor_parallel import split_layer
from sapwood.errors import SapwoodError
from sapwood.hub.parts import load_config
from sapwood.hub.source import Model, resolve
from sapwood.runtime.device import Placement

Result = TypeVar("Result")


def loading_placement(model: Model, placement: Placement, processes: ParallelState, *, has_adapter: bool) -> Placement:
    """Where to load a model that is to run at `placement`. One that will be sharded stays off the device."""
    if not processes.splits_weights:
        return placement
    source, config = resolve(model), load_config(model)
    is_quantized = source.settings.quantization or getattr(config, "quantization_config", None)
    # peft gives an adapter's weights the type of the base, so that must be the run's already.
    if is_quantized or ((has_adapter or source.adapter) and config.dtype != placement.dtype):
        return replace(placement, device=torch.device("cpu"))
    return replace(placement, mapped=True)


class _Root(nn.Module):
    """Owns all that is outside the layers. A whole pack is one call, however many chunks its head takes."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class FSDPModel:
    """Shards `model` in place, a layer at a time, so that no process ever holds the whole of it.

    A `full` model is trained through float32 shards, which are cast as they are gathered. Of any other, only
    the frozen weights are sharded: an adapter is small, and stays whole in each process.
    """

    def __init__(self, model: PreTrainedModel, placement: Placement, processes: ParallelState, *, full: bool) -> None:
        self.dtype, self._device, self._is_full = placement.dtype, placement.device, full
        self.is_unsharded = self._is_running = False
        settings, width = processes.settings, processes.shard_size
        mesh = processes.mesh(
            replica=processes.world_size // width // settings.tensor, shard=width, tensor=settings.tensor
        )
        decoder = model.get_decoder()
        layers = {name: each for name, each in decoder.named_modules() if isinstance(each, GradientCheckpointingLayer)}
        if not layers:
            raise SapwoodError(f"{model.name_or_path} marks no layers to shard. Set parallel.shard=1.")
        self._optional = _optional_names(model)
        self._root: Any = _Root(model)
        self._units: list[Any] = [*layers.values(), self._root]
        self._keeps = settings.keep_gathered
        kept = set() if full else {weight for weight in model.parameters() if weight.requires_grad}
        precision = MixedPrecisionPolicy(self.dtype if full else None, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(self._device.type == "cuda") if settings.offload else OffloadPolicy()
        for name, unit in zip([*layers, None], self._units, strict=True):
            kept |= self._take_in_4bit(unit)
            self._take_in(unit, kept)
            if name is not None and settings.tensor > 1:
                split_layer(unit, name, decoder.config, mesh["tensor"], has_adapter=bool(kept))
            fully_shard(
                unit,
                mesh=mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"],
                reshard_after_forward=name is not None and not self._keeps,
                mp_policy=precision,
                # The embeddings stay on the device, which is how transformers tells where a model runs.
                offload_policy=OffloadPolicy() if name is None else offload,
                ignored_params=kept,
            )
        # By default a layer prefetches whatever ran before it, which after sampling differs among the processes.
        for earlier, later in zip([self._root, *self._units], self._units, strict=False):
            later.set_modules_to_backward_prefetch([earlier])
        self._root(lambda: None)  # FSDP takes the first module that it sees run for the root
        self.release()

    def _take_in_4bit(self, unit: nn.Module) -> set[nn.Parameter]:
        """FSDP gathers floats of one type, so packed bytes are viewed as those. Returns the weights that cannot be.

        Their scales stay whole in the layer, where bitsandbytes looks for them when a weight has none.
        """
        odd = set()
        for layer in cast("Iterator[Any]", unit.modules()):
            if not (scales := getattr(layer._parameters.get("weight"), "quant_state", None)):
                continue
            scales.to(self._device)
            packed = layer.weight.data.flatten().view(torch.uint8)
            fits = len(packed) % self.dtype.itemsize == 0
            layer.quant_state, layer.quant_storage = scales, self.dtype if fits else torch.uint8
            layer.weight = nn.Parameter(packed.view(layer.quant_storage)[:, None], requires_grad=False)
            if not fits:
                odd.add(layer.weight)
        return odd

    def _take_in(self, unit: nn.Module, kept: set[nn.Parameter]) -> None:
        """Until now the unit's weights were in the CPU's memory, or only mapped from their files."""
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                dtype = torch.float32 if self._is_full else weight.dtype if weight in kept else self.dtype
                weight.data = weight.data.to(self._device, dtype)

    def forward(self, run: Callable[[], Result]) -> Result:
        if self._is_running or self.is_unsharded:
            return run()

        results = []  # kept from FSDP, which has nothing to gather for them: the root's weights stay until backward

        def run_with_every_gradient() -> None:
            self._fill_gradients(self._optional)
            results.append(run())

        self._is_running = True
        try:
            self._root(run_with_every_gradient)
        finally:
            self._is_running = False
        return results[0]

    def _fill_gradients(self, names: set[str] | None) -> None:
        """FSDP reduces only the gradients that exist, so each process must have the same ones."""
        if self._is_full and torch.is_grad_enabled() and names != set():
            for name, weight in self._root.model.named_parameters():
                if weight.requires_grad and weight.grad is None and (names is None or name in names):
                    weight.grad = torch.zeros_like(weight)

    def is_optional(self, name: str) -> bool:
        """Whether a pack may leave this weight unused, as text leaves a vision encoder. Its gradient is then zeros."""
        return name in self._optional

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gathers every weight once. Gradients that are made within the block are reduced when it ends."""
        if self.is_unsharded:
            yield
            return
        self._hold(True)
        for unit in self._units:
            unit.unshard()
        try:
            self._fill_gradients(None)
            yield
        except BaseException:
            self._hold(False)
            self.release()
            raise
        self._hold(False)
        if self._is_full and torch.is_grad_enabled():
            # FSDP reduces what is left over at the end of any backward pass.
            self._root(lambda: torch.ones((), device=self._device, requires_grad=True).clone()).backward()
        self.release()

    def _hold(self, unsharded: bool) -> None:
        self.is_unsharded = unsharded
        for unit in self._units:
            frees = not (unsharded or self._keeps or unit is self._root)
            unit.set_reshard_after_forward(frees, recurse=False)
            unit.set_reshard_after_backward(not unsharded, recurse=False)
            unit.set_requires_gradient_sync(not unsharded, recurse=False)

    def release(self) -> None:
        """Frees whatever is still gathered. The model's parameters are then the shards."""
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def collected(self, *, here: bool) -> Iterator[None]:
        """Within the block, the one process that asks for it `here` has a model that saves as an ordinary one.

        Its weights are in the CPU's memory. Under an adapter, the layers' frozen weights are left out.
        """
        self.release()
        skipped = set() if self._is_full else {module for layer in self._units[:-1] for module in layer.modules()}
        places = [
            (module, name, weight)
            for module in self._root.modules()
            for name, weight in module.named_parameters(recurse=False)
            if isinstance(weight, DTensor) and module not in skipped
        ]
        collected = {}  # by identity, so that tied weights stay tied
        for weight in dict.fromkeys(weight for _, _, weight in places):
            values = whole(weight.detach())
            collected[weight] = nn.Parameter(values.cpu(), weight.requires_grad) if here else weight
        try:
            for module, name, weight in places:
                setattr(module, name, collected[weight])
            yield
        finally:
            for module, name, weight in places:
                setattr(module, name, weight)


def _optional_names(model: PreTrainedModel) -> set[str]:
    """The weights of the model's other towers."""
    always = model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None)
    used = {weight for module in filter(None, always) for weight in module.parameters()}
    return {name for name, weight in model.named_parameters() if weight not in used}


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must ask for it."""
    return (
        cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        if isinstance(tensor, DTensor)
        else tensor
    )


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded, sharing its memory."""
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor
