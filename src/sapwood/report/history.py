"""What a run's folder says about the run. It needs neither torch nor the model."""

import json
import mmap
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sapwood.config.root import Config
from sapwood.config.sweep import SWEEP_FILE
from sapwood.data.wording import count
from sapwood.errors import SapwoodError
from sapwood.evaluation.figures import Difference, Figures, difference, difference_of_shares, once
from sapwood.report.changes import Change
from sapwood.report.figures import is_number, shorten
from sapwood.runtime.files import atomic
from sapwood.training.evals import Eval, Evals
from sapwood.training.folder import RunFolder, is_eval

EVAL_PREFIX = "eval_"
ZEROED = "zeroed/"  # before the name of a figure that was taken with zeros for latents
SAMPLED = ("reward", "exact_match", "f1", "rougeL")  # the figures that samples.jsonl has for each eval row
Line = Mapping[str, Any]


@dataclass(frozen=True)
class Curve:
    """One metric's finite values."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    is_eval: bool

    def __len__(self) -> int:
        return len(self.values)

    @property
    def window(self) -> int:
        """How many points make up each end. Steps differ in their rows, so one alone says little."""
        return 1 if self.is_eval else max(1, len(self) // 10, min(3, len(self) // 2))

    @property
    def start(self) -> float:
        return float(self.values[: self.window].mean())

    @property
    def end(self) -> float:
        return float(self.values[-self.window :].mean())


class Curves:
    """The lines of metrics.jsonl, by column."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self._columns: dict[str, tuple[array[float], array[float]]] = {}
        self.step = 0  # the last one that has ended
        self.count = 0  # of steps, which in a fork may begin above 1
        self.measured: list[int] = []  # the steps that have eval figures, null ones included
        self.non_finite: list[int] = []  # the steps whose loss or gradient was not finite
        self.idle: list[int] = []  # the steps that gave the model no gradient
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        step = line["step"]
        if is_eval(line):
            self.measured.append(step)
        else:
            self.step, self.count = step, self.count + 1
            if not (is_number(line["loss"]) and is_number(line.get("grad_norm", 0))):
                self.non_finite.append(step)
            elif line.get("grad_norm") == 0:
                self.idle.append(step)
            if is_number(line.get("tokens")) and is_number(line.get("seconds")) and line["seconds"]:
                line = {"tokens_per_second": line["tokens"] / line["seconds"], **line}  # earlier versions lack it
        for name, value in line.items():
            if name != "step" and is_number(value) and not (name == "mfu" and value > 1):  # as version 0.1 could log
                if name not in self._columns:
                    self._columns[name] = array("d"), array("d")
                steps, values = self._columns[name]
                steps.append(step)
                values.append(value)

    @property
    def skipped(self) -> int:
        return len(self.non_finite) + len(self.idle)

    @property
    def is_unchanged(self) -> bool:
        """Whether steps have run, and none has taught the model anything."""
        return 0 < self.count == self.skipped

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, name: str) -> Curve:
        """Empty, and so false, for a metric that the run lacks."""
        steps, values = self._columns.get(name, ((), ()))
        return Curve(np.array(steps, dtype=float), np.array(values, dtype=float), name.startswith(EVAL_PREFIX))


@dataclass
class Notes:
    """What only the running process knew, kept in report.json. A folder may lack it."""

    plan: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    before: list[Line] = field(default_factory=list)  # sample completions
    after: list[Line] = field(default_factory=list)
    episodes: list[Line] = field(default_factory=list)  # groups of them, decoded

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / "report.json").read_bytes())
            return cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, folder: Path) -> None:
        with atomic(folder / "report.json") as draft:
            draft.write_text(json.dumps(asdict(self), default=str))


@dataclass(frozen=True)
class History:
    folder: Path
    settings: Mapping[str, Any]  # as in config.yaml
    steps: int
    finished: bool
    curves: Curves
    notes: Notes
    evals: Evals
    best: int | None  # the step whose model is in best/
    losses: Sequence[str]  # what its files have lost to damage
    data: str = ""  # the fingerprint of its examples
    _passes: dict[int, Eval | None] = field(default_factory=dict, init=False)  # the latest that were read

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_dir():
            raise SapwoodError(f"{path} is not a folder. Name a run's folder, such as runs/first.")
        folder = RunFolder(path)
        try:
            status = folder.status()
        except SapwoodError:
            near = next(iter([*path.parent.glob("status.json"), *sorted(path.glob("*/status.json"))]), None)
            remedy = f"Did you mean {near.parent}?" if near else "Name the output folder of `sapwood train`."
            raise SapwoodError(f"{path} is not a run's folder: it has no readable status.json. {remedy}") from None
        settings, curves = _with_defaults(folder.settings()), Curves(folder.metrics())
        losses = list(folder.losses(status.steps if status.finished else max(status.step, curves.step), thorough=False))
        notes, evals = Notes.read(path), folder.evals
        return cls(
            path, settings, status.steps, status.finished, curves, notes, evals, status.best, losses, status.data
        )

    def eval_at(self, step: int) -> Eval | None:
        if step not in self._passes:
            if len(self._passes) >= 3:  # the first, the last and the best
                self._passes.clear()
            self._passes[step] = self.evals.read(step)
        return self._passes[step]

    def change(self, metric: str, first: int, last: int, *, picked: bool = False) -> Change | None:
        """Between two eval passes, if enough of them is left to give an interval.

        The interval is wider where a step was picked for its figures: as the best, or as the one to stop at.
        """
        if metric == "reward_accuracy" and self.setting("method.name") == "kto":
            return None  # where most labels are good, it rises on any rows
        picked |= not self.finished or last == self.best
        picks = max(1, len(self.curves.measured) - 1) if picked else 1
        before, after = self.eval_at(first), self.eval_at(last)
        if before and after and before.key == after.key:
            found = difference(before.rows, after.rows, metric, picks, after.groups)
        else:
            found = self._without_evals(metric, first, last, picks)
        return Change.of(metric, found) if found else None

    def zeroing(self, metric: str) -> Change | None:
        """What zeroing the latents did to a figure in the latest eval pass, if that was tried."""
        latest, name = self.eval_at(max(self.curves.measured, default=0)), ZEROED + metric
        rows = [row for row in latest.rows if name in row] if latest else []
        groups = latest.groups if latest and len(rows) == len(latest.rows) else ()
        found = difference(rows, [{metric: row[name]} for row in rows], metric, groups=groups) if rows else None
        return Change.of(metric, found) if found else None

    def _without_evals(self, metric: str, first: int, last: int, picks: int) -> Difference | None:
        """Version 0.1 wrote no evals/."""
        if metric in SAMPLED:
            before, after = self._sampled(first), self._sampled(last)
            if before.keys() == after.keys():
                return difference([*before.values()], [*after.values()], metric, picks)
        elif metric == "reward_accuracy" and self.eval_rows:
            curve = self.curves[EVAL_PREFIX + metric]
            shares = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
            if {first, last} <= shares.keys():
                return difference_of_shares(shares[first], shares[last], self.eval_rows, picks)
        return None

    def _sampled(self, step: int) -> dict[str, Figures]:
        """The figures of an eval pass's completions, by their rows' origins."""
        opening = json.dumps({"step": step, "held_out": True})[:-1].encode()
        with suppress(OSError), (self.folder / "samples.jsonl").open("rb") as file:
            lines = _completions(line for line in file if line.startswith(opening))
            return {line.get("origin", ""): once({name: line.get(name) for name in SAMPLED}) for line in lines}
        return {}

    def setting(self, key: str) -> Any:
        value: Any = self.settings
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    @cached_property
    def flat_settings(self) -> dict[str, str]:
        """As text, by dotted key."""
        return dict(_flat(self.settings))

    @cached_property
    def choices(self) -> dict[str, str]:
        """Those that do more than name the run."""
        return {key: value for key, value in self.flat_settings.items() if key not in ("output", "log.name")}

    @property
    def progress(self) -> str:
        done = (
            f"Finished, {count(self.steps, 'step')}"
            if self.finished
            else f"Step {self.curves.step:,} of {self.steps:,}"
        )
        return done + (f", {self.curves.skipped:,} skipped" if self.curves.skipped else "")

    @property
    def name(self) -> str:
        return str(self.setting("log.name") or self.folder.resolve().name)

    @property
    def eval_rows(self) -> int | None:
        return self.notes.plan.get("held_out_rows")

    def completions(self) -> tuple[list[Line], list[Line]]:
        """A few completions from the run's start and from its end, each with its step and its prompt."""
        most = self.setting("log.samples")
        most = 3 if most is None else most
        if self.notes.before or self.notes.after:
            return self.notes.before[:most], self.notes.after[:most]
        first = list(islice(sampled(self.folder), most))
        first = [line for line in first if line["step"] == first[0]["step"]]
        is_eval = bool(first and first[0].get("held_out"))
        step = max(self.curves.measured, default=0) if is_eval else self.curves.step
        if not first or step <= first[0]["step"]:
            return first, []
        late = dropwhile(lambda line: line["step"] > step, sampled(self.folder, backwards=True))
        last = list(takewhile(lambda line: line["step"] == step, late))
        return first, [line for line in reversed(last) if bool(line.get("held_out")) == is_eval][:most]


def runs_in(folder: Path) -> list[Path]:
    """Those of a sweep. Any other folder has none."""
    return sorted(each.parent for each in folder.glob("*/status.json")) if (folder / SWEEP_FILE).is_file() else []


def sampled(folder: Path, *, backwards: bool = False) -> Iterator[Line]:
    """The lines of samples.jsonl. It may hold gigabytes, so only as much is read as is asked for."""
    log = folder / "samples.jsonl"
    if log.is_file() and log.stat().st_size:
        with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            yield from _completions(_backwards(text) if backwards else iter(text.readline, b""))


def text_of(content: Any) -> str:
    """Of a message."""
    if isinstance(content, list):
        parts = (part if isinstance(part, dict) else {"text": part} for part in content)
        return " ".join(str(part.get("text") or f"[{part.get('type', 'image')}]") for part in parts)
    return "" if content is None else str(content)


def _flat(settings: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(settings, Mapping) and settings:
        for name, value in settings.items():
            yield from _flat(value, f"{key}.{name}" if key else str(name))
    elif isinstance(settings, list) and settings and all(isinstance(each, Mapping) for each in settings):
        for index, each in enumerate(settings):
            yield from _flat(each, key if len(settings) == 1 else f"{key}[{index}]")
    else:
        text = settings if isinstance(settings, str) else json.dumps(settings, ensure_ascii=False, default=str)
        yield key, shorten(text, 300)


def _with_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """A run from an earlier version lacks the newer keys, which would otherwise look like differences."""
    try:
        return Config(**saved).record()
    except SapwoodError:
        return saved


def _backwards(text: mmap.mmap) -> Iterator[bytes]:
    end = len(text)
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        yield text[start:end]
        end = start


def _completions(lines: Iterable[bytes]) -> Iterator[Line]:
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue  # the line that a killed run was writing
        if isinstance(entry, dict) and "reply" in entry and is_number(entry.get("step")):
            yield entry
