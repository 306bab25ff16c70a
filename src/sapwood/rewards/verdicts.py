"""Gets a judge's verdicts, from a local model or from an OpenAI-compatible endpoint, and caches them."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from sapwood.config.inference import ModelConfig
from sapwood.config.model import ModelSettings
from sapwood.config.rewards import JUDGE_KEY, JudgeSettings
from sapwood.data.records import Message, Record, RowError
from sapwood.data.templates import Renderer
from sapwood.data.wording import printable
from sapwood.engine.scorer import Scorer
from sapwood.engine.setup import make_scorer
from sapwood.errors import SapwoodError, first_line, require
from sapwood.models.identity import fingerprint
from sapwood.models.load import is_classifier, load_language_model
from sapwood.rewards.answers import after_reasoning
from sapwood.rewards.model import UNLIMITED
from sapwood.runtime.caches import ScoreCache
from sapwood.runtime.device import place
from sapwood.runtime.hashing import digest

logger = logging.getLogger(__name__)

RETRIES = 5  # the client's own: after a lost connection, 408, 409, 429 and 5xx, with backoff or as Retry-After says
SECONDS_A_CALL = 120


@dataclass(frozen=True)
class Scale:
    """A task for a judge, and the verdicts that it may give."""

    task: str
    label: str
    values: Mapping[str, float]

    @property
    def lines(self) -> list[str]:
        return [f"{self.label}: {verdict}" for verdict in self.values]

    @property
    def choices(self) -> str:
        return ", ".join(f'"{line}"' for line in self.lines)

    def read(self, reply: str) -> float | None:
        """Only the last line or sentence counts, so that a verdict which the judge quotes from the answer does not."""
        last, label = after_reasoning(reply).strip().rpartition("\n")[2].casefold(), self.label.casefold()
        last = re.sub(rf"^.*[.!?] (?=[*_]*{label}[^\"`]*$)", "", last)
        verdict = rf"(?:(?:final )?{label}\s*:\s*)?(?:answer )?(\w+)(?: ?/ ?5)?\.?"
        found = re.fullmatch(verdict, re.sub(r"[*_`\"#]", "", last).strip())
        return {verdict.casefold(): value for verdict, value in self.values.items()}.get(found[1]) if found else None


class LocalJudge:
    """Writes nothing. A question and its verdicts are one tree, and the result is the mean under their probabilities.

    The weights load at the first question, by when `sapwood eval` has let go of the models that it judges.
    """

    def __init__(self, model: ModelSettings) -> None:
        if is_classifier(model):
            raise SapwoodError(f"The judge {model.name} is a reward model. Use it as reward={model.name}.")
        self._model, self._renderer, self._has_warned = model, Renderer.load(model), False

    @cached_property
    def _loaded(self) -> tuple[Scorer, ScoreCache]:
        model = load_language_model(self._model, place(self._model))
        return make_scorer(model, ModelConfig(model=self._model)), ScoreCache(fingerprint(model).scores)

    def __call__(self, questions: Sequence[str], scale: Scale) -> list[float | None]:
        if not questions:
            return []
        verdicts = tuple([Message(role="assistant", content=line)] for line in scale.lines)
        asked = (f"{question} Reply with only one of: {scale.choices}." for question in questions)
        records = [Record([Message(role="user", content=text)], verdicts) for text in asked]
        limit = self._renderer.context_length or UNLIMITED
        rendered = self._renderer.render(records, "scored", max_length=limit, truncation="drop")
        trees = [None if isinstance(row, RowError) else row.tree for row in rendered]
        if not all(trees) and not self._has_warned:
            self._has_warned = True
            logger.warning("The judge %s gives None to a case that is over its %d tokens.", self._model.name, limit)
        keys = [digest("judge", *(part for b in t.branches for part in b.content())) if t else None for t in trees]
        scorer, cache = self._loaded
        new = {key: tree for key, tree in zip(keys, trees, strict=True) if key and tree and key not in cache}
        cache.update(dict(zip(new, scorer.sums(list(new.values())), strict=True)))
        cache.save()
        values = torch.tensor(list(scale.values.values()))
        return [float(torch.tensor(cache[key]).softmax(0) @ values) if key else None for key in keys]


class _Refused(Exception):
    """The endpoint will not take one request, as when it is too long or a filter stops it."""


class EndpointJudge:
    """It reasons in writing, and ends with its verdict."""

    def __init__(self, settings: JudgeSettings) -> None:
        require("openai", "judge", "A judge behind a url")
        import openai

        self._settings, self._key = settings, os.environ.get(JUDGE_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SapwoodError(f"{JUDGE_KEY} holds a character that no key has. Set it again.")
        # The client would fall back on OPENAI_API_KEY, which is not meant for just any host.
        self._client = openai.OpenAI(
            base_url=settings.url, api_key=self._key or "none", max_retries=RETRIES, timeout=SECONDS_A_CALL
        )
        self._request: dict[str, Any] = {"model": settings.model.name, "max_completion_tokens": settings.max_new_tokens}
        if settings.temperature is not None:
            self._request["temperature"] = settings.temperature
        self._cache = ScoreCache(digest("judge", str(settings.url), json.dumps(self._request)))
        self._has_answered = self._has_warned = False

    def __call__(self, questions: Sequence[str], scale: Scale) -> list[float | None]:
        ending = f" Reason briefly, and then end with a line that is one of: {scale.choices}."
        keys = [digest(question, ending) for question in questions]
        new = {key: question + ending for key, question in zip(keys, questions, strict=True) if key not in self._cache}
        self._has_answered |= len(new) < len(set(keys))
        faults, pool = [], ThreadPoolExecutor(self._settings.concurrency)
        try:
            for key, reply in zip(new, pool.map(self._reply, new.values()), strict=True):
                self._has_answered |= isinstance(reply, str)
                if isinstance(reply, str) and (value := scale.read(reply)) is not None:
                    self._cache[key] = [value]
                else:
                    faults.append(f"it ended {reply[-80:]!r}" if isinstance(reply, str) else str(reply))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._cache.save()
        if faults and not self._has_answered:
            raise self._failure(f"gave no reply to any case: {faults[0]}", "Check the judge's settings.")
        if faults and not self._has_warned:
            self._has_warned = True
            logger.warning("A judge's verdict that cannot be read is None. In the first, %s.", faults[0])
        return [self._cache[key][0] if key in self._cache else None for key in keys]

    def _reply(self, question: str) -> str | _Refused:
        import openai

        messages: Any = [{"role": "user", "content": question}]
        try:
            response = self._client.chat.completions.create(messages=messages, **self._request)
        except openai.APIStatusError as error:
            if error.status_code in (400, 413):
                return _Refused(f"the request was refused: {self._gist(error)}")
            remedy = f"Put its key in {JUDGE_KEY}." if error.status_code in (401, 403) else "Check the url and model."
            remedy = "Lower the judge's concurrency, or check your quota." if error.status_code == 429 else remedy
            raise self._failure(f"failed: {self._gist(error)}", remedy) from None
        except (openai.OpenAIError, ValueError) as error:
            raise self._failure(f"failed: {self._gist(error)}", "Check the url, and that the server is up.") from None
        if not getattr(response, "choices", None):
            raise self._failure("did not answer with a chat completion", "Its url usually ends in /v1.")
        if response.choices[0].finish_reason == "length":
            return f"(cut at the judge's max_new_tokens, {self._settings.max_new_tokens})"
        return response.choices[0].message.content or ""

    def _failure(self, cause: str, remedy: str) -> SapwoodError:
        return SapwoodError(f"The judge at {self._settings.url} {cause}. {remedy}")

    def _gist(self, error: Exception) -> str:
        """A server may quote the key in its error, and messages go to the run's log."""
        return printable(first_line(error).replace(self._key, "***") if self._key else first_line(error))[:300]
