"""Gradients over several processes. Sharded ones have been averaged by FSDP as they were made."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from sapwood.models.shards import local


def average(weights: Sequence[Tensor]) -> None:
    """Averages the gradients of weights that each process holds whole. One that no process has stays absent."""
    present = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    dist.all_reduce(present)
    gradients = []
    for weight, holders in zip(weights, present.tolist(), strict=True):
        if holders:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            gradients.append(weight.grad.div_(dist.get_world_size()))
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
        work.wait()


def sharded_norms(weights: Sequence[DTensor]) -> list[float]:
    """The norm of each weight's whole gradient, which is 0 where it has none."""
    device = weights[0].device_mesh.device_type
    squares = torch.zeros(len(weights), dtype=torch.float64, device=device)
    for index, weight in enumerate(weights):
        if weight.grad is not None:
            sizes = zip(weight.device_mesh.shape, weight.placements, strict=True)
            parts = math.prod(size for size, placement in sizes if not placement.is_replicate())
            squares[index] = local(weight.grad).norm().double().square() * parts / dist.get_world_size()
    if dist.get_world_size() > 1:
        dist.all_reduce(squares)
    return squares.sqrt().tolist()
