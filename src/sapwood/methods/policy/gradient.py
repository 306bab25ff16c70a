"""The step that every policy-gradient method shares."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sapwood.config.methods import GroupSettings, PolicyGradientSettings, PPOSettings
from sapwood.config.own import OwnAdvantage, OwnLoss
from sapwood.data.records import Example
from sapwood.engine.scorer import Ask, Scores
from sapwood.methods.base import Context, Method, Pass, Term, Trainee, Work
from sapwood.methods.own import Advantages, TokenLoss
from sapwood.methods.policy import logged
from sapwood.methods.policy.anchor import Anchor
from sapwood.methods.policy.collector import Collector
from sapwood.methods.policy.critic import Critic
from sapwood.methods.policy.estimators import ESTIMATORS, Estimator
from sapwood.methods.policy.rollouts import OldPolicy, Rollouts, Scored
from sapwood.methods.policy.surrogates import surrogate
from sapwood.methods.policy.watch import Watch, warn_of_settings
from sapwood.models.load import load_classifier
from sapwood.rewards.combined import Rewards
from sapwood.rewards.model import RewardModelFunction

logger = logging.getLogger(__name__)


class PolicyGradient(Method):
    def __init__(self, context: Context) -> None:
        config = context.config
        assert isinstance(config.method, PolicyGradientSettings)
        self.settings = settings = config.method
        self.estimator = ESTIMATORS[settings.name]
        self.own_loss: TokenLoss | None = None
        if isinstance(settings, OwnAdvantage) and settings.advantage:
            own = Advantages(settings.advantage, settings)
            self.estimator = Estimator(lambda rollouts, *_: own(rollouts.scores, rollouts.groups, rollouts.mask))
        if isinstance(settings, OwnLoss) and settings.loss:
            self.own_loss = TokenLoss(settings.loss, settings, ("old_logp", "advantages"), ("clip_low", "clip_high"))
        self.ask = Ask(config.rollout.temperature)
        online = config.kind == "prompts"
        self.longest_reply = config.rollout.max_new_tokens if online else context.data.max_length
        warn_of_settings(config)
        self.collector: Collector | None = None
        if online:
            rewards = self._load_rewards(context)  # before the weights, so that a mistake is quick
            self.policy = context.trainee()
            self.collector = Collector(context, settings, self.estimator, rewards, self.policy.scorer)
        else:
            logged.check(context.data.train)
            self.policy = context.trainee()
        self.critic = Critic(context, settings) if isinstance(settings, PPOSettings) else None
        self.anchor = Anchor(context, settings, self.policy) if settings.kl_coefficient or settings.kl_every else None
        self.reference_key = self.anchor.key if self.anchor else None
        self.watch = Watch(context.steps, online=online, dropout=context.has_dropout(self.policy))

    def _load_rewards(self, context: Context) -> Rewards:
        def load_model(name: str) -> Any:
            return RewardModelFunction(name, lambda name: context.scorer(load_classifier(name, context.placement)))

        rewards = Rewards.load(context.config.reward, load_model=load_model, per_token=self.estimator.per_token)
        rewards.check(
            {column for rows in (context.data.train, context.data.eval) for e in rows for column in e.columns}
        )
        return rewards

    @property
    def trainees(self) -> dict[str, Trainee]:
        return {"policy": self.policy} | ({"critic": self.critic.trainee} if self.critic else {})

    def work(self, examples: Sequence[Example], step: int) -> Work:
        collected = self.collector.collect(examples, step) if self.collector else logged.collect(examples)
        work = self.learn(collected.replies, step)
        if not work.metrics:
            logger.warning("Step %d is skipped: no prompt was left with enough scored replies.", step)
        return replace(work, metrics={**collected.metrics, **work.metrics}, samples=collected.samples)

    def held_out(self, examples: Sequence[Example], step: int) -> Work:
        if self.collector:
            collected = self.collector.evaluate(examples, step)
            return Work((), collected.metrics, samples=collected.samples)
        return Work((), logged.evaluate(examples, self.policy.scorer))

    def learn(self, replies: Sequence[Scored], step: int) -> Work:
        """The passes that train on scored replies."""
        if isinstance(self.settings, GroupSettings):
            sizes = Counter(reply.group for reply in replies)
            replies = [reply for reply in replies if sizes[reply.group] > 1]
        if not replies:
            return Work(())
        scorer, anchor = self.policy.scorer, self.anchor
        rollouts = Rollouts.of(replies, scorer.device)
        values = self.critic.values(rollouts) if self.critic else torch.zeros_like(rollouts.rewards)
        advantages = self.estimator.advantages(rollouts, values, self.settings).float()
        groups = len(rollouts.groups.unique())
        metrics = {
            "replies": Term(len(replies), 1),
            "reward_spread": Term(rollouts.scores.std() if len(replies) > 1 else math.nan, 1),
            # Before any KL penalty, which would hide that the rewards say nothing.
            "no_signal": Term(groups - len(rollouts.groups[advantages.any(1)].unique()), groups),
        }
        if anchor and anchor.coefficient:
            metrics["kl_coefficient"] = Term(anchor.coefficient, 1)
        if anchor and not anchor.in_loss and anchor.is_due(step):
            kl = anchor.measure(scorer, rollouts.trees(scorer), rollouts.mask, self.ask)
            metrics["kl"] = Term(kl, int(rollouts.mask.sum()))
            if anchor.coefficient:
                rollouts = rollouts.penalised(anchor.coefficient * kl)
                advantages = self.estimator.advantages(rollouts, values, self.settings).float()
        # A reply with no advantage has no gradient, unless the loss has another term. It stays in the divisors.
        others = self.settings.entropy_bonus or self.settings.balancing_weight or (anchor and anchor.in_loss)
        runs_all = others or self.own_loss
        rows = list(range(len(replies))) if runs_all else advantages.any(1).nonzero()[:, 0].tolist()
        passes = [self._policy_pass(rollouts, advantages, rows)] if rows else []
        if self.critic:
            passes.append(self.critic.training_pass(rollouts, values))
        return Work(passes, metrics, self.settings.updates)

    def _policy_pass(self, rollouts: Rollouts, advantages: Tensor, rows: list[int]) -> Pass:
        settings, scorer = self.settings, self.policy.scorer
        anchor = self.anchor if self.anchor and self.anchor.in_loss else None
        trees, ask = rollouts.trees(scorer, rows), replace(self.ask, entropy=settings.entropy_bonus > 0)
        ask, reference = anchor.prepare(trees, ask) if anchor else (ask, None)
        tokens, running = int(rollouts.mask.sum()), int(rollouts.mask[rows].sum())
        shares, divisor = self._averaging(rollouts.mask)
        advantages, shares = advantages[rows], shares[rows]
        old_policy = OldPolicy([rollouts.replies[row] for row in rows], like=advantages)

        def terms(scores: Scores) -> dict[str, Term]:
            old, share = old_policy.logp(scores), scores.select(shares)
            gains = scores.select(advantages)
            if self.own_loss:
                loss, clipped = self.own_loss(scores.mask, scores.logp, old_logp=old, advantages=gains), None
            else:
                loss, clipped = surrogate(scores.logp, old, gains, scores.mask, settings)
            terms = {"policy_loss": Term(loss * share, divisor, 1.0), "approx_kl": Term(old - scores.logp, running)}
            if clipped is not None:
                terms["clip_fraction"] = Term(clipped, tokens)
            if old_policy.sampled is not None:
                terms["sampler_gap"] = Term((old - scores.select(old_policy.sampled)).abs(), running)
            if anchor:
                kl = anchor.estimate(scores, reference)
                terms |= {"kl": Term(kl, tokens), "kl_loss": Term(kl * share, divisor, anchor.coefficient)}
            if settings.entropy_bonus:
                terms["entropy_loss"] = Term(-scores.tokens["entropy"] * share, divisor, settings.entropy_bonus)
            return terms

        return Pass(scorer, trees, terms, ask)

    def _averaging(self, mask: Tensor) -> tuple[Tensor, int]:
        """Each token's share in the sum of losses, and what that sum is divided by."""
        if self.settings.average == "replies":
            return mask / mask.sum(1, keepdim=True), len(mask)
        return mask.float(), int(mask.sum()) if self.settings.average == "tokens" else len(mask) * self.longest_reply

    def observe(self, metrics: Mapping[str, Any]) -> None:
        self.watch.observe(metrics)
        if self.anchor and math.isfinite(metrics.get("kl", math.nan)):
            self.anchor.adapt(metrics["kl"], int(metrics["replies"]))

    def state(self) -> dict[str, Any]:
        return {"kl_coefficient": self.anchor.coefficient if self.anchor else 0.0}

    def restore(self, state: Mapping[str, Any]) -> None:
        # A fork may come from any method, and a fixed coefficient is the settings' to give.
        if self.anchor and self.settings.kl_target and state.get("kl_coefficient"):
            self.anchor.coefficient = state["kl_coefficient"]
