"""Replies to prompts, as text, from the sampler that training uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from sapwood.config.root import Config
from sapwood.data.records import Example
from sapwood.data.rendering import Renderer
from sapwood.engine.sampler import LocalSampler, Reply, Request
from sapwood.engine.scorer import Scorer
from sapwood.inference.progress import Progress, in_batches
from sapwood.inference.questions import Question
from sapwood.runtime.seeds import derive


@dataclass(frozen=True)
class Answer:
    reply: Reply
    text: str

    @property
    def finish(self) -> str:
        return "length" if self.reply.truncated else "stop"


class Answerer:
    """Greedy unless the settings ask for sampling. A sampled reply depends only on the seed and its row."""

    def __init__(self, scorer: Scorer, renderer: Renderer, config: Config) -> None:
        rollout = config.rollout
        self._seed = config.train.seed if rollout.asks_to_sample else None
        self._stop_ids = frozenset(renderer.stop_ids)
        self._decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
        settings = rollout.model_copy(update={"temperature": rollout.temperature or 1.0})
        self._sampler = partial(LocalSampler, scorer, settings, self._stop_ids, self._decode)

    def answers(self, questions: Sequence[Question], task: str, listener: Progress) -> Iterator[Answer]:
        for batch in in_batches(task, questions, listener):
            for (reply,) in self._sampler().sample([self._request(each.example, each.row) for each in batch]):
                yield Answer(reply, self._text(reply))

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
        answer = Answer(reply, self._text(reply))
        show(answer.text)
        return answer

    def _request(self, example: Example, row: int) -> Request:
        return Request(
            example.tree.branches[0].ids, [None if self._seed is None else derive(self._seed, "answer", row)]
        )

    def _text(self, reply: Reply) -> str:
        return reply.text(self._stop_ids, self._decode)
