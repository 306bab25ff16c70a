"""Lays one of Monet's rows out for a stage of latent training, and for that stage's teacher.

The row is tokenised once, with one token for each image. So every layout of it has the same text tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from sapwood.config.data import ImageBudget
from sapwood.config.latent import LatentSettings
from sapwood.data import marks
from sapwood.data.images.imager import Imager, Shown
from sapwood.data.observations import Span, overlapping, strip_tags
from sapwood.data.records import Record
from sapwood.data.rendering.branches import Ids, Run
from sapwood.data.rendering.encoder import Encoder, Piece
from sapwood.data.rendering.images import image_places
from sapwood.data.rendering.limits import Rendered, Truncation, dropped
from sapwood.errors import SapwoodError
from sapwood.trees.roles import CLOSE_TOKEN, END_TOKEN, MARKUP, OPEN_TOKEN, SLOT_TOKEN, START_TOKEN, Role
from sapwood.trees.tree import Branch, Image, Tree
from sapwood.trees.visibility import Rules

Roles = NDArray[np.uint8]


@dataclass(frozen=True)
class _Block:
    """What an image's one token becomes: the image, a block of latents, or both."""

    ids: Ids
    roles: Roles
    image: Image | None


@dataclass(frozen=True)
class LatentLayout:
    stage: int
    slots: int
    emphasis: float
    observations_only: bool
    keeps_tags: bool
    require_observation: bool
    budget: ImageBudget
    teacher_budget: ImageBudget | None
    ids: Mapping[str, int]  # of the markup
    rules: Rules = field(repr=False)  # for `inspect` to draw; they have no bearing on the tokens

    @classmethod
    def of(cls, settings: LatentSettings, budget: ImageBudget, added: Mapping[str, int]) -> "LatentLayout":
        if missing := [token for token in MARKUP if token not in added]:
            raise SapwoodError(f"The model's tokenizer lacks {missing[0]}. Add it to model.special_tokens.")
        return cls(
            settings.stage,
            settings.slots,
            settings.emphasis,
            settings.observations_only,
            settings.observation_tags,
            settings.require_observation,
            *settings.image_budgets(budget),
            {token: added[token] for token in MARKUP},
            settings.rules,
        )

    def spelled(self, text: str) -> tuple[str, list[Span]]:
        """The text for the tokenizer, and its observations, which include their tags if those are kept."""
        if self.keeps_tags:
            text = text.replace(marks.OPEN, marks.OPEN + OPEN_TOKEN).replace(marks.CLOSE, CLOSE_TOKEN + marks.CLOSE)
        return strip_tags(text, marks.OPEN, marks.CLOSE)

    def tokenise(self, path: Sequence[Piece], encoder: Encoder, response: int) -> tuple[Run, Roles]:
        """`response` is the character of the first piece at which the first assistant turn's marker begins."""
        parts, roles = [], []
        for index, piece in enumerate(path):
            text, spans = self.spelled(piece.text)
            ids, offsets = encoder.locate(Piece(text, self.spelled(piece.before)[0]))
            role = np.where(overlapping(offsets, spans), Role.OBSERVATION, Role.TEXT).astype(np.uint8)
            if not index:
                role[~overlapping(offsets, [(response, len(text) + 1)])] = Role.PROMPT
            for token, tag in ((OPEN_TOKEN, Role.OPEN), (CLOSE_TOKEN, Role.CLOSE)):
                role[(role == Role.OBSERVATION) & (ids == self.ids[token])] = tag
            parts.append(ids)
            roles.append(role)
        run, role = Run.join(parts, [piece.weight for piece in path]), np.concatenate(roles)
        run.weights[np.isin(run.ids, list(self.ids.values()))] = 0
        if self.observations_only:
            run.weights[role != Role.OBSERVATION] = 0
        else:
            run.weights[role == Role.OBSERVATION] *= self.emphasis
        return run, role

    def render(
        self, record: Record, run: Run, roles: Roles, imager: Imager | None, max_length: int, truncation: Truncation
    ) -> Rendered:
        places = image_places(run, imager.patch_id) if imager else np.empty(0, np.int64)
        views = [(self.stage, self.budget), *([(self.stage - 1, self.teacher_budget)] if self.teacher_budget else [])]
        layouts = [dict(zip(places.tolist(), self._blocks(record, run, imager, *view), strict=True)) for view in views]
        lengths = np.max([_widths(run, blocks).cumsum() for blocks in layouts], axis=0)
        ends = np.setdiff1d(np.flatnonzero(run.weights), places)  # a row may be cut after any of these
        if not len(ends):
            return dropped("it has nothing to train")
        excess = None
        if lengths[ends[-1]] > max_length:
            excess = f"it has {lengths[ends[-1]]} tokens, over data.max_length={max_length}"
            ends = ends[lengths[ends] <= max_length]
            if truncation == "drop" or not len(ends):
                return dropped(excess)
            if self.require_observation and not (roles[ends] == Role.OBSERVATION).any():
                return dropped(f"{excess}, and no observation within that")
        student, *teacher = (self._branch(run, roles, blocks, ends[-1] + 1) for blocks in layouts)
        untrained = tuple(replace(branch, trained=np.zeros_like(branch.trained), weights=None) for branch in teacher)
        rendered = Rendered(Tree((student,)), teacher=Tree(untrained) if untrained else None)
        return replace(rendered, status="truncated", reason=excess) if excess else rendered

    def _blocks(self, record: Record, run: Run, imager: Imager | None, stage: int, budget: ImageBudget) -> list[_Block]:
        if imager is None or not run.marks:
            return []
        shown = imager.show(record.images, budget)  # in stage 3 too, where auxiliary images only take their share
        answers = "".join(text for role, text in marks.texts(record) if role == "assistant")
        return [self._block(shown[mark], imager.patch_id, stage if mark in answers else None) for mark in run.marks]

    def _block(self, shown: Shown, patch_id: int, stage: int | None) -> _Block:
        """A question's image has no stage: it is always itself."""
        ids, image = shown
        patch = Role.QUESTION_PATCH if stage is None else Role.AUXILIARY_PATCH
        frame = Role.QUESTION_FRAME if stage is None else Role.AUXILIARY_FRAME
        roles = np.where(ids == patch_id, patch, frame).astype(np.uint8)
        if stage is None or stage == 1:
            return _Block(ids, roles, image)
        widths = [1, self.slots, 1]
        latents = np.array([self.ids[token] for token in (START_TOKEN, SLOT_TOKEN, END_TOKEN)], np.int32).repeat(widths)
        theirs = np.array([Role.START, Role.SLOT, Role.END], np.uint8).repeat(widths)
        if stage == 3:
            return _Block(latents, theirs, None)
        return _Block(np.concatenate([ids, latents]), np.concatenate([roles, theirs]), image)

    def _branch(self, run: Run, roles: Roles, blocks: Mapping[int, _Block], length: int) -> Branch:
        widths = _widths(run, blocks)[:length]
        places = np.arange(length).repeat(widths)
        ids, weights, roles = run.ids[places], run.weights[places], roles[places]
        starts, images = widths.cumsum() - widths, []
        for place, block in blocks.items():
            if place >= length:
                break
            start = int(starts[place])
            span = slice(start, start + len(block.ids))
            is_trained = bool(run.weights[place]) and not self.observations_only
            ids[span], roles[span], weights[span] = block.ids, block.roles, is_trained & (block.roles == Role.START)
            if block.image:
                images.append(replace(block.image, start=start, stop=start + block.image.stop))
        return replace(Run(ids, weights, images=tuple(images)).branch(), roles=roles)


def _widths(run: Run, blocks: Mapping[int, _Block]) -> NDArray[np.int64]:
    widths = np.ones(len(run.ids), dtype=np.int64)
    widths[list(blocks)] = [len(block.ids) for block in blocks.values()]
    return widths
