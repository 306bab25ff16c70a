"""The second half of rendering: tokenises drafts, and joins their ids into trees that fit the limit."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from sapwood.config.data import ImageBudget
from sapwood.data.formats.monet import opening
from sapwood.data.marks import IMAGES, without_unused_images
from sapwood.data.records import Kind, Record, RowError, Tokens
from sapwood.data.templates.branches import Frame, Ids, TokenSequence, merge_turns, text_sequences, token_sequences
from sapwood.data.templates.chats import Path
from sapwood.data.templates.controls import any_of
from sapwood.data.templates.drafts import Draft, Drafter
from sapwood.data.templates.encoder import TextSegment
from sapwood.data.templates.images import with_image_tokens
from sapwood.data.templates.latents import LatentLayout
from sapwood.data.templates.limits import Rendered, Truncation, dropped, fit, unended
from sapwood.data.vision.budgets import OverBudget
from sapwood.data.vision.processor import ImageProcessor
from sapwood.trees.tree import Branch

_SMALLER_IN_TRAINING = (
    "Some questions' images are smaller in training than when the model is asked them, because the row's other "
    "images, removed or not, take a share of data.image_tokens.total. Raise that, or lower data.image_tokens.each."
)


@dataclass(frozen=True)
class Prompt:
    """A chat as the model is to see it. In `text` and `ids`, one token stands for each image."""

    branch: Branch
    text: str
    ids: Ids
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Assembler:
    drafter: Drafter
    tokenizer: PreTrainedTokenizerBase
    vocabulary_size: int
    frame: Frame
    marker: str  # what opens an assistant's turn, where that can be told apart
    image_processor: ImageProcessor | None
    budget: ImageBudget
    latent: LatentLayout | None

    def __call__(
        self, records: Sequence[Record], kind: Kind, *, max_length: int, truncation: Truncation
    ) -> list[Rendered | RowError]:
        results: list[Rendered | RowError] = []
        for batch in self.drafter.batches(records, kind, max_length):
            drafts = [draft for draft in batch if isinstance(draft, Draft) and kind != "latent"]
            ids = iter(
                self.drafter.encoder.encode([segment for draft in drafts for segment in self.drafter.spelled(draft)])
            )
            for draft in batch:
                if isinstance(draft, RowError):
                    results.append(draft)
                    continue
                try:
                    if kind == "latent":
                        rendered = self._finish_latent(draft, max_length, truncation)
                    else:
                        parts = [[next(ids) for _ in path] for path in draft.paths]
                        rendered = self._finish(draft, parts, kind, max_length, truncation)
                except RowError as error:
                    results.append(error)
                    continue
                except OverBudget as error:
                    rendered = dropped(str(error))
                warnings, used = tuple(dict.fromkeys(draft.remarks.warnings)), frozenset(draft.remarks.used)
                results.append(replace(rendered, warnings=warnings, used=used))
        return results

    def prompt(self, record: Record, known: Mapping[str, Ids]) -> Prompt:
        """Raises `RowError`, or `OverBudget` for its images."""
        draft = self.drafter.draft(record, "prompts", sys.maxsize)
        if not draft.segments:
            raise RowError("it has no messages. Give it at least one.")
        text = self.drafter.spelled(draft)[0].text
        # Only up to the end of a turn: elsewhere a known text could stop inside one of the template's own tokens.
        heads = (head for head in known if text.startswith(head) and self._end_of_turn.match(text, len(head)))
        head = max(heads, key=len, default="")
        (ids,) = self.drafter.encoder.encode([TextSegment(text[len(head) :], head)])
        ids = np.concatenate([known[head], ids]) if head else ids
        rendered = self._finish(draft, [[ids]], "prompts", sys.maxsize, "drop")
        if rendered.tree is None:
            raise RowError(f"{rendered.reason}.")
        return Prompt(rendered.tree.branches[0], text, ids, tuple(draft.remarks.warnings))

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{any_of(self.tokenizer.get_added_vocab()).pattern}|\Z)")

    def _finish(
        self, draft: Draft, parts: list[list[Ids]], kind: Kind, max_length: int, truncation: Truncation
    ) -> Rendered:
        sequences = self._sequences(draft, parts, kind)
        if self.image_processor:
            shown = self.image_processor.show(draft.record.images, self.budget) if draft.record.images else {}
            sequences = [with_image_tokens(sequence, self.image_processor.patch_id, shown) for sequence in sequences]
        for sequence in sequences:
            if len(sequence.ids) and (largest := int(sequence.ids.max())) >= self.vocabulary_size:
                raise RowError(
                    f"the token {self.tokenizer.convert_ids_to_tokens(largest)} has the id {largest}, outside the "
                    f"model's vocabulary of {self.vocabulary_size}. Remove it, or resize the model's embeddings."
                )
        branches = (
            [sequence.branch() for sequence in sequences] if all(len(sequence.ids) for sequence in sequences) else []
        )
        if not self.drafter.chats.whole:  # a classifier reads its score at the end
            branches = unended(branches, draft.record.unfinished, self.frame.stops)
        rendered = fit(branches, kind, max_length, truncation)
        if draft.is_clipped and rendered.reason:
            return replace(rendered, reason=re.sub(r"\d+ tokens", r"more than \g<0>", rendered.reason))
        return rendered

    def _finish_latent(self, draft: Draft, max_length: int, truncation: Truncation) -> Rendered:
        assert self.latent is not None
        asked = self.drafter.draft(without_unused_images(opening(draft.record)), "prompts", max_length)
        if not draft.segments or not asked.segments:
            return dropped(
                "it has nothing to train" if asked.segments else "it opens with an answer, and not a question"
            )
        prompt = self.drafter.unmarked(asked.segments[0].text)
        sequence, roles = self.latent.tokenise(
            self.drafter.spelled(draft), self.drafter.encoder, len(prompt.removesuffix(self.marker))
        )
        (sequence,) = _with_marks([sequence], draft.paths)
        rendered = self.latent.render(draft.record, sequence, roles, self.image_processor, max_length, truncation)
        if rendered.tree and self.image_processor and self.latent.stage == 3:
            alone = self.image_processor.show(asked.record.images, self.budget).values()
            trained = rendered.tree.branches[0].images
            if any(served.size != image.size for (_, served), image in zip(alone, trained, strict=False)):
                draft.remarks.warnings.append(_SMALLER_IN_TRAINING)
        return rendered

    def _sequences(self, draft: Draft, parts: list[list[Ids]], kind: Kind) -> list[TokenSequence]:
        record = draft.record
        if isinstance(record.prompt, Tokens):
            completions = [completion for completion in record.completions if isinstance(completion, Tokens)]
            return token_sequences(record.prompt, completions, kind, self.vocabulary_size)
        if isinstance(record.prompt, str):
            prompt, *rest = draft.paths[0]
            sequences = text_sequences(parts[0][0], parts[0][1:], kind, self.frame)
            return (
                _with_marks(sequences, [[prompt, completion] for completion in rest] or [[prompt]])
                if record.images
                else sequences
            )
        if not all(draft.paths):
            return []
        if kind == "pairs" and draft.paths[0][0] != draft.paths[1][0]:
            raise RowError(
                "its chosen and rejected completions follow different prompts. "
                "Make the two chats the same up to the first assistant turn that is trained."
            )
        sequences = [
            TokenSequence.join(ids, [segment.weight for segment in path])
            for ids, path in zip(parts, draft.paths, strict=True)
        ]
        sequences = _with_marks(sequences, draft.paths) if record.images else sequences
        return merge_turns(sequences) if kind == "supervised" else sequences


def _with_marks(sequences: list[TokenSequence], paths: list[Path]) -> list[TokenSequence]:
    marks = ("".join(mark for segment in path for mark in IMAGES.findall(segment.text)) for path in paths)
    return [replace(sequence, marks=found) for sequence, found in zip(sequences, marks, strict=False)]
