"""The estimate of a run's memory, the size of pack that follows from it, and smaller packs if it runs out anyway."""

import gc
import logging
import os
import traceback
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.config.methods import PolicyGradientSettings
from sapwood.config.root import Config
from sapwood.engine.attention.blocks import KEPT_KEYS
from sapwood.engine.attention.interface import IMPLEMENTATION, Layer
from sapwood.engine.attention.varlen import WORKSPACE_SHARE, VarlenAttention
from sapwood.engine.controls import Controls
from sapwood.engine.head.lm_head import CHUNK_LOGITS
from sapwood.engine.probe import probe_ids, trace
from sapwood.engine.runner import ModelRunner
from sapwood.engine.selective_recomputation import RECIPES
from sapwood.engine.state_cache import scan_chunk
from sapwood.errors import first_line, is_out_of_memory
from sapwood.models.skeleton import Weights
from sapwood.runtime.device import Placement
from sapwood.runtime.meter import FLOPS
from sapwood.trees.tree import Branch

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_BUDGET = 1024  # larger packs multiply no faster on a CPU
GPU_BUDGETS = range(256, 16384 + 1, 256)
USABLE_SHARE = 0.85  # of a GPU's memory. The rest goes to CUDA's context, to NCCL, and to gaps between tensors.
PROBE_TOKENS = 1 << 22  # for a skeleton, on which they cost no time. Beside them, the saved weights are nothing.
WEIGHTS, GRADIENTS, OPTIMIZER, GATHERED = "weights", "gradients", "optimiser state", "gathered layers"


def token_budget(runner: ModelRunner, config: Config) -> int:
    """Tokens in a pack, where the user gives no number. It goes by all of the memory, so a resumed run agrees."""
    if runner.model.device.type != "cuda":
        return CPU_BUDGET
    return Footprint.of(runner, config).budget(torch.cuda.get_device_properties(runner.model.device).total_memory)


@dataclass(frozen=True)
class Footprint:
    """The bytes that one process needs at the peak of a step, besides the attention kernel's workspace."""

    held: float  # weights, gradients and the optimiser's state, of every model that the method keeps
    per_token: float
    per_position: float  # in a chunk of the head
    chunk: int

    @classmethod
    def of(cls, runner: ModelRunner, config: Config) -> "Footprint":
        """For a loaded model on a GPU."""
        model, parallel, kept = runner.model, runner.parallel, _kept_per_token(runner)
        parallel.release()
        weights, dtype = Weights.of(model), (parallel.fsdp or model).dtype
        if runner.packed and runner.attention is not VarlenAttention:  # the blocks keep copies of keys and values
            kept += len(weights.layers) * KEPT_KEYS * 2 * weights.width * dtype.itemsize
        vocabulary = model.config.get_text_config().vocab_size if model.can_generate() else 1
        is_fused = model.can_generate() and runner.head.plain_layer is not None
        held = HeldMemory.of(config, weights, Placement(model.device, dtype), parallel.processes.shard_size)
        own = cls.estimate(config, held, kept, vocabulary, is_fused=is_fused)
        return own if runner.separate_head else replace(own, per_token=own.per_token + 12 * vocabulary)

    @classmethod
    def estimate(
        cls, config: Config, held: "HeldMemory", kept: float, vocabulary: int, *, is_fused: bool
    ) -> "Footprint":
        """`kept` is what autograd saves for a token, in bytes."""
        weights, placement, method = held.weights, held.placement, config.method
        layers, itemsize = max(1, len(weights.layers)), placement.dtype.itemsize
        # The layer that is running, which may be a teacher's, has up to as much again in temporaries.
        per_token = kept / layers * max(1, held.teacher_width / weights.width)
        if weights.trained:
            inputs = layers * weights.width * itemsize
            per_token += kept / layers + inputs if config.train.activation_checkpointing else kept
        if isinstance(method, PolicyGradientSettings) and (method.entropy_bonus or method.kl_kind == "full"):
            is_fused = False
        # A fused head has one chunk's logits and the next one's, and a teacher has its own.
        per_position = (2 * itemsize if is_fused else 32) + (itemsize if config.teacher else 0)
        chunk = config.train.head_chunk_tokens or CHUNK_LOGITS[placement.device.type] // vocabulary
        return cls(sum(held.parts.values()), per_token / config.parallel.context, per_position * vocabulary, chunk)

    def bytes(self, tokens: int) -> float:
        return self.held + tokens * self.per_token + min(tokens, self.chunk) * self.per_position

    def budget(self, memory: int) -> int:
        fitting = bisect_right(GPU_BUDGETS, (USABLE_SHARE - WORKSPACE_SHARE) * memory, key=self.bytes)
        return GPU_BUDGETS[max(0, fitting - 1)]


def _kept_per_token(runner: ModelRunner) -> float:
    """What autograd saves for each token, measured, since it depends on the architecture and on any adapter."""

    def kept(tokens: int) -> int:
        sizes = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            sizes[storage] = storage.nbytes()
            return tensor.detach()

        ids = probe_ids(runner.model, tokens)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trace(runner, [Branch.completion(ids[:1], ids[1:])])
        return sum(sizes.values())

    chunk = max(32, scan_chunk(runner.model.config.get_text_config()))  # a hybrid's scan pads to whole chunks
    return (kept(2 * chunk) - kept(chunk)) / chunk  # the weights are saved too, and cancel


def skeleton_kept_per_token(model: PreTrainedModel, *, recomputes: bool) -> float:
    """The same of a skeleton. With `recomputes`, less what a CPU forms again in the backward pass."""
    sizes: dict[object, int] = {}

    def note(tensor: Tensor) -> Tensor:
        node = (tensor if tensor._base is None else tensor._base).grad_fn
        if not (recomputes and node and node.name() in RECIPES and all(edge for edge, _ in node.next_functions)):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """As a fused kernel does, it keeps its inputs and its output."""
        output = query[..., :1].expand(-1, -1, value.shape[-1]) + key.sum() + value.sum()
        sizes[object()] = sum(each.nbytes for each in (query, key, value, output))
        return output.contiguous()

    runner = ModelRunner(model, "fast", True, IMPLEMENTATION, Controls(model))
    ids, flops = torch.empty(PROBE_TOKENS, dtype=torch.int64, device="meta"), FLOPS.total
    try:
        runner.set_attention(IMPLEMENTATION)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            runner.run_row(ids, ids, attend)
    except Exception as error:  # a model's code may read values, which a skeleton lacks
        logger.debug("The skeleton does not run: %s.", first_line(error))
        logger.warning("This model does not run without its weights, so its activations are a rough estimate.")
        text = model.config.get_text_config()
        layers = (each for each in runner.module.modules() if isinstance(each, nn.Linear))
        experts = (weight for weight in runner.module.parameters() if weight.ndim == 3 and min(weight.shape) > 4)
        widths = sum(each.in_features + each.out_features for each in layers)
        widths += getattr(text, "num_experts_per_tok", 0) * sum(sum(weight.shape[1:]) for weight in experts)
        return 1.25 * widths * model.dtype.itemsize  # as Llama's are
    finally:
        FLOPS.total = flops  # a skeleton does no arithmetic
    return sum(sizes.values()) / PROBE_TOKENS


@dataclass(frozen=True)
class HeldMemory:
    """What one process holds however small its packs are. The layout, the token budget and `plan` all go by it."""

    parts: dict[str, float]  # in bytes
    weights: Weights  # of the policy
    placement: Placement
    teacher_width: int = 0

    @classmethod
    def of(cls, config: Config, weights: Weights, placement: Placement, shard_size: int = 1) -> "HeldMemory":
        """`shard_size` processes share each copy of the weights, besides those of `parallel.tensor`."""
        parallel, method, itemsize = config.parallel, config.method, placement.dtype.itemsize
        is_split = shard_size * parallel.tensor > 1 or parallel.offload
        share = 0 if parallel.offload else 1 / (shard_size * parallel.tensor)
        trained_share = share if weights.is_full else 1  # an adapter stays whole in each process
        adapter = 0 if weights.is_full else 4 * weights.trained
        # A trained weight has a float32 gradient, and a master unless it is its own, as a shard is.
        masters = 0 if is_split else 4 * weights.rounded
        stored = 4 * weights.count if is_split and weights.is_full else weights.stored
        parts = {
            WEIGHTS: share * (stored - adapter) + adapter + masters,
            GRADIENTS: trained_share * 4 * weights.trained,
            OPTIMIZER: trained_share * moment_bytes(config, weights),
        }
        parts["critic"] = sum(parts.values()) * (method.trained_models - 1 if method else 0)
        if config.teacher is config.model or (method and method.keeps_reference):
            parts["reference"] = share * itemsize * weights.count if weights.is_full else adapter
        teacher = None
        if config.teacher and config.teacher is not config.model:
            teacher = Weights.frozen(config.teacher, placement.dtype)
            parts["teacher"] = share * teacher.stored
        # On its way to the float32 sum, a gradient is whole in the type that runs, and then in float32.
        passing = itemsize + 4
        if is_split and weights.layers:
            rest = weights.count - sum(weights.layers)
            running = rest + 2 * max(weights.layers) / parallel.tensor  # the next layer is gathered meanwhile
            kept = itemsize * sum(weights.layers) / parallel.tensor if parallel.keep_gathered else 0
            parts[GATHERED] = kept + running * (2 * itemsize + weights.is_full * passing)
        else:
            parts[GRADIENTS] += passing * weights.largest
        return cls(
            {name: size for name, size in parts.items() if size}, weights, placement, teacher.width if teacher else 0
        )


def moment_bytes(config: Config, weights: Weights) -> int:
    """AdamW's two moments for the trained weights. Those of the embeddings are never in 8 bits."""
    small = weights.trained - weights.tables if config.train.optimizer.endswith("8bit") else 0
    return 2 * small + 8 * (weights.trained - small)


def device_memory(placement: Placement) -> int:
    """All that one process has of it, in bytes."""
    if placement.device.type == "cuda":
        return torch.cuda.get_device_properties(placement.device).total_memory
    return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Backoff:
    """Halves the packs whenever one does not fit. The size of a pack changes nothing that is learned.

    It also keeps the sampler's limit, since each step has a new sampler.
    """

    def __init__(self) -> None:
        self.limit: int | None = None  # on a pack's tokens, once one has not fitted
        self.completions: int | None = None  # the most that are sampled at once, if more have not fitted
        self._running = 0  # the tokens of the pack in progress, if it could be cut smaller

    def each(
        self,
        items: Sequence[Item],
        group: Callable[[Sequence[Item]], list[list[Item]]],
        size: Callable[[list[Item]], int],
        run: Callable[[list[Item]], Result],
    ) -> Iterator[Result]:
        """Runs each pack that `group` makes under `limit`. Its `size` is 0 if it must not or cannot be cut.

        With no gradient, a pack that does not fit is cut and run again. With one, the caller must start over.
        """
        packs = group(items)
        while packs:
            self._running = size(packs[0])
            try:
                results = [run(packs[0])]
            except (RuntimeError, MemoryError) as error:
                if torch.is_grad_enabled() or not self.recovers_from(error):
                    raise
                packs = group([item for pack in packs for item in pack])
            else:
                del packs[0]
                yield results.pop()
        self._running = 0

    def recovers_from(self, error: BaseException) -> bool:
        """Whether smaller packs may mend `error`. If so, they are in force, and the failed one's memory is free."""
        size, self._running = self._running, 0
        if not (size and is_out_of_memory(error)):
            return False
        self.lower(min(size, self.limit or size) // 2)
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        torch.cuda.empty_cache()
        return True

    def lower(self, limit: int) -> None:
        if self.limit is None:
            logger.warning(
                "The device ran out of memory, so the run goes on with packs of %s tokens or fewer. That changes "
                "nothing that is learned. To start that way, set train.micro_batch_tokens.",
                f"{limit:,}",
            )
        self.limit = max(1, min(limit, self.limit or limit))

    def lower_completions(self, count: int) -> None:
        if self.completions is None:
            logger.warning(
                "The device ran out of memory, so sampling goes on with %s completions at a time or fewer. To start "
                "with a smaller KV cache, set rollout.cache_tokens.",
                f"{count:,}",
            )
        self.completions = count
