"""The model that `sapwood eval` compares with, and how often the model's completions beat it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sapwood.config.data import DataSettings
from sapwood.config.inference import HOW_A_MODEL_RUNS
from sapwood.config.load import read_file
from sapwood.config.model import ModelSettings
from sapwood.config.root import Config
from sapwood.data.templates import Renderer
from sapwood.errors import SapwoodError
from sapwood.evaluation.figures import Figures, once, summed, wins
from sapwood.evaluation.grading import Graded
from sapwood.evaluation.progress import Progress, in_batches
from sapwood.evaluation.questions import Question
from sapwood.hub.source import resolve
from sapwood.rewards.judge import Case, Judge, refuse_images

_BESIDE_THE_START = {"classes", "json", "tool_calls"}  # metrics that say little unless the start's are known


def baseline_of(config: Config) -> ModelSettings | None:
    """`eval.baseline`, or for a run that is measured on its task, the model that it started from."""
    shared = {key: getattr(config.model, key) for key in config.model.model_fields_set & HOW_A_MODEL_RUNS}
    settings, run = config.eval, Path(config.model.name).expanduser()
    run = run.parent if run.name in ("model", "best") and not _is_run(run) else run
    if settings.baseline:
        return ModelSettings.model_validate({"name": settings.baseline, **shared})
    is_wanted = settings.judge or settings.tasks or _BESIDE_THE_START & set(settings.metrics)
    if is_wanted and "baseline" not in settings.model_fields_set and _is_run(run):
        start = ModelSettings.model_validate(read_file(run / "config.yaml")["model"])
        # How it was loaded then need not suit this machine, and a file cannot ask for its own code to be trusted.
        own = start.model_dump(exclude=set(HOW_A_MODEL_RUNS) - {"quantization"}, exclude_defaults=True)
        try:
            resolve(baseline := ModelSettings.model_validate(own | shared))
        except SapwoodError as error:
            raise SapwoodError(
                f"The model that {config.model.name} started from is not found. {error} "
                "Name it with eval.baseline, or set eval.baseline=null."
            ) from error
        return baseline
    if settings.judge:
        raise SapwoodError("eval.judge compares two models. Set eval.baseline, or to grade one, reward=llm_judge.")
    return None


def _is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and (folder / "metrics.jsonl").is_file()


def same_system(data: DataSettings, model: Renderer) -> DataSettings:
    """A baseline is asked the same as the model, so it gets any system prompt that the model was trained with."""
    return data.model_copy(update={"system": model.system}) if model.system else data


def try_out(judge: Judge, questions: Sequence[Question]) -> None:
    """Finds a judge's faults before both models have written all their completions."""
    judge.check({name for question in questions for name in question.example.columns})
    refuse_images(question.example.tree.branches[0].images for question in questions)
    if judge.settings.url:
        judge.scores([Case({"prompt": "What is 1 + 1?"}, "2")])


def win_rates(
    questions: Sequence[Question],
    ours: Sequence[Sequence[Graded]],
    theirs: Sequence[Sequence[Graded]],
    judge: Judge | None,
    callback: Progress,
) -> Iterator[Figures]:
    """For each question, sample against sample: by the judge, or with none by their rewards. A tie counts as half."""
    duels = [
        (question, own, other)
        for question, *groups in zip(questions, ours, theirs, strict=True)
        for own, other in zip(*groups, strict=True)
        if "failed" not in (own.answer.finish, other.answer.finish)
    ]
    results: list[float | None] = []
    if judge:
        for batch in in_batches("Verdicts", duels, callback):
            results += judge.wins(
                [(_case(judge, asked, own), _case(judge, asked, other)) for asked, own, other in batch]
            )
        differing = [won for (_, a, b), won in zip(duels, results, strict=True) if a.words != b.words]
        if set(differing) == {None}:  # equal answers tie with no verdict, and those alone would look like a draw
            results = [None] * len(duels)
    else:
        scores = ((own.score, other.score) for _, own, other in duels)
        results += [None if own is None or other is None else wins(own - other) for own, other in scores]
    rows: dict[int, list[Figures]] = {question.row: [] for question in questions}
    for (question, _, _), won in zip(duels, results, strict=True):
        rows[question.row].append(once({"win_rate": won, "unjudged": won is None if judge else None}))
    return map(summed, rows.values())


def _case(judge: Judge, question: Question, graded: Graded) -> Case:
    example, episode = question.example, graded.answer.episode
    tools = episode.tools if episode else example.tools
    return judge.case(example.prompt, graded.completion, graded.words, tools, example.columns)
