"""Scores on disk, keyed by content."""

import json
import time
from collections.abc import Mapping

from sapwood.runtime.files import atomic, cache_folder, digest

SECONDS_BETWEEN_WRITES = 30


class ScoreCache:
    """Lists of numbers by key, for one model's fingerprint.

    Entries go into files that never change and are named by their own checksum. So several runs can
    share the folder with no lock, and a damaged file is only a miss.
    """

    def __init__(self, fingerprint: str) -> None:
        self._folder = cache_folder(f"scores/{fingerprint}")
        self._entries: dict[str, list[float]] = {}
        self._unsaved: dict[str, list[float]] = {}
        self._saved_at = time.monotonic()
        for path in sorted(self._folder.glob("*.json")):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            if digest(content) == path.stem:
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
            with atomic(self._folder / f"{digest(content)}.json") as draft:
                draft.write_bytes(content)
        self._unsaved, self._saved_at = {}, time.monotonic()
