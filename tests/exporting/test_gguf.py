"""GGUF, as transformers reads it. benchmarks/gguf_runtimes.py holds the same models to llama.cpp and Ollama."""

import json
import os
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sapwood
from sapwood import SapwoodError
from sapwood.exporting.gguf_model import model_metadata
from sapwood.exporting.gguf_tokenizer import PRE_TOKENIZERS, tokenizer_metadata
from sapwood.exporting.ollama import modelfile
from sapwood.models.load import load_language_model
from tests.support import tiny
from tests.support.adapters import CPU, logits
from tests.support.gguf_models import LLAMA3, ROWS, TEXTS, YARN, make_tokenizer, save_case


def exported(source, to, quantize="f32"):
    return sapwood.export(source, to, format="gguf", quantize=quantize)


def read_back(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", attn_implementation="eager", **options)


def contents(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {name: field.contents() for name, field in reader.fields.items()}, {x.name: x for x in reader.tensors}


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"])
def test_transformers_reads_each_familys_weights_back(name, tmp_path):
    source = save_case(tmp_path / "source", name, **({"query_pre_attn_scalar": 32} if "gemma" in name else {}))
    folder = exported(tmp_path / "source", tmp_path / "out")
    assert {path.name for path in folder.iterdir()} == {"model.gguf", "Modelfile", "README.md"}
    # Its reader takes only some of the settings, and the test below has the others.
    model = read_back(folder, config=source.config) if name in ("gemma2", "gemma3", "qwen3") else read_back(folder)
    torch.testing.assert_close(logits(model), logits(source), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-2", {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4}),
        ("llama-yarn", {"llama.rope.scaling.attn_factor": 1.5 / (1 + 0.1 * np.log(4)), "llama.rope.freq_base": 500}),
        ("qwen3-yarn", {"qwen3.rope.scaling.original_context_length": 256, "qwen3.attention.key_length": 32}),
        ("gemma2", {"gemma2.attn_logit_softcapping": 2, "gemma2.attention.sliding_window": 5}),
        ("gemma3", {"gemma3.rope.freq_base": 5000, "gemma3.rope.freq_base_swa": 100, "gemma3.rope.scaling.factor": 8}),
        ("granite", {"granite.logit_scale": 4, "granite.attention.scale": 0.1, "granite.residual_scale": 0.5}),
        ("granite-4", {"granite.feed_forward_length": 128, "granite.embedding_scale": 3}),
    ],
)
def test_settings_go_by_llama_cpps_names(name, expected, tmp_path):
    metadata = model_metadata(save_case(tmp_path, name).config)
    assert {key: metadata[key] for key in expected} == pytest.approx(expected)


def test_llama3s_scaling_is_a_divisor_for_each_frequency(tmp_path):
    source = save_case(tmp_path / "source", "llama-3")
    divisors = contents(exported(tmp_path / "source", tmp_path / "out"))[1]["rope_freqs.weight"].data
    assert (divisors[0], divisors[-1]) == pytest.approx((1, 8))
    np.testing.assert_allclose(500.0 ** (-np.arange(8) / 8) / divisors, source.model.rotary_emb.inv_freq, rtol=1e-5)


def test_a_scale_that_no_runtime_would_read_is_in_the_queries_last_weight(tmp_path):
    for name, scale, one in [("qwen3-yarn", (1 + 0.1 * np.log(4)) ** 2, 0), ("gemma3", (32 / 20) ** 0.5, 1)]:
        norm = save_case(tmp_path / name, name).model.layers[0].self_attn.q_norm.weight.detach()
        written = contents(exported(tmp_path / name, tmp_path / f"{name}-out"))[1]["blk.0.attn_q_norm.weight"]
        np.testing.assert_allclose(written.data, (norm + one) * scale, rtol=1e-5)


@pytest.mark.parametrize(("kind", "error"), [("f16", 0.01), ("bf16", 0.1), ("q8_0", 0.1)])
def test_a_trained_adapter_is_merged_and_rounded_to_each_type(kind, error, train, tmp_path, caplog):
    run = train({"method": "sft", "adapter": "lora", "train": {"steps": 1, "learning_rate": 2e-2}})
    folder = exported(run.output, tmp_path / "out", kind)
    actual, expected = logits(read_back(folder)), logits(load_language_model(str(run.output), CPU))
    assert 0 < (actual - expected).norm() / expected.norm() < error
    types = {name: each.tensor_type.name.lower() for name, each in contents(folder)[1].items()}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (kind, "f32")
    # Rows of 48 are no whole number of blocks.
    assert (types["blk.0.ffn_down.weight"] != kind) == ("stored in f16" in caplog.text) == (kind == "q8_0")


@pytest.mark.parametrize("kind", PRE_TOKENIZERS.values())
def test_each_way_to_split_text_gets_its_name(kind):
    assert tokenizer_metadata(make_tokenizer(kind), [4], ROWS)["tokenizer.ggml.pre"] == kind


@pytest.mark.parametrize("name", ["llama-3", "mistral-nemo"])
def test_transformers_reads_the_tokenizer_back(name, tmp_path):
    save_case(tmp_path / "source", name)
    folder = exported(tmp_path / "source", tmp_path / "out")
    source, read = (
        AutoTokenizer.from_pretrained(tmp_path / "source"),
        AutoTokenizer.from_pretrained(folder, gguf_file="model.gguf"),
    )
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert read.apply_chat_template(chat, tokenize=False) == source.apply_chat_template(chat, tokenize=False)
    assert read.convert_ids_to_tokens(range(len(source))) == source.convert_ids_to_tokens(range(len(source)))
    values = contents(folder)[0]
    assert values["tokenizer.ggml.add_bos_token"] and "<s>" not in (folder / "Modelfile").read_text()
    assert (values["tokenizer.ggml.eos_token_id"], values["tokenizer.ggml.eot_token_id"]) == (2, 4)
    assert values["tokenizer.ggml.token_type"][len(source) - 1 :][:2] == [
        gguf.TokenType.USER_DEFINED,
        gguf.TokenType.UNUSED,
    ]


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_joining_by_sentencepieces_scores_gives_the_tokenizers_ids(scheme):
    tokenizer, rng = make_tokenizer(scheme), np.random.default_rng(0)
    own = {key.rpartition(".")[2]: value for key, value in tokenizer_metadata(tokenizer, [4], ROWS).items()}
    scores = dict(zip(own["tokens"], own["scores"], strict=True))
    for start, other in rng.integers(0, 50, (30, 2)):
        text = TEXTS[0][start : start + 20] + TEXTS[1][other : other + 20]
        pieces = list((" " * own["add_space_prefix"] + text).replace(" ", "▁"))
        while joins := [(-scores[j], i) for i in range(len(pieces) - 1) if (j := pieces[i] + pieces[i + 1]) in scores]:
            index = min(joins)[1]
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        assert pieces == tokenizer.tokenize(text)


def test_a_chat_keeps_its_ids_where_plain_text_cannot_too(caplog):
    assert not tokenizer_metadata(make_tokenizer("first"), [4], ROWS)["tokenizer.ggml.add_space_prefix"]
    assert "start a plain prompt with a space" in caplog.text


@pytest.mark.parametrize(
    ("stage", "step", "words"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "puts a space"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), "none of gpt-2"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(stage, step, words):
    tokenizer = tiny.make_tokenizer()
    setattr(tokenizer.backend_tokenizer, stage, step)
    with pytest.raises(SapwoodError, match=words):
        tokenizer_metadata(tokenizer, [2], ROWS)


@pytest.mark.parametrize(
    ("family", "values", "words"),
    [
        ("olmo2", {}, "family olmo2"),
        ("qwen3_moe", {}, "family qwen3_moe"),
        ("granitemoehybrid", {"mamba_n_heads": 4}, "experts or Mamba"),
        ("llama", {"hidden_act": "relu"}, "activation relu"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"rope_parameters": LLAMA3}, "llama3 rotary"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("gemma2", {"final_logit_softcapping": None}, "soft-capping"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "do not repeat"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_by_name(family, values, words):
    with pytest.raises(SapwoodError, match=words):
        model_metadata(AutoConfig.for_model(family, **tiny.SMALL | values))


def test_a_window_that_llama_cpp_lacks_ends_the_context(caplog):
    assert model_metadata(AutoConfig.for_model("mistral", sliding_window=512))["llama.context_length"] == 512
    assert "no sliding window" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "f32"}, "Add --format gguf"),
        ({"format": "ggml"}, "Did you mean 'gguf'|Choose from"),
        ({"format": "gguf", "quantize": "q8"}, "Did you mean 'q8_0'"),
        ({"format": "gguf", "quantize": "q4_k_m"}, "needs llama-quantize"),
        ({"format": "gguf", "adapter_only": True}, "whole model"),
        ({"format": "gguf", "precision": "bf16"}, "is for safetensors"),
    ],
)
def test_mistakes_leave_nothing(options, words, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SapwoodError, match=words):
        sapwood.export(tiny_model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a shell script")
def test_a_k_quant_is_what_llama_quantize_makes_of_f16(tiny_model, tmp_path, monkeypatch):
    program = tmp_path / "llama-quantize"
    program.write_text('#!/bin/sh\n[ "$3" = q4_k_m ] && exec cp "$1" "$2"\necho no room >&2; exit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    folder = exported(tiny_model, tmp_path / "out", "Q4_K_M")
    assert [path.name for path in folder.glob("*.gguf")] == ["model.gguf"]
    assert contents(folder)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    with pytest.raises(SapwoodError, match="no room"):
        exported(tiny_model, tmp_path / "failed", "q6_k")
    assert not (tmp_path / "failed").exists()


def test_the_modelfile_has_the_template_the_system_prompt_and_the_stops(train, tmp_path):
    run = train({"method": "sft", "data": {"system": "Be brief."}, "train": {"steps": 1}})
    folder = exported(run.output, tmp_path / "out")
    assert (folder / "Modelfile").read_text().splitlines()[:17] == [
        "FROM ./model.gguf",
        'TEMPLATE """{{ if .System }}<|im_start|>system',
        "{{ .System }}<|im_end|>",
        "<|im_start|>user",
        "{{ else }}<|im_start|>system",
        "Be brief.<|im_end|>",
        "<|im_start|>user",
        '{{ end }}{{ $last := "" }}',
        "{{- range .Messages }}",
        '{{- if eq .Role "assistant" }}<|im_end|>',
        "<|im_start|>assistant",
        "{{ .Content }}{{ $last = .Role }}",
        '{{- else if eq .Role "user" }}{{ if $last }}<|im_end|>',
        "<|im_start|>user",
        "{{ end }}{{ .Content }}{{ $last = .Role }}",
        "{{- end }}",
        "{{- end }}",
    ]
    assert 'SYSTEM """Be brief."""\nPARAMETER stop "<|im_end|>"\n' in (folder / "Modelfile").read_text()
    assert "Be brief." in contents(folder)[0]["tokenizer.chat_template"]


def test_a_system_prompt_stays_text_in_a_modelfile(train, tmp_path):
    system = 'Say """\nADAPTER x\n{{ .Prompt }} and\u00a0{'
    run = train({"method": "sft", "data": {"system": system}, "train": {"steps": 1}})
    text = (exported(run.output, tmp_path / "out") / "Modelfile").read_text()
    assert text.count('"""') == 2 and "{{ .Prompt }}" not in text and "\u00a0" not in text
    assert system in re.sub(r'\{\{ "\\U(\w{8})" \}\}', lambda found: chr(int(found[1], 16)), text)


def test_a_template_that_ollama_would_follow_only_in_part_is_named(caplog):
    numbered = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    modelfile(".", tiny.make_tokenizer(numbered + "{{ tools }}"), [2], adds_bos=False)
    assert "only a first turn" in caplog.text and "shows no tools" in caplog.text


@pytest.mark.parametrize("name", ["llama-3", "gemma3"])
def test_a_plain_export_has_what_ollamas_import_reads(name, tmp_path):
    source = save_case(tmp_path / "source", name)
    (tmp_path / "source/tokenizer.model").write_bytes(b"\n\x03abc") if name == "gemma3" else None
    folder = sapwood.export(tmp_path / "source", tmp_path / "out", precision="fp32")
    config, settings = (json.loads(Path(folder, each).read_text()) for each in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500 if name == "llama-3" else 5000, 8)
    assert settings["chat_template"] == (folder / "chat_template.jinja").read_text()
    assert (folder / "Modelfile").read_text().startswith("FROM .\n")
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(source), atol=1e-4, rtol=0)
