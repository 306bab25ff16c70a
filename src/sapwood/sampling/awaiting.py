"""Waits for a sampler's jobs from asyncio, with no thread for each. The sampler must be `serving`."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from sapwood.sampling.completions import Completion, Job
from sapwood.sampling.sampler import Sampler


async def completed(sampler: Sampler, job: Job) -> Completion:
    """Cancelling the task cancels the job."""
    async for _ in progress(sampler, [job], each_token=False):
        pass
    return job.completion


async def progress(
    sampler: Sampler, jobs: Sequence[Job], *, each_token: bool
) -> AsyncGenerator[tuple[int, int | None], None]:
    """A job's index and None as each ends, and with `each_token` its index and its count of tokens as that grows.

    It raises a job's error. Closing it cancels the jobs.
    """
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake(job: Job) -> None:
        if each_token or job.is_done:
            with suppress(RuntimeError):  # the loop has closed, which must not end the sampler's step
                loop.call_soon_threadsafe(changed.set)

    for job in jobs:
        job.watchers.append(wake)
    counts = dict.fromkeys(range(len(jobs)), 0)
    try:
        while counts:
            changed.clear()
            for index, count in list(counts.items()):
                if jobs[index].is_done:
                    sampler.result(jobs[index])
                    del counts[index]
                    yield index, None
                elif each_token and len(jobs[index].completion.ids) > count:
                    counts[index] = len(jobs[index].completion.ids)
                    yield index, counts[index]
            if counts:
                await changed.wait()
    finally:
        for job in jobs:
            job.watchers.remove(wake)
            sampler.cancel(job)
