"""Checksums of the model that a run saves, so that a damaged one is never taken for the trained one."""

import json
import logging
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sapwood.errors import SapwoodError
from sapwood.runtime.files import atomic, stamp, writing
from sapwood.runtime.hashing import file_digest

logger = logging.getLogger(__name__)

CHECKSUMS = "sapwood_checksums.json"


def write_checksums(folder: Path) -> None:
    with writing(folder):
        files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS)
        checksums = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    with atomic(folder / CHECKSUMS) as draft:
        draft.write_text(json.dumps(checksums, indent=1))


def check_model(folder: Path) -> None:
    """Refuses a run's model that is damaged. Any other folder passes."""
    if file := damaged_file(folder):
        raise SapwoodError(
            f"{file} is {'damaged' if file.exists() else 'missing'}. The run's training command rebuilds the model "
            f"from its checkpoint. If you changed it on purpose, rename {CHECKSUMS} beside it."
        )


def damaged_file(folder: Path) -> Path | None:
    """The first that is missing or damaged. People edit templates and configs, so a changed one is only warned of."""
    try:
        if not (folder / CHECKSUMS).is_file():
            return _malformed_file(folder)
        if (checksums := _checksums(folder)) is None:
            return folder / CHECKSUMS
        for name, checksum in checksums.items():
            if not (path := folder / name).is_file():
                return path
            if (found := _digest(path)) != checksum:
                if not _is_editable(path):
                    return path
                _warn_once(path, found)
    except OSError as error:
        raise SapwoodError(f"Cannot read {folder}: {error.strerror}. Check its file system and permissions.") from error
    return None


def set_aside_users_files(previous: Path, folder: Path) -> None:
    """Moves what a user added to or edited in `previous`, the model that `folder` has replaced, to a folder beside it.

    Such a file may describe the old weights, so it is not put among the new ones.
    """
    checksums: dict[str, str] = {}
    with suppress(OSError):
        checksums = _checksums(previous) or {}

    def is_users(path: Path) -> bool:
        if (name := path.relative_to(previous).as_posix()) not in checksums:
            return not (folder / name).exists()
        return _is_editable(path) and file_digest(path) != checksums[name]

    with writing(folder.parent):
        if files := [path for path in sorted(previous.rglob("*")) if path.is_file() and is_users(path)]:
            names = (folder.with_name(f"{folder.name}-replaced-{number}") for number in count(1))
            kept = next(each for each in names if not each.exists())
            for path in files:
                (target := kept / path.relative_to(previous)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
            logger.warning("%s is written anew. The files that were added or edited there are now in %s.", folder, kept)


def _checksums(folder: Path) -> dict[str, str] | None:
    with suppress(ValueError, TypeError):
        return dict(json.loads((folder / CHECKSUMS).read_bytes()))
    return None


def _is_editable(path: Path) -> bool:
    return path.suffix in (".json", ".jinja", ".md") and _is_well_formed(path)


def _malformed_file(folder: Path) -> Path | None:
    """Version 0.1 saved no checksums."""
    is_in_a_run = (folder.parent / "config.yaml").is_file() and (folder.parent / "status.json").is_file()
    if not (is_in_a_run and folder.name in ("model", "best") and folder.is_dir()):
        return None
    if not any(folder.rglob("*.safetensors")):
        return folder / f"{'adapter_' * (folder / 'adapter_config.json').exists()}model.safetensors"
    configs = {"adapter_model.safetensors": "adapter_config.json", "model.safetensors": "config.json"}
    needed = ["tokenizer_config.json", *(config for weights, config in configs.items() if (folder / weights).exists())]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        return folder / missing[0]
    files = sorted(path for suffix in ("safetensors", "json", "jinja") for path in folder.glob(f"*.{suffix}"))
    return next((path for path in files if not _is_well_formed(path)), None)


def _is_well_formed(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")  # which holds the header against the file's length
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            content = path.read_bytes()
            return b"\0" not in content and (bool(content) or path.suffix != ".jinja")
    except (SafetensorError, ValueError):
        return False
    return True


def _digest(path: Path) -> str:
    """One command looks a model up many times."""
    return _settled_digest(path, version) if (version := stamp(path)) else file_digest(path)


@cache
def _settled_digest(path: Path, version: str) -> str:
    return file_digest(path)


@cache
def _warn_once(path: Path, checksum: str) -> None:
    logger.warning(
        "%s is not as the run saved it. Unless you edited it, it is damaged: rename it, and the run's training command "
        "rebuilds the model.",
        path,
    )
