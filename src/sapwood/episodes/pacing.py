"""Keeps the timing of threads out of what is sampled, for as long as tools are quick.

A completion's batch-mates change its rounding, which in bf16 changes a token now and then. So turns do not start at
once. After every few steps the sampler waits until each episode has asked for its next turn, and starts those in a
fixed order. Once that has cost too much time it waits no more, so that a slow tool does not stall decoding.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from sapwood.sampling.completions import Completion, Job, Request
from sapwood.sampling.sampler import LocalSampler, Sampler
from sapwood.sampling.scheduler import STEPS_TO_A_READ

POLL_SECONDS = 0.002
PATIENCE_SECONDS, PATIENCE_SHARE = 0.25, 0.1  # the idle time that waits may add up to, and its share of the whole
LONGEST_WAIT_SECONDS = 5.0  # even for code that keeps a core busy
SLOWDOWN = 5  # on a shared machine, busy code may take this many times its CPU time


class Pacer(Sampler):
    def __init__(self, sampler: LocalSampler) -> None:
        self._sampler = sampler
        self._asked = deque[Job]()
        self._running: list[Job] = []

    def submit(self, request: Request) -> list[Job]:
        self._asked.extend(jobs := self._sampler.jobs_for(request))
        return jobs

    def cancel(self, job: Job) -> None:
        """It runs on, since only `advance` reaches the processes that split a layer with this one."""

    def result(self, job: Job) -> Completion:
        """Of a job that has ended."""
        if job.error:
            raise job.error
        return job.completion

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, is_over: Callable[[], bool], elsewhere: Callable[[], int]) -> None:
        """Runs the model in this thread. `elsewhere` counts the episodes that are not waiting for it."""
        began, idle, is_patient = time.monotonic(), 0.0, True
        try:
            while not is_over():
                if not (self._asked or self._running):
                    time.sleep(POLL_SECONDS)
                    continue
                allowed = PATIENCE_SECONDS + PATIENCE_SHARE * (time.monotonic() - began)
                start, cpu, lost = time.monotonic(), _others_cpu_time(), 0.0
                while is_patient and elsewhere() > 0 and not is_over():
                    time.sleep(POLL_SECONDS)
                    waited = time.monotonic() - start
                    lost = max(0.0, waited - SLOWDOWN * (_others_cpu_time() - cpu))
                    is_patient = idle + lost < allowed and waited < LONGEST_WAIT_SECONDS
                idle += lost
                self._advance(STEPS_TO_A_READ if is_patient else 1)
        finally:
            for job in (*self._running, *self._asked.copy()):
                self._sampler.cancel(job)

    def _advance(self, steps: int) -> None:
        jobs = [self._asked.popleft() for _ in range(len(self._asked))]
        jobs.sort(key=lambda job: (job.request.branch.symbols.tobytes(), job.seed or 0))
        self._running += jobs
        self._sampler.advance(jobs, steps)
        self._running = [job for job in self._running if not job.is_done]


def _others_cpu_time() -> float:
    """That of the process's other threads. Rendering and quick tools are work that had to be done, and no stall."""
    return time.process_time() - time.thread_time()
