"""Scores, tensors and image features on disk, keyed by content."""

import json
import logging
import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from sapwood.runtime.cache_limit import Claim
from sapwood.runtime.files import cache_folder, can_cache, write_cached, writing
from sapwood.runtime.hashing import digest

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_WRITES = 30


class ScoreCache:
    """Lists of numbers by key, for one model's fingerprint.

    Entries go into files that never change and are named by their own checksum. So several runs can
    share the folder with no lock, and a damaged file is only a miss.
    """

    def __init__(self, fingerprint: str) -> None:
        self._folder = cache_folder(f"scores/{fingerprint}")
        self._claim = Claim(self._folder)
        self._entries: dict[str, list[float]] = {}
        self._unsaved: dict[str, list[float]] = {}
        self._saved_at = time.monotonic()
        with suppress(OSError):
            for path in sorted(self._folder.glob("*.json")):
                with suppress(OSError):
                    if digest(content := path.read_bytes()) == path.stem:
                        self._entries.update(json.loads(content))

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> list[float]:
        return self._entries[key]

    def __setitem__(self, key: str, scores: list[float]) -> None:
        self.update({key: scores})

    def update(self, entries: Mapping[str, list[float]]) -> None:
        """Entries that come together reach the disk together."""
        self._entries.update(entries)
        self._unsaved.update(entries)
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_WRITES:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            content = json.dumps(self._unsaved).encode()
            self._claim.make_room(len(content))
            write_cached(self._folder / f"{digest(content)}.json", content)
        self._unsaved, self._saved_at = {}, time.monotonic()


CHECKSUM_BYTES = 32


class TensorCache:
    """Tensors that a run cannot do without. What the cache will not take is kept in a temporary folder."""

    def __init__(self, kind: str) -> None:
        self.folder = cache_folder(kind)
        self._claim = Claim(self.folder)
        self._temporary: Path | None = None

    def get(self, key: str) -> Tensor | None:
        found = _read(self.folder, key)
        return _read(self._temporary, key) if found is None and self._temporary else found

    def put(self, key: str, tensor: Tensor) -> None:
        self._claim.make_room(len(content := _content(key, tensor)))  # they are kept even past the limit
        if write_cached(self.folder / digest(key), content):
            return
        with writing(Path(tempfile.gettempdir())):
            if self._temporary is None:
                self._temporary = Path(tempfile.mkdtemp(prefix="sapwood-"))
                weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
            (self._temporary / digest(key)).write_bytes(content)


class FeatureCache:
    """A large data set's features can outgrow any disk, and checkpoints need room too.

    So a run stops adding to the cache at its limit, or once half of the space that was free at its start is gone.
    """

    def __init__(self, fingerprint: str) -> None:
        self.folder = cache_folder(f"features/{fingerprint}")
        self._claim = Claim(self.folder)
        self._is_open = can_cache(self.folder)
        self._reserve = self._free() // 2

    def get(self, key: str) -> Tensor | None:
        return _read(self.folder, key)

    def put(self, key: str, tensor: Tensor) -> None:
        if not self._is_open:
            return
        content = _content(key, tensor)
        if self._claim.make_room(len(content)) and self._free() - len(content) >= self._reserve:
            self._is_open = write_cached(self.folder / digest(key), content)
        else:
            self._is_open = False
            logger.warning(
                "No more image features are cached, since %s is short of room, so other images are encoded at each "
                "use. Raise SAPWOOD_CACHE_LIMIT, or set SAPWOOD_CACHE to a larger disk.",
                self.folder,
            )

    def _free(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0


def _content(key: str, tensor: Tensor) -> bytes:
    """A tensor's file starts with its own checksum, so that a damaged one is only a miss."""
    body = save({"tensor": tensor.cpu().contiguous()})
    return digest(key, body).encode() + body


def _read(folder: Path, key: str) -> Tensor | None:
    try:
        content = (folder / digest(key)).read_bytes()
        checksum, body = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        return load(body)["tensor"] if checksum == digest(key, body).encode() else None
    except (OSError, SafetensorError):
        return None
