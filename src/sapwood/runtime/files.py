"""Where caches live, when a file has changed, and writes that are whole or absent."""

import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from sapwood.errors import SapwoodError

logger = logging.getLogger(__name__)

_unwritable: set[Path] = set()  # the caches that have been warned of
SETTLED_SECONDS = 3  # a file that is any newer could change again within one tick of a coarse clock


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cache entry. Ask `can_cache` before writing there."""
    return cache_root() / kind


def can_cache(folder: Path) -> bool:
    """Creates a cache's folder, and says whether it takes files. A run needs no cache, so this is never an error."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn_not_cached(error)
        return False
    return True


def write_cached(path: Path, content: bytes) -> bool:
    """Writes one entry of a cache, and says whether it could."""
    try:
        with atomic(path) as draft:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
    except SapwoodError as error:
        warn_not_cached(error.__cause__)
        return False
    return True


def warn_not_cached(error: BaseException | None) -> None:
    if (root := cache_root()) not in _unwritable:
        _unwritable.add(root)
        cause = getattr(error, "strerror", None) or error
        logger.warning("Nothing new is cached, since %s cannot be written: %s. Set SAPWOOD_CACHE.", root, cause)


def cache_root() -> Path:
    return Path(os.environ.get("SAPWOOD_CACHE") or platformdirs.user_cache_dir("sapwood")).expanduser().absolute()


def stamp(path: str | Path) -> str:
    """Changes with any write, even one that restores the file's date. Empty if the next write might not change it."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return ""
    if os.name != "posix" or time.time() - status.st_ctime < SETTLED_SECONDS:
        return ""
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into one message."""
    try:
        yield
    except OSError as error:
        raise SapwoodError(
            f"Cannot write {target}: {error.strerror or error}. Check the folder's free space and permissions."
        ) from error


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or folder, which becomes `target` if the block succeeds."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(target):
            yield draft
            for path in draft.rglob("*") if draft.is_dir() else [draft]:
                if path.is_file():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
            draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
