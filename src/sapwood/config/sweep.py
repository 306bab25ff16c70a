"""Turns lists of values into one run's settings for each combination.

`sweep.KEY=[a, b]` sweeps any setting. `KEY=[a, b]` does too, where a list cannot be the setting's own value.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from sapwood.config.fields import takes_one_value
from sapwood.config.load import split_arguments
from sapwood.config.overrides import DEEPEST, SHORT_FORMS, merge, nested
from sapwood.config.rewards import callable_name
from sapwood.config.root import Config
from sapwood.errors import SapwoodError

MOST_COMBINATIONS = 256
SWEEP_FILE = "sweep.json"  # marks a sweep's folder, and gives each run's values
LONGEST_LABEL = 40  # characters of one value in a folder's name
LONGEST_NAME = 200  # file systems allow 255

Axes = dict[str, Sequence[Any]]  # the values of each swept key


@dataclass(frozen=True)
class Combination:
    name: str  # of its folder. It depends only on its own values, so a sweep can be given more of them.
    values: Mapping[str, str]  # as text
    config: Config


def settings_with_sweep(arguments: Sequence[str]) -> dict[str, Any]:
    """The settings of a command line, with whatever it sweeps under `sweep`."""
    file, overrides = split_arguments(arguments)
    settings, axes = split_axes([file, *overrides])
    return settings | {"sweep": axes}


def split_axes(layers: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Axes]:
    """The settings that are not swept, merged, and those that are. A later layer's single value ends a sweep."""
    axes: Axes = {}
    return reduce(merge, [_without_axes(layer, "", axes) for layer in layers], {}), axes


def _without_axes(settings: Mapping[Any, Any], prefix: str, axes: Axes) -> dict[Any, Any]:
    rest = {}
    # Within a layer, `sweep` has the last word.
    for name, value in sorted(settings.items(), key=lambda item: str(item[0]).partition(".")[0] == "sweep"):
        key = f"{prefix}{name}"
        if type(value) is dict and value and key.count(".") < DEEPEST:
            if inner := _without_axes(value, f"{key}.", axes):
                rest[name] = inner
        elif key == "sweep" and value in (None, {}):
            continue
        elif key.partition(".")[0] == "sweep" or (_is_list(value) and takes_one_value(key)):
            key = key.removeprefix("sweep.")
            _forget(key, value, axes)
            axes[key] = _checked(key, value)
        else:
            _forget(key, value, axes)
            rest[name] = value
    return rest


def _is_list(value: Any) -> bool:
    """Of values that a file could hold. `model=[model, tokenizer]` is one value."""
    plain = str | float | int | dict | os.PathLike | None
    return isinstance(value, list | tuple) and all(isinstance(each, plain) for each in value)


def _forget(key: str, value: Any, axes: Axes) -> None:
    """Removes the axes that `key=value` overrides."""
    for other in list(axes):
        if _short(other) == _short(key) or (value is None and other.startswith(f"{key}.")):
            del axes[other]


def _short(key: str) -> str:
    section, _, field = key.partition(".")
    return section if SHORT_FORMS.get(section) == field else key


def _checked(key: str, values: Any) -> Sequence[Any]:
    if key == "output":
        raise SapwoodError("output cannot be swept. Name one folder, and each run gets its own inside it.")
    if key.partition(".")[0] == "push":
        raise SapwoodError(f"{key} cannot be swept. Remove push, and export the best run with --push.")
    if key == "sweep":
        raise SapwoodError("sweep needs a setting and its values, such as sweep.train.learning_rate=[1e-5,1e-4].")
    if not (isinstance(values, list | tuple) and values):
        raise SapwoodError(f"The sweep of {key} needs a list of values, such as sweep.{key}=[A,B], not {values!r:.60}.")
    return values


def combinations(settings: Mapping[str, Any], axes: Axes) -> list[Combination]:
    """In the order of the lists, with the last varying fastest. Each one's settings are checked."""
    if (size := math.prod(map(len, axes.values()))) > MOST_COMBINATIONS:
        raise SapwoodError(
            f"The sweep of {', '.join(axes)} has {size:,} combinations, and the most is {MOST_COMBINATIONS}. "
            "Give fewer values, or split it into several sweeps."
        )
    found: dict[str, Combination] = {}
    titles = _titles(list(axes))
    for picks in product(*(zip(values, _labels(values), strict=True) for values in axes.values())):
        chosen = dict(zip(axes, picks, strict=True))
        # `adapter=[null,lora] adapter.r=[8,16]` is three runs, since with no adapter there is no rank.
        off = tuple(f"{key}." for key, (value, _) in chosen.items() if value is None)
        keys = sorted(key for key in chosen if not key.startswith(off))
        name = _within(LONGEST_NAME, "+".join(f"{titles[key]}={chosen[key][1]}" for key in keys))
        try:
            config = Config(**reduce(merge, [nested(key, chosen[key][0]) for key in keys], settings))
        except SapwoodError as error:
            raise SapwoodError(f"In the sweep's run {name}: {error}") from None
        found[name] = Combination(name, {key: _text(chosen[key][0])[:300] for key in keys}, config)
    return list(found.values())


def _titles(keys: Sequence[str]) -> dict[str, str]:
    """Each key's last part, where that tells it from the others."""
    ends = [_short(key).rpartition(".")[2] for key in keys]
    return {key: _slug(end if ends.count(end) == 1 else key) for key, end in zip(keys, ends, strict=True)}


def _labels(values: Sequence[Any]) -> list[str]:
    labels = [_within(LONGEST_LABEL, _slug(_text(value))) or "none" for value in values]
    folded = [label.casefold() for label in labels]  # as some file systems see them
    return [label + f"~{index + 1}" * (folded.index(folded[index]) < index) for index, label in enumerate(labels)]


def _text(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return str(value)
    return json.dumps(value, default=lambda each: _text(each) if isinstance(each, os.PathLike) else callable_name(each))


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", re.sub(r"^\W+(?<!-)|\W+$", "", text), flags=re.ASCII)


def _within(most: int, text: str) -> str:
    return text if len(text) <= most else f"{text[9 - most :]}-{zlib.crc32(text.encode()):08x}"
