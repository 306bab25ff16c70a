"""A few short completions from before and after training, for the report."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.engine.scorer import Scorer
from sapwood.errors import first_line
from sapwood.evaluation.generator import Generator
from sapwood.evaluation.questions import Asker, Question

logger = logging.getLogger(__name__)

PROMPT_TOKENS, COMPLETION_TOKENS = 1024, 48  # at most
SHORT_RUN = 20  # steps, below which the completions would be much of a run's time


class _Silence:
    def note(self, text: str) -> None: ...

    def progress(self, task: str, done: int, total: int) -> None: ...


def previews(config: Config, data: Prepared, policy: Scorer) -> list[dict[str, Any]]:
    """Greedy, so no random state moves. A failure gives a warning and no completions."""
    count = _count(config, data)
    if config.log.samples and count and policy.runner.parallel.fsdp:
        logger.warning("log.samples gives no completions, because a sharded model may not fit in one process.")
    if not count or policy.runner.parallel.fsdp:
        return []
    try:
        questions = list(islice(_questions(data, count), count))
        rollout = RolloutSettings(max_new_tokens=COMPLETION_TOKENS)
        generator = Generator(policy, data.renderer, config.model_copy(update={"rollout": rollout}))
        with torch.no_grad():
            answers = list(generator.answers(questions, "Sample completions", _Silence()))
    except Exception as error:
        logger.warning("The report will lack sample completions: %s. log.samples=0 turns them off.", first_line(error))
        return []
    return [
        {"prompt": question.example.prompt, "reply": answer.text, "finish": answer.finish}
        for question, (answer,) in zip(questions, answers, strict=True)
    ]


def _count(config: Config, data: Prepared) -> int:
    assert config.method is not None
    if data.kind == "prompts" or config.judges_completions or config.method.is_classifier:
        return 0  # the first two write completions to samples.jsonl, and the last has none
    if config.log.samples is not None:
        return config.log.samples
    steps = config.train.steps or config.train.epochs * len(data.train) / config.train.batch_size
    return 3 if data.eval or steps >= SHORT_RUN else 0


def _questions(data: Prepared, count: int) -> Iterator[Question]:
    """The earliest eval rows, or else training rows, that give a prompt."""
    examples = data.eval or data.train
    rows = np.unique(examples.units)[: 4 * count].tolist()
    ask = Asker(data.renderer, min(PROMPT_TOKENS, (data.renderer.context_length or 1 << 30) - COMPLETION_TOKENS))
    asked = islice(ask.each(examples.table, rows), len(rows))  # so that the rest of the file is not read
    return (each for each in asked if isinstance(each, Question))
