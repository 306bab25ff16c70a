"""Checkpoints: atomic, checksummed, and made of safetensors and JSON, so that loading one runs no code."""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sapwood.errors import SapwoodError, first_line
from sapwood.runtime.files import atomic, file_digest
from sapwood.training.optimizer import Optimizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class State:
    """All that is not a tensor. The data's order, the schedule and every random stream follow from `step`."""

    step: int
    reference: str | None  # a key over its weights
    architectures: dict[str, dict[str, Any]]  # the config of each model that is trained
    method: dict[str, Any]


def save(root: Path, state: State, optimizers: Mapping[str, Optimizer], keep: int) -> None:
    folder = _folder(root, state.step)
    if folder.exists():
        return
    with atomic(folder) as draft:
        draft.mkdir(parents=True)
        for name, optimizer in optimizers.items():
            try:
                save_file(optimizer.tensors(), draft / f"{name}.safetensors")
            except SafetensorError as error:
                raise OSError(first_line(error)) from error
        (draft / "state.json").write_text(json.dumps(asdict(state)))
        checksums = {path.name: file_digest(path) for path in draft.iterdir()}
        (draft / "checksums.json").write_text(json.dumps(checksums))
    for old in _folders(root)[:-keep]:
        shutil.rmtree(old)


def latest(root: Path) -> State | None:
    """The state of the newest checkpoint that is whole."""
    folders = _folders(root)
    for folder in reversed(folders):
        if _is_whole(folder):
            return State(**json.loads((folder / "state.json").read_bytes()))
        if folder == folders[0]:
            raise SapwoodError(f"Every checkpoint in {root} is damaged. Remove that folder to start the run again.")
        logger.warning("The checkpoint %s is damaged, so the run falls back to the one before.", folder)
    return None


def restore(root: Path, step: int, optimizers: Mapping[str, Optimizer]) -> None:
    """Loads the checkpoint of `step`, and removes the damaged ones after it."""
    for name, optimizer in optimizers.items():
        optimizer.restore(load_file(_folder(root, step) / f"{name}.safetensors"))
    for folder in _folders(root):
        if folder > _folder(root, step):
            shutil.rmtree(folder)


def _folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def _folders(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 8))


def _is_whole(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / "checksums.json").read_bytes())
        return "state.json" in checksums and all(file_digest(folder / name) == checksums[name] for name in checksums)
    except (OSError, ValueError, TypeError):
        return False
