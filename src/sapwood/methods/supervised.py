"""Supervised tuning: the negative log-likelihood of the trained tokens, as a weighted mean over the step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.config.methods import OwnLoss
from sapwood.data.records import Example
from sapwood.engine.scorer import ForwardOptions, ForwardOutput
from sapwood.methods.base import Context, Method, StepPlan
from sapwood.methods.own import TokenLoss
from sapwood.trees.tree import Branch


class Supervised(Method):
    def __init__(self, context: Context) -> None:
        settings = context.config.method
        self.own = TokenLoss(settings.loss, settings) if isinstance(settings, OwnLoss) and settings.loss else None
        self.policy = TrainingClient.of(context.setup)

    def plan_step(self, examples: Sequence[Example], step: int) -> StepPlan:
        return StepPlan({self.policy: likelihood_pass(examples, self.policy.scorer.device, own=self.own)})


def likelihood_pass(
    examples: Sequence[Example],
    device: torch.device,
    name: str = "loss",
    weight: float = 1.0,
    own: TokenLoss | None = None,
) -> ForwardPass:
    trees = [example.tree for example in examples]
    weights = token_weights([branch for tree in trees for branch in tree.branches])
    total, weights = weights.sum().item(), weights.to(device)

    def terms(output: ForwardOutput) -> dict[str, LossTerm]:
        loss = own(output.mask, output.logp) if own else -output.logp
        counts = output.select(weights)
        return {name: LossTerm(loss * counts, total, weight, counts)}

    return ForwardPass(trees, terms, ForwardOptions(grad_output=None if own else -weight * weights / total))


def token_weights(branches: Sequence[Branch]) -> Tensor:
    """[branches, trained tokens], on the host."""
    rows = [torch.ones(b.trained_count) if b.weights is None else torch.tensor(b.weights) for b in branches]
    return pad_sequence(rows, batch_first=True)
