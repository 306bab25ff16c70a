"""Forward and backward passes over a step's trees, with gradient accumulation: sum everything, then divide once."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.memory import Backoff
from sapwood.engine.scorer import ForwardOptions, ForwardOutput, Scorer
from sapwood.trees.tree import Tree

Result = TypeVar("Result")


@dataclass(frozen=True)
class LossTerm:
    """A named quantity, unreduced. Its mean is the sum of `values` over all packs, divided once by `divisor`."""

    values: Tensor | float
    divisor: float  # a count over the whole step
    weight: float = 0.0  # in the loss; at zero the term is only logged
    counts: Tensor | None = None  # how much of the divisor each of `values` stands for, if that is not 1


@dataclass(frozen=True)
class ForwardPass:
    """Trees to run through a model, and the terms to make of each pack's output."""

    trees: Sequence[Tree]
    terms: Callable[[ForwardOutput], Mapping[str, LossTerm]]
    options: ForwardOptions = field(default_factory=ForwardOptions)
    rerun: Callable[[], object] | None = None  # adds the same gradient once more, where `run_share` might not

    def run(
        self, scorer: Scorer, balancing_weight: float = 0.0, gradient: "StepGradient | None" = None
    ) -> tuple[dict[str, LossTerm], int]:
        """Each term summed over all processes, and the tokens that ran. With gradients on, it backpropagates.

        Given the step's `gradient` so far, it starts that over with smaller packs if the device runs out of memory.
        """
        own = partial(self.run_share, scorer, balancing_weight)
        totals, tokens = gradient.add(own, self.rerun or own, scorer.backoff) if gradient else own()
        if scorer.processes.world_size > 1:
            numbers = {name: replace(term, values=float(term.values)) for name, term in totals.items()}
            shares = scorer.processes.dp_gather((tokens, numbers, scorer.backoff.limit))
            tokens, totals = sum(count for count, _, _ in shares), {}
            for _, terms, limit in shares:
                _merge(totals, terms)
                if limit:  # the others would meet such a pack soon, and only the first process speaks
                    scorer.backoff.lower(limit)
        return totals, tokens

    def run_share(self, scorer: Scorer, balancing_weight: float = 0.0) -> tuple[dict[str, LossTerm], int]:
        """This process's part of `run`. Unless the model is split, it needs no other."""
        trained = sum(tree.trained_count for tree in self.trees)
        processes, tokens = scorer.processes, 0
        totals: dict[str, LossTerm] = {}
        for output in scorer(self.trees, replace(self.options.scaled(processes.dp_size), balance=balancing_weight > 0)):
            terms = dict(self.terms(output))
            if output.balance is not None:
                terms["balancing_loss"] = LossTerm(output.balance * output.mask.sum(), trained, balancing_weight)
            if torch.is_grad_enabled():
                parts = [torch.as_tensor(t.values).sum() * (t.weight / t.divisor) for t in terms.values() if t.weight]
                # The processes' gradients are averaged, and their shares of the loss must add up.
                (reduce(torch.add, parts) * processes.dp_size).backward()
            _merge(totals, terms)
            tokens += output.size
        return totals, tokens

    def recorded(self, scorer: Scorer) -> "ForwardPass":
        """For a loss of `logp` that may not give the same later, as a user's closure need not. Its gradient is kept."""
        counts = [branch.trained_count for tree in self.trees for branch in tree.branches]
        table = torch.zeros(len(counts), max(counts, default=0), device=scorer.device)

        def terms(output: ForwardOutput) -> Mapping[str, LossTerm]:
            if output.logp.requires_grad:
                output.logp.register_hook(partial(replace(output, tokens={}).store, table))
            return self.terms(output)

        def linear(output: ForwardOutput) -> dict[str, LossTerm]:
            return {"loss": LossTerm(output.logp * output.select(table), scorer.processes.dp_size, 1.0)}

        return replace(self, terms=terms, rerun=partial(replace(self, terms=linear).run_share, scorer))


class StepGradient:
    """Can form the gradient of a step's passes again, as it must once a failed pack has left part of its own there."""

    def __init__(self, discard: Callable[[], None]) -> None:
        self._discard = discard
        self._reruns: list[Callable[[], object]] = []

    def add(self, run: Callable[[], Result], rerun: Callable[[], object], backoff: Backoff) -> Result:
        lost: list[Callable[[], object]] = []
        while True:
            try:
                for each in lost:
                    each()
                result = run()
                break
            except (RuntimeError, MemoryError) as error:
                if not backoff.recovers_from(error):
                    raise
            self._discard()
            lost = self._reruns
        self._reruns.append(rerun)
        return result


class LossAccumulator:
    """Adds up the terms of several passes."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._divisors: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = {}

    def add(self, terms: Mapping[str, LossTerm], tokens: int = 0) -> None:
        self.tokens += tokens
        for name, term in terms.items():
            self._sums[name] += _sum(term.values)
            self._divisors[name] += term.divisor
            self._weights[name] = term.weight

    def sums(self) -> dict[str, float]:
        return {name: float(total) for name, total in self._sums.items()}

    def means(self) -> dict[str, float]:
        """Each term's mean, which is NaN over nothing, and under `loss` their weighted sum, if any has a weight."""
        divisors = self._divisors
        means = {name: total / divisors[name] if divisors[name] else math.nan for name, total in self.sums().items()}
        if weighted := [self._weights[name] * mean for name, mean in means.items() if self._weights[name]]:
            means["loss"] = sum(weighted)
        return means


class RowAccumulator:
    """Adds up an eval batch's terms by example. A pass must have one tree for each example, in order."""

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self._tables: dict[str, np.ndarray] = {}  # [examples, 2]: each one's sum, and its count
        self._divisors: dict[str, float] = {}

    def watching(self, forward_pass: ForwardPass) -> ForwardPass:
        """The same pass, which also reports here each term that has a value for every branch or every tree."""
        tree_of = np.repeat(np.arange(self._examples), [len(tree.branches) for tree in forward_pass.trees])

        def terms(output: ForwardOutput) -> Mapping[str, LossTerm]:
            found, owners = forward_pass.terms(output), tree_of[output.rows.numpy()]
            trees = np.array(list(dict.fromkeys(owners.tolist())))
            for name, term in found.items():
                if torch.is_tensor(term.values) and term.values.ndim:
                    self._add(name, term, owners if len(term.values) == len(owners) else trees)
            return found

        return replace(forward_pass, terms=terms)

    def figures(self, metrics: Mapping[str, LossTerm], scorer: Scorer) -> list[dict[str, tuple[float, float]]]:
        """Each example's sums and counts, from all processes. Of `metrics`, those with `counts` are by example."""
        shares = scorer.processes.dp_gather((self._tables, self._divisors))
        self._tables = {}
        for tables, divisors in shares:
            self._tables |= {name: table + self._tables.get(name, 0) for name, table in tables.items()}
            self._divisors |= divisors
        for name, term in metrics.items():
            if term.counts is not None:
                self._add(name, term, np.arange(self._examples))
        rows: list[dict[str, tuple[float, float]]] = [{} for _ in range(self._examples)]
        for name, table in self._tables.items():
            # Otherwise the term has not said what its values count for, and the rows would not give its mean.
            if math.isclose(table[:, 1].sum(), self._divisors[name], rel_tol=1e-4):
                for row, (total, count) in zip(rows, table.tolist(), strict=True):
                    row |= {name: (total, count)} if count else {}
        return rows

    def _add(self, name: str, term: LossTerm, owners: np.ndarray) -> None:
        values = torch.as_tensor(term.values)
        counts = torch.ones_like(values) if term.counts is None else term.counts
        cells = torch.stack([each.double().reshape(len(owners), -1).sum(1) for each in (values, counts)], 1)
        np.add.at(self._tables.setdefault(name, np.zeros((self._examples, 2))), owners, cells.cpu().numpy())
        self._divisors[name] = term.divisor


def _sum(values: Tensor | float) -> Tensor | float:
    return values.detach().double().sum() if torch.is_tensor(values) else values


def _merge(totals: dict[str, LossTerm], terms: Mapping[str, LossTerm]) -> None:
    """Adds up parts of one pass, which all have that pass's divisors."""
    for name, term in terms.items():
        total = _sum(term.values) + (totals[name].values if name in totals else 0)
        totals[name] = replace(term, values=total, counts=None)
