"""Episodes under tensor parallelism. Processes that split a layer must sample in step, and only one may run a tool.

So the first of them plays, in a thread. In rounds, it hands its requests to the others, and all sample them together.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeVar

from sapwood.distributed.state import ParallelState
from sapwood.sampling.completions import Completion, Job, Request
from sapwood.sampling.sampler import Sampler

Item = TypeVar("Item")
Result = TypeVar("Result")

ROUND_SECONDS = 0.02  # in which the next requests can gather


class _Relay(Sampler):
    """Holds each job until a round samples it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: list[Job] = []
        self._error: BaseException | None = None

    def submit(self, request: Request) -> list[Job]:
        assert request.settings is not None
        jobs = [Job(request, seed, request.settings, Completion(request.branch)) for seed in request.seeds]
        with self._changed:
            self._jobs += jobs
            if self._error:
                self.fail(self._error)
        return jobs

    def waiting(self) -> list[Job]:
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.is_done]
            return list(self._jobs)

    def deliver(self, job: Job, completion: Completion, error: BaseException | None = None) -> None:
        with self._changed:
            if not job.is_done:
                job.completion = completion
                job.finish(error)
                self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Every job, now and later."""
        with self._changed:
            self._error = error
            for job in self.waiting():
                self.deliver(job, job.completion, error)

    def cancel(self, job: Job) -> None:
        self.deliver(job, job.completion)

    def result(self, job: Job) -> Completion:
        with self._changed:
            self._changed.wait_for(lambda: job.is_done)
        if job.error:
            raise job.error
        return job.completion

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()


def relayed(
    processes: ParallelState,
    sampler: Sampler,
    items: Sequence[Item],
    action: Callable[[Sampler, Sequence[Item]], Sequence[Result]],
) -> list[Result]:
    """`action(sampler, items)`, shared out as by `dp_map`."""
    own = items[processes.dp_rank :: processes.dp_size] if processes.rank % processes.peers == 0 else ()
    relay = _Relay()
    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(lambda: action(relay, own) if own else ())
        try:
            while True:
                time.sleep(ROUND_SECONDS)
                jobs = relay.waiting()
                rounds = processes.dp_gather(([replace(job.request, seeds=[job.seed]) for job in jobs], playing.done()))
                if all(is_done for _, is_done in rounds):
                    break
                for job, (completion,) in zip(jobs, sampler.sample(rounds[processes.dp_rank][0]), strict=False):
                    relay.deliver(job, completion)
        except BaseException as error:
            relay.fail(error if isinstance(error, Exception) else RuntimeError("the run was interrupted"))
            raise
    return processes.dp_map(items, lambda _: playing.result())
