"""The commands as Python functions. Each checks its settings first, because torch takes seconds to import.

A config is a `Config`, a dict or the path of a YAML file. A mistake in it, the data or a reward raises `SapwoodError`.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sapwood.client.modes import default_modes
from sapwood.config.inference import eval_config_of, generate_config_of
from sapwood.config.load import read_file
from sapwood.config.overrides import explicit, merge
from sapwood.config.plan import PlanConfig
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.config.section import Section
from sapwood.config.sweep import combinations, split_axes
from sapwood.errors import SapwoodError, memory_errors_explained
from sapwood.hub.loaded import MODELS_FOLDER, with_loaded_model_stored
from sapwood.runtime.heap import importing

if TYPE_CHECKING:
    from sapwood.training.events import UserCallback
    from sapwood.training.run import Run

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]
Lines = list[dict[str, Any]]


def train(config: Settings, callbacks: "Iterable[UserCallback]" = ()) -> "Run":
    """Trains as `sapwood train` does. The same call again resumes.

    A callback is a `TrainerCallback`, or a function of each line of metrics.jsonl that may return True to stop the run.
    Lists of values make a sweep, whose runs are in the result's `runs`.
    """
    raw = read_file(Path(config)) if isinstance(config, str | os.PathLike) else config
    single, axes = split_axes([raw]) if isinstance(raw, Mapping) else (raw, {})
    settings = _as_dict(single, "train")
    output = settings.get("output")
    models = Path(output).expanduser().parent / "models" if isinstance(output, str | os.PathLike) else MODELS_FOLDER
    if axes and settings.get("push"):
        raise SapwoodError("A sweep's runs would replace each other on the Hub. Remove push, and export the best one.")
    if axes:
        runs = combinations(with_loaded_model_stored(settings, models), axes)
        with importing():
            from sapwood.sweep import sweep
            from sapwood.training.events import checked_callbacks

        with default_modes():
            return sweep(runs, partial(train, callbacks=checked_callbacks(callbacks)))
    checked = config if isinstance(config, Config) else Config(**with_loaded_model_stored(settings, models))
    with importing():
        from sapwood.distributed.state import is_rank_zero
        from sapwood.report.callbacks import reporting
        from sapwood.training.events import checked_callbacks
        from sapwood.training.run import run
        from sapwood.training.settings import check_trainable, output_folder

    check_trainable(checked)
    given = checked_callbacks(callbacks)
    with reporting(checked.log, output_folder(checked)) as callback, default_modes():
        if push := checked.push if is_rank_zero() else None:
            from sapwood.exporting.push import open_repository, push_run  # and so peft, which is slow to import

            open_repository(push)
        result = run(checked, callback, given)
        if push and result.metrics and not result.stopped:
            callback.note(push_run(result.output, push))
        return result


def plan(config: Settings) -> dict[str, Any]:
    """The memory, tokens, steps and disk that training would need, as `sapwood plan --json` gives them."""
    with _reading(config, "plan") as settings:
        checked = PlanConfig(**settings)
        from sapwood.report.terminal import terminal
        from sapwood.training import plan as planning

        with terminal():
            return asdict(planning.plan(checked))


def inspect(config: Settings) -> Lines:
    """For each row, the tokens that would be trained, as `sapwood inspect --json` gives them."""
    with _reading(config, "inspect") as settings:
        checked = Config(**settings)
        from sapwood.data.prepare import prepare_data
        from sapwood.report import inspection
        from sapwood.report.terminal import terminal

        with terminal():
            return list(inspection.json_rows(prepare_data(checked, allow_empty=True), checked))


def score(config: Settings) -> Lines:
    """For each row, its completions' summed log-probabilities, as `sapwood score --json` gives them."""
    with _reading(config, "score") as settings:
        checked = Config(**settings)
        from sapwood.evaluation import score as scoring
        from sapwood.report.terminal import terminal

        with terminal() as callback:
            return list(scoring.score(checked, callback))


def generate(config: Settings) -> Lines:
    """Answers `prompt`, or each row of `data`, as `sapwood generate --json` does."""
    with _reading(config, "generate") as settings:
        checked = generate_config_of(settings, _sampling(config, settings))
        if checked.prompt is None and not checked.data.train:
            raise SapwoodError("sapwood.generate has nothing to answer. Give it prompt, or rows as data.")
        from sapwood.evaluation.generate import Conversation, answer_rows
        from sapwood.report.terminal import terminal

        with terminal() as callback:
            if checked.prompt is None or not checked.streams:
                return list(answer_rows(checked, callback))
            return [Conversation(checked, chat=False).say(checked.prompt, lambda text: None)]


def evaluate(config: Settings, summary: str | os.PathLike[str] | None = None) -> Lines:
    """Each row's figures, as `sapwood eval --json` gives them. The table is shown, and written to `summary` as JSON."""
    with _reading(config, "evaluate") as settings:
        checked = eval_config_of(settings, _sampling(config, settings))
        path = None if summary is None else check_summary(Path(summary).expanduser())
        from sapwood.evaluation import evaluate as measuring
        from sapwood.report import evaluation
        from sapwood.report.terminal import terminal

        with terminal() as callback:
            result = measuring.evaluate(checked, callback)
    evaluation.show(result, stderr=True)
    if path:
        evaluation.write_summary(result, path)
    return result.lines


def export(
    run: "Run | str | os.PathLike[str]",
    to: str | os.PathLike[str],
    *,
    format: Literal["safetensors", "gguf"] = "safetensors",
    quantize: str | None = None,
    precision: Literal["fp32", "bf16"] | None = None,
    adapter_only: bool = False,
    push: str | None = None,
    branch: str | None = None,
    public: bool = False,
) -> Path:
    """Writes a standalone model with adapters merged, as `sapwood export` does. Returns its folder."""
    if precision not in (None, "fp32", "bf16"):
        raise SapwoodError(f"precision needs 'fp32', 'bf16' or None, not {precision!r}.")
    if not isinstance(source := getattr(run, "output", run), str | os.PathLike):
        raise SapwoodError(f"sapwood.export takes a run or its folder, not {type(run).__name__}. Save it first.")
    with importing():
        from sapwood import exporting
        from sapwood.report.terminal import terminal

    folder, name = Path(to).expanduser(), os.path.expanduser(source)  # noqa: PTH111 - it may be a Hub id
    with terminal() as callback, default_modes():
        exporting.export(
            name,
            folder,
            format=format,
            quantize=quantize,
            precision=precision,
            adapter_only=adapter_only,
            push=push,
            branch=branch,
            public=public,
            callback=callback,
        )
    return folder


def check_summary(path: Path) -> Path:
    if path.is_dir() or not path.parent.is_dir():
        raise SapwoodError(f"Cannot write --summary {path}. Name a file in a folder that exists.")
    return path


def _as_dict(config: Settings, function: str) -> dict[str, Any]:
    if isinstance(config, Config):
        return explicit(config)
    if isinstance(config, str | os.PathLike):
        config = read_file(Path(config))
    if not isinstance(config, Mapping):
        kind = type(config).__name__
        raise SapwoodError(f"sapwood.{function} takes a Config, a dict or a YAML file's path, not {kind}.")
    return {key: explicit(each) if isinstance(each, Section) else each for key, each in merge({}, config).items()}


@contextmanager
def _reading(config: Settings, function: str) -> Iterator[dict[str, Any]]:
    """The settings of a command that stores nothing, so that a loaded model's copy lasts only for the call."""
    with tempfile.TemporaryDirectory(prefix="sapwood-") as scratch, memory_errors_explained(), default_modes():
        yield with_loaded_model_stored(_as_dict(config, function), Path(scratch))


def _sampling(config: Settings, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A run's saved file lists a temperature whether or not anyone chose it. One that is given in Python applies."""
    rollout = settings.get("rollout")
    if isinstance(config, str | os.PathLike) or not isinstance(rollout, dict):
        return []
    chosen = {key: rollout[key] for key in RolloutSettings.SAMPLING_KEYS & rollout.keys()}
    return [{"rollout": chosen}] if chosen else []
