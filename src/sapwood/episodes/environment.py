"""A user's environment. Its public methods are tools, as in TRL, or it has `step(text)`, as a game does."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.config.rewards import callable_name
from sapwood.episodes.tools import Tool, schema_of
from sapwood.episodes.user_code import SetupFailure, Worker, as_reward
from sapwood.errors import SapwoodError
from sapwood.rewards.arguments import Signature


@dataclass(frozen=True)
class Environment:
    """One instance. It serves one episode at a time, and `reset` starts the next."""

    instance: Any
    worker: Worker
    seconds: float  # that each of its methods may take
    tools: list[Tool]
    has_step: bool

    @classmethod
    async def make(cls, factory: Callable[[], Any], seconds: float) -> "Environment":
        worker = Worker()
        instance = await worker.call(f"{callable_name(factory)}()", factory, seconds)
        if not callable(getattr(instance, "reset", None)):
            raise SapwoodError(f"rollout.environment: {type(instance).__name__} has no method reset(**row). Add one.")
        if _steps(instance):
            return cls(instance, worker, seconds, [], has_step=True)
        # They are listed on the class, since listing those of the instance would run its properties.
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        methods = [getattr(instance, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
        return cls(instance, worker, seconds, [Tool(schema_of(each), each) for each in methods], has_step=False)

    @property
    def name(self) -> str:
        return type(self.instance).__name__

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or hasattr(self.instance, "get_reward")

    async def reset(self, row: Mapping[str, Any], seed: int) -> Any:
        """It gets the columns that it takes, and `seed` if it names one and the row has none."""
        signature = Signature.of(self.instance.reset)
        given = {name: value for name, value in row.items() if signature.takes_any or name in signature.named}
        return await self._call("reset", **({"seed": seed} if "seed" in signature.named else {}) | given)

    async def step(self, text: str) -> tuple[Any, float | None, bool]:
        result = await self._call("step", text)
        if not (isinstance(result, tuple | list) and len(result) == 3):
            raise SetupFailure(
                f"{self.name}.step returned {result!r:.60}, and not (observation, reward, done). "
                "If it is a tool, annotate what it returns, as with -> str"
            )
        return result[0], as_reward(result[1], f"{self.name}.step"), bool(result[2])

    async def get_reward(self) -> float | None:
        if not hasattr(self.instance, "get_reward"):
            return None
        return as_reward(await self._call("get_reward"), f"{self.name}.get_reward")

    async def _call(self, method: str, /, *values: Any, **keywords: Any) -> Any:
        function = partial(getattr(self.instance, method), *values, **keywords)
        return await self.worker.call(f"{self.name}.{method}", function, self.seconds)


def _steps(instance: Any) -> bool:
    """TRL's environments may have a tool named `step`, which returns text or content parts."""
    if not callable(step := getattr(instance, "step", None)):
        return False
    returns = inspect.signature(step).return_annotation
    written = returns if isinstance(returns, str) else inspect.formatannotation(returns)
    return not written.lower().startswith(("str", "list", "dict"))
