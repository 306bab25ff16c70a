"""A step's completions with their rewards, as tensors over the whole step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.engine.scorer import ForwardOptions, ForwardOutput, Scorer
from sapwood.runtime.device import send
from sapwood.trees.tree import Branch, Tree


@dataclass(frozen=True)
class Rollout:
    """A completion or an episode that can be trained on. Its tokens are counted in the order of their sampling."""

    branch: Branch
    group: int  # its prompt's place in the step
    score: float
    per_token: Sequence[float] | None = None  # the share of `score` that belongs to each token
    baseline: float = 0.0  # the score of the prompt's greedy completion, for ReMax
    sampled_logp: Sequence[float] | None = None
    parts: Mapping[str, float | None] = field(default_factory=dict)  # each reward's own score, in the order given
    # Where an episode forks: its other branches, and for each of all, the places of its trained tokens in that order.
    forks: tuple[Branch, ...] = ()
    places: tuple[NDArray[np.int64], ...] = ()
    teacher_prompt: Tree | None = None  # what a teacher reads in place of its prompt

    @property
    def branches(self) -> tuple[Branch, ...]:
        return self.branch, *self.forks

    @property
    def length(self) -> int:
        return sum(branch.trained_count for branch in self.branches)


@dataclass(frozen=True)
class RolloutBatch:
    """Token tensors are [completions, tokens] and the others [completions]. Rewards are float64, to keep ties exact."""

    completions: Sequence[Rollout]
    mask: Tensor
    groups: Tensor
    scores: Tensor
    rewards: Tensor  # `scores` over the tokens, with what belongs to no token at the last one
    baselines: Tensor

    @classmethod
    def of(cls, completions: Sequence[Rollout], device: torch.device) -> "RolloutBatch":
        lengths = torch.tensor([completion.length for completion in completions])
        scores, baselines = torch.tensor([(r.score, r.baseline) for r in completions], dtype=torch.float64).unbind(1)
        rows = [torch.tensor(r.per_token or [0.0] * r.length, dtype=torch.float64) for r in completions]
        rewards = pad_sequence(rows, batch_first=True)
        rewards[torch.arange(len(completions)), lengths - 1] += scores - rewards.sum(1)
        mask = torch.arange(rewards.shape[1]) < lengths[:, None]
        groups = torch.tensor([completion.group for completion in completions])
        return cls(completions, *(tensor.to(device) for tensor in (mask, groups, scores, rewards, baselines)))

    def penalised(self, penalty: Tensor) -> "RolloutBatch":
        """With `penalty` [completions, tokens] taken off the rewards."""
        return replace(self, rewards=self.rewards - penalty, scores=self.scores - penalty.double().sum(1))


@dataclass(frozen=True)
class Layout:
    """Rollouts as trees. A scorer gives a row for each branch, and a loss needs one for each rollout."""

    trees: list[Tree]
    # For each branch, its rollout and the places of its tokens there. Empty if no episode forks.
    origins: Sequence[tuple[int, NDArray[np.int64]]] = ()

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], scorer: Scorer, *, whole: bool = False) -> "Layout":
        """A tree for each group, split where it is too large. With `whole`, an episode's branches share a pack."""
        has_forks = any(rollout.forks for rollout in rollouts)
        if whole and has_forks:
            trees = [Tree(rollout.branches) for rollout in rollouts]
        else:
            groups = (group for _, group in groupby(rollouts, key=lambda rollout: rollout.group))
            wholes = (Tree(tuple(branch for rollout in group for branch in rollout.branches)) for group in groups)
            trees = [part for tree in wholes for part in scorer.split(tree)]
        places = (rollout.places or [np.arange(rollout.length)] for rollout in rollouts)
        return cls(trees, [(row, each) for row, own in enumerate(places) for each in own] if has_forks else ())

    def table(
        self,
        scorer: Scorer,
        name: str | Callable[[ForwardOutput], Tensor] = "logp",
        options: ForwardOptions | None = None,
    ) -> Tensor:
        """As `Scorer.table`, with a row for each rollout."""
        return self.joined(scorer.table(self.trees, name, options or ForwardOptions()))

    def joined(self, table: Tensor) -> Tensor:
        """From [branches, tokens] to [rollouts, tokens]."""
        return self._join(range(len(self.origins)), table)[1](table) if self.origins else table

    def by_episode(self, output: ForwardOutput) -> ForwardOutput:
        """A pack's output with a row for each rollout in it. Tokens that lie in another pack are masked."""
        if not self.origins:
            return output
        rows, join = self._join(output.rows.tolist(), output.mask)
        tokens = {name: join(values) for name, values in output.tokens.items()}
        return _Joined(torch.tensor(rows), send(rows, output.mask.device), join(output.mask), tokens, output.size)

    def _join(self, branches: Sequence[int], like: Tensor) -> tuple[NDArray[np.int64], Callable[[Tensor], Tensor]]:
        """The rollouts of `branches`, and what moves a tensor over the latter to one over the former."""
        owners, places = zip(*(self.origins[branch] for branch in branches), strict=True)
        rows, ranks = np.unique(owners, return_inverse=True)
        width = 1 + max(int(each[-1]) for each in places)
        sources = np.concatenate([index * like.shape[1] + np.arange(len(each)) for index, each in enumerate(places)])
        targets = np.concatenate([rank * width + each for rank, each in zip(ranks, places, strict=True)])
        taken, put = send(sources, like.device), send(targets, like.device)
        return rows, lambda x: x.new_zeros(len(rows) * width).index_copy(0, put, x.take(taken)).view(-1, width)


class _Joined(ForwardOutput):
    """Its mask can have gaps, whose tokens belong to other packs."""

    def select(self, targets: Tensor) -> Tensor:
        selected = super().select(targets)
        return selected if targets.ndim == 1 else selected.masked_fill(~self.mask, 0)

    def store(self, table: Tensor, values: Tensor) -> None:
        super().store(table, torch.where(self.mask, values, super().select(table)))


class OldPolicy:
    """The log-probabilities of the policy before it learns from a batch.

    They are those of the batch's first update, so no pass is spent on them and that update's ratio is exactly 1.
    """

    def __init__(self, like: Tensor) -> None:
        self._logp = torch.full_like(like, torch.nan)

    def logp(self, output: ForwardOutput) -> Tensor:
        known = output.select(self._logp)
        known = torch.where(known.isnan(), output.logp.detach(), known)
        output.store(self._logp, known)
        return known
