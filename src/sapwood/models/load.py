"""Loads weights, and tells one set of weights from another."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from sapwood.config.adapter import AdapterSettings
from sapwood.config.model import ModelSettings
from sapwood.errors import SapwoodError
from sapwood.runtime.device import Placement
from sapwood.runtime.files import digest
from sapwood.runtime.hub import load_config, loading, locate

# Config keys that say where a model came from or how it generates, and cannot change a score.
INCIDENTAL_KEYS = {
    "_name_or_path",
    "transformers_version",
    "use_cache",
    "dtype",
    "eos_token_id",
    "bos_token_id",
}


def load_language_model(
    name: str | ModelSettings, placement: Placement, adapter: AdapterSettings | None = None
) -> PreTrainedModel:
    name = name if isinstance(name, str) else name.name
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


def _load(auto: type, name: str, placement: Placement, **options: object) -> tuple[PreTrainedModel, set[str]]:
    config = load_config(name).get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft-capping
    with loading("weights", name):
        model, report = auto.from_pretrained(  # type: ignore[attr-defined]
            locate(name), dtype=placement.dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    if getattr(model, "is_quantized", False):
        raise SapwoodError(f"The model {name} is quantised, so it cannot be trained. Name its full-precision form.")
    return model.to(placement.device).eval(), set(report["missing_keys"])


def _refuse_missing(name: str, missing: set[str]) -> None:
    if missing:
        raise SapwoodError(
            f"The files of the model {name} lack {len(missing)} of its weights, such as {min(missing)}, "
            "which would be left random. Check that its config and its weights belong together."
        )


def fingerprint(model: PreTrainedModel) -> str:
    """A content key over all that decides a model's scores: its config, weights, precision and device."""
    config = {key: value for key, value in model.config.to_dict().items() if key not in INCIDENTAL_KEYS}
    parts = [json.dumps(config, sort_keys=True, default=str), model.device.type]
    for name, tensor in model.state_dict().items():
        content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        parts.append(digest(name, str(tensor.dtype), content))
    return digest(*parts)
