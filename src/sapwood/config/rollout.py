"""How completions are sampled."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from sapwood.config.episodes import EpisodeSettings
from sapwood.config.servers import ServerSettings


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _zero_as_none(value: Any) -> Any:
    return None if type(value) is int and value == 0 else value  # as transformers spells it


class RolloutSettings(ServerSettings, EpisodeSettings):
    SPEED_KEYS: ClassVar[frozenset[str]] = ServerSettings.SERVER_KEYS.union(
        {"cache_tokens", "log_groups", "log_rollouts", "concurrency", "tool_timeout"}
    )
    GREEDY_KEYS: ClassVar[frozenset[str]] = frozenset(
        {"max_new_tokens", "stop", "latent_slots", "latent_shift", "cache_tokens"}
    )
    SAMPLING_KEYS: ClassVar[frozenset[str]] = frozenset({"temperature", "top_k", "top_p"})

    group_size: PositiveInt = 8
    """Completions sampled for each prompt. For `distill` it is 1 by default."""
    max_new_tokens: PositiveInt = 256
    """A completion, or a turn of an episode, that has not stopped by this length is truncated."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits, in sampling and in the loss alike. `generate` and `eval` are greedy unless it is set."""
    top_k: Annotated[PositiveInt | None, BeforeValidator(_zero_as_none)] = None
    """Samples among this many of the likeliest tokens; null sets no limit."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples among the likeliest tokens that together reach this probability."""
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] = 1.0
    """Above 1, a token that the prompt or the completion already has is less likely. Not for training."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)] = ()
    """Strings that end a completion, besides the model's stop tokens. The completion keeps the string."""
    latent_slots: PositiveInt | None = None
    """The latents in a block of latent thinking. By default as many as the model was trained with, if it was."""
    latent_shift: bool | None = None
    """Feed a block's first latent in place of its start, as Monet's released decoder does. By default as trained."""
    cache_tokens: PositiveInt | None = None
    """A cap on the tokens whose keys and values are held at once. By default, only free memory limits them."""
    log_groups: NonNegativeInt = 1
    """How many of each step's groups are written to samples.jsonl."""
    log_rollouts: bool = False
    """Writes every group there, with its ids and log-probabilities, so that another run can train on the file."""

    @property
    def asks_to_sample(self) -> bool:
        """Whether a command that is greedy by default has been told to sample."""
        given = [getattr(self, key) for key in self.SAMPLING_KEYS & self.model_fields_set]
        return self.temperature > 0 and any(given)
