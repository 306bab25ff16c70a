"""Runs the model on a batch that changes with every step, with its keys and values in pages."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.attention import varlen
from sapwood.engine.attention.interface import Attention, Layer
from sapwood.engine.inputs import Tokens, is_text, within_images
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError, first_line, is_out_of_memory
from sapwood.runtime.device import send
from sapwood.runtime.meter import FLOPS
from sapwood.sampling.attention import StepAttention, VarlenAttention
from sapwood.sampling.completions import Job
from sapwood.sampling.continuation import Continuation, ContinuationAttention
from sapwood.sampling.graphs import Graph
from sapwood.sampling.kv_cache import KVCache, LayerShape, memory_for_cache
from sapwood.sampling.pages import Pages
from sapwood.trees.packing import Indices, Pack
from sapwood.trees.tree import Branch, common_prefix

logger = logging.getLogger(__name__)

FEWEST_ROWS, FEWEST_PAGES = 16, 4  # in a step on a GPU, whose shapes are powers of two


@dataclass
class Paging:
    """How a model decodes with pages, as the self-check found."""

    attention: type[StepAttention]
    shapes: Sequence[LayerShape]
    captures: bool  # until a graph fails


@dataclass
class _Row:
    pages: list[int]
    shift: int = 0  # of its positions from its depths, by images


@dataclass
class _Prefill:
    """A branch whose tokens from `start` on must run, and the jobs that go on from it."""

    branch: Branch
    keys: list[bytes]
    start: int
    jobs: list[Job] = field(default_factory=list)
    written: list[tuple[int, int]] = field(default_factory=list)  # each new page, and the depth of its first token


@dataclass
class _Writing:
    """`attention`, after writing the keys and values of the tokens at `sources` to `places` in the cache."""

    cache: KVCache
    sources: Tensor
    places: tuple[Tensor, Tensor]
    attention: Attention
    wanted: Tensor  # the only tokens whose last states are read, for `LastLayer`
    calls: int = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.cache.write(self.calls, self.places, key[self.sources], value[self.sources])
        self.calls += 1
        return self.attention(query, key, value, layer)


class PagedDecoder:
    """Jobs share the whole pages of a common prefix. Each has its own copy of a page that is partly filled."""

    can_run_ahead = True

    def __init__(self, scorer: Scorer, paging: Paging, most_tokens: int | None) -> None:
        self._runner, self._device, self._paging = scorer.runner, scorer.device, paging
        self._budget, size = scorer.budget, paging.attention.page_size
        self._cache = KVCache(paging.shapes, size, self._device, by_columns=paging.attention.by_columns)
        limit = memory_for_cache(self._runner) // self._cache.page_bytes
        self.pages = Pages(size, min(limit, most_tokens // size) if most_tokens else limit)
        self._rows: dict[Job, _Row] = {}
        self._graphs: dict[tuple[torch.Size, ...], Graph] = {}

    def start(self, jobs: Sequence[Job]) -> tuple[int, Tensor | None]:
        if not (prefills := self._admit(jobs)):
            return 0, None
        self._provide(jobs)
        extended = [each for each in prefills if each.start]
        passes = [
            (self._prefill, [each for each in prefills if not each.start]),
            # In order, since one may read what another writes. Inputs other than ids cannot be joined.
            *((self._extend, list(run)) for _, run in groupby(extended, lambda e: is_text([e.branch]) or id(e))),
        ]
        states: dict[Job, Tensor] = {}
        try:
            for run, group in passes:
                for prefill, state in zip(group, run(group) if group else (), strict=True):
                    states |= dict.fromkeys(prefill.jobs, state)
        except SapwoodError:
            for job in (job for prefill in prefills for job in prefill.jobs):
                self.pages.release(self._rows.pop(job).pages, keep=False)
            raise
        for prefill in prefills:
            self.pages.publish(prefill.keys, self._rows[prefill.jobs[0]].pages)
        return len(states), torch.stack([states[job] for job in jobs[: len(states)]])

    def _admit(self, jobs: Sequence[Job]) -> list[_Prefill]:
        """Gives pages to the first jobs, for as long as there are some and their tokens fit in one pass."""
        pages, prefills, tokens = self.pages, list[_Prefill](), 0
        unwritten: dict[bytes, int] = {}
        spare = sum(len(row.pages) < pages.needed(job.longest) for job, row in self._rows.items())
        for job in jobs:
            branch, last = job.branch(), prefills[-1] if prefills else None
            common = common_prefix(last.branch.symbols, branch.symbols) if last else 0
            is_same = last is not None and common == len(branch) == len(last.branch)
            prefill = last if last and is_same else self._look_up(branch)
            shared = pages.find(prefill.keys)
            shared += [unwritten[key] for key in prefill.keys[len(shared) :] if key in unwritten]
            new = range(len(shared), pages.needed(len(branch)))
            # A job starts only if it and each of the others could take one more page, or it would soon be preempted.
            spare += new.stop < pages.needed(job.longest)
            tokens += len(branch) - (common if is_same or not prefill.start else prefill.start)
            is_full = len(new) + sum(page not in pages.users for page in shared) + spare > pages.available
            if (is_full and self._rows) or (tokens > self._budget and last and not is_same):
                break
            row = self._rows[job] = _Row([*map(pages.share, shared), *(pages.take() for _ in new)])
            unwritten.update(zip(prefill.keys, row.pages, strict=False))
            prefill.jobs.append(job)
            prefill.written += [(row.pages[index], index * pages.size) for index in new]
            if not is_same:
                prefills.append(prefill)
        return prefills

    def _look_up(self, branch: Branch) -> _Prefill:
        keys = self.pages.keys(branch, len(branch))
        start = min(len(self.pages.find(keys)) * self.pages.size, len(branch) - 1)  # the last token's state is needed
        vision = self._runner.vision
        if vision and vision.ahead and any(image.stop > start for image in branch.images):
            start = 0  # its patches see those after them, which only attention over a pack allows
        return _Prefill(branch, keys, start)

    def _provide(self, coming: Sequence[Job] = ()) -> None:
        """Makes the cache hold every page that has been handed out. It grows to what the jobs in sight could need."""
        pages, cache = self.pages, self._cache
        if pages.count >= cache.capacity:
            most = sum(pages.needed(job.longest) for job in {*self._rows, *coming})
            self._graphs.clear()  # they hold the old addresses
            cache.grow(1 + max(pages.count, min(pages.limit, max(most, 2 * cache.capacity))))
        cache.clear(pages.count + 1)

    def _prefill(self, prefills: list[_Prefill]) -> Tensor:
        """Branches with nothing in the cache run as one pack, as in training."""
        branches = [each.branch for each in prefills]
        pack = Pack.of(branches)
        tokens, positions = self._inputs(prefills, pack)
        attention = within_images(tokens, self._runner.attention(pack, self._device))
        return self._fill(prefills, pack.paths, tokens, positions, attention)

    def _extend(self, prefills: list[_Prefill]) -> Tensor:
        """The others run end to end, each against a copy of its pages."""
        inputs = [self._inputs([each], Pack.of([each.branch])) for each in prefills]
        ends = np.cumsum([len(each.branch) - each.start for each in prefills])
        paths = [np.arange(end - len(each.branch), end) for each, end in zip(prefills, ends, strict=True)]
        continuations = [
            Continuation(range(path[each.start], path[-1] + 1), len(path), np.array(self._rows[each.jobs[0]].pages))
            for each, path in zip(prefills, paths, strict=True)
        ]
        has_varlen = self._runner.attention is varlen.VarlenAttention  # which has passed its check
        attention = ContinuationAttention(self._cache, continuations, has_varlen=has_varlen)
        rows = [tokens[each.start :] for each, (tokens, _) in zip(prefills, inputs, strict=True)]
        tokens = torch.cat(cast("list[Tensor]", rows)) if len(rows) > 1 else rows[0]
        positions = torch.cat([p[..., each.start :] for each, (_, p) in zip(prefills, inputs, strict=True)], -1)
        return self._fill(prefills, paths, tokens, positions, attention)

    def _inputs(self, prefills: list[_Prefill], pack: Pack) -> tuple[Tokens, Tensor]:
        """The pack's tokens and positions. Text goes on from the largest position so far, which images move."""
        tokens, positions = self._runner.row_of([each.branch for each in prefills], pack)
        if positions.ndim > 1:
            largest = positions.amax(0).cpu().numpy()
            for prefill, path in zip(prefills, pack.paths, strict=True):
                for job in prefill.jobs:
                    self._rows[job].shift = int(largest[path].max()) + 1 - len(path)
        return tokens, positions

    def _fill(
        self,
        prefills: list[_Prefill],
        paths: Sequence[Indices],
        tokens: Tokens,
        positions: Tensor,
        attention: Attention,
    ) -> Tensor:
        """Runs a pass in which each branch lies along its path, and fills the new pages. Returns the last states."""
        parts = [np.zeros((3, 0), dtype=np.int64)]
        for prefill, path in zip(prefills, paths, strict=True):
            for page, depth in prefill.written:
                own = path[depth : depth + self.pages.size]
                parts.append(np.stack([own, np.full(len(own), page), np.arange(len(own))]))
        sources, pages, offsets = send(np.concatenate(parts, 1), self._device)
        lasts = np.array([path[-1] for path in paths])
        writing = _Writing(self._cache, sources, (pages, offsets), attention, send(np.unique(lasts), self._device))
        return self._run(tokens, positions, writing)[send(lasts, self._device)]

    def make_room(self, job: Job) -> bool:
        own = self._rows[job].pages
        if job.length > len(own) * self.pages.size:
            if self.pages.available < 1 and len(self._rows) > 1:
                return False
            own.append(self.pages.take())
        return True

    def advance(self, jobs: Sequence[Job], tokens: Tensor) -> Tensor:
        self._provide()
        rows = [self._rows[job] for job in jobs]
        height, width = len(rows), max(len(row.pages) for row in rows)
        if self._device.type != "cpu":
            if self._paging.attention is VarlenAttention:  # a wide table costs it nothing, and spares graphs
                width = self.pages.needed(max(job.longest for job in jobs))
            height, width = _bucket(height, FEWEST_ROWS), _bucket(width, FEWEST_PAGES)
            tokens = torch.cat([tokens, tokens.new_zeros(height - len(rows), *tokens.shape[1:])])
        layout = np.zeros((height, 2 + width), dtype=np.int64)
        for line, job, row in zip(layout, jobs, rows, strict=False):
            line[: 2 + len(row.pages)] = job.length - 1, job.length - 1 + row.shift, *row.pages
        flops = FLOPS.total + self._runner.size.flops(len(rows))
        states = self._replay(tokens, send(layout, self._device))
        FLOPS.total = flops  # a replay counts nothing, and padding should not
        return states[: len(rows)]

    def _step(self, tokens: Tensor, layout: Tensor) -> Tensor:
        """Each line of `layout` holds a row's depth, its position and its pages. Nothing is read from the device."""
        return self._run(tokens, layout[:, 1], self._paging.attention(self._cache, layout[:, 0], layout[:, 2:]))

    def _replay(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(each.shape for each in inputs)
        if self._paging.captures and shapes not in self._graphs:
            try:
                self._graphs[shapes] = Graph.of(self._step, inputs, next(iter(self._graphs.values()), None))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._paging.captures = False
                logger.warning("Decoding runs without CUDA graphs, which is slower: %s.", first_line(error))
        return self._graphs[shapes](inputs) if shapes in self._graphs else self._step(*inputs)

    def _run(self, tokens: Tokens, positions: Tensor, attention: Attention) -> Tensor:
        return self._runner.states_of(self._runner.run_row(tokens, positions, attention))[0]

    def release(self, job: Job) -> None:
        if (row := self._rows.pop(job, None)) is None:
            return
        if job.request.keep and job.completion.ids:
            branch = job.branch()
            self.pages.publish(self.pages.keys(branch, len(branch) - 1), row.pages)
        self.pages.release(row.pages, keep=job.request.keep)


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
