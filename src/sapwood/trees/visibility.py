"""Latent visual reasoning: the role of each token in a row, and who sees whom."""

from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

SLOT_TOKEN, START_TOKEN, END_TOKEN = "<abs_vis_token_pad>", "<abs_vis_token>", "</abs_vis_token>"
OPEN_TOKEN, CLOSE_TOKEN = "<observation>", "</observation>"
MARKUP = (SLOT_TOKEN, START_TOKEN, END_TOKEN, OPEN_TOKEN, CLOSE_TOKEN)  # in the order in which they are added


class Role(IntEnum):
    PROMPT = 0  # text before the first assistant turn's marker
    TEXT = 1  # any other text, from that marker on
    QUESTION_PATCH = 2
    QUESTION_FRAME = 3  # an image's other tokens: its delimiters, and any markers between its tiles
    AUXILIARY_PATCH = 4
    AUXILIARY_FRAME = 5
    START = 6
    SLOT = 7
    END = 8
    OPEN = 9  # an observation's tags, and its content
    OBSERVATION = 10
    CLOSE = 11


Flags = NDArray[np.bool_]
View = Literal["context", "own_image", "own_slots", "no_question_images", "question_text_and_slots"]


@dataclass(frozen=True)
class Rules:
    """The switches, which `config.latent` describes. As they stand here, attention is plainly causal."""

    hide_question_images: bool = False
    slots_see_context: bool = True
    hide_auxiliary_images: bool = False
    hide_slots: bool = False
    observations_see: View = "context"
    as_released: bool = False


@dataclass(frozen=True, eq=False)
class AttentionMask:
    """A row's mask. The tokens of a run see alike, so it takes a line for each run and not for each token."""

    runs: NDArray[np.int64]  # [length], each token's run
    allowed: Flags  # [runs, length], before causality
    sees_itself: Flags  # [runs]

    def of(self, queries: range) -> Flags:
        """[queries, keys up to the last query]: true where visible. No token sees one after it."""
        rows, keys = np.arange(queries.start, queries.stop)[:, None], np.arange(queries.stop)
        runs = self.runs[rows[:, 0]]
        return self.allowed[runs, : queries.stop] & (keys < rows) | self.sees_itself[runs, None] & (keys == rows)

    def lifted(self, tokens: Flags) -> "AttentionMask":
        """With plain causal attention for the runs of these `tokens`."""
        runs = np.isin(np.arange(len(self.allowed)), self.runs[tokens])
        return replace(self, allowed=self.allowed | runs[:, None], sees_itself=self.sees_itself | runs)

    @property
    def causal_length(self) -> int:
        """The number of leading tokens that see themselves and all that comes before them."""
        length = len(self.runs)
        first_hidden = np.where(self.allowed.all(1), length, self.allowed.argmin(1))
        departs = np.flatnonzero((first_hidden[self.runs] < np.arange(length)) | ~self.sees_itself[self.runs])
        return int(departs[0]) if len(departs) else length


def attention_mask(roles: NDArray[np.uint8], rules: Rules, dropped: Flags | None = None) -> AttentionMask:
    """The mask that `rules` give, less the `dropped` question patches for the text that follows the latents."""
    positions = np.arange(len(roles))
    question, auxiliary, slots = roles == Role.QUESTION_PATCH, roles == Role.AUXILIARY_PATCH, roles == Role.SLOT
    framed_question = question | (roles == Role.QUESTION_FRAME)
    # A step runs from one START to the next, and takes in the image before its own.
    steps = np.cumsum(roles == Role.START) + auxiliary
    ends = positions[roles == Role.END] if (roles == Role.END).any() else positions[framed_question]
    bounds = [0, *(np.flatnonzero(np.diff(roles)) + 1).tolist(), len(roles)]
    lines = []
    for start, stop in pairwise(bounds):
        role, step = int(roles[start]), steps == steps[start]  # numpy is slow to compare its own with a `Role`
        seen = np.ones(len(roles), dtype=np.bool_)
        # Each rule overrides those before it.
        if rules.hide_question_images and role != Role.QUESTION_PATCH:
            seen &= ~question
        if role == Role.SLOT:
            seen = np.ones_like(seen) if rules.slots_see_context else step & auxiliary
        if rules.hide_auxiliary_images:
            seen = np.where(auxiliary, step & (role in (Role.SLOT, Role.AUXILIARY_PATCH)), seen)
        if rules.hide_slots:
            seen &= ~slots
        if role == Role.OBSERVATION and steps[start]:
            seen = {
                "context": seen,
                "own_image": step & auxiliary,
                "own_slots": step & slots & (not rules.hide_slots),
                "no_question_images": seen & ~framed_question,
                "question_text_and_slots": (roles == Role.PROMPT) | slots,
            }[rules.observations_see]
        seen[start:stop] = True
        if rules.as_released and role == Role.AUXILIARY_PATCH:
            seen &= ~auxiliary
        if dropped is not None and len(ends) and start > ends[-1]:
            seen &= ~dropped
        lines.append(seen)
    sees_itself = ~(auxiliary[bounds[:-1]] & rules.as_released)
    return AttentionMask(np.repeat(np.arange(len(lines)), np.diff(bounds)), np.stack(lines), sees_itself)


def dropped_patches(roles: NDArray[np.uint8], share: float, seed: int) -> Flags:
    """The edge mask's columns: each question patch, independently, with probability `share`."""
    return (roles == Role.QUESTION_PATCH) & (np.random.default_rng(seed).random(len(roles)) < share)
