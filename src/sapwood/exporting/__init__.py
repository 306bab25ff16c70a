"""Writes a standalone model, checks it against the trained one, and on request pushes it to the Hub."""

from sapwood.exporting.export import export

__all__ = ["export"]
