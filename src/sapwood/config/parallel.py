"""How a run is laid over the processes that torchrun starts."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from sapwood.config.section import Section


class ParallelSettings(Section):
    shard: PositiveInt | None = None
    """Processes that share one copy of the weights and the optimiser's state. By default, the fewest that it fits."""
    tensor: PositiveInt = 1
    """Processes that split each layer's matrices, by the model's own plan."""
    context: PositiveInt = 1
    """Processes that split each pack's tokens, for long trees."""
    keep_gathered: bool = False
    """Keep sharded weights gathered from the forward pass to the backward pass: less traffic, more memory."""
    offload: bool = False
    """Hold the shards, their gradients and the optimiser's state in the CPU's memory."""
    timeout: PositiveFloat = 1800
    """Seconds that a process waits for the others before the run ends."""

    @model_validator(mode="after")
    def _take_effect(self) -> Self:
        if self.shard == 1:
            self.refuse_changed("keep_gathered", because="with parallel.shard=1 nothing is gathered")
        return self
