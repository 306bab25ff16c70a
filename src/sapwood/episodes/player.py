"""Plays episodes for rows, given any sampler, and has them scored."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.config.data import Reading
from sapwood.config.rewards import callable_name
from sapwood.config.root import Config
from sapwood.data.formats.fields import Fields
from sapwood.data.records import Example
from sapwood.data.templates import Renderer
from sapwood.data.vision import finding, held
from sapwood.data.wording import printable
from sapwood.episodes.chat import EpisodeChat
from sapwood.episodes.environment import Environment, Environments
from sapwood.episodes.episode import Episode
from sapwood.episodes.loops import ToolLoop, run_agent, with_opening
from sapwood.episodes.mcp import connect
from sapwood.episodes.pacing import Pacer
from sapwood.episodes.scoring import score_episodes
from sapwood.episodes.tools import Tool, by_name, schema_of
from sapwood.episodes.user_code import SetupFailure, Worker
from sapwood.errors import SapwoodError
from sapwood.rewards.arguments import Signature
from sapwood.rewards.combined import RewardResult, Rewards
from sapwood.runtime.functions import load_function
from sapwood.runtime.hashing import derive
from sapwood.sampling.chat import ChatFormat
from sapwood.sampling.sampler import LocalSampler, Sampler
from sapwood.trees.tree import Branch

if TYPE_CHECKING:
    from sapwood.serving.endpoint import Endpoint

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    example: Example  # of the prompts kind
    seed: int | None  # which decides all that is sampled; None is greedy
    row_seed: int  # for the environment. A group shares it, so that its episodes face the same task.


class Player:
    """Episodes run side by side on an event loop of the player's own, so a slow tool holds up no other episode.

    Any thread may call `play`, and a local sampler then runs in it.
    """

    def __init__(self, config: Config, renderer: Renderer, max_length: int) -> None:
        self._settings = settings = config.rollout
        self._format = ChatFormat(renderer, max_length, config.data.allow_image_urls)
        self._agent = _load_agent(settings.agent) if settings.agent else None
        self._environments = Environments(settings.environment, settings.tool_timeout) if settings.environment else None
        functions = [load_function(each, "rollout.tools") for each in settings.tools]
        self._tools = [Tool(schema_of(function), function) for function in functions]
        self._held: dict[int, Environment] = {}  # by their episodes' tickets, until the rewards have seen them
        self._tickets, self._has_rewards = count(), bool(config.reward)
        self._holds = any(_takes_environments(reward.name) for reward in config.reward)
        self._room = asyncio.Semaphore(settings.concurrency)
        self._resources, self._loop = ExitStack(), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-episodes", daemon=True)
        self._thread.start()
        self._endpoint: Endpoint | None = None
        self._reward_names: list[str] = []
        try:
            self._open(config.model.name)
        except BaseException:
            self.close()
            raise

    @property
    def gives_rewards(self) -> bool:
        """Whether the agent or an environment does."""
        return bool(self._reward_names)

    def _open(self, model: str) -> None:
        if self._agent:
            from sapwood.serving.endpoint import Endpoint  # a web framework takes long to import

            self._endpoint = self._resources.enter_context(Endpoint(model))
            self._reward_names = [callable_name(self._agent)]
            return
        for server in self._settings.mcp:
            self._tools += self._resources.enter_context(connect(server, self._settings.tool_timeout))
        try:
            environments = self._wait(self._environments.one_of_each()) if self._environments else []
        except SetupFailure as error:
            raise SapwoodError(printable(f"rollout.environment: {error}. Fix it.")) from None
        if [each for each in (None, *environments) if self._tools_with(each)]:
            self._format.check_tools()
        self._reward_names = list(dict.fromkeys(each.name for each in environments if each.gives_rewards))
        for environment in environments if self.gives_rewards and not self._has_rewards else ():
            if not environment.gives_rewards:
                logger.warning("Nothing scores the episodes of %s. Add get_reward(), or a reward.", environment.name)

    def play(
        self, tasks: Sequence[Task], sampler: Sampler, on_done: Callable[[int], None] | None = None
    ) -> list[Episode]:
        """An episode for each task, in order. `on_done` hears how many have ended."""
        pacer = Pacer(sampler) if isinstance(sampler, LocalSampler) else None
        chats: set[EpisodeChat] = set()  # under way
        ended = 0

        async def play_one(task: Task) -> Episode:
            nonlocal ended
            async with self._room:
                chats.add(chat := EpisodeChat(self._format, pacer or sampler, self._settings, task.seed))
                episode = await self._play(task, chat)
                chats.remove(chat)
            ended += 1
            if on_done:
                on_done(ended)
            return episode

        async def play_all() -> list[Episode]:
            try:
                async with asyncio.TaskGroup() as group:
                    running = [group.create_task(play_one(task)) for task in tasks]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            return [each.result() for each in running]

        def elsewhere() -> int:
            under_way = min(len(tasks) - ended, self._settings.concurrency)
            return under_way - sum(chat.is_waiting for chat in chats.copy())

        if pacer:
            return self._wait(play_all(), lambda playing: pacer.run(playing.done, elsewhere))
        with sampler.serving():
            return self._wait(play_all())

    async def _play(self, task: Task, chat: EpisodeChat) -> Episode:
        episode, loop, environment = Episode(), None, None
        try:
            if self._agent and self._endpoint:
                episode.reward_name = callable_name(self._agent)
                with self._endpoint.open(chat, chat.hear_of_refusal) as base_url:
                    episode.reward = await run_agent(self._agent, _row(task.example), base_url, chat)
            else:
                environment = await self._take(task.example)
                tools, episode.reward_name = self._tools_with(environment), environment.name if environment else None
                loop = ToolLoop(chat, episode, tools, environment, environment.worker if environment else Worker())
                await loop.run(*await self._opening(task, environment))
        except (SetupFailure, SapwoodError) as error:
            episode.failure = str(error)
        chat.record(episode)
        if loop:
            episode.messages += map(_without_pixels, loop.observed)
        if episode.failure:  # its environment is not used again, as it may be stuck
            episode.finish, episode.failure, episode.reward = "failed", _at(task.example, episode.failure), None
        elif environment and self._holds:
            episode.ticket = next(self._tickets)
            self._held[episode.ticket] = environment
        else:
            self._put_back(environment)
        return episode

    async def _take(self, example: Example) -> Environment | None:
        return await self._environments.take(example.columns) if self._environments else None

    def _put_back(self, environment: Environment | None) -> None:
        if self._environments and environment:
            self._environments.put_back(environment)

    def _tools_with(self, environment: Environment | None) -> dict[str, Tool]:
        return by_name([*self._tools, *(environment.tools if environment else ())])

    async def _opening(self, task: Task, environment: Environment | None) -> tuple[list[Any], list[Any] | None, Any]:
        """The messages, the tools and the template's options of an episode's first call."""
        example, messages = task.example, _messages(task.example)
        if environment:
            # 32 bits are as many as NumPy's global generator takes.
            messages = with_opening(messages, await environment.reset(_row(example), task.row_seed % 2**32))
        if not any(message["content"] for message in messages):
            raise SetupFailure("It has no prompt. Give it a 'prompt', or have an environment's reset return one")
        schemas = [tool.schema for tool in self._tools_with(environment).values()]
        if schemas and example.tools and example.tools != schemas:
            self._format.warn_once("Some rows have 'tools' of their own. The model is shown only those that can run.")
        return messages, schemas or example.tools, Fields(example.columns, Reading()).optional("template_options")

    def first_prompt(self, example: Example) -> Branch | None:
        """What the model would see first. None for an agent, which writes its own prompts."""

        async def opening() -> tuple[list[Any], list[Any] | None, Any]:
            environment = await self._take(example)
            found = await self._opening(Task(example, None, derive(0, example.origin)), environment)
            self._put_back(environment)
            return found

        try:
            return None if self._agent else self._format.prompt(*self._wait(opening()), {}).branch
        except (SetupFailure, SapwoodError) as error:
            raise SapwoodError(_at(example, str(error))) from None

    def score(
        self,
        rewards: Rewards | None,
        examples: Sequence[Example],
        episodes: Sequence[Episode],
        step: int = 0,
        steps: int = 0,
        epoch: float = 0.0,
    ) -> RewardResult:
        """Each episode's own reward plus those of `rewards`. It must be called in the process that played them."""
        environments = [self._held.pop(each.ticket) for each in episodes if each.ticket is not None]
        instances, renderer, names = [each.instance for each in environments], self._format.renderer, self._reward_names
        result = score_episodes(rewards, names, examples, episodes, instances, renderer, step, steps, epoch)
        for environment in environments:
            self._put_back(environment)
        return result

    def _wait(
        self, coroutine: Coroutine[Any, Any, Result], meanwhile: Callable[[Future[Result]], None] | None = None
    ) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            if meanwhile:
                meanwhile(future)
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        """Abandons the episodes that are under way."""

        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if not self._loop.is_closed():
            self._wait(cancel_all())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._environments, self._held = None, {}
            self._resources.close()


def check_failures(episodes: Sequence[Episode]) -> None:
    """Warns of the episodes that are left out, and stops when they are most."""
    failures = [episode.failure for episode in episodes if episode.failure]
    if 2 * len(failures) > len(episodes):
        raise SapwoodError(
            f"{len(failures)} of {len(episodes)} episodes failed through no fault of the model's. "
            f"The first is at {failures[0]} Fix that, and run the same command again."
        )
    if failures:
        logger.warning(
            "%d of %d episodes failed, and are left out. The first is at %s", len(failures), len(episodes), failures[0]
        )


def _load_agent(spec: str | Callable[..., Any]) -> Callable[..., Any]:
    agent = load_function(spec, "rollout.agent")
    try:
        inspect.signature(agent).bind("row", "base_url")
    except TypeError:
        raise SapwoodError(f"rollout.agent: {callable_name(agent)} must take (row, base_url). Change it.") from None
    return agent


def _takes_environments(reward: str | Callable[..., Any]) -> bool:
    if isinstance(reward, str) and ":" not in reward:  # a built-in, or a model
        return False
    signature = Signature.of(load_function(reward, "reward"))
    return signature.takes_any or "environments" in signature.named


def _at(example: Example, failure: str) -> str:
    return printable(f"{example.origin}: {failure.rstrip('.')}.")


def _row(example: Example) -> dict[str, Any]:
    return held.opened(deepcopy(dict(example.columns)))


def _messages(example: Example) -> list[Any]:
    """The row's prompt, with each image in its part."""
    messages: list[Any] = deepcopy(list(example.prompt))
    images = example.tree.branches[0].images
    parts = (part for message in messages if images for part in message["content"] if part["type"] == "image")
    for part, image in zip(parts, images, strict=True):
        part["image"] = {"bytes": finding.read(image.source)}
    return messages


def _without_pixels(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in content]}
