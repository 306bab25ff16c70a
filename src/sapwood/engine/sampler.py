"""Samples replies. Methods know only `Sampler`, so an inference server can stand in for `LocalSampler`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.config.rollout import RolloutSettings
from sapwood.engine.decoding import Decoder, PlainDecoder, SharedDecoder
from sapwood.engine.head import CHUNK_LOGITS
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError


@dataclass(frozen=True)
class Request:
    prompt: NDArray[np.int32]
    seeds: Sequence[int | None]  # one for each reply, which decides it alone; None asks for the greedy reply


@dataclass
class Reply:
    """`logp` and `entropy` are of softmax(logits / temperature), before top-k and top-p narrow it."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if there was one
    logp: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    truncated: bool = True

    def text(self, stop_ids: Collection[int], decode: Callable[..., str]) -> str:
        """Without the stop token, and without any other special token."""
        return decode(self.ids[:-1] if self.ids[-1] in stop_ids else self.ids, skip_special_tokens=True)


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[list[Reply]]:
        """For each request, one reply for each of its seeds, from the policy as it is now."""


@dataclass(frozen=True)
class _Part:
    """Some or all of a request's replies."""

    prompt: NDArray[np.int32]
    seeds: Sequence[int | None]
    replies: Sequence[Reply]


@dataclass(frozen=True)
class LocalSampler:
    """Samples from the model that is being trained. The model's generation config plays no part."""

    scorer: Scorer
    settings: RolloutSettings
    stop_ids: Collection[int]
    decode: Callable[[list[int]], str]
    on_token: Callable[[Reply], None] = lambda reply: None  # hears a reply each time that it grows

    @torch.no_grad()
    def sample(self, requests: Sequence[Request]) -> list[list[Reply]]:
        replies = [[Reply() for _ in request.seeds] for request in requests]
        for wave in self._waves(sorted(self._parts(requests, replies), key=lambda part: len(part.prompt))):
            prompts, counts = [part.prompt for part in wave], [len(part.seeds) for part in wave]
            if self._can_share(wave[-1]):
                self._decode(SharedDecoder(self.scorer, prompts, counts, self.settings.max_new_tokens), wave)
            else:
                self._decode(PlainDecoder(self.scorer.runner, prompts[0], counts[0]), wave)
        return replies

    def _can_share(self, part: _Part) -> bool:
        boundary = self.scorer.runner.regime_boundary
        return self.scorer.runner.packed and not (
            boundary and len(part.prompt) + self.settings.max_new_tokens > boundary
        )

    def _most_replies(self) -> int:
        """Each running reply has a row of logits, so their number is held to a chunk of the head."""
        vocabulary = self.scorer.runner.model.config.get_text_config().vocab_size
        return max(1, CHUNK_LOGITS[self.scorer.device.type] // vocabulary)

    def _parts(self, requests: Sequence[Request], replies: list[list[Reply]]) -> Iterator[_Part]:
        budget, length = self.settings.cache_tokens, self.settings.max_new_tokens
        for request, group in zip(requests, replies, strict=True):
            prompt, shared = request.prompt, self._can_share(_Part(request.prompt, (), ()))
            size = (budget - len(prompt)) // length if shared else budget // (len(prompt) + length)
            size = min(max(size, 1), self._most_replies())
            for start in range(0, len(group), size):
                yield _Part(prompt, request.seeds[start : start + size], group[start : start + size])

    def _waves(self, parts: list[_Part]) -> Iterator[list[_Part]]:
        """Runs of parts, which come shortest prompt first, that fit in memory together."""
        wave: list[_Part] = []
        for part in parts:
            replies = sum(len(each.seeds) for each in (*wave, part))
            tokens = (len(wave) + 1) * len(part.prompt) + replies * self.settings.max_new_tokens
            fits = tokens <= self.settings.cache_tokens and replies <= self._most_replies()
            if wave and not (fits and self._can_share(part)):
                yield wave
                wave = []
            wave.append(part)
        if wave:
            yield wave

    def _decode(self, decoder: Decoder, wave: list[_Part]) -> None:
        settings, head, device = self.settings, self.scorer.runner.head, self.scorer.device
        running = [reply for part in wave for reply in part.replies]
        seeds = [seed for part in wave for seed in part.seeds]
        greedy = torch.tensor([seed is None for seed in seeds], device=device)
        uniforms = np.stack([np.random.default_rng(seed or 0).random(settings.max_new_tokens) for seed in seeds])
        draws = torch.from_numpy(uniforms).to(device)
        states = decoder.start()
        for position in range(settings.max_new_tokens):
            logp = head.log_softmax(states, settings.temperature)
            probabilities = logp.exp()
            entropy = -torch.linalg.vecdot(probabilities, logp)
            if entropy.isnan().any():
                raise SapwoodError("The model's logits are not finite. Check its weights.")
            tokens = draw(probabilities, draws[:, position], settings.top_k, settings.top_p)
            if None in seeds:
                tokens = torch.where(greedy, logp.argmax(-1), tokens)
            results = tokens.tolist(), logp.gather(1, tokens[:, None])[:, 0].tolist(), entropy.tolist()
            for reply, token, token_logp, token_entropy in zip(running, *results, strict=True):
                reply.ids.append(token)
                reply.logp.append(token_logp)
                reply.entropy.append(token_entropy)
                reply.truncated = not self._has_stopped(reply.ids)
                self.on_token(reply)
            rows = [row for row, reply in enumerate(running) if reply.truncated]
            if not rows or position + 1 == settings.max_new_tokens:
                return
            keep = None
            if len(rows) < len(running):
                running, keep = [running[row] for row in rows], torch.tensor(rows, device=device)
                tokens, draws, greedy = tokens[keep], draws[keep], greedy[keep]
            states = decoder.advance(tokens, keep)

    def _has_stopped(self, ids: list[int]) -> bool:
        if ids[-1] in self.stop_ids:
            return True
        if not self.settings.stop:
            return False
        # A token holds a byte at least. One more is decoded, since a text's first token may lose its space.
        tail = self.decode(ids[-1 - max(len(text.encode()) for text in self.settings.stop) :])
        return any(text in tail for text in self.settings.stop)


def draw(probabilities: Tensor, uniforms: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """One token for each row of `probabilities`, by inverting its cumulative sum at that row's uniform in [0, 1)."""
    candidates = None
    if top_k is not None or top_p < 1:
        vocabulary = probabilities.shape[-1]
        likeliest, candidates = probabilities.topk(min(top_k or 256, vocabulary))
        # Sorting a whole vocabulary is slow, and is needed only when the likeliest few fall short of top_p.
        if top_k is None and (likeliest.sum(-1) < top_p).any():
            likeliest, candidates = probabilities.topk(vocabulary)
        if top_k is not None:
            likeliest = likeliest / likeliest.sum(-1, keepdim=True)
        probabilities = likeliest * (likeliest.cumsum(-1) - likeliest < top_p)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    picks = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return (picks if candidates is None else candidates.gather(1, picks))[:, 0]
