"""Tells one model from another by its content."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from sapwood.distributed.fsdp import FSDPModel, whole
from sapwood.models.adapters.adapter import Adapter
from sapwood.runtime.hashing import digest

# Config keys that say where a model came from or how it generates, and cannot change a score.
INCIDENTAL_KEYS = {"_name_or_path", "transformers_version", "use_cache", "dtype", "eos_token_id", "bos_token_id"}


@dataclass(frozen=True)
class Fingerprint:
    weights: str  # their values alone, which outlast a change of device or of library version
    scores: str  # all that decides the model's scores: also its config, its adapter's and the kind of device


def fingerprint(model: PreTrainedModel, adapter: Adapter | None = None, fsdp: FSDPModel | None = None) -> Fingerprint:
    weights = weights_key(model, fsdp)
    config = json.dumps(architecture(model), sort_keys=True)
    device = "cuda, tf32" if model.device.type == "cuda" and _is_tf32() else model.device.type
    return Fingerprint(weights, digest(weights, config, adapter.describe() if adapter else "", device))


def _is_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def weights_key(module: nn.Module, fsdp: FSDPModel | None = None) -> str:
    """It is the same however the module is sharded. Every process must then ask for it."""

    def as_it_runs(weight: Tensor) -> Tensor:
        return whole(weight).to(fsdp.dtype) if fsdp and isinstance(weight, DTensor) else weight

    tensors = (tensor for weight in module.state_dict().values() for tensor in _plain_tensors(as_it_runs(weight)))
    return digest(*(digest(t.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) for t in tensors))


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its weights and the buffers that are saved with them, in order. A tied weight has its first name alone."""
    names: dict[Tensor, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def architecture(model: PreTrainedModel) -> dict[str, Any]:
    """The model's config as JSON, less the keys that cannot change a score."""
    config = json.loads(json.dumps(model.config.to_dict(), default=str))
    return {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}


def _plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """A quantised tensor's values and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    else:
        yield tensor
