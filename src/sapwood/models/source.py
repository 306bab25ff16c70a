"""Lets loaded weights say where they came from, so that their tokenizer and their processor can be found."""

from transformers import PreTrainedModel

from sapwood.runtime.origin import Model


def keep_source(model: PreTrainedModel, source: Model) -> None:
    """The model's own `name_or_path` has no revision, no adapter and no added tokens."""
    vars(model)["sapwood_source"] = source


def source_of(model: PreTrainedModel) -> Model:
    return vars(model).get("sapwood_source", model.name_or_path)
