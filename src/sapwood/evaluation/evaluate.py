"""`sapwood eval`: measures a model, and perhaps a baseline, on the same rows."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sapwood.config.adapter import AdapterSettings
from sapwood.config.data import DataSettings
from sapwood.config.inference import EvalConfig, TasksConfig
from sapwood.config.model import ModelSettings
from sapwood.data.prepare import Prepared, load_renderer, prepare
from sapwood.data.records import Kind
from sapwood.data.table import Examples, Table
from sapwood.data.wording import count
from sapwood.engine.setup import make_scorer
from sapwood.episodes.player import Player
from sapwood.errors import SapwoodError
from sapwood.evaluation.baseline import baseline_of, same_system, try_out, win_rates
from sapwood.evaluation.classes import PER_CLASS, with_macro_means, without_classes
from sapwood.evaluation.figures import (
    JUDGED,
    Difference,
    Evaluation,
    Figures,
    difference,
    estimates,
    means,
    pass_rates,
    summed,
)
from sapwood.evaluation.generator import Answer, Generator
from sapwood.evaluation.grading import Graded, Grader, eval_questions
from sapwood.evaluation.likelihood import Labelled, balanced_accuracies, classifier_scores, likelihoods, preference
from sapwood.evaluation.progress import Progress, in_batches
from sapwood.evaluation.questions import Question, row_groups
from sapwood.evaluation.tasks import evaluate_tasks
from sapwood.models.load import is_classifier, load_classifier, load_language_model
from sapwood.rewards.judge import Judge
from sapwood.runtime.device import place
from sapwood.runtime.heap import tune_allocator

logger = logging.getLogger(__name__)

_RELATIVE = {"relative_accuracy", "balanced_accuracy", "win_rate"}
_NOT_MERITS = ("unscored", "reply_length", "truncated", "latent_rate")


@dataclass
class _Subject:
    """A model, the rows as it reads them, and what has been measured on each."""

    settings: ModelSettings
    adapter: AdapterSettings | None
    data: Prepared
    has_other_vocabulary: bool = False  # than the model's
    questions: list[Question] = field(default_factory=list)
    grader: Grader | None = None
    figures: dict[int, Figures] = field(default_factory=dict)
    labelled: list[Labelled] = field(default_factory=list)
    answers: list[list[Answer]] = field(default_factory=list)  # for each question, until they are graded
    ablated: dict[str, list[list[Answer]]] = field(default_factory=dict)  # with other latents than the model's own
    graded: dict[int, list[Graded]] = field(default_factory=dict)

    @property
    def examples(self) -> Examples:
        return self.data.eval or self.data.train

    @property
    def table(self) -> Table:
        return self.examples.table

    def line(self, row: int) -> dict[str, Any]:
        line: dict[str, Any] = means([without_classes(self.figures[row])])
        if "loss" in line:
            line["tokens"] = self.figures[row]["loss"][1]
        for first in self.graded.get(row, [])[:1]:
            line |= {"text": first.answer.text, "finish": first.answer.finish}
            line |= {key: first.line[key] for key in ("class", "predicted") if key in first.line}
            line |= {"messages": first.completion} if first.answer.episode else {}
        return line


def evaluate(config: EvalConfig | TasksConfig, callback: Progress) -> Evaluation:
    if isinstance(config, TasksConfig):
        return evaluate_tasks(config, callback)
    other, judge = baseline_of(config), Judge(config.eval.judge) if config.eval.judge else None
    model = _Subject(config.model, config.adapter, _prepare(config, config.data, config.model, config.kind))
    for line in model.data.totals():
        callback.note(line)
    subjects = {"model": model} | ({"baseline": _baseline(config, other, model)} if other else {})
    for subject in subjects.values():
        _check(config, subject)
    rows = _common_rows(list(subjects.values()))
    if config.judges_completions:
        _ask(config, list(subjects.values()), rows, judge)
    tune_allocator(place(config.model).device)
    for role, subject in subjects.items():
        _run(config, subject, rows, role, callback)
        gc.collect()  # each model leaves memory before the next comes in
    for subject in subjects.values():
        _grade(config, subject)
    baseline, theirs = subjects.get("baseline"), None
    if baseline:
        _compare(model, baseline, judge, callback)
        theirs = with_macro_means([*baseline.figures.values()])
    ours = with_macro_means([*model.figures.values()])
    if baseline and model.data.kind == "labelled":
        balanced = balanced_accuracies(model.labelled, baseline.labelled)
        ours = [figures | more for figures, more in zip(ours, balanced, strict=True)]
    groups = row_groups(model.table, rows, model.questions)
    metrics = dict(sorted(estimates(ours, theirs, groups).items(), key=lambda item: _place(item[0])))
    if "relative_margin" in metrics:
        metrics["relative_margin"] = {"model": metrics["margin"]["difference"]}  # which it is
    if not metrics:
        lacking = "is labelled good" if model.data.kind == "labelled" else "has completions with different scores"
        raise SapwoodError(f"There is nothing to measure: no prompt {lacking}. Add rows, a reward or eval.metrics.")
    names = {role: subject.settings.name for role, subject in subjects.items()}
    deciding = [name for name in JUDGED if name != "loss" or not (baseline and baseline.has_other_vocabulary)]
    judged = _judged(ours, theirs or [], groups, ["win_rate"] * bool(judge) + deciding)
    success = config.eval.success if "success" in metrics else None
    return Evaluation(names, len(rows), metrics, list(_lines(model, baseline)), judged, success)


def _place(name: str) -> list[str]:
    """In the table, the figures of each class come last, class by class."""
    return name.split("/", 1)[::-1] if name.startswith(PER_CLASS) else []


def _compare(model: _Subject, baseline: _Subject, judge: Judge | None, callback: Progress) -> None:
    """Gives the model's rows the figures that are relative to the baseline."""
    if model.data.kind == "pairs" and not is_classifier(model.settings):
        for row, figures in model.figures.items():
            figures |= preference(figures["margin"][0] - baseline.figures[row]["margin"][0], "relative_")
    ours, theirs = list(model.graded.values()), list(baseline.graded.values())
    for row, figures in zip(model.graded, win_rates(model.questions, ours, theirs, judge, callback), strict=True):
        model.figures[row] |= figures
    if judge and not any("win_rate" in figures for figures in model.figures.values()):
        logger.warning("There is no win rate, since none of the judge's verdicts could be read.")


def _judged(
    model: Sequence[Figures], baseline: Sequence[Figures], groups: Sequence[int], names: Sequence[str]
) -> tuple[str, Difference] | None:
    """By a figure that is relative to the baseline, the baseline ties with itself, as at a run's step 0."""
    tied = [
        theirs | {name: (ours[name][1] / 2, ours[name][1]) for name in ours.keys() & _RELATIVE}
        for ours, theirs in zip(model, baseline, strict=False)
    ]
    return next(((name, found) for name in names if (found := difference(tied, model, name, groups=groups))), None)


def _prepare(config: EvalConfig, data: DataSettings, model: ModelSettings, kind: Kind | None) -> Prepared:
    reserve, whole = config.rollout.max_new_tokens, is_classifier(model)
    return prepare(data, model, kind, config.train.seed, reserve=reserve, whole_chats=whole, judged=config)


def _baseline(config: EvalConfig, settings: ModelSettings, model: _Subject) -> _Subject:
    if is_classifier(settings) != is_classifier(config.model):
        raise SapwoodError(
            f"Only one of {config.model.name} and eval.baseline={settings.name} is a reward model, "
            "so their figures do not compare. Name a baseline of the same kind."
        )
    ours = model.data.renderer
    data = same_system(config.data, ours)
    theirs = load_renderer(settings, data, whole_chats=is_classifier(settings))
    if (theirs.fingerprint, theirs.context_length) == (ours.fingerprint, ours.context_length):
        return _Subject(settings, None, model.data)
    if differs := bool(ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab()):
        logger.warning("The baseline has another vocabulary, so figures that count tokens do not compare.")
    return _Subject(settings, None, _prepare(config, data, settings, model.data.kind), differs)


def _check(config: EvalConfig, subject: _Subject) -> None:
    kind, name = subject.data.kind, subject.settings.name
    if is_classifier(subject.settings):
        if config.judges_completions:
            raise SapwoodError(f"{name} is a reward model, and writes no completions. Remove reward and eval.metrics.")
        if kind not in ("pairs", "scored"):
            raise SapwoodError(f"{name} is a reward model, which is judged by how it ranks completions. Give it pairs.")
    elif kind == "prompts" and not config.judges_completions:
        raise SapwoodError(
            "These rows are read as prompts, so they have no completion to score. "
            "Judge generated completions with a reward, such as reward=number, or with eval.metrics=exact_match."
        )


def _common_rows(subjects: Sequence[_Subject]) -> list[int]:
    """The first model's rows, each once, less those that the other cannot use."""
    chosen = np.unique(subjects[0].examples.units)
    rows = np.intersect1d(chosen, subjects[-1].table.units)
    if not len(rows):
        raise SapwoodError("No row can be used by both the model and eval.baseline. Raise data.max_length.")
    if len(rows) < len(chosen):
        logger.warning(
            "The baseline cannot use %s, which both models leave out.", count(len(chosen) - len(rows), "row")
        )
    return rows.tolist()


def _ask(config: EvalConfig, subjects: Sequence[_Subject], rows: list[int], judge: Judge | None) -> None:
    """Gives every model the same questions, each in its own tokens, and finds what would go wrong in grading them."""
    first, last = subjects[0], subjects[-1]
    first.questions = eval_questions(config, first.data, first.table, rows)
    if last.data is first.data:
        last.questions = first.questions
    else:
        last.questions = eval_questions(config, last.data, last.table, [each.row for each in first.questions])
        both = {question.row for question in last.questions}
        first.questions = [question for question in first.questions if question.row in both]
    if judge:
        try_out(judge, first.questions)
    first.grader = Grader.of(config, first.data.renderer, first.questions)
    last.grader = first.grader if last.data is first.data else first.grader.for_model(last.data.renderer)


def _run(config: EvalConfig, subject: _Subject, rows: list[int], role: str, callback: Progress) -> None:
    """All that needs the model's weights."""
    data, classifier, player = subject.data, is_classifier(subject.settings), None
    with ExitStack() as stack:
        if config.rollout.has_episodes:
            player = stack.enter_context(closing(Player(config, data.renderer, data.max_length)))
        load = load_classifier if classifier else load_language_model
        scorer = make_scorer(load(subject.settings, place(subject.settings), subject.adapter), config)
        subject.figures = {row: {} for row in rows}
        for batch in in_batches(f"Scores of the {role}", rows, callback) if data.kind != "prompts" else ():
            examples = [subject.table.example(row) for row in batch]
            if classifier:
                figures = classifier_scores(scorer, examples, data.kind)
            else:
                figures, labelled = likelihoods(scorer, examples, data.kind)
                subject.labelled += labelled
            subject.figures.update(zip(batch, figures, strict=True))
        if subject.grader:
            generator, questions = Generator(scorer, data.renderer, config, config.n, player), subject.questions
            answers = generator.answers(questions, f"{'Episodes' if player else 'Completions'} of the {role}", callback)
            if player:  # an environment is used again once its episode is scored
                graded = replace(subject.grader, player=player)(questions, answers)
                subject.graded = dict(zip([question.row for question in questions], graded, strict=True))
            else:
                subject.answers = list(answers)
            if generator.thinks:
                subject.ablated = generator.ablated(questions, subject.answers, callback)
        elif not classifier and scorer.runner.controls.thinking(config.rollout):
            logger.warning(
                "The %s thinks in latents only when it generates. To measure that, set a reward or eval.metrics.", role
            )


def _grade(config: EvalConfig, subject: _Subject) -> None:
    if not (grader := subject.grader):
        return
    rows = [question.row for question in subject.questions]
    subject.graded = subject.graded or dict(zip(rows, grader(subject.questions, subject.answers), strict=True))
    for row, group in subject.graded.items():
        if config.counts_successes:
            successes = [each.score >= config.eval.success for each in group if each.score is not None]
            subject.figures[row] |= pass_rates(successes, config.n)
        subject.figures[row] |= summed(each.figures for each in group)
    for way, answers in subject.ablated.items():
        for row, group in zip(rows, grader(subject.questions, answers), strict=True):
            figures = without_classes(summed(each.figures for each in group))
            subject.figures[row] |= {f"{way}/{name}": figures[name] for name in figures if name not in _NOT_MERITS}


def _lines(model: _Subject, baseline: _Subject | None) -> Iterator[dict[str, Any]]:
    """Of a split, only the eval rows have lines. Rows that were merged under one prompt share its figures."""
    table, is_split = model.table, bool(model.data.eval) and model.data.eval.table is model.data.train.table
    unit_of = {row: unit for unit in model.figures for row in table.members(unit)}
    for row in sorted(unit_of) if is_split else range(len(table)):
        result = table.result(row)
        line: dict[str, Any] = {"row": result.row, "status": result.status, "reason": result.reason}
        if row in unit_of:
            line |= model.line(unit_of[row]) | ({"baseline": baseline.line(unit_of[row])} if baseline else {})
        elif result.example:
            line |= {"status": "dropped", "reason": "it is outside the source's sample, or the baseline cannot use it"}
        yield line
