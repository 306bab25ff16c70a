"""How the processes of a run work together on one model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from sapwood.models.shards import Shards
from sapwood.runtime.device import Placement
from sapwood.runtime.processes import ALONE, Processes

Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    """By default, one process that holds the whole model."""

    processes: Processes = ALONE
    shards: Shards | None = None
    context: ProcessGroup | None = None  # the processes that split each pack's tokens

    @classmethod
    def of(cls, model: PreTrainedModel, placement: Placement, processes: Processes, *, full: bool) -> "Team":
        """Lays `model` over the processes. It is `full` if its own weights are to be trained."""
        settings, context = processes.settings, None
        shards = Shards(model, placement, processes, full=full) if processes.splits_weights else None
        if settings.context > 1:
            mesh = processes.mesh(share=processes.shares, context=settings.context, tensor=settings.tensor)
            context = mesh["context"].get_group()
        return cls(processes, shards, context)

    @property
    def in_lockstep(self) -> bool:
        """Whether each pass gathers weights, so that every process must run the same number of them."""
        return self.shards is not None and not self.shards.is_held

    def forward(self, run: Callable[[], Result]) -> Result:
        """Calls `run`, which passes once through the layers and may use any weight outside them."""
        return self.shards.forward(run) if self.shards else run()

    def gathered(self) -> AbstractContextManager[None]:
        """Within the block each process has every weight, and may run whatever passes it likes."""
        return self.shards.held() if self.shards else nullcontext()

    def release(self) -> None:
        """Frees any weights that are still gathered, as must be done before the shards are read or changed."""
        if self.shards:
            self.shards.release()


SOLO = Team()
