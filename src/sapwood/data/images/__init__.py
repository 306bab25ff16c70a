"""Reads images, and turns them into a vision-language model's tokens and inputs."""

from sapwood.data.images.imager import Imager

__all__ = ["Imager"]
