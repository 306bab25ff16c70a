"""Runs rows whose slots take the model's own states as their inputs: z = h(the position before).

What is fed back is detached, so a latent's graph is that of a parallel pass over inputs that are already known.
The rows therefore run in three parts, and only the middle one, which needs no gradient, is sequential:

1. the tokens before the first slot, whose keys and values keep their graph;
2. one short pass for each slot, of all rows at once, to find the latents;
3. the tokens from the first slot on, with the latents in place as a leaf of the graph.

The gradient at that leaf, `fed`, is what the caller passes on to `produced`: the same latents as outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.attention.segments import MaskedSegment, Memory, SegmentAttention
from sapwood.engine.runner import HiddenStates, ModelRunner
from sapwood.runtime.device import send
from sapwood.trees.packing import Indices
from sapwood.trees.tree import Branch
from sapwood.trees.visibility import AttentionMask, Role

Layers = Literal["all", "input", "last"]  # `all` is the input embeddings and each layer's output, the last one normed


@dataclass(frozen=True, eq=False)
class Row:
    branch: Branch
    mask: AttentionMask
    watched: Indices  # the positions whose states are wanted
    first_mask: AttentionMask | None = None  # that the latents are produced under, where `mask` would give others
    zeroed: bool = False  # for all of a pass's rows or none: the slots take zeros, to show what the latents are worth

    @cached_property
    def slots(self) -> list[int]:
        return np.flatnonzero(self.branch.roles == Role.SLOT).tolist()


@dataclass(frozen=True)
class Ran:
    states: HiddenStates
    watched: tuple[Tensor, ...]  # for each row, [layers, watched positions, width]
    fed: Tensor  # [slots of all rows, width]
    produced: Tensor


def within_budget(rows: Sequence[Row], indices: Sequence[int], budget: int) -> list[list[int]]:
    """`indices` into `rows`, as packs of at most `budget` tokens. A longer row has a pack of its own."""
    packs: list[list[int]] = []
    used = 0
    for index in indices:
        used += len(rows[index].branch)
        if not packs or used > budget:
            packs.append([])
            used = len(rows[index].branch)
        packs[-1].append(index)
    return packs


def run_latent(runner: ModelRunner, rows: Sequence[Row], layers: Layers) -> Ran:
    pack, all_layers = _Pack(runner, rows), layers == "all"
    openings = {index: range([*row.slots, len(row.branch)][0]) for index, row in enumerate(rows)}
    thinking = {index: row for index, row in enumerate(rows) if row.slots}
    opening = pack.run(openings, pack.embeddings, {}, remember=bool(thinking), all_layers=all_layers)
    parts = [opening]
    fed = produced = pack.embeddings.new_zeros(0, pack.embeddings.shape[1])
    if thinking:
        slots = np.concatenate([pack.offsets[index] + row.slots for index, row in thinking.items()])
        places = send(slots, fed.device)
        is_apart = any(row.first_mask for row in rows)
        first_opening = pack.run(openings, pack.embeddings, {}, first=True) if is_apart else opening
        filled = torch.zeros_like(pack.embeddings) if rows[0].zeroed else pack.think(first_opening)
        fed = filled[places].requires_grad_(torch.is_grad_enabled())
        fill = partial(pack.embeddings.index_copy, 0, places)
        rests = {index: range(row.slots[0], len(row.branch)) for index, row in thinking.items()}
        parts.append(pack.run(rests, fill(fed), opening.memories, remember=False, all_layers=all_layers))
        first = parts[-1]
        if torch.is_grad_enabled() and is_apart:
            blocks = {index: range(row.slots[0], row.slots[-1] + 1) for index, row in thinking.items()}
            first = pack.run(blocks, fill(fed.detach()), first_opening.memories, remember=False, first=True)
        produced = pack.at(slots - 1, [first_opening, first], -1)
    watched = np.concatenate([pack.offsets[index] + row.watched for index, row in enumerate(rows)])
    wanted = {"all": range(len(opening.layers)), "input": [0], "last": [-1]}[layers]
    by_layer = torch.stack([pack.at(watched, parts, layer) for layer in wanted])
    paths = [np.arange(start, stop) for start, stop in pairwise(pack.offsets)]
    states = HiddenStates(pack.at(np.concatenate(paths), parts, -1), paths, None)
    return Ran(states, by_layer.split([len(row.watched) for row in rows], 1), fed, produced)


@dataclass(frozen=True)
class _Part:
    """What one forward pass gave."""

    places: Indices  # [tokens], in the pack
    layers: Sequence[Tensor]  # each [tokens, width]
    memories: Mapping[int, Memory]  # by row


class _Pack:
    """Rows laid end to end. They share no prefix, since each has its own mask."""

    def __init__(self, runner: ModelRunner, rows: Sequence[Row]) -> None:
        self._runner, self._rows = runner, rows
        inputs = runner.inputs([row.branch for row in rows])
        self.embeddings, self._positions = inputs.embeddings, inputs.positions
        self.offsets = np.array([0, *accumulate(len(row.branch) for row in rows)])

    def run(
        self,
        tokens: Mapping[int, range],
        embeddings: Tensor,
        memories: Mapping[int, Memory],
        *,
        remember: bool = True,
        first: bool = False,
        all_layers: bool = False,
    ) -> _Part:
        """One forward pass over the `tokens` of some rows, each after its one of `memories`."""
        rows = self._rows
        segments = [
            MaskedSegment(
                segment, (rows[index].first_mask if first else None) or rows[index].mask, memories.get(index, {})
            )
            for index, segment in tokens.items()
        ]
        attention = SegmentAttention(segments, remember=remember)
        places = np.concatenate([self.offsets[index] + np.array(segment) for index, segment in tokens.items()])
        sent = send(places, embeddings.device)
        inputs = embeddings[sent]
        output = self._runner.run_row(inputs, self._positions[..., sent], attention, output_hidden_states=all_layers)
        layers = [inputs[None], *(output.hidden_states[1:-1] if all_layers else ()), self._runner.states_of(output)]
        return _Part(places, [layer[0] for layer in layers], dict(zip(tokens, attention.after, strict=True)))

    @torch.no_grad()
    def think(self, opening: _Part) -> Tensor:
        """The input embeddings with every slot filled. Each pass takes each row up to its next slot."""
        embeddings, part = self.embeddings.clone(), opening
        for done in range(max(len(row.slots) for row in self._rows)):
            left = {index: row.slots[done:] for index, row in enumerate(self._rows) if len(row.slots) > done}
            places = np.array([self.offsets[index] + slots[0] for index, slots in left.items()])
            embeddings[send(places, embeddings.device)] = self.at(places - 1, [part], -1)
            if segments := {index: range(*slots[:2]) for index, slots in left.items() if len(slots) > 1}:
                part = self.run(segments, embeddings, part.memories, first=True)
        return embeddings

    def at(self, places: Indices, parts: Sequence[_Part], layer: int) -> Tensor:
        """One layer's states at `places` in the pack, from whichever of `parts` ran them."""
        ran = np.concatenate([part.places for part in parts])
        order = np.empty(self.offsets[-1], dtype=np.int64)
        order[ran] = np.arange(len(ran))
        return torch.cat([part.layers[layer] for part in parts])[send(order[places], self.embeddings.device)]
