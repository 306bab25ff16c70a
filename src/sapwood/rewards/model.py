"""Reward models: where one reads its score, and one as an ordinary reward function."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.data.marks import image_mark
from sapwood.data.records import Picture, Record, RowError
from sapwood.data.templates import Renderer
from sapwood.data.vision import pixels
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.models.load import is_classifier
from sapwood.rewards.answers import Text, after_reasoning
from sapwood.runtime.hashing import digest
from sapwood.trees.tree import Branch, Tree

logger = logging.getLogger(__name__)

UNLIMITED = 1 << 30


def pooled(tree: Tree, scorer: Scorer) -> Tree:
    """`tree` with only the token flagged at which transformers scores a text: the last that is not padding."""
    pad = scorer.runner.model.config.get_text_config().pad_token_id
    ends = [np.flatnonzero(branch.ids != pad).max(initial=1) for branch in tree.branches]
    pairs = zip(tree.branches, ends, strict=True)
    return Tree(tuple(Branch.completion(b.ids[:end], b.ids[end : end + 1], b.images) for b, end in pairs))


def answered(prompt: Any, completion: Any, tools: Any) -> Record:
    """A turn that the prompt has started is one with its completion, which repeats any open reasoning block."""
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        started, said = prompt[-1]["content"], completion[0]["content"]
        whole = said if said.startswith(started.strip()) and not after_reasoning(started).strip() else started + said
        prompt, completion = prompt[:-1], [{**prompt[-1], "content": whole}]
    return Record(prompt, (completion,), (0.0,), tools)


def _with_marks(prompt: Text, known: dict[str, Picture]) -> tuple[Text, dict[str, Picture]]:
    """A prompt as rewards get it, with a mark for each image part. A group's image is encoded once, into `known`."""
    images: dict[str, Picture] = {}

    def spelled(part: dict[str, Any]) -> str:
        if part["type"] == "text":
            return str(part["text"])
        image, mark = part["image"], image_mark(len(images))
        if (key := digest(repr(image.size), image.tobytes())) not in known:
            content = pixels.encode(image)
            known[key] = Picture(content, "prompt", digest(content), image.size)
        images[mark] = known[key]
        return mark

    if isinstance(prompt, str):
        return prompt, images
    turns = [
        turn if isinstance(turn["content"], str) else {**turn, "content": "".join(map(spelled, turn["content"]))}
        for turn in prompt
    ]
    return turns, images


class RewardModelFunction:
    """Scores whole chats, as the model's own template writes them. One that it cannot read whole gets None."""

    def __init__(self, name: str, make_scorer: Callable[[str], Scorer]) -> None:
        if not is_classifier(name):
            raise SapwoodError(f"reward={name} is not a sequence classifier. Train one from pairs with method=reward.")
        self._name, self._has_warned = name, False
        self._renderer, self._scorer = Renderer.load(name, whole_chats=True), make_scorer(name)

    def __call__(self, prompts: list[Text], completions: list[Text], tools: list[Any]) -> list[float | None]:
        records, known = [], dict[str, Picture]()
        for prompt, completion, offered in zip(prompts, completions, tools, strict=True):
            marked, images = _with_marks(prompt, known)
            records.append(replace(answered(marked, completion, offered), images=images))
        if self._renderer.image_processor is None and known:
            raise SapwoodError(
                f"A prompt has an image, and the reward model {self._name} takes none. "
                "Train one from a vision-language model with method=reward, or use a function."
            )
        limit = self._renderer.context_length or UNLIMITED
        trees: list[Tree | None] = []
        for row in self._renderer.render(records, "scored", max_length=limit, truncation="drop"):
            trees.append(None if isinstance(row, RowError) else row.tree)
            if trees[-1] is None and not self._has_warned:
                self._has_warned = True
                reason = row if isinstance(row, RowError) else f"it is empty, or over its context of {limit} tokens."
                logger.warning("The reward model %s gives None to a chat that it cannot read: %s", self._name, reason)
        table = self._scorer.table([pooled(tree, self._scorer) for tree in trees if tree], "score")
        scores = iter(table.flatten().tolist())
        return [next(scores) if tree else None for tree in trees]
