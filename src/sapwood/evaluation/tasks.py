"""`sapwood eval eval.tasks=...`: lm-eval runs its tasks, and its figures for each document give the intervals."""

import gc
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.config.adapter import AdapterSettings
from sapwood.config.data import DataSettings
from sapwood.config.inference import TasksConfig
from sapwood.config.model import ModelSettings
from sapwood.data.prepare import load_renderer
from sapwood.errors import SapwoodError, first_line, is_out_of_memory, require, suggest
from sapwood.evaluation.baseline import baseline_of, same_system
from sapwood.evaluation.figures import Estimate, Evaluation, Figures, estimates, means
from sapwood.evaluation.progress import Progress
from sapwood.models.load import load_language_model
from sapwood.runtime.device import place

Results = Mapping[str, Any]
"""What `lm_eval.simple_evaluate` returns."""
Documents = dict[tuple[str, int], Figures]
"""By their task, and their place in it."""


def evaluate_tasks(config: TasksConfig, callback: Progress) -> Evaluation:
    require("lm_eval", "lm-eval", "eval.tasks")
    from lm_eval.tasks import TaskManager

    manager, baseline = TaskManager(), baseline_of(config)
    for task in config.eval.tasks:
        if task not in manager.all_tasks and not Path(task).is_file():
            hint = suggest(task, manager.all_tasks)
            hint = hint if hint.endswith("?") else "`lm_eval ls tasks` lists them."
            raise SapwoodError(f"eval.tasks: {task} is neither a task of lm-eval nor a file. {hint}")
    subjects: dict[str, tuple[ModelSettings, AdapterSettings | None, DataSettings]]
    subjects = {"model": (config.model, config.adapter, config.data)}
    if baseline:
        subjects["baseline"] = baseline, None, same_system(config.data, load_renderer(config.model, config.data))
    documents, totals = {}, {}
    for role, subject in subjects.items():
        callback.note(f"lm-eval is running the {role}.")
        documents[role], totals[role] = _figures(_run(config, manager, *subject))
        gc.collect()  # each model leaves memory before the next comes in
    ours, theirs = documents["model"], documents.get("baseline")
    metrics = estimates(list(ours.values()), [theirs[key] for key in ours] if theirs else None)
    for role, values in totals.items():
        for name, value in values.items():
            metrics.setdefault(name, {})[role] = Estimate(value, None)
    lines = [
        {"task": task, "row": row + 1, **means([figures])}
        | ({"baseline": means([theirs[task, row]])} if theirs else {})
        for (task, row), figures in ours.items()
    ]
    return Evaluation({role: subject[0].name for role, subject in subjects.items()}, len(lines), metrics, lines)


def _run(
    config: TasksConfig, manager: Any, settings: ModelSettings, adapter: AdapterSettings | None, data: DataSettings
) -> Results:
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    placement, tokenizer = place(settings), load_renderer(settings, data).tokenizer
    model = load_language_model(settings, placement, adapter)
    try:
        return lm_eval.simple_evaluate(
            # It finds the largest batch by running out of memory, which only a GPU survives.
            HFLM(model, tokenizer=tokenizer, batch_size="auto" if placement.device.type == "cuda" else 8),
            tasks=list(config.eval.tasks),
            task_manager=manager,
            num_fewshot=config.eval.fewshot,
            limit=data.limit,
            apply_chat_template=data.style == "chat",
            bootstrap_iters=0,
        )
    except Exception as error:  # a task is anybody's code and data
        if is_out_of_memory(error):
            raise
        raise SapwoodError(
            f"lm-eval raised {type(error).__name__}: {first_line(error)}. Check the tasks, and that their data loads."
        ) from error


def _figures(results: Results) -> tuple[Documents, dict[str, float]]:
    """Each document's figures, and apart from them those that are no mean over documents, as BLEU is not."""
    documents: Documents = {(task, s["doc_id"]): {} for task, samples in results["samples"].items() for s in samples}
    totals = {}
    for task, reported in results["results"].items():
        for key, value in reported.items():
            metric, _, way = key.partition(",")  # a task may read an answer in several ways
            if not way or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            name = f"{metric}/{task}" + f"/{way}" * (way != "none")
            samples = ((leaf, s) for leaf in _leaves(results, task) for s in results["samples"].get(leaf, ()))
            own = {(leaf, s["doc_id"]): s[metric] for leaf, s in samples if s["filter"] == way and metric in s}
            is_numeric = own and all(isinstance(each, Real) for each in own.values())
            if is_numeric and math.isclose(fmean(own.values()), value, abs_tol=1e-6):
                for document, each in own.items():
                    documents[document][name] = float(each), 1.0
            else:
                totals[name] = float(value)
    return documents, totals


def _leaves(results: Results, task: str) -> Iterator[str]:
    """The tasks of a group, or the task itself."""
    members = results["group_subtasks"].get(task) or ()
    yield from (leaf for member in members for leaf in _leaves(results, member)) if members else [task]
