"""The KL to the starting policy: its estimator, and its fixed or adaptive coefficient."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sapwood import functional
from sapwood.config.methods import PolicyGradientSettings, VLPOSettings
from sapwood.engine.scorer import Ask, Scorer, Scores
from sapwood.methods.base import Context, Trainee
from sapwood.methods.policy.surrogates import within_reach
from sapwood.models.identity import fingerprint
from sapwood.trees.tree import Tree


class Anchor:
    """Replies are new at every step, so unlike a preference method's reference this one stays in memory.

    With an adapter it is a copy of that alone, on the policy's own base.
    """

    def __init__(self, context: Context, settings: PolicyGradientSettings, policy: Trainee) -> None:
        self._settings, self._steps = settings, context.steps
        self._kind = settings.kl_kind or ("k1" if settings.kl_in == "reward" else "k3")
        if policy.adapter:
            self._scorer = replace(
                policy.scorer, runner=replace(policy.scorer.runner, weights=policy.adapter.snapshot())
            )
        else:
            self._scorer, _ = context.frozen(context.config.model)
        self.key = fingerprint(self._scorer.runner.model, shards=self._scorer.runner.team.shards).weights
        context.check_reference(self.key)
        self.coefficient = settings.kl_coefficient

    @property
    def in_loss(self) -> bool:
        return self._settings.kl_coefficient > 0 and self._settings.kl_in == "loss"

    def is_due(self, step: int) -> bool:
        every = 1 if self._settings.kl_coefficient else self._settings.kl_every
        return step == self._steps or bool(every and step % every == 0)

    def prepare(self, trees: Sequence[Tree], ask: Ask) -> tuple[Ask, Tensor | None]:
        """What to ask of the policy's pass over `trees`, and the table that `estimate` needs."""
        if self._kind == "full":
            return replace(ask, kl_to=self._scorer), None
        return ask, self._scorer.table(trees, ask=replace(ask, entropy=False))

    def estimate(self, scores: Scores, reference: Tensor | None) -> Tensor:
        """The KL at each token of a pack."""
        if self._kind == "full":
            return scores.tokens["kl"]
        assert reference is not None
        other = scores.select(reference)
        if isinstance(self._settings, VLPOSettings):
            other = within_reach(scores.logp, other)
        return functional.kl(scores.logp, other, kind=self._kind)

    @torch.no_grad()
    def measure(self, policy: Scorer, trees: Sequence[Tree], mask: Tensor, ask: Ask) -> Tensor:
        """The KL at each token of the step, in the shape of `mask`."""
        ask, reference = self.prepare(trees, ask)
        table = torch.zeros_like(mask, dtype=torch.float32)
        for scores in policy(trees, ask):
            scores.store(table, self.estimate(scores, reference))
        return policy.processes.sum(table)

    def adapt(self, kl: float, replies: int) -> None:
        if target := self._settings.kl_target:
            # More replies in a step than the horizon holds could turn the coefficient negative.
            horizon = self._settings.kl_horizon
            self.coefficient = functional.adapt_kl_coefficient(
                self.coefficient, kl, target=target, horizon=horizon, steps=min(replies, horizon)
            )
