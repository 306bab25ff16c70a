"""VLPO's loss and gradient, given the same rollouts, against the paper's formulas over a plain forward."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.methods.rl.rollouts import Rollout
from sapwood.runtime.functions import load_function
from sapwood.sampling.completions import Completion
from sapwood.trees.visibility import END_TOKEN, SLOT_TOKEN, START_TOKEN
from tests.support import latent, naive, plain, steps, tiny
from tests.support.latent import stock
from tests.support.plain_rl import nudge

TEMPERATURE, SIGMA = 0.7, 0.6
CORRECTNESS = [[1, 0, -1], [0, 0, -1], [1, 1, 0], [0, 1, 0, 0, 1], [1, 1, 1, 0, 0]]  # the second and third are left out


def build(staged, family="idefics3", train=None, **options):
    method = {"name": "vlpo", "sigma": SIGMA, **options}
    layer = {"method": method, "model": staged(3, family), "data": latent.questions(5), "reward": steps.varied}
    layer |= {"rollout": {"temperature": TEMPERATURE, "max_new_tokens": 20}, "train": train or {}}
    return steps.build(layer), prepare_data(Config(**steps.settings(layer)))


def random_completions(rng, data):
    """With no block of latents, one or two."""
    start, slot, end = data.renderer.tokenizer.convert_tokens_to_ids([START_TOKEN, SLOT_TOKEN, END_TOKEN])
    completions = []
    for group, (example, verdicts) in enumerate(zip(data.train, CORRECTNESS, strict=True)):
        for verdict in verdicts:
            ids = []
            for _ in range(rng.integers(0, 3)):
                ids += [*plain.random_ids(rng, 0, 2), start, *[slot] * latent.SLOTS, end]
            ids += list(rng.integers(3, tiny.VOCABULARY, rng.integers(1, 4)))
            slots, forced = (np.flatnonzero(np.isin(ids, kinds)).tolist() for kinds in ([slot], [slot, end]))
            latents = list(rng.normal(size=(len(slots), 32)).astype(np.float32))
            completion = Completion(example.tree.branches[0], ids=ids, forced=forced, slots=slots, latents=latents)
            branch = completion.branch(train_slots=True)
            completions.append(
                Rollout(branch, group, 0.9 * verdict + 0.1 * rng.random(), parts={"c": verdict, "box": 1})
            )
    return completions


def log_policy(model, branch, data):
    renderer = data.renderer
    embeddings, positions = naive.inputs(model, branch, renderer.image_processor)
    if branch.latents is not None:
        embeddings = embeddings.index_copy(1, torch.tensor(branch.slots), torch.tensor(branch.latents)[None])
    states = naive.forward(model, embeddings, positions, np.tri(len(branch), dtype=bool))[-1]
    slot, end = renderer.tokenizer.convert_tokens_to_ids([SLOT_TOKEN, END_TOKEN])
    banned = torch.tensor([*renderer.image_processor.control_ids, slot, end])
    logp = (model.lm_head(states) / TEMPERATURE).index_fill(1, banned, -torch.inf).log_softmax(-1)
    return torch.stack(
        [
            -(embeddings[0, t] - states[t - 1]).square().sum() / (2 * SIGMA**2) if token == slot else logp[t - 1, token]
            for t, token in enumerate(branch.ids)
            if t >= branch.prompt_length and token != end
        ]
    )


@pytest.mark.parametrize(("family", "budget"), [("idefics3", 999), ("qwen2_5_vl", 1)])
def test_the_loss_and_gradient_are_the_papers(staged, family, budget):
    method, data = build(staged, family, {"micro_batch_tokens": budget, "activation_checkpointing": budget == 1})
    completions = random_completions(np.random.default_rng(0), data)
    ours, model = method.policy.model, stock(family, 3)
    kept = [completion for completion in completions if completion.group in (0, 3, 4)]

    def table():
        return torch.cat([log_policy(model, completion.branch, data) for completion in kept])

    reference = table().detach()
    nudge([ours.get_decoder(), model.get_decoder()], 1, 0.05)
    old, work = table().detach(), method.learn(completions, 1)
    steps.run(work)
    ours.zero_grad()
    nudge([ours.get_decoder(), model.get_decoder()], 2, 0.05)
    metrics, logp = steps.run(work), table()

    def advantage(completion):
        scores = [other.score for other in kept if other.group == completion.group]
        return (completion.score - statistics.fmean(scores)) / (statistics.stdev(scores) + 1e-6)

    advantages = torch.tensor(
        [advantage(completion) for completion in kept for _ in range(completion.branch.trained_count)]
    )
    ratio, difference = (logp - old).clamp(-10, 10).exp(), (reference - logp).clamp(-10, 10)
    losses = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.3) * advantages)
    losses = torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses)
    loss = (losses + 0.01 * (difference.exp() - difference - 1).clamp(max=10)).mean()
    loss.backward()
    assert ((ratio > 3) & (advantages < 0)).any() and (difference == -10).any() and ((logp - old).abs() > 10).any()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert (metrics["kept_share"], metrics["accuracy"], metrics["replies"]) == (3 / 5, 8 / 19, 13)
    plain.assert_same_gradients(plain.gradients(ours), plain.gradients(model), 1e-3)


def test_a_completion_pays_for_tokens_beyond_the_shortest_correct_one_of_earlier_steps(staged):
    method, data = build(staged, max_accuracy=None, length_penalty=0.01)
    completions = random_completions(np.random.default_rng(1), data)
    assert steps.run(replace(method.learn(completions, 1), passes={}))["length_penalty"] == 0
    method.observe({"step": 1})
    resumed, _ = build(staged, max_accuracy=None, length_penalty=0.01)
    resumed.restore(method.state())
    metrics = steps.run(replace(resumed.learn(completions, 2), passes={}))

    def excess(completion):
        correct = [
            len(other.branch) for other in completions if other.group == completion.group and other.parts["c"] == 1
        ]
        return max(0, len(completion.branch) - min(correct)) if correct else 0

    assert 0 < metrics["length_penalty"] == pytest.approx(0.01 * statistics.fmean(map(excess, completions)))
    assert metrics["reward_spread"] == pytest.approx(statistics.stdev(r.score - 0.01 * excess(r) for r in completions))


def test_groups_whose_latents_are_all_alike_are_named(staged, caplog):
    method, data = build(staged, max_accuracy=None)
    completions = random_completions(np.random.default_rng(1), data)
    method.learn(completions, 1)
    assert "term cancels" not in caplog.text
    thought = next(each for each in completions if each.branch.latents is not None)
    build(staged, max_accuracy=None)[0].learn([replace(thought, score=score) for score in (0, 1)], 1)
    assert "term cancels" in caplog.text


def test_a_step_that_keeps_no_group_says_why(staged, caplog):
    method, data = build(staged, max_accuracy=0.1)
    assert not method.learn(random_completions(np.random.default_rng(2), data), 1).passes
    assert "no group was kept" in caplog.text and "8 of 19" in caplog.text


def test_the_examples_reward():
    correct = load_function(f"{Path(__file__).parents[2]}/examples/latent_reward.py:correct", "reward")
    texts = [r"<latent>\boxed{7} or \boxed{ k }", r"K \boxed{R}", "K", r"\boxed{K}"]
    ids = [list(range(60)), [5] * 3, [], [1, 2, 3] * 20]
    assert correct([[{"content": text}] for text in texts], ids, ["K"] * 4) == [1, 0, 0, -1]
