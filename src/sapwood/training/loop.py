"""The one training loop."""

import logging
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sapwood.client import checkpoints
from sapwood.client.passes import LossAccumulator
from sapwood.config.root import Config
from sapwood.distributed.state import ParallelState, SharedError
from sapwood.errors import SapwoodError, memory_errors_explained
from sapwood.methods.base import Method, StepPlan
from sapwood.training.batches import Batches
from sapwood.training.evals import Eval
from sapwood.training.events import Callback, UserCallback, call_hook
from sapwood.training.folder import RunFolder, as_written, best_step, check_metric
from sapwood.training.measuring import Evaluator
from sapwood.training.schedule import Schedule
from sapwood.training.signals import deferred_signals, tracing

logger = logging.getLogger(__name__)

MOST_NON_FINITE_STEPS = 5  # in a row
DIVERGED = "Start again in another output, with a lower train.learning_rate or with model.precision=fp32."


@dataclass
class Trainer:
    config: Config
    method: Method
    schedule: Schedule
    batches: Batches
    folder: RunFolder
    callback: Callback
    user_callbacks: Sequence[UserCallback]
    processes: ParallelState
    evaluator: Evaluator
    step: int = 0  # the last one that has ended
    eval_lines: list[Mapping[str, Any]] = field(default_factory=list)  # the lines so far
    non_finite_steps: int = 0
    is_mid_step: bool = False  # the weights have moved since `step` ended
    is_asked_to_stop: bool = False  # by a user's callback

    def run(self) -> None:
        steps, every = self.batches.steps, self.config.train.checkpoint_every
        with deferred_signals() as stop:
            for step in self.callback.track("Training", range(self.step + 1, steps + 1), steps, self.step):
                with self.saving_on_failure():
                    self.evaluate_if_due()  # at the start, or where a stopped run had not got to it
                    if not self.is_asked_to_stop:
                        is_traced = step == self.config.train.profile_step and self.processes.rank == 0
                        with tracing(self.folder.path) if is_traced else nullcontext():
                            self.train_step(step)
                        self.evaluate_if_due()
                stops = stop.agree(self.processes) or (self.is_asked_to_stop and self.step < steps)
                if stops or (step < steps and self.batches.is_due(every, step)) or self.is_best():
                    self.checkpoint()
                if stops:
                    self.callback.note(f"Stopped and saved after step {self.step}. The same command resumes.")
                    return
            self.evaluate_if_due()
            self.refuse_diverged()
            if every:
                try:
                    self.checkpoint()
                except SapwoodError as error:  # the model is a third of the size, and may still fit
                    logger.warning("%s %s", error, self.what_an_extension_has())

    def what_an_extension_has(self) -> str:
        if saved := self.processes.on_rank_zero(lambda: checkpoints.steps_in(self.folder.checkpoints)):
            return f"An extension of this run would go on from the checkpoint of step {saved[-1]:,}."
        return "With no checkpoint, this run cannot be extended."

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """A failing reward or a lack of memory loses no step that has ended."""
        try:
            with memory_errors_explained():
                yield
        except SapwoodError as error:
            is_alone = self.processes.world_size > 1 and not isinstance(error, SharedError)  # the others are mid-pass
            if not self.step or self.non_finite_steps or self.is_mid_step or is_alone:
                raise
            for client in self.method.clients.values():
                client.zero_grad()
            message = str(error)
            traceback.clear_frames((error.__cause__ or error).__traceback__)  # they hold the failed pass's tensors
            self.checkpoint()
            raise SapwoodError(f"{message} Step {self.step} is saved; the same command resumes.") from error

    def train_step(self, step: int) -> None:
        policy, factor, losses = self.method.policy, self.schedule.factor(step), LossAccumulator()
        meter = policy.meter()
        with policy.seeded(step):
            plan = self.method.plan_step(self.batches.train(step), step)
            losses.add(plan.metrics)
            norms = [self.update(plan, factor, losses, index == plan.updates - 1) for index in range(plan.updates)]
        losses.add(plan.measured())
        metrics: dict[str, Any] = {"step": step, "loss": 0.0}
        for name in self.method.clients:
            metrics[_key(name, "grad_norm")] = sum(norm[name] for norm in norms) / len(norms)
        metrics |= {"learning_rate": factor * policy.learning_rate, "tokens": losses.tokens}
        metrics |= meter.figures(losses.tokens) | losses.means()
        finite = math.isfinite(metrics["loss"] + sum(sum(norm.values()) for norm in norms))
        self.non_finite_steps = 0 if finite else self.non_finite_steps + 1
        self.method.observe(metrics)
        self.log(metrics, plan.samples)
        self.step, self.is_mid_step = step, False  # a step with no line must not be saved
        if self.non_finite_steps >= min(MOST_NON_FINITE_STEPS, self.batches.steps):
            raise SapwoodError(
                f"The loss or gradient was not finite in the {self.non_finite_steps} steps up to step {step}, "
                f"so none of them was applied. {DIVERGED}"
            )
        if not finite:
            logger.warning("Step %d has a non-finite loss or gradient, so its update was skipped.", step)
        self.call_user("on_step_end", as_written(metrics))

    def update(self, plan: StepPlan, rate_factor: float, losses: LossAccumulator, is_last: bool) -> dict[str, float]:
        """One optimiser step, which all the clients take or skip together. Returns their gradients' norms."""
        for client, forward_pass in (*plan.passes.items(), *plan.more_passes):
            losses.add(*client.run(forward_pass))
        gradients = {name: client.finish_gradient() for name, client in self.method.clients.items()}
        skip = not all(gradient.is_finite for gradient in gradients.values())
        self.is_mid_step |= not skip
        for name, client in self.method.clients.items():
            losses.add({_key(name, key): term for key, term in gradients[name].penalties.items()})
            client.update(gradients[name], client.learning_rate * rate_factor, skip=skip, ends_step=is_last)
        return {name: gradient.norm for name, gradient in gradients.items()}

    def evaluate_if_due(self) -> None:
        every, count = self.config.train.eval_every, self.batches.eval_count
        due = not self.eval_lines or self.step == self.batches.steps or self.batches.is_due(every, self.step)
        if not (due and count) or self.is_measured:
            return
        measured, samples = self.evaluator(self.method, self.step)
        metrics = measured.line
        check_metric(self.config.train, metrics)
        self.remember(metrics)
        self.log(metrics, samples, replace(measured, line=as_written(metrics)))
        self.call_user("on_evaluate", as_written(metrics))

    def remember(self, line: Mapping[str, Any]) -> None:
        self.eval_lines.append(line)
        self.schedule.observe(line)

    def call_user(self, hook: str, value: object) -> None:
        if self.user_callbacks:
            call = partial(call_hook, self.user_callbacks, hook, self.method.policy, value)
            self.is_asked_to_stop |= any(self.processes.all_gather(call))

    @property
    def is_measured(self) -> bool:
        return bool(self.eval_lines) and self.eval_lines[-1]["step"] == self.step

    def is_best(self) -> bool:
        return self.is_measured and self.best(self.step) == self.step

    def log(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]], rows: Eval | None = None) -> None:
        self.processes.on_rank_zero(lambda: self.folder.append(metrics, samples, rows))
        self.callback.measured(metrics)

    def refuse_diverged(self) -> None:
        """Such weights are never saved, where they could take the place of a good checkpoint."""
        if not all(client.is_sound() for client in self.method.clients.values()):
            raise SapwoodError(f"After step {self.step} the model's outputs are not finite. {DIVERGED}")

    def best(self, *candidates: int) -> int | None:
        """The best step among those that have a checkpoint, and `candidates`."""
        if not self.config.train.keep_best:
            return None
        saved = self.processes.on_rank_zero(lambda: checkpoints.steps_in(self.folder.checkpoints))
        return best_step(self.config.train, self.eval_lines, {*saved, *candidates})

    def checkpoint(self) -> None:
        self.refuse_diverged()
        root, method, clients = self.folder.checkpoints, self.method, self.method.clients
        folder = checkpoints.folder_of(root, self.step)
        self.processes.on_rank_zero(lambda: self.folder.sync(self.step))
        if is_new := not self.processes.on_rank_zero(folder.exists):
            architectures = {name: client.architecture() for name, client in clients.items()}
            state = checkpoints.State(self.step, method.reference_key, architectures, method.state())
            checkpoints.save(root, state, {name: client.optimizer for name, client in clients.items()}, self.processes)
        if keep := self.config.train.keep_checkpoints:
            best = {self.best()}
            self.processes.on_rank_zero(lambda: checkpoints.remove(root, {*checkpoints.steps_in(root)[:-keep]} - best))
        self.callback.saved(self.step)
        if is_new:
            self.call_user("on_save", folder)

    def discard_later_checkpoints(self) -> None:
        """They are damaged, or the run would have started from them."""
        root = self.folder.checkpoints
        checkpoints.remove(root, [step for step in checkpoints.steps_in(root) if step > self.step])


def _key(client: str, metric: str) -> str:
    return metric if client == "policy" else f"{client}_{metric}"
