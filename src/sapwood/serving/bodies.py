"""The bodies of requests, with OpenAI's fields and some of vLLM's. Each is honoured, harmless, or refused by name."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from sapwood.serving.service import Refusal

LEAST = 1e-5  # a lower temperature is greedy, and a lower top-p is this. Either could leave float32's range.

TopCount = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    """What both routes take. A null is as good as no field."""

    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier"}
    )
    ONLY: ClassVar[dict[str, Any]] = {"frequency_penalty": 0, "presence_penalty": 0, "min_p": 0, "store": False}
    """Fields that are taken only with the value that changes nothing."""

    model: str | None = None
    n: PositiveInt = 1
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100), AfterValidator(lambda t: t if t >= LEAST else 0.0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1), AfterValidator(lambda p: max(p, LEAST))] | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    stop: Annotated[list[Stop], Field(max_length=64), BeforeValidator(_as_list)] = []
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {key: each for key, each in value.items() if each is not None and key not in cls.HARMLESS}
        for key, only in cls.ONLY.items():
            if given.pop(key, only) != only:
                raise Refusal(f"Sapwood does not support {key}, other than as {only!r}. Leave it out.", param=key)
        return given

    @property
    def sampling(self) -> dict[str, Any]:
        """The `rollout` settings that the request sets, apart from its limit."""
        keys = {"temperature", "top_p", "top_k", "repetition_penalty", "stop"}
        return self.model_dump(include=keys, exclude_unset=True)

    def cuts(self, default: Sequence[str]) -> Sequence[str]:
        """The strings before which a completion's text ends."""
        if self.include_stop_str_in_output:
            return ()
        return self.stop if "stop" in self.model_fields_set else default


class ChatBody(Body):
    ONLY: ClassVar[dict[str, Any]] = {
        **Body.ONLY,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "modalities": ["text"],
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @field_validator("tool_choice")
    @classmethod
    def _not_forced(cls, value: Any) -> Any:
        if value not in ("auto", "none"):
            raise ValueError("Sapwood cannot make a model call a tool. Use 'auto' or 'none'")
        return value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """For the chat template, which refuses those that it does not read."""
        return self.chat_template_kwargs | self.model_dump(include={"reasoning_effort"}, exclude_none=True)


class CompletionBody(Body):
    ONLY: ClassVar[dict[str, Any]] = {**Body.ONLY, "best_of": 1, "suffix": ""}

    prompt: list[str] | list[list[int]]
    max_tokens: NonNegativeInt | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    logit_bias: dict[str, float] = {}
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        def are_ids(each: Any) -> bool:
            return isinstance(each, list) and bool(each) and all(type(token) is int for token in each)

        batch = [value] if isinstance(value, str) or are_ids(value) else value
        if isinstance(batch, list) and batch and (all(type(each) is str for each in batch) or all(map(are_ids, batch))):
            return batch
        raise ValueError("It must be a text, a list of token ids, or a list of either")
