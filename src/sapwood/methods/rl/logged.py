"""Off-policy training: completions come from the data, with the scores that they were logged with."""

import logging
from collections.abc import Sequence

from torch import Tensor

from sapwood import functional
from sapwood.client.passes import LossTerm
from sapwood.data.records import Example
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.methods.rl.rollouts import Layout, Rollout, RolloutBatch
from sapwood.methods.rl.worker import Collected, mean_of

logger = logging.getLogger(__name__)


def check(examples: Sequence[Example]) -> None:
    """A completion teaches only by comparison with another to the same prompt."""
    flat = sum(len(set(example.labels)) < 2 for example in examples)
    if flat == len(examples):
        raise SapwoodError(
            "No prompt in the data has two completions with different scores, so there is nothing to compare. "
            "Log several completions for each prompt, or label completions good and bad and use method=kto."
        )
    if flat:
        logger.warning("%d of %d prompts teach nothing, since their scores do not differ.", flat, len(examples))


def collect(examples: Sequence[Example]) -> Collected:
    completions = [
        Rollout(branch, row, score, teacher_prompt=example.teacher)
        for row, example in enumerate(examples)
        for branch, score in zip(example.tree.branches, example.labels, strict=True)
    ]
    lengths = [completion.branch.trained_count for completion in completions]
    return Collected(
        completions,
        {"reward": mean_of([completion.score for completion in completions]), "reply_length": mean_of(lengths)},
    )


def evaluate(examples: Sequence[Example], policy: Scorer) -> dict[str, LossTerm]:
    """The policy cannot change logged scores, so these measure how far its likelihoods have come to follow them."""
    rollouts = RolloutBatch.of(collect(examples).rollouts, policy.device)
    sums, lengths = Layout.of(rollouts.completions, policy).table(policy).sum(1), rollouts.mask.sum(1)
    together = rollouts.groups[:, None] == rollouts.groups
    centred = functional.grpo_advantages(rollouts.scores, rollouts.groups, std="none") * (together.sum(1) > 1)
    ranked, means = together & (rollouts.scores[:, None] > rollouts.scores), sums / lengths
    wins = ((means[:, None] - means).sign() + 1) / 2  # a tie counts as half

    def by_prompt(values: Tensor, counts: Tensor) -> LossTerm:
        zeros = rollouts.scores.new_zeros(len(examples))
        values, counts = (zeros.index_add(0, rollouts.groups, each.to(zeros)) for each in (values, counts))
        return LossTerm(values, int(counts.sum()), counts=counts)

    return {
        "loss": by_prompt(-centred * sums, lengths),
        "ranking_accuracy": by_prompt((wins * ranked).sum(1), ranked.sum(1)),
    }
