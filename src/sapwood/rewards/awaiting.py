"""Runs async rewards side by side, on an event loop in a thread of its own.

The caller's thread may already run a loop, as a notebook's does. One loop serves every step, because a
reward's clients and semaphores are bound to the loop that first used them.
"""

import asyncio
import math
import threading
import time
import traceback
from collections.abc import Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import cache
from typing import Any

from sapwood.rewards.deadline import Overdue, exit_despite_stuck_threads, thread_place
from sapwood.runtime.functions import user_place


@dataclass(frozen=True)
class Job:
    coroutine: Coroutine[Any, Any, Any]
    seconds: float | None
    overdue: Overdue


def run_together(jobs: Sequence[Job]) -> list[Any]:
    """Each job's result. The first to fail or to run out of time cancels the rest."""
    if not jobs:
        return []
    loop, thread = background_loop()
    began = time.monotonic()
    futures = [asyncio.run_coroutine_threadsafe(job.coroutine, loop) for job in jobs]
    pending = dict(zip(futures, jobs, strict=True))
    try:
        while pending:
            soonest = min(pending.values(), key=lambda job: job.seconds or math.inf)
            left = soonest.seconds and max(0, began + soonest.seconds - time.monotonic())
            done = wait(pending, left, FIRST_COMPLETED).done
            if not done:
                background_loop.cache_clear()  # this loop may be blocked for good
                exit_despite_stuck_threads()
                # A job that blocks the loop holds up the others, so the fault is its own.
                for job in pending.values():
                    if getattr(job.coroutine, "cr_running", False):
                        raise job.overdue(thread_place(thread))
                raise soonest.overdue(_waiting_place(soonest.coroutine))
            for future in done:
                future.result()
                del pending[future]
    finally:
        for future in pending:
            future.cancel()
    return [future.result() for future in futures]


@cache
def background_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="sapwood-rewards", daemon=True)
    thread.start()
    return loop, thread


def _waiting_place(coroutine: Any) -> str | None:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        coroutine = coroutine.cr_await
    return user_place(frames)
