"""A step's replies with their rewards, as tensors over the whole step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.engine.scorer import Scorer, Scores
from sapwood.trees.tree import Branch, Tree


@dataclass(frozen=True)
class Scored:
    """One reply that can be trained on."""

    branch: Branch
    group: int  # its prompt's place in the step
    score: float
    per_token: Sequence[float] | None = None  # the share of `score` that belongs to each token
    baseline: float = 0.0  # the score of the prompt's greedy reply, for ReMax
    sampled_logp: Sequence[float] | None = None
    parts: Mapping[str, float | None] = field(default_factory=dict)  # each reward's own score, in the order given


@dataclass(frozen=True)
class Rollouts:
    """Token tensors are [replies, tokens] and the others [replies]. Rewards are float64, to keep ties exact."""

    replies: Sequence[Scored]
    mask: Tensor
    groups: Tensor
    scores: Tensor
    rewards: Tensor  # `scores` over the tokens, with what belongs to no token at the last one
    baselines: Tensor

    @classmethod
    def of(cls, replies: Sequence[Scored], device: torch.device) -> "Rollouts":
        lengths = torch.tensor([reply.branch.trained_count for reply in replies])
        scores, baselines = torch.tensor([(r.score, r.baseline) for r in replies], dtype=torch.float64).unbind(1)
        rows = [torch.tensor(r.per_token or [0.0] * r.branch.trained_count, dtype=torch.float64) for r in replies]
        rewards = pad_sequence(rows, batch_first=True)
        rewards[torch.arange(len(replies)), lengths - 1] += scores - rewards.sum(1)
        mask = torch.arange(rewards.shape[1]) < lengths[:, None]
        groups = torch.tensor([reply.group for reply in replies])
        return cls(replies, *(tensor.to(device) for tensor in (mask, groups, scores, rewards, baselines)))

    def penalised(self, penalty: Tensor) -> "Rollouts":
        """With `penalty` [replies, tokens] taken off the rewards."""
        return replace(self, rewards=self.rewards - penalty, scores=self.scores - penalty.double().sum(1))

    def trees(self, scorer: Scorer, rows: Sequence[int] | None = None) -> list[Tree]:
        """The replies at `rows`, or all of them, in order: a tree for each group, split where it is too large."""
        replies = self.replies if rows is None else [self.replies[row] for row in rows]
        groups = groupby(replies, key=lambda reply: reply.group)
        return [part for _, group in groups for part in scorer.split(Tree(tuple(r.branch for r in group)))]


class OldPolicy:
    """The log-probabilities of the policy that gave the replies.

    They are those of the batch's first update, so no pass is spent on them and that update's ratio is exactly 1.
    """

    def __init__(self, replies: Sequence[Scored], like: Tensor) -> None:
        self._logp = torch.full_like(like, torch.nan)
        rows = [torch.tensor(reply.sampled_logp) for reply in replies if reply.sampled_logp]
        self.sampled = pad_sequence(rows, batch_first=True).to(like.device) if rows else None
        """The sampler's own figures, which serve only as a check."""

    def logp(self, scores: Scores) -> Tensor:
        known = scores.select(self._logp)
        known = torch.where(known.isnan(), scores.logp.detach(), known)
        scores.store(self._logp, known)
        return known
