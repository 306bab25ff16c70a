"""Importance sampling, for the gap between the policy that sampled a rollout and the one that trains on it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.client.client import TrainingClient
from sapwood.client.passes import LossTerm
from sapwood.config.off_policy import Correction
from sapwood.engine.scorer import ForwardOutput
from sapwood.methods.rl.rollouts import Rollout

LARGEST_LOG_RATIO = 30.0  # a whole rollout's would overflow


class ImportanceWeights:
    """The ratio π_old / π_sampler of each token, or of its whole rollout, truncated or masked outside `bounds`.

    π_old is the trainer before the batch's first update, so the weights have no gradient, and PPO's ratio still starts
    at 1. Token tensors are [rollouts, tokens]. A rollout with no log-probabilities of its sampler's has a ratio of 1.
    """

    def __init__(
        self, rollouts: Sequence[Rollout], like: Tensor, correction: Correction | None, bounds: tuple[float, float]
    ) -> None:
        self._correction, (self._low, self._high) = correction, bounds
        self.is_by_sequence = correction in ("sequence_truncate", "sequence_mask")
        sampled = torch.full(like.shape, torch.nan)
        for row, rollout in zip(sampled, rollouts, strict=True):
            row[: len(rollout.sampled_logp or ())] = torch.tensor(rollout.sampled_logp or ())
        self._sampled, self._ratios = sampled.to(like.device), torch.zeros_like(like)
        self.count = int((~sampled.isnan()).sum())  # the tokens whose sampler is known

    def gaps(self, output: ForwardOutput, old_logp: Tensor) -> Tensor:
        """log π_old − log π_sampler."""
        sampled = output.select(self._sampled)
        return (old_logp - sampled).masked_fill(sampled.isnan(), 0)

    def __call__(self, output: ForwardOutput, gaps: Tensor) -> Tensor:
        if self._correction is None:
            return torch.ones_like(gaps)
        if self.is_by_sequence:
            gaps = gaps.sum(1, keepdim=True).expand_as(gaps)
        ratios = gaps.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()
        output.store(self._ratios, ratios)
        if self._correction == "none":
            return torch.ones_like(ratios)
        truncated = ratios.clamp(self._low, self._high)
        return truncated if self._correction.endswith("truncate") else ratios * (ratios == truncated)

    def figures(self, policy: TrainingClient) -> dict[str, LossTerm]:
        """Over the tokens of all the processes, once the pass has run."""
        if self._correction is None or not self.count:
            return {}
        own = self._ratios[(self._ratios > 0) & ~self._sampled.isnan()].double()
        outside = ((own < self._low) | (own > self._high)).sum()
        parts = (own.sum(), own.square().sum(), outside, own.min(), own.max()) if len(own) else ()
        # As keys, the equal figures of processes that share a pack count once.
        shares = [share for share in policy.union({(len(own), *map(float, parts)): None}) if share[0]]
        if not shares:  # the trainer's were not finite
            return {}
        count, total, squares, corrected, lowest, highest = zip(*shares, strict=True)
        figures = {
            "importance_ratio_min": LossTerm(min(lowest), 1),
            "importance_ratio_max": LossTerm(max(highest), 1),
            "effective_sample_size": LossTerm(math.fsum(total) ** 2 / math.fsum(squares), sum(count)),
        }
        return figures | (
            {} if self._correction == "none" else {"corrected_fraction": LossTerm(sum(corrected), sum(count))}
        )
