"""Runs branches through a model: as one pack, or in stages that fork its state, or else as padded rows."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.distributed.model import ParallelModel
from sapwood.engine.attention.blocks import PackAttention
from sapwood.engine.attention.check import Kind
from sapwood.engine.attention.context_parallel import ContextParallelShard
from sapwood.engine.attention.interface import IMPLEMENTATION, Attention, Unsupported
from sapwood.engine.controls import Controls
from sapwood.engine.head.lm_head import LMHead
from sapwood.engine.inputs import Inputs, Tokens, as_argument, embed, is_text, within_images
from sapwood.engine.last_layer import LastLayer
from sapwood.engine.selective_recomputation import selective_recomputation
from sapwood.engine.size import Size, attention_flops
from sapwood.engine.state_cache import State, StateCache, scan_chunk
from sapwood.engine.vision import Vision
from sapwood.errors import SapwoodError
from sapwood.runtime.device import send, without_cudnn
from sapwood.runtime.meter import FLOPS
from sapwood.trees.packing import Indices, Pack
from sapwood.trees.stages import NARROWEST, Cuts, Stage, stages_of
from sapwood.trees.tree import Branch

# On the forked path, what one more pass through the layers is taken to cost, in tokens. These are estimates.
PASS_COST = {"cpu": 16}
ACCELERATOR_PASS_COST = 512


@dataclass(frozen=True)
class HiddenStates:
    """The output of one forward pass."""

    values: Tensor  # [positions, width]
    paths: Sequence[Indices]  # for each branch, the position of each of its tokens
    router_logits: tuple[Tensor, ...] | None  # for each layer of experts, [positions, experts]


@dataclass(frozen=True)
class ModelRunner:
    """A model with the way that it runs, which `check.make_runner` picks."""

    model: PreTrainedModel
    path: Literal["fast", "forked", "plain"]
    separate_head: bool  # when false, the states are the model's own logits
    own_implementation: str  # of the text model's attention
    controls: Controls
    weights: Callable[[], AbstractContextManager[None]] = nullcontext  # a reference swaps its own in meanwhile
    parallel: ParallelModel = field(default_factory=ParallelModel)
    why_plain: str = ""  # if the self-check chose that path
    pass_cost: int | None = None  # in place of the device's
    vision: Vision | None = None
    why_blind: str = "it has no vision encoder"  # if there is no `vision`
    attention: type[PackAttention] = PackAttention
    attention_kinds: tuple[Kind, ...] = ()  # of its layers, on the fast path
    why_sdpa: str = ""  # if a faster kernel failed the self-check
    last_layer: LastLayer | None = None  # where it is known to give the same states on fewer positions
    recomputes_selectively: bool = False  # cheap activations are formed again in the backward pass

    @property
    def packed(self) -> bool:
        return self.path == "fast"

    @property
    def module(self) -> nn.Module:
        """What gives the states."""
        if not self.separate_head:
            return self.model
        decoder = self.model.get_decoder()
        return getattr(decoder, "model", decoder) if decoder is self.model else decoder

    @property
    def head(self) -> LMHead:
        return replace(LMHead.of(self.model), weights=self.weights) if self.separate_head else LMHead(nn.Identity())

    @property
    def regime_boundary(self) -> int | None:
        """The length past which the position encoding changes for the whole forward pass, as longrope's does."""
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        for parameters in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
            if parameters.get("rope_type") == "longrope" or "long_mscale" in parameters:
                return parameters["original_max_position_embeddings"]
        return None

    @cached_property
    def size(self) -> Size:
        return Size.of(self.module, self.model.config.get_text_config())

    @cached_property
    def cache_argument(self) -> str:
        """The name under which the model takes a cache, which depends on it and on the version of transformers."""
        arguments = inspect.signature(self.module.forward).parameters
        return next((name for name in ("cache", "past_key_values", "cache_params") if name in arguments), "")

    def cuts(self, branches: Sequence[Branch]) -> Cuts:
        """Where the forked path cuts `branches` into stages."""
        if self.pass_cost is not None:
            return Cuts.of(branches, self.pass_cost, self.regime_boundary)
        usual = PASS_COST.get(self.model.device.type, ACCELERATOR_PASS_COST)
        return Cuts.of(branches, usual, self.regime_boundary, scan_chunk(self.model.config.get_text_config()))

    def __call__(
        self, branches: Sequence[Branch], *, routers: bool = False, wanted: Sequence[Indices] | None = None
    ) -> HiddenStates:
        """With `wanted`, each branch's states are right at those depths only."""
        options = {"output_router_logits": True} if routers else {}
        with self.weights():
            if self.packed:
                return self.parallel.forward(lambda: self._run_packed(branches, options, None if routers else wanted))
            run = self._run_forked if self.path == "forked" else self._run_padded
            with without_cudnn():
                return self.parallel.forward(lambda: run(branches, options))

    def states_of(self, output: Any) -> Tensor:
        if not self.separate_head:
            return output.logits.to(self.model.device)
        # Some keep their residual stream in float32, and round it only for the head.
        rounds = (self.parallel.fsdp or self.model).dtype == torch.bfloat16
        return output.last_hidden_state.to(self.model.device, torch.bfloat16 if rounds else None)

    def inputs(self, branches: Sequence[Branch], paths: Sequence[Indices] | None = None) -> Inputs:
        """The inputs of `branches`, which lie along `paths` or else end to end. Each distinct image is encoded once."""
        if self.vision is None and any(branch.images for branch in branches):
            raise SapwoodError(
                f"The model {self.model.name_or_path} cannot read images: {self.why_blind}. "
                "Name another model, or use rows without images."
            )
        if paths is None:
            ends = np.cumsum([len(branch) for branch in branches])
            paths = np.split(np.arange(ends[-1]), ends[:-1])
        return embed(self.model, self.vision, branches, paths, 1 + max(int(path[-1]) for path in paths))

    def row_of(self, branches: Sequence[Branch], pack: Pack) -> tuple[Tokens, Tensor]:
        """The tokens and the positions that `run_row` needs for the pack of `branches`."""
        if is_text(branches):  # some models make more of an id than its embedding
            return send(pack.ids, self.model.device), send(pack.depths, self.model.device)
        inputs = self.inputs(branches, pack.paths)
        return inputs.tokens, inputs.positions

    def run_row(self, tokens: Tokens, positions: Tensor, attention: Attention, **options: Any) -> Any:
        """Runs ids [tokens] or embeddings [tokens, width] as one row, in which `attention` decides what each sees."""
        FLOPS.total += self.size.flops(len(tokens))
        with selective_recomputation() if self.recomputes_selectively else nullcontext():
            return self.module(
                **as_argument(tokens[None]),
                position_ids=positions.unsqueeze(-2),
                # Without a mask, transformers would guess at sequence boundaries from the position ids.
                attention_mask=torch.ones(1, len(tokens), dtype=torch.bool, device=tokens.device),
                use_cache=False,
                sapwood_attention=attention,
                **options,
            )

    def set_attention(self, implementation: str) -> None:
        """A vision or audio encoder keeps its own."""
        has_parts = "text_config" in self.model.config.sub_configs
        self.model.set_attn_implementation({"text_config": implementation} if has_parts else implementation)

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Within the block, the model runs as it was loaded."""
        if not self.packed:
            yield
            return
        self.set_attention(self.own_implementation)
        try:
            yield
        finally:
            self.set_attention(IMPLEMENTATION)

    def _run_packed(
        self, branches: Sequence[Branch], options: dict[str, bool], wanted: Sequence[Indices] | None
    ) -> HiddenStates:
        pack, config = Pack.of(branches), self.model.config.get_text_config()
        attention = self.attention(pack, self.model.device)
        if wanted is not None and self.last_layer and self.parallel.context is None:
            places = np.unique(np.concatenate([path[own] for path, own in zip(pack.paths, wanted, strict=True)]))
            attention.wanted = send(places, self.model.device)
            FLOPS.total -= Size.of(self.last_layer.mlp, config).flops(len(pack) - len(places))
        shard = ContextParallelShard(self.parallel.context, len(pack), pad=int(pack.depths.argmax()))
        tokens, positions = self.row_of(branches, pack)
        FLOPS.total += attention_flops(config, pack.depths[shard.indices])
        whole = shard.around(within_images(tokens, attention))
        output = self.run_row(tokens[shard.indices], positions[..., shard.indices], whole, **options)
        if not attention.used:
            raise Unsupported("it does not use transformers' attention interface")
        return HiddenStates(shard.joined(self.states_of(output)[0]), pack.paths, getattr(output, "router_logits", None))

    def _run_forked(self, branches: Sequence[Branch], options: dict[str, bool]) -> HiddenStates:
        pack, config, device = Pack.of(branches), self.model.config.get_text_config(), self.model.device
        stages, paths = stages_of(pack, self.cuts(branches))
        if self.parallel.in_lockstep:  # every pass gathers weights, so a process with fewer stages adds idle ones
            idle = Stage(0, np.zeros((1, NARROWEST), dtype=np.int64), np.array([NARROWEST]), np.array([0]))
            stages += [idle] * (max(self.parallel.processes.dp_gather(len(stages))) - len(stages))
        tokens, positions = self.row_of(branches, pack)
        states: list[State] = []
        values, routers = [], []
        for stage in stages:
            places, real = send(stage.tokens, device), stage.real
            depths = stage.start + real.nonzero()[1]
            FLOPS.total += self.size.flops(len(depths)) + attention_flops(config, depths)
            cache = StateCache(config, states if stage.start else [], send(stage.parents, device), stage.start)
            output = self.module(
                **as_argument(tokens[places]),
                position_ids=positions[..., places],
                # Padding at the end needs no mask, but with no cache either, transformers would guess at boundaries.
                attention_mask=None if stage.start else send(real.astype(np.int64), device),
                **({self.cache_argument: cache, "use_cache": True} if len(stages) > 1 else {"use_cache": False}),
                **options,
            )
            states = cache.take_written()
            values.append(self.states_of(output).flatten(0, 1))
            routers.append([logits.flatten(0, -2) for logits in getattr(output, "router_logits", None) or ()])
        return HiddenStates(torch.cat(values), paths, tuple(map(torch.cat, zip(*routers, strict=True))) or None)

    def _run_padded(self, branches: Sequence[Branch], options: dict[str, bool]) -> HiddenStates:
        lengths = np.array([len(branch) for branch in branches])
        real = np.arange(lengths.max()) < lengths[:, None]
        paths = [row * real.shape[1] + np.arange(length) for row, length in enumerate(lengths)]
        places = np.where(real, np.arange(real.size).reshape(real.shape), 0)  # padding repeats the first token
        if is_text(branches):
            ids = np.zeros(real.shape, dtype=np.int64)
            ids[real] = np.concatenate([branch.ids for branch in branches])
            rows = {"input_ids": send(ids, self.model.device)}
        else:
            inputs = self.inputs(branches, paths)[torch.from_numpy(places)]
            rows = {**as_argument(inputs.tokens), "position_ids": inputs.positions}
        mask, depths = send(real.astype(np.int64), self.model.device), real.nonzero()[1]
        FLOPS.total += self.size.flops(len(depths)) + attention_flops(self.model.config.get_text_config(), depths)
        output = self.module(**{"attention_mask": mask, **rows}, use_cache=False, **options)
        return HiddenStates(self.states_of(output).flatten(0, 1), paths, getattr(output, "router_logits", None))
