"""An image for checks. It needs no processor, and is a few tokens, since even one real tile would slow every start."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from sapwood.trees.tree import Image

PLACE = 3  # the tokens of text before it
CONTRAST = 0.1  # harsher noise is so unlike a picture that a model amplifies the least rounding in it


@dataclass(frozen=True)
class SampleImage:
    """Noise, in the shapes that a family's processor gives. It stands in for that processor too."""

    tensors: Mapping[str, Tensor]
    rows: int
    columns: int
    patch_id: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "SampleImage":
        vision, generator = config.vision_config, torch.Generator().manual_seed(0)
        if merged := getattr(vision, "spatial_merge_size", None):
            grid = torch.tensor([[1, 2 * merged, 4 * merged]])
            width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
            pixels = CONTRAST * torch.randn(int(grid.prod()), width, generator=generator)
            return cls({"pixel_values": pixels, "image_grid_thw": grid}, 2, 4, config.image_token_id)
        side = 2 * config.scale_factor * vision.patch_size
        pixels = CONTRAST * torch.randn(1, 1, vision.num_channels, side, side, generator=generator)
        return cls({"pixel_values": pixels}, 2, 2, config.image_token_id)

    @property
    def image(self) -> Image:
        return Image(PLACE, PLACE + self.rows * self.columns, "sample", b"", (0, 0))

    def among(self, text: Tensor) -> dict[str, Tensor]:
        """The arguments of a model's own forward pass over the ids `text` [tokens] with this image among them."""
        patches = text.new_full((self.rows * self.columns,), self.patch_id)
        ids = torch.cat([text[:PLACE], patches, text[PLACE:]])[None]
        kinds = {"mm_token_type_ids": (ids == self.patch_id).int()} if "image_grid_thw" in self.tensors else {}
        return {"input_ids": ids, **kinds, **self.tensors}

    def inputs(self, image: Image) -> Mapping[str, Tensor]:
        return self.tensors

    def grid(self, image: Image) -> tuple[int, int]:
        return self.rows, self.columns
