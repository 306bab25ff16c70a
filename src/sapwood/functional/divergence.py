"""KL estimators, the adaptive KL coefficient, and entropy."""

import math
from typing import Literal

from torch import Tensor

from sapwood.functional.checks import one_of, positive, same_shape


def kl(
    logp: Tensor,
    ref_logp: Tensor,
    *,
    kind: Literal["k1", "abs", "k2", "k3", "weighted"],
    clamp: float | None = 10.0,
) -> Tensor:
    """An estimate of KL(policy ‖ reference) per token, in the shape of `logp`.

    With d = logp − ref_logp: `k1` is d, `abs` is |d|, `k2` is d²/2, `weighted` is exp(logp)·d, and `k3` is
    e⁻ᵈ + d − 1, capped at `clamp` unless that is None. See Schulman, "Approximating KL Divergence" (2020).
    """
    one_of("kind", kind, "k1", "abs", "k2", "k3", "weighted")
    same_shape(logp=logp, ref_logp=ref_logp)
    difference = logp - ref_logp
    if kind == "k1":
        return difference
    if kind == "abs":
        return difference.abs()
    if kind == "k2":
        return 0.5 * difference.square()
    if kind == "weighted":
        return _weighted_by_probability(difference, logp)
    if clamp is None:
        return (-difference).expm1() + difference
    positive(clamp=clamp)
    # Below this bound the estimate is over the cap anyway, and an overflow would make the gradient NaN.
    difference = difference.clamp(min=-math.log1p(clamp) - 2)
    return ((-difference).expm1() + difference).clamp(max=clamp)


def entropy(logits: Tensor) -> Tensor:
    """The entropy of the softmax, `[..., vocabulary]` to `[...]`. A logit of −inf bans its token."""
    logp = logits.log_softmax(-1)
    return -_weighted_by_probability(logp, logp).sum(-1)


def adapt_kl_coefficient(coefficient: float, kl: float, *, target: float, horizon: float, steps: float) -> float:
    """coefficient·(1 + clip(kl/target − 1, ±0.2)·steps/horizon); arXiv 1909.08593."""
    positive(target=target, horizon=horizon)
    error = min(max(kl / target - 1, -0.2), 0.2)  # in this order of arguments, min and max pass a NaN on
    return coefficient * (1 + error * steps / horizon)


def _weighted_by_probability(values: Tensor, logp: Tensor) -> Tensor:
    """exp(logp)·values, where an impossible token gives 0 in place of 0·inf."""
    return logp.exp() * values.masked_fill(logp.isneginf(), 0)
