"""Runs branches through a model: as one pack where the model allows it, and as padded rows where not."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.engine.attention import PackAttention
from sapwood.engine.head import Head
from sapwood.engine.pieces import Piece
from sapwood.engine.seam import IMPLEMENTATION, Attention, Unsupported
from sapwood.engine.team import Team
from sapwood.trees.pack import Indices, Pack
from sapwood.trees.tree import Branch


@dataclass(frozen=True)
class States:
    """The output of one forward pass."""

    values: Tensor  # [positions, width]
    paths: Sequence[Indices]  # for each branch, the position of each of its tokens
    router_logits: tuple[Tensor, ...] | None  # for each layer of experts, [positions, experts]


@dataclass(frozen=True)
class Runner:
    """A model with the way that it runs, which `check.make_runner` picks."""

    model: PreTrainedModel
    packed: bool
    separate_head: bool  # when false, the states are the model's own logits
    own_implementation: str  # of attention
    weights: Callable[[], AbstractContextManager[None]] = nullcontext  # a reference swaps its own in meanwhile
    team: Team = field(default_factory=Team)

    @property
    def module(self) -> nn.Module:
        """What gives the states."""
        if not self.separate_head:
            return self.model
        decoder = self.model.get_decoder()
        return getattr(decoder, "model", decoder) if decoder is self.model else decoder

    @property
    def head(self) -> Head:
        return replace(Head.of(self.model), weights=self.weights) if self.separate_head else Head(nn.Identity())

    @property
    def regime_boundary(self) -> int | None:
        """The length past which the position encoding changes for the whole forward pass, as longrope's does."""
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        for parameters in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
            if parameters.get("rope_type") == "longrope" or "long_mscale" in parameters:
                return parameters["original_max_position_embeddings"]
        return None

    def __call__(self, branches: Sequence[Branch], *, routers: bool = False) -> States:
        options = {"output_router_logits": True} if routers else {}
        run = self._run_packed if self.packed else self._run_padded
        with self.weights():
            return self.team.forward(lambda: run(branches, options))

    def states_of(self, output: Any) -> Tensor:
        return (output.last_hidden_state if self.separate_head else output.logits).to(self.model.device)

    def run_row(self, ids: Tensor, depths: Tensor, attention: Attention, **options: Any) -> Any:
        """Runs `ids` [tokens] as one row, in which `attention` decides what each token sees."""
        return self.module(
            input_ids=ids[None],
            position_ids=depths[None],
            # Without a mask, transformers would guess at sequence boundaries from the position ids.
            attention_mask=torch.ones_like(ids, dtype=torch.bool)[None],
            use_cache=False,
            sapwood_attention=attention,
            **options,
        )

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Within the block, the model runs as it was loaded."""
        if not self.packed:
            yield
            return
        self.model.set_attn_implementation(self.own_implementation)
        try:
            yield
        finally:
            self.model.set_attn_implementation(IMPLEMENTATION)

    def _run_packed(self, branches: Sequence[Branch], options: dict[str, bool]) -> States:
        pack = Pack.of(branches)
        attention = PackAttention(pack, self.model.device)
        piece = Piece(self.team.context, len(pack), pad=int(pack.depths.argmax()))
        ids = torch.from_numpy(pack.ids[piece.indices]).to(self.model.device)
        output = self.run_row(ids, attention.depths[piece.indices], piece.around(attention), **options)
        if not attention.used:
            raise Unsupported("it does not use transformers' attention interface")
        return States(piece.joined(self.states_of(output)[0]), pack.paths, getattr(output, "router_logits", None))

    def _run_padded(self, branches: Sequence[Branch], options: dict[str, bool]) -> States:
        lengths = np.array([len(branch) for branch in branches])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, dtype=np.int64)
        ids[real] = np.concatenate([branch.ids for branch in branches])
        output = self.module(
            input_ids=torch.from_numpy(ids).to(self.model.device),
            attention_mask=torch.from_numpy(real).to(self.model.device, torch.long),
            use_cache=False,
            **options,
        )
        paths = [row * real.shape[1] + np.arange(length) for row, length in enumerate(lengths)]
        return States(self.states_of(output).flatten(0, 1), paths, getattr(output, "router_logits", None))
