"""What a model makes of images: their features, and the positions of their tokens."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.errors import SapwoodError
from sapwood.models.adapters.adapter import is_adapted
from sapwood.models.identity import weights_key
from sapwood.models.quantize import is_quantized
from sapwood.models.vision import encoder_of, has_axes, image_processor_of, is_trained
from sapwood.runtime.caches import FeatureCache
from sapwood.runtime.device import send, without_cudnn
from sapwood.runtime.hashing import digest
from sapwood.trees.packing import Indices
from sapwood.trees.tree import Branch, Image


class Pixels(Protocol):
    def inputs(self, image: Image) -> Mapping[str, Tensor]:
        """What the model's own processor gives for this one image."""

    def grid(self, image: Image) -> tuple[int, int]:
        """The rows and columns of its tokens, where they have positions on several axes."""


class Vision:
    """A stock model's own encoder and position rule. With stand-in `pixels`, nothing is cached on disk."""

    def __init__(self, model: PreTrainedModel, pixels: Pixels | None = None) -> None:
        self._model, self._stand_in = model, pixels
        self.ahead: frozenset[str] = frozenset()
        """The types of layer in which a patch also sees the later patches of its image. The self-check finds them."""

    @cached_property
    def _encoder(self) -> nn.ModuleList:
        return encoder_of(self._model)

    @cached_property
    def _pixels(self) -> Pixels:
        pixels = self._stand_in or image_processor_of(self._model)
        assert pixels is not None, "the model is of a family that reads images"
        return pixels

    @cached_property
    def _cache(self) -> FeatureCache | None:
        """It is first needed inside a forward pass, where even sharded weights are whole and of the type that runs."""
        encoder, model = self._encoder, self._model
        if self._stand_in or any(map(is_adapted, encoder.modules())):  # an adapter's effect is not all in its weights
            return None
        # Which layer's states become the features may be said outside the encoder's own config.
        outer = {name: value for name, value in model.config.to_dict().items() if "vision" in name or "image" in name}
        config = json.dumps(outer, sort_keys=True, default=str)
        # Hashing a sharded module itself would free its weights, or pin their memory. Only a quantised one, which is
        # never sharded, has more to it than its parameters.
        copies = (nn.ParameterList([weight.detach().clone()]) for weight in encoder.parameters())
        keys = [weights_key(encoder)] if is_quantized(model) else map(weights_key, copies)
        return FeatureCache(digest(*keys, model.config.model_type, config, model.device.type))

    @property
    def has_axes(self) -> bool:
        return has_axes(self._model)

    def patches(self, branch: Branch, image: Image) -> Indices:
        """The places in `branch` that take the image's features."""
        return image.start + np.flatnonzero(branch.ids[image.start : image.stop] == self._model.config.image_token_id)

    def features(self, image: Image, count: int) -> Tensor:
        """[count, width], and wider by as much again for each layer that has features added to its output.

        Each image is encoded alone, so that its features do not depend on what shares its pack.
        """
        encoder = self._encoder
        if is_trained(encoder):
            features = self._encode(image)
        elif (cached := self._cache.get(image.key) if self._cache else None) is not None:
            features = cached
        else:
            encoder.eval()  # a frozen encoder has no dropout
            with torch.no_grad():
                features = self._encode(image)
            if self._cache:
                self._cache.put(image.key, features)
        if len(features) != count:
            raise SapwoodError(
                f"The model {self._model.name_or_path} makes {len(features)} features of an image that has {count} "
                "tokens. Use models whose processor files agree with each other and with their configs."
            )
        return features

    def _encode(self, image: Image) -> Tensor:
        encode = self._model.base_model.get_image_features
        taken = inspect.signature(encode).parameters
        inputs = {name: tensor for name, tensor in self._pixels.inputs(image).items() if name in taken}
        with without_cudnn():
            output = encode(**to_model(inputs, self._model), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([torch.cat([part.reshape(-1, part.shape[-1]) for part in _parts(x)]) for x in levels], -1)

    def positions(self, branch: Branch) -> Tensor:
        """[axes, tokens], by the model's own rule, under which text goes on from an image's largest position."""
        is_patch = torch.zeros(1, len(branch), dtype=torch.int32)
        for image in branch.images:
            is_patch[0, self.patches(branch, image)] = 1
        merged = self._model.config.vision_config.spatial_merge_size
        grids = [(1, *(merged * side for side in self._pixels.grid(image))) for image in branch.images]
        positions, _ = self._model.base_model.get_rope_index(
            torch.tensor(branch.ids, dtype=torch.long)[None],
            mm_token_type_ids=is_patch,
            image_grid_thw=torch.tensor(grids),
        )
        return positions[:, 0]


def to_model(inputs: Mapping[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """On the model's device, and with the pixels in its precision, which not every encoder sees to."""
    dtype = model.dtype
    return {name: send(x.to(dtype) if x.is_floating_point() else x, model.device) for name, x in inputs.items()}


def _parts(features: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features
