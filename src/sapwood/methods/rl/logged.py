"""Off-policy training: completions come from the data, with the scores that they were logged with."""

import logging
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from sapwood import functional
from sapwood.client.passes import LossTerm
from sapwood.config.off_policy import Correction
from sapwood.data.records import Example
from sapwood.data.wording import printable
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.methods.rl.outcomes import mean_of
from sapwood.methods.rl.rollouts import Layout, Rollout, RolloutBatch
from sapwood.methods.rl.worker import Collected

logger = logging.getLogger(__name__)


def check(examples: Sequence[Example], key: str, correction: Correction | None) -> None:
    """A completion teaches only by comparison with another to the same prompt."""
    flat = 0
    for example in examples:
        flat += len(set(example.labels)) < 2
        if correction != "none" and not all(map(all, example.rollouts)):
            raise SapwoodError(
                f"{printable(example.origin)}: it has no 'logprobs', which method.correction={correction} needs. Log "
                "rollouts with rollout.log_rollouts=true, or use method=opmd, or set method.correction=none."
            )
    if flat == len(examples):
        raise SapwoodError(
            f"No prompt in {key} has two completions with different scores, so there is nothing to compare. "
            "Log several completions for each prompt, or label completions good and bad and use method=kto."
        )
    if flat:
        logger.warning("%d of %d prompts teach nothing, since their scores do not differ.", flat, len(examples))


def collect(examples: Sequence[Example], first_group: int = 0) -> Collected:
    completions = [each for group, example in enumerate(examples, first_group) for each in _rollouts(example, group)]
    lengths = [completion.length for completion in completions]
    return Collected(
        completions,
        {"reward": mean_of([completion.score for completion in completions]), "reply_length": mean_of(lengths)},
    )


def _rollouts(example: Example, group: int) -> Iterator[Rollout]:
    """The tokens of an episode that forks are counted branch by branch. `data.max_length` may have cut any."""
    for end, sampled in zip(accumulate(map(len, example.rollouts)), example.rollouts, strict=True):
        branch, *forks = branches = example.tree.branches[end - len(sampled) : end]
        counts = [each.trained_count for each in branches]
        yield Rollout(
            branch,
            group,
            example.labels[end - 1],
            sampled_logp=[logp for own, count in zip(sampled, counts, strict=True) for logp in own[:count]],
            forks=tuple(forks),
            places=tuple(np.split(np.arange(sum(counts)), np.cumsum(counts[:-1]))) if forks else (),
            teacher_prompt=example.teacher,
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
