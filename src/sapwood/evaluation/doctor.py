"""Holds each fast path to a plain forward pass on this machine's device, and times both."""

import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from sapwood import __version__
from sapwood.config.inference import RANDOM_MODEL
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.engine.attention.blocks import PackAttention
from sapwood.engine.attention.flex import FlexAttention
from sapwood.engine.attention.interface import Unsupported
from sapwood.engine.attention.varlen import VarlenAttention
from sapwood.engine.check import GRADIENTS
from sapwood.engine.head.lm_head import CHUNK_LOGITS, read_targets
from sapwood.engine.probe import TOLERANCE, differences, errors, follow, probe_ids, rounding_of, trace
from sapwood.engine.runner import ModelRunner
from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.engine.setup import make_scorer
from sapwood.errors import SapwoodError, first_line, is_out_of_memory
from sapwood.models.load import load_language_model
from sapwood.runtime.device import Placement, place, send
from sapwood.sampling.check import decoding_error
from sapwood.sampling.completions import Request
from sapwood.sampling.sampler import LocalSampler
from sapwood.trees.tree import Branch, Tree

LIBRARIES = ("torch", "transformers", "peft", "triton", "bitsandbytes", "torchao")
KERNELS: dict[type, str] = {
    VarlenAttention: "FlashAttention",
    FlexAttention: "FlexAttention",
    PackAttention: "SDPA in blocks",
}
COMPLETIONS = 4  # of each prompt
TIMINGS = 3  # of which the best counts. The first warms up.
PIECE = 64  # positions whose logits the plain head holds at once
GAP = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # in nats a token, between decoding and a plain pass


@dataclass(frozen=True)
class Workload:
    """Of the random model, and of what is timed. A completion is half as long as its prompt."""

    width: int
    layers: int
    vocabulary: int
    prompts: int
    prompt_length: int
    new_tokens: int


WORKLOADS = {"cpu": Workload(256, 4, 8192, 1, 128, 16), "cuda": Workload(1536, 12, 65536, 8, 256, 128)}


@dataclass(frozen=True)
class Finding:
    path: str
    agrees: bool
    error: float | None = None  # relative to the plain result; for decoding, in nats a token
    tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None  # also None if the plain way ran out of memory
    note: str = ""


def machine(config: Config) -> dict[str, Any]:
    """The versions and the device, for a bug report."""
    placement, versions = place(config.model), {"sapwood": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    device: dict[str, Any] = {"type": placement.device.type, "system": platform.platform()}
    if placement.device.type == "cuda":
        own = torch.cuda.get_device_properties(placement.device)
        device |= {"name": own.name, "capability": f"{own.major}.{own.minor}", "memory": own.total_memory}
        device |= {"count": torch.cuda.device_count(), "cuda": torch.version.cuda}
    else:
        device |= {"name": torch.cpu.get_capabilities().get("cpu_name"), "threads": torch.get_num_threads()}
    model = "random" if config.model.name == RANDOM_MODEL else config.model.name
    return {"versions": versions, "device": device, "model": model, "precision": placement.precision}


def examine(config: Config) -> Iterator[Finding]:
    """A path that raises is a finding too, so that one broken kernel hides nothing about the others."""
    placement = place(config.model)
    workload, is_random = WORKLOADS[placement.device.type], config.model.name == RANDOM_MODEL
    if is_random:
        model = _random_model("qwen3", ["sliding_attention", "full_attention"], workload, placement)
    else:
        model = load_language_model(config.model, placement, config.adapter)
    yield from _findings(model, config, workload)
    if is_random:
        del model
        hybrid = _random_model("lfm2", ["conv", "full_attention"], workload, placement)
        yield from _findings(hybrid, config, workload, training_only=True)


def _findings(
    model: PreTrainedModel, config: Config, workload: Workload, *, training_only: bool = False
) -> Iterator[Finding]:
    # Only the embeddings are trained, so the gradient goes through every layer, and a large model fits.
    model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
    try:
        scorer = make_scorer(model, config)
    except Exception as error:
        yield _failure("Self-check", error)
        return
    yield from _training(scorer, workload, config.train.compile)
    if not training_only:
        if scorer.runner.separate_head:
            yield _guarded("Head", partial(_head, scorer.runner, workload))
        yield _guarded("Decoding", partial(_decoding, scorer, workload))


def _random_model(family: str, kinds: list[str], workload: Workload, placement: Placement) -> PreTrainedModel:
    sizes = {"hidden_size": workload.width, "intermediate_size": 3 * workload.width, "vocab_size": workload.vocabulary}
    sizes |= {"num_attention_heads": workload.width // 64, "num_key_value_heads": workload.width // 128, "head_dim": 64}
    layers = {"num_hidden_layers": workload.layers, "layer_types": kinds * (workload.layers // 2)}
    window = {"use_sliding_window": True, "sliding_window": workload.prompt_length // 2} if family == "qwen3" else {}
    config = AutoConfig.for_model(family, **sizes, **layers, **window, initializer_range=workload.width**-0.5)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=placement.dtype).to(placement.device).eval()


def _guarded(path: str, check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:
        return _failure(path, error)


def _failure(path: str, error: Exception) -> Finding:
    if isinstance(error, Unsupported | SapwoodError):
        return Finding(path, False, note=str(error))
    return Finding(path, False, note=f"it raised {type(error).__name__}: {first_line(error)}")


def _trees(runner: ModelRunner, workload: Workload) -> list[Tree]:
    context = getattr(runner.model.config.get_text_config(), "max_position_embeddings", None)
    length = min(workload.prompt_length, (context or 1 << 30) // 2)
    ids = probe_ids(runner.model, workload.prompts * (2 + COMPLETIONS) * (length // 2))
    parts = np.random.default_rng(0).permutation(ids).reshape(workload.prompts, 2 + COMPLETIONS, -1)
    return [Tree(tuple(Branch.completion(own[:2].ravel(), each) for each in own[2:])) for own in parts]


def _rate(tokens: int, run: Callable[[], object], device: torch.device) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    return tokens / min(seconds() for _ in range(TIMINGS))


def _plain_rate(tokens: int, run: Callable[[], object], device: torch.device) -> float | None:
    """None if it does not fit, which is no fault of the fast path."""
    try:
        return _rate(tokens, run, device)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def _plain(scorer: Scorer) -> Scorer:
    """Padded rows and full logits. It runs within `own_attention`."""
    return replace(scorer, runner=replace(scorer.runner, path="plain", separate_head=False))


def _training(scorer: Scorer, workload: Workload, is_compiled: bool) -> Iterator[Finding]:
    runner, trees = scorer.runner, _trees(scorer.runner, workload)
    tokens, rounding = sum(len(branch) for tree in trees for branch in tree.branches), rounding_of(runner)

    def step(own: Scorer) -> None:
        for output in own(trees):
            output.logp.sum().backward()
        runner.model.zero_grad()

    @cache
    def plain_rate() -> float | None:
        with runner.own_attention(), torch.compiler.set_stance("force_eager"):
            return _plain_rate(tokens, partial(step, _plain(scorer)), scorer.device)

    def check(path: str, fast: ModelRunner) -> Finding:
        probe = list(trees[0].branches[:3])
        actual = trace(replace(fast, pass_cost=0), probe, deep=not is_compiled)
        with runner.own_attention(), torch.compiler.set_stance("force_eager"):
            expected = follow(replace(runner, path="plain"), probe, actual)
        if actual.leak:
            raise Unsupported("a token sees others than its ancestors")
        if not (error := errors(actual.gradient.flatten(), expected.gradient.flatten())) <= GRADIENTS[rounding]:
            raise Unsupported(f"its gradients differ from a plain backward pass by {error:.2%}")
        rate = _rate(tokens, partial(step, replace(scorer, runner=fast)), scorer.device)
        return Finding(path, True, differences(expected, actual, rounding).max().item(), rate, plain_rate())

    if runner.path == "plain":
        yield Finding("Shared prefixes", False, note=runner.why_plain or "model.device=spread takes the plain path")
    elif runner.path == "forked":
        yield _guarded(path := "Forked state of a hybrid model", partial(check, path, runner))
    else:
        if runner.why_sdpa:
            yield Finding("Packs, in one kernel a layer", False, note=runner.why_sdpa)
        for attention in dict.fromkeys([runner.attention, PackAttention]):
            path = f"Packs, by {KERNELS[attention]}" + ", compiled" * is_compiled
            yield _guarded(path, partial(check, path, replace(runner, attention=attention)))


def _head(runner: ModelRunner, workload: Workload) -> Finding:
    """Log-probabilities, and their gradient at the states."""
    head, device, branches = runner.head, runner.model.device, _trees(runner, workload)[0].branches
    with torch.no_grad():
        states = runner(branches).values.requires_grad_()
    tokens = np.resize(branches[0].ids.astype(np.int64), len(states))
    chunk_size = max(1, CHUNK_LOGITS[device.type] // runner.model.config.get_text_config().vocab_size)

    def fast() -> Tensor:
        options: dict[str, Any] = {"chunk_size": chunk_size, "temperature": 1.0, "statistics": {}}
        return read_targets(head, states, np.arange(len(states)), tokens, **options)["logp"]

    def plain(rows: slice = slice(None)) -> Tensor:
        return head(states[rows]).log_softmax(-1).gather(1, send(tokens[rows], device)[:, None])[:, 0]

    def plain_in_pieces() -> Tensor:
        """For the comparison, which has to fit where the whole logits do not."""
        starts = range(0, len(states), PIECE)
        return torch.cat([checkpoint(plain, slice(start, start + PIECE), use_reentrant=False) for start in starts])

    def with_gradient(read: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        return (logp := read()).detach(), torch.autograd.grad(logp.sum(), states)[0].flatten()

    pairs = zip(with_gradient(fast), with_gradient(plain_in_pieces), strict=True)
    error = max(errors(*pair).item() for pair in pairs)
    rate = _rate(len(states), partial(with_gradient, fast), device)
    plain_rate = _plain_rate(len(states), partial(with_gradient, plain), device)
    return Finding("Head, in chunks", error <= TOLERANCE[rounding_of(runner)], error, rate, plain_rate)


@torch.no_grad()
def _decoding(scorer: Scorer, workload: Workload) -> Finding:
    runner, count = scorer.runner, workload.new_tokens
    prompts = [tree.branches[0].ids[: tree.branches[0].prompt_length] for tree in _trees(runner, workload)]
    count = min(count, len(prompts[0]))
    sampler = LocalSampler(scorer, RolloutSettings(max_new_tokens=count), (), lambda *_, **__: "")
    sample = partial(sampler.sample, [Request(prompt, list(range(COMPLETIONS))) for prompt in prompts])
    logger, warnings = logging.getLogger("sapwood.sampling"), BufferingHandler(99)  # that a kernel failed its check
    logger.addHandler(warnings)
    try:
        how, completions = decoding_error(scorer)[0], sample()[0]
    finally:
        logger.removeHandler(warnings)
    trees = [completion.tree for completion in completions]
    rows = send(np.repeat(prompts, COMPLETIONS, 0).astype(np.int64), scorer.device)
    settings = GenerationConfig(do_sample=True, top_k=0, min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
    with runner.own_attention():
        expected = _plain(scorer).table(trees, options=ForwardOptions(trees[0].distribution))
        generate = partial(
            runner.model.generate, rows, attention_mask=torch.ones_like(rows), generation_config=settings
        )
        plain_rate = _plain_rate(len(rows) * count, generate, scorer.device)
    gap = (torch.tensor([completion.logprobs for completion in completions]) - expected.cpu()).abs().mean().item()
    # Rounding alone parts a training pass from a plain one, by more in some models than in others.
    rounding = (scorer.table(trees, options=ForwardOptions(trees[0].distribution)) - expected).abs().mean().item()
    note = " ".join(record.getMessage() for record in warnings.buffer if record.levelno >= logging.WARNING)
    agrees = gap <= max(GAP[rounding_of(runner)], 3 * rounding) and not note
    return Finding(
        f"Decoding, by {how}", agrees, gap, _rate(len(rows) * count, sample, scorer.device), plain_rate, note
    )
