"""Reads settings from YAML files and `key=value` overrides."""

import json
import logging
import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from sapwood.config.overrides import DEEPEST, merge, nested
from sapwood.config.root import Config
from sapwood.errors import SapwoodError

logger = logging.getLogger(__name__)

STATUS_FILES = ("status.json", ".status.json.copy")  # beside a run's config.yaml, of which each holds a copy
MOST_VALUES = 1_000_000
TEXT_KEYS = {"output", "data.system", "push.branch"}  # taken as typed, since 2026-12-25, 007 or [a] is text there
QUOTED = re.compile(r"""null|".*"|'.*'|\[\s*["'].*["']\s*\]""", re.DOTALL)  # but for these, of which the last is swept


class _TooLarge(yaml.MarkedYAMLError):
    pass


class Loader(yaml.SafeLoader):
    """Safe YAML, of a bounded size. It refuses a repeated key, where the last would win in silence."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # its height and its values, with aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        too_deep = _TooLarge(problem=f"it is nested more than {DEEPEST} deep", problem_mark=mark)
        if self._depth > DEEPEST:
            raise too_deep
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = [each for pair in children for each in pair] if isinstance(node, yaml.MappingNode) else children
            heights, sizes = zip((0, 1), *(self._extents[child] for child in children), strict=True)
            self._extents[node] = max(heights) + 1, sum(sizes)
        height, size = self._extents.get(node, (DEEPEST + 1, 0))  # an alias inside its own anchor has no end
        if self._depth + height > DEEPEST + 1:
            raise too_deep
        if size > MOST_VALUES:
            raise _TooLarge(problem=f"it holds more than {MOST_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-6 is text.
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def from_arguments(arguments: Sequence[str]) -> Config:
    """The settings of a command line: an optional YAML file, and then overrides."""
    file, overrides = split_arguments(arguments)
    return Config(**reduce(merge, overrides, file))


def split_arguments(arguments: Sequence[str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What a command line's file holds, and each of its overrides."""
    settings: dict[str, Any] = {}
    overrides = []
    for position, argument in enumerate(arguments):
        if position == 0 and ("=" not in argument or os.path.isfile(argument)):  # noqa: PTH113 - Path's fails on a long name
            settings = read_file(Path(argument))
        else:
            overrides.append(_parse_override(argument))
    return settings, overrides


def read_file(path: Path) -> dict[str, Any]:
    """A run's config.yaml that is damaged is read from the run's copy."""
    file = path.expanduser()
    copy = from_status(file.parent, "settings") if file.name == "config.yaml" else None
    try:
        if isinstance(copy, str) and is_damaged(file, copy):
            logger.warning("%s is damaged or missing, so the run's copy of it is used.", path)
            settings = yaml.load(copy, Loader)
        else:
            settings = yaml.load(file.read_bytes(), Loader)
    except OSError as error:
        raise SapwoodError(
            f"Cannot read the settings file {path}: {error.strerror}. Give a YAML file, or settings as key=value."
        ) from error
    except (yaml.YAMLError, ValueError) as error:  # such as a date that does not exist
        mark = getattr(error, "problem_mark", None)
        raise SapwoodError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}. "
            f"Mend the YAML, or if this is a data file, write data={path}."
        ) from error
    if settings is not None and not isinstance(settings, dict):
        raise SapwoodError(f"{path} does not hold settings. If it is a data file, write data={path}.")
    return {str(k): value for k, value in (settings or {}).items() if value is not None or not Config.is_section(k)}


def is_damaged(path: Path, copy: str) -> bool:
    """Whether it is missing, cut short or partly zeroed, and `copy` can stand in. Any other change is an edit."""
    if not copy:
        return False
    text, whole = path.read_bytes() if path.exists() else b"", copy.encode()
    return b"\0" in text or (whole.startswith(text) and text.rstrip() != whole.rstrip())


def from_status(run: Path, key: str) -> Any:
    """A value from the run's status, or None if neither of its files has one."""
    for name in STATUS_FILES:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return json.loads((run / name).read_bytes())[key]
    return None


def _parse_override(argument: str) -> dict[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals or not all(key.split(".")) or key.startswith("-"):
        raise SapwoodError(f"Cannot read '{argument}'. Write settings as key=value, such as train.steps=100.")
    return nested(key, text if key in TEXT_KEYS and not QUOTED.fullmatch(text) else _parse_value(key, text))


def _parse_value(key: str, text: str) -> Any:
    try:
        value = yaml.load(text, Loader)
    except _TooLarge as error:
        raise SapwoodError(f"Setting {key}: {error.problem}. Check its brackets.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise SapwoodError(
            f"Setting {key}: its value is not valid YAML. To pass it as text, quote it twice: {key}=\"'...'\"."
        ) from error
    # To YAML, `####` is a comment and `Answer:` is a mapping.
    misread = text.startswith("#") or (isinstance(value, dict) and not text.lstrip().startswith("{"))
    return text if misread else value
