"""Any layout of processes learns what one process does."""

import pytest
import torch

import sapwood
from sapwood.client import layout
from tests.support.launch import train_on
from tests.support.parallel import LORA, ONLINE, PPO, SFT, assert_alike, check, weights
from tests.support.tiny import make_model, make_tokenizer, save_model

EXACT_KL = {"method": {"name": "grpo", "kl_coefficient": 0.1, "kl_kind": "full", "resample": 1}, **ONLINE}
CHUNKED = {"train": {"head_chunk_tokens": 3, "activation_checkpointing": True}}
COMPLETIONS = {"eval": {"metrics": "f1"}, "rollout": {"max_new_tokens": 3}, "log": {"samples": 1}}
LOGGED = {
    "method": "pairwise_opmd",
    "data": {
        "train": [{"prompt": f"Say {i // 3}", "completion": " cat" * (1 + i % 4), "score": i % 3} for i in range(15)],
        "eval": None,
    },
}


CASES = {
    "replicas-dpo": (2, {}),
    "replicas-ppo": (2, {}, PPO),
    "replicas-kto-adalora": (2, {}, {"method": "kto", "adapter": {"type": "adalora", "r": 2}}),
    "replicas-logged": (2, {}, LOGGED),
    "shards-sft": (2, {"shard": 2}, SFT, CHUNKED, COMPLETIONS),
    "shards-kept-dpo": (2, {"shard": 2, "keep_gathered": True}),
    "shards-kto-plain": (2, {"shard": 2}, {"method": "kto", "train": {"packing": False}}),
    "shards-reward": (2, {"shard": 2}, {"method": "reward"}),
    "shards-dpo-lora": (2, {"shard": 2}, LORA, CHUNKED),
    "shards-ppo": (2, {"shard": 2}, PPO),
    "shards-grpo": (2, {"shard": 2}, EXACT_KL, CHUNKED),
    "shards-grpo-lora": (2, {"shard": 2}, EXACT_KL, LORA, CHUNKED),
    "tensor-dpo": (2, {"tensor": 2}, CHUNKED, COMPLETIONS),
    "tensor-ppo": (2, {"tensor": 2}, PPO),
    "tensor-grpo-lora": (2, {"tensor": 2}, EXACT_KL, LORA, CHUNKED),
    "context-sft-lora": (2, {"context": 2}, SFT, LORA, CHUNKED),
    "context-grpo": (2, {"context": 2}, EXACT_KL),
    "context-over-more-than-the-key-heads": (4, {"context": 4}, {"method": "reward"}),
    "replicas-by-shards": (4, {"shard": 2}),
    "shards-by-tensor": (4, {"shard": 2, "tensor": 2}, SFT),
    "shards-by-tensor-lora": (4, {"shard": 2, "tensor": 2}, LORA),
    "shards-by-context": (4, {"shard": 2, "context": 2}),
    "context-that-shards": (2, {"context": 2, "keep_gathered": True}, COMPLETIONS),
    "context-by-tensor": (4, {"context": 2, "tensor": 2}, SFT),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_one_process_its_figures_weights_and_completions(name, settings):
    check(settings, *CASES[name])


@pytest.mark.parametrize(
    ("family", "overrides", "parallel"),
    [
        ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}, {"tensor": 2}),  # a norm on each head
        ("olmo2", {}, {"tensor": 2}),  # a norm across heads
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4, "sliding_window": 7}, {"context": 2}),  # sinks, windows
        ("gemma2", {"head_dim": 8, "sliding_window": 7}, {"shard": 2}),  # tied, soft-capped
    ],
)
def test_other_architectures(family, overrides, parallel, settings, tmp_path):
    check(settings, 2, parallel, SFT, {"model": save_model(tmp_path / family, family, **overrides)})


def test_a_separate_reference_is_sharded_too(settings, tmp_path):
    check(settings, 2, {"shard": 2}, {"method": {"reference": save_model(tmp_path / "other", seed=1)}})


def offloading(settings):
    layout._check_offload = lambda config, placement: None  # on a CPU it changes nothing, and is refused
    return sapwood.train(settings)


@pytest.mark.parametrize("count", [1, 2])
def test_offloading_takes_the_same_steps(count, settings):
    check(settings, count, {"shard": count, "offload": True}, action=offloading)


def test_an_adapter_in_bf16_on_a_float32_base_shards_and_resumes_unsharded(settings):
    layers = PPO, LORA, {"model": {"precision": "bf16", "special_tokens": ["<new>"]}}
    train_on(2, settings(*layers, {"parallel": {"shard": 2}, "train": {"steps": 1}}))
    assert sapwood.train(settings(*layers, {"train": {"steps": 2}})).metrics[-1]["step"] == 2


@pytest.mark.parametrize(("family", "tokens"), [("llama", []), ("llama", ["<new>"]), ("gemma2", [])])
def test_files_in_bf16_train_in_float32_as_they_do_unsharded(family, tokens, settings, tmp_path):
    """Gemma keeps its embeddings' scale in the type that it is loaded in."""
    make_model(family, head_dim=8).bfloat16().save_pretrained(tmp_path / family)
    make_tokenizer().save_pretrained(tmp_path / family)
    layers = SFT, {"model": {"name": str(tmp_path / family), "special_tokens": tokens}}
    run = train_on(2, settings(*layers, {"parallel": {"shard": 2}}))
    assert_alike(run, sapwood.train(settings(*layers, output="alone")), tolerance=1e-5)


@pytest.mark.parametrize("adapter", [{}, LORA])
def test_sharded_bf16_keeps_float32_masters(adapter, settings):
    layers = SFT, adapter, {"model": {"precision": "bf16"}, "train": {"learning_rate": 1e-6}}
    run = train_on(2, settings(*layers, {"parallel": {"shard": 2}}))
    alone = sapwood.train(settings(*layers, output="alone"))
    for key in ("loss", "grad_norm"):
        assert run.metrics[1][key] == pytest.approx(alone.metrics[1][key], rel=0.03)
    # bf16 would round these weights by a hundred times as much.
    torch.testing.assert_close(weights(run), weights(alone), atol=1e-3 if adapter else 5e-6, rtol=0)
    assert {weight.dtype for weight in weights(run).values()} == {torch.float32}
