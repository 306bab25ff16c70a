"""Keeps the cache under its size limit, by evicting the entries that have gone unused for longest.

An entry is `KIND/KEY` in the cache's folder. Whatever uses one holds a lock of its own under `users/`, which the
system frees however the process ends, and an entry with such a lock is never evicted. It needs no torch.
"""

import os
import re
import shutil
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from sapwood.errors import SapwoodError
from sapwood.runtime.files import cache_root

KINDS = {
    "trees": "Rendered rows",
    "scores": "Reference scores",
    "features": "Image features",
    "teacher": "Teacher states",
    "digests": "Checksums of weights",
}
DEFAULT_LIMIT = "50GiB"
HEADROOM = 0.02  # the share of the limit that a writer clears for itself, so that it seldom measures the cache
# An entry, or its lock or draft. Nothing of another name is touched, since SAPWOOD_CACHE may hold other files.
_OURS = re.compile(r"\.?([0-9a-f]{32})(\.lock|\.\w+\.partial)?")


@dataclass(frozen=True)
class Entry:
    kind: str
    key: str
    paths: tuple[Path, ...]
    size: int  # in bytes
    used: float  # when it last was, as a timestamp


def size_limit() -> int:
    return bytes_in(os.environ.get("SAPWOOD_CACHE_LIMIT") or DEFAULT_LIMIT, "SAPWOOD_CACHE_LIMIT")


def bytes_in(text: str, name: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise SapwoodError(f"{name} needs a size, such as 20GB or 500MiB, not {text!r:.60}.") from None


class Claim:
    """For as long as this object lives, no process evicts `entry`. It need not exist yet."""

    def __init__(self, entry: Path) -> None:
        self._root, self._limit = entry.parents[1], size_limit()
        self._room = 0  # the bytes that may be added before the cache is measured again
        self._fits = True
        name = f"{entry.parent.name}.{entry.name}.{uuid.uuid4().hex[:8]}.lock"
        lock = FileLock(self._root / "users" / name, thread_local=False)
        # A cache that cannot be written cannot be pruned by this user either.
        with suppress(OSError, NotImplementedError), _pruning(self._root):
            lock.acquire()
            weakref.finalize(self, _release, lock)
            os.utime(entry)

    def make_room(self, size: int) -> bool:
        """Call it before adding `size` bytes. False if the entries in use leave no room for them under the limit."""
        if size >= self._room:
            self._room = size + int(HEADROOM * self._limit)
            with suppress(OSError, NotImplementedError):
                self._fits = prune(self._limit - self._room, self._root) + size <= self._limit
            self._room += 0 if self._fits else 2**28  # there is nothing more to evict, so there is no hurry
        self._room -= size
        return self._fits


def entries(root: Path | None = None) -> list[Entry]:
    """The least recently used first."""
    found = []
    for kind in KINDS:
        paths = defaultdict(list)
        for path in ((root or cache_root()) / kind).glob("*"):
            if match := _OURS.fullmatch(path.name):
                paths[match[1]].append(path)
        for key, own in paths.items():
            with suppress(OSError):  # another process has just evicted it
                used = max(path.lstat().st_mtime for path in own)
                found.append(Entry(kind, key, tuple(own), sum(size for path in own for size in _sizes(path)), used))
    return sorted(found, key=lambda entry: entry.used)


def in_use(root: Path | None = None) -> set[tuple[str, ...]]:
    """The kind and key of each entry that a live process has claimed. The locks of dead ones are cleared away."""
    root = root or cache_root()
    with suppress(OSError), _pruning(root):
        return _claimed(root)
    return _claimed(root)  # in a cache that this user can only read


def prune(most: int, root: Path | None = None) -> int:
    """Evicts until at most `most` bytes are left, or only entries in use. Gives the bytes that are left."""
    root = root or cache_root()
    found = entries(root)
    total = sum(entry.size for entry in found)
    for entry in found:
        if total <= most and most > 0:
            break
        # The lock is taken for each entry alone, so that a run which starts meanwhile waits only briefly.
        with _pruning(root):
            if (entry.kind, entry.key) not in _claimed(root):
                with suppress(OSError):  # it is another user's
                    for path in entry.paths:
                        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
                    total -= entry.size
    return total


def _pruning(root: Path) -> BaseFileLock:
    """Held to claim an entry and to evict one, so that none is claimed as it goes."""
    return FileLock(root / "users.lock")


def _claimed(root: Path) -> set[tuple[str, ...]]:
    claimed = set()
    for path in (root / "users").glob("*.*.*.lock"):
        try:
            (lock := FileLock(path)).acquire(blocking=False)
        except OSError:  # it is held, or is another user's and may be
            claimed.add(tuple(path.name.split(".")[:2]))
        else:
            _release(lock)
    return claimed


def _release(lock: BaseFileLock) -> None:
    with suppress(OSError):
        lock.release()
        Path(lock.lock_file).unlink()


def _sizes(path: Path) -> Iterator[int]:
    for file in path.iterdir() if path.is_dir() and not path.is_symlink() else [path]:
        with suppress(OSError):  # a draft has just taken its name
            yield file.lstat().st_size
