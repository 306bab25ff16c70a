"""The routes through which a trainer changes the served weights. They are vLLM's, but tensors come as safetensors."""

import asyncio
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import torch
from fastapi import APIRouter, Body, Request
from safetensors import SafetensorError
from safetensors.torch import load
from starlette.requests import ClientDisconnect

from sapwood.config.adapter import AdapterSettings
from sapwood.errors import SapwoodError, first_line
from sapwood.hub.source import resolve
from sapwood.models.adapters.adapter import is_adapted
from sapwood.models.identity import stored_tensors
from sapwood.models.quantize import is_quantized
from sapwood.serving.model import ModelService
from sapwood.serving.responses import Json
from sapwood.serving.service import Refusal

Text = Annotated[str, Body(embed=True, min_length=1, max_length=4096)]


class Trainable:
    """It holds one adapter at a time, and is then served under that adapter's name alone."""

    def __init__(self, service: ModelService) -> None:
        self._service, self._model, self._name = service, service.scorer.runner.model, service.name
        if any(map(is_adapted, self._model.modules())):
            raise SapwoodError(
                "serve.trainable needs a model with no adapter. Serve the base; the trainer sends its own."
            )
        self._weights = stored_tensors(self._model)
        self._modules = {module: dict(module.named_children()) for module in self._model.modules()}
        self._lock = threading.Lock()
        self._pause: ExitStack | None = None
        self._awaited: set[str] | None = None  # by the update that is under way
        self._version = "default"

    @contextmanager
    def routes(self) -> Iterator[APIRouter]:
        router = APIRouter()
        for route in (self.server_info, self.weight_info):
            router.add_api_route(f"/{route.__name__}", route)
        updating = (
            self.start_weight_update,
            self.update_weights,
            self.finish_weight_update,
            self.update_weight_version,
        )
        for change in (self.pause, self.resume, *updating):
            router.add_api_route(f"/{change.__name__}", change, methods=["POST"])
        for adapting in (self.load_lora_adapter, self.unload_lora_adapter):
            router.add_api_route(f"/v1/{adapting.__name__}", adapting, methods=["POST"])
        try:
            yield router
        finally:
            if self._pause:  # a request that waits for the model would keep the server from ending
                self._pause.close()

    async def server_info(self) -> Json:
        model = {"dtype": str(self._model.dtype)}
        return {"vllm_config": {"model_config": model, "weight_transfer_config": {"backend": "safetensors"}}}

    async def weight_info(self) -> Json:
        return {"weight_version": self._version}

    async def update_weight_version(self, new_version: Text) -> Json:
        self._version = new_version
        return {"success": True, "new_version": new_version}

    def pause(self, mode: Literal["abort", "keep"] = "abort") -> Json:
        """The KV cache is dropped in either mode."""
        with self._lock:
            if self._pause is None:
                self._pause = ExitStack()
                self._pause.enter_context(self._service.sampler.paused())
            if mode == "abort":
                self._service.sampler.cancel_all()
        return {"status": "paused"}

    def resume(self) -> Json:
        with self._lock:
            if self._awaited is not None:
                raise Refusal("The weights are half updated. Send all of them first.", 409)
            if self._pause:
                self._pause.close()
            self._pause = None
        return {"status": "resumed"}

    def start_weight_update(self) -> Json:
        """It starts over if one is under way, since its trainer may have been killed."""
        with self._lock:
            if is_quantized(self._model) or self._service.name != self._name:
                raise Refusal("A model that is quantised, or has an adapter loaded, takes no full weights.")
            if self._pause is None:
                raise Refusal("Weights change only in a pause. Call /pause first.", 409)
            self._awaited = set(self._weights)
        return {"message": "Weight update started"}

    async def update_weights(self, request: Request) -> Json:
        most, content = 4 * sum(weight.numel() + 256 for weight in self._weights.values()), bytearray()
        with suppress(ClientDisconnect):  # what has come is then no safetensors file
            async for chunk in request.stream():
                content += chunk
                if len(content) > most:
                    raise Refusal("The request is larger than the whole of this model in float32.", 413)
        await asyncio.to_thread(self._take, bytes(content))
        return {"message": "Weights updated"}

    def _take(self, content: bytes) -> None:
        try:
            tensors = load(content)
        except (SafetensorError, KeyError) as error:  # the latter for a type that torch lacks
            raise Refusal(f"The body must be a safetensors file: {first_line(error)}.") from None
        with self._lock, torch.no_grad():
            if self._awaited is None:
                raise Refusal("No update is under way. Call /start_weight_update first.", 409)
            for name, tensor in tensors.items():
                if name not in self._weights or tensor.shape != self._weights[name].shape:
                    raise Refusal(f"The served model has no weight {name[:200]} of shape {list(tensor.shape)}.")
            for name, tensor in tensors.items():
                self._weights[name].copy_(tensor)
            self._awaited -= tensors.keys()

    def finish_weight_update(self) -> Json:
        with self._lock:
            if self._awaited is None:
                raise Refusal("No update is under way. Call /start_weight_update first.", 409)
            if missing := sorted(self._awaited):
                raise Refusal(f"The weight update did nothing to {len(missing)} of the weights, such as {missing[0]}.")
            self._awaited = None
        return {"message": "Weight update finished"}

    def load_lora_adapter(self, lora_name: Text, lora_path: Text) -> Json:
        from sapwood.models.adapters.attach import attach  # and so peft, which is slow to import
        from sapwood.models.adapters.config import saved_config

        folder = Path(lora_path).absolute()
        # peft would fall back on a pickle, or on the Hub.
        if not os.path.isfile(folder / "adapter_model.safetensors"):  # noqa: PTH113 - Path's can raise
            raise Refusal(f"{folder} has no adapter_model.safetensors. Give the trainer an output that this host sees.")
        if getattr(saved_config(folder, 1), "init_lora_weights", None) in ("pissa", "olora"):
            raise Refusal("Such an adapter rewrites its base's weights, so it cannot be changed for another.")
        with self._lock, self._service.sampler.paused():
            if lora_name == self._name or self._service.name != self._name:
                raise Refusal(f"This server has '{self._service.name}'. Unload any adapter, and use a new name.")
            try:
                attach(
                    self._model, resolve(self._service.config.model), AdapterSettings(load={"sent": str(folder)}), None
                )
            except BaseException:
                self._detach()
                raise
            self._service.name = lora_name
        return {"message": "Adapter loaded"}

    def unload_lora_adapter(self, lora_name: Text) -> Json:
        with self._lock, self._service.sampler.paused():
            if lora_name == self._name or lora_name != self._service.name:
                raise Refusal(f"No adapter '{lora_name[:200]}' is loaded.", 404)
            self._detach()
        return {"message": "Adapter unloaded"}

    def _detach(self) -> None:
        """peft's own `unload` would keep the adapter's copies of whole modules."""
        for module, children in self._modules.items():
            for name, child in children.items():
                setattr(module, name, child)
        vars(self._model).pop("peft_config", None)
        self._service.name = self._name
