"""Figures of generated replies during training, for any method."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.engine.scorer import Scorer
from sapwood.inference.answering import Answerer
from sapwood.inference.figures import means, once
from sapwood.inference.judging import Judge, held_out_questions
from sapwood.inference.progress import Progress

Samples = list[Mapping[str, Any]]


class ReplyMetrics:
    """Greedy replies to the held-out rows, judged. It keeps no state, so a resume has nothing to restore."""

    def __init__(self, config: Config, data: Prepared, steps: int, listener: Progress) -> None:
        self._config, self._data, self._steps, self._listener = config, data, steps, listener
        rows = data.eval.units.tolist()
        asked = {question.row: question for question in held_out_questions(config, data, data.eval.table, rows)}
        self._questions = [asked[row] for row in rows if row in asked]
        self._judge = Judge(config, data, list(asked.values()), with_rewards=data.kind != "prompts")

    @classmethod
    def of(cls, config: Config, data: Prepared, steps: int, listener: Progress) -> "ReplyMetrics | None":
        """None where the settings ask for nothing that the method does not measure itself."""
        wanted = config.eval.metrics if data.kind == "prompts" else config.judges_replies
        return cls(config, data, steps, listener) if wanted else None

    def __call__(
        self, policy: Scorer, step: int, samples: Sequence[Mapping[str, Any]]
    ) -> tuple[dict[str, float], Samples]:
        """The `eval_` figures, and the lines for samples.jsonl. `samples` are the method's own held-out lines."""
        if self._data.kind == "prompts":  # the method has generated the replies, and rewarded them
            scores = [self._judge.overlap(q, line["reply"]) for q, line in zip(self._questions, samples, strict=True)]
            figures = [once(each) for each in scores]
            lines: Samples = [{**line, **each} for line, each in zip(samples, scores, strict=True)]
        else:
            answerer = Answerer(policy, self._data.renderer, self._config)
            with policy.runner.team.gathered():
                answers = policy.processes.deal(
                    self._questions, lambda own: list(answerer.answers(own, "Held-out replies", self._listener))
                )
            epoch = step * self._config.train.batch_size / len(self._data.train)
            judged = policy.processes.first(
                lambda: list(self._judge(self._questions, answers, step=step, steps=self._steps, epoch=epoch))
            )
            figures = [each for each, _ in judged]
            lines = [*samples] + [
                {"step": step, "held_out": True, "origin": question.example.origin, "prompt": question.example.prompt}
                | {"reply": answer.text, "finish": answer.finish, **verdict}
                for question, answer, (_, verdict) in zip(self._questions, answers, judged, strict=True)
            ]
        return {f"eval_{name}": mean for name, mean in means(figures).items()}, lines
