"""Writes a model that plain transformers loads."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from sapwood.errors import first_line
from sapwood.runtime.files import atomic

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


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
        _copy_processor(model, draft)
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
    shutil.rmtree(previous, ignore_errors=True)


def _copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """A model that also takes images or sound needs these to load."""
    for name in PROCESSOR_FILES if model.config.sub_configs else ():
        with suppress(OSError):  # no model has them all
            shutil.copyfile(cached_file(model.name_or_path, name), folder / name)


def _saveable(model: PreTrainedModel) -> GenerationConfig:
    """transformers loads generation configs that it will not save, such as a temperature with sampling off."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        return GenerationConfig.from_model_config(model.config)
    return model.generation_config
