"""A user's environment. Its public methods are tools, as in TRL, or it has `step(text)`, as a game does."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.config.rewards import callable_name
from sapwood.episodes.tools import Content, Tool, as_parts, schema_of
from sapwood.episodes.user_code import SetupFailure, Worker, as_reward
from sapwood.errors import SapwoodError
from sapwood.rewards.arguments import Signature
from sapwood.runtime.functions import load_function

COLUMN = "environment"  # which names a row's, where there are several


@dataclass(frozen=True)
class Environment:
    """One instance. It serves one episode at a time, and `reset` starts the next."""

    key: str | None  # its name in `rollout.environment`, if that has several
    instance: Any
    worker: Worker
    seconds: float  # that each of its methods may take
    tools: list[Tool]
    has_step: bool

    @classmethod
    async def make(cls, key: str | None, factory: Callable[[], Any], seconds: float) -> "Environment":
        worker = Worker()
        instance = await worker.call(f"{callable_name(factory)}()", factory, seconds)
        if not callable(getattr(instance, "reset", None)):
            raise SapwoodError(f"rollout.environment: {type(instance).__name__} has no method reset(**row). Add one.")
        if _steps(instance):
            return cls(key, instance, worker, seconds, [], has_step=True)
        # They are listed on the class, since listing those of the instance would run its properties.
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        methods = [getattr(instance, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
        return cls(key, instance, worker, seconds, [Tool(schema_of(each), each) for each in methods], has_step=False)

    @property
    def name(self) -> str:
        return type(self.instance).__name__

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or hasattr(self.instance, "get_reward")

    async def reset(self, row: Mapping[str, Any], seed: int) -> Content | None:
        """It gets the columns that it takes, and `seed` if it names one and the row has none."""
        signature = Signature.of(self.instance.reset)
        given = {name: value for name, value in row.items() if signature.takes_any or name in signature.named}
        if self.key is not None:
            given.pop(COLUMN, None)
        if "seed" in signature.named and given.get("seed") in (None, ""):
            given["seed"] = seed
        opening = await self._call("reset", **given)
        if opening is None or isinstance(opening, str):
            return opening
        if (parts := as_parts(opening)) is None:
            raise SetupFailure(f"{self.name}.reset returned {opening!r:.60}, and not text, an image or None")
        return parts

    async def step(self, text: str) -> tuple[Any, float | None, bool]:
        result = await self._call("step", text)
        if not (isinstance(result, tuple | list) and len(result) == 3) or isinstance(result[2], float):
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


class Environments:
    """The instances of `rollout.environment`. As in TRL, each is reset often, since it may be slow to make."""

    def __init__(self, setting: Any, seconds: float) -> None:
        specs = setting if isinstance(setting, dict) else {None: setting}
        self._factories = {key: load_function(spec, "rollout.environment") for key, spec in specs.items()}
        self._idle: dict[str | None, list[Environment]] = {key: [] for key in specs}
        self._seconds = seconds

    async def one_of_each(self) -> list[Environment]:
        """They are left idle, for the first episodes."""
        made = [await Environment.make(key, factory, self._seconds) for key, factory in self._factories.items()]
        self._idle = {each.key: [each] for each in made}
        return made

    async def take(self, row: Mapping[str, Any]) -> Environment:
        key = None if None in self._factories else str(row[COLUMN])
        idle = self._idle[key]
        return idle.pop() if idle else await Environment.make(key, self._factories[key], self._seconds)

    def put_back(self, environment: Environment) -> None:
        self._idle[environment.key].append(environment)


def _steps(instance: Any) -> bool:
    """TRL's environments may have a tool named `step`, which returns text or content parts."""
    if not callable(step := getattr(instance, "step", None)):
        return False
    returns = inspect.signature(step).return_annotation
    written = returns if isinstance(returns, str) else inspect.formatannotation(returns)
    return not written.lower().startswith(("str", "list", "dict"))
