"""Shares requests out among inference servers, and carries on while any of them answers."""

import asyncio
import os
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import httpx
import numpy as np
from numpy.typing import NDArray

from sapwood.config.servers import ServerSettings
from sapwood.errors import SapwoodError
from sapwood.sampling.server import Server, ServerError, Unavailable
from sapwood.trees.tree import Branch

Result = TypeVar("Result")

ATTEMPTS = 6  # for one request, over all the servers
FIRST_BACKOFF = 0.1  # seconds; it doubles with each attempt
LOOK_EVERY, LOOK_AGAIN = 5.0, 0.25  # seconds, for a server that answers and for one that does not
LONGEST_REQUEST = 1800  # seconds


class Servers:
    """Any thread may call the plain methods. The coroutines are for `start`, which runs them in a thread of its own."""

    def __init__(
        self, addresses: Sequence[str], key: str, settings: ServerSettings | None = None, *, trained: bool = False
    ) -> None:
        """`key` is the setting that names them. If they are `trained`, each takes requests only once it is opened."""
        settings = settings or ServerSettings()
        secret = os.environ.get("SAPWOOD_API_KEY", "").strip()
        if not (secret.isascii() and secret.isprintable()):
            raise SapwoodError("SAPWOOD_API_KEY holds characters that a header cannot. Use letters and digits.")
        self._key, self._patience = key, settings.server_timeout
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {secret}"} if secret else {},
            timeout=httpx.Timeout(LONGEST_REQUEST, connect=self._patience),
            # At each request, httpx looks through all its connections once for each that is idle.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a cluster's proxy leads out of the cluster
        )
        self.all = [Server(address, self._http, self._patience, None if trained else 0) for address in addresses]
        self.version = 0  # of the weights that are to answer
        self.room = asyncio.Semaphore(settings.server_requests * len(self.all))  # held for a whole completion
        self._error: ServerError | None = None  # the first, whichever request met it
        self._opened = asyncio.Event()
        self._closing, self._is_closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-servers", daemon=True)
        self._thread.start()
        try:
            self.each(self.all, Server.look)
        except BaseException:
            self.close()
            raise
        self._watchers = [self.start(self._watch(server)) for server in self.all]

    @property
    def reachable(self) -> list[Server]:
        return [server for server in self.all if server.fault is None]

    @property
    def ready(self) -> list[Server]:
        return [server for server in self.reachable if server.version == self.version]

    @property
    def model(self) -> str:
        """The name of the model that they serve."""
        return self.start(self._pick(Counter())).result().model

    def encode(self, text: str) -> list[int]:
        """The ids that their tokenizer makes of `text`, with no special token added."""
        asking = self.ask(lambda server: server.complete(text, max_tokens=1, add_special_tokens=False))
        return self.start(asking).result()[0].prompt_token_ids or []

    def score(self, branches: Sequence[Branch]) -> list[NDArray[np.float32]]:
        """Each branch's trained tokens' log-probabilities, at temperature 1 and with no token banned."""
        if any(branch.images or branch.latents is not None for branch in branches):
            raise SapwoodError(f"A server is sent token ids, and no images or latents. Name a model in {self._key}.")

        async def score(branch: Branch) -> NDArray[np.float32]:
            async with self.room:
                return (await self.ask(lambda server: server.score(branch)))[0]

        futures = [self.start(score(branch)) for branch in branches]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._closing:
            if self._is_closed:
                coroutine.close()
                raise ServerError(f"The connections to {self._key} have been closed.")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        future.add_done_callback(self._remember)
        return future

    def _remember(self, future: Future[Any]) -> None:
        if not future.cancelled() and isinstance(error := future.exception(), ServerError):
            self._error = self._error or error

    def each(self, servers: Iterable[Server], action: Callable[[Server], Awaitable[Result]]) -> dict[Server, Result]:
        """`action` on all of `servers` at once. One on which it fails is left out for now, and has no result."""
        results: dict[Server, Result] = {}

        async def run(server: Server) -> None:
            try:
                results[server] = await action(server)
            except Unavailable as error:
                server.lose(str(error))

        futures = {server: self.start(run(server)) for server in servers}
        for future in futures.values():
            future.result()
        return {server: results[server] for server in futures if server in results}

    def check(self) -> None:
        """Raises a fault that any request has met, or that every server has been gone for too long."""
        if self._error:
            raise self._error
        now = time.monotonic()
        if all(each.is_retired or (each.fault and now - each.since > self._patience) for each in self.all):
            faults = "; ".join(f"{server.address} ({server.fault})" for server in self.all)
            longer = ", or raise rollout.server_timeout" * (self._key == "rollout.server")
            raise ServerError(f"Every server of {self._key} is gone: {faults}. Start them again{longer}.")

    async def ask(self, request: Callable[[Server], Awaitable[Result]]) -> tuple[Result, int]:
        """The answer of the least busy server, and the version of the weights that gave it."""
        failures = Counter[Server]()
        while True:
            server = await self._pick(failures)
            version, changes = self.version, server.changes
            server.load += 1
            try:
                result = await request(server)
                await server.check_weights()
                if server.changes == changes:  # or else other weights may have answered
                    return result, version
            except Unavailable as error:
                if version == self.version:  # or else an update has broken it off
                    await self._after_failure(server, error, failures)
            finally:
                server.load -= 1

    async def open(self, server: Server, run: str) -> None:
        """Lets requests through to a server that has been given the current weights, under a name from `run`."""
        server.version, server.run = self.version, run
        self._opened.set()

    async def _after_failure(self, server: Server, error: Unavailable, failures: Counter[Server]) -> None:
        failures[server] += 1
        if failures.total() == ATTEMPTS:
            raise ServerError(
                f"A request failed {ATTEMPTS} times, last at {server.address}: {error}. Look in that server's log."
            ) from error
        await asyncio.sleep(FIRST_BACKOFF * 2 ** (failures.total() - 1))
        if server.fault is None:
            await server.look()

    async def _pick(self, failures: Counter[Server]) -> Server:
        while not (ready := self.ready):
            self.check()
            self._opened.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_AGAIN):
                    await self._opened.wait()
        return min(ready, key=lambda server: (failures[server], server.load))

    async def _watch(self, server: Server) -> None:
        looked = time.monotonic()
        while not server.is_retired:
            await asyncio.sleep(LOOK_AGAIN)
            if server.fault or time.monotonic() - looked > min(LOOK_EVERY, self._patience):
                await server.look()
                looked = time.monotonic()

    def close(self) -> None:
        """Ends every request that is under way."""

        async def end() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._http.aclose()

        with self._closing:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            asyncio.run_coroutine_threadsafe(end(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
