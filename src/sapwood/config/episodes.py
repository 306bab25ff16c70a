"""The `rollout` settings that turn a completion into an episode of several turns."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from sapwood.config.data import Function, FunctionOrNamed
from sapwood.config.section import Section


def _as_list(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else [value]


class EpisodeSettings(Section):
    EPISODE_KEYS: ClassVar[frozenset[str]] = frozenset(
        {"tools", "mcp", "environment", "agent", "max_turns", "tool_timeout", "max_tool_output", "concurrency"}
    )

    tools: Annotated[tuple[Function, ...], BeforeValidator(_as_list)] = ()
    """Functions that the model may call, as `file.py:name`. Each has type hints and a docstring."""
    mcp: Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], BeforeValidator(_as_list)] = ()
    """MCP servers whose tools the model may call. Each is a command to start, or a URL."""
    environment: FunctionOrNamed | None = None
    """A class with `reset(**row)`, and `step(text)` or methods that are tools. Or several classes, by name."""
    agent: Function | None = None
    """A function `run(row, base_url)` that calls the model at an OpenAI-compatible endpoint. It may return a reward."""
    max_turns: PositiveInt = 16
    """The most completions in an episode."""
    tool_timeout: PositiveFloat = 60.0
    """Seconds that a tool, an environment's method or an agent between calls may take. Its episode is then left out."""
    max_tool_output: PositiveInt = 4000
    """A tool's result or a step's observation is cut at this many characters."""
    concurrency: PositiveInt = 256
    """The most episodes that a process has under way."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.mcp or self.environment or self.agent)

    @property
    def may_give_rewards(self) -> bool:
        return bool(self.environment or self.agent)

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.agent:
            self.refuse_changed("tools", "mcp", "environment", "max_tool_output", because="an agent runs its own tools")
        if not self.has_episodes:
            self.refuse_changed(*sorted(self.EPISODE_KEYS), because="no tools, environment or agent is set")
        return self
