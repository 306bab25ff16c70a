"""Reads files, recognises row shapes, mixes sources and renders rows into trees. It needs no weights."""
