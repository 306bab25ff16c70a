"""Keeps the cache under its size limit, by evicting the entries that have gone unused for longest.

An entry is `KIND/KEY` in the cache's folder. Whatever uses one holds a lock of its own under `users/`, which the
system frees however the process ends, and an entry with such a lock is never evicted. It needs no torch.
"""

import os
import re
import uuid
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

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
LARGEST_NOTE = 200  # bytes. Only checksums and locks are files, and other entries are folders.
HEADROOM = 0.02  # the share of the limit that a writer clears for itself, so that it seldom measures the cache
# SAPWOOD_CACHE may hold other files, even named by hashes. So an entry's folder must hold only what its kind has.
_KEY, _DRAFT = "[0-9a-f]{32}", r"\.[0-9a-f]{8}\.partial"
_NAME = re.compile(rf"\.?({_KEY})(\.lock|{_DRAFT})?")  # of an entry, its lock or its draft
_PARTS = dict.fromkeys(("features", "teacher"), rf"\.?{_KEY}({_DRAFT})?")
_PARTS |= {"trees": r"rows\.arrow|summary\.json|checksum", "scores": rf"\.?{_KEY}\.json({_DRAFT})?"}
_CLAIM = re.compile(rf"({'|'.join(KINDS)})\.(\w+)\.[0-9a-f]{{8}}\.lock")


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
    """A bare 20 is refused, since as bytes it would empty the cache."""
    with suppress(ValidationError):
        if (size := int(TypeAdapter(ByteSize).validate_python(text))) == 0 or text.strip()[-1].isalpha():
            return size
    raise SapwoodError(f"{name} needs a size with its unit, such as 20GB or 500MiB, not {text!r:.60}.")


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
            weakref.finalize(self, _release, lock, os.getpid())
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
        measured = defaultdict(list)
        for path in ((root or cache_root()) / kind).glob("*"):
            with suppress(OSError):  # another process has just evicted it
                if (name := _NAME.fullmatch(path.name)) and (size := _size(path)) is not None:
                    measured[name[1]].append((path, size, path.lstat().st_mtime))
        for key, own in measured.items():
            paths, sizes, times = zip(*own, strict=True)
            found.append(Entry(kind, key, paths, sum(sizes), max(times)))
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
                        _remove(path)
                    total -= entry.size
    return total


def _pruning(root: Path) -> BaseFileLock:
    """Held to claim an entry and to evict one, so that none is claimed as it goes."""
    return FileLock(root / "users.lock")


def _claimed(root: Path) -> set[tuple[str, ...]]:
    claimed = set()
    for path in (root / "users").glob("*"):
        if name := _CLAIM.fullmatch(path.name):
            try:
                (lock := FileLock(path)).acquire(blocking=False)
            except OSError:  # it is held, or is another user's and may be
                claimed.add(name.groups())
            else:
                _release(lock, os.getpid())
    return claimed


def _release(lock: BaseFileLock, holder: int) -> None:
    if os.getpid() == holder:  # and not a fork of it, which exits while the run goes on
        with suppress(OSError):
            lock.release()
            Path(lock.lock_file).unlink()


def _size(path: Path) -> int | None:
    """In bytes, or None if Sapwood did not write it."""
    if path.is_symlink():
        return None
    if not path.is_dir():
        size = path.stat().st_size
        return size if size <= LARGEST_NOTE and (path.parent.name == "digests" or path.suffix == ".lock") else None
    size = 0
    for part in path.iterdir():
        with suppress(FileNotFoundError):  # a draft has just taken its name
            if not (_is_part(part) and S_ISREG((status := part.lstat()).st_mode)):
                return None
            size += status.st_size
    return size


def _is_part(file: Path) -> bool:
    return bool(re.fullmatch(_PARTS.get(file.parent.parent.name, ""), file.name))


def _remove(path: Path) -> None:
    if not path.is_dir():
        return path.unlink(missing_ok=True)
    for part in filter(_is_part, path.iterdir()):
        part.unlink()
    return path.rmdir()
