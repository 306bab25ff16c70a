"""Runs a sweep: checks every combination, trains each into a folder of its own, and ranks them."""

import gc
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.config.root import Config
from sapwood.config.sweep import SWEEP_FILE, Combination
from sapwood.data.wording import count
from sapwood.distributed.state import ParallelState, is_rank_zero, joined
from sapwood.errors import SapwoodError
from sapwood.hub.source import resolve
from sapwood.report import comparison, page
from sapwood.report.history import History, runs_in
from sapwood.report.libraries import quiet_libraries
from sapwood.report.terminal import hearing, terminal
from sapwood.rewards.combined import Rewards
from sapwood.runtime.device import place
from sapwood.runtime.files import atomic, writing
from sapwood.runtime.functions import load_function
from sapwood.training.events import Callback
from sapwood.training.run import Run, run
from sapwood.training.settings import check_trainable, output_folder

MODELS = ("method.reference", "method.critic", "method.teacher")
FUNCTIONS = ("method.loss", "method.advantage", "rollout.tools", "rollout.environment", "rollout.agent")


def sweep(combinations: Sequence[Combination], train: Callable[[Config], Run]) -> Run:
    """`train` makes one run. If one fails, the others still run, and the error comes at the end."""
    first = combinations[0].config
    check_trainable(first)
    shown = output_folder(first) if first.output else Path(f"{output_folder(first)}-sweep")
    folder, home = shown.absolute(), Path.cwd()
    # The processes stay joined from run to run, since torchrun's rendezvous serves only once.
    with joined(first.parallel, place(first.model).device) as processes:
        processes.on_rank_zero(lambda: _check_folder(folder, shown))
        _say(f"Checking the {count(len(combinations), 'run')} of the sweep.")
        for each in combinations:
            _check(each.name, _placed(each, shown))
        if not any(each.config.data.eval or each.config.data.eval_fraction for each in combinations):
            _say("Warning: With no eval rows, no run can be called the best. Set data.eval or data.eval_fraction.")
        processes.on_rank_zero(lambda: _mark(folder, combinations))
        runs, failures = {}, {}
        try:
            for number, each in enumerate(combinations, 1):
                _say(f"\nRun {number} of {len(combinations)}: {each.name}", "bold cyan")
                try:
                    runs[each.name] = train(_placed(each, shown))
                except SapwoodError as error:
                    if processes.world_size > 1:  # the others may be waiting in a collective
                        raise
                    failures[each.name] = str(error)
                    _say(f"This run failed, and the sweep goes on: {error}", "red")
                gc.collect()  # one model leaves memory before the next comes in
                if Path.cwd() != home:
                    raise SapwoodError(
                        f"The run {each.name} changed the working folder, so the next would read other files. "
                        "Have your code change it back. The same command resumes the sweep."
                    )
        finally:
            order = _compare(folder, shown, processes)
        if failures:
            name, cause = next(iter(failures.items()))
            raise SapwoodError(
                f"{len(failures)} of the sweep's {count(len(combinations), 'run')} failed, and the same command tries "
                f"{'it' if len(failures) == 1 else 'them'} again. In {name}: {cause}"
            )
        order = processes.on_rank_zero(lambda: order)
    ranked = tuple(runs[name] for name in dict.fromkeys((*order, *runs)) if name in runs)
    return replace(ranked[0], output=shown, stopped=any(each.stopped for each in ranked), runs=ranked)


def _placed(combination: Combination, folder: Path) -> Config:
    config, log = combination.config, combination.config.log
    changes: dict[str, object] = {"output": str(folder / combination.name)}
    if log.name:  # trackers tell runs apart by it
        changes["log"] = log.model_copy(update={"name": f"{log.name} {combination.name}"})
    return config.model_copy(update=changes)


def _check_folder(folder: Path, shown: Path) -> None:
    with writing(shown):
        if folder.is_dir() and not (folder / SWEEP_FILE).is_file() and any(folder.glob("[!.]*")):
            holds = "a single run" if (folder / "status.json").exists() else "other files"
            raise SapwoodError(f"{shown} holds {holds}, and a sweep needs a folder of its own. Set another output.")


def _check(name: str, config: Config) -> None:
    """All that needs no weights. The rows that it renders stay in the cache, and the run gives the warnings again."""

    def find(model: str) -> Callable[..., list[float | None]]:
        resolve(model)
        return lambda completions: []

    try:
        with quiet_libraries(), hearing(lambda record: None):
            run(config, Callback(), check_only=True)
            if config.reward:
                Rewards.load(config.reward, load_model=find, per_token=True)
            for key, value in _named(config):
                find(value) if key in MODELS else load_function(value, key)
    except SapwoodError as error:
        raise type(error)(f"In the sweep's run {name}: {error}") from error


def _named(config: Config) -> Iterator[tuple[str, Any]]:
    """The models and the functions that a run loads only as it starts. A teacher may be a server, or the student."""
    for key in (*MODELS, *FUNCTIONS):
        section, name = key.split(".")
        value = getattr(getattr(config, section), name, None)
        for each in value if isinstance(value, tuple) else [value]:
            if each and each != "self" and "://" not in str(each):
                yield key, each


def _mark(folder: Path, combinations: Sequence[Combination]) -> None:
    """The runs of an earlier sweep in this folder stay, and are ranked with these."""
    values = {each.name: each.values for each in combinations}
    with suppress(OSError, ValueError, TypeError):
        values = json.loads((folder / SWEEP_FILE).read_bytes()) | values
    with atomic(folder / SWEEP_FILE) as draft:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(values, indent=2) + "\n")


def _compare(folder: Path, shown: Path, processes: ParallelState) -> list[str]:
    """Writes the report and shows its table. Gives the runs' folders' names, best first."""
    if processes.rank or not (paths := runs_in(folder)):
        return []
    try:
        table = comparison.compare([History.read(path) for path in paths])
        page.write(table.runs, folder / "report.html")
    except SapwoodError as error:  # it must not hide why the sweep ended
        _say(f"Warning: The sweep's report failed: {error}", "yellow")
        return []
    _say("\n".join(["", *table.lines(), ""]))
    _say(f"{table.ranking.headline} {table.ranking.detail}", "green" if table.ranking.is_certain else None)
    _say(f"Report: {shown / 'report.html'}")
    return [table.runs[place.run].folder.name for place in table.ranking.places]


def _say(text: str, style: str | None = None) -> None:
    if is_rank_zero():
        with terminal() as shown:
            shown.note(text, style)
