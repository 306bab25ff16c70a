"""`/v1/chat/completions`."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response

from sapwood.sampling.chat import Chat, LimitReached, Turn
from sapwood.sampling.completions import Job
from sapwood.serving.bodies import ChatBody
from sapwood.serving.responses import Json, Reply, TextStream, finish_reason, token_bytes, token_text
from sapwood.serving.service import CHARACTERS, Held, Refusal, too_long

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, ticket: Held) -> Response:
    ticket.admit(body.model, body.n)
    if (size := sum(map(len, _texts([body.messages, body.tools])))) > CHARACTERS * ticket.service.max_length:
        raise too_long(f"{size:,} characters", ticket.service.max_length, "messages")
    chat = ticket.service.chat()

    def submit() -> Turn:
        ticket.check()
        turn = _submit(chat, body)
        ticket.hold(chat.sampler, turn.jobs)
        return turn

    turn = await asyncio.to_thread(submit)  # a long chat or a large image takes a while to render
    prompt = turn.prompt.branch.ids
    reply = Reply(ticket, body, chat.sampler, turn.jobs, [_Choice(chat, body, turn, j) for j in turn.jobs], len(prompt))
    first = {"prompt_token_ids": prompt.tolist()} if body.return_token_ids else {}
    return await reply.send("chatcmpl-", "chat.completion", "chat.completion.chunk", first)


def _texts(value: Any) -> Iterator[str]:
    """Every string in it, but for images."""
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, dict) and each.get("type") not in ("image_url", "image", "input_image"):
            pending += each.values()
        elif isinstance(each, list):
            pending += each
        elif isinstance(each, str):
            yield each


def _submit(chat: Chat, body: ChatBody) -> Turn:
    tools = body.tools if body.tool_choice == "auto" else None
    asked = body.sampling | body.model_dump(include={"seed"}, exclude_none=True)
    if limit := body.max_completion_tokens or body.max_tokens:
        asked["max_new_tokens"] = limit
    try:
        return chat.submit(
            body.messages, tools, options=body.options, n=body.n, top_logprobs=body.top_logprobs, asked=asked
        )
    except RecursionError:
        raise Refusal("The chat or its tools are nested too deeply. Flatten them.") from None
    except LimitReached as error:
        raise Refusal(str(error), param="messages", code="context_length_exceeded") from None


class _Choice:
    """Text and reasoning are streamed as they come. Tool calls come last and whole, once they are known to parse."""

    def __init__(self, chat: Chat, body: ChatBody, turn: Turn, job: Job) -> None:
        self._chat, self._body, self._turn, self._job = chat, body, turn, job
        cuts = body.cuts(chat.default_stop)
        self._content, self._reasoning = TextStream(cuts), TextStream(cuts)
        self._sent = 0  # tokens

    def __call__(self, count: int | None) -> Json | None:
        body, prompt, ids = self._body, self._turn.prompt, self._job.completion.ids[:count]
        calls: list[Json] = []
        if is_whole := count is None:
            finished = self._chat.finish(self._turn, self._job)
            response = finished.response
            calls = finished.message.get("tool_calls", [])[: None if body.parallel_tool_calls else 1]
        else:
            response = self._chat.format.parser.parse(prompt.branch.ids, ids, prompt.tools, is_whole=False)
        message: Json = {} if body.stream and count != 0 else {"role": "assistant", "content": None if calls else ""}
        if content := self._content.gained(response.content, is_whole=is_whole):
            message["content"] = content
        if reasoning := self._reasoning.gained(response.reasoning, is_whole=is_whole):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(calls)]
        if not (message or is_whole):
            return None
        piece: Json = {"delta" if body.stream else "message": message, "logprobs": None, "finish_reason": None}
        if is_whole:
            reason = finish_reason(self._job)
            piece["finish_reason"] = "tool_calls" if calls and reason == "stop" else reason
        if response.malformed:
            piece["malformed_tool_calls"] = [{"text": each.text, "reason": each.reason} for each in response.malformed]
        if body.logprobs:
            piece["logprobs"] = {"content": [self._logprobs(place) for place in range(self._sent, len(ids))]}
        if body.return_token_ids:
            piece["token_ids"] = ids[self._sent :]
        self._sent = len(ids)
        return piece

    def _call(self, index: int, call: Json) -> Json:
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        return {**({"index": index} if self._body.stream else {}), **call, "function": function}

    def _logprobs(self, place: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            content = token_bytes(self._chat.format.renderer.tokenizer.backend_tokenizer, token)
            return {"token": token_text(content), "logprob": logprob, "bytes": list(content)}

        completion = self._job.completion
        top = [entry(*each) for each in completion.top[place].items()] if completion.top else []
        return {**entry(completion.ids[place], completion.logprobs[place]), "top_logprobs": top}
