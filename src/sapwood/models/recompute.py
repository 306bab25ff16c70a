"""Activation checkpointing."""

from torch.distributed._composable import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.errors import SapwoodError


def recompute_layers(model: PreTrainedModel) -> None:
    """Makes each layer run again in the backward pass, in place of keeping its activations.

    transformers' own switch acts only in training mode, which would also turn dropout on. torch's works
    through hooks in either mode, and leaves the parameters' names as they are.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise SapwoodError(f"{model.name_or_path} marks no layers to recompute. Remove train.activation_checkpointing.")
    for layer in layers:
        checkpoint(layer)
