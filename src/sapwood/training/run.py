"""One run from start to end: check everything, build the method, loop, and save the model."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.client import checkpoints
from sapwood.client.layout import lay_out
from sapwood.client.setup import Setup, check_hardware, completed, record
from sapwood.config.root import Config
from sapwood.config.train import TrainSettings
from sapwood.data.prepare import Prepared, prepare_data
from sapwood.data.records import Example
from sapwood.distributed.fsdp import local
from sapwood.distributed.state import ParallelState, joined
from sapwood.errors import SapwoodError, memory_errors_explained
from sapwood.evaluation.completion_metrics import CompletionMetrics
from sapwood.evaluation.previews import previews
from sapwood.hub.source import resolve
from sapwood.methods import build_method
from sapwood.methods.base import Context, Method
from sapwood.runtime.determinism import deterministic_kernels
from sapwood.runtime.device import place
from sapwood.runtime.files import cache_folder, can_cache
from sapwood.runtime.functions import code_key
from sapwood.runtime.heap import tune_allocator
from sapwood.runtime.matmul import allowing_tf32
from sapwood.runtime.meter import forget_peak
from sapwood.runtime.saved_model import damaged_file
from sapwood.training import settings
from sapwood.training.batches import Batches
from sapwood.training.events import Callback, RunInfo, UserCallback
from sapwood.training.folder import RunFolder, best_step, is_eval
from sapwood.training.loop import Trainer
from sapwood.training.measuring import Evaluator
from sapwood.training.needs import warn_if_short
from sapwood.training.schedule import ADAPTIVE, Schedule
from sapwood.training.start import Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `sapwood.train` returns."""

    output: Path
    """The run's folder. The trained model is in `output / "model"`."""
    metrics: list[dict[str, Any]] = field(repr=False)  # a notebook would print every line
    """The lines of metrics.jsonl."""
    stopped: bool = False
    """Whether a callback stopped it before its last step. The same call then resumes."""
    runs: tuple["Run", ...] = field(default=(), repr=False)
    """Of a sweep, its runs, the best first. `output` is then the sweep's folder, and `metrics` are the first run's."""


@memory_errors_explained()
def run(
    config: Config, callback: Callback, user_callbacks: Sequence[UserCallback] = (), *, check_only: bool = False
) -> Run:
    """Every process runs all of this. Only the first touches the folder, but for its checkpoints.

    With `check_only` it stops before any weights are loaded.
    """
    settings.check_trainable(config)
    if config.train.cache_only and not can_cache(cache_folder("trees")):
        raise SapwoodError("train.cache_only needs a cache that can be written. Set SAPWOOD_CACHE to such a folder.")
    folder = RunFolder(settings.output_folder(config))
    with joined(config.parallel, place(config.model).device) as processes, ExitStack() as stack:
        if (saved := processes.on_rank_zero(lambda: stack.enter_context(folder).saved)) is not None:
            config = settings.resumed(config, saved, folder.shown)
            processes.on_rank_zero(lambda: settings.warn_of_edits(saved, folder.status().settings, folder.shown))
        placement = place(config.model)
        check_hardware(config, placement)
        processes = lay_out(config, placement, processes)
        data = _prepare(config, processes, resumes=saved is not None)
        config = completed(
            config.model_copy(update={"output": str(folder.shown)}), placement, data.renderer, data.max_length
        )
        batches = Batches(data, config)
        if saved is not None and processes.on_rank_zero(lambda: _has_finished(folder, data, batches.steps)):
            callback.note(f"The run in {folder.shown} has finished. Its model is in {folder.shown / 'model'}.")
            return Run(folder.shown, processes.on_rank_zero(folder.metrics))
        if (config.train.profile_step or 0) > batches.steps:
            raise SapwoodError(f"train.profile_step is past the last step, which is {batches.steps:,}. Lower it.")
        settings.warn_of(config.train)
        schedule = Schedule(config.train, batches.steps, has_eval=bool(data.eval))
        start = Start.find(folder, config.train.from_, batches.steps, processes)
        if saved is not None:
            processes.on_rank_zero(lambda: _check_logs(folder, config.train, batches, start.step))
        for line in data.totals():
            callback.note(line)
        recorded, anchored = data.pinned(record(config)), settings.anchored(config)
        completions = CompletionMetrics.of(anchored, data, batches.steps, callback)
        evaluator = Evaluator(data, batches, completions, callback, code_key(anchored.rewarding))
        if check_only:
            return Run(folder.shown, [])
        tune_allocator(placement.device, sharded=processes.splits_weights)
        forget_peak(placement.device)
        stack.enter_context(deterministic_kernels() if config.train.deterministic else nullcontext())
        stack.enter_context(allowing_tf32(True) if config.train.tf32 else nullcontext())
        setup = Setup(anchored, placement, data.renderer, batches.steps, processes, data.used)
        setup = setup.resuming(start.state.architectures)
        method = _build(setup, data, batches, start, callback)
        stack.callback(method.close)
        if config.train.cache_only:
            callback.note("The caches are built. Run again without train.cache_only to train.")
            return Run(folder.shown, [])
        start.restore(method)
        trainer = Trainer(
            config, method, schedule, batches, folder, callback, user_callbacks, processes, evaluator, start.step
        )
        processes.on_rank_zero(lambda: warn_if_short(config, method.policy, batches, folder.path))
        _begin(trainer, data, start, recorded)
        trainer.run()
        callback.previewed(trainer.step, previews(config, data, method.policy.scorer))
        best = _save_models(trainer)
        stopped = trainer.step < batches.steps
        processes.on_rank_zero(lambda: folder.sync(trainer.step, finished=not stopped, best=best))
        metrics = processes.on_rank_zero(folder.metrics)
        if not stopped:
            callback.finished(str(folder.shown), metrics)
        return Run(folder.shown, metrics, stopped)


def _prepare(config: Config, processes: ParallelState, resumes: bool) -> Prepared:
    data = prepare_data(config, resumes=resumes)
    if len(set(processes.all_gather(lambda: data.fingerprint))) > 1:
        raise SapwoodError("The processes read different rows. Give every node the same data files and tokenizer.")
    shared = config.model_dump(mode="json", include={"method", "adapter", "train", "rollout", "parallel"})
    if any(other != shared for other in processes.all_gather(lambda: shared)):
        raise SapwoodError("The processes have different settings. Start every node with the same command and file.")
    if processes.world_size > 1 and len(set(processes.all_gather(lambda: resolve(config.model).commit))) > 1:
        raise SapwoodError(f"The nodes hold different commits of {config.model.name}. Set model.revision.")
    if not data.eval and config.train.keep_best:
        raise SapwoodError("train.keep_best needs eval rows. Set data.eval or data.eval_fraction.")
    if not data.eval and config.train.eval_every not in (None, TrainSettings().eval_every):
        logger.warning("train.eval_every has no eval rows to measure. Set data.eval or data.eval_fraction.")
    return data


def _has_finished(folder: RunFolder, data: Prepared, steps: int) -> bool:
    status = folder.status()
    if status.data and status.data != data.fingerprint:
        raise SapwoodError(
            f"The rows of data.train or data.eval, or their tokens or images, are not those that the run in "
            f"{folder.shown} started with. The files or the tokenizer have changed, or this version of Sapwood reads "
            "them differently. Restore them to resume, or set another output. To go on there from this run's "
            f"checkpoint, add train.from={folder.shown}."
        )
    if steps < status.steps:
        raise SapwoodError(
            f"The run in {folder.shown} has {status.steps} steps, and these settings give {steps}. "
            "train.steps and train.epochs can only be raised, so restore them, or set another output."
        )
    folder.repair()
    if not (status.finished and status.steps == steps):
        return False
    for model in [folder.model] + [folder.best] * (status.best is not None or folder.best.is_dir()):
        if file := damaged_file(model) if model.is_dir() else model:
            logger.warning("%s is damaged or missing, so the model must be rebuilt.", file)
            return False
    for loss in folder.losses(steps):
        logger.warning("%s", loss)
    return True


def _check_logs(folder: RunFolder, train: TrainSettings, batches: Batches, step: int) -> None:
    """Names what the logs have lost. Only an adaptive schedule needs them to go on."""
    losses = list(folder.losses(step))
    if losses and train.schedule in ADAPTIVE:
        measured = {line["step"] for line in folder.metrics() if is_eval(line)}
        start = folder.status().start or (min(measured, default=0) if train.from_ else 0)
        due = (each for each in range(start, step) if each == start or batches.is_due(train.eval_every, each))
        if lost := [each for each in due if each not in measured]:
            raise SapwoodError(
                f"{folder.shown / 'metrics.jsonl'} has lost the eval figures of step {lost[0]:,}, which the "
                f"{train.schedule} schedule follows. Restore it, or fork with train.from={folder.shown}, "
                "another schedule and another output."
            )
    for loss in losses:
        logger.warning("%s", loss)


def _build(setup: Setup, data: Prepared, batches: Batches, start: Start, callback: Callback) -> Method:
    def upcoming(task: str, after_first_update: bool) -> Iterable[Sequence[Example]]:
        steps = range(2 if after_first_update else start.step + 1, batches.steps + 1)
        eval_batches = range(0 if after_first_update else batches.eval_count)
        examples = chain(map(batches.train, steps), map(batches.eval, eval_batches))
        return callback.track(task, examples, len(steps) + len(eval_batches))

    return build_method(Context(setup, data, start.step, start.reference, upcoming, batches.train))


def _begin(trainer: Trainer, data: Prepared, start: Start, recorded: dict[str, Any]) -> None:
    """Makes the folder, or takes it back to the step that the run starts after, and says what is to come."""
    config, folder, processes, steps = trainer.config, trainer.folder, trainer.processes, trainer.batches.steps
    earlier = processes.on_rank_zero(lambda: folder.saved and folder.status().data and folder.status().steps)

    def begin() -> list[dict[str, Any]]:
        assert config.method is not None
        parent = start.parent(config.method.name, data.fingerprint)
        folder.begin(recorded, data.fingerprint, steps, start.step, parent)
        trainer.discard_later_checkpoints()
        return list(filter(is_eval, folder.metrics()))

    for line in processes.on_rank_zero(begin):
        trainer.remember(line)
    if not all(processes.all_gather((folder.path / "config.yaml").exists)):
        raise SapwoodError(f"Some processes cannot see {folder.path}. Set output to a folder that all nodes share.")
    trainer.callback.began(_run_info(trainer, data))
    if processes.world_size > 1:
        trainer.callback.note(processes.describe())
    if 0 < (config.train.profile_step or 0) <= start.step:
        logger.warning("train.profile_step writes no trace, because this run starts after step %d.", start.step)
    if start.is_fork:
        trainer.checkpoint()  # from here on it needs no parent, which may move on or prune that checkpoint
        trainer.callback.note(f"Forked from {start.folder}.")
    if earlier and earlier < steps:
        rate = trainer.schedule.factor(start.step + 1) * trainer.method.policy.learning_rate
        trainer.callback.note(
            f"Extended from {earlier:,} steps to {steps:,}. The {config.train.schedule} schedule now spans them all, "
            f"and gives step {start.step + 1:,} a rate of {rate:.3g}."
        )
    if not start.step:
        trainer.callback.previewed(0, previews(config, data, trainer.method.policy.scorer))


def _run_info(trainer: Trainer, data: Prepared) -> RunInfo:
    policy, clients = trainer.method.policy, trainer.method.clients.values()
    optimizers = [client.optimizer for client in clients]
    weights = (weight for client in clients for weight in client.model.parameters())
    return RunInfo(
        trainer.config,
        trainer.folder.path,
        data,
        trainer.batches.steps,
        trainer.step,
        parameters=sum(optimizer.size for optimizer in optimizers),
        has_adapter=policy.adapter is not None,
        memory=sum(local(weight).nbytes for weight in weights) + sum(optimizer.memory for optimizer in optimizers),
        device=policy.scorer.device.type,
        path=policy.scorer.runner.path,
        processes=trainer.processes.world_size,
    )


def _save_models(trainer: Trainer) -> int | None:
    """The last model, and the best one if that is asked for. Returns the best one's step."""
    folder, policy, settings = trainer.folder, trainer.method.policy, trainer.config.train
    policy.save_model(folder.model)
    held = trainer.processes.on_rank_zero(folder.step_in_best) if settings.keep_best else None
    if (best := trainer.best() if held is None else trainer.best(held)) is None:  # it may have outlived its checkpoint
        return None
    if best != held:
        checkpoint = checkpoints.folder_of(folder.checkpoints, best)
        if file := checkpoints.damaged_file(checkpoint, trainer.processes):
            logger.warning("%s is damaged or missing, so the best step's model is not saved.", file)
            return held
        checkpoints.load(checkpoint, "policy", policy.optimizer)
        policy.save_model(folder.best)
    top = best_step(settings, trainer.eval_lines, {best, *(line["step"] for line in trainer.eval_lines[1:])})
    if top is not None and top != best:
        lost = checkpoints.folder_of(folder.checkpoints, top)
        logger.warning("Step %s had the best %s, but %s is missing.", f"{top:,}", settings.keep_best, lost)
    figure = f"{settings.keep_best}{' of those that are saved' * (top != best)}"
    trainer.callback.note(f"Step {best:,} has the best {figure}. Its model is in {folder.shown / 'best'}.")
    if best_step(settings, trainer.eval_lines, (trainer.eval_lines[0]["step"], best)) != best:
        logger.warning("By train.keep_best, no step was better than the model that the run started from.")
    return best
