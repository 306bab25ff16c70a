"""A step of every method on CUDA, against the same step on the CPU's plain path, in float32."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import sapwood
from sapwood.config.methods import METHODS
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.methods.rl.policy_gradient import PolicyGradient
from tests.support import latent, plain, steps, tiny_vision
from tests.support.plain_rl import random_completions
from tests.support.simulated_cuda import cuda, simulated_cuda
from tests.support.tiny import save_model

CASES = [*(name for name in METHODS if name != "latent_sft"), "latent_sft 1", "latent_sft 2", "latent_sft 3"]


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    staged = cache(lambda stage: latent.save_stage(tmp_path_factory.mktemp("staged"), "idefics3", stage))

    def settings(case):
        name, _, stage = case.partition(" ")
        if stage:
            teacher = {"teacher": staged(int(stage) - 1)} if stage != "1" else {}
            return latent.layer(int(stage), staged(int(stage)), **teacher) | {"data": [latent.row(0), latent.row(1)]}
        layer = {"method": {"name": name}, "model": tiny_model, "data": steps.pairs(3)}
        if METHODS[name].kind == "prompts":
            layer |= {"data": steps.questions(2), "reward": steps.varied, "rollout": {"max_new_tokens": 12}}
        if name == "distill":  # on the rows' own completions, which no device's sampling can change
            teacher = save_model(tmp_path_factory.mktemp("teacher"), seed=1)
            method = {"name": name, "teacher": teacher, "on_policy": 0}
            return {"method": method, "model": tiny_model, "data": steps.questions(3)}
        if name == "vlpo":
            layer |= {"method": {"name": name, "max_accuracy": None}, "model": staged(3)}
        return layer | ({"method": {"name": name, "kl_coefficient": 0.1}} if name == "grpo" else {})

    return settings


def planned(*layers):
    examples = list(prepare_data(Config(**steps.settings(*layers))).train)
    method = steps.build(*layers, examples=examples)
    for client in method.clients.values():
        assert client.optimizer
    if isinstance(method, PolicyGradient):
        completions = random_completions(np.random.default_rng(0), per_token=False)
        return method.learn([replace(each, parts={"correct": 1}) for each in completions], 2)
    return method.plan_step(examples, 1)


def gradients(plan):
    return {
        f"{index} {name}": master.grad.cpu()
        for index, client in enumerate(plan.passes)
        for name, master in client.optimizer._masters.items()
        if master.grad is not None
    }


@pytest.fixture(scope="module")
def on_cpu(settings):
    @cache
    def on_cpu(case):
        # Latents have no plain path. Their own tests hold them to a naive implementation.
        plan = planned(settings(case), {"model": {"device": "cpu"}, "train": {"packing": case[-1] in "23"}})
        return steps.run(plan)["loss"], gradients(plan)

    return on_cpu


def on_card(card, case, layer, precision):
    plan = planned(layer, {"model": {"precision": precision}, "train": {"micro_batch_tokens": 120}})
    losses, passes = steps.LossAccumulator(), []
    for client, forward_pass in plan.passes.items():
        if case.startswith("latent"):  # an image's features are read once, for the cache
            client.scorer.table(forward_pass.trees)
        client.scorer.runner.module.register_forward_hook(lambda *_: passes.append(2))  # layers
        with card.counted() as counts:
            terms = client.run(forward_pass)
        losses.add(*terms)
        assert not counts.reads and not counts.calls["quadratic_sdpa"]
        if not case.startswith("latent"):  # a teacher's states come from the host, and so do images
            assert not counts.uploads
        if case[-1] not in "23":
            models = 1 + (case == "distill")  # its teacher has as many layers, and no backward pass
            assert counts.calls["_varlen_attn"] / models == counts.calls["_varlen_attn_backward"] == sum(passes) > 0
        passes.clear()
    return losses.means()["loss"], gradients(plan)


@pytest.mark.parametrize("case", CASES)
def test_in_float32_a_step_is_the_plain_paths(case, settings, on_cpu):
    expected_loss, expected = on_cpu(case)
    with simulated_cuda(float32_flash=True) as card:
        loss, actual = on_card(card, case, settings(case), "fp32")
    assert loss == pytest.approx(expected_loss, rel=1e-4, abs=1e-5)
    plain.assert_same_gradients(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_in_bf16_it_is_within_rounding(case, settings, on_cpu):
    expected_loss, expected = on_cpu(case)
    with cuda() as card:
        loss, actual = on_card(card, case, settings(case), "bf16")
    assert loss == pytest.approx(expected_loss, rel=0.03, abs=0.01) and actual.keys() == expected.keys()
    actual, expected = (torch.cat([each[name].flatten() for name in expected]) for each in (actual, expected))
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.gpu
def test_the_three_latent_stages_chain_in_bf16(tmp_path):
    def run(stage, model, **options):
        own = {"model": {"precision": "bf16"}, "data": [latent.row(0)], "output": tmp_path / str(stage)}
        own |= {"train": {"steps": 1, "batch_size": 1, "checkpoint_every": None}, "log": {"samples": 0}}
        return sapwood.train(steps.settings(latent.layer(stage, model, **options), own))

    base = tiny_vision.save_model(tmp_path / "base", "idefics3")
    with cuda():
        first = run(1, base).output
        (line,) = run(3, first, teacher=run(2, first).output).metrics
    assert line["grad_norm"] > 0 and 0 < line["alignment_loss"] < 2
