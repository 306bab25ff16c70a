import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from sapwood.cli import app
from sapwood.engine.attention import varlen
from sapwood.engine.attention.check import check_attention
from sapwood.engine.head import fused
from sapwood.errors import SapwoodError
from sapwood.evaluation import doctor
from tests.support.simulated_cuda import cuda, simulated_cuda


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(doctor, "WORKLOADS", dict.fromkeys(("cpu", "cuda"), doctor.Workload(128, 2, 256, 1, 12, 3)))
    monkeypatch.setattr(doctor, "TIMINGS", 1)


def run(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


@pytest.mark.gpu
def test_on_a_gpu_every_path_agrees_and_is_timed():
    with cuda():
        result = run("--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["agrees"], report
    assert (report["device"]["type"], report["precision"]) == ("cuda", "bf16") and "torch" in report["versions"]
    names = ["Packs, by FlashAttention", "Packs, by SDPA", "Head", "Decoding", "Forked"]
    for name, path in zip(names, report["paths"], strict=True):
        assert path["path"].startswith(name) and path["tokens_per_second"] > 0 < path["plain_tokens_per_second"]


def test_a_named_model_gets_a_table(tiny_model):
    result = run(f"model={tiny_model}", "model.device=cpu", "model.precision=fp32")
    assert result.exit_code == 0 and result.stdout.count(" yes ") == 3 and "Every fast path agrees" in result.stdout


def test_each_broken_path_is_named_and_the_others_are_still_checked(tiny_model, monkeypatch):
    check_attention.cache_clear()
    monkeypatch.setattr(varlen.Call, "gathered", lambda call, states: 1 / 0)
    monkeypatch.setattr(fused.Reading, "sums", lambda *given, own=fused.Reading.sums: 2 * own(*given))
    with simulated_cuda():
        result = run(f"model={tiny_model}")
    verdicts = [word for word in result.stdout.split() if word in ("yes", "NO")]
    assert result.exit_code == 1 and verdicts == ["NO", "yes", "NO", "yes"] and "ZeroDivisionError" in result.stdout


def test_a_plain_baseline_that_does_not_fit_is_no_fault_of_the_fast_path(tiny_model, monkeypatch):
    def rate(tokens, step, device, own=doctor._rate):
        if any(isinstance(each, doctor.Scorer) and not each.runner.packed for each in getattr(step, "args", ())):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(tokens, step, device)

    monkeypatch.setattr(doctor, "_rate", rate)
    result = run(f"model={tiny_model}", "model.device=cpu", "model.precision=fp32")
    assert result.exit_code == 0 and result.stdout.count("out of memory") == 1


def test_a_head_is_checked_where_its_whole_logits_do_not_fit(tiny_model, monkeypatch):
    def log_softmax(logits, *given, own=torch.Tensor.log_softmax, **named):
        if sys._getframe(1).f_code.co_name == "plain" and len(logits) > doctor.PIECE:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(logits, *given, **named)

    monkeypatch.setattr(doctor, "PIECE", 7)
    monkeypatch.setattr(torch.Tensor, "log_softmax", log_softmax)
    result = run(f"model={tiny_model}", "model.device=cpu", "model.precision=fp32")
    assert result.exit_code == 0 and result.stdout.count("out of memory") == 1


def test_a_model_that_stops_the_self_check_still_gets_a_report(tiny_model, monkeypatch):
    monkeypatch.setattr(doctor, "make_scorer", lambda *_: 1 / 0)
    result = run(f"model={tiny_model}", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and "torch" in report["versions"] and "ZeroDivisionError" in report["paths"][0]["note"]


@pytest.mark.parametrize("setting", ["model.quantization=nf4", "train.steps=3"])
def test_a_setting_that_it_would_ignore_is_refused(setting):
    with pytest.raises(SapwoodError, match="would ignore"):
        run(setting)
