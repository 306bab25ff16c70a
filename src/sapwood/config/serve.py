"""The settings of `serve`."""

import os
from collections.abc import Sequence
from functools import reduce
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from sapwood.config.inference import RENDERING_KEYS, InferenceConfig, Keys, OptionalRows, checked, from_run
from sapwood.config.load import split_arguments
from sapwood.config.model import Location
from sapwood.config.overrides import merge
from sapwood.config.rollout import RolloutSettings
from sapwood.config.section import Section

KEY_VARIABLE = "SAPWOOD_API_KEY"  # not a setting, since settings are saved and shown

_DATA = RENDERING_KEYS - {"style"}
_OF_THE_MODEL = frozenset(key for key in RolloutSettings.GREEDY_KEYS if key.startswith("latent_"))
_SERVE: Keys = {
    **dict.fromkeys(("model", "serve", "format_version", "versions")),
    "adapter": frozenset({"load", "active", "merge"}),
    "data": _DATA,
    "rollout": RolloutSettings.GREEDY_KEYS | RolloutSettings.SAMPLING_KEYS | {"repetition_penalty"},
    "train": frozenset({"micro_batch_tokens", "head_chunk_tokens", "packing"}),
}


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ServeSettings(Section):
    host: Location = "127.0.0.1"
    """The address to listen on. Any but the loopback address needs a key in the variable `SAPWOOD_API_KEY`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 takes a free one."""
    name: Location | None = None
    """What clients call the model. By default it is `model.name`, as typed."""
    max_request_bytes: PositiveInt = 20_000_000
    """A larger request is refused with status 413."""
    max_queue: PositiveInt = 1024
    """The most completions that may be running or waiting. A request for more is refused with status 429."""
    trainable: bool = False
    """Whether a run with `rollout.server` may replace the weights, or load an adapter from this machine's disk."""


class ServeConfig(InferenceConfig):
    data: OptionalRows = OptionalRows()
    serve: ServeSettings = ServeSettings()

    @model_validator(mode="after")
    def _outsiders_need_a_key(self) -> Self:
        if not is_loopback(self.serve.host) and api_key() is None:
            raise ValueError(
                f"serve.host={self.serve.host} would let anyone on the network use the model. "
                f"Set the environment variable {KEY_VARIABLE} to a long secret, or remove serve.host"
            )
        return self


def serve_config(arguments: Sequence[str]) -> ServeConfig:
    file, overrides = split_arguments(arguments)
    if "method" in file:  # a run's limits were chosen for its rows
        file = from_run(file, overrides, {**_SERVE, "data": _DATA - {"max_length"}, "rollout": _OF_THE_MODEL})
    return ServeConfig(**checked(reduce(merge, overrides, merge({}, file)), _SERVE, "sapwood serve"))
