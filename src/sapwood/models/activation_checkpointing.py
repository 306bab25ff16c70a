"""Activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.errors import SapwoodError
from sapwood.runtime.device import without_cudnn


def layers_of(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Makes each layer run again in the backward pass, in place of keeping its activations.

    transformers' own switch acts only in training mode, which would also turn dropout on. torch's hooks
    allow only one backward pass, and latent training takes two.
    """
    layers = layers_of(model)
    if not layers:
        raise SapwoodError(f"{model.name_or_path} marks no layers to recompute. Remove train.activation_checkpointing.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)

    def run(*given: Any) -> Any:
        with without_cudnn():  # both passes must take the same kernel
            return forward(*given, **options)

    return checkpoint(run, *arguments, use_reentrant=False)
