"""Post-training for language models, on trees of tokens."""

__version__ = "0.1.0"
