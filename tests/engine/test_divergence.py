"""The two heads together, against full logits under autograd in float64."""

import numpy as np
import pytest
import torch
from torch import nn

from sapwood.engine.gradients import accumulate_into
from sapwood.engine.head import fused
from sapwood.engine.head.divergence import Divergence, Heads
from sapwood.engine.head.lm_head import LMHead
from tests.support.plain_distill import divergence

KINDS, POSITIONS = ("forward_kl", "reverse_kl", "jsd"), 11


def random_head(rng, width, bias=False):
    layer = nn.Linear(width, int(rng.choice([37, 37, 40])), bias=bias)
    return LMHead(layer, float(rng.choice([1, 0.3])), rng.choice([None, 2.0]))


def full_logits(head, states):
    logits = head.projection(states).double() * head.scale
    return head.softcap * (logits / head.softcap).tanh() if head.softcap else logits


@pytest.mark.parametrize("way", ["in place", "returned", "frozen", "with a bias", "only the head"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_gives_the_values_and_the_gradient_of_full_logits(kind, way, monkeypatch):
    for seed in range(8):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        monkeypatch.setitem(fused.PIECE, "cpu", int(rng.choice([1, 100, 9999])))
        student, teacher = random_head(rng, 8, bias=way in ("with a bias", "only the head")), random_head(rng, 12)
        states, targets = 3 * torch.randn(POSITIONS, 8), 3 * torch.randn(POSITIONS, 12)
        layer, grad_output = student.projection.requires_grad_(way != "frozen"), torch.rand(POSITIONS)
        trained = [x for x in (states.requires_grad_(way != "only the head"), *layer.parameters()) if x.requires_grad]
        options = (kind, float(rng.choice([0.1, 0.5, 0.8])), float(rng.choice([1, 0.7, 2])))
        expected = divergence(full_logits(student, states), full_logits(teacher, targets).detach(), *options).float()
        gradients = torch.autograd.grad(expected @ grad_output, trained)

        if way == "in place":
            accumulate_into(layer.weight, layer.weight)
        heads = Heads(student, teacher, Divergence(*options), int(rng.choice([1, 4, 99])))
        for _ in range(2):
            actual = heads(states, targets, grad_output)
            (actual @ grad_output).backward()
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close([each.grad / 2 for each in trained], list(gradients))
        assert teacher.projection.weight.grad is None
        with torch.no_grad():
            torch.testing.assert_close(heads(states, targets, grad_output), expected)


@pytest.mark.parametrize(("beta", "kind", "factor"), [(1e-3, "forward_kl", 1e-3), (1 - 1e-3, "reverse_kl", 1e-3)])
def test_beta_is_the_teachers_share(beta, kind, factor):
    logq, logp = torch.tensor([[[0.5, 0.3, 0.2]], [[0.9, 0.05, 0.05]]]).double().log()
    by_hand = {"forward_kl": 0.370105, "reverse_kl": 0.520893}[kind]
    assert Divergence(kind)(logq.clone(), logp.clone())[0].item() == pytest.approx(by_hand, abs=1e-5)
    assert Divergence("jsd", beta)(logq, logp)[0].item() == pytest.approx(factor * by_hand, rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_distributions_far_apart_stay_finite(kind):
    logq, logp = torch.tensor([[[0.0, -500.0, -900.0]], [[-400.0, 0.0, -900.0]]])
    value, gradient = Divergence(kind)(logq, logp)
    assert value.item() == pytest.approx({"forward_kl": 500, "reverse_kl": 400, "jsd": np.log(2)}[kind])
    assert gradient.isfinite().all()


def test_each_head_makes_its_logits_once_and_in_chunks():
    rng, shapes = np.random.default_rng(0), []
    student, teacher = random_head(rng, 8), random_head(rng, 8)
    for head in (student, teacher):
        head.projection.register_forward_hook(lambda module, inputs, output: shapes.append(len(output)))
    states = torch.randn(POSITIONS, 8, requires_grad=True)
    Heads(student, teacher, Divergence("jsd"), 4)(states, states.detach(), torch.ones(POSITIONS)).sum().backward()
    assert shapes == [4, 4, 4, 4, 3, 3]


def test_a_gradient_that_was_stated_wrongly_is_refused():
    head, states = LMHead(nn.Linear(8, 37, bias=False)), torch.randn(POSITIONS, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="grad_output"):
        Heads(head, head, Divergence("jsd"), 4)(states, -states.detach(), torch.ones(POSITIONS)).mean().backward()
