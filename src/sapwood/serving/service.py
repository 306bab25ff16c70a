"""What a base URL serves, and each request's hold on it: a place in the queue, and jobs that end when it does."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from sapwood.errors import SapwoodError
from sapwood.sampling.chat import Chat
from sapwood.sampling.completions import Job
from sapwood.sampling.sampler import Sampler

CHARACTERS = 64  # to a token, which no real text averages. A longer prompt is refused before it is tokenised.


class Refusal(SapwoodError):
    """An error for the client, with its HTTP status and the fields of OpenAI's."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(size: str, max_length: int, param: str) -> Refusal:
    return Refusal(
        f"The prompt has {size}, which leaves no room in a context of {max_length:,} tokens. Shorten it.",
        param=param,
        code="context_length_exceeded",
    )


@dataclass(eq=False, kw_only=True)
class Service:
    name: str  # of the model
    max_length: int
    max_queue: int
    chat: Callable[[], Chat]  # for a request
    takes_any_name: bool = False
    tickets: set["Ticket"] = field(default_factory=set)
    is_closed: bool = False

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name) and not self.takes_any_name:
            message = f"This server has the model '{self.name}', and not '{model[:200]}'."
            raise Refusal(message, 404, param="model", code="model_not_found")

    def close(self) -> None:
        """Ends the requests that are under way, and refuses any more. Any thread may call it."""
        self.is_closed = True
        for ticket in self.tickets.copy():
            ticket.withdraw()


class Ticket:
    """A request's hold on a service."""

    def __init__(self, service: Service) -> None:
        self.service, self.places, self.is_withdrawn = service, 0, False
        self._jobs: list[tuple[Sampler, Job]] = []
        self._lock = threading.Lock()

    def admit(self, model: str | None, count: int) -> None:
        """Takes a place in the queue for each of `count` completions."""
        service = self.service
        service.check_name(model)
        limit = f"serve.max_queue={service.max_queue}"
        if count > service.max_queue:
            raise Refusal(f"The request asks for {count:,} completions, over {limit}. Split it.", param="n")
        if count + sum(ticket.places for ticket in service.tickets) > service.max_queue:
            raise Refusal(f"The queue is full at {limit}. Try again soon.", 429, code="queue_full")
        self.places = count

    def hold(self, sampler: Sampler, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._jobs += [(sampler, job) for job in jobs]
        if self.is_withdrawn or self.service.is_closed:
            self.withdraw()

    def withdraw(self) -> None:
        """Cancels its jobs, which frees their pages."""
        with self._lock:
            self.is_withdrawn, jobs, self._jobs = True, self._jobs, []
        for sampler, job in jobs:
            sampler.cancel(job)

    def check(self) -> None:
        """Raises once nobody wants the answer. Clients try again after that status, and so outlast a restart."""
        if self.is_withdrawn or self.service.is_closed:
            raise Refusal("The request was cancelled, because this endpoint is closing.", 503, code="closed")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.find(request)
    return service


Served = Annotated[Service, Depends(_service)]


async def _ticket(request: Request, service: Served) -> AsyncIterator[Ticket]:
    """It lasts until the response has been sent, or the client has hung up."""
    ticket = Ticket(service)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        ticket.withdraw()

    watcher = asyncio.create_task(watch())
    service.tickets.add(ticket)
    try:
        yield ticket
    finally:
        watcher.cancel()
        ticket.withdraw()
        service.tickets.remove(ticket)


Held = Annotated[Ticket, Depends(_ticket)]
