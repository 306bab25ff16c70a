"""The web application: who may call it, how much they may send, how errors look, and the thread that it runs in."""

import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.config.serve import KEY_VARIABLE, is_loopback
from sapwood.errors import SapwoodError, first_line
from sapwood.serving import chat_completions
from sapwood.serving.responses import Json, json_response
from sapwood.serving.service import Refusal, Served, Service

_router = APIRouter()
_STARTED = int(time.time())


@_router.get("/health")
async def health(service: Served) -> Response:
    return json_response({"status": "ok", "queue": sum(ticket.places for ticket in service.tickets)})


@_router.get("/v1/models")
async def models(service: Served) -> Response:
    return json_response({"object": "list", "data": [_card(service)]})


@_router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    service.check_name(name)
    return json_response(_card(service))


def _card(service: Service) -> Json:
    card: Json = {"id": service.name, "object": "model", "created": _STARTED, "owned_by": "sapwood"}
    return card | {"max_model_len": service.max_length}


def create_app(
    find: Callable[[Request], Service],
    routers: Sequence[APIRouter] = (),
    *,
    max_bytes: int,
    key: str | None = None,
    prefix: str = "",
) -> FastAPI:
    """`/health`, `/v1/models`, `/v1/chat/completions` and `routers`, each after `prefix`."""
    app = FastAPI(openapi_url=None)  # its pages of docs would load scripts from elsewhere
    app.state.find = find
    for router in (_router, chat_completions.router, *routers):
        app.include_router(router, prefix=prefix)
    for kind in (SapwoodError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(_Guard, key=key, max_bytes=max_bytes)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    refusal = _as_refusal(request, error)
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
    return json_response(refusal.body, refusal.status, headers)


def _as_refusal(request: Request, error: Exception) -> Refusal:
    if isinstance(error, SapwoodError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    if isinstance(error, HTTPException):
        return Refusal(f"{request.method} {request.url.path}: {error.detail}.", error.status_code)
    if not isinstance(error, RequestValidationError):
        return Refusal(f"The server failed: {first_line(error)}.", 500)
    fault = error.errors()[0]
    param = ".".join(map(str, fault["loc"][1:]))[:200]
    if fault["type"] == "json_invalid" or not param:
        return Refusal("The body must be a JSON object, sent with the header Content-Type: application/json.")
    if fault["type"] == "extra_forbidden":
        return Refusal(f"Sapwood does not support {param}. Leave it out.", param=param)
    return Refusal(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param=param)


@dataclass
class _Guard:
    """Refuses a request before its body has been read, or as soon as that is too large."""

    app: ASGIApp
    key: str | None
    max_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, size = Request(scope), 0
        is_limited = "/v1/" in scope["path"]  # a route that takes weights has a limit of its own
        too_large = f"The request is over serve.max_request_bytes={self.max_bytes}"

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self.max_bytes:
                raise HTTPException(413, too_large)
            return message

        refusal = self._refuse_caller(request)
        if not refusal and is_limited and int(request.headers.get("content-length", 0)) > self.max_bytes:
            refusal = Refusal(f"{too_large}.", 413)
        handle = await _explain(request, refusal) if refusal else self.app
        await handle(scope, counting if is_limited else receive, send)

    def _refuse_caller(self, request: Request) -> Refusal | None:
        if self.key is None:
            # A web page can reach the loopback address through its reader's browser, which then sends one of these.
            host = request.headers.get("host", "localhost").removeprefix("[")
            is_local = is_loopback(host.partition("]")[0] if "]" in host else host.partition(":")[0].lower())
            if is_local and "origin" not in request.headers:
                return None
            return Refusal(f"Only local programs may call a server with no key. Start it with {KEY_VARIABLE}.", 403)
        given = request.headers.get("authorization", "").encode("latin-1")
        if request.scope["path"] == "/health" or secrets.compare_digest(given, f"Bearer {self.key}".encode()):
            return None
        message = f"This server needs its {KEY_VARIABLE}, in the header Authorization: Bearer KEY."
        return Refusal(message, 401, code="invalid_api_key")


@contextmanager
def _address_errors_explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is no host's name"
        raise SapwoodError(f"Cannot listen on {host}, port {port}: {cause}. Change serve.port or serve.host.") from None


def bind(host: str, port: int) -> socket.socket:
    """Takes the address. Connections are refused until the socket is `running`."""
    with _address_errors_explained(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if TCP is named
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    return bound


@contextmanager
def running(app: FastAPI, bound: socket.socket) -> Iterator[str]:
    """Serves from a thread of its own, and gives the URL."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # an episode's path is its secret
        timeout_keep_alive=600,  # longer than clients keep a connection, so that none is closed as they reuse it
        timeout_graceful_shutdown=5,
    )
    server, (host, port, *_) = uvicorn.Server(config), bound.getsockname()
    thread = threading.Thread(target=server.run, args=([bound],), name="server", daemon=True)
    with bound:
        with _address_errors_explained(host, port):  # two servers that load at once can both bind one port
            bound.listen(config.backlog)
        thread.start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            server.should_exit = True
            thread.join()
