"""The invariant for `latent_sft`: each stage's loss and gradient equal those of a naive implementation."""

import numpy as np
import pytest
import torch

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.engine.latents import run_latent
from sapwood.runtime.hashing import derive
from sapwood.trees.visibility import Role, dropped_patches
from tests.support import latent, naive, plain, steps, tiny_vision
from tests.support.latent import stock

TEACHERS_SWITCHES = frozenset({"mask_question_image"})  # of the stage-2 model that teaches stage 3
CASES = [
    (1, {}, naive.CAUSAL),
    (2, {}, naive.DEFAULT),
    (
        2,
        {"latent_only_weight": 0, "alignment_layers": "last"},
        frozenset({"mask_latent", "only_see_question_and_latent"}),
    ),
    (
        2,
        {"alignment_at": "end", "online_teacher": True, "alignment_weight": 30},
        naive.DEFAULT | {"mask_question_image"},
    ),
    (2, {"observations_only": True, "observation_tags": False, "latent_only_weight": 9}, frozenset({"not_mask_image"})),
    (3, {"edge_mask_schedule": "linear", "edge_mask_start": 0.5}, naive.CAUSAL),
    (3, {"alignment_layers": "last", "online_teacher": True, "alignment_weight": 30}, naive.CAUSAL | {"mask_latent"}),
    (3, {"alignment_weight": 0}, naive.CAUSAL),
    (2, {"as_released": True}, naive.DEFAULT),
    (3, {"as_released": True}, naive.CAUSAL),
]


def build(staged, family, stage, options, switches, train=None):
    """The method, the examples of one step, and what reads their images."""
    method = {"name": "latent_sft", "stage": stage, "require_observation": False, "observation_tags": True}
    if stage == 2:
        method |= {"slots": latent.SLOTS, **naive.our_settings(switches)}
        method |= {"teacher": staged(1, family)}
    if stage == 3:
        method |= {"slots": latent.SLOTS, "hide_slots": "mask_latent" in switches}
        if options.get("alignment_weight") != 0:
            method["teacher"] = staged(2, family, **naive.our_settings(TEACHERS_SWITCHES))
    layer = {"method": method | options, "model": staged(stage, family), "data": latent.rows(), "train": train or {}}
    data = prepare_data(Config(**steps.settings(layer)))
    return steps.build(layer, examples=list(data.train)), list(data.train), data.renderer.image_processor


def where(branch, *roles):
    return np.flatnonzero(np.isin(branch.roles, roles))


@torch.no_grad()
def naive_targets(teacher, branch, s, image_processor):
    if s.stage == 3:
        visible = naive.dense_mask(branch.roles, naive.CAUSAL if s.as_released else TEACHERS_SWITCHES)
        latents, states = naive.both_passes(teacher, branch, visible, image_processor=image_processor)
        return states[:, where(branch, Role.SLOT)] if s.alignment_layers == "all" else latents[None]
    states = naive.forward(teacher, *naive.inputs(teacher, branch, image_processor), np.tri(len(branch), dtype=bool))
    in_image = np.isin(branch.roles, (Role.AUXILIARY_PATCH, Role.AUXILIARY_FRAME))
    ends = np.flatnonzero(in_image & ~np.roll(in_image, -1))
    states = states[:, ends if s.alignment_at == "end" else where(branch, Role.OPEN, Role.OBSERVATION)]
    return states if s.alignment_layers == "all" else states[-1:]


def naive_losses(model, teacher, examples, s, switches, image_processor):
    """The text's loss, the alignment loss, and every row's latents."""
    text, total, distances, all_latents = 0, 0, [], []
    for index, example in enumerate(examples):
        branch = example.tree.branches[0]
        share = s.edge_mask_start if s.edge_mask_schedule else 0
        dropped = np.flatnonzero(dropped_patches(branch.roles, share, derive(42, "edge mask", 1, index)))
        visible = naive.dense_mask(branch.roles, switches, dropped)
        first_visible = np.tri(len(branch), dtype=bool) if s.stage == 3 else visible
        if s.as_released and s.stage == 2:
            visible, first_visible = naive.released_masks(branch.roles)
        latents, states = naive.both_passes(model, branch, visible, first_visible, image_processor)
        labelled = where(branch, Role.OBSERVATION) if s.observations_only else np.flatnonzero(branch.trained)
        emphasis = 2.0 if s.stage == 1 else 4.0
        weights = torch.tensor(np.where(branch.roles[labelled] == Role.OBSERVATION, emphasis, 1))
        logits, labels = model.lm_head(states[-1, labelled - 1]), torch.tensor(branch.ids[labelled]).long()
        text = text + (weights * torch.nn.functional.cross_entropy(logits, labels, reduction="none")).sum()
        total += weights.sum()
        if len(latents):
            all_latents.append(latents)
        if len(latents) and s.has_teacher:
            roles = (
                [Role.SLOT]
                if s.stage == 3
                else [Role.END]
                if s.alignment_at == "end"
                else [Role.OPEN, Role.OBSERVATION]
            )
            own = states[:, where(branch, *roles)]
            own = own if s.alignment_layers == "all" else latents[None] if s.stage == 3 else own[-1:]
            target = naive_targets(teacher, example.teacher.branches[0], s, image_processor)
            axis = 1 if s.as_released else -1
            distances.append(1 - ((own * target).sum(axis) / own.norm(dim=axis) / target.norm(dim=axis)).mean())
    return text / total, torch.stack(distances).mean() if distances else torch.zeros(()), all_latents


@pytest.mark.parametrize(
    ("family", "case"),
    [*(("idefics3", case) for case in (0, 1, 2, 4, 5, 7, 9)), *(("qwen2_5_vl", case) for case in (0, 1, 3, 5, 6, 8))],
)
def test_losses_and_gradients_equal_a_naive_implementation(staged, family, case):
    stage, options, switches = CASES[case]
    is_rank_zero = family == tiny_vision.FAMILIES[0]
    train = {
        "micro_batch_tokens": [999, 1, 200][(case + is_rank_zero) % 3],
        "activation_checkpointing": case % 2 == is_rank_zero,
    }
    method, examples, image_processor = build(staged, family, stage, options, switches, train)
    metrics, s = steps.run(method.plan_step(examples, 1)), method.settings

    model = stock(family, stage)
    text, alignment, latents = naive_losses(model, stock(family, stage - 1), examples, s, switches, image_processor)
    weighted = s.alignment_weight * alignment
    if stage == 2 and s.latent_only_weight:
        gradients = torch.autograd.grad(weighted, latents, retain_graph=True)
        (text + s.latent_only_weight * sum((z * g).sum() for z, g in zip(latents, gradients, strict=True))).backward()
    else:
        (text + weighted).backward()
    assert metrics["text_loss"] == pytest.approx(text.item(), rel=1e-4)
    assert metrics.get("alignment_loss", 0) == pytest.approx(alignment.item(), rel=1e-4)
    assert metrics["loss"] == pytest.approx((text + weighted).item(), rel=1e-4)
    plain.assert_same_gradients(plain.gradients(method.policy.model), plain.gradients(model))


@pytest.mark.parametrize(("stage", "switches"), [(2, naive.DEFAULT | {"mask_question_image"}), (3, naive.CAUSAL)])
def test_score_makes_the_latents_and_needs_no_teacher(staged, stage, switches):
    options = naive.our_settings(switches) if stage == 2 else {}
    layer = steps.settings(latent.layer(stage, staged(stage), **options) | {"data": latent.rows()})
    data, model = prepare_data(Config(**layer)), stock("idefics3", stage)
    expected = []
    for row in data.rows():
        if row.example is None:
            expected.append(None)
            continue
        (branch,) = row.example.tree.branches
        visible, labelled = naive.dense_mask(branch.roles, switches), np.flatnonzero(branch.trained)
        _, states = naive.both_passes(model, branch, visible, image_processor=data.renderer.image_processor)
        logp = model.lm_head(states[-1, labelled - 1]).log_softmax(-1)[range(len(labelled)), branch.ids[labelled]]
        expected.append(pytest.approx([logp.sum().item()], rel=1e-4))
    assert [line["logprobs"] for line in sapwood.score(layer)] == expected and expected.count(None) == 1


def test_the_alignment_gradient_reaches_the_weights_only_through_the_latents(staged):
    def alignments_share(switches, latent_only_weight):
        """What raising the alignment's weight adds to the gradient of each input embedding."""
        gradients = []
        for weight in (1, 50):
            options = {"alignment_weight": weight, "latent_only_weight": latent_only_weight}
            method, examples, _ = build(staged, "idefics3", 2, options, switches)
            steps.run(method.plan_step(examples[:1], 1))
            gradients.append(method.policy.model.get_input_embeddings().weight.grad)
        return (gradients[1] - gradients[0]).abs().amax(1), examples[0].tree.branches[0]

    added, branch = alignments_share(naive.DEFAULT, 1)
    before = branch.ids[: where(branch, Role.SLOT)[0]]
    only_after = np.setdiff1d(branch.ids, before)
    assert added[before[0]] > 1e-3 and len(only_after) > 5 and not added[only_after].any()
    assert alignments_share(naive.DEFAULT, 0)[0][only_after].max() > 1e-3


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_decoding_produces_the_latents_that_training_does(staged, family):
    from sapwood.config.rollout import RolloutSettings
    from sapwood.sampling.sampler import LocalSampler, Request

    method, examples, _ = build(staged, family, 3, {"alignment_weight": 0}, naive.CAUSAL)
    scorer, options = method.policy.scorer, method.plan_step(examples, 1).passes[method.policy].options
    rows = [row for row in options.latent_rows if row.slots]
    with torch.no_grad():
        trained = run_latent(scorer.runner, rows, "last").fed.split([len(row.slots) for row in rows])
    prompts = [row.branch.prefix(row.slots[0]) for row in rows]
    sampler = LocalSampler(
        method.policy.scorer, RolloutSettings(max_new_tokens=latent.SLOTS + 2), (), method.policy.tokenizer.decode
    )
    completions = sampler.sample([Request(prompt.ids, [None], prompt.images) for prompt in prompts])
    for (completion,), latents in zip(completions, trained, strict=True):
        torch.testing.assert_close(
            torch.tensor(np.stack(completion.latents[: latent.SLOTS])), latents[: latent.SLOTS], atol=1e-4, rtol=1e-4
        )
