"""Updates a model through float32 master weights."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn

from sapwood.config.train import TrainSettings
from sapwood.methods.base import Trainee
from sapwood.runtime.device import Placement
from sapwood.training.adamw import make_adamw, restore_state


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
        rounded = [name for name, weight in self._weights.items() if weight.dtype != torch.float32]
        # A full model's masters come from its files, which may hold more digits than the weights in use.
        source = trainee.reload(Placement(model.device, torch.float32)) if rounded and not trainee.adapter else model
        for name in rounded:
            self._masters[name] = source.get_parameter(name).detach().float()
            self._weights[name].register_post_accumulate_grad_hook(partial(_hand_over, self._masters[name]))
        # The rows of rare tokens have tiny moments beside common ones, which 8 bits would round to nothing.
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        embeddings = {id(weight) for table in tables for weight in table.parameters()}
        small = {n for n, w in self._weights.items() if settings.optimizer.endswith("8bit") and id(w) not in embeddings}
        self._adamws: dict[torch.optim.Optimizer, list[str]] = {}
        for eight_bit in (False, True):
            if names := [name for name in self._masters if (name in small) == eight_bit]:
                self._adamws[make_adamw([self._masters[name] for name in names], settings, eight_bit=eight_bit)] = names
        self.adalora = trainee.adapter.adalora if trainee.adapter else None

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
        for adamw in self._adamws:
            for group in adamw.param_groups:
                group["lr"] = self.peak_rate * rate_factor
            adamw.step()
        self._cast()

    @property
    def has_gradient(self) -> bool:
        return any(master.grad is not None for master in self._masters.values())

    def zero_grad(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def release(self) -> None:
        """Ends training: the model takes its master weights, so that saving it loses no digits."""
        self._adamws.clear()
        for name, weight in self._weights.items():
            weight.data = self._masters[name].data

    def tensors(self) -> dict[str, Tensor]:
        """The master weights and AdamW's state, as `weight/<name>`, `exp_avg/<name>` and so on."""
        tensors = self.adalora.tensors() if self.adalora else {}
        for adamw, names in self._adamws.items():
            for name in names:
                state = {"weight": self._masters[name].detach(), **adamw.state.get(self._masters[name], {})}
                for part, value in state.items():
                    tensor = torch.as_tensor(value).contiguous()
                    # bitsandbytes shares its code books among weights, and safetensors refuses shared memory.
                    tensors[f"{part}/{name}"] = tensor.clone() if part.startswith("qmap") else tensor
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            saved[name][part] = tensor
        for adamw, names in self._adamws.items():
            for name in names:
                self._masters[name].data.copy_(saved[name].pop("weight"))
                if saved[name]:
                    restore_state(adamw, self._masters[name], saved[name])
        if self.adalora:
            self.adalora.restore(tensors)
        self._cast()

    def _cast(self) -> None:
        for name, weight in self._weights.items():
            if weight is not self._masters[name]:
                weight.data.copy_(self._masters[name].data)


def _hand_over(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
