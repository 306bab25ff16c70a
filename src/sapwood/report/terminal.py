"""A run on standard error: a progress bar on a terminal, and plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Column, Table
from transformers.utils import logging as transformers_logging

from sapwood.training.events import Listener
from sapwood.training.folder import is_held_out

HEADLINE = ("loss", "reward", "reward_accuracy", "reward_margin", "kl", "exact_match", "f1", "rougeL", "reply_length")
SECONDS_BETWEEN_LINES = 10


class Terminal(Listener):
    def __init__(self, console: Console, bars: Progress) -> None:
        self._console, self._bars = console, bars
        self._tasks: dict[str, tuple[TaskID, float, int]] = {}  # each with when it began, and how far on
        self._latest = ""
        self._last_line = time.monotonic()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(task, total=total, status=""), now, done
        bar, began, first = self._tasks[task]
        left = timedelta(seconds=round((now - began) / max(done - first, 1) * (total - done)))
        status = f"{left} left" if done > first else ""
        if task == "Training":
            status += f"  {self._latest}"
        if self._console.is_terminal:
            self._bars.update(bar, completed=done, status=status)
            self._bars.start()
        elif first < done < total and now - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.note(f"{task} {done}/{total}  {status}")
        if done == total:
            self._bars.remove_task(self._tasks.pop(task)[0])

    def make_way(self) -> None:
        """Takes the bars down until the next progress, since rich sends standard output to its console meanwhile."""
        self._bars.live.stop()

    def measured(self, metrics: Mapping[str, Any]) -> None:
        if is_held_out(metrics):
            self.note(f"Held-out at step {metrics['step']}: {_headline(metrics, 'eval_')}")
        else:
            self._latest = _headline(metrics, "")

    def finished(self, folder: str, metrics: Sequence[Mapping[str, Any]]) -> None:
        self._bars.stop()
        if held_out := list(filter(is_held_out, metrics)):
            table = Table("Held-out", "Before", "After", box=None)
            for key in held_out[0]:
                if key != "step":
                    table.add_row(key.removeprefix("eval_"), *(_number(held_out[i].get(key)) for i in (0, -1)))
            self._console.print(table)
        else:
            self.note(f"Last step: {self._latest}")
        self.note(f"Saved the model to {folder}/model.")


def _number(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.4g}"


def _headline(metrics: Mapping[str, Any], prefix: str) -> str:
    return ", ".join(f"{key} {_number(metrics[prefix + key])}" for key in HEADLINE if prefix + key in metrics)


class _Messages(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        self._console.print(prefix + record.getMessage(), style=style, soft_wrap=True)


@contextmanager
def terminal() -> Iterator[Terminal]:
    """Shows Sapwood's events and warnings, and quiets transformers' own notes and bars meanwhile."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = (
        TextColumn("{task.description}", table_column=Column(no_wrap=True)),
        BarColumn(16, table_column=Column(width=16)),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[status]}", table_column=Column(ratio=1, no_wrap=True, overflow="ellipsis")),
    )
    bars = Progress(
        *columns, console=console, transient=True, expand=True, refresh_per_second=2, disable=not console.is_terminal
    )
    logger, handler = logging.getLogger("sapwood"), _Messages(console)
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    level = logger.level
    logger.setLevel(level or logging.INFO)
    logger.addHandler(handler)
    try:
        yield Terminal(console, bars)
    finally:
        bars.stop()
        logger.removeHandler(handler)
        logger.setLevel(level)
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
