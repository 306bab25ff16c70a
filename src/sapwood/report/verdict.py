"""Says in plain words whether a run learned, and what in its curves should worry its owner."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sapwood.data.wording import count
from sapwood.report.figures import figure, title
from sapwood.report.history import HELD_OUT, Curves

# The first of these that a run has decides its verdict. 1 marks those in which more is better.
JUDGED = {"reward": 1, "loss": -1, "reward_accuracy": 1, "ranking_accuracy": 1, "exact_match": 1, "f1": 1, "rougeL": 1}
SLIGHT = 0.01  # a relative change below this is no change

Tone = Literal["better", "worse", "level"]


@dataclass(frozen=True)
class Change:
    metric: str
    before: float
    after: float

    @property
    def tone(self) -> Tone:
        gain = (self.after - self.before) * JUDGED.get(self.metric, 0)
        if abs(gain) <= SLIGHT * max(abs(self.before), abs(self.after)):
            return "level"
        return "better" if gain > 0 else "worse"

    def __str__(self) -> str:
        name = title(self.metric)
        name = name if name[:2].isupper() else name.lower()
        before, after = figure(self.metric, self.before), figure(self.metric, self.after)
        if before == after:
            return f"{name} stayed at {after}"
        return f"{name} {'rose' if self.after > self.before else 'fell'} from {before} to {after}"


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    detail: str
    changes: list[Change]  # of held-out figures, or where there are none, of the training steps'


@dataclass(frozen=True)
class Concern:
    name: str
    text: str


def verdict(curves: Curves) -> Verdict:
    if changes := _changes(curves, HELD_OUT):
        judged = [change for change in changes if change.metric in JUDGED][:2] or changes[:1]
        tone, detail = judged[0].tone, f"Held-out {', and '.join(map(str, judged))}."
        if {change.tone for change in judged} == {"better", "worse"}:
            return Verdict("level", "The held-out figures disagree.", detail, changes)
        words = {"better": "improved", "worse": "got worse", "level": "barely changed"}[tone]
        return Verdict(tone, f"The model {words} on held-out data.", detail, changes)
    changes = [change for change in _changes(curves, "") if change.metric in JUDGED]
    detail = f"Training {changes[0]}. " if changes else ""
    if any(name.startswith(HELD_OUT) for name in curves):
        detail += "Held-out figures have been taken only once; train.eval_every sets how often they are."
        return Verdict("level", "It is too early to tell.", detail, changes)
    detail += "To see whether the model does better on new rows, set data.eval or data.eval_fraction."
    return Verdict("level", "Nothing was held out, so there is no verdict.", detail, changes)


def _changes(curves: Curves, prefix: str) -> list[Change]:
    names = [name.removeprefix(prefix) for name in curves if name.startswith(prefix)]
    if len(parts := [name for name in names if name.startswith("reward/")]) == 1:
        names.remove(*parts)  # it would repeat the reward
    order = [*(name for name in JUDGED if name in names), *(name for name in names if name not in JUDGED)]
    return [Change(name, curve.start, curve.end) for name in order if len(curve := curves[prefix + name]) > 1]


def concerns(curves: Curves) -> list[Concern]:
    checks = (_skipped, _overfitting, _collapse, _no_signal, _truncation, _runaway_kl, _runaway_length)
    return [concern for check in checks for concern in check(curves)]


def _skipped(curves: Curves) -> Iterator[Concern]:
    if curves.skipped:
        yield Concern(
            "Non-finite steps",
            f"{count(len(curves.skipped), 'step')}, from step {curves.skipped[0]:,}, had a non-finite loss or gradient "
            "and changed nothing. Lower train.learning_rate, or set model.precision=fp32.",
        )


def _overfitting(curves: Curves) -> Iterator[Concern]:
    metric = "reward" if curves["reward"] and curves[f"{HELD_OUT}reward"] else "loss"
    held_out, training, sign = curves[HELD_OUT + metric], curves[metric], JUDGED[metric]
    if len(held_out) < 2 or len(training) < 2:
        return
    best = int((sign * held_out.values).argmax())
    step, top = int(held_out.steps[best]), float(held_out.values[best])
    until = training.values[training.steps <= step][-training.window :]
    went_on = sign * (training.end - (until.mean() if len(until) else training.start)) > 0
    # A reward is a mean of a few coarse scores, so it wanders more than a loss does.
    slack = 0.1 * np.abs(held_out.values).max() if metric == "reward" else 0.02 * abs(held_out.start)
    if went_on and sign * (top - held_out.end) > slack:
        yield Concern(
            "Overfitting",
            f"Held-out {metric} was best at step {step:,} ({figure(metric, top)}) and has since gone to "
            f"{figure(metric, held_out.end)}, while training {metric} kept improving. "
            f"Train for fewer steps, add data, or keep the best step with train.keep_best={HELD_OUT}{metric}.",
        )


def _collapse(curves: Curves) -> Iterator[Concern]:
    for prefix, rows in ((HELD_OUT, "held-out"), ("", "training")):
        chosen, reward = curves[f"{prefix}logprob_chosen"], curves[f"{prefix}reward_chosen"]
        if len(chosen) < (2 if prefix else 6) or (reward and reward.end > reward.start):
            continue  # longer replies lower a step's sum too, but not its reward
        if chosen.start - chosen.end > max(5.0, 0.5 * abs(chosen.start)):
            yield Concern(
                "Chosen log-probability is collapsing",
                f"On {rows} rows it fell from {figure('', chosen.start)} to {figure('', chosen.end)}, so the model is "
                "moving away from both replies. Lower train.learning_rate, raise method.beta, or run sft first.",
            )
            return


def _no_signal(curves: Curves) -> Iterator[Concern]:
    flat, spread, reward = curves["no_signal"], curves["reward_spread"], curves["reward"]
    if (flat and flat.end > 0.9) or (spread and spread.end < 1e-12):
        is_solved = reward and reward.end > reward.start
        yield Concern(
            "No reward signal",
            "In the last steps nearly all replies to a prompt scored the same, which teaches nothing. "
            + (
                "The reward has risen, so the task may be solved: stop here, or add harder prompts."
                if is_solved
                else "Check the rewards in samples.jsonl, or raise rollout.group_size or rollout.temperature."
            ),
        )


def _truncation(curves: Curves) -> Iterator[Concern]:
    if (truncated := curves["truncated"] or curves[f"{HELD_OUT}truncated"]) and truncated.end > 0.5:
        yield Concern(
            "Most replies are truncated",
            f"{truncated.end:.0%} of the latest replies reached the limit before they stopped. "
            "Raise rollout.max_new_tokens, or reward replies that stop.",
        )


def _runaway_kl(curves: Curves) -> Iterator[Concern]:
    # KTO logs a `kl` too, which is a sum over a reply.
    if (kl := curves["kl"]) and not curves["reward_margin"] and (latest := max(kl.end, kl.values[-1])) > 2:
        yield Concern(
            "Runaway KL",
            f"The KL to the starting policy has reached {latest:.3g} a token. Read the replies for signs of a gamed "
            "reward, and raise method.kl_coefficient or lower train.learning_rate.",
        )


def _runaway_length(curves: Curves) -> Iterator[Concern]:
    length = curves["reply_length"] or curves[f"{HELD_OUT}reply_length"]
    if length and length.end > max(2 * length.start, length.start + 16):
        yield Concern(
            "Runaway length",
            f"Replies grew from {length.start:,.0f} to {length.end:,.0f} tokens. Unless the task needs that, "
            "check whether the reward or the data favours length for its own sake.",
        )
