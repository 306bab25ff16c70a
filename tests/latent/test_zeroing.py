"""A run measures what zeroing its latents costs, and says so when that is nothing."""

import numpy as np
import pytest
import torch

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.trees.visibility import Role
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
