"""Completions or episodes for prompts, from the sampler that training uses."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from sapwood.config.root import Config
from sapwood.data.records import Example
from sapwood.data.templates import Renderer
from sapwood.engine.scorer import Scorer
from sapwood.episodes.episode import Episode
from sapwood.episodes.player import Player, Task, check_failures
from sapwood.evaluation.progress import Progress
from sapwood.evaluation.questions import Question
from sapwood.runtime.hashing import derive
from sapwood.sampling.completions import Completion, Request
from sapwood.sampling.sampler import LocalSampler
from sapwood.sampling.thinking import shuffled, zeroed

logger = logging.getLogger(__name__)

FEWEST_ROWS = 8  # in a round of episodes, so that one bad row is not most of it


@dataclass(frozen=True)
class Answer:
    text: str
    finish: str  # stop or length; for an episode also turns, or failed
    completions: Sequence[Completion]  # one, or those of an episode
    thought: bool | None = None  # whether it began a block of latent thinking; None for a model that cannot
    episode: Episode | None = None


class Generator:
    """Greedy unless the settings, or `n` above 1, ask for sampling. A sample depends only on the seed and its place."""

    def __init__(
        self, scorer: Scorer, renderer: Renderer, config: Config, n: int = 1, player: Player | None = None
    ) -> None:
        self._rollout = rollout = config.rollout
        self._seed, self._samples = config.train.seed, rollout.asks_to_sample or n > 1
        self._n, self._player = n, player
        self.thinks = player is None and scorer.runner.controls.thinking(rollout) is not None
        self._sampler = LocalSampler.of(scorer, rollout, renderer)

    def answers(self, questions: Sequence[Question], task: str, callback: Progress) -> Iterator[list[Answer]]:
        """Each question's `n` answers, in order, as soon as they are whole."""
        if self._player:
            return self._episodes(self._player, questions, task, callback)
        return self._completions([self._request(each.example, each.row) for each in questions], task, callback)

    def ablated(
        self, questions: Sequence[Question], groups: Sequence[list[Answer]], callback: Progress
    ) -> dict[str, list[list[Answer]]]:
        """The answers again, with zeros for latents, and with another question's. Those with no latents stand."""
        requests = [self._request(each.example, each.row) for each in questions]
        completions = [[answer.completions[0] for answer in group] for group in groups]
        thinking, results = [index for index, group in enumerate(groups) if any(a.thought for a in group)], {}
        for name, changed in {"zeroed": zeroed(requests), "shuffled": shuffled(requests, completions)}.items():
            if changed is None:
                logger.warning("Latents cannot be shuffled, since fewer than two questions led to any.")
                continue
            answers = self._completions([changed[i] for i in thinking], f"Completions with latents {name}", callback)
            again = dict(zip(thinking, answers, strict=True))
            results[name] = [again.get(index, group) for index, group in enumerate(groups)]
        return results

    def zeroed(self, questions: Sequence[Question], task: str, callback: Progress) -> Iterator[list[Answer]]:
        """As `answers`, with zeros for latents."""
        return self._completions(zeroed([self._request(each.example, each.row) for each in questions]), task, callback)

    def stream(self, example: Example, row: int, write: Callable[[str], None]) -> Answer:
        """Hands `write` the completion's text as it comes, in whole characters."""
        (job,) = self._sampler.submit(replace(self._request(example, row), keep=True))  # for a chat's next turn
        with closing(self._sampler.stream(job)) as pieces:
            for piece in pieces:
                write(piece)
        return self._answer(job.completion)

    def _completions(self, requests: Sequence[Request], task: str, callback: Progress) -> Iterator[list[Answer]]:
        callback.progress(task, 0, len(requests))
        for done, group in enumerate(self._sampler.each(requests), 1):
            callback.progress(task, done, len(requests))
            yield list(map(self._answer, group))

    def _episodes(
        self, player: Player, questions: Sequence[Question], task: str, callback: Progress
    ) -> Iterator[list[Answer]]:
        """In rounds that each fill the batch, so that a long job has results, and holds few episodes, on its way."""
        n, total = self._n, len(questions) * self._n
        rounds = min(len(questions), max(1, min(total // self._rollout.concurrency, len(questions) // FEWEST_ROWS)))

        def report(before: int, done: int) -> None:
            callback.progress(task, before + done, total)

        report(0, 0)
        for index in range(rounds):
            start, stop = (len(questions) * end // rounds for end in (index, index + 1))
            tasks = [
                Task(question.example, seed, derive(self._seed, "episode", question.row))
                for question in questions[start:stop]
                for seed in self._seeds(question.row)
            ]
            episodes = player.play(tasks, self._sampler, partial(report, start * n))
            check_failures(episodes)
            answers = [Answer(each.text, each.finish, each.completions, episode=each) for each in episodes]
            yield from (answers[first : first + n] for first in range(0, len(answers), n))

    def _answer(self, completion: Completion) -> Answer:
        finish = "length" if completion.truncated else "stop"
        return Answer(completion.text, finish, [completion], bool(completion.blocks) if self.thinks else None)

    def _seeds(self, row: int) -> list[int | None]:
        """The first is the same for any `n`."""
        places = [(row,), *((row, index) for index in range(1, self._n))]
        return [derive(self._seed, "answer", *place) if self._samples else None for place in places]

    def _request(self, example: Example, row: int) -> Request:
        prompt = example.tree.branches[0]
        return Request(prompt.ids, self._seeds(row), prompt.images)
