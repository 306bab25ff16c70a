"""The training client. The built-in loop and a user's own loop both run on it."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sapwood.client import checkpoints
from sapwood.client.arguments import check_same_call, checked_trees, prompt_of
from sapwood.client.folder import as_folder, read_settings, write_settings
from sapwood.client.loss_fn import LossFn, TreeLoss, by_distribution, refuse_within_loss
from sapwood.client.modes import default_modes
from sapwood.client.optimizer import Optimizer
from sapwood.client.passes import ForwardPass, LossAccumulator, LossTerm, StepGradient
from sapwood.client.relay import relayed
from sapwood.client.setup import LAYOUT_KEY, Setup, start_key
from sapwood.config.client import client_config, with_rollout
from sapwood.config.rollout import RolloutSettings
from sapwood.data.single_rows import RowRenderer
from sapwood.engine.check import is_sound
from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.errors import SapwoodError, memory_errors_explained
from sapwood.hub.loaded import MODELS_FOLDER, with_loaded_model_stored
from sapwood.hub.source import Model
from sapwood.models.adapters.adapter import Adapter
from sapwood.models.save import save_model
from sapwood.runtime.hashing import derive
from sapwood.runtime.matmul import allowing_tf32
from sapwood.runtime.meter import Meter
from sapwood.sampling.completions import Completion, Request
from sapwood.sampling.sampler import LocalSampler, Sampler
from sapwood.trees.tree import Tree

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Gradient:
    """A step's gradient, once every pass has run and the processes have shared it."""

    norm: float  # before clipping
    penalties: dict[str, LossTerm]  # that the adapter has added
    is_finite: bool  # and so was the loss


class TrainingClient:
    """A model with its precision, its processes and its optimiser.

    Under torchrun, every process makes the same calls with the same arguments, and gets the same results.
    """

    _start_key: str | None = None  # of the first client's files
    _snapshot_key: str | None = None  # of this one's, which differ if they changed before `load`

    def __init__(self, model: str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any], **settings: Any) -> None:
        """`model` is a name, the `model` settings, or a loaded model with its tokenizer.

        `settings` are a run's `adapter`, `train`, `rollout` and `parallel`, and the rendering keys of `data`.
        """
        self._start(Setup.of(client_config(with_loaded_model_stored({"model": model, **settings}, MODELS_FOLDER))))

    @default_modes()
    def _start(self, setup: Setup) -> None:
        with memory_errors_explained():
            self._take(setup, *setup.load_trainable(None, classifier=False))
            self._start_key = self._snapshot_key = start_key(setup.config)
            self.optimizer  # noqa: B018 - its master weights are read now, while the files are those just loaded

    def _take(self, setup: Setup, scorer: Scorer, adapter: Adapter | None) -> None:
        self._setup, self._processes, self.scorer, self.adapter = setup, setup.processes, scorer, adapter
        self.learning_rate = setup.config.train.learning_rate or 0.0
        self.step = 0  # those that have ended, skipped ones included
        self._snapshot = adapter.snapshot() if adapter else None
        self._rows = RowRenderer(setup.renderer, setup.config.data, setup.used)
        self._pending = LossAccumulator()  # since the last step
        self._gradient: StepGradient | None = None
        self._passes = self._samples = 0  # calls, which seed dropout within a step, and sampling
        self._warned: set[str] = set()

    @classmethod
    @default_modes()
    def load(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Goes on from `save`, or from a run's newest checkpoint. `settings` are laid over the saved ones."""
        folder, client = as_folder(path), cls.__new__(cls)
        setup = Setup.of(client_config(read_settings(folder, settings)))
        root = folder / "checkpoints"
        if (state := checkpoints.latest(root, setup.processes)) is None:
            raise SapwoodError(
                f"{folder} has no checkpoint. To start from its model, pass it to TrainingClient itself."
            )
        used = state.method.get("used", ("template", "fallbacks"))
        client._start(replace(setup, used=used).resuming(state.architectures))
        remedy = "Load it with the model's files and the adapter that it had"
        client.restore(checkpoints.folder_of(root, state.step), state, "policy", remedy)
        client._samples, client._start_key = state.method.get("samples", 0), state.method.get("start")
        return client

    @property
    def model(self) -> PreTrainedModel:
        """With any adapter inside it. Read its weights, but run it through the client, whose attention it has."""
        return self.scorer.runner.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._setup.renderer.tokenizer

    def render(self, row: Mapping[str, Any]) -> Tree:
        """A chat, a pair or a prompt, in any format that a data file may have."""
        return self._rows(row)

    def forward(self, trees: Iterable[Tree], reference: bool = False) -> list[list[Tensor]]:
        """For each tree, each branch's trained tokens' log-probabilities, now or under the starting model."""
        if reference not in (True, False):
            raise SapwoodError("reference needs True or False. For another model's scores, make a client of it.")
        trees, found = self._checked(trees), {}
        with self._computing():
            check_same_call(self._processes, "forward", trees, bool(reference))
            scorer = self.reference if reference else self.scorer
            for distribution, group in by_distribution(trees).items():
                rows = iter(scorer.table([trees[index] for index in group], options=ForwardOptions(distribution)))
                for index in group:
                    found[index] = [next(rows)[: branch.trained_count].clone() for branch in trees[index].branches]
        return [found[index] for index in range(len(trees))]

    def forward_backward(self, trees: Iterable[Tree], loss_fn: LossFn) -> dict[str, float]:
        """Adds the gradient of the sum of `loss_fn(tree, logprobs)` over `trees`. Returns it and the metrics, summed.

        Nothing is averaged, so divide by a count over the whole step. If it fails, the step's gradients are discarded.
        """
        loss, trees, totals = TreeLoss(loss_fn, self._processes), self._checked(trees), LossAccumulator()
        self._passes += 1
        try:
            with self._computing(), self.seeded(self.step + 1, self._passes):
                check_same_call(self._processes, "forward_backward", trees)
                for each in loss.passes(trees):
                    totals.add(*self.run(each.recorded(self.scorer)))
                has_gradient = loss.finish()
        except BaseException:
            self.zero_grad()
            raise
        if not all(tree.trained_count for tree in trees):
            self._warn_once("A tree is only a prompt, and trains nothing. Give its row an answer, or sample one.")
        elif trees and not has_gradient:
            self._warn_once("No tree's loss had a gradient. Compute it from logprobs with torch, and do not detach it.")
        return {"loss": 0.0} | totals.sums()

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clips and applies the gradient. Returns `grad_norm` before clipping. A non-finite step is skipped."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        if isinstance(rate, bool) or not (isinstance(rate, Real | Tensor) and 0 <= float(rate) < math.inf):
            raise SapwoodError(f"learning_rate needs a number that is 0 or more, not {rate!r}.")
        with self._computing():
            check_same_call(self._processes, "optim_step", [], float(rate))
            gradient = self.finish_gradient()
            self.update(gradient, float(rate), skip=not gradient.is_finite)
        if not gradient.is_finite:
            logger.warning("Step %d has a non-finite loss or gradient, so its update was skipped.", self.step)
        return {"grad_norm": gradient.norm, **{name: float(term.values) for name, term in gradient.penalties.items()}}

    def sample(
        self, prompts: Iterable[Tree | Mapping[str, Any]], n: int = 1, seed: int | None = None, **rollout: Any
    ) -> list[list[Completion]]:
        """`n` completions for each prompt, which is a tree or a row. With no `seed`, each call has a new one."""
        settings = with_rollout(self._setup.config.rollout, rollout)
        if not (isinstance(n, Integral) and n > 0 and isinstance(seed, Integral | None)):
            raise SapwoodError(
                f"sample needs a whole number above 0 as n, and one or None as seed, not {n!r} and {seed!r}."
            )
        given = [prompts] if isinstance(prompts, Tree | Mapping | str) else list(prompts)
        trees = self._checked(self._rows(each, "prompts") if isinstance(each, Mapping) else each for each in given)
        context = self._setup.renderer.context_length
        branches = [prompt_of(tree, row, settings, context) for row, tree in enumerate(trees)]
        if seed is None:
            seed, self._samples = derive(self._setup.config.train.seed, "sample", self._samples), self._samples + 1
        requests = [
            Request(
                branch.ids, [derive(seed, row, i) if settings.temperature else None for i in range(n)], branch.images
            )
            for row, branch in enumerate(branches)
        ]
        with self._computing():
            check_same_call(self._processes, "sample", trees, n, seed, settings.model_dump())
            return self.complete(requests, settings)

    @default_modes()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the settings, a checkpoint for `load`, and `model/`, over any earlier save. Training may go on."""
        folder = as_folder(path)
        if not self.is_sound():
            raise SapwoodError("The model's outputs are not finite, so it is not saved. Use a lower learning rate.")
        if self._pending.tokens:
            logger.warning("The gradients since the last optim_step are not saved.")
        self._processes.on_rank_zero(lambda: write_settings(folder, self._setup.config, self._setup.steps))
        own = {"samples": self._samples, "used": sorted(self._rows.used), "start": self._start_key}
        root, state = folder / "checkpoints", checkpoints.State(self.step, None, {"policy": self.architecture()}, own)
        checkpoints.save(root, state, {"policy": self.optimizer}, self._processes)
        self._processes.on_rank_zero(lambda: checkpoints.remove(root, set(checkpoints.steps_in(root)) - {self.step}))
        self.save_model(folder / "model")

    # What follows is for the built-in loop and methods, and is not public.

    @classmethod
    def of(cls, setup: Setup, name: str | None = None, *, classifier: bool = False) -> Self:
        """For the run's model, or for the model `name` with the run's kind of adapter."""
        client = cls.__new__(cls)
        client._take(setup, *setup.load_trainable(name, classifier=classifier))
        return client

    @classmethod
    def frozen(cls, setup: Setup, model: Model) -> Self:
        """For a model that only runs forward, such as a reference or a teacher."""
        client = cls.__new__(cls)
        client._take(setup, *setup.load_frozen(model))
        return client

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.scorer.runner, self.adapter, self._setup.config.train)

    @cached_property
    def reference(self) -> Scorer:
        """The starting model. Under an adapter it is a copy of that alone, on the same base."""
        config = self._setup.config
        if self._start_key and self._start_key != (self._snapshot_key if self._snapshot else start_key(config)):
            names = " and ".join([config.model.name, *(config.adapter.load.values() if config.adapter else ())])
            raise SapwoodError(f"The weights in {names} are no longer the starting model's. Restore those files.")
        if self._snapshot:
            return replace(self.scorer, runner=replace(self.scorer.runner, weights=self._snapshot))
        return self._setup.load_frozen(config.model)[0]

    @property
    def has_dropout(self) -> bool:
        """Whether a training pass differs from one with no gradient."""
        return self._setup.config.model.dropout or bool(self.adapter and self.adapter.has_dropout)

    def run(self, forward_pass: ForwardPass) -> tuple[dict[str, LossTerm], int]:
        """The pass's summed terms, and the tokens that ran. With gradients on, it adds to the step's gradient."""
        if not torch.is_grad_enabled():
            return forward_pass.run(self.scorer)
        # The optimiser must be there to take the gradients in float32.
        self._gradient = self._gradient or StepGradient(self.optimizer.zero_grad)
        config = self._setup.config
        self.model.train(config.model.dropout)
        if self.adapter:
            self.adapter.train()
        try:
            result = forward_pass.run(
                self.scorer, config.method.balancing_weight if config.method else 0.0, self._gradient
            )
        finally:
            self.model.eval()  # which turns off every kind of dropout
        self._pending.add(*result)
        return result

    @torch.enable_grad()
    def finish_gradient(self) -> Gradient:
        """The first half of `optim_step`. Models that must skip a step together all finish before any updates."""
        self.optimizer.share_gradients()
        penalties = {}
        if self.adapter and self.optimizer.has_gradient:
            for name, (penalty, weight) in self.adapter.penalties().items():
                (weight * penalty).backward()
                penalties[name] = LossTerm(penalty.detach(), 1, weight)
        norm = self.optimizer.gradient_norm()
        return Gradient(norm, penalties, math.isfinite(norm + self._pending.means().get("loss", 0.0)))

    def update(self, gradient: Gradient, rate: float, *, skip: bool, ends_step: bool = True) -> None:
        """The second half. A step of the built-in loop may have several updates."""
        if not skip:
            self.optimizer.step(rate, gradient.norm)
            if ends_step and self.adapter and self.optimizer.has_gradient:
                self.adapter.after_step(self.step + 1)
        self.zero_grad()
        self.step, self._passes = self.step + ends_step, 0

    def complete(self, requests: Sequence[Request], settings: RolloutSettings) -> list[list[Completion]]:
        """For each request, a completion for each of its seeds. Each process samples some, and all get all."""
        return self.sampling(requests, lambda sampler, own: sampler.sample(own), settings)

    def sampling(
        self,
        items: Sequence[Item],
        action: Callable[[Sampler, Sequence[Item]], Sequence[Result]],
        settings: RolloutSettings,
        *,
        once: bool = False,
    ) -> list[Result]:
        """As `map`, for an `action` that samples. With `once`, processes that split a layer do not each repeat it."""
        sampler = LocalSampler.of(self.scorer, settings, self._setup.renderer)
        with self.unsharded():
            try:
                if once and self._processes.settings.tensor > 1:
                    return relayed(self._processes, sampler, items, action)
                return self._processes.dp_map(items, partial(action, sampler), runs_model=True)
            finally:
                sampler.cancel_all()  # the traceback of an error in an agent can keep the sampler alive

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """For many passes with no gradient, which need not then gather the weights each time."""
        with torch.no_grad(), self.scorer.runner.parallel.gathered():
            yield

    def map(self, items: Sequence[Item], action: Callable[[Sequence[Item]], Sequence[Result]]) -> list[Result]:
        """`action(items)`, shared out among the processes. It gives a result for each item, and runs no client."""
        return self._processes.dp_map(items, action)

    def union(self, entries: Mapping[Item, Result]) -> dict[Item, Result]:
        """`entries` with those of the other processes, in one order. Each node has caches of its own."""
        return {key: value for own in self._processes.all_gather(lambda: entries) for key, value in own.items()}

    @contextmanager
    def seeded(self, *purpose: int) -> Iterator[None]:
        """Within the block, torch's random numbers follow from `purpose`. The caller's are left as they were."""
        # The processes that split a layer must drop the same activations, and no others should.
        stream, device = self._processes.rank // self._processes.settings.tensor, self.scorer.device
        seed = derive(self._setup.config.train.seed, "dropout", *purpose) + stream
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def meter(self) -> Meter:
        dtype = (self.scorer.runner.parallel.fsdp or self.model).dtype
        return Meter(self.scorer.device, dtype, self._processes.settings.tensor)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()
        self._pending, self._gradient = LossAccumulator(), None

    def is_sound(self) -> bool:
        return is_sound(self.scorer.runner)

    def architecture(self) -> dict[str, Any]:
        return checkpoints.architecture_of(self.model, self.adapter) | {LAYOUT_KEY: self._setup.layout}

    def restore(self, folder: Path, state: checkpoints.State, name: str, remedy: str) -> None:
        """Takes the weights and the optimiser's state of the model `name` in a checkpoint."""
        checkpoints.check_architecture(folder, state.architectures[name], self.architecture(), remedy)
        checkpoints.load(folder, name, self.optimizer)
        self.step = state.step

    def save_model(self, folder: Path) -> None:
        renderer, fsdp = self._setup.renderer, self.scorer.runner.parallel.fsdp
        tokenizer = renderer.tokenizer_to_save(self._rows.used)
        collected = fsdp.collected(here=self._processes.rank == 0) if fsdp else nullcontext()
        with self.optimizer.exact_weights(), collected:
            self._processes.on_rank_zero(
                lambda: save_model(self.model, self.adapter, tokenizer, renderer.stop_ids, folder)
            )

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """The precision and the gradients are the client's, whatever block the caller is in."""
        refuse_within_loss()
        tf32 = allowing_tf32(True) if self._setup.config.train.tf32 else nullcontext()
        with memory_errors_explained(), tf32, default_modes():
            yield

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s", warning)

    def _checked(self, trees: Iterable[Any]) -> list[Tree]:
        if not self.model.can_generate():
            raise SapwoodError("This client holds a reward model, which has scores and no log-probabilities.")
        return checked_trees(trees, max(self.model.config.get_text_config().vocab_size, len(self.tokenizer)))
