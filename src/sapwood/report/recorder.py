"""Keeps a run's report.html up to date."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.report import inspection, page
from sapwood.report.episodes import episodes
from sapwood.report.history import History, Notes
from sapwood.training.events import Callback, RunInfo

MOST_WARNINGS = 30
SECONDS_BETWEEN_PAGES = 5  # so that a checkpoint at every quick step does not slow a run


class Recorder(Callback):
    """Its curves grow a line at a time, so a checkpoint late in a long run reads nothing again."""

    def __init__(self) -> None:
        self._run: History | None = None
        self._notes = Notes()
        self._tokenizer: Any = None
        self._is_stale = False
        self._written = -math.inf

    def heard(self, record: logging.LogRecord) -> None:
        warnings, text = self._notes.warnings, record.getMessage()
        if record.levelno >= logging.WARNING and text not in warnings and len(warnings) < MOST_WARNINGS:
            warnings.append(text)

    def began(self, plan: RunInfo) -> None:
        earlier, notes = Notes.read(plan.folder), self._notes
        if plan.step:
            notes.before, notes.warnings = earlier.before, list(dict.fromkeys(earlier.warnings + notes.warnings))
        notes.plan = {key: getattr(plan, key) for key in ("parameters", "memory", "device", "processes")}
        notes.plan["held_out_rows"] = len(plan.data.eval)
        notes.data = inspection.summary(plan.data)
        if plan.config.rollout.has_episodes:  # a row lacks its tools, and the episodes show what the model saw
            notes.data["rows"] = []
        notes.write(plan.folder)
        self._tokenizer = plan.data.renderer.tokenizer if plan.config.rollout.has_episodes else None
        self._run = replace(History.read(plan.folder), notes=notes)

    def measured(self, metrics: Mapping[str, Any]) -> None:
        if self._run:
            self._run.curves.add(metrics)
            self._is_stale = True

    def previewed(self, step: int, completions: Sequence[Mapping[str, Any]]) -> None:
        setattr(
            self._notes, "after" if step else "before", [{**completion, "step": step} for completion in completions]
        )

    def saved(self, step: int) -> None:
        is_due = time.monotonic() - self._written >= SECONDS_BETWEEN_PAGES
        if is_due and self._run and step < self._run.steps:  # after the last step comes `finished`
            self._write()

    def finished(self, folder: str, metrics: Sequence[Mapping[str, Any]]) -> None:
        if self._run:
            self._run = replace(History.read(Path(folder)), notes=self._notes)
            self._write()

    def close(self, error: BaseException | None) -> None:
        """For a run that was stopped or has failed, whose curves often say why."""
        if self._is_stale and self._run and self._run.curves.step:
            self._write()

    def _write(self) -> None:
        assert self._run is not None
        self._is_stale, self._written = False, time.monotonic()
        if self._tokenizer is not None:
            self._notes.episodes = [*episodes(self._run.folder, self._tokenizer)]
        self._notes.write(self._run.folder)
        page.write([self._run], self._run.folder / "report.html")
