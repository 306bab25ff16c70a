import importlib
import json

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from sapwood import SapwoodError
from sapwood.config.model import ModelSettings
from sapwood.exporting import export as export_run
from sapwood.exporting import merge
from sapwood.models.load import load_classifier, load_language_model
from sapwood.models.quantize import exact_placement
from sapwood.training.events import Callback
from tests.support import steps
from tests.support.adapters import CPU, answer, learn_to_say, logits, peft_adapter
from tests.support.tiny import CHATML, VOCABULARY, save_model

FAST = {"train": {"learning_rate": 2e-2}}


@pytest.fixture
def export(tmp_path):
    def export(run, to="export", **options):
        defaults = {"precision": None, "adapter_only": False, "push": None, "public": False}
        export_run(str(run), tmp_path / to, **defaults | options, callback=Callback())
        return tmp_path / to

    return export


@pytest.mark.parametrize("adapter", [None, "lora", {"dora": True}, "adalora", "ia3", "vera", "loha", "lokr"], ids=str)
def test_an_export_is_the_trained_model_in_plain_transformers(adapter, train, export, tiny_model):
    run = train({"adapter": adapter, "data": {"eval": steps.pairs(2, start=20)}}, FAST)
    folder = export(run.output)
    model, trained = AutoModelForCausalLM.from_pretrained(folder), logits(load_language_model(str(run.output), CPU))
    torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)
    assert (trained - logits(load_language_model(tiny_model, CPU))).abs().max() > 1e-2
    assert not (folder / "adapter_config.json").exists()
    assert model.generation_config.eos_token_id == [2] and AutoTokenizer.from_pretrained(folder).chat_template == CHATML
    card = (folder / "README.md").read_text()
    assert "`dpo` for 3 steps" in card and "| loss | 0.6931 |" in card and tiny_model not in card


@pytest.mark.parametrize(
    ("trained", "asked", "dtype"),
    [("bf16", None, torch.bfloat16), ("bf16", "fp32", torch.float32), ("fp32", "bf16", torch.bfloat16)],
)
def test_precision_is_the_runs_unless_asked(trained, asked, dtype, train, export):
    run = train({"adapter": "lora", "model": {"precision": trained}})
    assert AutoModelForCausalLM.from_pretrained(export(run.output, precision=asked)).dtype == dtype


def test_the_best_step_is_pointed_to_and_exported_as_the_run_had_it(train, export, caplog, capsys):
    best = {"keep_best": "eval_loss", "best_is": "highest", "eval_every": 1}
    run = train(FAST, {"model": {"precision": "bf16"}, "data": {"eval": steps.pairs(6)}, "train": best})
    assert f"generate model={run.output}/best" in capsys.readouterr().err
    export(run.output, to="last")
    assert f"the best, export {run.output}/best" in caplog.text
    folder = export(run.output / "best")
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    assert "`dpo` for 1 step" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "nf4"), ("gpt2", "nf4"), ("llama", "int8"), ("llama", "torchao_int8")]
)
def test_an_adapter_merges_into_the_dequantised_weights(family, kind, train, export, tmp_path):
    base = save_model(tmp_path / "base", family, hidden_size=64, intermediate_size=128, initializer_range=0.1)
    run = train({"model": {"name": base, "quantization": kind}, "adapter": "lora"})
    exported, trained = (
        logits(AutoModelForCausalLM.from_pretrained(export(run.output))),
        logits(load_language_model(str(run.output), CPU)),
    )
    torch.testing.assert_close(exported, trained, atol=0.2 if kind == "int8" else 1e-3, rtol=0)
    if kind == "nf4":
        into_originals = logits(AutoPeftModelForCausalLM.from_pretrained(run.output / "model"))
        assert (into_originals - trained).abs().max() > 0.1


@pytest.mark.parametrize("adapter", ["lora", None])
@pytest.mark.parametrize("tied", [True, False])
def test_a_new_token_is_produced_after_saving_reloading_and_merging(tied, adapter, train, export, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    run = learn_to_say(train, {"name": base, "special_tokens": ["<new>"]}, "<new>", {"adapter": adapter})
    assert AutoTokenizer.from_pretrained(run.output / "model").encode("<new>") == [VOCABULARY]
    stages = [(run.output / "model", lambda folder: load_language_model(str(folder), CPU))]
    stages += [(run.output / "model", AutoPeftModelForCausalLM.from_pretrained)] if adapter else []
    for folder, loader in [*stages, (export(run.output), AutoModelForCausalLM.from_pretrained)]:
        assert answer(folder, loader) == "<new><|im_end|>"


def test_an_adapter_on_a_tied_head_unties_it(train, export, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    run = train({"model": base, "adapter": {"targets": ["lm_head", "q_proj"]}}, FAST)
    model = AutoModelForCausalLM.from_pretrained(export(run.output))
    torch.testing.assert_close(logits(model), logits(load_language_model(str(run.output), CPU)), atol=1e-4, rtol=0)


def test_a_reward_models_adapter_exports_as_a_classifier(train, export):
    run = train({"method": "reward", "adapter": "lora"}, FAST)
    model = AutoModelForSequenceClassification.from_pretrained(export(run.output))
    torch.testing.assert_close(logits(model), logits(load_classifier(str(run.output), CPU)), atol=1e-4, rtol=0)
    assert model.config.pad_token_id == 2


def test_a_merge_is_written_as_a_model_or_as_a_new_adapter(export, tiny_model, tmp_path):
    folders = {name: peft_adapter(tmp_path / name, tiny_model, seed)[0] for seed, name in enumerate("ab")}
    adapter = {"load": folders, "merge": {"weights": {"a": 1.0, "b": 0.5}}}
    (tmp_path / "merge.yaml").write_text(
        yaml.safe_dump({"model": {"name": tiny_model, "precision": "fp32"}, "adapter": adapter})
    )
    whole, alone = export(tmp_path / "merge.yaml"), export(tmp_path / "merge.yaml", "adapter", adapter_only=True)
    assert json.loads((alone / "adapter_config.json").read_text())["r"] == 8
    expected = logits(AutoModelForCausalLM.from_pretrained(whole))
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(alone)), expected, atol=1e-4, rtol=0)


def test_an_export_that_differs_is_not_written(train, export, tiny_model, tmp_path, monkeypatch):
    run = train({"adapter": "lora"}, FAST)
    module = importlib.import_module("sapwood.exporting.export")
    monkeypatch.setattr(module, "merged", lambda *arguments: load_language_model(tiny_model, CPU))
    with pytest.raises(SapwoodError, match="Nothing was exported"):
        export(run.output)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "taken"}, "never overwritten"),
        ({"adapter_only": True}, "no adapter"),
        ({"adapter_only": True, "precision": "bf16"}, "would ignore --precision"),
        ({"public": True}, "is for --push"),
        ({"push": "a/b/c"}, "not a Hub id"),
    ],
)
def test_mistakes(options, words, export, tiny_model, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/file").touch()
    with pytest.raises(SapwoodError, match=words):
        export(tiny_model, **options)


def test_rounding_that_rivals_the_adapter_gets_a_warning(train, export, caplog):
    export(train({"adapter": "lora", "train": {"learning_rate": 1e-6}}).output, precision="bf16")
    assert "--precision fp32" in caplog.text


def test_a_run_that_is_being_extended_is_not_exported_as_finished(train, export):
    status = train().output / "status.json"
    status.write_text(status.read_text().replace("true", "false"))
    with pytest.raises(SapwoodError, match="has not finished"):
        export(status.parent)


def test_an_adapter_on_layers_that_share_a_weight_is_not_merged(train, monkeypatch):
    run, plain_base = train({"method": "sft", "adapter": "lora", "train": {"steps": 1}}), merge._plain_base

    def with_a_shared_weight(*arguments):
        base = plain_base(*arguments)
        first, second = base.model.layers
        second.self_attn.q_proj.weight = first.self_attn.q_proj.weight
        return base

    monkeypatch.setattr(merge, "_plain_base", with_a_shared_weight)
    with pytest.raises(SapwoodError, match="share a weight"):
        merge.merged(ModelSettings(name=run.output), None, exact_placement(None))
