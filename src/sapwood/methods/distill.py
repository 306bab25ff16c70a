"""Distillation: the mean divergence from a teacher, on the rows' completions or the student's (arXiv 2306.13649)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.config.methods import DistillSettings
from sapwood.data.records import Example
from sapwood.engine.scorer import ForwardOptions, ForwardOutput
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context, Method, StepPlan
from sapwood.methods.rl.rollouts import Rollout
from sapwood.methods.rl.worker import Collected, RolloutWorker, load_rewards
from sapwood.methods.supervised import token_weights
from sapwood.methods.teacher import Estimate, Teacher, Views, views_of
from sapwood.runtime.hashing import derive
from sapwood.trees.tree import Branch, Tree


class Distill(Method):
    def __init__(self, context: Context) -> None:
        config = context.config
        assert isinstance(config.method, DistillSettings)
        self.settings, self._context = config.method, context
        self.teacher = Teacher.of(context, self.settings)
        self._room = self._room_for_prompts()
        rewards = load_rewards(context, per_token=True) if config.kind == "prompts" else None  # they are only logged
        self.policy = TrainingClient.of(context.setup)
        self.teacher.join(self.policy)
        self.reference_key = self.teacher.key
        self.worker = RolloutWorker(context, self.policy, rewards, keeps_unscored=True) if config.samples else None

    def plan_step(self, examples: Sequence[Example], step: int) -> StepPlan:
        asked = self._to_sample(examples, step)
        prompts = list(asked.values())
        collected = self.worker.collect(prompts, step) if self.worker and prompts else Collected([], {})
        groups = [_own(example) for row, example in enumerate(examples) if row not in asked]
        groups += _by_prompt(collected.rollouts).values()
        metrics = dict(collected.metrics)
        if 0 < self.settings.on_policy < 1:
            metrics["on_policy"] = LossTerm(len(asked), len(examples))
        if not groups:
            return StepPlan({}, metrics, samples=collected.samples)
        trees, weights, options, estimate = self._prepare(groups)
        total = weights.sum().item()

        def terms(output: ForwardOutput) -> dict[str, LossTerm]:
            return {"loss": LossTerm(estimate(output) * output.select(weights), total, weight=1.0)}

        return StepPlan({self.policy: ForwardPass(trees, terms, options)}, metrics, samples=collected.samples)

    def plan_eval(self, examples: Sequence[Example], step: int) -> StepPlan:
        """On the rows' own completions, or where the rows are only prompts, on the student's greedy ones."""
        collected, groups = Collected([], {}), list(map(_own, examples))
        if self.worker and self.settings.on_policy == 1:
            collected = self.worker.evaluate(examples, step)
            # A server's estimate holds for sampled tokens only. They have the same seeds in every eval pass.
            graded = self.worker.collect(examples, 0) if self.settings.has_served_teacher else collected
            answered = _by_prompt(graded.rollouts)
            groups = [answered.get(row, {}) for row in range(len(examples))]  # an episode may have failed
        metrics = dict(collected.metrics)
        if any(groups):
            trees, weights, options, estimate = self._prepare(groups)
            losses, sizes = self.policy.scorer.table(trees, estimate, options) * weights, list(map(len, groups))
            sums, counts = (torch.stack([rows.sum() for rows in table.split(sizes)]) for table in (losses, weights))
            metrics["loss"] = LossTerm(sums, counts.sum().item(), counts=counts)
        return StepPlan({}, metrics, samples=collected.samples)

    def _prepare(self, groups: Sequence[Views]) -> tuple[list[Tree], Tensor, ForwardOptions, Estimate]:
        """The trees, each token's weight, and how the teacher grades them."""
        scorer = self.policy.scorer
        trees = [part for group in groups if group for part in scorer.split(Tree(tuple(group)))]
        weights = token_weights([branch for group in groups for branch in group]).to(scorer.device)
        options = ForwardOptions(scorer.runner.controls.distribution(self._context.config.rollout), logp=False)
        views = {branch: view for group in groups for branch, view in group.items()}
        return trees, weights, *self.teacher.prepare(trees, views, options, weights / weights.sum())

    def _to_sample(self, examples: Sequence[Example], step: int) -> dict[int, Example]:
        """The rows that the student answers, as prompts. Each has the same chance, and their count varies by one."""
        if (share := self.settings.on_policy) == 1:
            return dict(enumerate(examples))
        offset = np.random.default_rng(derive(self._context.config.train.seed, "on_policy", step)).random()
        rows = np.flatnonzero(np.diff(np.floor(offset + share * np.arange(len(examples) + 1)))).tolist()
        asked = {row: self._as_prompt(examples[row]) for row in rows}
        return {row: each for row, each in asked.items() if (each.teacher or each.tree).depth <= self._room}

    def _as_prompt(self, example: Example) -> Example:
        tree, tokenizer = _before_last_answer(example.tree), self._context.data.renderer.tokenizer
        teacher = _before_last_answer(example.teacher) if example.teacher else None
        return Example(tree, example.origin, prompt=str(tokenizer.decode(tree.branches[0].ids)), teacher=teacher)

    def _room_for_prompts(self) -> float:
        """Rows with completions of their own were rendered with no room kept for a sampled one."""
        limits = self._context.data.renderer.context_length, self.teacher.context_length
        limit, new = min(filter(None, limits), default=np.inf), self._context.config.rollout.max_new_tokens
        if self.settings.on_policy and new >= limit:
            raise SapwoodError(
                f"A completion may take {new:,} tokens, which leaves no room for a prompt in a context of {limit:,}. "
                "Lower rollout.max_new_tokens."
            )
        return limit - new

    def state(self) -> dict[str, Any]:
        return self.worker.state() if self.worker else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.worker:
            self.worker.restore(state)

    def close(self) -> None:
        self.teacher.close()
        if self.worker:
            self.worker.close()


def _own(example: Example) -> Views:
    return dict(zip(example.tree.branches, (example.teacher or example.tree).branches, strict=True))


def _by_prompt(rollouts: Sequence[Rollout]) -> dict[int, Views]:
    groups: dict[int, Views] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.group, {}).update(views_of(rollout))
    return groups


def _before_last_answer(tree: Tree) -> Tree:
    branch = tree.branches[-1]
    prompt = branch.prefix(np.flatnonzero(branch.trained[1:] & ~branch.trained[:-1])[-1] + 1)
    return Tree((Branch.completion(prompt.ids, [], prompt.images),))
