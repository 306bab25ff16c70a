"""AdamW in its fused, 8-bit and paged forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sapwood.config.train import TrainSettings
from sapwood.errors import SapwoodError, require
from sapwood.runtime.device import Placement


def check_optimizer(settings: TrainSettings, placement: Placement) -> None:
    if settings.optimizer.startswith("paged") and placement.device.type != "cuda":
        raise SapwoodError(f"train.optimizer={settings.optimizer} needs a CUDA device. Use adamw_8bit or adamw here.")
    if settings.optimizer != "adamw":
        require("bitsandbytes", "bitsandbytes", f"train.optimizer={settings.optimizer}")


def make_adamw(weights: Sequence[Tensor], settings: TrainSettings, *, eight_bit: bool) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim >= 2]},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    options: dict[str, Any] = {"betas": settings.adam_betas, "eps": settings.adam_epsilon}
    options["weight_decay"] = settings.weight_decay
    paged = settings.optimizer.startswith("paged")
    if not (eight_bit or paged):
        return torch.optim.AdamW(groups, fused=True, **options)
    from bitsandbytes import optim

    return (optim.AdamW8bit if eight_bit else optim.AdamW32bit)(groups, is_paged=paged, **options)


def take_step(adamw: torch.optim.Optimizer, rate: float, divisor: float | None) -> None:
    """Steps at `rate`, once the gradients are divided by `divisor`. The fused kernel does both in one pass."""
    is_fused = adamw.defaults.get("fused")
    for group in adamw.param_groups:
        group["lr"] = rate
        for weight in group["params"] if divisor and not is_fused else ():
            if weight.grad is not None:
                weight.grad.div_(divisor)
    if is_fused:
        vars(adamw)["grad_scale"] = torch.tensor(divisor, dtype=torch.float32) if divisor else None
    adamw.step()


def restore_state(adamw: torch.optim.Optimizer, weight: Tensor, saved: dict[str, Tensor]) -> None:
    eight_bit = "8bit" in type(adamw).__name__ and weight.numel() >= adamw.args.min_8bit_size  # type: ignore[attr-defined]
    if hasattr(adamw, "init_state") != ("state1" in saved) or eight_bit != ("qmap1" in saved):
        raise SapwoodError("it holds the state of another optimiser. Set train.optimizer as that run had it.")
    if not hasattr(adamw, "init_state"):
        adamw.state[weight] = {part: tensor.to(weight.device, copy=True) for part, tensor in saved.items()}
        return
    # bitsandbytes allocates its own state, which may be in paged memory.
    index = int(weight.ndim < 2)
    group = adamw.param_groups[index]
    adamw.init_state(group, weight, index, next(i for i, other in enumerate(group["params"]) if other is weight))
    state = adamw.state[weight]
    for part, tensor in saved.items():
        state[part] = state[part].copy_(tensor) if torch.is_tensor(state[part]) else tensor.item()
