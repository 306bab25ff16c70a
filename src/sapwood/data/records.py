"""What a row becomes: a `Record` once its format is known, and an `Example` once it is rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from sapwood.trees.tree import Tree

Kind = Literal["supervised", "pairs", "labelled", "prompts", "scored", "latent"]
"""What a method trains on.

- supervised: one chat, completion or text. A chat may fork into several branches.
- pairs: exactly two branches, chosen and then rejected, with only the completions trained.
- labelled: one branch per completion, each labelled 1 (good) or 0 (bad). A pair gives two.
- prompts: one branch with nothing trained, ending where the model's completion would begin.
- scored: one branch per logged completion for the same prompt, each labelled with its score.
- latent: one branch with roles, in which each auxiliary image has become a step of latent reasoning.
"""

Sampled = tuple[tuple[float, ...], ...]
"""For each branch of a logged rollout, the sampler's log-probabilities of its trained tokens, if they are known."""


@dataclass(frozen=True)
class Picture:
    """An image that a row gives. It has a key and a size once it has been found and decoded."""

    source: str | bytes
    place: str = field(compare=False)  # where the row has it, for messages
    key: str = ""  # of its content
    size: tuple[int, int] = (0, 0)  # its width and height, upright


class Message(TypedDict):
    role: str  # system, developer, user, assistant or tool
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]  # {"type": "function", "function": {"name", "arguments": {...}}}
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[float]  # of an assistant turn in the loss: 1 when absent, and 0 leaves it untrained
    train_detail: NotRequired[list[dict[str, Any]]]  # factors on that weight within its content: see `weights.py`
    tools: NotRequired[list[dict[str, Any]]]  # until the whole row is read
    images: NotRequired[list[Picture | None]]  # until the whole row is read; None takes the next from its column


@dataclass(frozen=True)
class Tokens:
    """Text that is already tokenised. In a completion, `trained` of None trains every token."""

    ids: tuple[int, ...]
    trained: tuple[bool, ...] | None = None


Content = str | list[Message] | Tokens


@dataclass(frozen=True)
class Record:
    """A prompt, which is context only, and the completions that continue it, all of one `Content` type.

    A whole chat or a plain text is one completion for an empty prompt. In a completion made of messages, the
    assistant's turns are trained. Text completions with an empty prompt in a pair have an implicit prompt:
    the tokens that they have in common.
    """

    prompt: Content
    completions: tuple[Content, ...] = ()
    labels: tuple[float, ...] = ()  # one per completion, for the labelled and scored kinds
    tools: list[dict[str, Any]] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs`
    images: Mapping[str, Picture] = field(default_factory=dict)  # by the mark that stands for each in the text
    is_prefilled: bool = False  # whether sampling continues the assistant turn that the prompt ends in
    unfinished: tuple[bool, ...] = ()  # for each completion, whether a token limit cut it; empty if that is not known
    # For a chat with latent markup that is read as a prompt.
    answer: str | None = None  # what the completion for that prompt has in its last box
    is_cut: bool = False  # whether turns after that completion are left out
    sampled: Sampled = ()  # if its completions are the branches of one logged rollout


@dataclass(frozen=True)
class Example:
    tree: Tree
    origin: str = ""  # such as "pairs.jsonl, row 7", for messages
    labels: tuple[float, ...] = ()  # as in `Record`
    # The rest is kept for the prompts kind only, where rewards read it.
    prompt: str | list[Any] = ""  # a message with images has content parts
    tools: list[dict[str, Any]] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # every column of the row, as read
    # For the latent kind, in stages 2 and 3: the same row as the stage before lays it out.
    teacher: Tree | None = None
    sampled: tuple[Sampled, ...] = ()  # for the scored kind, where rows are logged rollouts

    @property
    def rollouts(self) -> tuple[Sampled, ...]:
        """Those that its branches make up, in order. Unless they were logged otherwise, each branch is one."""
        return self.sampled or (((),),) * len(self.tree.branches)


@dataclass(frozen=True)
class LeftOut:
    """A sound row that the method has no use for."""

    reason: str


class RowError(Exception):
    """A row cannot be used. The message gives the field, the cause and the remedy; the caller adds the place."""


class Unusable(RowError):
    """A sound row that holds no example. It is left out and counted, and does not stop the run."""
