"""Figures of generated completions during training, for any method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.config.methods import VLPOSettings
from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.engine.scorer import Scorer
from sapwood.evaluation.classes import Confusion, confusion_of, with_macro_means, without_classes
from sapwood.evaluation.figures import JUDGED, Figures
from sapwood.evaluation.generator import Generator
from sapwood.evaluation.grading import Grader, eval_questions
from sapwood.evaluation.progress import Progress

Samples = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Measured:
    rows: list[Figures]  # for each of the questions
    samples: Samples  # the lines for samples.jsonl
    confusion: Confusion


class CompletionMetrics:
    """Greedy completions for the eval rows, graded. It keeps no state, so a resume has nothing to restore."""

    def __init__(self, config: Config, data: Prepared, steps: int, callback: Progress) -> None:
        self._config, self._data, self._steps, self._callback = config, data, steps, callback
        rows = data.eval.units.tolist()
        asked = {question.row: question for question in eval_questions(config, data, data.eval.table, rows)}
        self.questions = [asked[row] for row in rows if row in asked]
        with_rewards = data.kind != "prompts" or isinstance(config.method, VLPOSettings)
        self._grader = Grader.of(config, data.renderer, list(asked.values()), with_rewards=with_rewards)

    @classmethod
    def of(cls, config: Config, data: Prepared, steps: int, callback: Progress) -> "CompletionMetrics | None":
        """None where the settings ask for nothing that the method does not measure itself."""
        wanted = config.eval.metrics if data.kind == "prompts" else config.judges_completions
        has_latents = isinstance(config.method, VLPOSettings) and data.eval
        return cls(config, data, steps, callback) if wanted or has_latents else None

    def __call__(self, policy: Scorer, step: int, samples: Samples) -> Measured:
        """`samples` are the method's own. One that is given prompts has answered them, and rewarded the answers."""
        if self._data.kind == "prompts" and not self._grader.parser:  # which needs ids, and a line has only text
            graded = [
                ({}, {}) if "failure" in line else self._grader.metrics(asked, self._grader.words(line["reply"]), None)
                for asked, line in zip(self.questions, samples, strict=True)
            ]
            samples = [{**line, **more} for line, (_, more) in zip(samples, graded, strict=True)]
        else:
            graded = self._generated(policy, step)
            if self._data.kind != "prompts":
                samples = [*samples, *(line for _, line in graded)]
        rows = list(map(without_classes, with_macro_means([figures for figures, _ in graded])))
        if step == self._steps and policy.runner.controls.thinking(self._config.rollout):
            # A model can learn to answer past its latents, which the verdict then says.
            again = (figures for figures, _ in self._generated(policy, step, zeroed=True))
            rows = [
                row | {f"zeroed/{name}": each[name] for name in JUDGED if name in each}
                for row, each in zip(rows, again, strict=True)
            ]
        classes = [(line["class"], line["predicted"]) for _, line in graded if "class" in line]
        return Measured(rows, samples, confusion_of(classes))

    def _generated(self, policy: Scorer, step: int, *, zeroed: bool = False) -> list[tuple[Figures, dict[str, Any]]]:
        greedy = self._config.rollout.model_copy(update={"temperature": 0.0})
        generator = Generator(policy, self._data.renderer, self._config.model_copy(update={"rollout": greedy}))
        answers = generator.zeroed if zeroed else generator.answers
        with policy.runner.parallel.gathered():
            groups = policy.processes.dp_map(
                self.questions,
                lambda own: list(answers(own, "Eval completions", self._callback)),
                runs_model=True,
            )
        stage = step, self._steps, step * self._config.train.batch_size / len(self._data.train)
        graded = policy.processes.on_rank_zero(
            lambda: [(each.figures, each.line) for (each,) in self._grader(self.questions, groups, stage)]
        )
        return [
            (
                figures,
                {"step": step, "held_out": True, "origin": question.example.origin, "prompt": question.example.prompt}
                | {"reply": answer.text, "finish": answer.finish, **line},
            )
            for question, (answer,), (figures, line) in zip(self.questions, groups, graded, strict=True)
        ]
