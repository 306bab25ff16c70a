"""A run measures what zeroing its latents costs, and says so when that is nothing."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.sampling.scheduler import Scheduler
from sapwood.trees.visibility import START_TOKEN, Role
from tests.support import latent, naive, steps
from tests.support.folders import Page


@pytest.mark.parametrize("hide_slots", [False, True])
def test_the_loss_with_zeroed_latents_is_a_plain_forwards(hide_slots, staged, tmp_path):
    layer = latent.layer(3, staged(3, "idefics3"), alignment_weight=0, hide_slots=hide_slots)
    small = {"train": {"steps": 1}, "data": {"eval": [latent.row(5), latent.row(6, steps=2)]}, "log": {"samples": 0}}
    settings = steps.settings(layer, small, {"output": tmp_path / "run"})
    run, data, model = sapwood.train(settings), prepare_data(Config(**settings)), latent.stock("idefics3", 3)
    total = count = 0
    for (branch,) in (example.tree.branches for example in data.eval):
        embeddings, positions = naive.inputs(model, branch, data.renderer.image_processor)
        embeddings = embeddings * torch.tensor(branch.roles != Role.SLOT)[:, None]
        visible = naive.dense_mask(branch.roles, naive.CAUSAL | ({"mask_latent"} if hide_slots else set()))
        trained = np.flatnonzero(branch.trained)
        logits = model.lm_head(naive.forward(model, embeddings, positions, visible)[-1, trained - 1])
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(branch.ids[trained]).long(), reduction="none")
        weights = np.where(branch.roles[trained] == Role.OBSERVATION, 4, 1)
        total, count = total + losses.detach().numpy() @ weights, count + weights.sum()
    first = run.metrics[0]
    assert first["eval_zeroed/text_loss"] == pytest.approx(total / count, rel=1e-5)
    assert (first["eval_zeroed/text_loss"] == pytest.approx(first["eval_text_loss"], rel=1e-5)) == hide_slots
    if hide_slots:  # nothing can see the latents
        assert "Zeroing its latents costs nothing" in Page(run.output / "report.html").text


@pytest.mark.parametrize("method", ["latent_sft", "vlpo"])
def test_the_last_eval_pass_rewards_answers_with_zeroed_latents_as_eval_does(method, staged, tmp_path, monkeypatch):
    start, record = AutoTokenizer.from_pretrained(staged(3, "idefics3")).get_vocab()[START_TOKEN], Scheduler._record

    def thinking_first(scheduler, job, token, *rest):  # a random model seldom starts to
        record(scheduler, job, token if job.completion.ids else start, *rest)

    monkeypatch.setattr(Scheduler, "_record", thinking_first)
    layer = latent.layer(3, staged(3, "idefics3"), alignment_weight=0)
    judged = {"reward": steps.varied, "rollout": {"max_new_tokens": 9}}
    if method == "vlpo":
        layer |= {"method": "vlpo", "rollout": {"group_size": 2}}
    rows = [latent.row(number) for number in (5, 6, 7)]
    small = {"train": {"steps": 1}, "data": {"eval": rows}, "log": {"samples": 0}, "output": tmp_path / "run"}
    first, _, last = sapwood.train(steps.settings(layer, judged, small)).metrics
    lines = sapwood.evaluate(steps.settings({"model": tmp_path / "run", "data": rows}, judged))
    assert "eval_zeroed/reward" not in first and last["eval_zeroed/reward"] != last["eval_reward"]
    for name in ("reward", "zeroed/reward"):
        assert last[f"eval_{name}"] == pytest.approx(np.mean([line[name] for line in lines]))
