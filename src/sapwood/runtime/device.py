"""Picks the device and the compute type."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sapwood.config.model import ModelSettings
from sapwood.errors import SapwoodError


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    spread: bool = False  # the layers are shared among all GPUs, and `device` is the first
    mapped: bool = False  # the weights stay in their files, as stored, until each process takes its shards

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"


def place(settings: ModelSettings) -> Placement:
    if settings.device in ("cuda", "spread") and not torch.cuda.is_available():
        raise SapwoodError(f"model.device is {settings.device}, but torch finds no CUDA device. Set model.device=cpu.")
    device = torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:
        device = _own_gpu(int(os.environ["LOCAL_RANK"]))
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and has_bf16(device))
    return Placement(device, torch.bfloat16 if bf16 else torch.float32, settings.device == "spread")


def _own_gpu(local_rank: int) -> torch.device:
    if local_rank >= (count := torch.cuda.device_count()):
        raise SapwoodError(f"This node has more processes than its {count} GPUs. Lower torchrun's --nproc-per-node.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. An ordinary copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.as_tensor(values)
    is_upload = device.type == "cuda" and tensor.is_cpu
    return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)


def without_cudnn() -> AbstractContextManager[object]:
    """On Hopper, attention would otherwise go to cuDNN, which builds a plan for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
