"""Loads weights, and tells one set of weights from another."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from sapwood.errors import SapwoodError
from sapwood.runtime.device import Placement
from sapwood.runtime.files import digest
from sapwood.runtime.hub import load_config, loading, locate

logger = logging.getLogger(__name__)

# Config keys that say where a model came from or how it generates, and cannot change a score.
INCIDENTAL_KEYS = {
    "_name_or_path",
    "transformers_version",
    "use_cache",
    "dtype",
    "eos_token_id",
    "bos_token_id",
}


def load_language_model(name: str, placement: Placement) -> PreTrainedModel:
    if is_classifier(name):
        raise SapwoodError(f"The model {name} is a classifier. Name a language model, or use it as `reward`.")
    model, missing = _load(AutoModelForCausalLM, name, placement)
    _refuse_missing(name, missing)
    return model


def load_classifier(name: str, placement: Placement) -> PreTrainedModel:
    """A model with one output for each sequence. On a language model, that output is a new head at zero."""
    trained = is_classifier(name)
    if trained and (outputs := load_config(name).num_labels) != 1:
        raise SapwoodError(f"The classifier {name} has {outputs} outputs. Name one with a single score.")
    model, missing = _load(AutoModelForSequenceClassification, name, placement, num_labels=1)
    if not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise SapwoodError(f"The model {name} does not score a text from its last token. Name a decoder model.")
    if not trained:
        for key in missing & {"score.weight", "score.bias"}:
            torch.nn.init.zeros_(model.get_parameter(key))
            missing.remove(key)
    _refuse_missing(name, missing)
    return model


def is_classifier(name: str) -> bool:
    return any(kind.endswith("ForSequenceClassification") for kind in load_config(name).architectures or ())


def _load(auto: Any, name: str, placement: Placement, **options: object) -> tuple[PreTrainedModel, set[str]]:
    config = load_config(name)
    if type(config) not in auto._model_mapping:
        needed = "causal language model" if auto is AutoModelForCausalLM else "sequence classifier"
        raise SapwoodError(f"transformers has no {needed} for {name}, a {config.model_type}. Name another model.")
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft-capping
    with loading("weights", name):
        model, report = auto.from_pretrained(
            locate(name), dtype=placement.dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    if getattr(model, "is_quantized", False):
        raise SapwoodError(f"The model {name} is quantised, so it cannot be trained. Name its full-precision form.")
    if model.config.model_type != config.model_type:
        logger.warning("Only the text model of %s is loaded, so what is saved will lack its other parts.", name)
    return model.to(placement.device).eval(), set(report["missing_keys"])


def _refuse_missing(name: str, missing: set[str]) -> None:
    if missing:
        raise SapwoodError(
            f"The files of the model {name} lack {len(missing)} of its weights, such as {min(missing)}, "
            "which would be left random. Check that its config and its weights belong together."
        )


@dataclass(frozen=True)
class Fingerprint:
    weights: str  # their values alone, which outlast a change of device or of library version
    scores: str  # all that decides the model's scores: also its config and the kind of device


def fingerprint(model: PreTrainedModel) -> Fingerprint:
    contents = (t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in model.state_dict().values())
    weights = digest(*(digest(content.numpy()) for content in contents))
    return Fingerprint(weights, digest(weights, json.dumps(architecture(model), sort_keys=True), model.device.type))


def architecture(model: PreTrainedModel) -> dict[str, Any]:
    """The model's config as JSON, less the keys that cannot change a score."""
    config = json.loads(json.dumps(model.config.to_dict(), default=str))
    return {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}
