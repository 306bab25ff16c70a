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
from sapwood.methods import BUILDERS
from sapwood.methods.base import Context
from sapwood.models.save import save_model
from sapwood.runtime.device import place
from sapwood.runtime.heap import reusing_memory
from sapwood.training import checkpoints, settings
from sapwood.training.batches import Batches
from sapwood.training.events import Listener
from sapwood.training.folder import RunFolder, Status, is_held_out
from sapwood.training.loop import Loop
from sapwood.training.optimizer import Optimizer
from sapwood.training.schedule import Schedule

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
    settings.check_trainable(config)
    output = settings.output_folder(config)
    with RunFolder(output) as folder, ExitStack() as stack:
        if folder.saved is not None:
            config = settings.resumed(config, folder.saved, output)
        placement = place(config.model)
        settings.check_hardware(config, placement)
        data = prepare_data(config)
        config = settings.complete(config, output, placement, data)
        batches = Batches(data, config)
        if not data.eval and config.train.eval_every not in (None, TrainSettings().eval_every):
            logger.warning("train.eval_every has no held-out rows to measure. Set data.eval or data.eval_fraction.")
        schedule = Schedule(config.train, batches.steps, held_out=bool(data.eval))
        if folder.saved is not None and _has_finished(folder, data, batches.steps):
            listener.note(f"The run in {output} has finished. Its model is in {folder.model}.")
            return Run(output, folder.metrics())
        state = _starting_state(folder)
        for line in data.totals():
            listener.note(line)

        def upcoming(task: str, after_first_update: bool) -> Iterable[Sequence[Example]]:
            steps = range(2 if after_first_update else state.step + 1, batches.steps + 1)
            held_out = range(0 if after_first_update else batches.held_out_count)
            examples = chain(map(batches.train, steps), map(batches.held_out, held_out))
            return listener.track(task, examples, len(steps) + len(held_out))

        replies = ReplyMetrics.of(config, data, batches.steps, listener)
        stack.enter_context(reusing_memory(placement.device))
        assert config.method is not None
        method = BUILDERS[config.method.name](
            Context(config, placement, data, batches.steps, state.step, state.reference, upcoming)
        )
        if config.train.cache_only:
            listener.note("The caches are built. Run again without train.cache_only to train.")
            return Run(output, [])
        optimizers = {name: Optimizer(trainee, config.train) for name, trainee in method.trainees.items()}
        loop = Loop(config, method, optimizers, schedule, batches, folder, listener, state.step, replies)
        if state.step:
            loop.restore(state)
        folder.begin(settings.record(config), Status(data.fingerprint, batches.steps), state.step)
        for metrics in filter(is_held_out, folder.metrics()):
            schedule.observe(metrics)
        listener.note(_plan(loop, placement.precision))
        loop.run()
        optimizers["policy"].release()
        policy = method.policy
        save_model(
            policy.scorer.runner.model, policy.adapter, data.tokenizer_to_save, data.renderer.stop_ids, folder.model
        )
        folder.write_status(Status(data.fingerprint, batches.steps, finished=True))
        listener.finished(str(output), folder.metrics())
        return Run(output, folder.metrics())


def _has_finished(folder: RunFolder, data: Prepared, steps: int) -> bool:
    status = folder.status()
    if status.data != data.fingerprint:
        raise SapwoodError(
            f"The rows of data.train or data.eval, or their tokens, are not those that the run in {folder.path} "
            "started with. Restore them to resume, or set another output."
        )
    if steps < status.steps:
        raise SapwoodError(
            f"The run in {folder.path} has {status.steps} steps, and these settings give {steps}. "
            "train.steps and train.epochs can only be raised, so restore them, or set another output."
        )
    return status.finished and status.steps == steps and folder.model.is_dir()


def _starting_state(folder: RunFolder) -> checkpoints.State:
    state = checkpoints.latest(folder.checkpoints)
    if state is None and folder.model.exists():
        raise SapwoodError(
            f"The run in {folder.path} has a model but no checkpoint to go on from. "
            f"To train that model further, set model={folder.path} and another output."
        )
    return state or checkpoints.State(0, None, {}, {})


def _plan(loop: Loop, precision: str) -> str:
    train, scorer = loop.config.train, loop.method.policy.scorer
    size = sum(optimizer.size for optimizer in loop.optimizers.values())
    trained = "adapter parameters" if loop.method.policy.adapter else "parameters"
    return (
        f"{f'Resuming after step {loop.step:,} of' if loop.step else 'Training for'} {loop.batches.steps:,} steps, "
        f"{train.batch_size} examples each, at a {train.schedule} rate of {train.learning_rate:g}: "
        f"{size:,} {trained} in {precision} on {scorer.device.type}, "
        f"on the {'fast' if scorer.runner.packed else 'plain'} path."
    )
