"""Tensor parallelism: applies the plan in a model's own config with torch's parallel styles."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from sapwood.errors import SapwoodError


class _OnEveryHead(ParallelStyle):
    """A module such as a norm that each process applies to its own heads, so that its gradient is their sum."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def localise(module: nn.Module, arguments: Any) -> None:
            for name, weight in module._parameters.items():
                if isinstance(weight, DTensor):
                    # An instance's attribute hides a parameter, which FSDP thus still finds in its place.
                    vars(module)[name] = weight.to_local(grad_placements=[Partial()])

        def restore(module: nn.Module, arguments: Any, output: Tensor) -> None:
            for name in module._parameters:
                vars(module).pop(name, None)

        for name, weight in list(module.named_parameters(recurse=False)):
            spread = distribute_tensor(weight.data, device_mesh, [Replicate()], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(spread, weight.requires_grad))
        module.register_forward_pre_hook(localise)
        module.register_forward_hook(restore, always_call=True)
        return module


STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "replicated_with_grad_allreduce": _OnEveryHead,
}


def check_plan(config: PreTrainedConfig, degree: int) -> None:
    """`config` is the text model's."""
    plan = _plan(config)
    unknown = sorted(set(plan.values()) - STYLES.keys())
    if unknown or not plan:
        fault = f"its plan needs '{unknown[0]}', which Sapwood lacks" if unknown else "its config has no plan for that"
        raise SapwoodError(f"parallel.tensor cannot split a {config.model_type}: {fault}. Use parallel.shard.")
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(size := getattr(config, key, None), int) and size % degree:
            raise SapwoodError(
                f"parallel.tensor={degree} does not divide the model's {key} of {size}. "
                "Choose a degree that does, or use parallel.shard."
            )


def split_layer(layer: nn.Module, name: str, config: PreTrainedConfig, mesh: DeviceMesh, *, has_adapter: bool) -> None:
    for path, module in list(layer.named_modules(prefix=name)):
        for pattern, style in _plan(config).items():
            if fnmatch(path, pattern):
                base = _split_lora(module, path, style, mesh) if has_adapter else module
                parallelize_module(base, mesh, STYLES[style](), src_data_rank=None)  # each has read the same files


def _split_lora(module: Any, path: str, style: str, mesh: DeviceMesh) -> nn.Module:
    """Makes any LoRA on `module` follow the split of the frozen layer under it, which it returns.

    Each process keeps both factors whole, multiplies with its part of one, and ends with the whole gradient of both.
    Only vectors of the LoRA's rank, and that factor's gradient, pass between them.
    """
    base, factors = getattr(module, "base_layer", module), [getattr(module, key, {}) for key in ("lora_A", "lora_B")]
    splittable = {each.weight for group in factors for each in group.values()}
    for name, weight in module.named_parameters(path):
        if weight.requires_grad and weight not in splittable:
            raise SapwoodError(f"parallel.tensor splits a plain LoRA, and this one trains {name}. Use parallel.shard.")
    if style in ("colwise", "rowwise"):
        for factor in factors[style == "colwise"].values():
            vars(factor)["forward"] = partial(_own_outputs if style == "colwise" else _own_inputs, factor, mesh)
    return base


def _own_outputs(factor: nn.Linear, mesh: DeviceMesh, inputs: Tensor) -> Tensor:
    shared = DTensor.from_local(inputs, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return linear(shared, _own_part(factor.weight, 0, mesh).to(inputs.dtype))


def _own_inputs(factor: nn.Linear, mesh: DeviceMesh, inputs: Tensor) -> Tensor:
    outputs = linear(inputs, _own_part(factor.weight, 1, mesh).to(inputs.dtype))
    return DTensor.from_local(outputs, mesh, [Partial()]).full_tensor()


def _own_part(weight: Tensor, axis: int, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(weight, mesh, [Replicate()]).redistribute(placements=[Shard(axis)]).to_local()


def _plan(config: PreTrainedConfig) -> dict[str, str]:
    """The embeddings are left whole, since the head reads them in chunks."""
    return {path: style for path, style in (config.base_model_tp_plan or {}).items() if path.startswith("layers.")}
