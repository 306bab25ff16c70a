"""Lays settings over each other: short forms, dotted keys and nested sections."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

from sapwood.config.section import Section
from sapwood.errors import SapwoodError

DEEPEST = 50  # levels of settings
SHORT_FORMS = {"method": "name", "model": "name", "data": "train", "reward": "name", "adapter": "type", "push": "repo"}
INNER_SHORT_FORMS = {
    ("model", "quantization"): "type",
    ("data", "image_tokens"): "each",
    ("method", "teacher_image_tokens"): "each",
    ("method", "teacher_quantization"): "type",
    ("eval", "judge"): "model",
}


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` laid over `base`, key by key. A short form changes only the field that it stands for."""
    return _laid_over(undotted(base), undotted(overrides))


def _laid_over(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    under, over = _expand(base), _expand(overrides)
    for several, keys in permutations((under.get("reward"), over.get("reward"))):
        if isinstance(several, list | tuple) and several and isinstance(keys, dict) and keys and "name" not in keys:
            key = next(iter(keys))
            raise SapwoodError(
                f"reward.{key} does not say which of the {len(several)} rewards it is for. "
                f'Give each its own, as in "reward=[{{name: A, {key}: ...}}, {{name: B}}]".'
            )
    return deep_merge(under, over)


def undotted(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """`settings` with each key such as `train.steps`, at the top or within a section, laid over the others."""
    plain: dict[str, Any] = {}
    dotted: list[tuple[str, Any]] = []
    for key, value in settings.items():
        if "." in str(key):
            dotted.append((str(key), value))
        elif type(value) is dict and key != "versions":
            dotted += [(f"{key}.{name}", inner) for name, inner in value.items() if "." in str(name)]
            plain[str(key)] = {name: inner for name, inner in value.items() if "." not in str(name)}
        else:
            plain[str(key)] = value
    for key, value in dotted:
        plain = _laid_over(plain, nested(key, value))
    return plain


def nested(key: str, value: Any) -> dict[str, Any]:
    """The settings that give the dotted `key` this value."""
    first, *rest = key.split(".")
    if len(rest) >= DEEPEST:
        raise SapwoodError(f"The key {key[:40]}... is nested more than {DEEPEST} deep. Check its dots.")
    for part in reversed(rest):
        value = {part: value}
    return {first: value}


def _expand(settings: Mapping[str, Any]) -> dict[str, Any]:
    expanded = dict(settings)
    if isinstance(rewards := expanded.get("reward"), list | tuple) and len(rewards) == 1:
        expanded["reward"] = rewards[0]  # as a run saves it, where `reward.timeout=5` should still reach it
    for key, field in SHORT_FORMS.items():
        value = expanded.get(key)
        several_rewards = key == "reward" and isinstance(value, list | tuple)
        if not (isinstance(value, dict | Section | None) or several_rewards):
            expanded[key] = {field: value}
    for (section, key), field in INNER_SHORT_FORMS.items():
        if isinstance(values := expanded.get(section), dict) and isinstance(values.get(key), str | int):
            expanded[section] = {**values, key: {field: values[key]}}
    return expanded


def deep_merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        under = base.get(key)
        under = explicit(under) if isinstance(under, Section) else under
        merged[key] = (
            deep_merge(under, value) if isinstance(value, dict) and isinstance(under, dict) and value else value
        )
    return merged


def explicit(section: Section) -> dict[str, Any]:
    """The settings that the user gave, with no defaults, as `Config` takes them."""
    values = {name: getattr(section, name) for name in section.model_fields_set}
    return {name: explicit(value) if isinstance(value, Section) else value for name, value in values.items()}
