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
        trees = [example.tree for example in examples]
        weights = token_weights([branch for tree in trees for branch in tree.branches])
        total, weights = weights.sum().item(), weights.to(self.policy.scorer.device)

        def terms(output: ForwardOutput) -> dict[str, LossTerm]:
            loss = self.own(output.mask, output.logp) if self.own else -output.logp
            counts = output.select(weights)
            return {"loss": LossTerm(loss * counts, total, weight=1.0, counts=counts)}

        options = ForwardOptions(grad_output=None if self.own else -weights / total)
        return StepPlan({self.policy: ForwardPass(trees, terms, options)})


def token_weights(branches: Sequence[Branch]) -> Tensor:
    """[branches, trained tokens], on the host."""
    rows = [torch.ones(b.trained_count) if b.weights is None else torch.tensor(b.weights) for b in branches]
    return pad_sequence(rows, batch_first=True)
