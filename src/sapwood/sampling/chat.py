"""From messages and tools to the assistant's next message: the one path of tools, environments, agents and `serve`."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from sapwood.config.data import Reading
from sapwood.config.explain import explain
from sapwood.config.rollout import RolloutSettings
from sapwood.data.formats.fields import Fields
from sapwood.data.formats.images import with_images
from sapwood.data.formats.messages import as_messages
from sapwood.data.formats.tools import as_tools
from sapwood.data.records import Message, Record, RowError
from sapwood.data.templates import Renderer
from sapwood.data.templates.assembly import Prompt
from sapwood.data.templates.branches import Ids
from sapwood.data.templates.tool_calls import Response, ResponseParser
from sapwood.data.vision.budgets import OverBudget
from sapwood.data.vision.finding import Finder
from sapwood.data.wording import printable
from sapwood.errors import SapwoodError
from sapwood.runtime.hashing import derive, digest
from sapwood.sampling.awaiting import completed
from sapwood.sampling.completions import Completion, Job, Request
from sapwood.sampling.sampler import Sampler
from sapwood.trees.tree import Branch

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_NOT_A_FILE = re.compile(r"data:|https?://", re.IGNORECASE)
_MOST_WARNINGS = 100  # since a client can cause any number of them
_ID_LENGTH = 9  # of a tool call's id, which is what Mistral's templates demand


class LimitReached(SapwoodError):
    """A chat can have no further turn."""


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[Any]  # as rewards and logs have them
    tools: list[dict[str, Any]] | None
    rendered: Prompt

    @property
    def branch(self) -> Branch:
        return self.rendered.branch


@dataclass(frozen=True)
class Turn:
    """A request that is under way."""

    prompt: ChatPrompt
    jobs: list[Job]


@dataclass(frozen=True)
class Call:
    """One completion of a chat."""

    prompt: ChatPrompt
    completion: Completion
    response: Response
    message: Message  # the response's, with an id for each tool call


class ChatFormat:
    """How one model's chats are written and read. Any thread may use it."""

    def __init__(self, renderer: Renderer, max_length: int, allow_image_urls: bool = False) -> None:
        self.renderer, self.max_length, self.parser = renderer, max_length, ResponseParser.of(renderer)
        self._finder = Finder((), allow_image_urls)
        self._lock = threading.Lock()  # a tokenizer serves one caller at a time
        self._warned: set[str] = set()

    def prompt(
        self, messages: Messages, tools: Tools, options: Mapping[str, Any] | None, known: Mapping[str, Ids]
    ) -> ChatPrompt:
        """`messages` and `tools` are in any spelling that a data file may have. `known` is as in `Renderer.prompt`."""
        if tools:
            self.check_tools()
        try:
            record = self._record(messages, tools, options or {})
            with self._lock:
                rendered = self.renderer.prompt(record, known)
        except OverBudget as error:
            raise LimitReached(f"The chat's images do not fit: {error}.") from None
        except RowError as error:
            raise SapwoodError(printable(f"The chat cannot be rendered: {error}")) from None
        for warning in rendered.warnings:
            if "data.allow_control_tokens" not in warning:  # here that would let a tool forge a turn
                self.warn_once(warning)
        return ChatPrompt(list(self.renderer.prompt_of(record)), record.tools, rendered)

    def _record(self, messages: Messages, tools: Tools, options: Mapping[str, Any]) -> Record:
        fields = Fields({}, Reading())
        chat = as_messages(list(messages), "messages", fields.ledger)
        definitions = as_tools(list(tools), "tools", fields.ledger) if tools else None
        for leftover in fields.ledger.leftovers():
            if not leftover.is_harmless:
                self.warn_once(f"A chat has '{leftover.path[:80]}', which the model is not shown.")
        record = with_images(fields, Record(chat, tools=definitions, template_options=options, is_prefilled=True))
        for picture in record.images.values():
            self.renderer.check_takes_images("The chat", "leave it out")
            if isinstance(picture.source, str) and not _NOT_A_FILE.match(picture.source):
                raise RowError(f"'{picture.place}' names a file, and a chat may read none. Give the image itself.")
        return self._finder.find_all(record, 0, {})

    def continued(self, prompt: Prompt, completion: Completion) -> tuple[str, Ids]:
        """The text and the ids of a prompt and its completion, less the stop token, which a template may replace."""
        ids = completion.ids[:-1] if completion.ids[-1] in self.renderer.stop_ids else completion.ids
        # The first token of a text can lose its space, so it is decoded after the prompt's last.
        lead = prompt.ids[-1:].tolist()
        with self._lock:
            before, text = self.renderer.tokenizer.decode([lead, lead + ids], clean_up_tokenization_spaces=False)
        return prompt.text + text.removeprefix(before), np.array([*prompt.ids, *ids], dtype=np.int32)

    def check_tools(self) -> None:
        """Fails unless a tool call, as the template writes it, is read back as it was."""
        self.parser.check()
        if self.parser.warning:
            self.warn_once(self.parser.warning)

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(warning)
            logger.warning("%s", printable(warning))


class Chat:
    """One client's calls to a model. Any thread may use it.

    Where a prompt holds an earlier completion, as the same text, it takes the ids that were sampled. Tokenising that
    text could give others, and the model would then go on from what it never wrote.
    """

    def __init__(self, format: ChatFormat, sampler: Sampler, settings: RolloutSettings, seed: int | None) -> None:
        """With no `seed` it is greedy."""
        self.format, self.sampler, self.settings, self.seed = format, sampler, settings, seed
        self._lock = threading.RLock()
        self._known: dict[str, Ids] = {}
        self._asked = Counter[str]()  # how many completions each prompt has had

    @property
    def default_stop(self) -> Sequence[str]:
        """The stop strings of a request that names none."""
        return self.settings.stop

    def submit(
        self,
        messages: Messages,
        tools: Tools = None,
        *,
        options: Mapping[str, Any] | None = None,
        n: int = 1,
        top_logprobs: int = 0,
        asked: Mapping[str, Any] | None = None,
    ) -> Turn:
        """Starts `n` completions. `asked` holds any `rollout` settings of the request's own, and its `seed`."""
        changes = dict(asked or {})
        seed, settings = changes.pop("seed", self.seed), self._settings(changes)
        with self._lock:
            prompt = self.format.prompt(messages, tools, options, self._known)
            branch, room = prompt.branch, self.format.max_length - len(prompt.branch)
            if room < 1:
                raise LimitReached(
                    f"The chat has {len(branch):,} tokens, which leaves no room in {self.format.max_length:,}. "
                    "Shorten it, or raise data.max_length if the model's context allows."
                )
            # A turn is known by its prompt, and not by its number, which for calls made at once depends on timing.
            key = digest(branch.symbols)
            first, self._asked[key] = self._asked[key], self._asked[key] + n
        is_greedy = seed is None or settings.temperature == 0
        seeds = [None if is_greedy else derive(seed, "turn", key, first + index) for index in range(n)]
        settings = settings.model_copy(update={"max_new_tokens": min(settings.max_new_tokens, room)})
        request = Request(branch.ids, seeds, branch.images, settings=settings, keep=True, top_logprobs=top_logprobs)
        return Turn(prompt, self.sampler.submit(request))

    def finish(self, turn: Turn, job: Job) -> Call:
        """For a job that has ended well."""
        prompt, completion = turn.prompt, job.completion
        response = self.format.parser.parse(prompt.branch.ids.tolist(), completion.ids, prompt.tools)
        message = response.message.copy()
        text, ids = self.format.continued(prompt.rendered, completion)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{"id": digest(ids, str(i))[:_ID_LENGTH], **call} for i, call in enumerate(calls)]
        with self._lock:
            self._known[text] = ids
        return Call(prompt, completion, response, message)

    async def complete(
        self, messages: Messages, tools: Tools = None, *, options: Mapping[str, Any] | None = None
    ) -> Call:
        turn = self.submit(messages, tools, options=options)
        await completed(self.sampler, turn.jobs[0])
        return self.finish(turn, turn.jobs[0])

    def _settings(self, changes: Mapping[str, Any]) -> RolloutSettings:
        try:
            return RolloutSettings(**dict(self.settings) | dict(changes)) if changes else self.settings
        except ValidationError as error:
            raise SapwoodError(explain(error, list(RolloutSettings.model_fields), "")) from None
