"""The groups that servers sample ahead of the steps that train on them."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from sapwood.client.served import ServedPolicy
from sapwood.data.records import Example
from sapwood.methods.base import Context
from sapwood.runtime.hashing import digest
from sapwood.sampling.sampler import Sampler

Group = TypeVar("Group")


class Place(NamedTuple):
    """A prompt's place in the order of the data, which decides its seeds whichever step trains it."""

    step: int
    row: int


class RolloutQueue(Generic[Group]):
    """A step takes the groups that have ended, the oldest first, and waits for a slow one only at its last chance.

    Sampling runs half of `max_staleness` ahead, which leaves the other half for slow groups to be overtaken in. So no
    group is dropped.
    """

    def __init__(
        self, context: Context, served: ServedPolicy, play: Callable[[Example, Place, Sampler], Group]
    ) -> None:
        config = context.config
        self._served, self._play, self._steps = served, play, context.steps
        self._staleness = config.rollout.max_staleness
        self._batch = lru_cache(2 * self._staleness + 2)(context.batch)
        self._order = digest(context.data.fingerprint, repr((config.train.seed, config.train.batch_size)))
        self._order += "-shuffled" * config.data.shuffle
        self._drawn = context.start  # the last step whose prompts have been drawn
        self._taken: dict[int, Collection[Place]] = {}  # by the last step that has asked
        self._owed: list[Place] = []  # the prompts drawn that no step before that one has trained, in order
        self._due: dict[Place, int] = {}  # for those that are under way, the last step that may train them

    def take(self, step: int) -> tuple[list[Place], list[Example], list[Group]]:
        """As many groups as `step` has prompts."""
        self._owed, self._taken = self.state(step - 1)["owed"], {}
        last = min(step + math.ceil(self._staleness / 2), self._steps)
        for self._drawn in range(self._drawn + 1, last + 1):  # noqa: B020
            self._owed += [Place(self._drawn, row) for row in range(len(self._batch(self._drawn)))]
        new = [place for place in self._owed[: self._room(step, last)] if place not in self._due]
        self._due |= dict.fromkeys(new, min(step + self._staleness, self._steps))
        self._served.start([(place, partial(self._play, self._example(place), place)) for place in new])
        self._taken[step] = groups = self._served.wait(partial(self._choose, step))
        self._due = {place: due for place, due in self._due.items() if place not in groups}
        return list(groups), list(map(self._example, groups)), list(groups.values())

    def state(self, steps_done: int) -> dict[str, Any]:
        """A step that has failed still owes the groups that it took."""
        trained = self._taken.get(steps_done, ())
        return {"order": self._order, "drawn": self._drawn, "owed": [p for p in self._owed if p not in trained]}

    def restore(self, state: Mapping[str, Any]) -> None:
        """What was under way is sampled again. A fork that has other prompts, or another order, owes nothing."""
        if state.get("order") == self._order:
            self._drawn, self._owed = state["drawn"], [Place(*place) for place in state["owed"]]

    def _choose(self, step: int, ended: Collection[Place]) -> list[Place] | None:
        """None while too few have ended, or the steps up to some group's last could not take all that are due by it."""
        size = self._room(step, step)
        chosen = [place for place in self._due if place in ended][:size]
        left = [self._due[place] for place in self._due.keys() - chosen]
        fits = all(sum(due <= last for due in left) <= self._room(step + 1, last) for last in set(left))
        return chosen if fits and len(chosen) == size else None

    def _room(self, first: int, last: int) -> int:
        """The groups that these steps train."""
        return sum(len(self._batch(step)) for step in range(first, last + 1))

    def _example(self, place: Place) -> Example:
        return self._batch(place.step)[place.row]
