"""report.html: one file with no script, which loads nothing."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup

from sapwood import __version__
from sapwood.errors import SapwoodError
from sapwood.evaluation.figures import JUDGED
from sapwood.report.charts import chart
from sapwood.report.comparison import compare
from sapwood.report.concerns import concerns
from sapwood.report.confusion import matrices
from sapwood.report.figures import duration, figure, inert, shorten, size, title
from sapwood.report.history import EVAL_PREFIX, History, Line, runs_in, text_of
from sapwood.report.verdict import verdict
from sapwood.runtime.files import atomic

logger = logging.getLogger(__name__)

MOST_RUNS = 10  # that are drawn, since each has a colour in report.css. The table has them all.
CHARTS = 9  # beyond which they are folded away
REWARDS = "reward/"  # where each reward's own curve goes
ORDER = (
    *("reward", REWARDS, *JUDGED, "teacher_divergence", "macro_f1", "turns", "tool_errors"),
    *("reward_margin", "logprob_chosen", "logprob_rejected", "reward_chosen", "reward_rejected"),
    *("reply_length", "kl", "effective_sample_size", "entropy", "truncated", "no_signal", "grad_norm"),
    *("", "learning_rate"),
)
SPEED = ("tokens_per_second", "peak_memory", "mfu")
UNCHARTED = ("seconds", "tokens", "replies")
LONGEST_TEXT = 1500  # characters of a prompt or a completion


@dataclass(frozen=True)
class Card:
    metric: str
    svg: Markup
    is_zero: bool  # throughout, which is seldom worth a look
    training: float | None  # the latest values, when there is one run
    eval_value: float | None


def report(folders: Sequence[Path], to: Path | None) -> Path:
    """`sapwood report`. Returns the file that it wrote."""
    given = [folder.expanduser() for folder in folders]
    paths = {run.resolve(): run for folder in given for run in runs_in(folder) or [folder]}
    runs = [History.read(path) for path in paths.values()]
    path = to.expanduser() if to else (given[0] if len(set(map(Path.resolve, given))) == 1 else Path()) / "report.html"
    if path.is_dir() or not path.parent.is_dir() or path.suffix not in (".html", ".htm"):
        raise SapwoodError(f"Cannot write the report to {path}. Give --to a .html file in a folder that exists.")
    for loss in (loss for run in runs for loss in run.losses):
        logger.warning("%s", inert(loss))
    write(runs, path)
    return path


def write(runs: Sequence[History], path: Path) -> None:
    table = compare(runs)
    order = [place.run for place in table.ranking.places][:MOST_RUNS]
    drawn = [runs[index] for index in order]
    metrics = list(dict.fromkeys(name.removeprefix(EVAL_PREFIX) for run in drawn for name in run.curves))
    rewards = [name for name in metrics if name.startswith(REWARDS)]
    rewards *= len(rewards) > 1  # a single one would repeat the sum
    charted = (name for name in metrics if name not in (*SPEED, *UNCHARTED))
    curves = _cards(drawn, sorted(charted, key=lambda name: _prominence(REWARDS if name in rewards else name)))
    curves.sort(key=lambda card: card.is_zero and card.metric not in ("reward", *rewards))
    views = [_view(runs[index], table.names[index]) for index in order]
    html = _template().render(
        version=__version__,
        runs=views,
        table=table if len(runs) > 1 else None,
        curves=curves[: CHARTS + len(rewards)],
        more_curves=curves[CHARTS + len(rewards) :],
        speed_curves=_cards(drawn, [name for name in SPEED if name in metrics]),
        has_one_data=all(view["data"] == views[0]["data"] for view in views),
        shared={
            key: value
            for key, value in runs[0].flat_settings.items()
            if all(run.flat_settings.get(key) == value for run in runs)
        },
    )
    with atomic(path) as draft:
        draft.write_text(html, encoding="utf-8")


def _prominence(metric: str) -> int:
    """A metric that is not listed, such as a part of a loss, comes just before the rate."""
    return ORDER.index(metric if metric in ORDER else "")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("sapwood.report"),
        autoescape=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"figure": figure, "title": title}
    return environment.get_template("report.html")


def _view(run: History, name: str) -> dict[str, Any]:
    is_source = re.compile(r"data\.train(\[\d+\])?(\.path)?").fullmatch
    return {
        "name": name,
        "method": run.setting("method.name"),
        "model": run.setting("model.name"),
        "sources": ", ".join(value for key, value in run.flat_settings.items() if is_source(key)),
        "progress": run.progress,
        "settings": run.flat_settings,
        "verdict": verdict(run),
        "concerns": concerns(run),
        "warnings": run.notes.warnings,
        "data": run.notes.data,
        "completions": _exchanges(*run.completions()),
        "episodes": run.notes.episodes,
        "matrices": matrices(run),
        "speed": dict(_speed(run)),
    }


def _cards(runs: Sequence[History], metrics: Sequence[str]) -> list[Card]:
    cards = []
    for metric in metrics:
        curves = [(run.curves[metric], run.curves[EVAL_PREFIX + metric]) for run in runs]
        if any(len(curve) > 1 for pair in curves for curve in pair):
            latest = (float(curve.values[-1]) if curve and len(runs) == 1 else None for curve in curves[0])
            is_zero = not any(curve.values.any() for pair in curves for curve in pair)
            cards.append(Card(metric, chart(metric, curves), is_zero, *latest))
    return cards


def _speed(run: History) -> Iterator[tuple[str, str]]:
    curves, plan = run.curves, run.notes.plan
    if seconds := curves["seconds"]:
        yield "Time in steps", duration(seconds.values.sum())
        yield "Median step", duration(float(np.median(seconds.values)))
        yield "Tokens run", f"{curves['tokens'].values.sum():,.0f}"
    for metric in ("tokens_per_second", "mfu"):
        if curve := curves[metric]:
            yield title(metric), figure(metric, float(np.median(curve.values)))
    if memory := curves["peak_memory"]:
        yield "Peak memory", size(memory.values.max())
    if plan:
        yield "Weights and optimiser", size(plan["memory"])
        yield "Trained parameters", f"{plan['parameters']:,}"
        yield "Hardware", f"{plan['processes']} × {plan['device'].upper()}, {run.setting('model.precision')}"


def _exchanges(before: Sequence[Line], after: Sequence[Line]) -> list[dict[str, Any]]:
    """Each prompt with its completions. Eval prompts recur in order, and those of two training steps do not."""
    recur = [line.get("prompt") for line in before] == [line.get("prompt") for line in after]
    exchanges: dict[Any, dict[str, Any]] = {}
    for side, lines in (("Before", before), ("After", after)):
        for index, line in enumerate(lines):
            # Two rows may differ only in their images, so a prompt's text is no key.
            key = index if recur else (side, line.get("origin", index))
            exchange = exchanges.setdefault(key, {"turns": _turns(line.get("prompt")), "completions": []})
            exchange["completions"].append({**line, "side": side, "reply": shorten(str(line["reply"]), LONGEST_TEXT)})
    return list(exchanges.values())


def _turns(prompt: Any) -> list[tuple[str, str]]:
    if not isinstance(prompt, list):
        return [("", shorten(str(prompt), LONGEST_TEXT))]
    return [(str(turn.get("role", "")), shorten(text_of(turn.get("content")), LONGEST_TEXT)) for turn in prompt[-4:]]
