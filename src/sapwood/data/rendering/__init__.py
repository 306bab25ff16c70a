"""Turns records into trees of tokens, through the model's chat template."""

from sapwood.data.rendering.limits import Rendered
from sapwood.data.rendering.renderer import Renderer

__all__ = ["Rendered", "Renderer"]
