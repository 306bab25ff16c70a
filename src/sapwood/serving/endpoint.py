"""One server on the loopback address, with a base URL for the agent of each episode."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from fastapi import Request

from sapwood.config.serve import ServeSettings
from sapwood.sampling.chat import Chat
from sapwood.serving.app import bind, create_app, running
from sapwood.serving.service import Refusal, Service


class Endpoint(ExitStack):
    """It listens within its `with` block. An agent may call the model by any name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._limits, self._url = name, ServeSettings(), ""
        self._services: dict[str, Service] = {}  # by the secret in their paths

    def __enter__(self) -> Self:
        app = create_app(self._find, max_bytes=self._limits.max_request_bytes, prefix="/{secret}")
        self._url = self.enter_context(running(app, bind("127.0.0.1", 0)))
        return self

    @contextmanager
    def open(self, chat: Chat) -> Iterator[str]:
        """A base URL whose requests all go to `chat`. As the block ends, those that are under way are cancelled."""
        secret = secrets.token_urlsafe(24)
        self._services[secret] = Service(
            name=self._name,
            max_length=chat.format.max_length,
            max_queue=self._limits.max_queue,
            chat=lambda: chat,
            takes_any_name=True,
        )
        try:
            yield f"{self._url}/{secret}/v1"
        finally:
            self._services.pop(secret).close()

    def _find(self, request: Request) -> Service:
        if (service := self._services.get(request.path_params["secret"])) is None:
            raise Refusal("No episode has this base URL. It may have ended.", 404)
        return service
