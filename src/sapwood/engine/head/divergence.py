"""The divergence between a student's and a teacher's whole distributions, with its gradient written out.

With q the student's probabilities, p the teacher's and m = β·p + (1 − β)·q (GKD, arXiv 2306.13649):

    forward_kl   KL(p‖q)                         ∂logits = q − p
    reverse_kl   KL(q‖p)                         ∂logits = q·(log q − log p − KL(q‖p))
    jsd          β·KL(p‖m) + (1 − β)·KL(q‖m)     ∂logits = (1 − β)·q·(log q − log m − KL(q‖m))

The loss is linear in the divergences, so its gradient at each is known beforehand. Each head then makes its logits
once, and the forward pass does all the work of the backward pass.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sapwood.engine.gradients import running_sum
from sapwood.engine.head.fused import check_stated, rows_in_piece, subtract_matmul
from sapwood.engine.head.lm_head import LMHead
from sapwood.runtime.meter import FLOPS


@dataclass(frozen=True)
class Divergence:
    kind: Literal["forward_kl", "reverse_kl", "jsd"]
    beta: float = 0.5  # the teacher's share in the mixture of `jsd`
    temperature: float = 1.0  # of both distributions

    def __call__(self, logq: Tensor, logp: Tensor) -> tuple[Tensor, Tensor]:
        """It overwrites both [positions, vocabulary], and gives the values and their gradient at the logits of q."""
        if self.kind == "forward_kl":
            p = logp.exp()
            return logp.sub_(logq).mul_(p).sum(-1), logq.exp_().sub_(p)
        q = logq.exp()
        if self.kind == "reverse_kl":
            return _kl_with_gradient(q, logq.sub_(logp))
        p = logp.exp()
        logm = torch.lerp(q, p, self.beta).clamp_(min=torch.finfo(q.dtype).tiny).log_()
        own, gradient = _kl_with_gradient(q, logq.sub_(logm))
        return torch.lerp(own, logp.sub_(logm).mul_(p).sum(-1), self.beta), gradient.mul_(1 - self.beta)


def _kl_with_gradient(q: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    kl = log_ratio.mul_(q).sum(-1)
    return kl, log_ratio.addcmul_(q, kl[:, None], value=-1)


@dataclass(frozen=True)
class Heads:
    """Two heads side by side. Where one has more rows, they are padding, and neither distribution includes them."""

    student: LMHead
    teacher: LMHead
    divergence: Divergence
    chunk_size: int

    def __call__(self, states: Tensor, targets: Tensor, grad_output: Tensor) -> Tensor:
        """The divergence at each position, from the student's `states` and the teacher's `targets`.

        `grad_output` [positions] promises the gradient that one backward pass will bring to the result.
        """
        FLOPS.total += self.student.size.flops(len(states))
        with torch.no_grad():
            FLOPS.total += self.teacher.size.flops(len(states))
        if torch.is_grad_enabled():
            layer = self.student.linear
            states = states if states.requires_grad else states.detach().requires_grad_()  # only the head is trained
            return _Compare.apply(states, None if layer is None else layer.weight, self, targets, grad_output)
        pairs = zip(states.split(self.chunk_size), targets.split(self.chunk_size), strict=True)
        return torch.cat([self.compare(self.student.project(own), other) for own, other in pairs])

    def compare(self, outputs: Tensor, targets: Tensor, grad_output: Tensor | None = None) -> Tensor:
        """A chunk's divergences. With `grad_output`, the student's `outputs` are overwritten with their gradient."""
        student, temperature, values = self.student, self.divergence.temperature, []
        others = self.teacher.project(targets)
        shared, size = min(outputs.shape[1], others.shape[1]), rows_in_piece(outputs)
        for start in range(0, len(outputs), size):
            piece = slice(start, start + size)
            own, other = student.logits(outputs[piece, :shared]), self.teacher.logits(others[piece, :shared])
            logq, logp = ((each if temperature == 1.0 else each / temperature).log_softmax(-1) for each in (own, other))
            value, gradient = self.divergence(logq, logp)
            values.append(value)
            if grad_output is not None:
                if student.softcap:
                    gradient.mul_(1 - (own / student.softcap).square_())
                outputs[piece, :shared] = gradient.mul_(grad_output[piece, None] * (student.scale / temperature))
                outputs[piece, shared:] = 0
        return torch.cat(values) if values else outputs.new_zeros(0, dtype=torch.float32)


class _Compare(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, heads: Heads, targets: Tensor, grad_output: Tensor
    ) -> Tensor:
        """`weight` is that of a plain linear head. Any other head has a backward pass of its own for each chunk."""
        total = fresh = None
        if weight is not None and weight.requires_grad and (total := running_sum(weight)) is None:
            total = fresh = torch.zeros_like(weight, dtype=torch.float32)
        values, of_states = [], []
        chunks = (each.split(heads.chunk_size) for each in (states.detach(), targets, grad_output))
        for own, other, stated in zip(*chunks, strict=True):
            if weight is None:
                with torch.enable_grad():
                    outputs = heads.student.project(own := own.detach().requires_grad_())
                values.append(heads.compare(gradient := outputs.clone(), other, stated))
                outputs.backward(gradient)
                of_states.append(own.grad)
                del outputs
            else:
                values.append(heads.compare(gradient := own @ weight.T, other, stated))
                of_states.append(gradient @ weight)
                if total is not None:
                    subtract_matmul(total, gradient, -own)
            del gradient  # before the next chunk's are made
        ctx.save_for_backward(torch.cat(of_states), fresh, grad_output)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_states, of_weight, grad_output = ctx.saved_tensors
        check_stated(gradients[0], grad_output)
        return of_states, of_weight, None, None, None
