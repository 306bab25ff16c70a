"""Samples completions on inference servers."""

import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from sapwood.config.rollout import RolloutSettings
from sapwood.data.templates import Renderer
from sapwood.errors import SapwoodError
from sapwood.runtime.hashing import derive
from sapwood.sampling.completions import Completion, Job, Request
from sapwood.sampling.sampler import Sampler
from sapwood.sampling.scheduler import Vocabulary
from sapwood.sampling.server import Choice, Server, ServerError, Unavailable
from sapwood.sampling.servers import Servers
from sapwood.trees.tree import Distribution

BAN, MOST_BANNED = -100, 1024  # the lowest bias that vLLM puts on a logit, and the most logits that it biases
MOST_STOPS = 4  # strings that vLLM takes. A completion is cut at any other once it has come.


def sampling_fields(
    settings: RolloutSettings, seed: int | None, stop_ids: Collection[int], banned: Collection[int]
) -> dict[str, Any]:
    """Each field is stated, since vLLM takes a missing one from the model's generation config."""
    fields = {
        "temperature": 0.0 if seed is None else settings.temperature,
        "top_k": settings.top_k or 0,
        "top_p": settings.top_p,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": settings.repetition_penalty,
        "seed": seed,
        "stop_token_ids": sorted(stop_ids),
        "ignore_eos": True,
        "stop": list(settings.stop[:MOST_STOPS]),
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
    }
    return fields | ({"logit_bias": dict.fromkeys(map(str, banned), BAN)} if banned else {})


class RemoteSampler(Sampler):
    """An update of the weights breaks completions off. They go on from their tokens so far, under the new ones."""

    def __init__(
        self, servers: Servers, settings: RolloutSettings, renderer: Renderer, distribution: Distribution
    ) -> None:
        if len(distribution.banned) > MOST_BANNED:
            servers.close()
            raise SapwoodError(
                f"This run must never sample {len(distribution.banned):,} of the model's tokens, and a server can "
                f"leave out only {MOST_BANNED:,}. Remove rollout.server."
            )
        self.servers, self.settings, self._distribution = servers, settings, distribution
        decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
        self._vocabulary = Vocabulary(frozenset(renderer.stop_ids), decode, distribution.banned, None)
        self._changed = threading.Condition()  # guards every job's completion
        self._running: dict[Job, Future[None]] = {}

    def submit(self, request: Request) -> list[Job]:
        if request.images:
            raise SapwoodError("A server is sent token ids, and no images. For images, remove rollout.server.")
        if request.top_logprobs:
            raise SapwoodError(
                "With rollout.server, only the sampled tokens have log-probabilities. Ask for no others."
            )
        settings = request.settings or self.settings
        distribution = replace(self._distribution, temperature=settings.temperature or 1.0)
        jobs = [Job(request, seed, settings, Completion(request.branch, distribution)) for seed in request.seeds]
        for job in jobs:
            self._running[job] = future = self.servers.start(self._sample(job))
            future.add_done_callback(partial(self._ended, job))
        return jobs

    def cancel(self, job: Job) -> None:
        self._finish(job, None)
        if future := self._running.get(job):
            future.cancel()

    def result(self, job: Job) -> Completion:
        with self._changed:
            self._changed.wait_for(lambda: job.is_done)
        if job.error:
            raise job.error
        return job.completion

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()  # its jobs always move

    async def _sample(self, job: Job) -> None:
        async with self.servers.room:
            while job.completion.truncated and len(job.completion.ids) < job.settings.max_new_tokens:
                self._record(job, *await self.servers.ask(partial(self._go_on, job)))

    async def _go_on(self, job: Job, server: Server) -> Choice:
        ids = job.completion.ids
        # The same seed would give a completion's second part the random numbers of its first.
        seed = derive(job.seed, len(ids)) if ids and job.seed is not None else job.seed
        fields = sampling_fields(job.settings, seed, self._vocabulary.stops(job), self._vocabulary.banned)
        room = job.settings.max_new_tokens - len(ids)
        choice = await server.complete([*job.request.prompt.tolist(), *ids], max_tokens=room, **fields)
        if not choice.token_ids:
            raise Unavailable("it gave no tokens")
        return choice

    def _record(self, job: Job, choice: Choice, version: int) -> None:
        """Where it stops is decided here, so that a stop string may span an update."""
        completion = job.completion
        with self._changed:
            for token, logp in zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True):
                if job.is_done or not completion.truncated or len(completion.ids) == job.settings.max_new_tokens:
                    break
                completion.logprobs.append(logp)
                completion.versions.append(version)
                completion.ids.append(token)
                completion.truncated = not self._vocabulary.has_stopped(job)
            if not job.is_done:
                job.notify()

    def _ended(self, job: Job, future: Future[None]) -> None:
        del self._running[job]
        self._finish(job, ServerError("The run has ended.") if future.cancelled() else future.exception())

    def _finish(self, job: Job, error: BaseException | None) -> None:
        with self._changed:
            if not job.is_done:
                job.completion.text = self._vocabulary.text(job)
                job.finish(error)
                self._changed.notify_all()
