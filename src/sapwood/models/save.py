"""Writes a model that plain transformers loads."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from sapwood.errors import first_line
from sapwood.runtime.files import atomic


def save_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int], folder: Path
) -> None:
    """Saves weights, tokenizer, template and stop tokens. An earlier model there stays until this one is whole."""
    if model.can_generate():
        model.generation_config = _saveable(model)
        model.generation_config.eos_token_id = list(stop_ids) or None
    previous = folder.with_name(f".{folder.name}.previous")
    with atomic(folder) as draft:
        try:
            model.save_pretrained(draft)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        tokenizer.save_pretrained(draft)
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
    shutil.rmtree(previous, ignore_errors=True)


def _saveable(model: PreTrainedModel) -> GenerationConfig:
    """transformers loads generation configs that it will not save, such as a temperature with sampling off."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        return GenerationConfig.from_model_config(model.config)
    return model.generation_config
