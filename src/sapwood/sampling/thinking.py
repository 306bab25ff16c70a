"""Latent decoding (Monet, arXiv 2511.21395), and the ablations that show whether a model uses its latents.

After a block's start, each slot takes the state before it as input. The released decoder is shifted: it overwrites
the start with the first latent. So there the first slot takes the place of the start, which the model never reads.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.controls import Thinking
from sapwood.sampling.completions import Completion, Request


def force(thinking: Thinking, request: Request, completion: Completion, state: Tensor, drawn: int) -> int | None:
    """The token that must come next in place of `drawn`, if any. `state` [width] is at the completion's last token."""
    place = len(completion.ids)
    last = completion.ids[-1] if place else request.prompt[-1]
    if last != thinking.start and completion.slots[-1:] != [place - 1]:
        if drawn != thinking.start:
            return None
        completion.blocks.append(range(place, place + 1))
        if not thinking.shifted:
            return None
    elif not place:  # the prompt has opened the block
        completion.blocks.append(range(0))
    completion.blocks[-1] = range(completion.blocks[-1].start, place + 1)
    completion.forced.append(place)
    if len(completion.slots) == thinking.slots * len(completion.blocks):
        return thinking.end
    if request.latents is not None:
        state = torch.from_numpy(request.latents[len(completion.slots) % len(request.latents)]).expand_as(state)
    completion.slots.append(place)
    completion.latents.append(state.to("cpu", torch.float32, copy=True).numpy())
    return thinking.slot


def with_latents(tokens: Tensor, completions: Sequence[Completion], embed: torch.nn.Module) -> Tensor:
    """The next inputs: `tokens` [completions], or if any of them is a slot, embeddings [completions, width]."""
    rows = [row for row, completion in enumerate(completions) if completion.slots[-1:] == [len(completion.ids) - 1]]
    if not rows:
        return tokens
    embeddings = embed(tokens)
    embeddings[rows] = torch.stack([torch.from_numpy(completions[row].latents[-1]) for row in rows]).to(embeddings)
    return embeddings


def zeroed(requests: Sequence[Request]) -> list[Request]:
    return [replace(request, latents=np.zeros((1, 1), dtype=np.float32)) for request in requests]


def shuffled(requests: Sequence[Request], completions: Sequence[Sequence[Completion]]) -> list[Request] | None:
    """Each request gets the latents of the next other question that has some among its ordinary `completions`.

    It is None if fewer than two questions have any.
    """
    questions = [request.branch.symbols.tobytes() for request in requests]
    donors: dict[bytes, tuple[int, Completion]] = {}
    for row, (question, group) in enumerate(zip(questions, completions, strict=True)):
        for completion in group:
            if len(completion.forced) > len(completion.slots):  # a block has ended, so it is whole
                donors.setdefault(question, (row, completion))
    if len(donors) < 2:
        return None
    rows = [row for row, _ in donors.values()]
    latents = [np.stack(completion.latents) for _, completion in donors.values()]
    given = []
    for row, request in enumerate(requests):
        index = bisect_right(rows, row) % len(rows)
        index += questions[rows[index]] == questions[row]
        given.append(replace(request, latents=latents[index % len(rows)]))
    return given
