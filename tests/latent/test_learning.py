"""That the method learns: its latents come to carry an answer, and VLPO moves them."""

from statistics import fmean

import numpy as np
import PIL.Image
import pytest
import torch

import sapwood
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.engine.scorer import ForwardOptions
from sapwood.methods.rl.rollouts import Rollout
from sapwood.sampling.completions import Completion, Request
from sapwood.sampling.sampler import LocalSampler
from sapwood.trees.tree import Tree
from tests.support import latent, steps, tiny_vision

COLOURS = {"R": (200, 0, 0), "G": (0, 200, 0), "B": (0, 0, 200), "Y": (200, 200, 0)}


def colour_row(number):
    """Each picture has noise of its own, and the next row's colour is another."""
    name = list(COLOURS)[number % len(COLOURS)]
    noise = np.random.default_rng(number).integers(0, 56, (tiny_vision.TILE, tiny_vision.TILE, 3))
    picture = PIL.Image.fromarray((noise + COLOURS[name]).astype(np.uint8))
    whole, crop = ({"type": "image", "image": each} for each in (picture, picture.crop((0, 0, 16, 16))))
    completion = [latent.text(latent.PLACEHOLDER), crop, latent.text(f"=<observation>{name}</observation>")]
    turns = {"user": [whole], "assistant": completion}
    return {"data": [{"role": role, "content": content} for role, content in turns.items()], "answer": name}


def names_the_colour(completions, answer):
    return [
        float(each[0]["content"].strip() == f"<latent>={name}") for each, name in zip(completions, answer, strict=True)
    ]


def test_an_answer_that_only_the_latents_can_carry_is_learned_and_shuffling_them_destroys_it(tmp_path):
    """The model has one layer, whose window reaches the picture from the slots, and not from the answer."""
    windowed = {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 18}
    data = {"train": [colour_row(number) for number in range(16)], "image_tokens": tiny_vision.TILE_TOKENS}

    def train(stage, model, count, **options):
        layer = latent.layer(stage, model, **options) | {"data": data, "output": tmp_path / str(stage)}
        schedule = {"batch_size": 4, "steps": count, "learning_rate": 5e-3, "checkpoint_every": None}
        return sapwood.train(steps.settings(layer, {"train": schedule, "log": {"samples": 0}})).output

    first = train(1, tiny_vision.save_model(tmp_path / "base", "idefics3", **windowed), 40)
    second = train(2, first, 40, hide_question_images=True, slots_see_context=False)
    third = train(3, first, 60, teacher=second)
    held_out = {"data": [colour_row(number) for number in range(100, 124)], "rollout.max_new_tokens": 10}
    lines = sapwood.evaluate({"model": third, "reward": names_the_colour, **held_out})
    own, zeroed, shuffled = (fmean(line[f"{way}reward"] for line in lines) for way in ("", "zeroed/", "shuffled/"))
    assert own > 0.9 and zeroed <= 1 / len(COLOURS) and shuffled < 0.1, (own, zeroed, shuffled)


@pytest.mark.parametrize(("rewarded", "sigma"), [(0, 10), (1, 10), (0, 1e6)])
def test_vlpos_latent_term_moves_latents_towards_those_of_rewarded_completions(staged, rewarded, sigma):
    """Two completions differ in nothing but their latents, so the terms of their text cancel."""
    layer = {"method": {"name": "vlpo", "sigma": sigma, "kl_coefficient": 0}, "model": staged(3)}
    layer |= {"data": latent.questions(1), "reward": steps.varied}
    method, (example,) = steps.build(layer), prepare_data(Config(**steps.settings(layer))).train
    policy, prompt, settings = method.policy, example.tree.branches[0], RolloutSettings(max_new_tokens=latent.SLOTS)
    thinking = policy.scorer.runner.controls.thinking(settings)

    def own_latents():
        request = Request(np.append(prompt.ids, np.int32(thinking.start)), [None], prompt.images)
        ((completion,),) = LocalSampler(policy.scorer, settings, (), policy.tokenizer.decode).sample([request])
        return np.stack(completion.latents)

    before = own_latents()
    apart = 0.05 * np.random.default_rng(0).normal(size=before.shape).astype(np.float32)
    given, slots = [before + apart, before - apart], list(range(1, latent.SLOTS + 1))
    ids, rollouts = [thinking.start, *[thinking.slot] * latent.SLOTS, thinking.end], []
    for index, latents in enumerate(given):
        completion = Completion(prompt, ids=ids, forced=[*slots, len(ids) - 1], slots=slots, latents=list(latents))
        score = float(index == rewarded)
        rollouts.append(Rollout(completion.branch(train_slots=True), 0, score, parts={"correct": score}))

    def nearness():
        """For each slot, how much nearer the state before it is to the rewarded latent than to the other."""
        table = policy.scorer.table([Tree((each.branch,)) for each in rollouts], options=ForwardOptions(latent_sigma=1))
        return (table[rewarded] - table[1 - rewarded])[1:]

    nearness_before = nearness()
    optimizer = torch.optim.SGD(policy.model.parameters(), lr=0.02)
    for step in range(1, 6):
        steps.run(method.learn(rollouts, step))
        optimizer.step()
        optimizer.zero_grad()
    after = own_latents()
    if sigma > 10:  # which leaves the term no gradient
        np.testing.assert_allclose(after, before, atol=1e-4)
        return
    distances = [np.linalg.norm(after[0] - latents[0]) / np.linalg.norm(apart[0]) for latents in given]
    assert distances[rewarded] < 0.95 and distances[1 - rewarded] > 1.05
    # A later latent also follows from the earlier ones, so it is compared where those are replayed.
    assert (nearness() > nearness_before).all()
