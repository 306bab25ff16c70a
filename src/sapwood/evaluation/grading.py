"""Figures of generated completions and episodes: what the rewards and `eval.metrics` make of them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, Self

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.data.records import Message
from sapwood.data.table import Table
from sapwood.data.templates import Renderer
from sapwood.data.templates.tool_calls import ResponseParser
from sapwood.engine.setup import make_scorer
from sapwood.episodes.episode import Episode
from sapwood.episodes.player import Player
from sapwood.evaluation.figures import Figures, once
from sapwood.evaluation.generator import Answer
from sapwood.evaluation.metrics import Metrics
from sapwood.evaluation.progress import ROWS_AT_ONCE
from sapwood.evaluation.questions import Asker, Question
from sapwood.models.load import is_classifier, load_classifier
from sapwood.rewards.answers import after_reasoning
from sapwood.rewards.batch import RewardResult, Text, reward_batch
from sapwood.rewards.combined import Rewards
from sapwood.rewards.model import UNLIMITED, RewardModelFunction
from sapwood.runtime.device import place
from sapwood.sampling.completions import SHOWN_BLOCK
from sapwood.trees.visibility import START_TOKEN

logger = logging.getLogger(__name__)

Stage = tuple[int, int, float]
"""What rewards are told of training: the steps done, the steps in all, and the epoch."""


def eval_questions(config: Config, data: Prepared, table: Table, rows: Sequence[int]) -> list[Question]:
    """`data.max_length` covers the completion only where the rows were read as prompts. The context always does."""
    length = data.max_length if data.kind == "prompts" else data.renderer.context_length or UNLIMITED
    room = min(data.max_length, length - config.rollout.max_new_tokens)
    return Asker(data.renderer, room, at_call="tool_calls" in config.eval.metrics).questions(table, rows)


@dataclass(frozen=True)
class Graded:
    answer: Answer
    completion: Text  # as rewards have it; of an episode, all of its messages
    words: str  # what follows any reasoning
    figures: Figures
    line: dict[str, Any]  # what the rewards and metrics add to its line in samples.jsonl
    call: Message | None = None  # the completion as a message with tool calls, if it is one and the grader has a parser

    @property
    def score(self) -> float | None:
        return self.line.get("reward")


@dataclass(frozen=True)
class Grader:
    """Of one model's answers."""

    rewards: Rewards | None
    metrics: Metrics
    renderer: Renderer
    at_once: int  # the answers that the rewards get in one call
    parser: ResponseParser | None = None  # where tool calls are measured or written
    player: Player | None = None

    @classmethod
    def of(
        cls, config: Config, renderer: Renderer, questions: Sequence[Question], *, with_rewards: bool = True
    ) -> Self:
        """Call it before any completion is generated, so that a missing column or a faulty reward is found at once."""
        rewards = None
        if with_rewards and config.reward:
            rewards = Rewards.load(config.reward, load_model=lambda name: _reward_model(name, config), per_token=True)
            offered = ["environments"] if config.rollout.environment else ()
            rewards.check_examples([question.example for question in questions], renderer, offered)
        at_once = min(ROWS_AT_ONCE, config.rollout.concurrency) if rewards else 1  # each may hold an environment
        return cls(rewards, Metrics(config.eval, questions, renderer), renderer, at_once).for_model(renderer)

    def for_model(self, renderer: Renderer) -> Self:
        """Raises if that model's tool calls are to be measured and cannot be read, as all would count as wrong."""
        parser = ResponseParser.of(renderer) if self.metrics.reads_calls else None
        if parser:
            parser.check()
            if parser.warning:
                logger.warning("%s", parser.warning)
        return replace(self, renderer=renderer, parser=parser)

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or (self.player and self.player.gives_rewards))

    def __call__(
        self, questions: Sequence[Question], groups: Iterable[Sequence[Answer]], stage: Stage = (0, 0, 0.0)
    ) -> Iterator[list[Graded]]:
        """Each question's answers, as they come. The rewards get several groups at once, and never part of one."""
        pairs = zip(questions, groups, strict=True)
        for first in pairs:
            size = len(first[1])
            batch = [first, *islice(pairs, max(0, self.at_once // size - 1))]
            asked = [question for question, _ in batch for _ in range(size)]
            graded = self._graded(asked, [answer for _, group in batch for answer in group], stage)
            yield from (graded[start : start + size] for start in range(0, len(graded), size))

    def words(self, text: str) -> str:
        """What follows any reasoning, in words or in latents."""
        words = after_reasoning(text, [self.renderer.reasoning_tags])
        return words.replace(SHOWN_BLOCK, " ") if self._has_markup else words

    @cached_property
    def _has_markup(self) -> bool:
        return START_TOKEN in self.renderer.tokenizer.get_added_vocab()

    def _graded(self, questions: Sequence[Question], answers: Sequence[Answer], stage: Stage) -> list[Graded]:
        examples = [question.example for question in questions]
        if self.player:
            episodes = [answer.episode for answer in answers if answer.episode]
            result = self.player.score(self.rewards, examples, episodes, *stage) if self.has_rewards else None
            completions: Sequence[Text] = [episode.messages for episode in episodes]
            texts: Sequence[str] = [answer.text for answer in answers]
        else:
            batch = reward_batch(examples, [answer.completions[0] for answer in answers], self.renderer, *stage)
            result = self.rewards.score(batch) if self.rewards else None
            completions, texts = batch.completions, batch.answers
        graded = []
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            words = self.words(texts[index])
            if answer.finish == "failed":  # through no fault of the model's
                graded.append(Graded(answer, completions[index], words, once({"failed": True}), {}))
                continue
            rewarded, line = _of_rewards(result, index) if result else ({}, {})
            last, parser = answer.completions[-1], self.parser
            response = parser.parse(last.prompt.ids.tolist(), last.ids, question.example.tools) if parser else None
            measured, more = self.metrics(question, words, response)
            call = response.message if response and response.calls and not response.malformed else None
            figures = rewarded | measured | _facts(answer)
            graded.append(Graded(answer, completions[index], words, figures, line | more, call))
        return graded


def _of_rewards(result: RewardResult, index: int) -> tuple[Figures, dict[str, Any]]:
    total, parts = result.totals[index], {name: each[index] for name, each in result.parts.items()}
    values = {"reward": total, **{f"reward/{name}": score for name, score in parts.items()}}
    values |= {f"logged/{name}": value for name, value in result.metrics.items()}
    extras = {name: each[index] for name, each in result.extras.items()}
    line = {"reward": total, "rewards": parts} | ({"extras": extras} if extras else {})
    return once({**values, "unscored": total is None}), line


def _facts(answer: Answer) -> Figures:
    length = sum(len(completion.ids) for completion in answer.completions)
    facts = once({"reply_length": length, "truncated": answer.finish == "length", "latent_rate": answer.thought})
    return facts | (_episode_facts(answer.episode) if answer.episode else {})


def _episode_facts(episode: Episode) -> Figures:
    facts = once({"turns": episode.turns, "out_of_turns": episode.finish == "turns", "failed": False})
    if episode.tools:
        facts |= once({"tool_calls": episode.tool_calls})
    return facts | ({"tool_errors": (episode.tool_errors, episode.tool_calls)} if episode.tool_calls else {})


def _reward_model(name: str, config: Config) -> Callable[..., list[float | None]]:
    """Loads when it is first called, by when `sapwood eval` has let go of the models that it measures."""
    placement = place(config.model)
    load = cache(lambda: RewardModelFunction(name, lambda name: make_scorer(load_classifier(name, placement), config)))
    if not is_classifier(name):
        load()  # refuses it now, before any completion is generated

    def reward_model(prompts: list[Text], completions: list[Text], tools: list[Any]) -> list[float | None]:
        return load()(prompts, completions, tools)

    return reward_model
