"""What a method and the loop say to each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.client.setup import Setup
from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.data.records import Example
from sapwood.errors import SapwoodError
from sapwood.hub.parts import load_tokenizer


@dataclass(frozen=True)
class StepPlan:
    """What a method makes of one batch of examples."""

    passes: Mapping[TrainingClient, ForwardPass] = field(default_factory=dict)
    metrics: Mapping[str, LossTerm] = field(default_factory=dict)  # those known before any pass runs
    updates: int = 1  # how many times the passes run, each time ending in an optimiser step
    samples: Sequence[Mapping[str, Any]] = ()  # lines for the run's samples.jsonl
    measured: Callable[[], Mapping[str, LossTerm]] = dict  # metrics that are no sums, once the passes have run
    more_passes: Sequence[tuple[TrainingClient, ForwardPass]] = ()  # for a client that has one already


@dataclass(frozen=True)
class Context:
    """What a method is built from."""

    setup: Setup
    data: Prepared
    start: int  # the steps that a resumed run has behind it
    saved_reference: str | None  # the key of the reference that it had then
    # Every batch to come, shown as the named task. The flag leaves out those that run before the first update.
    upcoming: Callable[[str, bool], Iterable[Sequence[Example]]]
    batch: Callable[[int], Sequence[Example]]  # the examples of any step

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def steps(self) -> int:
        return self.setup.steps

    def had_reference(self, key: str) -> bool:
        """Whether a frozen model is one that a resumed run started with. Several keys are joined by spaces."""
        return self.saved_reference is None or key in self.saved_reference.split()

    def check_reference(self, key: str) -> None:
        if not self.had_reference(key):
            raise SapwoodError(
                f"The reference model's weights are not those that the run in {self.config.output} started with. "
                "Restore the files of `model` or `method.reference`, or set another output."
            )

    def check_vocabulary(self, name: str, key: str) -> None:
        """A second model reads the policy's token ids, so they must mean the same to it."""
        if load_tokenizer(self.config.model.for_other(name)).get_vocab() != self.data.renderer.tokenizer.get_vocab():
            raise SapwoodError(
                f"{key} {name} has another vocabulary than {self.config.model.name}, so it would read different "
                "text. Name a model with the same tokenizer."
            )


class Method(ABC):
    policy: TrainingClient
    reference_key: str | None = None  # the fingerprint of the reference, which a resumed run must match

    @property
    def clients(self) -> dict[str, TrainingClient]:
        """Those that are trained, by their names in a checkpoint."""
        return {"policy": self.policy}

    @abstractmethod
    def plan_step(self, examples: Sequence[Example], step: int) -> StepPlan:
        """Anything that spans packs, such as a group's mean, is computed here, over the whole step."""

    def plan_eval(self, examples: Sequence[Example], step: int) -> StepPlan:
        """Like `plan_step`, with no gradient. Each example has one tree in a pass, and one of any samples."""
        return self.plan_step(examples, step)

    def observe(self, metrics: Mapping[str, Any]) -> None:  # noqa: B027
        """Hears each step's metrics once it has ended."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep besides the weights, as JSON."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes back a `state`."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever it has under way in other threads."""
