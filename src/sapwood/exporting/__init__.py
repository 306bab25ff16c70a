"""Writes a standalone model, as safetensors or GGUF, checks it against the trained one, and pushes it to the Hub."""

from sapwood.exporting.export import export

__all__ = ["export"]
