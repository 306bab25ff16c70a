"""Settles how a run is laid over its processes, and refuses what cannot be, before any weights are read."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from sapwood.config.parallel import ParallelSettings
from sapwood.config.root import Config
from sapwood.distributed.state import ParallelState
from sapwood.distributed.tensor_parallel import check_plan
from sapwood.engine.memory import HeldMemory, device_memory
from sapwood.errors import SapwoodError
from sapwood.hub.loaded import PREFIX
from sapwood.hub.parts import load_config
from sapwood.hub.source import resolve
from sapwood.models.adapters.plan import adapter_type
from sapwood.models.skeleton import BITS, Weights, quantization_of, skeleton
from sapwood.runtime.device import Placement

STATE_SHARE = 0.6  # of a device's memory; the rest is for activations and gathered weights


def lay_out(config: Config, placement: Placement, processes: ParallelState) -> ParallelState:
    """`processes` with the degree of sharding filled in."""
    settings = config.parallel
    _check_loaded_alike(config, processes)
    check_layout(config, placement)
    shard, width = settings.shard or 1, 1
    if shard > 1:
        width = shard * settings.context
    elif settings.shard is None and processes.world_size > settings.tensor and not _obstacle(config):
        has_adapter = adapter_type(resolve(config.model), config.adapter) is not None
        needed = bytes_needed(config, _parameters(config), placement.dtype, has_adapter) / settings.tensor
        memory = min(processes.all_gather(lambda: device_memory(placement)))
        if needed > STATE_SHARE * memory or settings.keep_gathered:
            least = 1 if settings.context > 1 else 2
            shard = fewest_shards(needed / settings.context, memory, processes.dp_size, least)
            width = shard * settings.context
    if settings.keep_gathered and width == 1:
        raise SapwoodError("parallel.keep_gathered would have no effect, because nothing is sharded. Remove it.")
    return replace(processes, settings=settings.model_copy(update={"shard": shard}), shard_size=width)


def check_layout(config: Config, placement: Placement) -> None:
    """Refuses what no number of processes could run."""
    settings = config.parallel
    asked = {"tensor": settings.tensor > 1, "shard": (settings.shard or 1) > 1, "offload": settings.offload}
    asked["keep_gathered"] = settings.keep_gathered
    if (key := next(filter(asked.get, asked), None)) and (obstacle := _obstacle(config)):
        raise SapwoodError(f"{obstacle} cannot be split. Remove parallel.{key}: each process then holds it all.")
    _check_offload(config, placement)
    adapter = adapter_type(resolve(config.model), config.adapter)
    for model in filter(None, [config.model, config.teacher]):  # a teacher is split as the policy is
        _check_splitting(config, load_config(model).get_text_config(), adapter)


def _check_offload(config: Config, placement: Placement) -> None:
    if config.parallel.offload and placement.device.type == "cpu":
        raise SapwoodError("parallel.offload would have no effect, because the run is on the CPU. Remove it.")


def _obstacle(config: Config) -> str | None:
    """What cannot be split among processes, if the run has any such thing."""
    quantizations = {quantization_of(model) for model in (config.model, config.teacher) if model} - {None}
    if quantizations - {"nf4", "fp4"} or (quantizations and config.parallel.tensor > 1):
        return "Quantised weights"
    if config.train.optimizer != "adamw" and adapter_type(resolve(config.model), config.adapter) is None:
        return f"The state of {config.train.optimizer}"
    return None


def _check_loaded_alike(config: Config, processes: ParallelState) -> None:
    """A model that was given as an object is named after its weights."""
    name = Path(config.model.name).name
    if name.startswith(PREFIX) and len(set(processes.all_gather(lambda: name))) > 1:
        raise SapwoodError(
            "The processes were given different weights. Call torch.manual_seed before making the model."
        )


def _check_splitting(config: Config, text: PreTrainedConfig, adapter: str | None) -> None:
    tensor, context = config.parallel.tensor, config.parallel.context
    if tensor * context > 1 and config.method and not config.method.has_regular_passes:
        raise SapwoodError(
            f"{config.method.name} takes neither parallel.tensor nor parallel.context. Use parallel.shard."
        )
    if tensor * context > 1 and config.train.compile:
        raise SapwoodError("train.compile takes neither parallel.tensor nor parallel.context. Remove one of them.")
    if tensor > 1:
        if adapter not in (None, "lora"):
            raise SapwoodError(
                "parallel.tensor splits no adapter but a plain LoRA. Use parallel.shard or parallel.context."
            )
        check_plan(text, tensor)
    if context > 1:
        if not config.train.packing or config.model.attention:
            raise SapwoodError("parallel.context splits packs. Remove train.packing=false and model.attention.")
        if config.method and config.method.balancing_weight:
            raise SapwoodError("method.balancing_weight needs a whole pack in one process. Remove parallel.context.")
        if (heads := getattr(text, "num_attention_heads", 1)) % (context * tensor):
            raise SapwoodError(
                f"parallel.context={context} does not divide the {heads // tensor} attention heads that it would share "
                "out. Choose a degree that does."
            )


def bytes_needed(config: Config, parameters: int, dtype: torch.dtype, has_adapter: bool) -> float:
    """For one copy of every model that the method keeps. An adapter is too small to count."""
    trained, bits = 0 if has_adapter else parameters, BITS.get(quantization_of(config.model) or "", 8 * dtype.itemsize)
    weights = Weights(parameters, parameters * bits / 8, trained, trained * (dtype != torch.float32), not has_adapter)
    alone = config.model_copy(update={"parallel": ParallelSettings()})
    return sum(HeldMemory.of(alone, weights, Placement(torch.device("meta"), dtype)).parts.values())


def fewest_shards(needed: float, memory: int, shares: int, least: int = 1) -> int:
    """Fewer shards mean less traffic, and keep it within a node."""
    degrees = [degree for degree in range(least, shares + 1) if shares % degree == 0]
    return next((degree for degree in degrees if needed / degree <= STATE_SHARE * memory), shares)


def _parameters(config: Config) -> int:
    return skeleton(config.model, torch.float32).num_parameters()
