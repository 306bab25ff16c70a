"""Runs a method's passes, and reduces their terms: sum everything, then divide once."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sapwood.methods.base import Pass, Term


class Tally:
    def __init__(self) -> None:
        self.tokens = 0
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._divisors: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = {}

    def add(self, terms: Mapping[str, Term], *, count_divisors: bool = True) -> None:
        for name, term in terms.items():
            self._sums[name] += term.values.detach().double().sum() if torch.is_tensor(term.values) else term.values
            self._divisors[name] += term.divisor if count_divisors else 0
            self._weights[name] = term.weight

    def run(self, work: Pass, balancing_weight: float = 0.0) -> None:
        """Scores each pack, and when gradients are on, backpropagates its share of the loss."""
        trained = sum(tree.trained_count for tree in work.trees)
        ask = replace(work.ask, balance=balancing_weight > 0)
        for index, scores in enumerate(work.scorer(work.trees, ask)):
            terms = dict(work.terms(scores))
            if scores.balance is not None:
                terms["balancing_loss"] = Term(scores.balance * scores.mask.sum(), trained, balancing_weight)
            if torch.is_grad_enabled():
                parts = [torch.as_tensor(t.values).sum() * (t.weight / t.divisor) for t in terms.values() if t.weight]
                torch.stack(parts).sum().backward()
            self.add(terms, count_divisors=index == 0)
            self.tokens += scores.size

    def means(self) -> dict[str, float]:
        """Each term's mean, which is NaN over nothing, and under `loss` their weighted sum, if any has a weight."""
        sums, divisors = self._sums, self._divisors
        means = {name: float(sums[name]) / divisors[name] if divisors[name] else math.nan for name in sums}
        if weighted := [self._weights[name] * mean for name, mean in means.items() if self._weights[name]]:
            means["loss"] = sum(weighted)
        return means
