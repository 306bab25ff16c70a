"""`sapwood generate`: answers one prompt, a file of prompts, or the turns of a chat."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.config.data import DataSettings, InMemory, Reading, Source
from sapwood.config.inference import GenerateConfig
from sapwood.data.formats.fields import Fields
from sapwood.data.formats.images import with_images
from sapwood.data.marks import without_unused_images
from sapwood.data.prepare import load_renderer, prepare
from sapwood.data.readers.sources import Rows
from sapwood.data.records import Example, Message, Picture, Record, RowError
from sapwood.data.templates import Renderer
from sapwood.data.templates.tool_calls import ResponseParser
from sapwood.data.vision.finding import Finder
from sapwood.data.wording import count
from sapwood.engine.scorer import Scorer
from sapwood.engine.setup import make_scorer
from sapwood.episodes.player import Player
from sapwood.errors import SapwoodError
from sapwood.evaluation.generator import Generator
from sapwood.evaluation.grading import Grader
from sapwood.evaluation.progress import Progress
from sapwood.evaluation.questions import Asker, Question, TooLong
from sapwood.evaluation.samples import Line, SamplesFile, line_of, samples_line
from sapwood.models.identity import weights_key
from sapwood.models.load import load_language_model
from sapwood.rewards.model import UNLIMITED
from sapwood.runtime.device import place
from sapwood.runtime.hashing import digest
from sapwood.runtime.heap import tune_allocator

logger = logging.getLogger(__name__)


def answer_rows(config: GenerateConfig, callback: Progress) -> Iterator[Line]:
    """A line for each input row, in file order. With no rows, the prompt is the one row."""
    return _with_totals(_lines(config, callback), config, callback)


def _lines(config: GenerateConfig, callback: Progress) -> Iterator[Line]:
    reserve, settings = config.rollout.max_new_tokens, _lines_as_prompts(config) if config.data.train else _row(config)
    data = prepare(settings, config.model, "prompts", config.train.seed, reserve=reserve, judged=config)
    for total in data.totals() if config.data.train else ():
        callback.note(total)
    table, renderer = data.train.table, data.renderer
    questions = Asker(renderer, data.max_length - reserve, config.system).questions(table, table.units.tolist())
    asked, grader = {question.row: question for question in questions}, Grader.of(config, renderer, questions)
    with ExitStack() as stack:
        if file := SamplesFile(Path(config.output).expanduser()) if config.output else None:
            stack.enter_context(file.locked())
        if config.rollout.has_episodes:
            grader = replace(grader, player=stack.enter_context(closing(Player(config, renderer, data.max_length))))
        elif any(question.example.tools for question in questions):
            grader = replace(grader, parser=ResponseParser.of(renderer))
        scorer, done = _load(config), 0
        if file:
            hashes = _hashes(config, scorer, [asked.get(row) for row in range(len(table))])
            if done := file.resume(hashes):
                callback.note(f"{file.path} has {done:,} of {count(len(table), 'row')} already.")
            yield from file.lines(done)
        left = [question for question in questions if question.row >= done]
        generator = Generator(scorer, renderer, config, config.n, grader.player)
        graded = grader(left, generator.answers(left, "Episodes" if grader.player else "Completions", callback))
        for row in range(done, len(table)):
            line = samples_line(asked[row], next(graded), renderer.system) if row in asked else line_of(row, None)
            yield file.append(line, hashes[row]) if file else line


def _hashes(config: GenerateConfig, scorer: Scorer, questions: Sequence[Question | None]) -> list[str]:
    """For each row, of all that decides its line, but for the user's code."""
    job = digest(weights_key(scorer.runner.model), json.dumps(config.deciding, sort_keys=True))
    examples = (question.example if question else None for question in questions)
    return [digest(job, *([*e.tree.branches[0].content(), ascii(dict(e.columns))] if e else ())) for e in examples]


def _with_totals(lines: Iterable[Line], config: GenerateConfig, callback: Progress) -> Iterator[Line]:
    rows, groups = 0, list[list[float | None]]()
    for line in lines:
        rows += 1
        groups += [line["scores"]] if "scores" in line else []
        yield line
    scored = [known for group in groups if (known := [score for score in group if score is not None])]
    if scored:
        mean, best = fmean(score for group in scored for score in group), fmean(map(max, scored))
        callback.note(
            f"The mean score is {mean:.3g}" + f", and that of each row's best {best:.3g}" * (config.n > 1) + "."
        )
    if unscored := sum(group.count(None) for group in groups):
        logger.warning("The reward gave None to %s, which training leaves out.", count(unscored, "completion"))
    if config.output:
        callback.note(f"{config.output} has all {count(rows, 'row')}.")


def _row(config: GenerateConfig) -> DataSettings:
    """A typed prompt, as a source."""
    style = config.data.style or ("chat" if config.image else None)
    is_plain = _is_plain(load_renderer(config.model, config.data), style)
    row: dict[str, Any] = {"prompt": config.prompt if is_plain else [{"role": "user", "content": config.prompt}]}
    row |= {"images": _image_paths(config)} if config.image else {}
    return config.data.model_copy(update={"train": (Source(path=InMemory([row])),), "cache": False})


def _image_paths(config: GenerateConfig) -> list[str]:
    return [str(Path(name).expanduser()) if name.startswith("~") else name for name in config.image]


def _lines_as_prompts(config: GenerateConfig) -> DataSettings:
    """Training reads a plain text file as text to imitate. Here each of its rows is a typed prompt."""

    def read(source: Source) -> Source:
        resolved = config.data.resolve(source)
        if resolved.columns or resolved.prompt_template or resolved.transform:
            return source
        if "text_unit" not in Rows(resolved, "data.train", ()).applicable:
            return source
        plain = _is_plain(load_renderer(config.model, config.data), resolved.style)
        return source.model_copy(update={"columns": {"prompt" if plain else "question": "text"}})

    return config.data.model_copy(update={"train": tuple(map(read, config.data.train))})


def _is_plain(renderer: Renderer, style: str | None) -> bool:
    return style == "plain" if style else not renderer.has_chat_template


def _load(config: GenerateConfig) -> Scorer:
    placement = place(config.model)
    tune_allocator(placement.device)
    return make_scorer(load_language_model(config.model, placement, config.adapter), config)


class Conversation:
    """Typed prompts, each answered after the turns before it. Plain text is continued with no history."""

    def __init__(self, config: GenerateConfig, *, chat: bool) -> None:
        """With `chat`, even a base model gets a template, unless the style is plain."""
        self._config, self._renderer = config, load_renderer(config.model, config.data)
        self._style = config.data.style or ("chat" if chat or config.image else None)
        if config.image:
            self._renderer.check_takes_images("The prompt", "remove image")
        self._images: Mapping[str, Picture] = {}
        length = min(config.data.max_length or UNLIMITED, self._renderer.context_length or UNLIMITED)
        self._ask = Asker(self._renderer, length - config.rollout.max_new_tokens, config.system)
        self._history: list[Message] = []
        self._warned: set[str] = set()
        self._turns = 0
        self._generator: Generator | None = None

    def load(self) -> Generator:
        """Reads the weights, once. `say` does so after it has found its prompt sound."""
        self._generator = self._generator or Generator(_load(self._config), self._renderer, self._config)
        return self._generator

    def say(self, text: str, write: Callable[[str], None]) -> dict[str, Any]:
        """Streams the completion to `write`, and gives its line. A failed or interrupted turn leaves no trace."""
        if self._config.image and not self._turns:
            text = self._with_images(text)
        history, example = self._fit(text)
        answer = self.load().stream(example, self._turns, write)
        if isinstance(example.prompt, list):
            # A template that ends its prompt at a colon writes the space after it again.
            completion = answer.text.removeprefix(" ")
            self._history = [*history, {"role": "user", "content": text}, {"role": "assistant", "content": completion}]
        self._turns += 1
        return line_of(self._turns - 1, answer)

    def _with_images(self, text: str) -> str:
        """The text with a mark for each image. They stay in the history for as long as their turn does."""
        paths, finder = _image_paths(self._config), Finder((str(Path.cwd()),), self._config.data.allow_image_urls)
        try:
            record = finder.find_all(with_images(Fields({"image": paths}, Reading()), Record(text)), 0, {})
        except RowError as error:
            raise SapwoodError(f"The prompt cannot be answered: {error}") from None
        self._images = record.images
        return str(record.prompt)

    def _fit(self, text: str) -> tuple[list[Message], Example]:
        """The prompt, after as much of the history as there is room for."""
        plain, history = _is_plain(self._renderer, self._style), self._history
        while True:
            record = Record(text if plain else [*history, {"role": "user", "content": text}])
            try:
                example, warnings = self._ask(without_unused_images(replace(record, images=self._images)), self._style)
                break
            except RowError as error:
                if not (history and isinstance(error, TooLong)):
                    raise SapwoodError(f"The prompt cannot be answered: {error}") from None
                history = history[2:]
        if len(history) < len(self._history):
            warnings = [*warnings, "The chat has outgrown the context, so its oldest turns are forgotten."]
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                logger.warning("%s", warning)
        return history, example
