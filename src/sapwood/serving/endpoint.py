"""One server on the loopback address, with a base URL for the agent of each episode."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.config.serve import ServeSettings
from sapwood.sampling.chat import Chat
from sapwood.serving.app import bind, create_app, running
from sapwood.serving.service import Refusal, Service

Listener = Callable[[str, bool], None]
"""Hears why a request was refused, and whether that was for its size."""


class Endpoint(ExitStack):
    """It listens within its `with` block. An agent may call the model by any name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._limits, self._url = name, ServeSettings(), ""
        self._services: dict[str, Service] = {}  # by the secret in their paths
        self._listeners: dict[str, Listener] = {}  # the same

    def __enter__(self) -> Self:
        app = create_app(self._find, max_bytes=self._limits.max_request_bytes, prefix="/{secret}")
        app.add_middleware(_Overhear, listeners=self._listeners)
        self._url = self.enter_context(running(app, bind("127.0.0.1", 0)))
        return self

    @contextmanager
    def open(self, chat: Chat, listener: Listener = lambda *_: None) -> Iterator[str]:
        """A base URL whose requests all go to `chat`. As the block ends, those that are under way are cancelled."""
        secret = secrets.token_urlsafe(24)
        self._services[secret] = Service(
            name=self._name,
            max_length=chat.format.max_length,
            max_queue=self._limits.max_queue,
            chat=lambda: chat,
            takes_any_name=True,
        )
        self._listeners[secret] = listener
        try:
            yield f"{self._url}/{secret}/v1"
        finally:
            del self._listeners[secret]
            self._services.pop(secret).close()

    def _find(self, request: Request) -> Service:
        if (service := self._services.get(request.path_params["secret"])) is None:
            raise Refusal("No episode has this base URL. It may have ended.", 404)
        return service


@dataclass
class _Overhear:
    """Tells an episode's listener of a call that is refused, at whatever stage, before its agent hears."""

    app: ASGIApp
    listeners: dict[str, Listener]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener, status = self.listeners.get(secret := scope["path"].split("/")[1]), 200

        async def telling(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if listener and scope["method"] == "POST" and 400 <= status < 500 and message.get("body"):
                error = json.loads(message["body"])["error"]
                is_too_long = status == 413 or error["code"] == "context_length_exceeded"
                listener(error["message"].replace(f"/{secret}", ""), is_too_long)
            await send(message)

        await self.app(scope, receive, telling)
