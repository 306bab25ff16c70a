"""What a run will need of the disk, and the warnings that it gets before step 1 if disk or memory will run short."""

import logging
import shutil
from pathlib import Path

from sapwood.client.client import TrainingClient
from sapwood.config.root import Config
from sapwood.engine.memory import HeldMemory, device_memory, moment_bytes
from sapwood.models.skeleton import Weights
from sapwood.runtime.device import Placement
from sapwood.training.batches import Batches

logger = logging.getLogger(__name__)


def gigabytes(count: float) -> str:
    """In the decimal units that cards and disks are sold in."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.{int(count < 1e7)}f} MB"


def disk_needed(config: Config, weights: Weights, batches: Batches) -> int:
    """The most that the run's checkpoints and saved models take at once, in bytes. Both hold float32 weights."""
    train, models = config.train, config.method.trained_models if config.method else 1
    every = batches.steps_per_epoch if train.checkpoint_every == "epoch" else train.checkpoint_every
    written = -(-batches.steps // int(every)) if every else 0
    best = int(train.keep_best is not None)
    kept = min(written, train.keep_checkpoints or written) + best
    checkpoint = models * (4 * weights.trained + moment_bytes(config, weights))
    model = 4 * (weights.count if weights.is_full else weights.trained)
    # The oldest checkpoint goes only once the newest is whole.
    return max(min(kept + 1, written + 2 * best) * checkpoint, kept * checkpoint + (1 + best) * model)


def disk_free(folder: Path) -> int:
    """For a run in `folder`, which need not exist yet, counting what its own checkpoints already take."""
    checkpoints = folder.absolute() / "checkpoints"  # which may be a link to another disk
    nearest = next(path for path in (checkpoints, *checkpoints.parents) if path.exists())
    return shutil.disk_usage(nearest).free + sum(file.stat().st_size for file in checkpoints.rglob("*.safetensors"))


def warn_if_short(config: Config, policy: TrainingClient, batches: Batches, folder: Path) -> None:
    """A full disk would show only at a checkpoint, and a CPU that runs out of memory kills the run with no word."""
    weights, parallel = Weights.of(policy.model), policy.scorer.runner.parallel
    if (needed := disk_needed(config, weights, batches)) > (free := disk_free(folder)):
        logger.warning(
            "The disk will fill: this run's checkpoints and model need %s, and %s is free for %s. Make room, lower "
            "train.keep_checkpoints, or set train.checkpoint_every=null.",
            *(gigabytes(needed), gigabytes(free), folder),
        )
    placement = Placement(policy.scorer.device, (parallel.fsdp or policy.model).dtype)
    held = sum(HeldMemory.of(config, weights, placement, parallel.processes.shard_size).parts.values())
    if held > (memory := device_memory(placement)):
        logger.warning(
            "The weights, their gradients and the optimiser's state need %s, and the device has %s. "
            "`sapwood plan` with the same settings gives some that fit.",
            *(gigabytes(held), gigabytes(memory)),
        )
