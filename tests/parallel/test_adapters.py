"""QLoRA on a sharded base, and LoRA on split layers."""

import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import sapwood
from sapwood.distributed.fsdp import local
from tests.support import steps
from tests.support.launch import launch, train_on
from tests.support.parallel import LORA, ONLINE, SFT, assert_alike, check
from tests.support.tiny import make_tokenizer, save_model

NF4, SHARDED = {"model": {"quantization": "nf4"}}, {"parallel": {"shard": 2}}


def test_a_sharded_4_bit_base_follows_one_process_and_resumes(settings):
    layers = NF4, LORA, {"train": {"schedule": "constant", "warmup_ratio": 0, "eval_every": 1}}
    train_on(2, settings(*layers, SHARDED, {"train": {"steps": 1}}))
    run = train_on(2, settings(*layers, SHARDED, {"train": {"steps": 3}}))
    assert_alike(run, sapwood.train(settings(*layers, {"train": {"steps": 3}}, output="alone")))


def test_it_samples_with_quantised_scales_and_checkpointed_activations(settings):
    layer = {"model": {"quantization": {"type": "fp4", "double": True}}, "train": {"activation_checkpointing": True}}
    check(settings, 2, {"shard": 2}, {"method": "grpo"}, ONLINE, LORA, layer)


def test_a_base_that_is_stored_in_4_bits_is_sharded_in_bf16(settings, tiny_model, tmp_path):
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(tiny_model, **options).save_pretrained(tmp_path / "stored")
    make_tokenizer().save_pretrained(tmp_path / "stored")
    layers = SFT, LORA, {"model": {"name": str(tmp_path / "stored"), "precision": "bf16"}, "train": {"steps": 1}}
    run, alone = train_on(2, settings(*layers, SHARDED)), sapwood.train(settings(*layers, output="alone"))
    for key in ("loss", "grad_norm"):
        assert run.metrics[1][key] == pytest.approx(alone.metrics[1][key], rel=0.03)


def held_bytes(model, shard):
    settings = {"name": model, "device": "cpu", "precision": "fp32", "quantization": {"type": "nf4", "double": True}}
    client = sapwood.TrainingClient(settings, parallel={"shard": shard}, **LORA)
    client.forward_backward([client.render(row) for row in steps.pairs(2)], lambda tree, logprobs: logprobs[0].sum())
    client.optim_step()
    frozen = [local(weight) for weight in client.model.parameters() if not weight.requires_grad]
    scales = [layer.quant_state.absmax for layer in client.model.modules() if hasattr(layer, "quant_state")]
    return sum(tensor.untyped_storage().nbytes() for tensor in frozen + scales)


def test_each_process_holds_about_half_of_the_base(tiny_model):
    whole = held_bytes(tiny_model, 1)
    assert all(0.5 <= each.value / whole < 0.53 for each in launch(2, held_bytes, tiny_model, 2))


@pytest.mark.parametrize("family", ["qwen2", "olmo2"])  # with biases; with outputs that are gathered
def test_lora_follows_each_way_to_split_a_layer(family, settings, tmp_path):
    check(settings, 2, {"tensor": 2}, SFT, LORA, {"model": save_model(tmp_path / family, family)})


def test_a_lora_with_other_weights_in_a_split_layer_is_refused(settings):
    adapter = {"adapter": {"type": "lora", "options": {"use_dora": True}}}
    for ended in launch(2, sapwood.train, settings(adapter, {"parallel": {"tensor": 2}})):
        assert ended.status == 2
        assert "lora_magnitude_vector" in ended.value
