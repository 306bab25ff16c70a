import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from sapwood.config.rollout import RolloutSettings
from sapwood.engine.scorer import ForwardOptions
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.sampling.attention import InPlaceAttention
from sapwood.sampling.completions import Completion, Request
from sapwood.sampling.paged import PagedDecoder
from sapwood.sampling.thinking import shuffled, zeroed
from sapwood.trees.tree import Tree
from sapwood.trees.visibility import Rules
from tests.support import plain
from tests.support.plain_vision import completion_to, scorer_of, states
from tests.support.thinking import LENGTH, SLOTS, Case
from tests.support.tiny_vision import FAMILIES, folder_of


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packing", [True, False])
def test_latents_are_those_of_a_naive_loop(family, packing):
    case = Case(family, packing)
    groups = case.sample(case.requests())
    for prompt, group in zip(case.prompts, groups, strict=True):
        for completion in group:
            case.check(prompt, completion)
    completions = [completion for group in groups for completion in group]
    assert (
        max(len(completion.blocks) for completion in completions) > 1
        and len({len(completion.ids) for completion in completions}) > 1
    )
    whole = next(completion for completion in groups[0] if len(completion.slots) > 1)
    cut = case.sample(case.requests()[:1], max_new_tokens=whole.slots[1] + 1)[0][groups[0].index(whole)]
    assert cut.truncated and cut.ids[-3:] == [case.start, case.slot, case.slot]
    case.check(case.prompts[0], cut)
    replay = case.scorer.table([Tree((cut.branch(train_slots=True),))], options=ForwardOptions(latent_sigma=1.0))
    assert replay[0, -2:].tolist() == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packing", [True, False])
def test_scoring_replays_latents_under_a_gaussian_around_the_state_before(family, packing):
    case = Case(family, packing)
    groups = case.sample(case.requests(2))
    scorer = case.scorer
    options = ForwardOptions(groups[0][0].distribution, latent_sigma=2.0)
    text = scorer.table([Tree(tuple(completion.branch() for completion in group)) for group in groups], options=options)
    for row, completion in zip(text, (completion for group in groups for completion in group), strict=True):
        assert row[: completion.chosen.sum()].tolist() == pytest.approx(
            np.array(completion.logprobs)[completion.chosen], abs=1e-3
        )

    for model in (scorer.runner.model, case.twin):  # as after an update
        model.get_decoder().norm.weight.data.mul_(1.5)
    trees = [Tree(tuple(completion.branch(train_slots=True) for completion in group)) for group in groups]
    expected = []
    for branch in plain.branches_of(trees):
        latents = {} if branch.slots is None else dict(zip(branch.slots.tolist(), branch.latents, strict=True))
        hidden = states(case.twin, branch, latents)
        expected.append([])
        for place in np.flatnonzero(branch.trained):
            assert branch.ids[place] != case.end
            if place in latents:
                expected[-1].append(-(torch.tensor(latents[place]) - hidden[place - 1]).square().sum() / 8)
            else:
                expected[-1].append(case.logp(hidden[place - 1])[branch.ids[place]])
    sum(map(sum, expected)).backward()
    for scores in replace(scorer, micro_batch_tokens=40)(trees, options):
        for row, logp, mask in zip(scores.rows, scores.logp, scores.mask, strict=True):
            torch.testing.assert_close(logp[mask], torch.stack(expected[row]), atol=1e-3, rtol=0)
        scores.logp.sum().backward()
    actual, all_gather = plain.gradients(scorer.runner.model), plain.gradients(case.twin)
    plain.assert_same_gradients(actual, {name: all_gather[name] for name in actual})
    with pytest.raises(ValueError, match="latent_sigma"):
        scorer.table(trees)


@torch.no_grad()
def released_decoder(case, prompt):
    """Greedy, and with no cache. The state that chose a block's start overwrites that start's embedding."""
    ids, latents, left = [], {}, None
    while len(ids) < LENGTH:
        state = states(case.twin, completion_to(prompt, ids), latents)[-1]
        token = int(case.logp(state).argmax())
        if left is None and token == case.start:
            left = SLOTS
        if left:
            latents[len(prompt) + len(ids)], left = state, left - 1
        elif left == 0:
            token, left = case.end, None
        ids.append(token)
    return [None if len(prompt) + place in latents else token for place, token in enumerate(ids)], [*latents.values()]


@pytest.mark.parametrize(("family", "packing"), [("idefics3", False), ("qwen2_5_vl", True)])
def test_the_shifted_decoder_is_the_released_one(family, packing):
    case = Case(family, packing)
    for model in (case.scorer.runner.model, case.twin):
        model.lm_head.bias.data[case.start] = 3.0  # so that a greedy completion has text too
    requests = [replace(request, seeds=[None]) for request in case.requests()]
    groups = case.sample(requests, stops=(), latent_shift=True)
    for prompt, (completion,) in zip(case.prompts, groups, strict=True):
        ids, latents = released_decoder(case, prompt)
        assert [None if token == case.slot else token for token in completion.ids] == ids
        np.testing.assert_allclose(completion.latents, latents, atol=5e-4)
        assert completion.text.count("<latent>") == len(completion.blocks) == math.ceil(len(latents) / SLOTS)
    assert any(len(completion.blocks) > 1 and completion.chosen.any() for (completion,) in groups)
    # VLPO replays them, each around the state before it.
    branches = [completion.branch(train_slots=True) for (completion,) in groups if completion.slots]
    table = case.scorer.table([Tree((branch,)) for branch in branches], options=ForwardOptions(latent_sigma=1.0))
    for row, branch in zip(table, branches, strict=True):
        assert row[np.flatnonzero(branch.ids[branch.trained] == case.slot)].abs().max() < 1e-5
    others = shuffled(requests, groups)
    for request, (completion,) in zip(others, case.sample(others, stops=(), latent_shift=True), strict=True):
        assert all(np.array_equal(*pair) for pair in zip(completion.latents, request.latents, strict=False))


def test_the_shift_is_the_models_own_unless_it_is_set():
    runner, shifted = scorer_of(folder_of("idefics3", markup=True)).runner, RolloutSettings(latent_shift=True)
    with pytest.raises(SapwoodError, match=r"latent_shift would have no effect.*Set rollout\.latent_slots"):
        runner.controls.thinking(shifted)
    for trained in (False, True):
        LatentRecord(3, 5, Rules(), trained).write(runner.model.generation_config)
        found = [runner.controls.thinking(RolloutSettings(latent_shift=given)).shifted for given in (None, False, True)]
        assert found == [trained, False, True]


def test_a_preempted_completion_runs_again_with_its_latents(monkeypatch):
    case, starts, start = Case("qwen2_5_vl"), [], PagedDecoder.start
    monkeypatch.setattr(InPlaceAttention, "page_size", 2)
    monkeypatch.setattr(
        PagedDecoder, "start", lambda self, jobs: starts.extend(j.branch() for j in jobs) or start(self, jobs)
    )
    (group,) = case.sample(case.requests(4)[:1], stops=(), cache_tokens=len(case.prompts[0]) + 32)
    assert any(branch.latents is not None for branch in starts)
    for completion in group:
        case.check(case.prompts[0], completion)


def test_zeroed_and_shuffled_latents_are_what_is_fed():
    case = Case("qwen2_5_vl")
    requests = case.requests(2)
    normal = case.sample(requests)
    for prompt, group in zip(case.prompts, case.sample(zeroed(requests)), strict=True):
        case.check(prompt, group[0], np.zeros((1, 32), dtype=np.float32))
    others = shuffled(requests, normal)
    for prompt, request, own, group in zip(case.prompts, others, normal, case.sample(others), strict=True):
        case.check(prompt, group[0], request.latents)
        assert not any(np.array_equal(request.latents, completion.latents) for completion in own)


def test_a_question_never_gets_its_own_latents():
    def thought(value):
        return Completion(None, forced=[1, 2], slots=[1], latents=[np.float32([value])])

    requests = [Request(np.int32([question]), [None]) for question in (1, 2, 1, 3, 2)]
    completions = [[thought(1)], [thought(2)], [thought(1)], [Completion(None)], [thought(2)]]
    assert [request.latents.item() for request in shuffled(requests, completions)] == [2, 1, 2, 1, 1]
    assert shuffled(requests[::2][:2], completions[::2][:2]) is None


def test_text_shows_a_block_as_one_word_and_a_stop_string_does_not_see_into_it():
    case = Case("idefics3")
    opened = completion_to(case.prompts[1], [case.start])
    ((completion,),) = case.sample([Request(opened.ids, [0])], stop=("_vis_",), max_new_tokens=5)
    assert completion.ids[:4] == [case.slot] * SLOTS + [case.end] and len(completion.ids) == 5
    assert completion.decode((), case.tokenizer.decode).startswith("<latent>")
    cat = case.tokenizer.encode("cat")
    completion = Completion(
        None, ids=[*cat, case.start, case.slot, case.end, *cat, case.start], blocks=[range(1, 4), range(5, 6)]
    )
    assert completion.decode((), case.tokenizer.decode) == "cat<latent>cat<latent>"


def test_the_number_of_slots_is_the_models_own_unless_it_is_set():
    runner, default = scorer_of(folder_of("idefics3", markup=True)).runner, RolloutSettings()
    assert runner.controls.thinking(default) is None
    LatentRecord(3, 5, Rules()).write(runner.model.generation_config)
    assert runner.controls.thinking(default).slots == 5
    assert runner.controls.thinking(RolloutSettings(latent_slots=2)).slots == 2
    with pytest.raises(SapwoodError, match="has no token <abs_vis_token>"):
        scorer_of(folder_of("idefics3")).runner.controls.distribution(RolloutSettings(latent_slots=2))
