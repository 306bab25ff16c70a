"""Each way of saving time gives what the plain way does, and really saves the work."""

import gzip
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sapwood
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.engine import check
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer
from sapwood.engine.setup import compile_layers
from sapwood.engine.size import attention_flops
from sapwood.errors import SapwoodError
from sapwood.models.activation_checkpointing import checkpoint_activations
from sapwood.runtime import matmul
from sapwood.runtime.meter import FLOPS
from sapwood.sampling.completions import Request
from sapwood.sampling.sampler import LocalSampler
from sapwood.trees.tree import Branch, Tree
from tests.support import plain, steps
from tests.support.families import family
from tests.support.plain import assert_matches_plain
from tests.support.tiny import make_model, make_tokenizer, save_model

PAIR = Tree((Branch.completion(range(10, 40), [1, 2, 3, 4]), Branch.completion(range(10, 40), [5, 6, 7])))


def random_trees(seed):
    rng = np.random.default_rng(seed)
    return [plain.random_tree(rng) for _ in range(4)], rng


@pytest.mark.parametrize("name", ["llama", "olmoe", "gpt_oss", "phi"])
def test_the_last_mlp_runs_only_where_its_output_is_read(name):
    model, rows = family(name), []
    scorer = Scorer(make_runner(model), 999)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, given: rows.append(given[0].shape[1]))
    scorer.table([PAIR])
    assert rows == [35, 6]


def test_a_recomputed_last_layer_keeps_its_own_positions():
    scorer, twin = Scorer(make_runner(make_model()), 999), make_model()
    checkpoint_activations(scorer.runner.model)
    (scores,) = scorer([PAIR])
    scorer.table(random_trees(0)[0])
    scores.logp.sum().backward()
    sum(logp.sum() for logp in plain.token_logps(twin, PAIR.branches)).backward()
    plain.assert_same_gradients(plain.gradients(scorer.runner.model), plain.gradients(twin))


def test_a_last_layer_that_needs_every_position_keeps_them():
    model = make_model()
    model.model.layers[-1].mlp.down_proj.register_forward_hook(
        lambda *given: given[2] * (given[2][..., 0].numel() > 12)
    )
    runner = make_runner(model)
    assert runner.packed and runner.last_layer is None and not model.model.layers[-1].mlp._forward_hooks


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "mistral"])
def test_deep_packs_match_a_plain_forward(name):
    assert_matches_plain(Scorer(make_runner(family(name)), 90), family(name), *random_trees(1))


def test_packed_weights_sample_the_same_completions(monkeypatch):
    sampler = LocalSampler(
        Scorer(make_runner(make_model()), 99), RolloutSettings(max_new_tokens=9), [2], make_tokenizer().decode
    )
    requests = [Request(np.arange(5, 12, dtype=np.int32), [1, 2, None])]
    (expected,) = sampler.sample(requests)
    monkeypatch.setattr(matmul, "SMALL", 1)
    for actual, completion in zip(sampler.sample(requests)[0], expected, strict=True):
        assert actual.ids == completion.ids and actual.logprobs == pytest.approx(completion.logprobs, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["sft", "simpo"])
def test_gradients_summed_in_place_match_autograds(method, precision, tmp_path):
    model = {"name": save_model(tmp_path, tie_word_embeddings=method == "sft"), "precision": precision}
    layer = {"method": method, "model": model, "data": steps.pairs(4), "train": {"learning_rate": 1e-3}}
    config = Config(**steps.settings(layer))
    examples = list(prepare_data(config).train)
    fast = steps.build(layer, {"train": {"micro_batch_tokens": 60, "head_chunk_tokens": 5}})
    slow = steps.build(layer, {"model": {"precision": "fp32"}, "train": {"packing": False}})
    optimizer = fast.policy.optimizer
    for each in fast, slow:
        steps.run(each.plan_step(examples, 1))
    actual = {name: master.grad for name, master in optimizer._masters.items()}
    plain.assert_same_gradients(actual, plain.gradients(slow.policy.model), 2e-4 if precision == "fp32" else 0.1)


@pytest.mark.parametrize("trained", [True, False])
def test_counted_flops_are_those_that_torch_counts(trained):
    model = make_model()
    scorer = Scorer(make_runner(model), 999)
    before = FLOPS.total
    with torch.set_grad_enabled(trained), FlopCounterMode(display=False) as counter:
        (scores,) = scorer([PAIR])
        if trained:
            scores.logp.sum().backward()
        attending = attention_flops(model.config, np.r_[:33, 30:32])
    assert FLOPS.total - before - attending == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert attending == (3 if trained else 1) * 2 * 4 * model.config.hidden_size * (33 * 34 / 2 + 31 + 32)


def test_a_plan_counts_no_flops(tiny_model):
    before = FLOPS.total
    sapwood.plan({"method": "sft", "model": tiny_model, "data": steps.pairs(4)})
    assert FLOPS.total == before


def test_compiled_layers_match_a_plain_forward_at_any_length(monkeypatch):
    # The graphs are real. Turning them into C++ takes a minute, and is left out.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    runner = check.compiled(make_runner(make_model()), partial(compile_layers, activation_budget=1.0))
    checkpoint_activations(runner.model)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_matches_plain(Scorer(runner, 70), make_model(), *random_trees(2))
    assert 0 < graphs == torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_compiled_layers_that_differ_are_refused(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, dynamic: lambda *given, **named: 1 + forward(*given, **named))
    with pytest.raises(SapwoodError, match=r"differ.*Remove train.compile"):
        check.compiled(make_runner(make_model()), partial(compile_layers, activation_budget=1.0))


def test_a_run_logs_its_speed_and_traces_the_step_asked_for(tiny_model, tmp_path):
    layer = {"method": "sft", "model": tiny_model, "data": steps.pairs(4), "output": str(tmp_path / "run")}
    for train, refusal in [
        ({"profile_step": 3}, "past the last step"),
        ({"tf32": True}, "needs a CUDA device"),
        ({"activation_memory_budget": 0.5}, "train.compile is off"),
        ({"profile_step": 2}, None),
    ]:
        settings = steps.settings(
            layer, {"model": {"name": tiny_model, "device": "cpu"}, "train": train | {"batch_size": 2}}
        )
        if refusal:
            with pytest.raises(SapwoodError, match=refusal):
                sapwood.train(settings)
    run = sapwood.train(settings)
    for line in run.metrics:
        assert line["tokens_per_second"] == line["tokens"] / line["seconds"]
        assert line["mfu"] > 0 and 1e8 < line["peak_memory"] < 1e11
    events = json.loads(gzip.decompress((run.output / "trace.json.gz").read_bytes()))["traceEvents"]
    assert sum("AdamW.step" in event.get("name", "") for event in events) == 1
