"""The verdicts that a judge may give, and a judge behind an OpenAI-compatible endpoint."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sapwood.config.rewards import JUDGE_KEY, JudgeSettings
from sapwood.data.wording import printable
from sapwood.errors import SapwoodError, first_line, require
from sapwood.rewards.answers import after_reasoning
from sapwood.runtime.caches import ScoreCache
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
        last, label = after_reasoning(reply).strip("` \r\n\t").rpartition("\n")[2].casefold(), self.label.casefold()
        last = re.sub(rf"^.*[.!?] (?=[*_]*{label}[^\"`]*$)", "", last)
        verdict = rf"(?:(?:- |final )?{label}\s*:\s*)?(?:answer )?(\w+)(?: ?/ ?5| out of 5)?(?: \([a-z ]+\))?\.?"
        found = re.fullmatch(verdict, re.sub(r"[*_`\"#]", "", last).strip())
        return {verdict.casefold(): value for verdict, value in self.values.items()}.get(found[1]) if found else None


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
        # The client would fall back on the credentials in OPENAI_*, which are not meant for just any host.
        key = self._key or "none"
        headers: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=key,
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            max_retries=RETRIES,
            timeout=SECONDS_A_CALL,
        )
        self._request: dict[str, Any] = {"model": settings.model.name, "max_completion_tokens": settings.max_new_tokens}
        if settings.temperature is not None:
            self._request["temperature"] = settings.temperature
        self._cache = ScoreCache(digest("judge", str(settings.url), json.dumps(self._request)))
        self._answered: str | None = None  # any question that it has taken
        self._has_warned = False

    def __call__(self, questions: Sequence[str], scale: Scale) -> list[float | None]:
        ending = f" Reason briefly, and then end with a line that is one of: {scale.choices}."
        keys = [digest(question, ending) for question in questions]
        asked = {key: question + ending for key, question in zip(keys, questions, strict=True)}
        new = {key: question for key, question in asked.items() if key not in self._cache}
        self._answered = next((asked[key] for key in asked if key not in new), self._answered)
        faults, pool, reply = [], ThreadPoolExecutor(self._settings.concurrency), None
        try:
            for key, reply in zip(new, pool.map(self._reply, new.values()), strict=True):
                self._answered = new[key] if isinstance(reply, str) else self._answered
                if isinstance(reply, str) and (value := scale.read(reply)) is not None:
                    self._cache[key] = [value]
                else:
                    faults.append(f"it ended {reply[-80:]!r}" if isinstance(reply, str) else str(reply))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._cache.save()
        # A spent quota is refused as a long case is. Only then is a case that was taken before refused too.
        if isinstance(reply, _Refused) and not (self._answered and isinstance(self._reply(self._answered), str)):
            raise self._failure(f"gives no reply to any case: {reply}", "Check the judge's settings, and your quota.")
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
