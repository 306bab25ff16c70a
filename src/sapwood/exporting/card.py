"""The model card: how the model was trained, from its run's own record."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sapwood.data.wording import count
from sapwood.hub.source import ModelSource
from sapwood.training.folder import is_eval

SECTIONS = ("method", "model", "adapter", "data", "train", "rollout", "reward", "versions")


def model_card(
    title: str,
    origin: ModelSource,
    settings: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    check: str,
    library: str,
) -> str:
    """`settings` is the run's config.yaml, or the settings that were exported where nothing was trained."""
    start = settings["model"]["name"]
    steps = [line for line in metrics if not is_eval(line)]
    # A commit is known only for a model on the Hub.
    base = origin.base.path if origin.base.commit else start if settings["model"].get("revision") else None
    method = [settings["method"]["name"]] if steps else []
    header = {"library_name": library, "tags": ["sapwood", *method]} | ({"base_model": base} if base else {})
    story = f"trained with `{method[0]}` for {count(len(steps), 'step')}" if steps else "exported"
    shown = _without_paths({key: settings[key] for key in SECTIONS if settings.get(key)})
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {title}",
        f"`{_without_paths(start)}`, {story} by Sapwood. {check}".rstrip(),
        _eval_table([line for line in metrics if is_eval(line)]),
        f"## Settings\n\n```yaml\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}```",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _eval_table(lines: Sequence[Mapping[str, Any]]) -> str:
    if not lines:
        return ""
    keys = [key for key in lines[0] if key != "step" and None not in (lines[0][key], lines[-1].get(key))]
    rows = [f"| {key.removeprefix('eval_')} | {lines[0][key]:.4g} | {lines[-1][key]:.4g} |" for key in keys]
    return "\n".join(["## Eval figures\n\n| Metric | Before | After |\n|---|--:|--:|", *rows])


def _without_paths(value: Any) -> Any:
    """A card may be published, so a path keeps only its last part, and an address nothing. Unset keys are left out."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if item not in (None, {}, [])}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    if isinstance(value, str) and re.fullmatch(r"https?://\S+", value):  # it may name a private host, or hold a token
        return "(an address)"
    return Path(value).name if is_local_path(value) else value


def is_local_path(value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    # Unlike `Path.exists`, this takes text that no path could be.
    return Path(value).is_absolute() or value.startswith(("~/", "./", "../")) or os.path.exists(value)  # noqa: PTH110
