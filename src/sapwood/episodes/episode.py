"""An episode: what the model wrote at each turn, and the tree that those turns make."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sapwood.sampling.completions import Completion
from sapwood.trees.tree import Branch, common_prefix

Finish = Literal["stop", "length", "turns", "failed"]


@dataclass
class Episode:
    completions: list[Completion] = field(default_factory=list)  # one for each turn, in order
    finish: Finish = "stop"
    failure: str | None = None  # what the set-up got wrong, for which the episode is left out
    reward: float | None = None  # all that its environment or agent gave
    reward_name: str | None = None  # that it is logged under
    turn_rewards: dict[int, float] = field(default_factory=dict)  # the part of that which a turn earned, by its index
    prompt: list[Any] = field(default_factory=list)  # the messages of its first call
    messages: list[Any] = field(default_factory=list)  # those of its last call, and all that followed
    tools: list[dict[str, Any]] | None = None  # that its last call was offered
    tool_calls: int = 0
    tool_errors: int = 0  # calls that were malformed, named no tool, or raised
    ticket: int | None = None  # for its environment, which stays with the `Player`

    @classmethod
    def of(cls, completion: Completion) -> "Episode":
        """A completion on its own is an episode of one turn."""
        return cls([completion], "length" if completion.truncated else "stop")

    @property
    def turns(self) -> int:
        return len(self.completions)

    @property
    def ids(self) -> list[int]:
        """Those that were sampled."""
        return [token for completion in self.completions for token in completion.ids]

    @property
    def text(self) -> str:
        """What the model said last."""
        return next((_text(message) for message in reversed(self.messages) if message["role"] == "assistant"), "")

    @property
    def branches(self) -> tuple[Branch, ...]:
        """Each sampled token is trained in one of them, after the tokens that it was sampled after."""
        return tuple(branch for branch, _ in self._paths)

    @property
    def places(self) -> tuple[NDArray[np.int64], ...]:
        """For each of `branches`, where its trained tokens are among all of the episode's, in the order of sampling."""
        return tuple(places for _, places in self._paths)

    @cached_property
    def _paths(self) -> list[tuple[Branch, NDArray[np.int64]]]:
        """A turn extends a path that its prompt begins with, and otherwise starts one of its own."""
        paths: list[tuple[Branch, NDArray[np.int64]]] = []
        done = 0
        for completion in self.completions:
            branch = completion.branch()
            places = done + np.arange(branch.trained_count)
            done += len(places)
            for index, (path, earlier) in reversed(list(enumerate(paths))):
                if common_prefix(path.symbols, completion.prompt.symbols) == len(path):
                    trained = np.concatenate([path.trained, branch.trained[len(path) :]])
                    paths[index] = replace(branch, trained=trained), np.concatenate([earlier, places])
                    break
            else:
                paths.append((branch, places))
        return paths

    def token_rewards(self) -> list[float]:
        """For each of `ids`. A turn's reward lies on its last token."""
        ends = list(accumulate(len(completion.ids) for completion in self.completions))
        rewards = [0.0] * ends[-1]
        for turn, reward in self.turn_rewards.items():
            rewards[ends[turn] - 1] = reward
        return rewards

    def line(self) -> dict[str, Any]:
        """Its part of a line of samples.jsonl."""
        sequences = [{"ids": each.ids.tolist(), "trained": each.trained.astype(int).tolist()} for each in self.branches]
        counts = {"turns": self.turns, "tool_calls": self.tool_calls, "tool_errors": self.tool_errors}
        line = {"reply": self.text, "finish": self.finish, **counts, "messages": self.messages, "sequences": sequences}
        return line | ({"failure": self.failure} if self.failure else {})


def _text(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
