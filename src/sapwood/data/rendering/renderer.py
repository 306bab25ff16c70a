"""The one renderer that serves every method."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from sapwood.data.records import Content, Kind, Record, RowError, Tokens
from sapwood.data.rendering.limits import Rendered, Truncation, fit
from sapwood.runtime import hub
from sapwood.runtime.files import digest
from sapwood.trees.tree import Branch, common_prefix


class Renderer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        template: str | None = None,
        options: Mapping[str, Any] | None = None,
        allow_control_tokens: bool = False,
        context_length: int | None = None,
        vocabulary_size: int | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.vocabulary_size = vocabulary_size or len(tokenizer)
        self.stop_ids = tuple(dict.fromkeys([*stop_ids, tokenizer.eos_token_id]))
        self.fingerprint = digest(tokenizer.backend_tokenizer.to_str(), str(tokenizer.chat_template))

    @classmethod
    def load(
        cls,
        model: str,
        *,
        template: str | None = None,
        options: Mapping[str, Any] | None = None,
        allow_control_tokens: bool = False,
    ) -> "Renderer":
        config = hub.load_config(model)
        return cls(
            hub.load_tokenizer(model),
            context_length=getattr(config.get_text_config(), "max_position_embeddings", None),
            vocabulary_size=config.get_text_config().vocab_size,
            stop_ids=hub.declared_stop_ids(model, config),
        )

    def render(
        self, records: Sequence[Record], kind: Kind, *, max_length: int, truncation: Truncation
    ) -> list[Rendered | RowError]:
        return [fit(self._branches(record, kind), kind, max_length, truncation) for record in records]

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _chat(self, messages: Any, prompt: bool) -> str:
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))

    def _branches(self, record: Record, kind: Kind) -> list[Branch]:
        prompt = record.prompt
        if kind == "prompts":
            ids = self._prompt(prompt)
            return [Branch.of(ids, [False] * len(ids))]
        branches = [self._branch(prompt, reply) for reply in record.replies]
        if kind == "pairs" and not prompt and isinstance(prompt, str):
            shared = max(1, common_prefix(branches[0].ids, branches[1].ids))
            return [Branch.reply(branch.ids[:shared], branch.ids[shared:]) for branch in branches]
        return branches

    def _prompt(self, prompt: Content) -> list[int]:
        if isinstance(prompt, Tokens):
            return list(prompt.ids)
        return self._encode(prompt if isinstance(prompt, str) else self._chat(prompt, True))

    def _branch(self, prompt: Any, reply: Content) -> Branch:
        if isinstance(reply, list):
            messages = [*prompt, *reply]
            ids = self._encode(self._chat(messages, False))
            trained = np.zeros(len(ids), dtype=bool)
            for i in range(len(prompt), len(messages)):
                if messages[i]["role"] == "assistant" and messages[i].get("weight", 1):
                    end = len(self._encode(self._chat(messages[: i + 1], False).rstrip()))
                    trained[len(self._prompt(messages[:i])) : end] = True
            return Branch.of(ids, trained)
        ids = self._prompt(prompt)
        tail = list(reply.ids) if isinstance(reply, Tokens) else [*self._encode(reply), self.stop_ids[-1]]
        flags = [False] * len(ids) + list(getattr(reply, "trained", None) or [True] * len(tail))
        return Branch.of(ids + tail, [False, *flags[1:]])
