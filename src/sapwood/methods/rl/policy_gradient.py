"""The step that every policy-gradient method shares."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.config.methods import PolicyGradientSettings, PPOSettings
from sapwood.data.records import Example
from sapwood.engine.scorer import ForwardOptions, ForwardOutput
from sapwood.methods.base import Context, Method, StepPlan
from sapwood.methods.rl import logged
from sapwood.methods.rl.algorithms import algorithm_of
from sapwood.methods.rl.correction import ImportanceWeights
from sapwood.methods.rl.critic import Critic
from sapwood.methods.rl.kl import KLPenalty
from sapwood.methods.rl.mixing import Mixture
from sapwood.methods.rl.rollouts import Layout, OldPolicy, Rollout, RolloutBatch
from sapwood.methods.rl.watch import Watch, warn_of_settings
from sapwood.methods.rl.worker import RolloutWorker, load_rewards
from sapwood.methods.teacher import Teacher

logger = logging.getLogger(__name__)


class PolicyGradient(Method):
    """A step collects rollouts, gives each token an advantage, and makes one pass over those that have any."""

    def __init__(self, context: Context) -> None:
        config, rollout = context.config, context.config.rollout
        assert isinstance(config.method, PolicyGradientSettings)
        self.settings = settings = config.method
        self.algorithm = algorithm = algorithm_of(settings)
        online = config.kind == "prompts"  # or else the data holds logged rollouts
        turns = rollout.max_turns if rollout.has_episodes else 1
        self.longest_completion = turns * rollout.max_new_tokens if online else context.data.max_length

        # What needs no weights comes first, so that a mistake is found quickly.
        warn_of_settings(config)
        self.correction = settings.correction_for(rollout, is_logged=not online)
        self.mixture = Mixture(context, settings, self.correction)
        self.teacher = Teacher.of(context, settings) if settings.teacher else None
        rewards = load_rewards(context, algorithm.per_token)
        if not online:
            logged.check(context.data.train, "the data", self.correction)

        self.policy = TrainingClient.of(context.setup)
        if self.teacher:
            self.teacher.join(self.policy)
        self.options = ForwardOptions()
        self.worker: RolloutWorker | None = None
        if online:
            self.options = ForwardOptions(self.policy.scorer.runner.controls.distribution(rollout))
            self.worker = RolloutWorker(
                context,
                self.policy,
                rewards,
                greedy_baseline=algorithm.greedy_baseline,
                trains_slots=algorithm.trains_slots,
                mask_truncated=settings.mask_truncated,
                resample=getattr(settings, "resample", 0),
            )
        self.critic = Critic(context, cast(PPOSettings, settings)) if algorithm.has_critic else None
        self.kl_penalty = KLPenalty(context, settings, algorithm, self.policy) if settings.keeps_reference else None
        self.reference_key = " ".join(each.key for each in (self.kl_penalty, self.teacher) if each) or None
        on_policy = online and not (rollout.max_staleness or self.mixture.replay or self.policy.has_dropout)
        self.watch = Watch(context.steps, online=online, on_policy=on_policy)

    @property
    def clients(self) -> dict[str, TrainingClient]:
        return {"policy": self.policy} | ({"critic": self.critic.client} if self.critic else {})

    def plan_step(self, examples: Sequence[Example], step: int) -> StepPlan:
        collected = self.worker.collect(examples, step) if self.worker else logged.collect(examples)
        plan = self.learn([*collected.rollouts, *self.mixture.replayed(step, first_group=len(examples))], step)
        expert = [(self.policy, each) for each in self.mixture.expert_passes(step, self.policy.scorer.device)]
        if not (plan.metrics or expert):
            logger.warning("Step %d is skipped: no prompt was left with enough scored completions.", step)
        metrics = {**collected.metrics, **plan.metrics}
        return replace(plan, metrics=metrics, samples=collected.samples, more_passes=expert)

    def plan_eval(self, examples: Sequence[Example], step: int) -> StepPlan:
        if self.worker:
            collected = self.worker.evaluate(examples, step)
            return StepPlan({}, collected.metrics, samples=collected.samples)
        return StepPlan({}, logged.evaluate(examples, self.policy.scorer))

    def learn(self, completions: Sequence[Rollout], step: int) -> StepPlan:
        """The passes that train on scored completions."""
        if self.algorithm.compares_groups:
            sizes = Counter(completion.group for completion in completions)
            completions = [completion for completion in completions if sizes[completion.group] > 1]
        if not completions:
            return StepPlan()
        rollouts = RolloutBatch.of(completions, self.policy.scorer.device)
        values = self.critic.values(rollouts) if self.critic else torch.zeros_like(rollouts.rewards)
        advantages = self.algorithm.advantages(rollouts, values, self.settings).float()
        metrics = _signal(rollouts, advantages)  # before any KL penalty, which would hide that the rewards say nothing

        kl_penalty = self.kl_penalty
        if kl_penalty and kl_penalty.coefficient:
            metrics["kl_coefficient"] = LossTerm(kl_penalty.coefficient, 1)
        if kl_penalty and not kl_penalty.in_loss and kl_penalty.is_due(step):
            layout = Layout.of(completions, self.policy.scorer)
            kl = layout.joined(kl_penalty.measure(layout.trees, self.options))
            metrics["kl"] = LossTerm(kl, int(rollouts.mask.sum()))
            if kl_penalty.coefficient:
                rollouts = rollouts.penalised(kl_penalty.coefficient * kl)
                advantages = self.algorithm.advantages(rollouts, values, self.settings).float()

        rows = self._rows_to_run(advantages)
        importance = ImportanceWeights(
            [completions[row] for row in rows], advantages[rows], self.correction, self.settings.correction_range
        )
        passes = {self.policy: self._policy_pass(rollouts, advantages, rows, importance)} if rows else {}
        if self.critic:
            passes[self.critic.client] = self.critic.training_pass(rollouts, values)
        return StepPlan(passes, metrics, self.settings.updates, measured=partial(importance.figures, self.policy))

    def _rows_to_run(self, advantages: Tensor) -> list[int]:
        """A rollout with no advantage has no gradient, unless the loss has another term. It stays in the divisors."""
        has_kl = self.kl_penalty and self.kl_penalty.in_loss
        has_other_terms = has_kl or self.teacher or self.settings.entropy_bonus or self.settings.balancing_weight
        if has_other_terms or not self.algorithm.needs_advantage:
            return list(range(len(advantages)))
        return advantages.any(1).nonzero()[:, 0].tolist()

    def _policy_pass(
        self, rollouts: RolloutBatch, advantages: Tensor, rows: list[int], importance: ImportanceWeights
    ) -> ForwardPass:
        """Over the rollouts at `rows`."""
        settings, scorer = self.settings, self.policy.scorer
        kl_penalty = self.kl_penalty if self.kl_penalty and self.kl_penalty.in_loss else None
        completions = [rollouts.completions[row] for row in rows]
        layout = Layout.of(completions, scorer, whole=self.algorithm.needs_whole or importance.is_by_sequence)
        options = replace(self.options, entropy=settings.entropy_bonus > 0)
        options, reference = kl_penalty.prepare(layout.trees, options) if kl_penalty else (options, None)
        reference = None if reference is None else layout.joined(reference)
        tokens, running = int(rollouts.mask.sum()), int(rollouts.mask[rows].sum())
        shares, divisor = self._averaging(rollouts.mask)
        advantages, shares = advantages[rows], shares[rows]
        old_policy = OldPolicy(like=advantages)

        def terms(output: ForwardOutput) -> dict[str, LossTerm]:
            output = layout.by_episode(output)
            old, share = old_policy.logp(output), output.select(shares)
            loss, clipped = self.algorithm.loss(output.logp, old, output.select(advantages), output.mask, settings)
            gaps = importance.gaps(output, old)
            terms = {
                "policy_loss": LossTerm(loss * share * importance(output, gaps), divisor, 1.0),
                "approx_kl": LossTerm(old - output.logp, running),
            }
            if clipped is not None:
                terms["clip_fraction"] = LossTerm(clipped, tokens)
            if importance.count:
                terms["sampler_gap"] = LossTerm(gaps.abs(), importance.count)
            if kl_penalty:
                kl = kl_penalty.estimate(output, reference)
                terms |= {"kl": LossTerm(kl, tokens), "kl_loss": LossTerm(kl * share, divisor, kl_penalty.coefficient)}
            if settings.entropy_bonus:
                terms["entropy_loss"] = LossTerm(-output.tokens["entropy"] * share, divisor, settings.entropy_bonus)
            return terms

        own = ForwardPass(layout.trees, terms, options)
        return self.teacher.added_to(own, completions, shares[:, 0], divisor) if self.teacher else own

    def _averaging(self, mask: Tensor) -> tuple[Tensor, int]:
        """Each token's share in the sum of losses, and what that sum is divided by."""
        if self.settings.average == "replies":
            return mask / mask.sum(1, keepdim=True), len(mask)
        divisor = int(mask.sum()) if self.settings.average == "tokens" else len(mask) * self.longest_completion
        return mask.float(), divisor

    def observe(self, metrics: Mapping[str, Any]) -> None:
        self.watch.observe(metrics)
        if self.kl_penalty and math.isfinite(metrics.get("kl", math.nan)):
            self.kl_penalty.adapt(metrics["kl"], int(metrics["replies"]))

    def close(self) -> None:
        if self.teacher:
            self.teacher.close()
        if self.worker:
            self.worker.close()

    def state(self) -> dict[str, Any]:
        own = {"kl_coefficient": self.kl_penalty.coefficient if self.kl_penalty else 0.0}
        return own | self.mixture.state() | (self.worker.state() if self.worker else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        self.mixture.restore(state)
        if self.worker:
            self.worker.restore(state)
        # A fork may come from any method, and a fixed coefficient is the settings' to give.
        if self.kl_penalty and self.settings.kl_target and state.get("kl_coefficient"):
            self.kl_penalty.coefficient = state["kl_coefficient"]


def _signal(rollouts: RolloutBatch, advantages: Tensor) -> dict[str, LossTerm]:
    """How much there is to learn from."""
    count, groups = len(rollouts.scores), len(rollouts.groups.unique())
    return {
        "replies": LossTerm(count, 1),
        "reward_spread": LossTerm(rollouts.scores.std() if count > 1 else math.nan, 1),
        "no_signal": LossTerm(groups - len(rollouts.groups[advantages.any(1)].unique()), groups),
    }
