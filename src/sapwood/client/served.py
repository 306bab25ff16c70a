"""The policy as inference servers hold it: its weights go to them, and its completions come from them."""

import logging
import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from sapwood.client import server_probe as probe
from sapwood.client.client import TrainingClient
from sapwood.client.setup import Setup
from sapwood.client.weight_transfer import Transfer, connect, layers
from sapwood.errors import SapwoodError
from sapwood.runtime.threads import in_thread
from sapwood.sampling.remote import RemoteSampler, sampling_fields
from sapwood.sampling.sampler import Sampler
from sapwood.sampling.server import FULL, MARK, OPEN, Server, ServerConfig, ServerError
from sapwood.sampling.servers import LOOK_AGAIN, Servers
from sapwood.trees.tree import Branch, Distribution

logger = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

MOST_FAILED_UPDATES = 3  # in a row, before a server is given up


@dataclass(frozen=True)
class Met:
    """What a server was when the run first reached it."""

    model: str
    config: ServerConfig
    is_untouched: bool  # no run has sent it weights


class ServedPolicy:
    """Every process makes the same calls. The first alone speaks to the servers, and the others help it gather weights.

    Weights are sent only within these calls, when no update is under way.
    """

    def __init__(self, policy: TrainingClient, setup: Setup) -> None:
        self._policy, self._setup, self._settings = policy, setup, setup.config.rollout
        self._on_first = setup.processes.on_rank_zero
        controls = policy.scorer.runner.controls
        if controls.thinking(self._settings):
            raise SapwoodError("A server gives tokens, and this model thinks in latents. Remove rollout.server.")
        self._distribution = controls.distribution(self._settings)
        self._run = self._on_first(lambda: f"{MARK}{secrets.token_hex(4)}-")
        self._adapters = Path(setup.config.output or ".").absolute() / ".served"
        ids = policy.tokenizer(probe.TEXT)["input_ids"][: probe.LONGEST]
        self._probe = Branch.completion(ids[:1], ids[1:])
        self._start = policy.step
        self._met: dict[str, Met] = {}
        self._first_scores: dict[str, probe.Scores] = {}
        # Only the first process has the rest.
        self._updating: list[Server] = []
        self._failures = Counter[Server]()
        self._transfers: dict[Server, Transfer] = {}
        self._work: dict[Any, Future[Any]] = {}
        self._has_ended = threading.Event()  # some of that work

    @cached_property
    def _sampler(self) -> RemoteSampler:
        servers = Servers(self._settings.server, "rollout.server", self._settings, trained=True)
        return RemoteSampler(servers, self._settings, self._setup.renderer, self._distribution)

    @property
    def ready(self) -> int:
        """How many servers take requests."""
        return self._on_first(lambda: len(self._sampler.servers.ready))

    def start(self, work: Sequence[tuple[Hashable, Callable[[Sampler], object]]]) -> None:
        """Runs each action in a thread, on the weights as they are now or on later ones. `wait` gives it by its key."""

        def start() -> None:
            for key, action in work:
                self._work[key] = future = in_thread(partial(action, self._sampler))
                future.add_done_callback(lambda _: self._has_ended.set())

        self._update()
        self._on_first(start)

    def wait(self, choose: Callable[[Collection[Any]], Sequence[Key] | None]) -> dict[Key, Any]:
        """The results of the keys that `choose` picks from those that have ended. It gives None to wait for more."""

        def look() -> dict[Key, Any] | None:
            self._has_ended.clear()
            ended = {key: future.result() for key, future in self._work.items() if future.done()}
            self._sampler.servers.check()  # an episode may have caught the error
            if (chosen := choose(ended)) is None:
                self._has_ended.wait(LOOK_AGAIN)
                return None
            return {key: self._work.pop(key).result() for key in chosen}

        while (found := self._on_first(look)) is None:
            self._update()
        return found

    def run(self, action: Callable[[Sampler], Result]) -> Result:
        """`action` on the weights as they are now."""
        self.start([(None, action)])
        return self.wait(lambda ended: [None] if None in ended else None)[None]

    def close(self) -> None:
        if "_sampler" in vars(self):
            self._sampler.servers.close()
            shutil.rmtree(self._adapters, ignore_errors=True)

    def _update(self) -> None:
        """Brings up to date every server that can be reached, be it a step behind or just started."""
        if not self._on_first(self._find_behind):
            return
        policy, name = self._policy, f"{self._run}{self._policy.step}{'' if self._policy.adapter else FULL}"
        new = {address: met for address, met in self._each(self._meet).items() if met}
        self._met |= new
        steps = policy.step - self._start
        # The first update that moves the weights shows a fault, and it need not be the run's first.
        trainer = probe.score(policy.scorer, self._probe, Distribution()) if new or steps.bit_count() == 1 else None
        if trainer is not None and not (policy.step or policy.adapter):  # the weights to come would hide a wrong model
            self._compare(trainer, [address for address, met in new.items() if met.is_untouched], is_new=True)
        self._each(partial(self._pause, name))
        self._send_adapter(name) if policy.adapter else self._send_weights(name)
        self._each(self._resume)
        if trainer is not None:
            self._compare(trainer, self._met, is_new=not policy.step)
        if new:
            self._compare_sampling(new)
        self._each(self._open)

    def _find_behind(self) -> bool:
        servers = self._sampler.servers
        servers.version = self._policy.step
        self._updating = [server for server in servers.reachable if server.version != servers.version]
        return bool(self._updating)

    def _each(self, action: Callable[[Server], Awaitable[Result]]) -> dict[str, Result]:
        """By address, `action` on the servers that are being updated. One that fails drops out of this update."""

        def run() -> dict[str, Result]:
            results = self._sampler.servers.each(self._updating, action)
            for server in set(self._updating) - set(results):
                self._failures[server] += 1
                server.version, server.run = None, ""
                server.is_retired = self._failures[server] >= MOST_FAILED_UPDATES
            self._updating = list(results)
            return {server.address: result for server, result in results.items()}

        return self._on_first(run)

    async def _meet(self, server: Server) -> Met | None:
        await server.check_weights()
        if server.run:
            return None
        config, settings, is_first = await server.config(), self._settings, not self._met
        server.model = (await server.models())[0]
        if is_first and config.logprobs_mode == "processed_logprobs" and (settings.top_k or settings.top_p < 1):
            logger.warning(
                "%s gives log-probabilities after top-k and top-p, so importance ratios lie below 1 by the share of "
                "probability that those cut. At temperature 1, start it with --logprobs-mode raw_logprobs.",
                server.address,
            )
        name = await server.weights()
        if not self._policy.adapter:
            self._transfers[server] = await connect(server, config, self._policy.model)
        elif name.startswith(MARK) and FULL in name:
            raise ServerError(f"A run has changed the weights of {server.address}, the adapter's base. Start it again.")
        return Met(server.model, config, not name.startswith(MARK))

    async def _pause(self, name: str, server: Server) -> None:
        """The name comes first, so that a server which a killed run has left half updated is known for one."""
        await server.name_weights(name)
        await server.call("POST", "/pause", params={"mode": "abort", "clear_cache": True})
        for adapter in await server.models():
            if adapter.startswith(MARK):
                await server.call("POST", "/v1/unload_lora_adapter", json={"lora_name": adapter})
        server.model = (await server.models())[0]

    def _send_weights(self, name: str) -> None:
        self._each(lambda server: server.name_weights(name + OPEN))
        self._each(lambda server: server.call("POST", "/start_weight_update"))
        for layer in layers(self._policy.scorer.runner):
            self._each(lambda server: self._transfers[server].send(layer))  # noqa: B023 - it is called at once
        self._each(lambda server: server.call("POST", "/finish_weight_update"))
        self._each(lambda server: server.name_weights(name))

    def _send_adapter(self, name: str) -> None:
        """vLLM takes an adapter only as a folder, and keeps what it has read from a path, so each has a new one."""

        def clear() -> None:
            shutil.rmtree(self._adapters, ignore_errors=True)
            self._adapters.mkdir(parents=True, exist_ok=True)

        async def load(server: Server) -> None:
            body = {"lora_name": name, "lora_path": str(self._adapters / name)}
            await server.call("POST", "/v1/load_lora_adapter", json=body)
            server.model = name

        self._on_first(clear)
        self._policy.save_model(self._adapters / name)
        self._each(load)

    async def _resume(self, server: Server) -> None:
        server.changes += 1
        await server.call("POST", "/resume")

    async def _open(self, server: Server) -> None:
        self._failures[server] = 0
        await self._sampler.servers.open(server, self._run)

    def _compare(self, trainer: probe.Logprobs, addresses: Collection[str], *, is_new: bool) -> None:
        async def check(server: Server) -> None:
            if (address := server.address) not in addresses:
                return
            scores, tolerance = probe.Scores(trainer, await server.score(self._probe)), self._tolerance(address)
            if is_new:
                probe.check_model(address, self._met[address].model, self._setup.config.model.name, scores, tolerance)
            first = self._first_scores.setdefault(address, scores)
            probe.check_update(address, self._policy.step, first, scores, tolerance)

        self._each(check)

    def _compare_sampling(self, addresses: Collection[str]) -> None:
        prompt, temperature = self._probe.ids[: probe.PROMPT].tolist(), self._settings.temperature
        banned = self._distribution.banned

        async def sample(server: Server) -> tuple[list[int], list[float]] | None:
            if server.address not in addresses:
                return None
            fields = sampling_fields(self._settings, 0, (), banned) | {"top_k": 0, "top_p": 1.0, "stop": []}
            choice = await server.complete(prompt, max_tokens=probe.SAMPLED, **fields)
            return choice.token_ids, choice.logprobs.token_logprobs

        for address, sampled in self._each(sample).items():
            if sampled:
                branch = Branch.completion(prompt, sampled[0])
                own = {t: probe.score(self._policy.scorer, branch, Distribution(t, banned)) for t in {temperature, 1.0}}
                logprobs, tolerance = np.array(sampled[1], np.float32), self._tolerance(address)
                self._on_first(partial(probe.check_sampling, address, temperature, logprobs, own, tolerance))

    def _tolerance(self, address: str) -> float:
        is_exact = self._met[address].config.dtype == str(self._setup.placement.dtype) == str(torch.float32)
        return probe.EXACT_TOLERANCE if is_exact and not self._setup.config.train.tf32 else probe.ROUNDED_TOLERANCE
