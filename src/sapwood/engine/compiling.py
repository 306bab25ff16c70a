"""Runs a model's layers through torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


def compile_layers(layers: list[nn.Module], activation_budget: float) -> None:
    """Layers of a kind share their code, for packs of any length. Attention over packs stays outside it."""
    for layer in layers:
        compiled = torch.compile(layer.forward, dynamic=True)
        layer.forward = partial(_forward, layer.forward, compiled, activation_budget)


def _forward(
    plain: Callable[..., Any], compiled: Callable[..., Any], budget: float, /, *given: Any, **named: Any
) -> Any:
    # Only training is compiled: sampling and scoring would each need code of their own.
    if not torch.is_grad_enabled():
        return plain(*given, **named)
    # A donated buffer would forbid a second backward pass, which latent training makes.
    with torch._functorch.config.patch(activation_memory_budget=budget, donated_buffer=False):
        return compiled(*given, **named)
