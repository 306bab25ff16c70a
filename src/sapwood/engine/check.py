"""The self-check: at load, a small pack is scored both ways, and a mismatch selects the plain path."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from sapwood.engine.runner import Runner
from sapwood.engine.seam import IMPLEMENTATION, Unsupported
from sapwood.errors import SapwoodError, first_line
from sapwood.trees.tree import Branch

logger = logging.getLogger(__name__)

# The error allowed between two ways of computing a result, relative to its size. Rounding stays well under it.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 8e-2}


def make_runner(model: PreTrainedModel, *, packing: bool = True) -> Runner:
    """The fastest way to run `model` that gives the model's own results."""
    probe = _probe(model)
    original = model.config._attn_implementation
    own = Runner(model, packed=False, separate_head=not model.can_generate(), own_implementation=original)
    with torch.no_grad():
        expected = _outputs(own, probe)
    if not expected.isfinite().all():
        raise SapwoodError(f"The model {model.name_or_path} gives NaN or infinite outputs. Check its weights.")
    runner = replace(own, separate_head=True)
    if reason := _fault(lambda: _compare(runner, probe, expected)):
        logger.warning("Using the model's own full logits, which needs more memory: its head is unusual (%s).", reason)
        runner = own
    if not packing:
        return runner
    packed = replace(runner, packed=True)
    if reason := _fault(lambda: _try_packs(packed, probe, expected)):
        logger.warning("Taking the plain, slower path, because this model cannot run on packs: %s.", reason)
        model.set_attn_implementation(original)
        return runner
    return packed


def _fault(check: Callable[[], None]) -> str | None:
    try:
        check()
    except Unsupported as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # model code that meets an argument it does not expect can raise anything
        return f"its code raised {type(error).__name__}: {first_line(error)}"
    return None


def _probe(model: PreTrainedModel) -> list[Branch]:
    """A tree of two branches, and after it a tree of one."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = np.sort(np.random.default_rng(0).choice(np.arange(vocabulary // 8, vocabulary // 2), 18))
    return [
        Branch.reply(ids[:4], ids[4:9]),
        Branch.reply(ids[:4], ids[9:13]),
        Branch.reply(ids[13:15], ids[15:]),
    ]


def _outputs(runner: Runner, branches: list[Branch]) -> Tensor:
    """At every token of every branch, the logits; or for a classifier, the backbone's states."""
    states = runner(branches)
    values = states.values[np.concatenate(states.paths)]
    return runner.head(values) if runner.model.can_generate() else values.float()


@torch.no_grad()
def _compare(runner: Runner, probe: list[Branch], expected: Tensor) -> None:
    errors = (_outputs(runner, probe) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    # In bf16 a near tie between two experts can flip, which moves a few tokens a long way.
    error = errors.max() if runner.model.dtype == torch.float32 else errors.quantile(0.75)
    if not error <= TOLERANCE[runner.model.dtype]:
        raise Unsupported(f"its outputs differ from a plain forward pass by {error:.2%}")


def _try_packs(runner: Runner, probe: list[Branch], expected: Tensor) -> None:
    if getattr(runner.model.config.get_text_config(), "attn_temperature_tuning", False):
        # This starts thousands of tokens into a row, where no small probe reaches.
        raise Unsupported("it scales attention by a token's place in the row, not by its position id")
    runner.model.set_attn_implementation(IMPLEMENTATION)
    _check_isolation(runner, probe)
    _compare(runner, probe, expected)


@torch.enable_grad()
def _check_isolation(runner: Runner, probe: list[Branch]) -> None:
    """A branch's gradient at tokens outside it is exactly zero, so even a leak below the rounding noise shows."""
    inputs: list[Tensor] = []

    def watch(module: object, arguments: object, embeddings: Tensor) -> Tensor:
        inputs.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + inputs[-1]

    with runner.model.get_input_embeddings().register_forward_hook(watch):
        states = runner(probe)
    last = max(states.paths, key=lambda path: path[-1])
    values = states.values[last].float()
    direction = torch.arange(values.shape[-1], device=values.device).cos()
    (gradient,) = torch.autograd.grad((values * direction).sum(), inputs[0])
    outside = np.setdiff1d(np.arange(len(states.values)), last)
    if gradient[0, outside].any():
        raise Unsupported("a recurrent, convolutional or linear-attention layer carries one example into the next")
