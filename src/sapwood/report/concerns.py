"""What in a run's curves should worry its owner."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sapwood.config.train import RUINOUS_RATE
from sapwood.data.wording import count
from sapwood.evaluation.figures import JUDGED, SLIGHT
from sapwood.report.figures import figure
from sapwood.report.history import EVAL_PREFIX, Curves, History

NO_LOSS = 0.01  # nats a token. Near zero, a loss can double and still mean nothing.
UNUSED_LATENTS = "The latents are not used"


@dataclass(frozen=True)
class Concern:
    name: str
    text: str


def concerns(run: History) -> list[Concern]:
    of_run = (_overfitting, _truncation, _sampler_gap, unused_latents)
    of_curves = (_high_rate, _skipped, _collapse, _no_signal, _runaway_kl, _runaway_length, _episodes)
    found = [Concern("Damage", loss) for loss in run.losses]
    found += [concern for check in of_curves for concern in check(run.curves)]
    return found + [concern for check in of_run for concern in check(run)]


def _high_rate(curves: Curves) -> Iterator[Concern]:
    rate, loss = curves["learning_rate"].values.max(initial=0), curves["loss"]
    # Some adapters do learn at a tenth of that.
    if rate >= RUINOUS_RATE or (rate >= RUINOUS_RATE / 10 and loss and loss.end >= loss.values[0]):
        yield Concern(
            "The learning rate is too high",
            f"train.learning_rate is {rate:g}, and each step moves a weight by about that much. "
            "Usual rates are from 1e-6 to 1e-3.",
        )


def _skipped(curves: Curves) -> Iterator[Concern]:
    if steps := curves.non_finite:
        yield Concern(
            "Non-finite steps",
            f"{count(len(steps), 'step')}, from step {steps[0]:,}, had a non-finite loss or gradient "
            "and changed nothing. Lower train.learning_rate, or set model.precision=fp32.",
        )
    if len(curves.idle) > curves.count / 2:
        if curves["kept_share"] and not curves["kept_share"].values.all():
            remedy = "Steps that keep no group are skipped. Raise train.batch_size or method.max_accuracy"
        elif curves["unscored"] or curves["no_signal"]:
            remedy = "A prompt teaches only if its completions are scored, and differently. Check the rewards"
        elif any(_high_rate(curves)):
            remedy = "The weights have grown until the loss is flat. Lower train.learning_rate"
        else:
            remedy = "The loss was flat. Check it, and check the rows with `sapwood inspect`"
        yield Concern(
            "Skipped steps",
            f"{len(curves.idle):,} of {count(curves.count, 'step')}, from step {curves.idle[0]:,}, "
            f"had no gradient. {remedy}.",
        )


def _overfitting(run: History) -> Iterator[Concern]:
    curves = run.curves
    metric = "reward" if curves["reward"] and curves[f"{EVAL_PREFIX}reward"] else "loss"
    eval_curve, training, sign = curves[EVAL_PREFIX + metric], curves[metric], JUDGED[metric]
    if len(eval_curve) < 2 or len(training) < 2:
        return
    best = int((sign * eval_curve.values).argmax())
    step, top = int(eval_curve.steps[best]), float(eval_curve.values[best])
    until = training.values[training.steps <= step][-training.window :]
    went_on = sign * (training.end - (until.mean() if len(until) else training.start)) > 0
    # A reward is a mean of a few coarse scores, so it wanders more than a loss does.
    slack = 0.1 * np.abs(eval_curve.values).max() if metric == "reward" else 0.02 * abs(eval_curve.start)
    if fall := run.change(metric, step, int(eval_curve.steps[-1]), picked=True):
        slack = math.inf if fall.is_open else slack
    elif metric == "reward" and run.eval_rows:
        slack = max(slack, math.sqrt(2 / run.eval_rows))  # two standard errors, for scores from 0 to 1
    if went_on and sign * (top - eval_curve.end) > slack:
        yield Concern(
            "Overfitting",
            f"Eval {metric} was best at step {step:,} ({figure(metric, top)}) and has since gone to "
            f"{figure(metric, eval_curve.end)}, while training {metric} kept improving. "
            f"Train for fewer steps, add data, or keep the best step with train.keep_best={EVAL_PREFIX}{metric}.",
        )


def _collapse(curves: Curves) -> Iterator[Concern]:
    for prefix, rows in ((EVAL_PREFIX, "eval"), ("", "training")):
        chosen, reward = curves[f"{prefix}logprob_chosen"], curves[f"{prefix}reward_chosen"]
        if len(chosen) < (2 if prefix else 6):
            continue
        has_gained = (
            reward and reward.end > reward.start
        )  # longer completions lower a step's sum too, but not its reward
        if not has_gained and chosen.start - chosen.end > max(5.0, 0.5 * abs(chosen.start)):
            yield Concern(
                "Chosen log-probability is collapsing",
                f"On {rows} rows it fell from {figure('', chosen.start)} to {figure('', chosen.end)}, so the model is "
                "moving away from both completions. Lower train.learning_rate, raise method.beta, or run sft first.",
            )
            return
        if chosen.steps[-1] >= curves.step:
            return  # the eval rows stay the same, so they settle it


def _no_signal(curves: Curves) -> Iterator[Concern]:
    flat, spread, reward = curves["no_signal"], curves["reward_spread"], curves["reward"]
    if (flat and flat.end > 0.9) or (spread and spread.end < 1e-12):
        # One lucky completion lifts the mean too, but by less than the completions differ.
        is_solved = reward and reward.end - reward.start > spread.values.max(initial=0)
        yield Concern(
            "No reward signal",
            "In the last steps nearly all completions for a prompt scored the same, which teaches nothing. "
            + (
                "The reward has risen, so the task may be solved: stop here, or add harder prompts."
                if is_solved
                else "Check the rewards in samples.jsonl, or raise rollout.group_size or rollout.temperature."
            ),
        )


def _truncation(run: History) -> Iterator[Concern]:
    if (truncated := run.curves["truncated"] or run.curves[f"{EVAL_PREFIX}truncated"]) and truncated.end > 0.5:
        reward = ", or reward completions that stop" * bool(run.curves["no_signal"])  # which only RL logs
        yield Concern(
            "Most completions are truncated",
            f"{truncated.end:.0%} of the latest completions reached the limit before they stopped. "
            f"Raise rollout.max_new_tokens{reward}.",
        )


def _runaway_kl(curves: Curves) -> Iterator[Concern]:
    # KTO logs a `kl` too, which is a sum over a completion.
    if (kl := curves["kl"]) and not curves["reward_margin"] and (latest := max(kl.end, kl.values[-1])) > 2:
        yield Concern(
            "Runaway KL",
            f"The KL to the starting policy has reached {latest:.3g} a token. Read the samples for signs of a gamed "
            "reward, and raise method.kl_coefficient or lower train.learning_rate.",
        )


def _runaway_length(curves: Curves) -> Iterator[Concern]:
    length = curves["reply_length"] or curves[f"{EVAL_PREFIX}reply_length"]
    if length and length.end > max(2 * length.start, length.start + 16):
        yield Concern(
            "Runaway length",
            f"Completions grew from {length.start:,.0f} to {length.end:,.0f} tokens. Unless the task needs that, "
            "check whether the reward or the data favours length for its own sake.",
        )


def _episodes(curves: Curves) -> Iterator[Concern]:
    if (failed := curves["failed"]) and (share := float(failed.values.mean())) > 0.1:
        yield Concern(
            "Failed episodes",
            f"{share:.0%} of the episodes were left out, since the environment, the agent or a tool broke or timed "
            "out. samples.jsonl gives each one's failure.",
        )
    if (unfinished := curves["out_of_turns"]) and unfinished.end > 0.5:
        yield Concern(
            "Most episodes run out of turns",
            f"{unfinished.end:.0%} of the latest episodes reached the limit. Raise rollout.max_turns, or reward "
            "episodes that end.",
        )
    if (errors := curves["tool_errors"]) and errors.end > 0.5:
        yield Concern(
            "Most tool calls fail",
            f"{errors.end:.0%} of the latest calls were malformed or raised. Read the episodes; clearer docstrings or "
            "a short supervised start on good calls usually help.",
        )


def _sampler_gap(run: History) -> Iterator[Concern]:
    """The importance weights correct a small gap. Past these marks, they discard much of each step."""
    gap, size, corrected = (run.curves[name] for name in ("sampler_gap", "effective_sample_size", "corrected_fraction"))
    signs = []
    if has_grown := gap and gap.end > max(0.05, 3 * gap.start):
        signs.append(f"Their log-probabilities differed by {gap.start:.2g} nats a token, and now by {gap.end:.2g}.")
    if size and size.end < 0.5:
        signs.append(f"The effective sample size is {size.end:.0%} of the latest batches.")
    if corrected and corrected.end > 0.1:
        signs.append(f"{corrected.end:.0%} of the latest tokens had their weight truncated or masked.")
    if run.curves["staleness"].values.any():
        remedy = "Lower rollout.max_staleness or train.learning_rate."
    elif run.setting("rollout.server"):
        remedy = "Serve the model in the trainer's precision, with no quantisation."
    else:
        remedy = "Lower train.learning_rate, or set model.precision=fp32."
    if signs:
        name = f"The gap between sampler and trainer is {'growing' if has_grown else 'wide'}"
        yield Concern(name, " ".join([*signs, remedy]))


def unused_latents(run: History) -> Iterator[Concern]:
    """Generated answers decide if any was judged right, and otherwise the loss of the rows' own text."""
    changes = list(filter(None, map(run.zeroing, JUDGED)))
    if not (change := min(changes, key=lambda each: each.before == each.after == 0, default=None)):
        return
    cost = (change.before - change.after) * JUDGED[change.metric]
    figures = (
        f"Eval {change.name} is {figure(change.metric, change.before)} with them, and "
        f"{figure(change.metric, change.after)} with zeros in their place"
    )
    if cost <= max(SLIGHT * abs(change.before), NO_LOSS * change.metric.endswith("loss")):
        remedy = {2: "method.hide_question_images=true", 3: "method.edge_mask_ratio"}.get(run.setting("method.stage"))
        yield Concern(
            UNUSED_LATENTS,
            f"{figures}, so the model answers past them. Use a task that needs the auxiliary image, or hide the "
            f"question's with {remedy or 'an edge mask in stage 3'}.",
        )
    elif change.is_open:
        yield Concern("The latents may not be used", f"{figures}, which may be chance. {change.what_would_settle}")
