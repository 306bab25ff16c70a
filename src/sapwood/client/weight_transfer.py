"""Sends a model's weights to inference servers, a layer at a time."""

import asyncio
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any, Protocol

from pydantic import BaseModel
from safetensors.torch import save
from torch import Tensor, cuda, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sapwood.distributed.fsdp import whole
from sapwood.engine.runner import ModelRunner
from sapwood.errors import first_line
from sapwood.models.identity import stored_tensors
from sapwood.runtime.threads import in_thread
from sapwood.sampling.server import OPEN, Server, ServerConfig, ServerError, Unavailable

Layer = dict[str, Tensor]


def layers(runner: ModelRunner) -> Iterator[Layer]:
    """Each layer's tensors, and each other tensor alone, in the compute type. Every process must take them all."""
    runner.parallel.release()
    fsdp, tensors = runner.parallel.fsdp, stored_tensors(runner.model)

    def gather(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        return whole(tensor.detach().to(fsdp.dtype if fsdp and is_weight else tensor.dtype)).contiguous()

    for _, names in groupby(tensors, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)):
        yield {name: gather(tensors[name]) for name in names}


class Transfer(Protocol):
    async def send(self, layer: Layer) -> None:
        """Between the server's /start_weight_update and /finish_weight_update."""


async def connect(server: Server, config: ServerConfig, model: PreTrainedModel) -> Transfer:
    if config.transfer == "safetensors":
        return SafetensorsTransfer(server)
    if config.transfer != "nccl":
        raise ServerError(
            f"The server {server.address} takes no full weights. "
            """Start it with --weight-transfer-config '{"backend": "nccl"}', or train with adapter=lora."""
        )
    if not (cuda.is_available() and find_spec("vllm")):
        raise ServerError(
            f"To send full weights to {server.address}, the trainer needs a GPU and the server's release of vLLM. "
            "Install that here, or train with adapter=lora."
        )
    transfer = NCCLTransfer(server, model)
    await transfer.join()
    return transfer


class SafetensorsTransfer:
    """To `sapwood serve`, in the body of a request."""

    def __init__(self, server: Server) -> None:
        self._server = server

    async def send(self, layer: Layer) -> None:
        content, headers = await asyncio.to_thread(save, layer), {"Content-Type": "application/octet-stream"}
        await self._server.call("POST", "/update_weights", content=content, headers=headers)


class WorldSize(BaseModel):
    world_size: int


class NCCLTransfer:
    """To vLLM, whose workers take broadcasts from rank 0 of a group that is theirs and the trainer's alone."""

    _group: Any = None

    def __init__(self, server: Server, model: PreTrainedModel) -> None:
        self._server, self._model, self._device = server, model, model.device

    async def join(self) -> None:
        """By NCCL's own id. vLLM's other way to meet, at a TCP store, passes that id as a pickle."""
        server = self._server
        # vLLM starts no update while one that a killed run began is open. It must not be asked to finish any other,
        # since a call that fails in several workers leaves their answers out of step.
        if (name := await server.weights()).endswith(OPEN):
            await server.name_weights(name.removesuffix(OPEN))
            await server.call("POST", "/finish_weight_update")
        size = 1 + (await server.read(WorldSize, "GET", "/get_world_size")).world_size
        unique_id = await asyncio.to_thread(self._new_id)
        info = {"nccl_unique_id_b64": b64encode(unique_id).decode(), "rank_offset": 1, "world_size": size}
        request = server.call("POST", "/init_weight_transfer_engine", json={"init_info": info | {"packed": False}})
        await self._together(request, partial(self._open_group, unique_id, size))

    async def send(self, layer: Layer) -> None:
        # vLLM reads the names of a checkpoint, where transformers may have renamed weights or fused experts.
        layer = await asyncio.to_thread(revert_weight_conversion, self._model, layer)
        info = {
            "names": list(layer),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in layer.values()],
            "shapes": [list(tensor.shape) for tensor in layer.values()],
        }
        request = self._server.call("POST", "/update_weights", json={"update_info": info})
        await self._together(request, partial(self._broadcast, layer))

    async def _together(self, request: Awaitable[object], collective: Callable[[], None]) -> None:
        """Each side waits for the other. NCCL never gives up, so it is the request that tells of a server's failure."""
        both = asyncio.ensure_future(request), asyncio.wrap_future(in_thread(collective))
        try:
            await asyncio.gather(*both)
        except BaseException as error:
            for each in both:
                each.cancel()
            if self._group:
                in_thread(self._group.destroy)
            if isinstance(error, RuntimeError):
                raise Unavailable(f"NCCL failed: {first_line(error)}") from error
            raise

    def _new_id(self) -> bytes:
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

        return bytes(NCCLLibrary().ncclGetUniqueId().internal)

    def _open_group(self, unique_id: bytes, size: int) -> None:
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        self._group = uid_init_process_group(unique_id, 0, size, self._device)

    def _broadcast(self, layer: Layer) -> None:
        """On a stream of its own, so that a server which has gone holds up no other."""
        tensors = [tensor.to(self._device).contiguous() for tensor in layer.values()]
        with cuda.device(self._device):
            stream = cuda.Stream()
            stream.wait_stream(cuda.default_stream())
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=stream)
            stream.synchronize()
