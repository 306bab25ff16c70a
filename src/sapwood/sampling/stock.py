"""Decodes with the model's own attention and cache: for hybrid models, the plain path, and longrope's long regime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from sapwood.engine.inputs import Tokens, as_argument
from sapwood.engine.runner import ModelRunner
from sapwood.runtime.device import send, without_cudnn
from sapwood.runtime.meter import FLOPS
from sapwood.sampling.completions import Job
from sapwood.sampling.kv_cache import memory_for_cache
from sapwood.trees.packing import Pack
from sapwood.trees.tree import Branch

STATES = "conv_states", "recurrent_states"


@dataclass(frozen=True)
class Caching:
    """How far a model's own cache can be used, as the self-check found."""

    is_used: bool = True
    takes_positions: bool = False  # Bamba must be told them, and RoBERTa, which counts from 2, must not
    merges: bool = False  # prompts of any length can be in one batch


@dataclass
class _Batch:
    """Jobs in one cache, in which the shorter ones' keys and values are padded on the left."""

    jobs: list[Job]
    cache: Cache | None  # with none that can be reordered, each token runs the whole text again
    width: int


class StockDecoder:
    """Each prompt runs once and alone, so no padding passes through a recurrent layer.

    Where it `merges`, its cache then joins that of the running batch. Otherwise each prompt's jobs are a batch.
    """

    def __init__(self, runner: ModelRunner, caching: Caching, most_tokens: int | None) -> None:
        self._runner, self._device, self._caching = runner, runner.model.device, caching
        self._memory, self._most_tokens = memory_for_cache(runner), most_tokens
        self._token_bytes = self._row_bytes = 0  # known after the first prompt
        self._batches: list[_Batch] = []
        self._shifts: dict[Job, int] = {}  # for each job that runs, of its positions from its depths

    @property
    def can_run_ahead(self) -> bool:
        """Running a text again needs its tokens."""
        return self._runner.regime_boundary is None and all(batch.cache is not None for batch in self._batches)

    def start(self, jobs: Sequence[Job]) -> tuple[int, Tensor | None]:
        if self._shifts and not self._fits(jobs[:1]):
            return 0, None
        branch = jobs[0].branch()
        states, cache, shift = self._prefill([branch])
        if cache is not None:
            layers = getattr(cache, "self_attention_cache", cache).layers
            self._token_bytes = sum(part.nbytes // part.shape[-2] for layer in layers for part in _keys(layer))
            self._row_bytes = sum(states[i].nbytes for layer in layers for states, i in _states(layer))
        group = list(takewhile(lambda job: np.array_equal(job.branch().symbols, branch.symbols), jobs))
        while len(group) > 1 and not self._fits(group):
            group.pop()
        if cache is not None:
            cache.reorder_cache(torch.zeros(len(group), dtype=torch.long, device=self._device))
        self._shifts |= dict.fromkeys(group, shift)
        self._batches.append(_Batch(group, cache, len(branch)))
        return len(group), states.expand(len(group), -1)

    def _fits(self, jobs: Sequence[Job]) -> bool:
        """A stock cache cannot give part of a row back, so each is counted at the longest that any may become."""
        rows, longest = len(self._shifts) + len(jobs), max(job.longest for job in (*self._shifts, *jobs))
        is_capped = self._most_tokens is not None and rows * longest > self._most_tokens
        return not is_capped and rows * (longest * self._token_bytes + self._row_bytes) <= self._memory

    def make_room(self, job: Job) -> bool:
        return True

    def release(self, job: Job) -> None:
        self._shifts.pop(job, None)
        if not self._shifts:
            self._batches = []

    def advance(self, jobs: Sequence[Job], tokens: Tensor) -> Tensor:
        """Jobs stay in the order in which they started, so each batch is a stretch of `jobs`."""
        running = set(jobs)
        for batch in self._batches:
            rows = [row for row, job in enumerate(batch.jobs) if job in running]
            if batch.cache is not None and 0 < len(rows) < len(batch.jobs):
                batch.cache.reorder_cache(send(np.array(rows), self._device))
            batch.jobs = [batch.jobs[row] for row in rows]
        self._batches = [batch for batch in self._batches if batch.jobs]
        width = max(job.length for job in jobs) - 1
        if self._caching.merges and (len(self._batches) > 1 or self._batches[0].width > width):
            caches = [batch.cache for batch in self._batches if batch.cache is not None]
            self._batches = [_Batch(list(jobs), _merged(caches, width), width)]
        parts = tokens.split([len(batch.jobs) for batch in self._batches])
        return torch.cat([self._advance(batch, part) for batch, part in zip(self._batches, parts, strict=True)])

    def _advance(self, batch: _Batch, tokens: Tensor) -> Tensor:
        batch.width += 1
        # Past longrope's boundary, every earlier token is encoded differently too.
        if batch.cache is None or batch.width - 1 == self._runner.regime_boundary:
            states, batch.cache, _ = self._prefill([job.branch() for job in batch.jobs])
            return states
        options: dict[str, Any] = {self._runner.cache_argument: batch.cache}
        lengths, shifts = np.array([(job.length, self._shifts[job]) for job in batch.jobs]).T[:, :, None]
        if self._token_bytes and (lengths < batch.width).any():  # only keys are padded
            options["attention_mask"] = send((np.arange(batch.width, 0, -1) <= lengths).astype(np.int64), self._device)
        if self._caching.takes_positions or shifts.any():
            options["position_ids"] = send(lengths - 1 + shifts, self._device)
        states, batch.cache = self._run(tokens[:, None], len(tokens), options)
        return states

    def _prefill(self, branches: Sequence[Branch]) -> tuple[Tensor, Cache | None, int]:
        """For branches of one length and one prompt: their last states, their cache, and their positions' shift."""
        inputs = [self._runner.row_of([branch], Pack.of([branch])) for branch in branches]
        rows: list[Any] = [tokens for tokens, _ in inputs]
        positions = inputs[0][1]
        if len(rows) > 1 and any(row.is_floating_point() for row in rows):
            rows = [row if row.is_floating_point() else self._runner.model.get_input_embeddings()(row) for row in rows]
        tokens, count = torch.stack(rows) if len(rows) > 1 else rows[0][None], sum(map(len, branches))
        if not branches[0].images:  # a model works out the positions of text by itself
            return *self._run(tokens, count, {}), 0
        options = {"position_ids": positions.unsqueeze(-2).expand(*positions.shape[:-1], len(rows), -1)}
        return *self._run(tokens, count, options), int(positions.max()) + 1 - len(branches[0])

    def _run(self, rows: Tokens, count: int, options: dict[str, Any]) -> tuple[Tensor, Cache | None]:
        runner = self._runner
        FLOPS.total += runner.size.flops(count)
        with runner.own_attention(), without_cudnn():
            output = runner.module(**as_argument(rows), use_cache=self._caching.is_used, **options)
        cache = getattr(output, runner.cache_argument, None)
        return runner.states_of(output)[:, -1], cache if self._caching.is_used and isinstance(cache, Cache) else None


def _keys(layer: Any) -> list[Tensor]:
    """Its keys and values [rows, heads, tokens, head size], if it has any."""
    keys = getattr(layer, "keys", None)
    return [keys, layer.values] if keys is not None and keys.numel() else []


def _states(layer: Any) -> Iterator[tuple[dict[int, Tensor], int]]:
    for states in (getattr(layer, name, {}) for name in STATES):
        yield from ((states, index) for index, state in states.items() if state is not None)


def _merged(caches: Sequence[Cache], width: int) -> Cache:
    """The first of `caches`, with the rows of them all, padded or cut on the left to `width` tokens."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        first: Any = layers[0]
        for (own, index), *others in zip(*map(_states, layers), strict=True):
            own[index] = torch.cat([own[index], *(states[index] for states, _ in others)])
        if _keys(first):
            kept = min(width, first.sliding_window - 1) if first.is_sliding else width
            first.keys, first.values = (
                torch.cat([pad(part, (0, 0, kept - part.shape[-2], 0)) for part in parts])
                for parts in zip(*map(_keys, layers), strict=True)
            )
            if first.is_sliding:
                first.cumulative_length = width
    return caches[0]
