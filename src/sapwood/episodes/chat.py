"""An episode's calls to the model, which are sampled as the run says, counted and recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.config.rollout import RolloutSettings
from sapwood.episodes.episode import Episode, Finish
from sapwood.sampling.chat import Call, Chat, ChatFormat, LimitReached, Messages, Tools, Turn
from sapwood.sampling.completions import Job
from sapwood.sampling.sampler import Sampler


class EpisodeChat(Chat):
    def __init__(self, format: ChatFormat, sampler: Sampler, settings: RolloutSettings, seed: int | None) -> None:
        super().__init__(format, sampler, settings, seed)
        self.jobs: list[Job] = []
        self.limit: Finish | None = None  # that a call was refused for
        self._refusal: str | None = None  # why its last request could not be taken, if for no limit
        self._calls: dict[Job, Call] = {}

    @property
    def is_waiting(self) -> bool:
        """For the model."""
        return not all(job.is_done for job in reversed(self.jobs))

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
        with self._lock:
            if len(self.jobs) + n > self.settings.max_turns:
                self.limit = "turns"
                raise LimitReached(f"The episode has had its {self.settings.max_turns} turns. Raise rollout.max_turns.")
            try:
                allowed = self._allowed(asked or {})
                turn = super().submit(messages, tools, options=options, n=n, top_logprobs=top_logprobs, asked=allowed)
            except LimitReached:
                self.limit = "length"
                raise
            self.jobs += turn.jobs
            self._refusal = None
        return turn

    @property
    def default_stop(self) -> Sequence[str]:
        return ()  # the run's strings are no request's, and stay in the text, as they do in training

    def hear_of_refusal(self, message: str, is_too_long: bool) -> None:
        """From the endpoint. An agent may swallow the error, and give a reward that the model did not earn."""
        if is_too_long:
            self.limit = self.limit or "length"
        else:
            self._refusal = f"The agent's last request was refused: {message}"
            self.format.warn_once(f"A request of the agent's was refused: {message}")

    def _allowed(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """A call may end its completion sooner. It may not change the distribution, under which the loss is taken."""
        stop = asked.get("stop") or ()
        allowed: dict[str, Any] = {"stop": [*self.settings.stop, *([stop] if isinstance(stop, str) else stop)]}
        if (tokens := asked.get("max_new_tokens")) is not None:
            allowed["max_new_tokens"] = min(tokens, self.settings.max_new_tokens)
        own = dict(self.settings) | ({"temperature": 0} if self.seed is None else {})
        for key in asked.keys() - {"stop", "max_new_tokens"}:
            if asked[key] != own.get(key):
                governs = "its own seed" if key == "seed" else f"rollout.{key}={own.get(key)}"
                self.format.warn_once(f"The agent asks for a {key} of its own, and each episode keeps to {governs}.")
        return allowed

    def finish(self, turn: Turn, job: Job) -> Call:
        self._calls[job] = call = super().finish(turn, job)
        return call

    def record(self, episode: Episode) -> None:
        """Fills in what the model saw and wrote. It raises any fault of the sampler, which an agent may have hidden."""
        with self._lock:
            jobs = list(self.jobs)
        if error := next((job.error for job in jobs if job.error), None):
            raise error
        episode.failure = self._refusal or episode.failure
        calls = [self._calls[job] for job in jobs if job in self._calls]
        if len(calls) < len(jobs) and not episode.failure:
            self.format.warn_once("The agent hung up before a completion had ended. Such completions are not trained.")
        if not calls:
            cause = "The agent hung up on every call" if jobs else "The agent never called the model"
            cause = "Its prompt leaves no room in data.max_length" if self.limit else cause
            episode.failure = episode.failure or cause
            return
        episode.completions = [call.completion for call in calls]
        episode.prompt, episode.tools = calls[0].prompt.messages, calls[-1].prompt.tools
        episode.messages = [*calls[-1].prompt.messages, calls[-1].message]
        episode.finish = self.limit or ("length" if calls[-1].completion.truncated else "stop")
        # A call that the limit on tokens cut short is no error of the model's.
        malformed = sum(len(call.response.malformed) for call in calls if not call.completion.truncated)
        episode.tool_calls += malformed + sum(len(call.response.calls) for call in calls)
        episode.tool_errors += malformed
