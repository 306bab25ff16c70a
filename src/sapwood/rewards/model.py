"""Reward models: where one reads its score, and one as an ordinary reward function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.data.records import Record, RowError
from sapwood.data.rendering import Renderer
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.models.load import is_classifier
from sapwood.rewards.batch import Text
from sapwood.trees.tree import Branch, Tree

UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Pooling:
    """Finds the token that transformers scores a text at: the last one that is not padding.

    A rendered branch ends at its end-of-turn token, while a whole chat may go on, as ChatML does with a
    newline. That closing is put back, so that a saved reward model scores the same in plain transformers.
    """

    closing: NDArray[np.int32]
    end: int | None  # the token that the closing follows
    chat_tokens: list[int]  # control tokens, which the inside of a plain text never holds
    pad: int | None
    limit: int

    @classmethod
    def of(cls, renderer: Renderer, pad: int | None) -> "Pooling":
        tokenizer, end = renderer.tokenizer, renderer.end_ids[0]
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        closing = ids[len(ids) - ids[::-1].index(end) :] if end in ids else []
        controls = [token for token in ids if token in tokenizer.added_tokens_decoder]
        return cls(np.array(closing, dtype=np.int32), end, controls, pad, renderer.context_length or UNLIMITED)

    def __call__(self, tree: Tree) -> Tree:
        """`tree` with each branch ending at its scored token, which is the only one flagged."""
        branches = []
        for branch in tree.branches:
            ids = branch.ids
            if ids[-1] == self.end and np.isin(ids[1:-1], self.chat_tokens).any():
                ids = np.concatenate([ids, self.closing])[: self.limit]
            last = np.flatnonzero(ids != self.pad).max(initial=1)
            branches.append(Branch.reply(ids[:last], ids[last : last + 1]))
        return Tree(tuple(branches))


def load_reward_model(name: str, make_scorer: Callable[[str], Scorer]) -> Callable[..., list[float]]:
    if not is_classifier(name):
        raise SapwoodError(f"reward={name} is not a sequence classifier. Train one from pairs with method=reward.")
    renderer, scorer = Renderer.load(name), make_scorer(name)
    pooling = Pooling.of(renderer, scorer.runner.model.config.get_text_config().pad_token_id)

    def reward_model(prompts: list[Text], completions: list[Text], tools: list[Any]) -> list[float]:
        rows = zip(prompts, completions, tools, strict=True)
        records = [Record(prompt, (completion,), (0.0,), offered) for prompt, completion, offered in rows]
        trees = []
        for row in renderer.render(records, "scored", max_length=pooling.limit, truncation="truncate"):
            if isinstance(row, RowError) or row.tree is None:
                raise SapwoodError(f"it cannot read a reply: {row if isinstance(row, RowError) else row.reason}")
            trees.append(pooling(row.tree))
        return scorer.table(trees, "score")[:, 0].tolist()

    return reward_model
