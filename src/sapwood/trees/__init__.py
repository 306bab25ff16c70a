"""Trees of tokens and the packs that they run in. Nothing here knows a tokenizer or a model."""
