"""The settings of `generate` and `eval`, which read only some of a run's."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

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
_READING = Reading.model_fields.keys() - {"score_threshold"}  # `teacher_prompt` keeps its columns from the model
_ROWS = RENDERING_KEYS | {*_READING, "train", "limit", "skip_malformed", "workers", "cache"}
_KEPT_FROM_A_RUN = RolloutSettings.GREEDY_KEYS | RolloutSettings.EPISODE_KEYS
_RUNNING = frozenset({"seed", "micro_batch_tokens", "packing"})
_COMMON: Keys = {
    **dict.fromkeys(("model", "format_version", "versions")),
    "adapter": frozenset({"load", "active", "merge"}),
    "rollout": _KEPT_FROM_A_RUN | RolloutSettings.SAMPLING_KEYS | {"repetition_penalty"},
}
_GENERATE: Keys = {**_COMMON, **dict.fromkeys(("prompt", "image", "system")), "data": _ROWS, "train": _RUNNING}
_EVAL: Keys = {
    **_COMMON,
    **dict.fromkeys(("reward", "eval")),
    "method": frozenset({"name", "on_policy"}),
    "data": _ROWS | {"eval", "eval_fraction", "truncation", "score_threshold"},
    "train": _RUNNING | {"head_chunk_tokens"},
}
_TASKS: Keys = {
    **{section: keys for section, keys in _COMMON.items() if section != "rollout"},
    "eval": frozenset({"tasks", "fewshot", "baseline"}),
    "data": frozenset({"limit", "style", "system", "template", "template_options"}),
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


class ModelConfig(InferenceConfig):
    """Of a model that needs no rows."""

    data: OptionalRows = OptionalRows()


class SamplingConfig(InferenceConfig):
    n: int = Field(1, gt=0, le=4096)
    """The completions or episodes for each prompt. Above 1, they are sampled."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.rollout.temperature == 0:
            self.refuse_changed("n", because="rollout.temperature=0 gives the same completion each time")
        return self


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class GenerateConfig(SamplingConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    data: OptionalRows = OptionalRows()
    prompt: str | None = None
    """The text to answer, taken as typed. With no prompt and no `data`, standard input is read."""
    image: Annotated[tuple[Location, ...], BeforeValidator(_several)] = ()
    """An image file, or a list of them, for the prompt or a chat's first turn. `<image>` may mark each one's place."""
    system: str | None = None
    """A system message, taken as typed, for each prompt that has none of its own."""
    output: Location | None = None
    """A `.jsonl` file for the lines of `--json`. The same command again goes on where it stopped."""

    @property
    def streams(self) -> bool:
        """Whether a typed prompt gets one completion as it is written, and no line of samples."""
        return self.n == 1 and not (self.reward or self.output or self.rollout.has_episodes)

    @property
    def deciding(self) -> dict[str, Any]:
        """The settings that decide a prompt's samples and their scores. One that is left at its default is left out."""
        wanted: Any = {"n": True, "rollout": True, "reward": True, "train": {"seed"}, "adapter": {"active"}}
        free: Any = {"rollout": {"cache_tokens", "concurrency", "tool_timeout"}}
        free["reward"] = {"__all__": {"timeout": True, "options": {"concurrency", "url"}}}
        settings = self.model_dump(mode="json", include=wanted, exclude=free, exclude_defaults=True)
        return {key: each for key, each in settings.items() if each} | {
            "samples": self.rollout.asks_to_sample or self.n > 1
        }

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if self.prompt is not None and self.data.train:
            raise ValueError("prompt and data both say what to answer. Keep one of them")
        if self.image and self.data.train:
            raise ValueError("image goes with one prompt. Give each row of data its images in a column, or remove data")
        if self.output and not self.output.endswith(".jsonl"):
            raise ValueError("output is written as JSON Lines, so its name must end in .jsonl")
        if self.prompt == "":
            raise ValueError("prompt is empty. Give it text, or remove it to read standard input")
        if any(source.times or source.rows for source in self.data.train):
            raise ValueError("sapwood generate answers each row once. Remove times and rows, or set data.limit")
        return self


class EvalConfig(SamplingConfig):
    @property
    def kind(self) -> Literal["supervised", "latent", "pairs", "labelled", "prompts", "scored"] | None:
        return "prompts" if self.rollout.has_episodes else super().kind

    @property
    def judges_completions(self) -> bool:
        return super().judges_completions or bool(self.eval.judge) or self.rollout.has_episodes

    @property
    def counts_successes(self) -> bool:
        return (self.n > 1 or self.rollout.has_episodes) and bool(self.reward or self.rollout.may_give_rewards)

    @model_validator(mode="after")
    def _completions_are_read(self) -> Self:
        keys = [f"rollout.{key}" for key in sorted(self.rollout.model_fields_set)] + ["n"] * (self.n > 1)
        if keys and not self.judges_completions:
            raise ValueError(f"{keys[0]} would have no effect. Remove it, or set a reward or eval.metrics")
        if not self.counts_successes:
            self.eval.refuse_changed("success", because="successes are counted with a reward, for episodes or with n")
        if self.n > 1 and any(reward.options.get("compare") for reward in self.reward):
            raise ValueError(
                "With n, a judge's compare=true sets a model against itself, which always gives 0.5. "
                "Turn it off, or compare two models with eval.judge"
            )
        if self.rollout.has_episodes and "tool_calls" in self.eval.metrics:
            raise ValueError("eval.metrics=tool_calls measures one turn, and runs no tool. Remove it, or the tools")
        return self


class TaskRows(DataSettings):
    train: Sources = ()

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.style != "chat":
            self.refuse_changed("template", "template_options", because="tasks are plain text unless data.style=chat")
        return self


class TasksConfig(InferenceConfig):
    """Of `sapwood eval` on lm-eval's tasks, which bring their own rows."""

    data: TaskRows = TaskRows()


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
        file = from_run(file, overrides, {**_GENERATE, "data": rows, "rollout": _KEPT_FROM_A_RUN})
        if (sources := file.get("data", {}).get("train")) is not None:
            file["data"]["train"] = _unmixed(sources)
    settings = reduce(merge, overrides, merge({}, file))
    # A run's file has these two as well, but its own mean something else.
    return GenerateConfig(**checked(settings, {**_GENERATE, "reward": None, "output": None}, "sapwood generate"))


def doctor_config(arguments: Sequence[str]) -> ModelConfig:
    file, overrides = split_arguments(arguments)
    settings = reduce(merge, [file, *overrides], {"model": {"name": RANDOM_MODEL}})
    keys = frozenset({"name", "precision", "device"})
    if _name(settings, "model") != RANDOM_MODEL:
        keys |= {"revision", "quantization", "trust_remote_code", "config_overrides"}
    return ModelConfig(**checked(settings, {"model": keys, "train": frozenset({"compile"})}, "sapwood doctor"))


def eval_config(arguments: Sequence[str]) -> EvalConfig | TasksConfig:
    return eval_config_of(*split_arguments(arguments))


def eval_config_of(file: dict[str, Any], overrides: Sequence[Mapping[str, Any]]) -> EvalConfig | TasksConfig:
    settings = reduce(merge, overrides, merge({}, file))
    if _has(settings, "eval", "tasks"):
        if "method" in file:
            settings = reduce(
                merge,
                overrides,
                from_run(file, overrides, {**_TASKS, "data": frozenset(), "eval": frozenset({"tasks"})}),
            )
        return TasksConfig(**checked(settings, _TASKS, "sapwood eval, with eval.tasks,"))
    if "method" in file:
        generates = settings.get("reward") or _has(settings, "eval", "metrics", "judge")
        generates = generates or _has(settings, "rollout", "tools", "mcp", "environment", "agent")
        file = from_run(file, overrides, {**_EVAL, "rollout": _KEPT_FROM_A_RUN if generates else frozenset()})
        if isinstance(file.get("eval"), dict) and not _has(file, "eval", "baseline"):
            file["eval"].pop("baseline", None)  # a run lists it as null, which a user says to ask for none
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


def _has(settings: Mapping[str, Any], section: str, *keys: str) -> bool:
    values = settings.get(section)
    return isinstance(values, dict) and any(map(values.get, keys))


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
        instead = key == "rollout.group_size" and "reward" in keys
        raise SapwoodError(f"{reader} would ignore {key}. {'Set n in its place' if instead else 'Remove it'}.")
    return settings
