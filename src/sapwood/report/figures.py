"""Metrics' names and values as people read them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from sapwood.data.wording import printable

_TITLES = {
    "logprob_chosen": "Chosen log-probability",
    "logprob_rejected": "Rejected log-probability",
    "reward_chosen": "Chosen reward",
    "reward_rejected": "Rejected reward",
    "grad_norm": "Gradient norm",
    "no_signal": "Groups with no signal",
    "truncated": "Truncated completions",
    "unscored": "Unscored completions",
    "seconds": "Seconds a step",
    "tokens": "Tokens a step",
    "tokens_per_second": "Tokens a second",
    "mfu": "Model FLOP utilisation",
    "rougeL": "ROUGE-L",
    "macro_f1": "Macro F1",
    "no_class": "Answers with no class",
    "valid_json": "Valid JSON",
    "json_accuracy": "JSON accuracy",
    "turns": "Turns an episode",
    "tool_calls": "Tool calls an episode",
    "out_of_turns": "Episodes out of turns",
    "failed": "Failed episodes",
    "sampler_gap": "Gap between sampler and trainer",
    "importance_ratio_min": "Lowest importance ratio",
    "importance_ratio_max": "Highest importance ratio",
    "corrected_fraction": "Tokens truncated or masked",
    "staleness_max": "Highest staleness",
    "rollout_wait": "Seconds waiting for rollouts",
    "on_policy": "Examples on-policy",
    "teacher_divergence": "Divergence from the teacher",
    "distill_loss": "Distillation loss",
}
_SHARES = {"no_signal", "truncated", "unscored", "clip_fraction", "exact_match", "mfu", "on_policy"}
_SHARES |= {"macro_precision", "macro_recall", "macro_f1", "no_class", "valid_calls", "valid_json", "valid_schema"}
_SHARES |= {"win_rate", "success", "tool_errors", "out_of_turns", "failed"}
_SHARES |= {"effective_sample_size", "corrected_fraction"}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def inert(text: str) -> str:
    """`text` with whatever a terminal would obey, or would reorder a line, written out. Joiners are kept."""
    return printable(text, keep="\n\t\u00a0\u200c\u200d\u3000")


def title(metric: str) -> str:
    if metric.startswith("zeroed/"):
        return f"{title(metric.removeprefix('zeroed/'))}, latents zeroed"
    if "/" in metric:  # a user named it
        return metric
    return _TITLES.get(metric) or re.sub(r"\bkl\b", "KL", metric.replace("_", " ").capitalize(), flags=re.IGNORECASE)


def in_sentence(metric: str) -> str:
    name = title(metric)
    return name if name[:2].isupper() or "/" in metric else name[:1].lower() + name[1:]


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def is_share(metric: str) -> bool:
    metric = metric.removeprefix("zeroed/")
    return metric in _SHARES or (metric.endswith("accuracy") and "/" not in metric)


def figure(metric: str, value: float | None, digits: int = 3) -> str:
    if value is None or not is_number(value):
        return "-"
    if metric == "peak_memory":
        return size(value)
    if is_share(metric):
        return f"{value * 100:.{digits}g}%"
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}".replace("e-0", "e-")


def size(count: float) -> str:
    """`count` is of bytes."""
    power = max((power for power in range(1, 5) if count >= 1000 * 1024 ** (power - 1)), default=0)
    return f"{count / 1024**power:.3g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.2g} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


class Interval:
    """Gathers training steps, and gives their means every so many steps and at the last."""

    def __init__(self, every: int, last: int) -> None:
        self.every, self.last = every, last
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Empty until an interval ends."""
        for name, value in metrics.items():
            if name != "step" and is_number(value):
                self._values[name].append(value)
        if metrics["step"] % self.every and metrics["step"] != self.last:
            return {}
        values, self._values = self._values, defaultdict(list)
        return {name: fmean(each) for name, each in values.items()}
