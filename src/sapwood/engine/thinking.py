"""Latent decoding (Monet, arXiv 2511.21395): after a block's start, each slot takes the state before it as input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.engine.controls import Thinking
from sapwood.engine.replies import Reply, Request


def force(thinking: Thinking, request: Request, reply: Reply, state: Tensor) -> int | None:
    """The token that must come next, if a block is open. `state` [width] is at the reply's last token."""
    place = len(reply.ids)
    last = reply.ids[-1] if place else request.prompt[-1]
    if last != thinking.start and reply.slots[-1:] != [place - 1]:
        return None
    if not place:  # the prompt has opened the block
        reply.blocks.append(range(0))
    reply.blocks[-1] = range(reply.blocks[-1].start, place + 1)
    reply.forced.append(place)
    if len(reply.slots) == thinking.slots * len(reply.blocks):
        return thinking.end
    if request.latents is not None:
        state = torch.from_numpy(request.latents[len(reply.slots) % len(request.latents)]).expand_as(state)
    reply.slots.append(place)
    reply.latents.append(state.to("cpu", torch.float32, copy=True).numpy())
    return thinking.slot


def with_latents(tokens: Tensor, replies: Sequence[Reply], embed: torch.nn.Module) -> Tensor:
    """The next inputs: `tokens` [replies], or if any of them is a slot, embeddings [replies, width]."""
    rows = [row for row, reply in enumerate(replies) if reply.slots[-1:] == [len(reply.ids) - 1]]
    if not rows:
        return tokens
    embeddings = embed(tokens)
    embeddings[rows] = torch.stack([torch.from_numpy(replies[row].latents[-1]) for row in rows]).to(embeddings)
    return embeddings
