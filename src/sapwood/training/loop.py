"""The one training loop."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sapwood.config.root import Config
from sapwood.errors import SapwoodError
from sapwood.methods.base import Method, Work
from sapwood.runtime.seeds import derive
from sapwood.training import checkpoints
from sapwood.training.batches import Batches
from sapwood.training.events import Listener
from sapwood.training.folder import RunFolder
from sapwood.training.optimizer import Optimizer
from sapwood.training.schedule import Schedule
from sapwood.training.signals import deferred_signals
from sapwood.training.tally import Tally

logger = logging.getLogger(__name__)

MOST_NON_FINITE_STEPS = 5  # in a row


@dataclass
class Loop:
    config: Config
    method: Method
    optimizers: dict[str, Optimizer]
    schedule: Schedule
    batches: Batches
    folder: RunFolder
    listener: Listener
    step: int = 0  # the last one that has ended
    non_finite_steps: int = 0

    def run(self) -> None:
        train, steps = self.config.train, self.batches.steps
        with deferred_signals() as stop:
            try:
                self.evaluate_if_due()
                for step in self.listener.track("Training", range(self.step + 1, steps + 1), steps, self.step):
                    self.train_step(step)
                    self.evaluate_if_due()
                    if train.checkpoint_every and (step % train.checkpoint_every == 0 or step == steps):
                        self.checkpoint()
                    if stop.requested:
                        self.checkpoint()
                        self.listener.note(f"Stopped and saved after step {step}. The same command resumes.")
                        break
            except SapwoodError as error:
                # Such as a failing reward. The weights are those of the last step that ended.
                if self.step and not self.non_finite_steps:
                    self.checkpoint()
                    raise SapwoodError(f"{error} Step {self.step} is saved; the same command resumes.") from error
                raise

    def train_step(self, step: int) -> None:
        started, factor, tally = time.perf_counter(), self.schedule.factor(step), Tally()
        torch.manual_seed(derive(self.config.train.seed, "dropout", step))
        work = self.method.work(self.batches.train(step), step)
        tally.add(work.metrics)
        norms = [self.update(work, factor, tally) for _ in range(work.updates)]
        metrics: dict[str, Any] = {"step": step, "loss": 0.0}
        for name in self.optimizers:
            key = "grad_norm" if name == "policy" else f"{name}_grad_norm"
            metrics[key] = sum(norm[name] for norm in norms) / len(norms)
        rate = factor * self.optimizers["policy"].peak_rate
        metrics |= {"learning_rate": rate, "tokens": tally.tokens, "seconds": time.perf_counter() - started}
        metrics |= tally.means()
        finite = math.isfinite(metrics["loss"] + sum(sum(norm.values()) for norm in norms))
        self.non_finite_steps = 0 if finite else self.non_finite_steps + 1
        self.step = step
        self.method.observe(metrics)
        self.log(metrics, work.samples)
        if self.non_finite_steps >= min(MOST_NON_FINITE_STEPS, self.batches.steps):
            raise SapwoodError(
                f"The loss or gradient was not finite in the {self.non_finite_steps} steps up to step {step}, "
                "so none of them was applied. Lower train.learning_rate, or set model.precision=fp32."
            )
        if not finite:
            logger.warning("Step %d has a non-finite loss or gradient, so its update was skipped.", step)

    def update(self, work: Work, rate_factor: float, tally: Tally) -> dict[str, float]:
        """One optimiser step. Returns each model's gradient norm before clipping."""
        assert self.config.method is not None
        for each in work.passes:
            # Evaluation mode is what turns off every kind of dropout, wherever a model keeps it.
            each.scorer.runner.model.train(self.config.model.dropout)
            tally.run(each, self.config.method.balancing_weight)
            each.scorer.runner.model.eval()
        norms = {name: optimizer.gradient_norm() for name, optimizer in self.optimizers.items()}
        finite = math.isfinite(tally.means().get("loss", 0.0) + sum(norms.values()))
        for name, optimizer in self.optimizers.items():
            if finite:
                optimizer.step(rate_factor, norms[name])
            optimizer.zero_grad()
        return norms

    @torch.no_grad()
    def evaluate_if_due(self) -> None:
        every, count = self.config.train.eval_every, self.batches.held_out_count
        due = self.step in (0, self.batches.steps) or (every and self.step % every == 0)
        if not (due and count) or self.folder.has_held_out(self.step):
            return
        tally = Tally()
        samples: list[Mapping[str, Any]] = []
        for index in self.listener.track("Held-out", range(count), count):
            work = self.method.held_out(self.batches.held_out(index), self.step)
            tally.add(work.metrics)
            samples += work.samples
            for each in work.passes:
                tally.run(each)
        metrics = {"step": self.step} | {f"eval_{name}": mean for name, mean in tally.means().items()}
        self.schedule.observe(metrics)
        self.log(metrics, samples)

    def log(self, metrics: dict[str, Any], samples: Sequence[Mapping[str, Any]]) -> None:
        self.folder.append(metrics, samples)
        self.listener.measured(metrics)

    def checkpoint(self) -> None:
        state = checkpoints.State(self.step, self.method.reference_key, self.method.state())
        checkpoints.save(self.folder.checkpoints, state, self.optimizers, self.config.train.keep_checkpoints)
