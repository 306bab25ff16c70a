"""`sapwood plan`: what a run would need, from its rows and its models' configs, and what to change if it cannot fit.

The estimate is `engine.memory`'s, by which a run chooses its packs and its shards. Here it is made on a skeleton.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from sapwood.client.layout import check_layout
from sapwood.config.model import ModelSettings
from sapwood.config.overrides import explicit, merge
from sapwood.config.plan import PlanConfig
from sapwood.config.root import Config
from sapwood.data.prepare import Prepared, prepare_data
from sapwood.engine import memory
from sapwood.engine.attention.blocks import SHALLOW, TILE
from sapwood.engine.memory import GATHERED, GRADIENTS, OPTIMIZER, Footprint, HeldMemory
from sapwood.errors import SapwoodError
from sapwood.hub.source import resolve
from sapwood.models.adapters.plan import adapter_type
from sapwood.models.skeleton import Weights, add_adapter, quantization_of, skeleton
from sapwood.rewards.builtin import BUILT_INS
from sapwood.runtime.device import Placement, place
from sapwood.sampling.kv_cache import CPU_SHARE, GPU_SHARE
from sapwood.training import needs
from sapwood.training.batches import Batches
from sapwood.training.settings import check_trainable, output_folder
from sapwood.trees.packing import Pack, deal_trees, group_packed, group_padded
from sapwood.trees.tree import Branch, Tree, distinct_tokens

logger = logging.getLogger(__name__)

SAMPLED_STEPS = 64  # of a longer run, whose tokens are then an estimate
# What a process on a CPU holds besides tensors, and how much more than their size its heap takes for activations.
CPU_LIBRARIES, CPU_GAPS = 600e6, 0.2
# Of the memory. The estimate is held only to 20%, and a card that is sold as 24 GB may have 23.6, or drive a screen.
SAFE_SHARE = 0.8

Changes = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    settings: list[str]  # as overrides, such as `adapter=lora`
    peak_bytes: int
    least_bytes: int
    tight: bool


@dataclass(frozen=True)
class Plan:
    """The line that `--json` prints."""

    peak_bytes: int  # in each process
    fits: bool
    least_bytes: int  # with the smallest packs and KV cache, which otherwise grow to fill a GPU
    tight: bool  # whether that leaves too little room to rely on
    memory_bytes: int
    device: str
    precision: str
    parts: dict[str, int]  # which add up to the peak
    kv_cache_bytes: int  # while sampling, when no gradient or activation is held
    parameters: int
    trained_parameters: int
    steps: int
    pack_tokens: int  # in the largest
    tokens: int  # that run in all the steps. A sampled completion counts at its longest.
    tokens_saved: int  # by sharing prefixes
    disk_bytes: int
    disk_free_bytes: int
    remedies: list[Remedy]  # unless it fits with room. The tight ones are last, and otherwise the least invasive first


def plan(config: PlanConfig) -> Plan:
    check_trainable(config)
    if resolve(config.model).settings.quantization and not adapter_type(resolve(config.model), config.adapter):
        raise SapwoodError("Quantised weights cannot be trained. Add adapter=lora, or remove model.quantization.")
    planner = _Planner(config, data := prepare_data(config))
    if "images" in data.used:
        logger.warning("The vision encoder's activations are left out, so the run will need more than this.")
    given, least = planner.estimate(config, planner.memory), planner.least(config)
    fits, tight, weights = given.peak <= planner.memory, least > SAFE_SHARE * planner.memory, given.held.weights
    remedies = planner.remedies(config, weights.is_full) if tight or not fits else ()
    share = planner.batches.steps / len(planner.steps)
    return Plan(
        peak_bytes=given.peak,
        fits=fits,
        least_bytes=least,
        tight=tight,
        memory_bytes=planner.memory,
        device=given.held.placement.device.type,
        precision=given.held.placement.precision,
        parts=given.parts,
        kv_cache_bytes=given.kv_cache,
        parameters=weights.count,
        trained_parameters=weights.trained,
        steps=planner.batches.steps,
        pack_tokens=given.packs.largest,
        tokens=round(share * given.packs.tokens),
        tokens_saved=round(share * max(0, given.packs.unshared - given.packs.tokens)),
        disk_bytes=needs.disk_needed(config, weights, planner.batches),
        disk_free_bytes=needs.disk_free(output_folder(config)),
        remedies=sorted((each for each in remedies if not (fits and each.tight)), key=lambda each: each.tight),
    )


@dataclass(frozen=True)
class _Packs:
    """Of the sampled steps."""

    tokens: int
    unshared: int  # if each branch ran alone
    largest: int  # in tokens
    positions: int  # that the largest trains
    depth: float  # the mean of its tokens'
    most: int  # in a step of one process


@dataclass(frozen=True)
class _Estimate:
    parts: dict[str, int]
    kv_cache: int
    held: HeldMemory
    packs: _Packs

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class _Planner:
    """Estimates the same rows on the same device under any speed and memory settings."""

    def __init__(self, config: PlanConfig, data: Prepared) -> None:
        self.batches, self._data = Batches(data, config), data
        self._is_named_card = bool(config.plan.memory) and config.model.device != "cpu"
        self.memory = int(config.plan.memory or memory.device_memory(place(config.model)))
        numbers = np.unique(np.linspace(1, self.batches.steps, SAMPLED_STEPS).round().astype(int)).tolist()
        self.steps = [[example.tree for example in self.batches.train(step)] for step in numbers]
        # The largest tree is sure to come in a run that reads every row.
        largest = data.train[int(data.train.table.index["tokens"][data.train.units].argmax())].tree
        self._largest = [[largest]] if len(numbers) < self.batches.steps >= self.batches.steps_per_epoch else []
        self._models: dict[object, tuple[PreTrainedModel, float]] = {}
        self._packed: dict[object, _Packs] = {}

    def remedies(self, config: Config, is_full: bool) -> Iterator[Remedy]:
        """Each way of training that can fit, with the fewest changes to speed that leave room. Last, more devices."""
        lora: Changes = {"adapter": "lora"} if is_full else {}
        half = lora | ({"model.precision": "bf16"} if self._placement(config).dtype == torch.float32 else {})
        ways = [{}, {"train.optimizer": "adamw_8bit"} if is_full and _processes(config) == 1 else {}, lora, half]
        ways += [] if quantization_of(config.model) else [half | {"model.quantization": "nf4"}]
        is_gpu = self._placement(config).device.type == "cuda"
        # A GPU's default is the most that fits, unless a reward model takes some of the room.
        smaller: Changes = {"train.micro_batch_tokens": 1024 if is_gpu else 256}
        smaller = dict.fromkeys(smaller) if is_gpu and config.train.micro_batch_tokens else smaller
        recomputing: Changes = {} if config.train.activation_checkpointing else {"train.activation_checkpointing": True}
        speeds = [{}, smaller, recomputing, smaller | recomputing]
        options = [[way | speed for speed in speeds] for index, way in enumerate(ways) if way not in ways[:index]]
        if is_gpu:
            degrees = [degree for degree in (2, 4, 8, 16, 32, 64) if degree > (config.parallel.shard or 1)]
            options.append([{"parallel.shard": degree} | speed for degree, speed in product(degrees, speeds)])
        for attempts in options:
            fitting = filter(None, (self._remedy(config, changes) for changes in attempts))
            if first := next(fitting, None):
                yield next((each for each in chain([first], fitting) if not each.tight), first)

    def _remedy(self, config: Config, changes: Changes) -> Remedy | None:
        try:
            changed = type(config)(**merge(explicit(config), changes))
            peak = self.estimate(changed, self.memory).peak
        except SapwoodError:  # train would refuse these settings together
            return None
        if peak > self.memory:
            return None
        spelled = [f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()]
        return Remedy(spelled, peak, least := self.least(changed), least > SAFE_SHARE * self.memory)

    def least(self, config: Config) -> int:
        return min(self.estimate(config, room).peak for room in (0, self.memory))

    def estimate(self, config: Config, room: int) -> _Estimate:
        """Packs and a KV cache that have no set size grow to fill `room` bytes."""
        placement, parallel = self._placement(config), config.parallel
        check_layout(config, placement)
        is_cpu, itemsize = placement.device.type == "cpu", placement.dtype.itemsize
        model, kept = self._model(config, placement)
        text, weights = model.config.get_text_config(), Weights.of(model, quantization_of(config.model, model.config))
        held = HeldMemory.of(config, weights, placement, parallel.shard * parallel.context if parallel.shard else 1)
        is_fused = not getattr(text, "final_logit_softcapping", None)
        footprint = Footprint.estimate(config, held, kept, text.vocab_size, is_fused=is_fused)
        budget = config.train.micro_batch_tokens or (memory.CPU_BUDGET if is_cpu else footprint.budget(room))
        packs = self._packs(config, budget)
        heads, layers = getattr(text, "num_attention_heads", 1), len(weights.layers)
        keys = (getattr(text, "num_key_value_heads", 0) or heads) * (
            getattr(text, "head_dim", 0) or weights.width / heads
        )
        if is_cpu and itemsize == 2 and packs.depth < SHALLOW:  # attention keeps its weights, and all in float32
            kept += layers * (4 * heads * (packs.depth + TILE) + 2 * (weights.width + 2 * keys))
            footprint = Footprint.estimate(config, held, kept, text.vocab_size, is_fused=is_fused)

        lasting = {name: size for name, size in held.parts.items() if name != GRADIENTS}
        lasting["reward models"] = sum(self._reward_models(config, placement))
        gradients = {GRADIENTS: held.parts[GRADIENTS]}
        # AdamW's state is made by the first update, and a step's first pack frees activations as its gradients come.
        before = {OPTIMIZER: 0.0} if self.batches.steps == 1 else {}
        passing = (gradients if packs.most > 1 else {}) | {"activations": packs.largest * footprint.per_token}
        passing["logits"] = min(packs.positions, footprint.chunk) * footprint.per_position
        phases = [lasting | before | passing, lasting | gradients]
        kv_cache = 0.0
        if (config.samples or config.judges_completions) and not config.rollout.server:
            sampling = lasting | before
            if GATHERED in lasting:  # the sampler needs all of the layers at once
                whole = itemsize * weights.count if weights.is_full else weights.stored
                sampling[GATHERED] = whole / parallel.tensor
            if config.samples:
                # On a CPU the keys are float32, and a full model has a second copy of its weights in oneDNN's layout.
                wanted = self._cached_tokens(config) * layers * keys * (itemsize + (4 if is_cpu else itemsize))
                free = room * (1 if is_cpu else memory.USABLE_SHARE) - sum(sampling.values())
                kv_cache = sampling["KV cache"] = min(wanted, max(0.0, free) * (CPU_SHARE if is_cpu else GPU_SHARE))
                sampling["sampler's weights"] = itemsize * weights.count * (is_cpu and weights.is_full)
            phases.append(sampling)
        parts = max(phases, key=lambda phase: sum(phase.values()))
        if is_cpu:
            parts["libraries and gaps"] = CPU_LIBRARIES + CPU_GAPS * passing["activations"]
        else:
            parts["CUDA's context and gaps"] = sum(parts.values()) * (1 / memory.USABLE_SHARE - 1)
        return _Estimate({name: round(size) for name, size in parts.items() if size}, round(kv_cache), held, packs)

    def _placement(self, config: Config) -> Placement:
        if not self._is_named_card:
            return place(config.model)
        return Placement(torch.device("cuda"), torch.float32 if config.model.precision == "fp32" else torch.bfloat16)

    def _model(self, config: Config, placement: Placement) -> tuple[PreTrainedModel, float]:
        """A skeleton, and what it keeps for each token."""
        if (key := (config.adapter is None, placement.dtype)) not in self._models:
            model = skeleton(config.model, placement.dtype)
            add_adapter(model, config.model, config.adapter, self.batches.steps)
            self._models[key] = model, memory.skeleton_kept_per_token(model, recomputes=placement.device.type == "cpu")
        return self._models[key]

    def _reward_models(self, config: Config, placement: Placement) -> Iterator[float]:
        for name, options in ((reward.name, reward.options) for reward in config.reward):
            if name == "llm_judge" and not options["url"]:
                yield Weights.frozen(ModelSettings(**options["model"]), placement.dtype).stored
            elif isinstance(name, str) and name not in BUILT_INS and ":" not in name:
                yield Weights.frozen(ModelSettings(name=name), placement.dtype).stored

    def _new_tokens(self, config: Config, prompt: Branch) -> int:
        return self._data.max_length - len(prompt) if config.rollout.has_episodes else config.rollout.max_new_tokens

    def _cached_tokens(self, config: Config) -> float:
        """A group shares its prompt's keys and values."""
        prompts = ([tree.branches[0].prefix(tree.branches[0].prompt_length) for tree in step] for step in self.steps)
        sizes = (
            sum(len(p) + config.rollout.group_size * self._new_tokens(config, p) for p in each) for each in prompts
        )
        return min(max(sizes) / _processes(config), config.rollout.cache_tokens or np.inf)

    def _with_completions(self, config: Config, tree: Tree, budget: int) -> Iterator[Tree]:
        """A prompt's group at its longest, split as `Scorer.split` would split it."""
        prompt, count = tree.branches[0], config.rollout.group_size
        length = self._new_tokens(config, prompt)
        branches = [Branch.completion(prompt.ids, np.full(length, index)) for index in range(count)]
        together = max(1, (max(budget, 2 * len(prompt)) - len(prompt)) // length)
        return (Tree(tuple(branches[start : start + together])) for start in range(0, count, together))

    def _packs(self, config: Config, budget: int) -> _Packs:
        if (key := (budget, _processes(config))) in self._packed:
            return self._packed[key]
        is_packed = config.train.packing and config.model.attention is None
        tokens = unshared = most = 0
        largest: tuple[int, list[Branch]] = (0, [])
        for number, trees in enumerate([*self.steps, *self._largest]):
            if config.kind == "prompts":
                trees = [part for tree in trees for part in self._with_completions(config, tree, budget)]
            for share in filter(None, deal_trees(trees, _processes(config))):
                own = [trees[index] for index in share]
                groups = (group_packed if is_packed else group_padded)(own, budget)
                most = max(most, len(groups))
                for group in groups:
                    branches = [branch for index in group for branch in own[index].branches]
                    run = [branch.prefix(max(1, len(branch) - 1)) for branch in branches]  # the last predicts nothing
                    size = distinct_tokens(run) if is_packed else len(run) * max(map(len, run))
                    largest = max(largest, (size, branches), key=lambda each: each[0])
                    if number < len(self.steps):
                        tokens, unshared = tokens + size, unshared + sum(map(len, run))
        size, branches = largest
        positions, depth = sum(branch.trained_count for branch in branches), float(Pack.of(branches).depths.mean())
        return self._packed.setdefault(key, _Packs(tokens, unshared, size, positions, depth, most))


def _processes(config: Config) -> int:
    """Those that share out a step's trees."""
    return config.parallel.shard or 1
