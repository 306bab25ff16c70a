"""Log-probabilities of targets under a plain linear head, with the gradient written out.

Take a position with state x and probabilities p, whose targets t have the gradients gₜ, which sum to G. With
cₜ = gₜ − pₜ·G, and `others` as p with the targets' own entries set to zero:

    ∂x = Σₜ cₜ·W[t] − G·(others @ W)        ∂W[t] += cₜ·x        ∂W −= othersᵀ·(G·x)

`others @ W` needs no g, so the forward pass forms it. Only the last term needs the logits a second time. It is formed
in the forward pass too where g is known by then, and a frozen head does without it. The targets stand apart so that
1 − pₜ keeps its digits in bf16.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.gradients import destination, running_sum

# The numbers in a temporary. On a CPU it stays in the cache, and on a GPU it is large enough for few launches.
PIECE = {"cpu": 1 << 20, "cuda": 1 << 25}


@dataclass(frozen=True)
class Chunk:
    positions: slice  # among the states
    targets: slice  # among the targets, which are in order of position


@dataclass(frozen=True)
class Reading:
    """What to read. No two targets have both the same position and the same token."""

    sources: Tensor  # [targets], positions
    tokens: Tensor  # [targets]
    chunks: Sequence[Chunk]
    factor: float  # on the logits
    banned: dict[int, float]  # tokens, each with its constant logit before `factor`
    grad_output: Tensor | None  # [targets], the loss's gradient at each, where that is known beforehand

    def others(self, chunk: Chunk, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A chunk's `others` [positions, vocabulary] in the weight's type, and its targets' log-probabilities."""
        logits = states[chunk.positions] @ weight.T
        for token, logit in self.banned.items():
            logits[:, token] = logit
        rows, columns = self.sources[chunk.targets] - chunk.positions.start, self.tokens[chunk.targets]
        own, tops, peaks = logits[rows, columns].float() * self.factor, [], []
        for part in logits.split(rows_in_piece(logits)):
            exact = part.float() if self.factor == 1.0 else part.float().mul_(self.factor)
            tops.append(exact.amax(-1))
            peaks.append(torch.softmax(exact, -1, out=exact).amax(-1))
            part.copy_(exact)
        logits.index_put_((rows, columns), logits.new_zeros(()))
        return logits, own - torch.cat(tops)[rows] + torch.cat(peaks).log()[rows]

    def sums(self, gradient: Tensor, states: Tensor) -> Tensor:
        """G, with `factor` in it: [positions, 1]."""
        return gradient.new_zeros(len(states)).index_add_(0, self.sources, gradient, alpha=self.factor)[:, None]


def read_fused(states: Tensor, weight: Tensor, reading: Reading) -> Tensor:
    """[targets], in float32."""
    if torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad):
        return _Read.apply(states, weight, reading)
    with torch.no_grad():
        return torch.cat([reading.others(chunk, states, weight)[1] for chunk in reading.chunks])


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, reading: Reading) -> Tensor:
        total = running_sum(weight) if weight.requires_grad and reading.grad_output is not None else None
        scaled = None if reading.grad_output is None else states * reading.sums(reading.grad_output, states)
        logps, expected, kept = [], torch.empty_like(states), None
        for chunk in reading.chunks:
            others, logp = reading.others(chunk, states, weight)
            logps.append(logp)
            expected[chunk.positions] = others @ weight
            if total is not None and scaled is not None:
                subtract_matmul(total, others, scaled[chunk.positions])
            elif weight.requires_grad and chunk is reading.chunks[-1]:
                kept = others
            del others  # before the next chunk's are made
        logp = torch.cat(logps)
        ctx.reading, ctx.is_formed = reading, total is not None
        ctx.save_for_backward(states, weight, logp, expected, kept)
        return logp

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (gradient,), (states, weight, logp, expected, kept) = gradients, ctx.saved_tensors
        reading: Reading = ctx.reading
        sums = reading.sums(gradient, states)
        own = (gradient * reading.factor - logp.exp() * sums[reading.sources, 0])[:, None]
        for token in reading.banned:
            own.masked_fill_(reading.tokens[:, None] == token, 0)
        of_states = (expected * -sums).index_add_(0, reading.sources, own * weight[reading.tokens])
        if ctx.is_formed and reading.grad_output is not None:
            check_stated(gradient, reading.grad_output)
        total, of_weight = destination(weight, ctx.next_functions[1][0]) if ctx.needs_input_grad[1] else (None, None)
        if total is not None:
            total.index_add_(0, reading.tokens, own * states[reading.sources])
            for chunk in () if ctx.is_formed else reversed(reading.chunks):
                others = kept if chunk is reading.chunks[-1] else reading.others(chunk, states, weight)[0]
                subtract_matmul(total, others, states[chunk.positions] * sums[chunk.positions])
                del others
        return of_states, of_weight, None


def check_stated(gradient: Tensor, stated: Tensor) -> None:
    # A non-finite gradient skips the step, whatever was formed.
    as_told = torch.isclose(gradient, stated, atol=0, rtol=1e-4) | ~gradient.isfinite()
    torch._assert_async(as_told.all(), "the loss does not have the grad_output that its method stated")


def subtract_matmul(total: Tensor, others: Tensor, scaled: Tensor) -> None:
    """`total -= others.T @ scaled`, a few rows at a time."""
    size, scaled = rows_in_piece(total), scaled.to(others.dtype)
    for rows, columns in zip(total.split(size), others.split(size, 1), strict=True):
        rows.sub_(columns.T @ scaled)


def rows_in_piece(matrix: Tensor) -> int:
    return max(1, PIECE[matrix.device.type] // matrix.shape[1])
