"""One inference server, spoken to by token ids. The routes and their fields are those of vLLM 0.33.0."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, ValidationError

from sapwood.errors import SapwoodError, first_line
from sapwood.trees.tree import Branch

logger = logging.getLogger(__name__)

Shape = TypeVar("Shape", bound=BaseModel)

MARK = "sapwood-"  # starts the name of any weights that a run has sent
FULL, OPEN = "-full", "-open"  # follow in that name if the model's own weights were replaced, and while they are
TO_TRAIN = "Start vLLM with VLLM_SERVER_DEV_MODE=1, or `sapwood serve` with serve.trainable=true"
MISSING_ROUTES = {
    "/v1/models": "Check the address",
    "/v1/load_lora_adapter": (
        "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it can read the run's output"
    ),
}


class ServerError(SapwoodError):
    """A fault of the servers that no retry mends."""


class Unavailable(Exception):
    """A fault of one server that may pass."""


class ModelCard(BaseModel):
    id: str


class ModelList(BaseModel):
    data: list[ModelCard]


class WeightInfo(BaseModel):
    weight_version: str


class ServerConfig(BaseModel):
    dtype: str = Field(validation_alias=AliasPath("vllm_config", "model_config", "dtype"))
    logprobs_mode: str = Field("", validation_alias=AliasPath("vllm_config", "model_config", "logprobs_mode"))
    transfer: str = Field("", validation_alias=AliasPath("vllm_config", "weight_transfer_config", "backend"))


class Logprob(BaseModel):
    logprob: FiniteFloat


class Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class Choice(BaseModel):
    token_ids: list[int]
    logprobs: Logprobs
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


class Completions(BaseModel):
    choices: tuple[Choice]


@dataclass(eq=False)
class Server:
    address: str
    http: httpx.AsyncClient
    patience: float  # the seconds that it has for a question that takes no work
    version: int | None  # of its weights; None while it waits for a trainer's
    model: str = ""  # the name to ask it for
    run: str = ""  # starts the name of its weights, once a trainer has sent any
    changes: int = 0  # of those weights, so far
    fault: str | None = None  # why it is out of reach
    since: float = 0.0  # when that began
    is_retired: bool = False  # it is not looked at again
    load: int = 0  # the completions under way
    _checking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _checked: float = 0.0  # when its weights were last asked about
    _calls: set[asyncio.Task[httpx.Response]] = field(default_factory=set)

    async def call(self, method: str, route: str, **request: Any) -> httpx.Response:
        task = asyncio.create_task(self.http.request(method, self.address + route, **request))
        self._calls.add(task)
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise Unavailable(self.fault or "it was out of reach")
            response = task.result()
        except httpx.RequestError as error:
            raise Unavailable(first_line(error)) from error
        finally:
            task.cancel()  # which closes the connection, and so ends the request on the server
            self._calls.discard(task)
        if not response.is_success:
            raise self._refusal(route, response)
        return response

    async def read(self, shape: type[Shape], method: str, route: str, **request: Any) -> Shape:
        response = await self.call(method, route, **request)
        try:
            return shape.model_validate_json(response.content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ServerError(
                f"The server {self.address} did not answer {route} as vLLM 0.33 does "
                f"({'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}). Use vLLM or `sapwood serve`."
            ) from None

    def _refusal(self, route: str, response: httpx.Response) -> Exception:
        status, said = response.status_code, response.text
        with suppress(ValueError, LookupError, TypeError):
            said = response.json()["error"]["message"]
        said = f"{route} gave {status}: {' '.join(str(said).split())[:400].rstrip('.')}"
        if status == 500 and route == "/v1/load_lora_adapter":  # which is how vLLM refuses one
            return ServerError(f"At the server {self.address}, {said}. It needs a plain LoRA, within --max-lora-rank.")
        # A server that has started again knows neither the adapter, nor the update that was under way.
        if status >= 500 or status in (408, 409, 429) or (status == 404 and route == "/v1/completions"):
            return Unavailable(said)
        remedy = "Check its model and settings against the run's"
        if status in (401, 403):
            remedy = "Set the variable SAPWOOD_API_KEY to its key"
        elif status in (404, 405):
            remedy = MISSING_ROUTES.get(route, TO_TRAIN)
        return ServerError(f"At the server {self.address}, {said}. {remedy}.")

    async def models(self) -> list[str]:
        """The served model's name, and then its adapters'."""
        if not (cards := (await self.read(ModelList, "GET", "/v1/models", timeout=self.patience)).data):
            raise Unavailable("it serves no model")
        return [card.id for card in cards]

    async def config(self) -> ServerConfig:
        return await self.read(ServerConfig, "GET", "/server_info", params={"config_format": "json"})

    async def weights(self) -> str:
        """The name that its weights were given."""
        return (await self.read(WeightInfo, "GET", "/weight_info", timeout=self.patience)).weight_version

    async def name_weights(self, name: str) -> None:
        await self.call("POST", "/update_weight_version", json={"new_version": name})

    async def complete(self, prompt: list[int] | str, **sampling: Any) -> Choice:
        body = {"model": self.model, "prompt": prompt, "logprobs": 0, "return_token_ids": True, **sampling}
        (choice,) = (await self.read(Completions, "POST", "/v1/completions", json=body)).choices
        if len(choice.token_ids) != len(choice.logprobs.token_logprobs):
            raise ServerError(f"The server {self.address} did not give a log-probability for each token. Use vLLM.")
        return choice

    async def score(self, branch: Branch) -> NDArray[np.float32]:
        """The trained tokens' log-probabilities under the model's own distribution."""
        ids = branch.ids.tolist()
        found = (await self.complete(ids, max_tokens=1, temperature=0.0, prompt_logprobs=0)).prompt_logprobs or []
        try:
            return np.array([(found[i] or {})[ids[i]].logprob for i in np.flatnonzero(branch.trained)], np.float32)
        except LookupError:
            raise Unavailable("it gave no log-probabilities for the prompt") from None

    async def look(self) -> None:
        """Finds out whether it can be reached, and still has the weights that it was sent."""
        try:
            names = await self.models()
            await self.check_weights()
        except Unavailable as error:
            self.lose(str(error))
        else:
            self.model, self.fault = self.model or names[0], self.fault if self.is_retired else None

    async def check_weights(self) -> None:
        """A server that has started again samples from the weights in its files, with no other sign."""
        asked = time.perf_counter()
        async with self._checking:
            if not (run := self.run) or self._checked > asked:  # one question serves all who waited for it
                return
            began, name = time.perf_counter(), await self.weights()
            self._checked = began
        if name.startswith(run):
            return
        if name.startswith(MARK):
            raise ServerError(f"Another run has sent its weights to {self.address}. Give each run servers of its own.")
        self.version, self.run, self.changes = None, "", self.changes + 1

    def lose(self, fault: str) -> None:
        if self.fault is None:
            logger.warning("The server %s is left out until it answers: %s.", self.address, fault)
            self.since = time.monotonic()
        self.fault = fault
        for task in self._calls:  # a host that is gone never answers them
            task.cancel()
