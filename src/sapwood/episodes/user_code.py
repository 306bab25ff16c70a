"""Runs a user's tools, environments and agents, so that none can stall or end the others."""

import asyncio
import inspect
import math
import re
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from numbers import Real
from queue import SimpleQueue
from typing import Any

from sapwood.rewards.arguments import plain
from sapwood.rewards.awaiting import background_loop
from sapwood.rewards.deadline import exit_despite_stuck_threads
from sapwood.runtime.functions import describe_failure

Outcome = tuple[Any, BaseException | None]  # asyncio would take SystemExit, StopIteration or CancelledError as its own

# TRL runs tools on the main thread, where they may set an alarm, or use a connection that their module opened.
_WRONG_THREAD = re.compile("only works in main thread|can only be used in that same thread")
_OWN_THREAD = ". Each episode has its own thread, so open connections there, and leave alarms to rollout.tool_timeout"


class SetupFailure(Exception):
    """What went wrong is no fault of the model's, so its episode must not be scored."""


class Raised(SetupFailure):
    def __init__(self, name: str, error: BaseException) -> None:
        self.error, self.is_bound_to_a_thread = error, bool(_WRONG_THREAD.search(str(error)))
        super().__init__(f"{name} raised {describe_failure(error)}" + _OWN_THREAD * self.is_bound_to_a_thread)


class Worker:
    """A thread for one episode's sync code, since an object such as a database connection may be bound to its thread.

    Async code runs on the loop of the async rewards, with which it may share clients. A call that hangs is left behind.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = SimpleQueue()
        threading.Thread(target=_work, args=[self._calls], name="sapwood-episode", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    async def call(self, name: str, function: Callable[[], Any], seconds: float | None) -> Any:
        """What `function` returns, awaited if need be. Otherwise it raises `SetupFailure`."""
        called: Future[Outcome] = Future()
        self._calls.put((function, called))
        try:
            async with asyncio.timeout(seconds):
                result, error = await asyncio.wrap_future(called)
                if inspect.isawaitable(result):
                    awaited = asyncio.run_coroutine_threadsafe(_outcome(result), background_loop()[0])
                    result, error = await asyncio.wrap_future(awaited)
        except TimeoutError:
            exit_despite_stuck_threads()
            raise SetupFailure(f"{name} did not return within rollout.tool_timeout={seconds:g} seconds") from None
        if error is not None:
            raise Raised(name, error)
        return result


def _work(calls: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]) -> None:
    for function, future in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result((function(), None))
            except BaseException as error:
                future.set_result((None, error))


async def _outcome(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def as_reward(value: Any, name: str) -> float | None:
    value = plain(value)
    if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
        raise SetupFailure(f"{name} gave {value!r:.60} as a reward, which is not a finite number or None")
    return None if value is None else float(value)
