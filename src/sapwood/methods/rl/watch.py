"""Plain warnings for when a run is not learning, or not learning what it seems to."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sapwood.config.methods import GRPOSettings, PairwiseOPMDSettings, PolicyGradientSettings, VLPOSettings
from sapwood.config.root import Config

logger = logging.getLogger(__name__)

CLIP_KEYS = ("clip_low", "clip_high", "dual_clip", "ratio", "value_clip")


@dataclass(frozen=True)
class Rule:
    metric: str
    steps: int  # the rule judges the metric's mean over this many steps
    is_broken: Callable[[float], bool]
    text: str
    topic: str = ""  # rules that see one cause share a topic, which is warned of once


SOLVED = "Unless the task is solved, check the rewards in samples.jsonl, or raise rollout.group_size or its temperature"
FRESHER = "Their sampler is far from the trainer: lower rollout.max_staleness or the rate, or log new rollouts"
UPDATE_RULES = (
    Rule("kl", 1, lambda x: x > 2, "the KL to the starting policy is {:.2f} a token. Raise method.kl_coefficient"),
    Rule("clip_fraction", 3, lambda x: x > 0.3, "{:.0%} of tokens are clipped. Lower method.updates or the rate"),
    Rule("effective_sample_size", 3, lambda x: x < 0.5, f"rollouts count for {{:.0%}} of their number. {FRESHER}"),
)
SAMPLING_RULES = (
    Rule("no_signal", 3, lambda x: x == 1, f"the rewards have given no signal of late. {SOLVED}", "signal"),
    Rule("no_signal", 10, lambda x: x > 0.9, f"{{:.0%}} of recent groups gave no signal. {SOLVED}", "signal"),
    Rule("reward_spread", 3, lambda x: x < 1e-12, f"all completions score the same: no signal. {SOLVED}", "signal"),
    Rule(
        "truncated", 3, lambda x: x > 0.5, "{:.0%} of recent completions were truncated. Raise rollout.max_new_tokens"
    ),
    Rule(
        "unscored", 3, lambda x: x > 0.5, "the rewards gave None for {:.0%} of recent completions, which teach nothing"
    ),
    Rule("out_of_turns", 3, lambda x: x > 0.5, "{:.0%} of recent episodes ran out of turns. Raise rollout.max_turns"),
    Rule("tool_errors", 5, lambda x: x > 0.5, "{:.0%} of recent tool calls went wrong. Read them in samples.jsonl"),
    Rule("entropy", 5, lambda x: x < 0.02, "the entropy has fallen to {:.3f}, so the completions barely vary"),
)
GAP_RULE = Rule("sampler_gap", 3, lambda x: x > 0.1, "sampler and trainer differ by {:.2f} nats a token. Try fp32")


class Watch:
    def __init__(self, steps: int, *, online: bool, on_policy: bool) -> None:
        """`on_policy` if nothing but rounding should part the sampler from the trainer."""
        rules = [*UPDATE_RULES, *(SAMPLING_RULES if online else ()), *([GAP_RULE] if on_policy else ())]
        self._recent = {rule: deque[float](maxlen=min(rule.steps, steps)) for rule in rules}
        self._said: set[str] = set()

    def observe(self, metrics: Mapping[str, Any]) -> None:
        for rule, recent in self._recent.items():
            topic, value = rule.topic or rule.metric, metrics.get(rule.metric, math.nan)
            if topic in self._said or math.isnan(value):
                continue
            recent.append(value)
            if len(recent) == recent.maxlen and rule.is_broken(fmean(recent)):
                logger.warning("At step %d, %s.", metrics["step"], rule.text.format(fmean(recent)))
                self._said.add(topic)


def warn_of_settings(config: Config) -> None:
    """These are valid, and are what other trainers do, but seldom have the effect that is meant."""
    method = config.method
    assert isinstance(method, PolicyGradientSettings)
    fields = type(method).model_fields
    clips = [key for key in CLIP_KEYS if key in fields and getattr(method, key) != fields[key].default]
    if clips and method.updates == 1:
        logger.warning("method.%s acts only from a batch's second update on. Raise method.updates.", clips[0])
    if isinstance(method, VLPOSettings) and method.updates == 1:
        logger.warning(
            "In a batch's first update each latent is at its mean and has no gradient. Raise method.updates."
        )
    if method.kl_kind == "weighted":
        logger.warning("The weighted KL is far below the true one, and barely holds the policy. Prefer k3 or full.")
    if method.kl_coefficient and method.kl_in == "loss" and method.kl_kind == "k1":
        logger.warning("In the loss, k1's gradient has mean zero, so it barely holds the policy. Prefer k3 or full.")
    if isinstance(method, GRPOSettings) and method.kl_in == "reward" and method.std != "none":
        logger.warning(
            "GRPO standardises each group, so where rewards tie, a KL in the reward gets full-size advantages "
            "whatever its coefficient. Set method.kl_in=loss or method.std=none."
        )
    if isinstance(method, PairwiseOPMDSettings) and method.kl_coefficient and method.kl_in == "reward":
        logger.warning(
            "pairwise_opmd centres the raw scores, so a KL in the reward is only logged. Set method.kl_in=loss."
        )
    if any("\\n" in text for text in config.rollout.stop):
        logger.warning("rollout.stop holds a backslash and an n. For a line break, write rollout.stop='\"\\n\"'.")
