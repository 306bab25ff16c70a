"""`/v1/completions`: plain text or token ids in, with no chat template."""

import asyncio
import secrets
from typing import cast

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray

from sapwood.config.rollout import RolloutSettings
from sapwood.runtime.hashing import derive
from sapwood.sampling.completions import Job, Request
from sapwood.serving.bodies import CompletionBody
from sapwood.serving.model import ModelService, Scores
from sapwood.serving.responses import Json, Reply, TextStream, finish_reason, token_bytes, token_text
from sapwood.serving.service import CHARACTERS, Held, Refusal, too_long

router = APIRouter()

DEFAULT_TOKENS = 16  # as OpenAI has it

Ids = NDArray[np.int32]


@router.post("/v1/completions")
async def completions(body: CompletionBody, ticket: Held) -> Response:
    service = cast(ModelService, ticket.service)
    ticket.admit(body.model, body.n * len(body.prompt))
    banned = service.scorer.runner.controls.distribution(service.config.rollout).banned
    if not body.logit_bias.items() <= {(str(token), -100) for token in banned}:
        raise Refusal("Sapwood does not support logit_bias. Leave it out.", param="logit_bias")
    limit = service.limit(DEFAULT_TOKENS) if body.max_tokens is None else body.max_tokens
    prompts = await asyncio.to_thread(lambda: [_ids(service, body, each, limit) for each in body.prompt])
    scores = [Scores([], [])] * len(prompts)
    if asked := [top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None]:
        scores = await asyncio.wrap_future(service.scoring.submit(service.score, prompts, max(asked), ticket.check))
    jobs: list[Job] = []
    choices: list[_Choice] = []
    for given, prompt, own in zip(body.prompt, prompts, scores, strict=True):
        group = service.sampler.submit(_request(service, body, prompt, limit)) if limit else []
        ticket.hold(service.sampler, group)
        jobs += group
        text = given if isinstance(given, str) else None
        choices += [
            _Choice(service, body, text, prompt, own, group[index] if group else None) for index in range(body.n)
        ]
    reply = Reply(ticket, body, service.sampler, jobs, choices, sum(map(len, prompts)))
    return await reply.send("cmpl-", "text_completion", "text_completion", {})


def _ids(service: ModelService, body: CompletionBody, prompt: str | list[int], limit: int) -> Ids:
    if isinstance(prompt, str):
        if len(prompt) > CHARACTERS * service.max_length:
            raise too_long(f"{len(prompt):,} characters", service.max_length, "prompt")
        if prompt.encode(errors="replace").decode() != prompt:
            raise Refusal("The prompt has half of a surrogate pair. Send valid Unicode.", param="prompt")
        prompt = service.tokenizer.encode_batch_fast([prompt], add_special_tokens=body.add_special_tokens)[0].ids
    if len(prompt) + bool(limit) > service.max_length:
        raise too_long(f"{len(prompt):,} tokens", service.max_length, "prompt")
    size = service.scorer.runner.model.config.get_text_config().vocab_size
    if not prompt or not 0 <= min(prompt) <= max(prompt) < size:
        raise Refusal(f"A prompt needs at least one token, and ids from 0 to {size - 1:,}.", param="prompt")
    return np.array(prompt, dtype=np.int32)


def _request(service: ModelService, body: CompletionBody, prompt: Ids, limit: int) -> Request:
    """Each prompt of a batch has the seeds that it would have alone. The first is the request's, as a trainer needs."""
    own = body.sampling | {"max_new_tokens": min(limit, service.max_length - len(prompt))}
    settings = RolloutSettings(**dict(service.config.rollout) | own)
    seed = secrets.randbits(63) if body.seed is None else body.seed % 2**64
    seeds = [None if settings.temperature == 0 else derive(seed, index) if index else seed for index in range(body.n)]
    stop_ids = {*(() if body.ignore_eos else service.renderer.stop_ids), *body.stop_token_ids}
    return Request(prompt, seeds, settings=settings, top_logprobs=body.logprobs or 0, stop_ids=stop_ids)


class _Choice:
    def __init__(
        self, service: ModelService, body: CompletionBody, text: str | None, ids: Ids, scores: Scores, job: Job | None
    ) -> None:
        """`text`, `ids` and `scores` are the prompt's."""
        self._tokenizer, self._body, self._job = service.tokenizer, body, job
        self._given, self._prompt, self._scores = text, ids.tolist(), scores
        self._stream = TextStream(body.cuts(service.config.rollout.stop))
        self._sent = self._offset = 0  # tokens, and the characters in those that have been reported

    def __call__(self, count: int | None) -> Json | None:
        body, job, start, is_whole = self._body, self._job, self._sent, count is None
        ids = job.completion.ids[:count] if job else []
        text = self._stream.gained(self._text(ids), is_whole=is_whole)
        if not (text or is_whole):
            return None
        piece: Json = {"text": text, "logprobs": None, "finish_reason": None}
        if is_whole:
            piece["finish_reason"] = finish_reason(job) if job else "length"
        if body.return_token_ids:
            piece |= {"token_ids": ids[start:], **({} if start else {"prompt_token_ids": self._prompt})}
        if body.prompt_logprobs is not None and not start:
            piece["prompt_logprobs"] = self._prompt_logprobs(body.prompt_logprobs)
        if echoes := body.echo and not start:
            piece["text"] = (self._decode(self._prompt) if self._given is None else self._given) + text
        if body.logprobs is not None:
            places: list[tuple[int, float | None, dict[int, float]]] = []
            if echoes:
                places += zip(self._prompt, [None, *self._scores.logprobs], [{}, *self._scores.top], strict=True)
            if job:
                logprobs, top = job.completion.logprobs, job.completion.top
                places += [(ids[i], logprobs[i], top[i] if top else {}) for i in range(start, len(ids))]
            piece["logprobs"] = self._logprobs(places, body.logprobs)
        self._sent = len(ids)
        return piece

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._body.skip_special_tokens))

    def _text(self, ids: list[int]) -> str:
        if ids and self._job and ids[-1] in (self._job.request.stop_ids or ()):
            ids = ids[:-1]
        # The first token of a text can lose its space, so it is decoded after the end of the prompt.
        lead = self._prompt[-4:]
        before, text = self._decode(lead), self._decode(lead + ids)
        return text[len(before) :] if text.startswith(before) else self._decode(ids)

    def _logprobs(self, places: list[tuple[int, float | None, dict[int, float]]], count: int) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in places:
            ranked = {**dict(list(top.items())[:count]), token: logprob}
            result["tokens"].append(self._name(token))
            result["token_logprobs"].append(logprob)
            result["top_logprobs"].append(None if logprob is None else {self._name(i): p for i, p in ranked.items()})
            result["text_offset"].append(self._offset)
            if self._decode([token, token]):  # it is not a skipped one. A character counts at its first byte.
                self._offset += sum(byte >> 6 != 2 for byte in token_bytes(self._tokenizer, token))
        return result

    def _name(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return token_text(token_bytes(self._tokenizer, token))

    def _prompt_logprobs(self, count: int) -> list[Json | None]:
        """In vLLM's form: for each place, the prompt's token and then the likeliest, by id."""
        places = zip(self._prompt[1:], self._scores.logprobs, self._scores.top, strict=True)
        ranked = ({token: logprob, **dict(list(top.items())[:count])} for token, logprob, top in places)
        return [None, *({str(i): {"logprob": p, "decoded_token": self._name(i)} for i, p in r.items()} for r in ranked)]
