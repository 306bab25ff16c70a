"""A model that this process has loaded, as a service."""

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from sapwood.config.serve import ServeConfig
from sapwood.data.templates import Renderer
from sapwood.data.templates.encoder import reset
from sapwood.engine.scorer import ForwardOptions, ForwardOutput, Scorer
from sapwood.rewards.model import UNLIMITED
from sapwood.sampling.chat import Chat, ChatFormat
from sapwood.sampling.sampler import LocalSampler
from sapwood.serving.service import Service
from sapwood.trees.tree import Branch, Tree

CHAT_TOKENS = 4096  # in a completion, where neither the request nor `rollout.max_new_tokens` says


@dataclass(frozen=True)
class Scores:
    """For each token of a prompt after its first."""

    logprobs: list[float]
    top: list[dict[int, float]]  # the likeliest ids first


class ModelService(Service):
    def __init__(self, scorer: Scorer, renderer: Renderer, config: ServeConfig) -> None:
        self.scorer, self.renderer, self.config = scorer, renderer, config
        self.sampler = LocalSampler.of(scorer, config.rollout, renderer)
        max_length = min(config.data.max_length or UNLIMITED, renderer.context_length or UNLIMITED)
        self.format = ChatFormat(renderer, max_length, config.data.allow_image_urls)
        # For plain prompts. The renderer's own cannot be shared with the thread that renders a chat.
        self.tokenizer = Tokenizer.from_str(renderer.tokenizer.backend_tokenizer.to_str())
        reset(self.tokenizer)
        self.scoring = ThreadPoolExecutor(1, "scoring")  # so that requests which wait to be scored hold no thread
        settings = config.rollout.model_copy(update={"max_new_tokens": self.limit(CHAT_TOKENS)})
        super().__init__(
            name=config.serve.name or config.model.name,
            max_length=max_length,
            max_queue=config.serve.max_queue,
            # A chat of its own for each request, so that no client's result depends on another's.
            chat=lambda: Chat(self.format, self.sampler, settings, secrets.randbits(63)),
        )

    def limit(self, default: int) -> int:
        """The tokens in a completion whose request sets no limit."""
        rollout = self.config.rollout
        return rollout.max_new_tokens if "max_new_tokens" in rollout.model_fields_set else default

    def score(self, prompts: list[NDArray[np.int32]], top: int, check: Callable[[], None]) -> list[Scores]:
        """At temperature 1. The prompts run as trees, so what they have in common runs once.

        Between packs, decoding goes on and `check` may raise.
        """

        @lru_cache(maxsize=1)
        def likeliest(logp: Tensor) -> tuple[Tensor, Tensor]:
            return logp.topk(top)

        def statistic(part: int, rank: int, logp: Tensor, chunk: slice) -> Tensor:
            return likeliest(logp)[part][:, rank].float()

        # For each rank, its id and then its log-probability.
        statistics = {f"{rank}.{part}": partial(statistic, part, rank) for rank in range(top) for part in (1, 0)}
        scored = [index for index, prompt in enumerate(prompts) if len(prompt) > 1]
        trees = [Tree((Branch.completion(prompts[index][:1], prompts[index][1:]),)) for index in scored]
        scores = [Scores([], []) for _ in prompts]
        outputs = self.scorer(trees, ForwardOptions(statistics=statistics))

        def next_pack() -> ForwardOutput | None:
            check()
            with self.sampler.borrowed(), torch.no_grad():
                return next(outputs, None)

        while trees and (output := next_pack()):
            table = torch.stack([output.tokens[name] for name in ("logp", *statistics)], -1).cpu()
            for row, cells in zip(output.rows.tolist(), table, strict=True):
                own = scores[scored[row]]
                for logprob, *ranked in cells[: len(prompts[scored[row]]) - 1].tolist():
                    own.logprobs.append(logprob)
                    own.top.append(dict(zip(map(int, ranked[::2]), ranked[1::2], strict=True)))
        return scores
