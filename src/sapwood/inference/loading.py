"""A model's renderer, where there are no rows to prepare."""

from sapwood.data.loading import load_renderer

__all__ = ["load_renderer"]
