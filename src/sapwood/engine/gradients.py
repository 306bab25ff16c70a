"""Lets a backward pass add to a weight's float32 gradient in place, where autograd would first build a copy of it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# Each weight that allows it, with its master. None stands for itself, which as a value would never be freed.
_MASTERS = WeakIdKeyDictionary()


def accumulate_into(weight: Tensor, master: Tensor) -> None:
    """From now on the gradient of `weight` is summed in `master.grad`. A float32 weight is its own master."""
    _MASTERS[weight] = None if master is weight else master
    weight.register_post_accumulate_grad_hook(_hand_over)


def add_rows_only(table: nn.Module) -> None:
    """Makes an embedding give the gradient of just the rows that ran, if its weight is one that allows it."""
    if isinstance(table, nn.Embedding) and table.weight in _MASTERS and not table.scale_grad_by_freq:
        # Leaving out the padding's rows would make the host wait for a GPU.
        table.sparse = table.weight.is_cpu or table.padding_idx is None


def running_sum(weight: Tensor) -> Tensor | None:
    """The gradient so far of a weight that allows adding to it. It starts as zeros."""
    if weight not in _MASTERS:
        return None
    master = _master(weight)
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


def destination(weight: Tensor, node: Any) -> tuple[Tensor | None, Tensor | None]:
    """In a backward pass: what to add the gradient of `weight` to, and what to return to autograd for it.

    `node` is the weight's own in the graph. Both are None where this pass does not lead to it.
    """
    try:
        if not torch._C._will_engine_execute_node(node):
            return None, None
        total = running_sum(weight)
    except RuntimeError as error:
        if "autograd.grad" not in str(error):  # which is asking for this very weight, and must leave `.grad` alone
            raise
        total = None
    if total is not None:
        return total, None
    fresh = torch.zeros_like(weight, dtype=torch.float32)
    return fresh, fresh


def _master(weight: Tensor) -> Tensor:
    master = _MASTERS[weight]
    return weight if master is None else master


def _hand_over(weight: Tensor) -> None:
    gradient, master = weight.grad, _master(weight)
    if gradient is None or (master is weight and not gradient.is_sparse):
        return
    weight.grad = None
    if gradient.is_sparse:
        total = running_sum(weight)
        assert total is not None
        total.index_add_(0, gradient._indices()[0], gradient._values().float())
    else:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
