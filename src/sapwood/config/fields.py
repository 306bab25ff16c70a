"""What the settings' own fields say of a key: the values that it takes, its default and its meaning."""

import json
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from sapwood.config.data import InMemory
from sapwood.config.methods import METHODS, MethodSettings
from sapwood.config.root import Config
from sapwood.config.section import Section


def kinds_at(key: str) -> list[Any]:
    """The types that a dotted key's value may have, under any method. An unknown key has none."""
    kinds: list[Any] = [Config]
    for name in key.split("."):
        kinds = [inner for kind in kinds for inner in _within(kind, name)]
    return kinds


def takes_one_value(key: str) -> bool:
    """Whether the key is known, and a list can never be its value."""
    kinds = kinds_at(key)
    kinds += [inner for kind in kinds if getattr(kind, "short_form", None) for inner in _within(kind, kind.short_form)]
    return bool(kinds) and not any(kind in (Any, InMemory) or get_origin(kind) in (tuple, list) for kind in kinds)


def fields_of(kind: Any) -> dict[str, FieldInfo]:
    """Of a section, or of those in a list of sections, by their keys. Any other type has none."""
    if get_origin(kind) is tuple:
        return fields_of(get_args(kind)[0])
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
        return {field.alias or key: field for key, field in kind.model_fields.items()}
    return {}


def default_of(field: FieldInfo) -> str | None:
    """As YAML. None for a key that is required."""
    value = field.get_default(call_default_factory=True)
    return None if field.is_required() else json.dumps(value, default=lambda section: {}).replace('"', "") or '""'


def meaning_of(field: FieldInfo) -> str:
    """One paragraph, which ends with any choices."""
    literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    meaning = " ".join((field.description or "").split())
    return meaning + f" One of {', '.join(choices)}." * any(choice not in meaning for choice in choices)


def _within(kind: Any, name: str) -> list[Any]:
    if get_origin(kind) is dict:
        return _members(get_args(kind)[1])
    field = fields_of(kind).get(name)
    return _members(field.annotation) if field else []


def _members(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _members(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [member for each in get_args(kind) for member in _members(each)]
    return list(METHODS.values()) if kind is MethodSettings else [kind]
