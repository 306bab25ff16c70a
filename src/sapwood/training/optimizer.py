"""Fused AdamW over float32 master weights."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.config.train import TrainSettings
from sapwood.methods.base import Trainee
from sapwood.runtime.device import Placement

MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    """Updates one model.

    A float32 weight is its own master. A bf16 weight hands each pack's gradient to a float32 copy, so
    that neither the sum over packs nor a small update is rounded away, and is cast from it once a step.
    """

    def __init__(self, trainee: Trainee, settings: TrainSettings) -> None:
        model = trainee.scorer.runner.model
        assert settings.learning_rate is not None
        self.peak_rate = trainee.learning_rate or settings.learning_rate
        self._max_norm = settings.max_grad_norm
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._masters = dict(self._weights)
        if rounded := [name for name, weight in self._weights.items() if weight.dtype != torch.float32]:
            # From the files, since these may hold more digits than the weights in use.
            exact = dict(trainee.load(Placement(model.device, torch.float32)).named_parameters())
            for name in rounded:
                self._masters[name] = exact[name]
                self._weights[name].register_post_accumulate_grad_hook(partial(_hand_over, exact[name]))
        masters = self._masters.values()
        groups: list[dict[str, Any]] = [
            {"params": [master for master in masters if master.ndim >= 2]},
            {"params": [master for master in masters if master.ndim < 2], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(
            groups,
            betas=settings.adam_betas,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    @property
    def size(self) -> int:
        return sum(master.numel() for master in self._masters.values())

    def gradient_norm(self) -> float:
        gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        return nn.utils.get_total_norm(gradients).item()

    def step(self, rate_factor: float, norm: float) -> None:
        """Applies the gradient, whose norm is `norm`. A weight that has no gradient stays where it is."""
        assert math.isfinite(norm)
        if self._max_norm is not None and norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(self._masters.values(), self._max_norm, torch.tensor(norm))
        for group in self._adamw.param_groups:
            group["lr"] = self.peak_rate * rate_factor
        self._adamw.step()
        self._cast()

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def release(self) -> None:
        """Ends training: the model takes its master weights, so that saving it loses no digits."""
        self._adamw.state.clear()
        for name, weight in self._weights.items():
            weight.data = self._masters[name].data

    def tensors(self) -> dict[str, Tensor]:
        """The master weights and AdamW's state, as `weight/<name>`, `exp_avg/<name>` and so on."""
        tensors: dict[str, Tensor] = {}
        for name, master in self._masters.items():
            state = {"weight": master.detach(), **self._adamw.state.get(master, {})}
            tensors |= {f"{part}/{name}": tensor.contiguous() for part, tensor in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, master in self._masters.items():
            master.data.copy_(tensors[f"weight/{name}"])
            if f"step/{name}" in tensors:
                state = {part: tensors[f"{part}/{name}"].to(master.device, copy=True) for part in MOMENTS}
                self._adamw.state[master] = state
        self._cast()

    def _cast(self) -> None:
        for name, weight in self._weights.items():
            if weight is not self._masters[name]:
                weight.data.copy_(self._masters[name].data)


def _hand_over(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
