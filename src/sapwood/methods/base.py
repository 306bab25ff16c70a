"""What a method and the loop say to each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.data.records import Example
from sapwood.engine.balance import check_routers
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Ask, Scorer, Scores
from sapwood.errors import SapwoodError
from sapwood.models.load import load_language_model
from sapwood.models.recompute import recompute_layers
from sapwood.runtime.device import Placement
from sapwood.runtime.hub import load_tokenizer
from sapwood.trees.tree import Tree


@dataclass(frozen=True)
class Term:
    """A named quantity, unreduced. Its mean is the sum of `values` over all packs, divided once by `divisor`."""

    values: Tensor | float
    divisor: float  # a count over the whole step
    weight: float = 0.0  # in the loss; at zero the term is only logged


@dataclass(frozen=True)
class Pass:
    """Trees to run through one model, and the terms to make of each pack's scores."""

    scorer: Scorer
    trees: Sequence[Tree]
    terms: Callable[[Scores], Mapping[str, Term]]
    ask: Ask = field(default_factory=Ask)


@dataclass(frozen=True)
class Work:
    """What a method makes of one batch of examples."""

    passes: Sequence[Pass]
    metrics: Mapping[str, Term] = field(default_factory=dict)  # those known before any pass runs
    updates: int = 1  # how many times the passes run, each time ending in an optimiser step
    samples: Sequence[Mapping[str, Any]] = ()  # lines for the run's samples.jsonl


@dataclass(frozen=True)
class Trainee:
    """A model that a method trains."""

    scorer: Scorer
    load: Callable[[Placement], PreTrainedModel]  # loads it afresh, for its float32 master weights
    learning_rate: float | None = None  # its peak rate, where that is not the run's


@dataclass(frozen=True)
class Context:
    """What a method is built from."""

    config: Config
    placement: Placement
    data: Prepared
    steps: int
    start: int  # the steps that a resumed run has behind it
    saved_reference: str | None  # the key of the reference that it had then
    # Every batch to come, shown as the named task. The flag leaves out those that run before the first update.
    upcoming: Callable[[str, bool], Iterable[Sequence[Example]]]

    def scorer(self, model: PreTrainedModel) -> Scorer:
        train = self.config.train
        return Scorer(make_runner(model, packing=train.packing), train.micro_batch_tokens, train.head_chunk_tokens)

    def check_reference(self, key: str) -> None:
        if self.saved_reference not in (None, key):
            raise SapwoodError(
                f"The reference model's weights are not those that the run in {self.config.output} started with. "
                "Restore the files of `model` or `method.reference`, or set another output."
            )

    def check_vocabulary(self, name: str, key: str) -> None:
        """A second model reads the policy's token ids, so they must mean the same to it."""
        if load_tokenizer(name).get_vocab() != self.data.renderer.tokenizer.get_vocab():
            raise SapwoodError(
                f"{key} {name} has another vocabulary than {self.config.model.name}, so it would read different "
                "text. Name a model with the same tokenizer."
            )

    def trainee(
        self, load: Callable[[str, Placement], PreTrainedModel] = load_language_model, name: str | None = None
    ) -> Trainee:
        def at(placement: Placement) -> PreTrainedModel:
            return load(name or self.config.model.name, placement)

        scorer = self.scorer(at(self.placement))
        if self.config.method and self.config.method.balancing_weight:
            check_routers(scorer.runner)
        if self.config.train.activation_checkpointing:
            recompute_layers(scorer.runner.model)
        return Trainee(scorer, at)


class Method(ABC):
    policy: Trainee
    reference_key: str | None = None  # the fingerprint of the reference, which a resumed run must match

    @property
    def trainees(self) -> dict[str, Trainee]:
        return {"policy": self.policy}

    @abstractmethod
    def work(self, examples: Sequence[Example], step: int) -> Work:
        """Anything that spans packs, such as a group's mean, is computed here, over the whole step."""

    def held_out(self, examples: Sequence[Example], step: int) -> Work:
        """Like `work`, for passes that run with no gradient."""
        return self.work(examples, step)

    def observe(self, metrics: Mapping[str, Any]) -> None:  # noqa: B027
        """Hears each step's metrics once it has ended."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep besides the weights, as JSON."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes back a `state`."""
