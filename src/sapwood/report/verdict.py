"""Says in plain words whether a run learned, and how sure that is."""

import shlex
from dataclasses import dataclass

from sapwood.data.wording import count
from sapwood.evaluation.figures import JUDGED
from sapwood.report.changes import Change, Tone
from sapwood.report.concerns import UNUSED_LATENTS, unused_latents
from sapwood.report.history import EVAL_PREFIX, ZEROED, History

HEADLINES = {"better": "improved", "worse": "got worse", "level": "barely changed"}
INCIDENTAL = {"reply_length", "entropy", "truncated", "unscored", "no_class"}  # these come after the other figures


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    detail: str
    changes: list[Change]  # of eval figures, or where there are none, of the training steps'


def verdict(run: History) -> Verdict:
    """One figure decides it, which is chosen before any is seen. It is of the last model, in model/."""
    curves, changes = run.curves, _changes(run, EVAL_PREFIX)
    if curves.is_unchanged:
        # A step that ran tokens has a gradient of zero, which AdamW still decays the weights with.
        decay = ", but for any weight decay" if curves.idle and curves["tokens"].values.any() else ""
        detail = f"Every step was skipped ({curves.count:,} of {curves.count:,}), so its weights are as they began"
        return Verdict("worse", "The model is unchanged.", f"{detail}{decay}.", changes)
    judged = [curves[EVAL_PREFIX + name] for name in JUDGED if curves[EVAL_PREFIX + name]]
    if judged and judged[0].steps[-1] < curves.measured[-1]:
        detail = f"The eval figure at step {curves.measured[-1]:,} is not a number. See metrics.jsonl."
        return Verdict("worse", "The model could not be measured.", detail, [])
    if changes:
        return _compared(run, changes)
    changes = [change for change in _changes(run, "") if change.metric in JUDGED]
    detail = f"Training {changes[0]}. " if changes else ""
    if curves.measured:
        detail += "Eval figures have been taken only once; train.eval_every sets how often they are."
        return Verdict("level", "It is too early to tell.", detail, changes)
    detail += "To see whether the model does better on new rows, set data.eval or data.eval_fraction."
    return Verdict("level", "Nothing was held out, so there is no verdict.", detail, changes)


def _compared(run: History, changes: list[Change]) -> Verdict:
    first = changes[0]
    if first.metric not in JUDGED:
        return Verdict(
            "level", "No eval loss or reward was measured, so there is no verdict.", f"Eval {first}.", changes
        )
    steps = run.curves[EVAL_PREFIX + first.metric].steps
    rows = first.difference.rows if first.difference else run.eval_rows
    opening = f"Eval {first}" + (f", on {count(rows, 'row')}" if rows else "")
    if first.difference and (groups := first.difference.groups):
        opening += f" (which count as {groups:,}, since some share a prompt or a completion)"
    if steps[0] or steps[-1] < run.curves.step:  # a fork, or a run that has gone on since
        opening += f", between steps {steps[0]:,.0f} and {steps[-1]:,.0f}"
    sentences = [f"{opening}{_with_interval(first)}."]
    if first.is_open:
        is_paired = first.difference and first.difference.is_paired
        sentences.append(f"That may be chance. {first.what_would_settle}" if is_paired else _without_rows(run, first))
    elif first.metric == "loss" and run.setting("method.name") == "distill":
        sentences.append(_distilled(run))
    elif first.tone == "better" and first.metric.endswith("loss"):
        sentences.append("Learning only the rows' format lowers a loss too; reward or eval.metrics judges the answers.")
    if run.best is not None and run.best != steps[-1] and (best := run.change(first.metric, int(steps[0]), run.best)):
        words = "may differ from the start only by chance" if best.is_open else HEADLINES[best.tone]
        sentences.append(f"The model in best/, of step {run.best:,}, {words}: {best}{_with_interval(best)}.")
    headline = "The result is not certain." if first.is_open else f"The model {HEADLINES[first.tone]} on eval data."
    for concern in unused_latents(run):
        headline += f" Zeroing its latents {'costs' if concern.name == UNUSED_LATENTS else 'may cost'} nothing."
    return Verdict(first.tone, headline, " ".join(sentences), changes)


def _distilled(run: History) -> str:
    where = "the student's own" if run.setting("method.on_policy") == 1 else "the rows'"
    return (
        f"That is the divergence from the teacher on {where} completions, in nats a token. It says how alike the two "
        "are; reward or eval.metrics judges the answers."
    )


def _with_interval(change: Change) -> str:
    if not (change.interval and change.difference):
        return ""
    picks = change.difference.picks
    allowance = f" that allows for {picks:,} eval passes" * (picks > 1)
    return f": {change.interval}, with a 95% interval{allowance}"


def _without_rows(run: History, change: Change) -> str:
    sides = (run.curves[f"{EVAL_PREFIX}reward_{side}"] for side in ("chosen", "rejected"))
    if change.metric == "reward_accuracy" and sum(map(bool, sides)) == 1:
        return "The eval rows all have the same label, so they cannot show that the model tells good from bad."
    models = shlex.quote(str(run.folder)), shlex.quote(str(run.setting("model.name")))
    command = f"sapwood eval {shlex.quote(str(run.folder / 'config.yaml'))} model={models[0]} eval.baseline={models[1]}"
    return f"The run lacks each row's figures, so chance cannot be ruled out. `{command}` measures them."


def _changes(run: History, prefix: str) -> list[Change]:
    names = [name.removeprefix(prefix) for name in run.curves if name.startswith(prefix) and ZEROED not in name]
    if len(parts := [name for name in names if name.startswith("reward/")]) == 1:
        names.remove(*parts)  # it would repeat the reward
    changes = []
    others = sorted((name for name in names if name not in JUDGED), key=INCIDENTAL.__contains__)
    for name in [*(name for name in JUDGED if name in names), *others]:
        if len(curve := run.curves[prefix + name]) > 1:
            paired = run.change(name, int(curve.steps[0]), int(curve.steps[-1])) if prefix else None
            changes.append(Change(name, curve.start, curve.end, paired.difference if paired else None))
    return changes
