"""What rewards are given, and what comes of them. Every list has one entry per completion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sapwood.data.records import Example
from sapwood.rewards.answers import Text, after_reasoning
from sapwood.sampling.completions import Completion
from sapwood.trees.tree import Image

if TYPE_CHECKING:
    from sapwood.data.templates import Renderer

__all__ = ["RewardBatch", "RewardResult", "Text", "opened_reasoning", "reward_batch"]

_TAIL = 32  # tokens at the end of a prompt, which hold any tag that it ends in


@dataclass(frozen=True, kw_only=True)
class RewardBatch:
    prompts: list[Text]
    completions: list[Text]
    completion_ids: list[list[int]]
    truncated: list[bool]
    tools: list[list[dict[str, Any]] | None]
    columns: list[Mapping[str, Any]]  # each completion's data row; rows may have different keys
    step: int  # optimiser steps finished so far, so 0 during the first
    total_steps: int
    epoch: float  # passes over the data so far
    images: Sequence[Sequence[Image]] = ()  # each prompt's; empty if no prompt has any
    answers: Sequence[str] = ()  # for built-in rewards: what follows the template's reasoning in each completion
    environments: Sequence[Any] = ()  # each episode's, as it was left

    def __post_init__(self) -> None:
        for name in ("prompts", "completion_ids", "truncated", "tools", "columns"):
            if len(getattr(self, name)) != len(self):
                raise ValueError(f"{len(getattr(self, name))} {name} for {len(self)} completions")

    def __len__(self) -> int:
        return len(self.completions)


@dataclass(frozen=True)
class RewardResult:
    totals: list[float | None]  # the weighted sum, per-token parts included; None where every part gave None
    per_token: list[list[float] | None]  # the weighted sum of the per-token parts, where there are any
    parts: dict[str, list[float | None]]  # unweighted; a per-token part is summed
    metrics: dict[str, float]  # the mean of what `log_metric` was given under each name
    extras: dict[str, list[Any]]  # from `log_extra`


def opened_reasoning(example: Example, renderer: "Renderer") -> str:
    """The start of a reasoning block that a prompt leaves open: its tag, and any of it that the row has prefilled."""
    (opening, closing), prompt = renderer.reasoning_tags, example.prompt
    last = prompt[-1] if isinstance(prompt, list) and prompt else {}
    text = str(last["content"]) if last.get("role") == "assistant" else ""
    if opening not in text:
        text = str(renderer.tokenizer.decode(example.tree.branches[0].ids[-_TAIL:].tolist()))
        # A question may speak of the tag. One that opens a block has at most a label after it.
        text = text if text.rpartition(opening)[2].strip() in ("", "thought") else ""
    _, found, rest = text.rpartition(opening)
    return found + rest if found and closing not in rest else ""


def _tagged_text(completion: Completion, renderer: "Renderer", tags: set[int]) -> str:
    """A completion's text has no special tokens, and some models' reasoning tags are such."""
    if tags.isdisjoint(completion.ids):
        return completion.text
    hidden = {i for i, token in renderer.tokenizer.added_tokens_decoder.items() if token.special} - tags

    def decode(ids: list[int], **_: Any) -> str:
        shown = [i for i in ids if i not in hidden]
        return str(renderer.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    return completion.decode(renderer.stop_ids, decode)


def reward_batch(
    owners: Sequence[Example],
    completions: Sequence[Completion],
    renderer: "Renderer",
    step: int,
    steps: int,
    epoch: float,
) -> RewardBatch:
    """A chat's completion holds its whole reasoning block. That of a plain prompt is what follows the user's text."""
    added = renderer.tokenizer.added_tokens_decoder.items()
    tags = {i for i, token in added if token.special and any(token.content in tag for tag in renderer.reasoning_tags)}
    texts = [_tagged_text(completion, renderer, tags) for completion in completions]
    wholes = [opened_reasoning(owner, renderer) + text for owner, text in zip(owners, texts, strict=True)]
    return RewardBatch(
        prompts=[owner.prompt for owner in owners],
        completions=[
            text if isinstance(owner.prompt, str) else [{"role": "assistant", "content": whole}]
            for owner, text, whole in zip(owners, texts, wholes, strict=True)
        ],
        answers=[after_reasoning(whole, [renderer.reasoning_tags]) for whole in wholes],
        completion_ids=[completion.ids for completion in completions],
        truncated=[completion.truncated for completion in completions],
        tools=[owner.tools for owner in owners],
        columns=[owner.columns for owner in owners],
        step=step,
        total_steps=steps,
        epoch=epoch,
        images=[owner.tree.branches[0].images for owner in owners],
    )
