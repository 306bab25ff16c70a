"""Continuous batching. Each step runs the last tokens, starts the jobs that there is room for, and draws for all."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sapwood.engine.controls import Thinking
from sapwood.engine.head.lm_head import CHUNK_LOGITS
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.runtime.device import send
from sapwood.runtime.meter import FLOPS
from sapwood.sampling.completions import Job
from sapwood.sampling.drawing import choose
from sapwood.sampling.thinking import force, with_latents

MOST_ROWS = {"cpu": 128, "cuda": 512}  # more would take memory, and multiply no faster
STEPS_TO_A_READ = 8  # on a GPU, where a read waits for all that is queued. A job that has stopped runs on until then.


class Decoder(Protocol):
    @property
    def can_run_ahead(self) -> bool:
        """Whether it can advance jobs whose last tokens have not been read."""

    def start(self, jobs: Sequence[Job]) -> tuple[int, Tensor | None]:
        """Runs the text so far of some of the first jobs. Returns how many, and their last states [jobs, width].

        It starts none only while others hold its memory, or if it raises.
        """

    def make_room(self, job: Job) -> bool:
        """Takes the memory for the job's last token, unless another job must first give some back."""

    def advance(self, jobs: Sequence[Job], tokens: Tensor) -> Tensor:
        """Runs each job's last token, as an id or an embedding. Returns the states [jobs, width]."""

    def release(self, job: Job) -> None:
        """Frees whatever the job holds."""


@dataclass(frozen=True)
class Vocabulary:
    """What tokens mean to a sampler."""

    stop_ids: Collection[int]
    decode: Callable[..., str]  # a tokenizer's
    banned: tuple[int, ...]
    thinking: Thinking | None

    def stops(self, job: Job) -> Collection[int]:
        return self.stop_ids if job.request.stop_ids is None else job.request.stop_ids

    def text(self, job: Job) -> str:
        return job.completion.decode(self.stops(job), self.decode) if job.completion.ids else ""

    def has_stopped(self, job: Job) -> bool:
        completion, strings = job.completion, job.settings.stop
        # A block's own tokens are no text.
        ids = completion.ids[completion.blocks[-1].stop :] if completion.blocks else completion.ids
        if not ids:
            return False
        if ids[-1] in self.stops(job):
            return True
        if not strings:
            return False
        # A token holds a byte at least. One more is decoded, since a text's first token may lose its space.
        tail = self.decode(ids[-1 - max(len(text.encode()) for text in strings) :])
        return any(text in tail for text in strings)


class Scheduler:
    """Jobs start in order. When memory runs out, the newest gives its own back, and later runs its text again."""

    def __init__(
        self, scorer: Scorer, decoder: Decoder, vocabulary: Vocabulary, lock: AbstractContextManager[object]
    ) -> None:
        """Completions change only under `lock`."""
        self.decoder, self._vocabulary, self._lock, runner = decoder, vocabulary, lock, scorer.runner
        self._model, self._head = runner.model, replace(runner.head, banned=vocabulary.banned)
        self._device, self._head_size = runner.model.device, self._head.size
        logits = CHUNK_LOGITS[self._device.type] // runner.model.config.get_text_config().vocab_size
        self._most_rows = max(1, min(scorer.backoff.completions or MOST_ROWS[self._device.type], logits))
        self.waiting: deque[Job] = deque()
        self._running: list[Job] = []  # those that hold memory, the oldest first
        self._unread: list[tuple[list[Job], Tensor]] = []  # for each step, its jobs and what `choose` gave
        self._rows: dict[Job, int] = {}  # in the last step
        self._tokens = self._states = torch.empty(0)  # of that step

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self.waiting)

    @property
    def jobs(self) -> list[Job]:
        return [*self._running, *self.waiting]

    @property
    def height(self) -> int:
        """The most jobs that a step may run, of those that it has."""
        return min(self._most_rows, len(self._running) + len(self.waiting))

    def step(self) -> None:
        self._sweep()
        jobs, states = self._going_on(), []
        if jobs:
            states.append(self.decoder.advance(jobs, self._inputs(jobs)))
        while started := self._start(self._most_rows - len(jobs)):
            jobs += started[0]
            states += started[1]
        if jobs:
            self._draw(jobs, torch.cat(states))
        # Whether a slot comes next depends on the last token, so latent thinking reads each one.
        runs_ahead = self._device.type != "cpu" and self.decoder.can_run_ahead and not self._vocabulary.thinking
        if not (runs_ahead and len(self._unread) < STEPS_TO_A_READ and any(map(_wants_more, jobs))):
            self.read()

    def _sweep(self) -> None:
        for job in [job for job in self._running if job.is_done]:
            self._running.remove(job)
            self.decoder.release(job)

    def _going_on(self) -> list[Job]:
        """The running jobs that have a token to run, and the memory for it."""
        jobs, ready = list(filter(_wants_more, self._running)), 0
        while ready < len(jobs):
            if self.decoder.make_room(jobs[ready]):
                ready += 1
                continue
            # One that only waits to be read gives its memory back first, at no cost.
            newest = next((job for job in self._running if not _wants_more(job)), None) or jobs.pop()
            self._running.remove(newest)
            self.decoder.release(newest)
            self.waiting.appendleft(newest)
        return jobs

    def _inputs(self, jobs: list[Job]) -> Tensor:
        if self._vocabulary.thinking:
            tokens = send(np.array([job.completion.ids[-1] for job in jobs]), self._device)
            return with_latents(tokens, [job.completion for job in jobs], self._model.get_input_embeddings())
        if len(jobs) == len(self._rows):
            return self._tokens
        return self._tokens[send(np.array([self._rows[job] for job in jobs]), self._device)]

    def _start(self, room: int) -> tuple[list[Job], list[Tensor]] | None:
        """The next jobs that start together, with their states, or None if no job can."""
        while self.waiting and self.waiting[0].is_done:
            self.waiting.popleft()
        jobs = list(takewhile(_can_start, islice(self.waiting, room)))
        if not jobs:
            return None
        try:
            count, states = self.decoder.start(jobs)
        except SapwoodError as error:  # such as an image that cannot be read, which is no fault of the other jobs
            if len(jobs) > 1:
                return self._start(1)
            with self._lock:
                jobs[0].finish(error)
            return [], []
        self._running += [self.waiting.popleft() for _ in range(count)]
        return None if states is None else (jobs[:count], [states])

    def _draw(self, jobs: list[Job], states: Tensor) -> None:
        FLOPS.total += self._head_size.flops(len(jobs))
        chosen = choose(self._head(states), jobs)
        self._unread.append((jobs, chosen))
        self._rows, self._tokens, self._states = {job: row for row, job in enumerate(jobs)}, chosen[:, 0].long(), states
        for job in jobs:
            job.drawn += 1

    def read(self) -> None:
        """Brings every completion up to date, with one read from the device."""
        if self._unread:
            width = max(chosen.shape[1] for _, chosen in self._unread)
            results = torch.cat([pad(chosen, (0, width - chosen.shape[1])) for _, chosen in self._unread]).tolist()
            with self._lock:
                for job, (token, logp, entropy, *top) in zip(
                    (job for jobs, _ in self._unread for job in jobs), results, strict=True
                ):
                    if not job.is_done:
                        self._record(job, int(token), logp, entropy, top)
            self._unread = []
        self._sweep()

    def _record(self, job: Job, token: int, logp: float, entropy: float, top: list[float]) -> None:
        if math.isnan(logp):
            raise SapwoodError("The model's logits are not finite. Check its weights.")
        completion, vocabulary = job.completion, self._vocabulary
        if thinking := vocabulary.thinking:
            forced = force(thinking, job.request, completion, self._states[self._rows[job]], token)
            if forced is not None:
                token, logp, entropy, top, job.seen = forced, 0.0, 0.0, [forced, 0.0], None
        if count := job.request.top_logprobs:
            completion.top.append(dict(zip(map(int, top[: 2 * count : 2]), top[1::2], strict=False)))
        completion.logprobs.append(logp)
        completion.entropy.append(entropy)
        completion.ids.append(token)  # last, so that a watcher who counts these finds the rest there
        completion.truncated = not vocabulary.has_stopped(job)
        if not completion.truncated or len(completion.ids) == job.settings.max_new_tokens:
            completion.text = vocabulary.text(job)
            job.finish()
        else:
            job.notify()


def _wants_more(job: Job) -> bool:
    return job.drawn < job.settings.max_new_tokens


def _can_start(job: Job) -> bool:
    return not job.is_done and job.drawn == len(job.completion.ids)
