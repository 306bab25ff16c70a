"""What a run tells whoever is listening."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


class Listener:
    """Hears a run's events, and by default does nothing with them. Warnings go through `logging`."""

    def note(self, text: str) -> None:
        """One line about what the run is doing."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Comes when a task starts, and after each part of it."""

    def measured(self, metrics: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl."""

    def finished(self, folder: str, metrics: Sequence[Mapping[str, Any]]) -> None:
        """The model is saved. `metrics` holds every line."""

    def track(self, task: str, items: Iterable[Item], total: int, done: int = 0) -> Iterator[Item]:
        """Yields `items`, reporting progress through them."""
        self.progress(task, done, total)
        for count, item in enumerate(items, done + 1):
            yield item
            self.progress(task, count, total)
