"""Samples completions. The client asks only for a `Sampler`, so a server can stand in for `LocalSampler`."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import torch
from torch import nn

from sapwood.config.rollout import RolloutSettings
from sapwood.data.templates import Renderer
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError, is_out_of_memory
from sapwood.models.adapters.adapter import is_adapted
from sapwood.runtime.matmul import PackedWeights
from sapwood.sampling.check import make_decoder
from sapwood.sampling.completions import Completion, Job, Request
from sapwood.sampling.scheduler import Scheduler, Vocabulary

WORTH_PACKING = 8  # tokens in a completion, from which a copy of the weights in a quicker layout pays for itself
AHEAD = 4096  # the requests that `each` has under way, so that a long completion holds none of them up


class Sampler(Protocol):
    """Any thread may call any method, and `awaiting.py` waits for jobs from asyncio."""

    def submit(self, request: Request) -> list[Job]:
        """A job for each seed, at once. The sampler calls its `notify` as it gains tokens, and then its `finish`."""

    def cancel(self, job: Job) -> None:
        """Ends the job where it is, as if at its limit, unless it has ended."""

    def result(self, job: Job) -> Completion:
        """Waits for the job to end, and raises its error if it has one."""

    def serving(self) -> AbstractContextManager[None]:
        """Within the block, jobs go on while nobody waits in `result`."""

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """For each request, one completion for each of its seeds, from the policy as it is now."""
        return list(self.each(requests))

    def each(self, requests: Iterable[Request]) -> Iterator[list[Completion]]:
        """Each request's completions, in order, as soon as they are whole. Later requests keep the batch full."""
        requests, groups = iter(requests), deque[list[Job]]()
        try:
            while True:
                with self._together():
                    groups.extend(map(self.submit, islice(requests, AHEAD - len(groups))))
                if not groups:
                    return
                completions = [self.result(job) for job in groups[0]]
                groups.popleft()
                yield completions
        finally:
            for job in (job for group in groups for job in group):
                self.cancel(job)

    def _together(self) -> AbstractContextManager[object]:
        """Requests that are submitted within the block arrive at once."""
        return nullcontext()


class LocalSampler(Sampler):
    """Samples from the model that is being trained. The model's generation config plays no part.

    The model runs in one of the threads that wait for a job, or in `serving`'s own.
    """

    def __init__(
        self, scorer: Scorer, settings: RolloutSettings, stop_ids: Collection[int], decode: Callable[..., str]
    ) -> None:
        self.scorer, self.settings, runner = scorer, settings, scorer.runner
        self._distribution, thinking = runner.controls.distribution(settings), runner.controls.thinking(settings)
        if thinking and not runner.separate_head:
            raise SapwoodError(
                f"The model {runner.model.name_or_path} cannot think in latents, since its states cannot be had apart "
                "from its logits. Name another model."
            )
        self._vocabulary = Vocabulary(stop_ids, decode, self._distribution.banned, thinking)
        self._changed = threading.Condition()  # guards the next five, and every job's completion
        self._arrived: list[Job] = []
        self._is_driven = False  # a thread has the model
        self._pauses = 0
        self._borrowers = 0  # threads that wait for a turn with the model
        self._server: threading.Thread | None = None
        # Only that thread touches the rest.
        self.schedulers: dict[bool, Scheduler] = {}  # by whether their jobs may pass longrope's boundary
        self._packed: PackedWeights | None = None
        self._stamp: list[object] = []  # of the weights that all this was made from
        self._keeps = False  # a request has asked for its keys and values to stay
        self._steps = 0
        self.on_advance: Callable[[Sequence[Job], int], object] | None = None  # to have other processes do the same

    @classmethod
    def of(cls, scorer: Scorer, settings: RolloutSettings, renderer: Renderer) -> "LocalSampler":
        decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
        return cls(scorer, settings, frozenset(renderer.stop_ids), decode)

    def _together(self) -> AbstractContextManager[object]:
        return self._changed

    def submit(self, request: Request) -> list[Job]:
        """A job for each seed. They join the batch at its next step."""
        jobs = self.jobs_for(request)
        with self._changed:
            self._arrived += jobs
            self._changed.notify_all()
        return jobs

    def advance(self, jobs: Sequence[Job], steps: int) -> None:
        """For a caller that decides when jobs start: starts `jobs`, and takes up to `steps` steps in this thread."""
        if self.on_advance:
            self.on_advance(jobs, steps)
        with self._changed:
            self._arrived += jobs
        last = self._steps + steps
        self._wait(lambda: self._steps >= last or not self._has_work())

    def jobs_for(self, request: Request) -> list[Job]:
        """A job for each seed, not yet started."""
        settings, config = request.settings or self.settings, self.scorer.runner.model.config.get_text_config()
        if not len(request.prompt) or request.prompt.min() < 0 or request.prompt.max() >= config.vocab_size:
            raise SapwoodError(f"A prompt needs at least one token, and ids from 0 to {config.vocab_size - 1:,}.")
        distribution = replace(self._distribution, temperature=settings.temperature or 1.0)
        return [Job(request, seed, settings, Completion(request.branch, distribution)) for seed in request.seeds]

    def cancel(self, job: Job) -> None:
        with self._changed:
            if not job.is_done:
                job.completion.text = self._vocabulary.text(job)
                job.finish()
                self._changed.notify_all()

    def cancel_all(self) -> None:
        """It also frees the KV cache."""
        with self.paused(), self._changed:
            for job in self._arrived:
                self.cancel(job)

    def result(self, job: Job) -> Completion:
        self._wait(lambda: job.is_done)
        if job.error:
            raise job.error
        return job.completion

    def stream(self, job: Job) -> Generator[str, None, None]:
        """The job's text as it comes, in whole characters. Closing the stream cancels the job."""
        completion, written, tokens, is_done = job.completion, 0, 0, False
        try:
            while not is_done:
                self._wait(lambda: job.is_done or len(completion.ids) > tokens)  # noqa: B023 - it is called at once
                with self._changed:
                    text, tokens, is_done = self._vocabulary.text(job), len(completion.ids), job.is_done
                # The first bytes of a character decode to U+FFFD until the rest have come.
                text = self.result(job).text if is_done else text.rstrip("\ufffd")
                if len(text) > written:
                    yield text[written:]
                    written = len(text)
        finally:
            self.cancel(job)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Within the block a thread of its own runs the model, so that jobs go on while nobody waits for them."""
        closing = threading.Event()

        def serve() -> None:
            if self.scorer.device.type == "cuda":
                torch.cuda.set_device(self.scorer.device)  # each thread has a current device of its own
            while not closing.is_set():
                with suppress(Exception):  # each job has been given the error
                    self._wait(closing.is_set)

        self._server = thread = threading.Thread(target=serve, name="sampler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                closing.set()
                self._server = None
                self._changed.notify_all()
            thread.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block no job moves, and the caller may run or change the model. Jobs then run their text again."""
        with self._changed:
            self._pauses += 1
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_driven)
                self._start_anew()
            yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The caller has the model between two steps, and may run it but not change it. The KV cache stays."""
        with self._changed:
            self._borrowers += 1
            try:
                self._changed.wait_for(lambda: not (self._is_driven or self._pauses))
            finally:
                self._borrowers -= 1
            self._is_driven = True
        try:
            yield
        finally:
            with self._changed:
                self._is_driven = False
                self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Until `is_ready`, runs the model whenever that falls to this thread."""

        def may_drive() -> bool:
            if self._is_driven or self._pauses or self._borrowers:
                return False
            return self._server in (None, threading.current_thread()) and self._has_work()

        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or may_drive())
                if is_ready():
                    return
                self._is_driven, arrived, self._arrived = True, self._arrived, []
            try:
                self._step(arrived)
            except BaseException as error:
                with self._changed:
                    for job in (*arrived, *self._forget(), *self._arrived):
                        if not job.is_done:
                            job.finish(error)
                raise
            finally:
                with self._changed:
                    self._is_driven = False
                    self._changed.notify_all()

    def _has_work(self) -> bool:
        return bool(self._arrived) or any(each.is_busy for each in self.schedulers.values())

    @torch.no_grad()
    def _step(self, arrived: list[Job]) -> None:
        runner, self._steps = self.scorer.runner, self._steps + 1
        if arrived and (stamp := _stamp(runner.model)) != self._stamp:
            self._stamp = stamp
            with self._changed:
                self._start_anew()
                arrived[:0], self._arrived = self._arrived, []
        boundary = runner.regime_boundary if arrived else None
        for job in arrived:
            is_long = boundary is not None and job.longest >= boundary
            if is_long not in self.schedulers:
                decoder = make_decoder(self.scorer, self.settings.cache_tokens, is_long=is_long)
                self.schedulers[is_long] = Scheduler(self.scorer, decoder, self._vocabulary, self._changed)
            self.schedulers[is_long].waiting.append(job)
            self._keeps |= job.request.keep
            if self._packed is None and job.settings.max_new_tokens >= WORTH_PACKING:
                self._packed = PackedWeights([runner.module, runner.head.projection])
        with self._packed or nullcontext():
            for scheduler in self.schedulers.values():
                try:
                    scheduler.step()
                except (RuntimeError, MemoryError) as error:
                    # Processes that split a layer wait for each other within a step, so none can start it over.
                    is_alone = runner.parallel.processes.settings.tensor == 1
                    if not (is_out_of_memory(error) and scheduler.height > 1 and is_alone):
                        raise
                    self._start_over(scheduler.height // 2)
                    return
        if not (self._keeps or self._server or any(each.is_busy for each in self.schedulers.values())):
            self._forget()

    def _start_over(self, most_jobs: int) -> None:
        """After a step that failed part of the way. Tokens that have not been read are drawn again."""
        self.scorer.backoff.lower_completions(most_jobs)
        jobs = self._forget()
        for job in jobs:
            job.drawn, job.seen = len(job.completion.ids), None
        with self._changed:
            self._arrived[:0] = jobs

    def _start_anew(self) -> None:
        """Drops all that was made from the weights. Its jobs arrive again, with the tokens that they have."""
        for scheduler in self.schedulers.values():
            scheduler.read()
        self._arrived[:0] = self._forget()

    def _forget(self) -> list[Job]:
        jobs = [job for scheduler in self.schedulers.values() for job in scheduler.jobs]
        self.schedulers, self._packed, self._keeps = {}, None, False
        return jobs


def _stamp(model: nn.Module) -> list[object]:
    """It changes when a weight is written or replaced, or the active adapter is. It cannot see a write to `.data`."""
    weights = [(id(each), each._version, type(each) is nn.Parameter and each.data_ptr()) for each in model.parameters()]
    layers = filter(is_adapted, model.modules())
    return [*weights, *((str(layer.active_adapters), layer.disable_adapters) for layer in layers)]
