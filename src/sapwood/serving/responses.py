"""Sends a request's choices, whole or as server-sent events. A whole choice is a stream's only piece."""

import json
import logging
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sapwood.data.templates.tool_calls import without_start_of
from sapwood.errors import first_line
from sapwood.sampling.awaiting import progress
from sapwood.sampling.completions import Job
from sapwood.sampling.sampler import Sampler
from sapwood.serving.bodies import Body
from sapwood.serving.service import Refusal, Ticket

logger = logging.getLogger(__name__)

Json = dict[str, Any]
Choice = Callable[[int | None], Json | None]
"""What a choice has gained, once it has so many tokens or, given None, has ended."""

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


@dataclass(frozen=True)
class Reply:
    ticket: Ticket
    body: Body
    sampler: Sampler
    jobs: Sequence[Job]  # one for each choice, or none if no token is asked for
    choices: Sequence[Choice]
    prompt_tokens: int

    async def send(self, prefix: str, kind: str, chunk_kind: str, first: Json) -> Response:
        """`first` holds any further fields of the response, or of a stream's first event."""
        head = {"id": prefix + secrets.token_hex(16), "created": int(time.time()), "model": self.ticket.service.name}
        if self.body.stream:
            events = self._events({**head, "object": chunk_kind}, first)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        choices = sorted([piece async for piece in self._pieces()], key=lambda piece: piece["index"])
        return json_response({**head, "object": kind, "choices": choices, "usage": self._usage(), **first})

    async def _pieces(self) -> AsyncGenerator[Json, None]:
        # The official client needs a stream's choices opened in order, and with no log-probabilities.
        for index, choice in enumerate(self.choices if self.body.stream or not self.jobs else ()):
            if piece := choice(0 if self.jobs else None):
                yield {"index": index, **piece}
        async with aclosing(progress(self.sampler, self.jobs, each_token=self.body.stream)) as changes:
            try:
                async for index, count in changes:
                    self.ticket.check()
                    if piece := self.choices[index](count):
                        yield {"index": index, **piece}
            except Refusal:
                raise
            except Exception as error:
                logger.error("A request failed: %s.", first_line(error))
                raise Refusal(f"Sampling failed: {first_line(error)}.", 500) from error

    async def _events(self, head: Json, first: Json) -> AsyncIterator[str]:
        try:
            async with aclosing(self._pieces()) as pieces:
                async for piece in pieces:
                    yield _event({**head, "choices": [piece], **first})
                    first = {}
            if self.body.stream_options.include_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except Refusal as refusal:  # the status has been sent
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        given, made = self.prompt_tokens, sum(len(job.completion.ids) for job in self.jobs)
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def finish_reason(job: Job) -> str:
    if not job.completion.truncated:
        return "stop"
    return "length" if len(job.completion.ids) == job.settings.max_new_tokens else "abort"


@dataclass
class TextStream:
    """Gives out each part of a growing text once, and none from a stop string on."""

    stops: Sequence[str]
    sent: int = 0

    def gained(self, text: str, *, is_whole: bool) -> str:
        if places := [text.index(stop) for stop in self.stops if stop in text]:
            text = text[: min(places)]
        elif not is_whole:  # U+FFFD stands for the first bytes of a character
            text = without_start_of(text.rstrip("\ufffd"), *self.stops)
        piece, self.sent = text[self.sent :], max(self.sent, len(text))
        return piece


@lru_cache(maxsize=1 << 16)  # an echoed batch has many, and is written in the server's one thread
def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds to a text, which may be part of a character."""
    # Decoded alone, it could lose its space.
    alone, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    if "\ufffd" not in alone:
        return str(twice[len(alone) :]).encode()
    piece = str(tokenizer.id_to_token(token))
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return bytes(_BYTES[each] for each in piece) if set(piece) <= _BYTES.keys() else str(alone).encode()


def token_text(content: bytes) -> str:
    """Part of a character is spelled as OpenAI spells it, so that no two tokens look alike."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
