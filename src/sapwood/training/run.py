"""One run from start to end: check everything, build the method, loop, and save the model."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.config.root import Config
from sapwood.config.train import TrainSettings
from sapwood.data.prepare import Prepared
from sapwood.data.records import Example
from sapwood.data.setup import prepare_data
from sapwood.errors import SapwoodError, memory_errors_explained
from sapwood.inference.held_out import ReplyMetrics
from sapwood.inference.previews import previews
from sapwood.methods import BUILDERS
from sapwood.methods.base import Context, Method
from sapwood.models.shards import local
from sapwood.runtime.device import Placement, place
from sapwood.runtime.heap import returning_memory, reusing_memory
from sapwood.runtime.meter import forget_peak
from sapwood.runtime.origin import resolve
from sapwood.runtime.processes import Processes, joined
from sapwood.runtime.products import fast_products
from sapwood.training import settings
from sapwood.training.batches import Batches
from sapwood.training.events import Listener, Plan
from sapwood.training.folder import RunFolder, Status, is_held_out
from sapwood.training.layout import lay_out
from sapwood.training.loop import Loop
from sapwood.training.optimizer import Optimizer
from sapwood.training.saving import save_models
from sapwood.training.schedule import Schedule
from sapwood.training.start import Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `sapwood.train` returns."""

    output: Path
    """The run's folder. The trained model is in `output / "model"`."""
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""


@memory_errors_explained()
def run(config: Config, listener: Listener) -> Run:
    """Every process runs all of this. Only the first touches the folder, but for its checkpoints."""
    settings.check_trainable(config)
    folder = RunFolder(settings.output_folder(config))
    with joined(config.parallel, place(config.model).device) as processes, ExitStack() as stack:
        if (saved := processes.first(lambda: stack.enter_context(folder).saved)) is not None:
            config = settings.resumed(config, saved, folder.path)
        placement = place(config.model)
        settings.check_hardware(config, placement)
        processes = lay_out(config, placement, processes)
        data = _prepare(config, processes)
        config = settings.complete(config, folder.path, placement, data)
        batches = Batches(data, config)
        if saved is not None and processes.first(lambda: _has_finished(folder, data, batches.steps)):
            listener.note(f"The run in {folder.path} has finished. Its model is in {folder.model}.")
            return Run(folder.path, processes.first(folder.metrics))
        if (config.train.profile_step or 0) > batches.steps:
            raise SapwoodError(f"train.profile_step is past the last step, which is {batches.steps:,}. Lower it.")
        schedule = Schedule(config.train, batches.steps, held_out=bool(data.eval))
        start = Start.find(folder, config.train.from_, batches.steps, processes)
        for line in data.totals():
            listener.note(line)
        replies = ReplyMetrics.of(config, data, batches.steps, listener)
        stack.enter_context((returning_memory if processes.splits_weights else reusing_memory)(placement.device))
        forget_peak(placement.device)
        stack.enter_context(fast_products(placement.device, tf32=config.train.tf32))
        method = _build(config, placement, data, batches, start, processes, listener)
        if config.train.cache_only:
            listener.note("The caches are built. Run again without train.cache_only to train.")
            return Run(folder.path, [])
        optimizers = {name: Optimizer(trainee, config.train) for name, trainee in method.trainees.items()}
        start.restore(method, optimizers)
        loop = Loop(config, method, optimizers, schedule, batches, folder, listener, processes, start.step, replies)
        _begin(loop, data, start)
        loop.run()
        listener.previewed(batches.steps, previews(config, data, method.policy.scorer))
        save_models(loop, data)
        processes.first(lambda: folder.write_status(Status(data.fingerprint, batches.steps, finished=True)))
        metrics = processes.first(folder.metrics)
        listener.finished(str(folder.path), metrics)
        return Run(folder.path, metrics)


def _prepare(config: Config, processes: Processes) -> Prepared:
    data = prepare_data(config)
    if len(set(processes.everywhere(lambda: data.fingerprint))) > 1:
        raise SapwoodError("The processes read different rows. Give every node the same data files and tokenizer.")
    shared = config.model_dump(mode="json", include={"method", "adapter", "train", "rollout", "parallel"})
    if any(other != shared for other in processes.everywhere(lambda: shared)):
        raise SapwoodError("The processes have different settings. Start every node with the same command and file.")
    if processes.count > 1 and len(set(processes.everywhere(lambda: resolve(config.model).commit))) > 1:
        raise SapwoodError(f"The nodes hold different commits of {config.model.name}. Set model.revision.")
    if not data.eval and config.train.keep_best:
        raise SapwoodError("train.keep_best needs held-out rows. Set data.eval or data.eval_fraction.")
    if not data.eval and config.train.eval_every not in (None, TrainSettings().eval_every):
        logger.warning("train.eval_every has no held-out rows to measure. Set data.eval or data.eval_fraction.")
    return data


def _has_finished(folder: RunFolder, data: Prepared, steps: int) -> bool:
    status = folder.status()
    if status.data != data.fingerprint:
        raise SapwoodError(
            f"The rows of data.train or data.eval, or their tokens or images, are not those that the run in "
            f"{folder.path} started with. Restore them to resume, or set another output."
        )
    if steps < status.steps:
        raise SapwoodError(
            f"The run in {folder.path} has {status.steps} steps, and these settings give {steps}. "
            "train.steps and train.epochs can only be raised, so restore them, or set another output."
        )
    return status.finished and status.steps == steps and folder.model.is_dir()


def _build(
    config: Config,
    placement: Placement,
    data: Prepared,
    batches: Batches,
    start: Start,
    processes: Processes,
    listener: Listener,
) -> Method:
    def upcoming(task: str, after_first_update: bool) -> Iterable[Sequence[Example]]:
        steps = range(2 if after_first_update else start.step + 1, batches.steps + 1)
        held_out = range(0 if after_first_update else batches.held_out_count)
        examples = chain(map(batches.train, steps), map(batches.held_out, held_out))
        return listener.track(task, examples, len(steps) + len(held_out))

    assert config.method is not None
    context = Context(config, placement, data, batches.steps, start.step, start.reference, upcoming, processes)
    return BUILDERS[config.method.name](context)


def _begin(loop: Loop, data: Prepared, start: Start) -> None:
    """Makes the folder, or takes it back to the step that the run starts after, and says what is to come."""
    config, folder, processes, steps = loop.config, loop.folder, loop.processes, loop.batches.steps
    earlier = processes.first(lambda: folder.saved and folder.status().steps)

    def begin() -> list[dict[str, Any]]:
        assert config.method is not None
        history = start.history(config.method.name, data.fingerprint)
        folder.begin(settings.record(config), Status(data.fingerprint, steps), start.step, history)
        loop.discard_later_checkpoints()
        return list(filter(is_held_out, folder.metrics()))

    for line in processes.first(begin):
        loop.remember(line)
    if not all(processes.everywhere((folder.path / "config.yaml").exists)):
        raise SapwoodError(f"Some processes cannot see {folder.path}. Set output to a folder that all nodes share.")
    loop.listener.began(_plan(loop, data))
    if processes.count > 1:
        loop.listener.note(processes.describe())
    if 0 < (config.train.profile_step or 0) <= start.step:
        logger.warning("train.profile_step writes no trace, because this run starts after step %d.", start.step)
    if start.is_fork:
        loop.checkpoint()  # from here on it needs no parent, which may move on or prune that checkpoint
        loop.listener.note(f"Forked from {start.folder}.")
    if earlier and earlier < steps:
        rate = loop.schedule.factor(start.step + 1) * loop.optimizers["policy"].peak_rate
        loop.listener.note(
            f"Extended from {earlier:,} steps to {steps:,}. The {config.train.schedule} schedule now spans them all, "
            f"and gives step {start.step + 1:,} a rate of {rate:.3g}."
        )
    if not start.step:
        loop.listener.previewed(0, previews(config, data, loop.method.policy.scorer))


def _plan(loop: Loop, data: Prepared) -> Plan:
    policy, optimizers = loop.method.policy, loop.optimizers.values()
    weights = (w for trainee in loop.method.trainees.values() for w in trainee.scorer.runner.model.parameters())
    return Plan(
        loop.config,
        loop.folder.path,
        data,
        loop.batches.steps,
        loop.step,
        parameters=sum(optimizer.size for optimizer in optimizers),
        has_adapter=policy.adapter is not None,
        memory=sum(local(weight).nbytes for weight in weights) + sum(optimizer.memory for optimizer in optimizers),
        device=policy.scorer.device.type,
        packed=policy.scorer.runner.packed,
        processes=loop.processes.count,
    )
