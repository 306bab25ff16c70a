"""One pass over the eval rows: their means for metrics.jsonl, and each row's own figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from sapwood.client.passes import LossAccumulator, RowAccumulator
from sapwood.data.prepare import Prepared
from sapwood.evaluation.completion_metrics import CompletionMetrics
from sapwood.evaluation.figures import Figures, means, rewards_of
from sapwood.evaluation.questions import row_groups
from sapwood.methods.base import Method
from sapwood.runtime.hashing import digest
from sapwood.training.batches import Batches
from sapwood.training.evals import Eval
from sapwood.training.events import Callback


@dataclass(frozen=True)
class Evaluator:
    data: Prepared
    batches: Batches
    completions: CompletionMetrics | None
    callback: Callback
    code: str = ""  # as in `Eval`

    @torch.no_grad()
    def __call__(self, method: Method, step: int) -> tuple[Eval, list[Mapping[str, Any]]]:
        """Also gives the lines for samples.jsonl."""
        losses, count = LossAccumulator(), self.batches.eval_count
        samples: list[Mapping[str, Any]] = []
        rows: list[Figures] = []
        for index in self.callback.track("Eval", range(count), count):
            examples = self.batches.eval(index)
            plan, by_row = method.plan_eval(examples, step), RowAccumulator(len(examples))
            losses.add(plan.metrics)
            for client, forward_pass in plan.passes.items():
                losses.add(*client.run(by_row.watching(forward_pass)))
            own = by_row.figures(plan.metrics, method.policy.scorer)
            for figures, sample in zip(own, plan.samples, strict=bool(plan.samples)):
                figures |= rewards_of(sample)
            samples += plan.samples
            rows += own
        line = {"step": step} | {f"eval_{name}": mean for name, mean in losses.means().items()}
        by_unit, confusion = {}, {}
        if self.completions:
            measured = self.completions(method.policy.scorer, step, samples)
            line |= {f"eval_{name}": mean for name, mean in means(measured.rows).items()}
            by_unit = {asked.row: own for asked, own in zip(self.completions.questions, measured.rows, strict=True)}
            samples, confusion = list(measured.samples), measured.confusion
        # A mix may repeat a row, which is no further evidence.
        units = dict(zip(self.data.eval.units.tolist(), rows, strict=True))
        rows = [figures | by_unit.get(unit, {}) for unit, figures in units.items()]
        return Eval(line, self._key, rows, self._groups, confusion, self._asked, self.code), samples

    @cached_property
    def _groups(self) -> list[int]:
        units, questions = self.data.eval.units.tolist(), self.completions.questions if self.completions else ()
        return row_groups(self.data.eval.table, dict.fromkeys(units), questions)

    @cached_property
    def _key(self) -> str:
        keys = (
            digest(*(part for branch in each.tree.branches for part in branch.content()), repr(each.labels))
            for each in self.data.eval
        )
        return digest(*keys)

    @cached_property
    def _asked(self) -> str:
        if not (self.completions or self.data.kind == "prompts"):
            return ""
        examples = [each.example for each in self.completions.questions] if self.completions else self.data.eval
        return digest(*(ascii(each.columns) for each in examples))
