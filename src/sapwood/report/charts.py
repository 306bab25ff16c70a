"""Curves as inline SVG. pygal draws them, and the page's own CSS colours them. No user's text goes through here."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pygal
from markupsafe import Markup
from numpy.typing import NDArray

from sapwood.report.figures import figure, is_share, size
from sapwood.report.history import Curve

MOST_POINTS = 120  # on a line, however long the run
SMOOTHED_FROM = 40  # steps
EXACT = {"learning_rate", "peak_memory", "kl_coefficient"}  # these have no noise to smooth

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    points: Points
    classes: str
    has_dots: bool = False


def chart(metric: str, runs: Sequence[tuple[Curve, Curve]]) -> Markup:
    """`runs` holds each run's training and eval curve, either of which may be empty."""
    lines = []
    for index, (training, eval_curve) in reversed([*enumerate(runs)]):  # the leader is drawn on top
        is_noisy = len(training) >= SMOOTHED_FROM and metric not in EXACT
        if is_noisy and len(runs) == 1:
            lines.append(Line(_extremes(training), "raw run-0"))
        if training:
            lines.append(Line(_means(training, is_noisy), f"run-{index}", len(training) == 1))
        if eval_curve:
            classes = "eval " + (f"run-{index}" if len(runs) > 1 else "run-1")
            lines.append(Line(_means(eval_curve, False), classes, len(eval_curve) <= 25))
    return _draw(metric, lines, max(curve.steps[-1] for pair in runs for curve in pair if curve))


def _buckets(curve: Curve) -> NDArray[np.int64]:
    """Where each of at most `MOST_POINTS` runs of steps begins."""
    return np.unique(np.linspace(0, len(curve), MOST_POINTS, endpoint=False).astype(np.int64))


def _means(curve: Curve, smooth: bool) -> Points:
    starts = _buckets(curve)
    sizes = np.diff(starts, append=len(curve))
    steps, values = (np.add.reduceat(column, starts) / sizes for column in (curve.steps, curve.values))
    if smooth:
        kernel = np.array([1.0, 3, 5, 6, 5, 3, 1])
        values = np.convolve(values, kernel, "same") / np.convolve(np.ones(len(values)), kernel, "same")
    return list(zip(steps.tolist(), values.tolist(), strict=True))


def _extremes(curve: Curve) -> Points:
    """Each bucket's lowest and highest step, so that a spike in a long run still shows."""
    starts = _buckets(curve)
    parts = zip(starts, np.split(curve.values, starts[1:]), strict=True)
    kept = np.unique([start + at for start, part in parts for at in (part.argmin(), part.argmax())])
    return list(zip(curve.steps[kept].tolist(), curve.values[kept].tolist(), strict=True))


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round values from `low` to `high`. pygal's own double their gap, which gives 0.16 and 0.32."""
    rough = max((high - low) / 6, least_gap)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [gap * index for index in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def _power(value: float) -> int:
    return math.floor(math.log10(value) + 1e-6)


def _draw(metric: str, lines: Sequence[Line], last: float) -> Markup:
    values = [value for line in lines for _, value in line.points]
    last, low, high = max(float(last), 1), min(values), max(values)
    if metric in ("tokens_per_second", "peak_memory", "mfu", "learning_rate"):
        low = min(low, 0.0)
    if high - low <= 1e-4 * abs(high) + 1e-30:
        margin = 0.05 * abs(high) if abs(high) > 1e-30 else 1.0
        low, high = low - margin, high + margin
        if is_share(metric) and 0 <= values[0] <= 1:
            low, high = max(low, 0.0), min(high, 1.0)
    low, high = low - 0.04 * (high - low) * bool(low), high + 0.04 * (high - low)
    unit = 1024.0 ** math.floor(math.log(max(high, 1), 1024)) if metric == "peak_memory" else 1.0
    ticks = [tick * unit for tick in _ticks(low / unit, high / unit)]
    # Enough digits to write every tick exactly.
    digits = max(3, _power(max(map(abs, ticks))) - _power(ticks[1] - ticks[0]) + 1)
    # pygal rounds very small numbers to zero, so it is given places between 0 and 1, with labels.
    plot = pygal.XY(width=360, height=200, margin=6, margin_right=14, css=[], js=[], show_legend=False)
    plot.config(range=(0, 1), xrange=(0, last), truncate_label=-1, dots_size=3.5)
    plot.y_labels = [
        {"value": (tick - low) / (high - low), "label": _label(metric, tick, digits, unit)} for tick in ticks
    ]
    plot.x_labels = [{"value": tick, "label": _step(tick)} for tick in _ticks(0, last, least_gap=1)]
    for line in lines:
        plot.add("", [(step, (value - low) / (high - low)) for step, value in line.points], show_dots=line.has_dots)
    return _inline(ElementTree.fromstring(plot.render()), lines)


def _label(metric: str, tick: float, digits: int, unit: float) -> str:
    return f"{tick / unit:g} {size(unit).split()[1]}" if unit > 1 else figure(metric, tick, digits)


def _step(step: float) -> str:
    return f"{step / 1000:g}k" if step >= 1000 else f"{step:g}"


def _inline(svg: ElementTree.Element, lines: Sequence[Line]) -> Markup:
    """Without pygal's script, style and tooltips, and with each line's own classes."""
    for node in list(svg.iter()):
        node.tag = node.tag.rpartition("}")[2]
        node[:] = [child for child in node if not re.search(r"(defs|title|desc|rect)$", child.tag)]
        if series := re.match(r"series serie-(\d+)", node.get("class", "")):
            node.set("class", f"series {lines[int(series[1])].classes}")
        for key in node.attrib.keys() & {"d", "x", "y", "cx", "cy"}:
            node.set(key, re.sub(r"(\.\d)\d+\b", r"\1", node.attrib[key]))
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "aria-hidden": "true"}
    return Markup(ElementTree.tostring(svg, encoding="unicode"))
