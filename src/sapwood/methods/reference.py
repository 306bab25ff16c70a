"""Reference log-probabilities, computed before training and cached, so that no second model stays in memory."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.data.records import Example
from sapwood.engine.scorer import Scorer
from sapwood.methods.base import Context, Trainee
from sapwood.models.load import fingerprint, load_language_model
from sapwood.runtime.files import digest
from sapwood.runtime.score_cache import ScoreCache
from sapwood.trees.tree import Tree

Needs = Callable[[Sequence[Example]], Sequence[Sequence[Tree]]]
"""The sets of trees in a batch that need the reference's scores. Each set is packed as training will pack it."""


@dataclass(frozen=True)
class Reference:
    key: str
    cache: ScoreCache

    def __call__(self, trees: Sequence[Tree], device: torch.device) -> Tensor:
        """Each branch's summed log-probability: [branches]."""
        return torch.tensor([score for tree in trees for score in self.cache[_key(tree)]], device=device)


def policy_and_reference(context: Context, name: str | None, needs: Needs) -> tuple[Trainee, Reference]:
    """The model to train, and the scores of the model `name`, or else its own before it has moved."""
    if name is None:
        policy = context.trainee()
        return policy, _score(context, policy.scorer, needs)
    context.check_vocabulary(name, "method.reference")
    reference = _score(context, context.scorer(load_language_model(name, context.placement)), needs)
    gc.collect()  # the reference leaves memory before the policy comes in
    return context.trainee(), reference


def _score(context: Context, scorer: Scorer, needs: Needs) -> Reference:
    key = fingerprint(scorer.runner.model)
    cache = ScoreCache(key)
    try:
        for examples in context.upcoming("Reference scores"):
            for trees in needs(examples):
                missing = [tree for tree in trees if _key(tree) not in cache]
                for tree, sums in zip(missing, scorer.sums(missing), strict=True):
                    cache[_key(tree)] = sums
    finally:
        cache.save()
    return Reference(key, cache)


def _key(tree: Tree) -> str:
    return digest(*(array.tobytes() for branch in tree.branches for array in (branch.ids, branch.trained)))
