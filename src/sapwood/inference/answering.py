"""Replies to prompts, as text, from the sampler that training uses."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from sapwood.config.root import Config
from sapwood.data.records import Example
from sapwood.data.rendering import Renderer
from sapwood.engine.ablation import shuffled, zeroed
from sapwood.engine.replies import Reply, Request
from sapwood.engine.sampler import LocalSampler
from sapwood.engine.scorer import Scorer
from sapwood.inference.progress import Progress, in_batches
from sapwood.inference.questions import Question
from sapwood.runtime.seeds import derive

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    reply: Reply
    text: str
    thought: bool | None = None  # whether it began a block of latent thinking; None for a model that cannot

    @property
    def finish(self) -> str:
        return "length" if self.reply.truncated else "stop"


class Answerer:
    """Greedy unless the settings ask for sampling. A sampled reply depends only on the seed and its row."""

    def __init__(self, scorer: Scorer, renderer: Renderer, config: Config) -> None:
        rollout = config.rollout
        self._seed = config.train.seed if rollout.asks_to_sample else None
        self.thinks = scorer.runner.controls.thinking(rollout) is not None
        self._stop_ids = frozenset(renderer.stop_ids)
        self._decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
        settings = rollout.model_copy(update={"temperature": rollout.temperature or 1.0})
        self._sampler = partial(LocalSampler, scorer, settings, self._stop_ids, self._decode)

    def answers(self, questions: Sequence[Question], task: str, listener: Progress) -> Iterator[Answer]:
        return self._answers([self._request(each.example, each.row) for each in questions], task, listener)

    def ablated(
        self, questions: Sequence[Question], answers: Sequence[Answer], listener: Progress
    ) -> dict[str, list[Answer]]:
        """The answers again, with zeros for latents, and with another question's. One with no latents stands."""
        requests = [self._request(each.example, each.row) for each in questions]
        ways = {"zeroed": zeroed(requests), "shuffled": shuffled(requests, [[answer.reply] for answer in answers])}
        thinking, results = [index for index, answer in enumerate(answers) if answer.thought], {}
        for name, changed in ways.items():
            if changed is None:
                logger.warning("Latents cannot be shuffled, since fewer than two questions led to any.")
                continue
            replies = self._answers([changed[index] for index in thinking], f"Replies with latents {name}", listener)
            again = dict(zip(thinking, replies, strict=True))
            results[name] = [again.get(index, answer) for index, answer in enumerate(answers)]
        return results

    def _answers(self, requests: Sequence[Request], task: str, listener: Progress) -> Iterator[Answer]:
        for batch in in_batches(task, requests, listener):
            yield from (self._answer(reply) for (reply,) in self._sampler().sample(batch))

    def _answer(self, reply: Reply) -> Answer:
        return Answer(reply, self._text(reply), bool(reply.blocks) if self.thinks else None)

    def stream(self, example: Example, row: int, write: Callable[[str], None]) -> Answer:
        """Hands `write` the reply's text as it comes, in whole characters."""
        written = 0

        def show(text: str) -> None:
            nonlocal written
            if len(text) > written:
                write(text[written:])
                written = len(text)

        # The first bytes of a character decode to U+FFFD until the rest have come.
        sampler = self._sampler(on_token=lambda reply: show(self._text(reply).rstrip("\ufffd")))
        ((reply,),) = sampler.sample([self._request(example, row)])
        answer = self._answer(reply)
        show(answer.text)
        return answer

    def _request(self, example: Example, row: int) -> Request:
        prompt, seed = example.tree.branches[0], None if self._seed is None else derive(self._seed, "answer", row)
        return Request(prompt.ids, [seed], prompt.images)

    def _text(self, reply: Reply) -> str:
        return reply.text(self._stop_ids, self._decode)
