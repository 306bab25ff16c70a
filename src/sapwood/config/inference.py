"""The settings of `generate` and `eval`, which read only some of a run's."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from sapwood.config.data import DataSettings, Reading, Source, Sources
from sapwood.config.load import split_arguments
from sapwood.config.model import Location
from sapwood.config.overrides import merge
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.errors import SapwoodError

logger = logging.getLogger(__name__)

HOW_A_MODEL_RUNS = frozenset({"precision", "device", "quantization", "attention", "trust_remote_code"})
"""The keys of `model` that still apply when another model takes its place."""
RANDOM_MODEL = "<random>"  # which `doctor` makes where no model is named

Keys = Mapping[str, frozenset[str] | None]
"""Sections, each with some of its keys, or with None for all of them."""

RENDERING_KEYS = frozenset(
    {"template", "template_options", "system", "allow_control_tokens", "style", "max_length"}
    | {"image_tokens", "allow_image_urls"}
)
_ROWS = RENDERING_KEYS | {*Reading.model_fields, "train", "limit", "skip_malformed", "workers", "cache"}
_RUNNING = frozenset({"seed", "micro_batch_tokens", "packing"})
_COMMON: Keys = {
    **dict.fromkeys(("model", "format_version", "versions")),
    "adapter": frozenset({"load", "active", "merge"}),
    "rollout": RolloutSettings.GREEDY_KEYS | RolloutSettings.SAMPLING_KEYS | {"repetition_penalty"},
}
_GENERATE: Keys = {**_COMMON, **dict.fromkeys(("prompt", "image", "system")), "data": _ROWS, "train": _RUNNING}
_EVAL: Keys = {
    **_COMMON,
    **dict.fromkeys(("reward", "eval")),
    "method": frozenset({"name"}),
    "data": _ROWS | {"eval", "eval_fraction", "truncation"},
    "train": _RUNNING | {"head_chunk_tokens"},
}


class OptionalRows(DataSettings):
    train: Sources = ()

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not self.train:
            self.refuse_changed(*sorted(_ROWS - RENDERING_KEYS), because="no rows are given as data=FILE")
        return self


class InferenceConfig(Config):
    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.rollout.temperature == 0:
            self.rollout.refuse_changed("top_k", "top_p", because="rollout.temperature=0 takes the likeliest token")
        return self


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class GenerateConfig(InferenceConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    data: OptionalRows = OptionalRows()
    prompt: str | None = None
    """The text to answer, taken as typed. With no prompt and no `data`, standard input is read."""
    image: Annotated[tuple[Location, ...], BeforeValidator(_several)] = ()
    """An image file, or a list of them, for the prompt or a chat's first turn. `<image>` may mark each one's place."""
    system: str | None = None
    """A system message, taken as typed, for each prompt that has none of its own."""

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if self.prompt is not None and self.data.train:
            raise ValueError("prompt and data both say what to answer. Keep one of them")
        if self.image and self.data.train:
            raise ValueError("image goes with one prompt. Give each row of data its images in a column, or remove data")
        if self.prompt == "":
            raise ValueError("prompt is empty. Give it text, or remove it to read standard input")
        if any(source.times or source.rows for source in self.data.train):
            raise ValueError("sapwood generate answers each row once. Remove times and rows, or set data.limit")
        return self


class EvalConfig(InferenceConfig):
    @model_validator(mode="after")
    def _completions_are_read(self) -> Self:
        if not self.judges_completions and (keys := sorted(self.rollout.model_fields_set)):
            raise ValueError(f"rollout.{keys[0]} would have no effect. Remove it, or set a reward or eval.metrics")
        return self


def generate_config(arguments: Sequence[str]) -> GenerateConfig:
    """A prompt and a system message are taken as typed."""
    is_text = [argument.startswith(("prompt=", "system=")) for argument in arguments]
    texts = dict(argument.split("=", 1) for argument, flag in zip(arguments, is_text, strict=True) if flag)
    file, overrides = split_arguments([a for a, flag in zip(arguments, is_text, strict=True) if not flag])
    return generate_config_of(file, [*overrides, texts])


def generate_config_of(file: dict[str, Any], overrides: Sequence[Mapping[str, Any]]) -> GenerateConfig:
    if "method" in file:
        # A run's limit was chosen for its rows, and need not leave room for a completion.
        rows = (RENDERING_KEYS if any("prompt" in each for each in (file, *overrides)) else _ROWS) - {"max_length"}
        file = from_run(file, overrides, {**_GENERATE, "data": rows, "rollout": RolloutSettings.GREEDY_KEYS})
        if (sources := file.get("data", {}).get("train")) is not None:
            file["data"]["train"] = _unmixed(sources)
    settings = reduce(merge, overrides, merge({}, file))
    return GenerateConfig(**checked(settings, _GENERATE, "sapwood generate"))


def doctor_config(arguments: Sequence[str]) -> GenerateConfig:
    file, overrides = split_arguments(arguments)
    settings = reduce(merge, [file, *overrides], {"model": {"name": RANDOM_MODEL}})
    keys = frozenset({"name", "precision", "device"})
    if _name(settings, "model") != RANDOM_MODEL:
        keys |= {"revision", "quantization", "trust_remote_code", "config_overrides"}
    return GenerateConfig(**checked(settings, {"model": keys, "train": frozenset({"compile"})}, "sapwood doctor"))


def eval_config(arguments: Sequence[str]) -> EvalConfig:
    return eval_config_of(*split_arguments(arguments))


def eval_config_of(file: dict[str, Any], overrides: Sequence[Mapping[str, Any]]) -> EvalConfig:
    settings = reduce(merge, overrides, merge({}, file))
    if "method" in file:
        section = settings.get("eval")
        generates = settings.get("reward") or (isinstance(section, dict) and section.get("metrics"))
        file = from_run(
            file, overrides, {**_EVAL, "rollout": RolloutSettings.GREEDY_KEYS if generates else frozenset()}
        )
        settings = reduce(merge, overrides, file)
    if _name(settings, "method") == "latent_sft":  # a model makes its own latents, so no stage's layout applies
        settings["method"] = "sft"
    data = settings.get("data")
    if isinstance(data, dict) and "train" not in data and data.get("eval") is not None:
        settings["data"] = {**data, "train": data["eval"], "eval": None}
    return EvalConfig(**checked(settings, _EVAL, "sapwood eval"))


def _unmixed(sources: Any) -> Any:
    if isinstance(sources, list | tuple):
        return [_unmixed(source) for source in sources]
    if isinstance(sources, Source):
        return sources.model_copy(update={"times": None, "rows": None})
    is_source = isinstance(sources, dict) and "path" in sources  # and not a row
    return {k: v for k, v in sources.items() if k not in ("times", "rows")} if is_source else sources


def _name(settings: Mapping[str, Any], section: str) -> str:
    values = settings.get(section)
    return str(values.get("name") if isinstance(values, dict) else values)


def _unread(settings: Mapping[str, Any], keys: Keys) -> Iterator[str]:
    """The keys of a run that are set and not among `keys`. An unknown key is left for `Config` to explain."""
    known = set(Config.known_keys(_name(settings, "method")))
    for section, values in settings.items():
        if section not in keys:
            yield from known & {section}
        elif (read := keys[section]) is not None and isinstance(values, dict):
            yield from (f"{section}.{key}" for key in values if key not in read and f"{section}.{key}" in known)


def from_run(file: Mapping[str, Any], overrides: Sequence[Mapping[str, Any]], keys: Keys) -> dict[str, Any]:
    """A training run's settings, without those that only training reads, or that describe a model since replaced."""
    own = merge({}, file)
    if _name(reduce(merge, overrides, own), "model") != _name(own, "model"):
        keys = {**keys, "model": HOW_A_MODEL_RUNS, "adapter": frozenset()}
    elif output := file.get("output"):
        logger.warning("This is the model that the run starts from. For the trained one, add model=%s.", output)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in own.items()}
    for unread in list(_unread(settings, keys)):
        section, _, key = unread.partition(".")
        del (settings[section] if key else settings)[key or section]
    if not (isinstance(adapter := settings.get("adapter"), dict) and adapter.get("load")):
        settings.pop("adapter", None)  # a new adapter changes nothing until it is trained
    return settings


def checked(settings: dict[str, Any], keys: Keys, reader: str) -> dict[str, Any]:
    for key in _unread(settings, keys):
        raise SapwoodError(f"{reader} would ignore {key}. Remove it.")
    return settings
