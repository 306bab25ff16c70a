"""Plain warnings for when a run is not learning, or not learning what it seems to."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    metric: str
    limit: float
    steps: int  # the metric's mean over this many steps is held to the limit
    text: str
    below: bool = False


RULES = (
    Rule(
        "no_signal", 0.999, 3,
        "no recent reply scored differently from its baseline, so there is no signal to learn from. Unless the task "
        "is solved, check the rewards in samples.jsonl, or raise rollout.group_size or rollout.temperature",
    ),
    Rule("no_signal", 0.9, 10, "{value:.0%} of recent groups gave no signal. The prompts are too easy or too hard"),
    Rule("reward_spread", 1e-12, 3, "every recent step gave all its replies one score. Check the reward", below=True),
    Rule("truncated", 0.5, 3, "{value:.0%} of recent replies were truncated. Raise rollout.max_new_tokens"),
    Rule("unscored", 0.5, 3, "the rewards gave None for {value:.0%} of recent replies, which teach nothing"),
    Rule("entropy", 0.02, 5, "the entropy has fallen to {value:.3f}, so the replies barely vary", below=True),
    Rule("kl", 2.0, 1, "the KL to the starting policy is {value:.2f} a token. Raise method.kl_coefficient"),
    Rule("clip_fraction", 0.3, 3, "{value:.0%} of tokens are clipped. Lower method.updates or train.learning_rate"),
    Rule("sampler_gap", 0.1, 3, "sampler and trainer differ by {value:.2f} nats a token. Try model.precision=fp32"),
)  # fmt: skip


class Watch:
    """Gives each warning once."""

    def __init__(self, steps: int) -> None:
        self._recent = {rule: deque[float](maxlen=min(rule.steps, steps)) for rule in RULES}

    def observe(self, metrics: Mapping[str, Any]) -> None:
        for rule, recent in list(self._recent.items()):
            if rule.metric not in metrics:
                continue
            recent.append(metrics[rule.metric])
            value = fmean(recent)
            if len(recent) == recent.maxlen and (value < rule.limit if rule.below else value > rule.limit):
                logger.warning("At step %d, %s.", metrics["step"], rule.text.format(value=value))
                del self._recent[rule]
