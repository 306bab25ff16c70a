"""How one episode goes: Sapwood's own loop over tools and an environment, or a user's agent."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sapwood.config.rewards import callable_name
from sapwood.episodes.chat import EpisodeChat
from sapwood.episodes.environment import Environment
from sapwood.episodes.episode import Episode
from sapwood.episodes.tools import Content, Tool, as_content, as_error, call_tool
from sapwood.episodes.user_code import Raised, SetupFailure, Worker, as_reward
from sapwood.runtime.functions import user_place
from sapwood.sampling.chat import Call, LimitReached


@dataclass
class ToolLoop:
    """The model calls tools until it answers. Its answer ends the episode, or goes to the environment's `step`."""

    chat: EpisodeChat
    episode: Episode
    tools: Mapping[str, Tool]
    environment: Environment | None
    worker: Worker
    observed: list[dict[str, Any]] = field(default_factory=list)  # the messages since the model's last

    async def run(self, messages: list[Any], schemas: list[Any] | None, options: Mapping[str, Any] | None) -> None:
        with suppress(LimitReached):
            goes_on = True
            while goes_on:
                call = await self.chat.complete(messages, schemas, options=options)
                self.observed = []
                goes_on = await self._answer(call)
                messages = [*messages, call.message, *self.observed]
        if self.environment:
            self._add(await self.environment.get_reward())

    async def _answer(self, call: Call) -> bool:
        """Whether the model is to have another turn."""
        settings, response = self.chat.settings, call.response
        if self.tools and (response.calls or (response.malformed and not call.completion.truncated)):
            for each in call.message.get("tool_calls", ()):  # in order, since one may depend on another's effect
                content, is_error = await call_tool(self.tools, each["function"], self.worker, settings)
                self.episode.tool_errors += is_error
                self._observe("tool", content, name=each["function"]["name"], tool_call_id=each["id"])
            if response.malformed:  # templates refuse a tool's message that answers no call
                error = as_error(response.malformed[0].reason, settings.max_tool_output)
                self._observe("tool" if response.calls else "user", error)
            return True
        if not (self.environment and self.environment.has_step):
            return False
        observation, reward, done = await self.environment.step(response.content)
        if reward is not None:
            self.episode.turn_rewards[len(self.chat.jobs) - 1] = reward
        self._add(reward)
        content = "" if observation is None else as_content(observation, settings.max_tool_output)
        if content or not done:
            self._observe("user", content)
        return not done

    def _observe(self, role: str, content: Content, **keys: str) -> None:
        self.observed.append({"role": role, **keys, "content": content})

    def _add(self, reward: float | None) -> None:
        if reward is not None:
            self.episode.reward = (self.episode.reward or 0.0) + reward


def with_opening(messages: list[Any], added: Content | None) -> list[Any]:
    """A prompt with what `reset` returned at the end of its last message, as in TRL."""
    if added is None:
        return messages
    before = messages[-1]["content"]
    content = before + added if isinstance(before, str) and isinstance(added, str) else _parts(before) + _parts(added)
    return [*messages[:-1], {**messages[-1], "content": content}]


def _parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


async def run_agent(
    agent: Callable[..., Any], row: Mapping[str, Any], base_url: str, chat: EpisodeChat
) -> float | None:
    """The agent's reward. Its time runs only while it is not waiting for the model."""
    name, seconds = f"The agent {callable_name(agent)}", chat.settings.tool_timeout
    running = asyncio.ensure_future(Worker().call(name, partial(agent, row, base_url), None))
    try:
        calls, since = 0, time.monotonic()
        while not (await asyncio.wait([running], timeout=min(1.0, seconds / 4)))[0]:
            if len(chat.jobs) > calls or chat.is_waiting:
                calls, since = len(chat.jobs), time.monotonic()
            elif time.monotonic() - since > seconds:
                shared = ". Async agents share one event loop, so write one that blocks as a plain def"
                hint = shared * inspect.iscoroutinefunction(agent)
                raise SetupFailure(f"{name} made no call for rollout.tool_timeout={seconds:g} seconds{hint}")
        return as_reward(running.result(), name)
    except Raised as raised:
        if not chat.limit:
            raise
        # It was refused a call, which is the model's doing.
        place = user_place(traceback.extract_tb(raised.error.__traceback__))
        chat.format.warn_once(
            f"{name} raised {type(raised.error).__name__} (at {place}) once its episode had reached a limit on turns "
            "or tokens, and so gave no reward. Unless `reward` scores them, such episodes are left out of training "
            "and of success rates. Have it catch status 400, and return a reward."
        )
        return None
    finally:
        running.cancel()
