"""Losses of your own. own-loss.yaml uses the first."""

import torch


def dpo_positive(chosen, rejected, ref_chosen, ref_rejected, beta):
    """For dpo: DPO with a penalty whenever the chosen reply becomes less likely than it was."""
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    shortfall = (ref_chosen - chosen).clamp(min=0)
    return -torch.nn.functional.logsigmoid(beta * (margin - 5 * shortfall))


def focal(logp):
    """For sft: tokens that the model already predicts well count for less."""
    return -((1 - logp.exp()) ** 2) * logp


def clipped_weight(logp, old_logp, advantages, clip_high):
    """For grpo: clips the ratio as a weight, so that every token keeps a gradient."""
    weight = (logp - old_logp).exp().clamp(max=1 + clip_high).detach()
    return -weight * advantages * logp
