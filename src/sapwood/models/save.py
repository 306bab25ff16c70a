"""Writes a model that plain transformers loads."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from sapwood.errors import first_line
from sapwood.hub.latent_record import LatentRecord
from sapwood.hub.parts import model_file
from sapwood.hub.source import source_of
from sapwood.models.adapters.adapter import Adapter
from sapwood.models.load import load_base
from sapwood.models.spare_tensors import spare_of
from sapwood.models.towers import towers_of
from sapwood.models.vision import image_processor_of
from sapwood.runtime.device import Placement
from sapwood.runtime.files import atomic
from sapwood.runtime.saved_model import set_aside_users_files, write_checksums

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SENTENCEPIECE = "tokenizer.model"


def save_model(
    model: PreTrainedModel,
    adapter: Adapter | None,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Sequence[int],
    folder: Path,
) -> None:
    """An earlier model in `folder` stays until this one is whole."""
    previous = folder.with_name(f".{folder.name}.previous")
    with atomic(folder) as draft:
        write_model(model, adapter, tokenizer, stop_ids, draft)
        write_checksums(draft)
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
    set_aside_users_files(previous, folder)
    shutil.rmtree(previous, ignore_errors=True)


def write_model(
    model: PreTrainedModel,
    adapter: Adapter | None,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Sequence[int],
    folder: Path,
) -> None:
    """Writes the weights, or only the adapter's, with the tokenizer, its template and the stop tokens."""
    if model.can_generate():
        model.generation_config = _saveable(model)
        model.generation_config.eos_token_id = list(stop_ids) or None
    try:
        if adapter:
            adapter.save(folder)
        else:
            _write_weights(model, folder)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    tokenizer.save_pretrained(folder)
    # transformers no longer saves SentencePiece's file, and Ollama's import takes a tokenizer without it for another.
    if (pieces := Path(getattr(tokenizer, "vocab_file", None) or "")).name == SENTENCEPIECE and pieces.is_file():
        shutil.copyfile(pieces, folder / SENTENCEPIECE)
    _copy_processor(model, folder)


def _write_weights(model: PreTrainedModel, folder: Path) -> None:
    architectures = model.config.architectures
    with holding(_unrounded_towers(model)):
        model.save_pretrained(folder)
    model.config.architectures = architectures  # saving renames a new classifier, and later checkpoints record it
    spare_of(model).add_to(folder)


@contextmanager
def holding(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Within the block, each weight holds the values that come with it, which may be of another type."""
    with ExitStack() as stack:
        for weight, other in values:
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = other
        yield


def _unrounded_towers(model: PreTrainedModel) -> Iterator[tuple[Tensor, Tensor]]:
    """A bf16 run saves float32 text weights. Its frozen towers, which have no master copy, are read again."""
    rounded = towers_of(model)
    if {weight.dtype for weight in rounded.parameters()} - {model.get_input_embeddings().weight.dtype}:
        placement = Placement(torch.device("cpu"), torch.float32, mapped=True)
        stored = load_base(source_of(model), placement, classifier=not model.can_generate())
        for weight, exact in zip(rounded.parameters(), towers_of(stored).parameters(), strict=True):
            if not weight.requires_grad:
                yield weight, exact.data.to(weight.device, torch.float32)


def _copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """A model that also takes images or sound needs these to load."""
    if image_processor := image_processor_of(model):
        image_processor.save(folder)
        return
    for name in PROCESSOR_FILES if model.config.sub_configs else ():
        if path := model_file(source_of(model), name):
            shutil.copyfile(path, folder / name)


def _saveable(model: PreTrainedModel) -> GenerationConfig:
    """transformers loads generation configs that it will not save, such as a temperature with sampling off."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        plain = GenerationConfig.from_model_config(model.config)
        if record := LatentRecord.of(model.generation_config):
            record.write(plain)
        return plain
    return model.generation_config
