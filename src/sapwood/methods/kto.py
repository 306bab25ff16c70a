"""KTO (arXiv 2402.01306): preference tuning on replies that are each labelled good or bad."""

from collections.abc import Sequence

import torch

from sapwood import functional
from sapwood.config.methods import KTOSettings
from sapwood.data.records import Example
from sapwood.engine.scorer import Scores
from sapwood.methods.base import Context, Method, Pass, Term, Work
from sapwood.methods.reference import policy_and_reference
from sapwood.trees.tree import Tree


class KTO(Method):
    def __init__(self, context: Context) -> None:
        assert isinstance(context.config.method, KTOSettings)
        self.settings = context.config.method
        self.max_length = context.data.max_length
        self.policy, self.reference = policy_and_reference(context, self.settings.reference, self._trees)
        self.reference_key = self.reference.key

    def _trees(self, examples: Sequence[Example]) -> tuple[list[Tree], list[Tree]]:
        """The examples' own trees, and each prompt with the replies of the example before it."""
        trees = [example.tree for example in examples]
        if len(trees) == 1:
            return trees, []
        return trees, [_graft(tree, trees[index - 1], self.max_length) for index, tree in enumerate(trees)]

    def work(self, examples: Sequence[Example], step: int) -> Work:
        scorer, settings = self.policy.scorer, self.settings
        trees, mismatched = self._trees(examples)
        kl = 0.0
        if mismatched:
            ratios = scorer.table(mismatched).sum(1) - self.reference(mismatched, scorer.device)
            kl = ratios.mean().clamp(min=0).item()
        references = self.reference(trees, scorer.device)
        labels = [label > 0 for example in examples for label in example.labels]
        desirable = torch.tensor(labels, device=scorer.device)
        good_count, bad_count = labels.count(True), labels.count(False)
        options = settings.model_dump(include={"beta", "desirable_weight", "undesirable_weight"})

        def terms(scores: Scores) -> dict[str, Term]:
            logp, reference, good = scores.logp.sum(1), scores.select(references), scores.select(desirable)
            reward = settings.beta * (logp - reference)
            signed = torch.where(good, reward, -reward)
            # The difference of the two sides' means. A side that the step lacks counts as zero.
            margin = signed / torch.where(good, good_count, bad_count) * len(labels)
            return {
                "loss": Term(functional.kto_loss(logp, reference, good, kl, **options), len(labels), weight=1.0),
                "reward_accuracy": Term((signed.sign() + 1) / 2, len(labels)),
                "reward_margin": Term(margin, len(labels)),
                "reward_chosen": Term(reward * good, good_count),
                "reward_rejected": Term(reward * ~good, bad_count),
                "logprob_chosen": Term(logp * good, good_count),
                "logprob_rejected": Term(logp * ~good, bad_count),
            }

        return Work([Pass(scorer, trees, terms)], {"kl": Term(kl * len(labels), len(labels))})


def _graft(stock: Tree, scion: Tree, max_length: int) -> Tree:
    """The prompt of `stock` with the replies of `scion`."""
    return Tree(tuple(branch.after(stock.branches[0]).prefix(max_length) for branch in scion.branches))
