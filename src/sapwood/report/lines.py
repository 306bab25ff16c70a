"""Tells of a run in plain lines, for a terminal, a notebook and the log file."""

import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from sapwood.data.wording import count
from sapwood.report.concerns import concerns
from sapwood.report.figures import Interval, duration, figure, inert, size
from sapwood.report.history import EVAL_PREFIX, History
from sapwood.report.verdict import verdict
from sapwood.training.events import Callback, RunInfo
from sapwood.training.folder import is_eval

HEADLINE = (
    *("loss", "reward", "reward_accuracy", "reward_margin", "kl", "exact_match", "f1", "rougeL", "reply_length"),
    *("turns", "class_accuracy", "tool_call_accuracy", "json_accuracy", "teacher_divergence"),
)
SECONDS_BETWEEN_LINES = 10
TRAINING = "Training"


class Lines(Callback):
    def __init__(self, write: Callable[[str, str | None], None]) -> None:
        self._write = write  # takes a line and its style
        self._run_info: RunInfo | None = None
        self._interval: Interval | None = None
        self._started: dict[str, tuple[float, int]] = {}  # when each task began, and how far on it was
        self._latest = ""
        self._last_line = time.monotonic()

    def note(self, text: str, style: str | None = None) -> None:
        self._write(inert(text), style)

    def heard(self, record: logging.LogRecord) -> None:
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        self.note(prefix + record.getMessage(), style)

    def began(self, info: RunInfo) -> None:
        self._run_info, train = info, info.config.train
        self._interval = Interval(info.config.log.every, info.steps) if info.config.log.every else None
        opening = f"Resuming after step {info.step:,} of" if info.step else "Training for"
        self.note(
            f"{opening} {count(info.steps, 'step')}, {count(train.batch_size, 'example')} each, "
            f"at a {train.schedule} rate of {train.learning_rate:g}.",
            "bold",
        )
        self.note(
            f"{info.parameters:,} {'adapter ' * info.has_adapter}parameters are trained, in "
            f"{info.config.model.precision} on {info.device}, on the {info.path} path. "
            f"Weights, gradients and optimiser take about {size(info.memory)}"
            + (f" in each of {info.processes} processes." if info.processes > 1 else ".")
        )

    def progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        began, first = self._started.setdefault(task, (now, done))
        left = timedelta(seconds=round((now - began) / max(done - first, 1) * (total - done)))
        status = f"{left} left" if done > first else ""
        self._show(task, done, total, f"{status}  {self._latest}" if task == TRAINING else status)
        if done == total:
            del self._started[task]

    def _show(self, task: str, done: int, total: int, status: str) -> None:
        is_due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if is_due and self._started[task][1] < done < total and not (task == TRAINING and self._interval):
            self._last_line = time.monotonic()
            self.note(f"{task} {done}/{total}  {status}")

    def make_way(self) -> None:
        """Takes down any bar."""

    def measured(self, metrics: Mapping[str, Any]) -> None:
        if is_eval(metrics):
            return self.note(f"Eval at step {metrics['step']}: {_headline(metrics, EVAL_PREFIX)}")
        self._latest = _headline(metrics, "")
        if self._interval and (means := self._interval.add(metrics)):
            self.note(f"Step {metrics['step']}/{self._interval.last}: {_headline(means, '')}")
        return None

    def finished(self, folder: str, metrics: Sequence[Mapping[str, Any]]) -> None:
        assert self._run_info is not None
        run = History.read(Path(folder))
        curves, result = run.curves, verdict(run)
        self.note("")
        if len(curves.measured) > 1 and result.changes:
            rows = [("Eval", "Before", "After", "Change [95% interval]")]
            for change in result.changes:
                before, after = (figure(change.metric, value, 4) for value in (change.before, change.after))
                rows.append((change.metric, before, after, change.interval))
            width = max(len(row[0]) for row in rows)
            for index, (name, before, after, interval) in enumerate(rows):
                self.note(f"{name:<{width}} {before:>10} {after:>10}   {interval}".rstrip(), None if index else "bold")
            self.note("")
        self.note(f"{result.headline} {result.detail}", {"better": "green", "worse": "red"}.get(result.tone))
        for concern in concerns(run):
            self.note(f"{concern.name}. {concern.text}", "yellow")
        took = f"The steps took {duration(curves['seconds'].values.sum())}"
        took += f", with {curves.skipped:,} of {curves.count:,} skipped" if curves.skipped else ""
        self.note(f"{took}. Saved the {'unchanged ' * curves.is_unchanged}model to {folder}/model.")
        if (report := Path(folder) / "report.html").is_file():
            self.note(f"Report: {report}")
        again = "mend the cause, and train again with another output."
        model = shlex.quote(folder if run.best in (None, run.steps) else f"{folder}/best")
        self.note(f"Next: {again if curves.is_unchanged else self._next_command(model)}", "bold")

    def _next_command(self, folder: str) -> str:
        assert self._run_info is not None and self._run_info.config.method is not None
        if self._run_info.config.method.is_classifier:
            return f"sapwood train method=grpo model=MODEL data=PROMPTS reward={folder}"
        return f"sapwood generate model={folder}"


def _headline(metrics: Mapping[str, Any], prefix: str) -> str:
    return ", ".join(f"{key} {figure(key, metrics[prefix + key], 4)}" for key in HEADLINE if prefix + key in metrics)
