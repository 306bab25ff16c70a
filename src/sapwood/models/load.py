"""Loads weights: the full model, quantised if asked, and any adapter on it."""

import errno
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from sapwood.config.adapter import AdapterSettings
from sapwood.errors import SapwoodError, first_few, is_out_of_memory
from sapwood.hub.fetch import fetch
from sapwood.hub.parts import load_config, load_generation_config, load_tokenizer, vocabulary_size
from sapwood.hub.source import ADAPTER_CONFIG, Model, ModelSource, keep_source, resolve
from sapwood.models.adapters.adapter import Adapter
from sapwood.models.adapters.plan import Training
from sapwood.models.classes import auto_class, check_class, has_scalar_head, has_text_class
from sapwood.models.quantize import is_quantized, keep_differentiable, quantization_config, warn_of_unquantized
from sapwood.models.spare_tensors import SpareTensors, keep_spare, spare_of
from sapwood.models.towers import towers_of
from sapwood.models.vision import settle_encoder
from sapwood.runtime.device import Placement
from sapwood.runtime.imports import import_bitsandbytes
from sapwood.trees.visibility import MARKUP

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel  # with the adapter inside it, if there is one
    adapter: Adapter | None


def load(
    model: Model,
    placement: Placement,
    adapter: AdapterSettings | None = None,
    *,
    classifier: bool = False,
    training: Training | None = None,
) -> Loaded:
    """A language model, or a `classifier` with one output, which on a language model is a new head at zero."""
    source = resolve(model)
    if not classifier and is_classifier(model):
        raise SapwoodError(f"The model {source.name} is a classifier. Name a language model, or use it as `reward`.")
    base = load_base(model, placement, classifier=classifier)
    for warning in spare_of(base).warnings(source.name):
        logger.warning("%s", warning)
    warn_of_unquantized(base, source)
    if source.settings.text_only and towers_of(base):
        logger.warning("model.text_only has no effect: transformers loads %s only with its towers.", source.name)
    attached = None
    if adapter or source.adapter:
        from sapwood.models.adapters.attach import attach  # and so peft, which is slow to import

        attached = attach(base, source, adapter, training)
    if training and is_quantized(base) and attached is None:
        raise SapwoodError(
            f"The model {source.name} is quantised, so only an adapter can be trained. Add adapter=lora."
        )
    if training and training.vision:
        settle_encoder(base, train=True)
    elif not training or training.spares_towers(base):
        settle_encoder(base, train=False)
    return Loaded(base, attached)


def load_language_model(model: Model, placement: Placement, adapter: AdapterSettings | None = None) -> PreTrainedModel:
    return load(model, placement, adapter).model


def load_classifier(model: Model, placement: Placement, adapter: AdapterSettings | None = None) -> PreTrainedModel:
    return load(model, placement, adapter, classifier=True).model


def is_classifier(model: Model) -> bool:
    if folder := resolve(model).adapter:
        config = fetch("adapter config", str(folder), lambda: json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        return config.get("task_type") == "SEQ_CLS"
    return has_scalar_head(load_config(model))


def load_base(model: Model, placement: Placement, *, classifier: bool, quantized: bool = True) -> PreTrainedModel:
    """The full model, with no adapter."""
    source, config = resolve(model), load_config(model)
    new_head = classifier and not has_scalar_head(config)
    if new_head:
        config.num_labels = 1
    elif classifier and config.num_labels != 1:
        raise SapwoodError(
            f"The classifier {source.name} has {config.num_labels} outputs. Name one with a single score."
        )
    auto = auto_class(config, classifier=classifier)
    if source.settings.text_only and not classifier and has_text_class(config):
        auto = AutoModelForCausalLM
    check_class(auto, config, source.name, has_own_code=source.settings.trust_remote_code)
    options, stored_quantized = _options(source, config, placement, quantized), _is_stored_quantized(config)

    def read() -> Any:
        with _memory_explained(source):
            return auto.from_pretrained(source.base.path, **options)

    base, report = fetch("weights", source.name, read)
    if misfits := sorted(report["mismatched_keys"]):
        key, stored, wanted = misfits[0]
        raise SapwoodError(
            f"Some weights of the model {source.name} do not have the shapes that its config gives them: "
            f"{first_few([misfit[0] for misfit in misfits])}. {key} is {list(stored)}, not {list(wanted)}. "
            "Check that the config, with any model.config_overrides, and the weights belong together."
        )
    if stored_quantized and not getattr(base.config, "quantization_config", None):
        # It was dequantised. Before 5.24, transformers would try to undo that as it saves.
        vars(base).pop("_weight_conversions", None)
    grows = bool(source.adapter or source.settings.special_tokens or source.settings.tokenizer)
    is_coarser = placement.mapped and base.dtype.itemsize < placement.dtype.itemsize
    if is_coarser and (grows or any(buffer.dtype == base.dtype for buffer in base.buffers())):
        # New rows and such buffers are computed, not read, and would keep the rounding of the files' type.
        return load_base(model, Placement(torch.device("cpu"), placement.dtype), classifier=classifier)
    missing = set(report["missing_keys"])
    if classifier and not isinstance(getattr(base, "score", None), torch.nn.Linear):
        raise SapwoodError(f"The model {source.name} does not score a text from its last token. Name a decoder model.")
    for key in missing & {"score.weight", "score.bias"} if new_head else ():
        torch.nn.init.zeros_(base.get_parameter(key))
        missing.remove(key)
    if missing:
        raise SapwoodError(
            f"The files of the model {source.name} lack {len(missing)} of its weights, which would be left random: "
            f"{first_few(missing)}. Check that its config and its weights belong together."
        )
    if grows:
        _fit_to_tokenizer(base, model)
    if base.can_generate() and source.adapter:
        base.generation_config = load_generation_config(source) or base.generation_config
    if base.config.model_type != config.model_type:
        logger.warning("Only the text model of %s is loaded, so what is saved will lack its other parts.", source.name)
    else:
        keep_spare(base, SpareTensors.of(base, source, report["unexpected_keys"], stored_quantized=stored_quantized))
    keep_differentiable(base)
    keep_source(base, model)
    with _memory_explained(source):
        return (base if "device_map" in options or placement.mapped else base.to(placement.device)).eval()


@contextmanager
def _memory_explained(source: ModelSource) -> Iterator[None]:
    """No setting of a pack's size helps here, and `fetch` would blame the files."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or os.strerror(errno.ENOMEM) in str(error)):  # mapping a file says the latter
            raise
        raise SapwoodError(
            f"The device ran out of memory while loading the weights of {source.name}. Free it of other programs, or "
            "set model.precision=bf16, or model.quantization=nf4 with adapter=lora. With several GPUs, train with "
            "parallel.shard, and run with model.device=spread."
        ) from error


def _is_stored_quantized(config: Any) -> bool:
    return getattr(config, "quantization_config", None) is not None


def _options(source: ModelSource, config: Any, placement: Placement, quantized: bool) -> dict[str, Any]:
    settings = source.settings
    options = source.options(source.base) | {"config": config, "dtype": placement.dtype, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # its own error names no tensor, and its report does
    if placement.mapped:
        options["dtype"] = "auto"  # a cast would make a copy of the whole model
    text = config.get_text_config()
    # SDPA has no soft-capping. With it, PaliGemma is causal only in a batch that has padding.
    needs_eager = getattr(text, "attn_logit_softcapping", None) or config.model_type == "paligemma"
    if settings.attention or needs_eager:
        options["attn_implementation"] = settings.attention or "eager"
    stored_quantized = _is_stored_quantized(config)
    if settings.quantization and stored_quantized:
        raise SapwoodError(f"The model {source.name} is quantised already. Remove model.quantization.")
    if settings.quantization or stored_quantized:
        import_bitsandbytes()  # as transformers may be about to
    if settings.quantization and quantized:
        options["quantization_config"] = quantization_config(settings.quantization, placement)
    if placement.spread or stored_quantized or "quantization_config" in options:
        options["device_map"] = "auto" if placement.spread else {"": placement.device}
    return options


@torch.no_grad()
def _fit_to_tokenizer(base: PreTrainedModel, model: Model) -> None:
    """Gives each new token the mean of the others' rows, so that it loads alike every time and disturbs little."""
    tokenizer, rows = load_tokenizer(model), base.get_input_embeddings().weight.shape[0]
    if (size := vocabulary_size(model, base.config, tokenizer) or rows) > rows:
        base.resize_token_embeddings(size, mean_resizing=False)
        for module in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
            for parameter in module.parameters():
                parameter[rows:] = parameter[:rows].float().mean(0)
    _set_markup_apart(base, resolve(model), tokenizer.get_added_vocab(), rows)
    if not base.can_generate() and resolve(model).adapter:
        # An adapter has no config of its own to say which token a classifier skips as padding.
        base.config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _set_markup_apart(base: PreTrainedModel, source: ModelSource, added: dict[str, int], rows: int) -> None:
    """Gives latent markup that is new to the model seeded rows, spread around the mean as the others are.

    A model must learn to write a block's start, and no state can rank the mean row above all the others. The spare
    rows of a padded vocabulary are no better, being all alike.
    """
    if not all(token in added for token in MARKUP):
        return
    ids = [added[token] for token in MARKUP]
    if min(ids) < rows:
        own = source.settings.model_copy(update={"special_tokens": ()})
        if own.tokenizer or not load_tokenizer(own).get_added_vocab().keys().isdisjoint(MARKUP):
            return
    generator = torch.Generator().manual_seed(0)
    modules = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    for weight in dict.fromkeys(module.weight for module in modules):
        known, noise = weight[: min(rows, *ids)].float(), torch.randn(len(ids), weight.shape[1], generator=generator)
        weight[ids] = (known.mean(0) + noise.to(weight.device) * known.std(0)).to(weight.dtype)
