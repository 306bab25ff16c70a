"""`sapwood serve`."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
from fastapi import APIRouter

from sapwood.config.serve import ServeConfig, api_key
from sapwood.data.prepare import load_renderer
from sapwood.engine.setup import make_scorer
from sapwood.models.load import load_language_model
from sapwood.runtime.device import place
from sapwood.runtime.heap import tune_allocator
from sapwood.sampling.completions import Request
from sapwood.serving import completions
from sapwood.serving.app import bind, create_app, running
from sapwood.serving.model import ModelService
from sapwood.serving.trainable import Trainable


def serve(config: ServeConfig, note: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM."""
    with bind(config.serve.host, config.serve.port) as bound:  # a port that is taken is found before the weights load
        service = load_service(config)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), serving(service, bound) as url:
            note(f"Serving {service.name} at {url}/v1. Stop with Ctrl-C.")
            threading.Event().wait()


def load_service(config: ServeConfig) -> ModelService:
    renderer, placement = load_renderer(config.model, config.data), place(config.model)
    if placement.device.type == "cpu" and config.model.precision == "auto" and not config.serve.trainable:
        # In bf16, rounding that depends on the other requests changes many completions. A trainer's server keeps it.
        placement = replace(placement, dtype=torch.float32)
    tune_allocator(placement.device)
    model = load_language_model(config.model, placement, config.adapter)
    service = ModelService(make_scorer(model, config), renderer, config)
    # The first token runs the sampler's self-check, so a model that cannot sample stops the command here.
    one_token = config.rollout.model_copy(update={"max_new_tokens": 1})
    service.sampler.sample([Request(np.array(renderer.stop_ids[:1], dtype=np.int32), [None], settings=one_token)])
    return service


@contextmanager
def serving(service: ModelService, bound: socket.socket) -> Iterator[str]:
    """Answers on `bound` within the block, and gives the URL."""
    settings = service.config.serve
    training = Trainable(service).routes() if settings.trainable else nullcontext(APIRouter())
    with service.sampler.serving(), service.scoring, training as router:
        routers = [completions.router, router]
        app = create_app(lambda _: service, routers, max_bytes=settings.max_request_bytes, key=api_key())
        with running(app, bound) as url, closing(service):
            yield url
