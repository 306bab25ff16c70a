"""The RL algorithms: an advantage and a loss at each token, [completions, tokens], and a line in `ALGORITHMS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sapwood import functional
from sapwood.config.methods import (
    ClippedSettings,
    DiscountedSettings,
    GRPOSettings,
    OPMDSettings,
    PairwiseOPMDSettings,
    PolicyGradientSettings,
    PPOSettings,
    VLPOSettings,
)
from sapwood.methods.own import Advantages, TokenLoss
from sapwood.methods.rl.rollouts import RolloutBatch

LARGEST_LOG_RATIO = 10.0  # where slots are trained, since a latent's log-probability has no floor

# A loss takes the log-probabilities, the old policy's, the advantages, the mask and the method's settings. It gives
# each token's loss and, if it clips, the tokens whose gradient the clip removed.
Loss = Callable[[Tensor, Tensor, Tensor, Tensor, Any], tuple[Tensor, Tensor | None]]


def grpo(rollouts: RolloutBatch, values: Tensor, settings: GRPOSettings) -> Tensor:
    return functional.grpo_advantages(rollouts.scores, rollouts.groups, std=settings.std)[:, None] * rollouts.mask


def rloo(rollouts: RolloutBatch, values: Tensor, settings: Any) -> Tensor:
    return functional.rloo_advantages(rollouts.scores, rollouts.groups)[:, None] * rollouts.mask


def opmd(rollouts: RolloutBatch, values: Tensor, settings: OPMDSettings) -> Tensor:
    options = settings.model_dump(include={"baseline", "tau"})
    return functional.opmd_advantages(rollouts.scores, rollouts.groups, **options)[:, None] * rollouts.mask


def centred(rollouts: RolloutBatch, values: Tensor, settings: Any) -> Tensor:
    """Of the scores as the rewards gave them, before any KL is taken off, as in Trinity-RFT."""
    scores = rollouts.scores.new_tensor([completion.score for completion in rollouts.completions])
    return functional.grpo_advantages(scores, rollouts.groups, std="none")[:, None] * rollouts.mask


def remax(rollouts: RolloutBatch, values: Tensor, settings: Any) -> Tensor:
    return functional.remax_advantages(rollouts.rewards, rollouts.baselines, rollouts.mask)


def reinforce_pp(rollouts: RolloutBatch, values: Tensor, settings: DiscountedSettings) -> Tensor:
    returns = functional.discounted_returns(rollouts.rewards, rollouts.mask, gamma=settings.gamma)
    return functional.whiten(returns, rollouts.mask)


def ppo(rollouts: RolloutBatch, values: Tensor, settings: PPOSettings) -> Tensor:
    advantages, _ = functional.gae(rollouts.rewards, values, rollouts.mask, gamma=settings.gamma, lam=settings.lam)
    return functional.whiten(advantages, rollouts.mask)


def clipped_loss(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, settings: ClippedSettings
) -> tuple[Tensor, Tensor]:
    return _clipped(logp, _ratio_base(logp, old_logp, mask, settings), advantages, settings)


def dual_clipped_loss(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, settings: VLPOSettings
) -> tuple[Tensor, Tensor]:
    """With a cap on the ratio where the advantage is negative (arXiv 1912.09729)."""
    old_logp = within_reach(logp, _ratio_base(logp, old_logp, mask, settings))
    loss, clipped = _clipped(logp, old_logp, advantages, settings)
    capped = ((logp - old_logp).exp() > settings.dual_clip) & (advantages < 0)
    return torch.where(capped, -settings.dual_clip * advantages, loss), clipped | capped


def opmd_loss(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, settings: OPMDSettings
) -> tuple[Tensor, None]:
    return functional.opmd_loss(logp, advantages, tau=settings.tau), None


def pairwise_opmd_loss(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, settings: PairwiseOPMDSettings
) -> tuple[Tensor, None]:
    """`functional.pairwise_opmd_loss` in a form that holds when a group is split across packs.

    The scores were centred over whole groups. They sum to zero in each, so the gradient that would flow
    through the group's mean cancels, and each completion's term needs no other completion.
    """
    total = torch.where(mask, logp, 0).sum(1, keepdim=True)
    residuals = advantages[:, :1] - settings.tau * (total - total.detach())
    return residuals.square() / max(1.0, settings.tau) * mask / mask.sum(1, keepdim=True), None


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[RolloutBatch, Tensor, Any], Tensor]  # its second argument is the critic's values, or zeros
    loss: Loss = clipped_loss
    compares_groups: bool = False  # a completion that is alone in its group teaches nothing
    per_token: bool = False  # whether it can tell a reward at one token from a reward at another
    greedy_baseline: bool = False
    has_critic: bool = False
    trains_slots: bool = False  # a completion's latents are actions too
    needs_advantage: bool = True  # without one, a completion's loss has no gradient, and need not run
    needs_whole: bool = False  # its loss at a token reads the others, so an episode cannot be split among packs


ALGORITHMS = {
    "grpo": Algorithm(grpo, compares_groups=True),
    "vlpo": Algorithm(grpo, dual_clipped_loss, compares_groups=True, trains_slots=True),
    "rloo": Algorithm(rloo, compares_groups=True),
    "opmd": Algorithm(opmd, opmd_loss, compares_groups=True),
    "pairwise_opmd": Algorithm(centred, pairwise_opmd_loss, compares_groups=True, needs_whole=True),
    "remax": Algorithm(remax, per_token=True, greedy_baseline=True),
    "reinforce_pp": Algorithm(reinforce_pp, per_token=True),
    "ppo": Algorithm(ppo, per_token=True, has_critic=True),
}


def algorithm_of(settings: PolicyGradientSettings) -> Algorithm:
    """The method's own, with any advantage or loss of the user's in its place."""
    algorithm = ALGORITHMS[settings.name]
    if getattr(settings, "ratio", None) == "sequence":
        algorithm = replace(algorithm, needs_whole=True)
    if spec := getattr(settings, "advantage", None):
        own = Advantages(spec, settings)
        algorithm = replace(algorithm, advantages=lambda batch, *_: own(batch.scores, batch.groups, batch.mask))
    if spec := getattr(settings, "loss", None):
        own_loss = TokenLoss(spec, settings, ("old_logp", "advantages"), ("clip_low", "clip_high"))

        def loss(logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, _: Any) -> tuple[Tensor, None]:
            return own_loss(mask, logp, old_logp=old_logp, advantages=advantages), None

        algorithm = replace(algorithm, loss=loss, needs_advantage=False, needs_whole=True)
    return algorithm


def within_reach(logp: Tensor, other: Tensor) -> Tensor:
    """`other`, moved so that its difference from `logp` is clamped, in value and in gradient."""
    difference = other - logp
    return torch.where(difference.abs() > LARGEST_LOG_RATIO, logp + LARGEST_LOG_RATIO * difference.sign(), other)


def _ratio_base(logp: Tensor, old_logp: Tensor, mask: Tensor, settings: ClippedSettings) -> Tensor:
    if settings.ratio == "token":
        return old_logp
    # GSPO-token (arXiv 2507.18071): the completion's ratio in value, and each token's own gradient.
    mean = ((logp - old_logp) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return (logp - mean).detach()


def _clipped(logp: Tensor, old_logp: Tensor, advantages: Tensor, settings: ClippedSettings) -> tuple[Tensor, Tensor]:
    loss = functional.ppo_loss(logp, old_logp, advantages, clip_low=settings.clip_low, clip_high=settings.clip_high)
    ratio = (logp - old_logp).exp()
    above, below = ratio > 1 + settings.clip_high, ratio < 1 - settings.clip_low
    return loss, (above & (advantages > 0)) | (below & (advantages < 0))
