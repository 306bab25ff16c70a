"""What `sapwood eval` found, as a table and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

from sapwood.data.wording import count, printable
from sapwood.evaluation.figures import Estimate, Evaluation
from sapwood.report.changes import Change
from sapwood.runtime.files import atomic

_WIDE_ENOUGH = 200  # so that no figure is cut or folded


def show(evaluation: Evaluation, *, stderr: bool) -> None:
    console = Console(
        stderr=stderr, width=_WIDE_ENOUGH, markup=False, highlight=False, emoji=False, force_jupyter=False
    )
    sides = ["model", "baseline", "difference"] if "baseline" in evaluation.models else ["model"]
    table = Table("Metric", *map(str.capitalize, sides), box=None, pad_edge=False)
    for name, estimates in evaluation.metrics.items():
        table.add_row(printable(name), *(_cell(estimates.get(side), side == "difference") for side in sides))
    for role, name in evaluation.models.items():
        console.print(f"{role.capitalize()}: {printable(name)}", soft_wrap=True)
    console.print(f"Measured on {count(evaluation.rows, 'row')}, with 95% intervals.\n")
    console.print(table)
    if evaluation.success is not None:
        console.print(f"\nA success is a total reward of at least {evaluation.success:g} (eval.success).")
    if evaluation.judged:
        console.print(f"\n{_conclusion(Change.of(*evaluation.judged))}", soft_wrap=True)


def _conclusion(change: Change) -> str:
    if change.is_open:
        return f"By {change.metric}, it is not certain which is better. {change.what_would_settle}".strip()
    words = {"better": "better than", "worse": "worse than", "level": "level with"}[change.tone]
    return f"By {change.metric}, the model is {words} the baseline."


def _cell(estimate: Estimate | None, signed: bool) -> str:
    if estimate is None:
        return "-"
    value, *ends = (f"{number:{'+' * signed}.4g}" for number in (estimate.value, *(estimate.interval or ())))
    return f"{value} [{', '.join(ends)}]" if ends else value


def write_summary(evaluation: Evaluation, path: Path) -> None:
    metrics = {name: {side: asdict(each) for side, each in sides.items()} for name, sides in evaluation.metrics.items()}
    with atomic(path) as draft:
        draft.write_text(
            json.dumps({**evaluation.models, "rows": evaluation.rows, "metrics": metrics}, indent=2) + "\n"
        )
