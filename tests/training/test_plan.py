"""`sapwood plan`, held to runs and to hand calculations. benchmarks/plan.py holds it to real models' memory."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

import sapwood
from sapwood import SapwoodError
from sapwood.config.load import split_arguments
from sapwood.config.overrides import merge
from sapwood.config.plan import PlanConfig
from sapwood.engine import memory
from sapwood.engine.check import make_runner
from sapwood.models.skeleton import skeleton
from sapwood.report.plan import lines
from sapwood.runtime.determinism import deterministic_kernels
from sapwood.training.plan import plan
from tests.support import steps
from tests.support.families import PACKED, PLAIN
from tests.support.runs import column
from tests.support.simulated_cuda import simulated_cuda
from tests.support.tiny import make_model, make_tokenizer, save_model

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
WEIGHTS = 8_030_261_248
GRPO = {"method": "grpo", "reward": steps.varied, "data": steps.questions(4)}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Llama 3's config, with no weights."""
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return {"method": "sft", "model": {"name": str(folder), "precision": "auto"}, "plan": {"memory": "24GB"}}


def plan_of(*layers):
    return plan(PlanConfig(**steps.settings(*layers)))


@pytest.mark.parametrize(("length", "more"), [(100, []), (2000, ["train.activation_checkpointing=true"])])
def test_an_8b_model_needs_a_4_bit_lora_to_be_sure_of_24_gb(length, more, large):
    rows = {"data": {"train": [{"text": f"{index} " + "x" * length} for index in range(16)]}}
    full = plan_of(large, rows)
    assert (full.parameters, full.fits, full.peak_bytes) == (WEIGHTS, False, sum(full.parts.values()))
    assert (full.parts["weights"], full.parts["optimiser state"]) == (6 * WEIGHTS, 8 * WEIGHTS)
    first, second, *_ = full.remedies
    assert (first.settings, first.tight) == (["adapter=lora", "model.quantization=nf4", *more], False)
    assert (second.settings, second.tight) == (["adapter=lora", *more], True)
    narrow = plan_of(large, rows, *split_arguments(second.settings)[1])
    assert narrow.fits and narrow.tight and narrow.remedies[0].settings == ["model.quantization=nf4"]
    assert "too little room" in "".join(lines(narrow))
    assert " ".join(first.settings) in "".join(lines(full))
    mended = plan_of(large, rows, *split_arguments(first.settings)[1])
    assert mended.fits and mended.peak_bytes == first.peak_bytes and not mended.remedies
    # The embeddings and the head stay in bf16, and rank 16 adds 41,943,040 weights.
    tables = 2 * 128256 * 4096
    assert mended.trained_parameters == 41_943_040
    assert mended.parts["weights"] == pytest.approx(
        2 * tables + 4.5 / 8 * (WEIGHTS - tables) + 4 * 41_943_040, rel=1e-3
    )


def test_rl_counts_its_reference_its_kv_cache_and_a_reward_model(large):
    rollout = {"rollout": {"group_size": 4, "max_new_tokens": 1000}, "plan": {"memory": "400GB"}}
    found = plan_of(large, GRPO, rollout, {"reward": large["model"]["name"]})
    assert found.parts["reference"] == found.parts["reward models"] == 2 * WEIGHTS
    assert found.kv_cache_bytes == pytest.approx(4 * 4 * 1000 * 32 * 2 * 8 * 128 * 2, rel=0.02)


def test_a_judge_counts_unless_a_server_runs_it(large):
    def judged(**more):
        return plan_of(large, GRPO, {"reward": {"name": "llm_judge", "options": {"model": large["model"], **more}}})

    assert judged().parts["reward models"] == 2 * WEIGHTS
    assert "reward models" not in judged(url="http://127.0.0.1/v1").parts


def test_an_8_bit_optimiser_keeps_the_embeddings_state_in_32(large):
    found, tables = plan_of(large, {"data": steps.pairs(10), "train.optimizer": "adamw_8bit"}), 2 * 128256 * 4096
    assert found.parts["optimiser state"] == 8 * tables + 2 * (WEIGHTS - tables)


def test_a_sharded_model_is_whole_while_it_samples_unless_a_server_does(large):
    sharded = {"adapter": "lora", "parallel": {"shard": 8}, "train": {"activation_checkpointing": True}}
    local, served = (plan_of(large, GRPO, sharded, each) for each in ({}, {"rollout": {"server": "http://127.0.0.1"}}))
    assert local.kv_cache_bytes and not served.kv_cache_bytes
    assert served.least_bytes < 2 * WEIGHTS < local.least_bytes


def test_distillation_counts_its_teacher(large, tiny_model):
    method = {"name": "distill", "teacher": large["model"]["name"], "on_policy": 0}
    found = plan_of(large, {"method": method, "model": tiny_model, "data": steps.pairs(4)})
    assert found.parts["teacher"] == 2 * WEIGHTS


@pytest.mark.parametrize(
    "layer",
    [
        {"train": {"steps": 5, "checkpoint_every": 1, "micro_batch_tokens": 100}},
        {"method": "sft", "adapter": "lora", "train": {"checkpoint_every": 1, "keep_checkpoints": None}},
        {"train": {"packing": False, "checkpoint_every": None}},
    ],
)
def test_the_steps_the_tokens_and_the_disk_are_a_runs(layer, train, tiny_model):
    found = plan_of({"method": "dpo", "model": tiny_model, "data": steps.pairs(10), "train": {"batch_size": 4}}, layer)
    sizes = []

    class Watcher(sapwood.TrainerCallback):
        def on_save(self, client, checkpoint):
            sizes.append((checkpoint / "policy.safetensors").stat().st_size)

    run = train(layer, callbacks=[Watcher()])
    assert (found.steps, found.tokens) == (len(column(run, "loss")), sum(column(run, "tokens")))
    assert (found.tokens_saved > 0) == layer["train"].get("packing", True)
    kept = len(list(run.output.glob("checkpoints/*")))
    assert kept == (found.steps if "keep_checkpoints" in layer["train"] else min(2, len(sizes)))
    at_the_end = sum(path.stat().st_size for path in run.output.rglob("*.safetensors"))
    assert found.disk_bytes == pytest.approx(max(at_the_end, sum(sizes[:3])), rel=0.15)


@pytest.mark.parametrize("layer", [{"adapter": "lora"}, {"train": {"activation_checkpointing": True}}])
def test_a_named_cards_tensors_are_those_of_a_run_on_it(layer, train, tmp_path):
    model = save_model(tmp_path / "model", hidden_size=64, intermediate_size=192, num_hidden_layers=6)
    rows = [{"text": f"{index} " + "x" * 200} for index in range(8)]
    layer = merge(
        {"method": "sft", "model": {"name": model, "precision": "bf16"}, "data": rows, "train": {"batch_size": 4}},
        layer,
    )
    found = plan_of(layer, {"plan": {"memory": "1GB"}})
    with simulated_cuda(memory=10**9):
        peak = column(train(layer), "peak_memory")[-1]
    assert found.peak_bytes - found.parts["CUDA's context and gaps"] == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize("family", ["llama", "olmoe", "qwen3_5_text"])
def test_a_skeleton_keeps_for_a_token_about_what_the_model_does(family, tmp_path):
    values = (PACKED | PLAIN)[family]
    settings = PlanConfig(model=save_model(tmp_path, family, **values), data="any").model
    runner = make_runner(make_model(family, **values))
    real = memory._kept_per_token(replace(runner, recomputes_selectively=False))
    estimated = memory.skeleton_kept_per_token(skeleton(settings, torch.float32), recomputes=False)
    assert estimated == pytest.approx(real, rel=0.15 if family == "llama" else 0.7)


def test_train_warns_before_step_1_of_a_disk_or_a_memory_that_is_too_small(train, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr("sapwood.training.needs.device_memory", lambda placement: 1000)
    said = []
    train({"train": {"steps": 1}}, callbacks=[lambda line: said.append(caplog.text)])
    assert "The disk will fill" in said[0] and "`sapwood plan`" in said[0]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"plan": {"memory": 24}}, "such as 24GB"),
        ({"plan": {"memory": "lots"}}, "such as 24GB"),
        ({"plan": {"memroy": "24GB"}}, "plan.memory"),
        ({"model": {"quantization": "nf4"}}, "Add adapter=lora"),
        ({"parallel": {"tensor": 3}}, "does not divide"),
        ({"adapter": "lora", "model": {"quantization": "nf4"}, "parallel": {"tensor": 2}}, "cannot be split"),
    ],
)
def test_mistakes(layer, words, large):
    with pytest.raises(SapwoodError, match=words):
        plan_of(large, {"data": steps.pairs(2)}, layer)


def test_deterministic_kernels_are_on_for_the_run_alone(train, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    seen = []
    watch = [lambda line: seen.append(torch.are_deterministic_algorithms_enabled())]
    assert column(train({"train": {"deterministic": True}}, callbacks=watch), "loss") == column(
        train(output="b"), "loss"
    )
    assert seen == [True] * 3 and not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(SapwoodError, match="needs put_"), deterministic_kernels():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
