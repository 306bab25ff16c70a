"""The sampler on CUDA, against plain forward passes on the CPU."""

import numpy as np
import pytest
import torch

from sapwood.engine.attention import varlen
from sapwood.sampling import scheduler
from sapwood.sampling.attention import GatheredAttention
from sapwood.sampling.completions import Request
from sapwood.sampling.graphs import Graph
from tests.support import families
from tests.support.decoders import assert_decoded_plainly, plain_logp, sampler_of
from tests.support.simulated_cuda import CUDA, cuda, simulated_cuda
from tests.support.thinking import Case
from tests.support.tiny import make_model
from tests.support.tiny_vision import FAMILIES

IDS = np.random.default_rng(0).integers(30, 200, 1100, dtype=np.int32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"), [("llama", {"num_key_value_heads": 4}), ("mistral", {"sliding_window": 300})]
)
def test_rows_far_longer_than_the_self_checks(name, options, caplog):
    """With a window, or with no grouped heads, FlashAttention's own way of splitting such rows loses outputs."""
    requests = [Request(IDS[:1022], [1, 2]), Request(IDS[1022:], [3])]
    with cuda():
        model = make_model(name, max_position_embeddings=2048, **options).to(CUDA, torch.bfloat16)
        groups = sampler_of(model, stops=(), max_new_tokens=5).sample(requests)
    assert "Decoding" not in caplog.text
    twin = make_model(name, max_position_embeddings=2048, **options).bfloat16().float()
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = plain_logp(twin, request.prompt, completion.ids)[range(5), completion.ids]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "cap"), [("llama", 384), ("gemma2", None), ("gpt_oss", None), ("lfm2", None)])
def test_completions_are_those_of_a_plain_decoder(name, cap):
    prompts = [np.random.default_rng(length).integers(30, 200, length, dtype=np.int32) for length in (3, 61, 250)]
    requests = [Request(prompt, [1, 2]) for prompt in prompts]
    with cuda():
        model = families.family(name)
        model.set_experts_implementation("batched_mm" if name == "gpt_oss" else "eager")
        sampler = sampler_of(model.to(CUDA), cache_tokens=cap, max_new_tokens=11)
        groups = sampler.sample(requests)
    for request, group in zip(requests, groups, strict=True):
        for seed, completion in zip(request.seeds, group, strict=True):
            assert_decoded_plainly(families.family(name), request.prompt, seed, completion, sampler.settings)


@pytest.mark.gpu
@pytest.mark.parametrize("torch_2_11", [False, True])
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 40})])
def test_next_turns_go_on_from_their_pages_in_one_call_a_layer(name, options, torch_2_11, monkeypatch):
    """The simulated kernel takes float32, so there the match is close."""
    calls, attend_in = [], varlen.attend_in
    turns = [IDS[start : start + 290 + start] for start in range(5)]
    with cuda(float32_flash=True, torch_2_11=torch_2_11) as card:
        dtype, tolerance = (torch.float32, 3e-4) if card.is_simulated else (torch.bfloat16, 0.15)
        model = make_model(name, max_position_embeddings=512, **options).to(CUDA, dtype)
        sampler = sampler_of(model, stops=(), max_new_tokens=2)
        sampler.sample([Request(turn[:270], [1], keep=True) for turn in turns])
        monkeypatch.setattr(varlen, "attend_in", lambda *given: calls.append(given[:2]) or attend_in(*given))
        groups = sampler.sample([Request(turn, [2]) for turn in turns])
    new = sum(len(turn) - 256 for turn in turns)
    assert [(len(each), len(queries)) for each, queries in calls] == [(1, new)] * model.config.num_hidden_layers
    twin = make_model(name, max_position_embeddings=512, **options).to(dtype).float()
    for turn, (completion,) in zip(turns, groups, strict=True):
        expected = plain_logp(twin, turn, completion.ids)[range(2), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_images_and_latents_go_through_graphs(family, monkeypatch, caplog):
    replays = []
    monkeypatch.setattr(Graph, "__call__", lambda *given, own=Graph.__call__: replays.append(1) or own(*given))
    with cuda():
        case = Case(family)
        case.scorer.runner.model.to(CUDA)
        groups = case.sample(case.requests(2))
        case.scorer.runner.model.cpu()
    assert replays and "without CUDA graphs" not in caplog.text and any(completion.latents for completion in groups[0])
    for prompt, group in zip(case.prompts, groups, strict=True):
        for completion in group:
            case.check(prompt, completion)


REQUESTS = [Request(IDS[start : 2 * start + 3], [start, 50 + start, None]) for start in range(3)]


def assert_all_plain(sampler, groups):
    for request, group in zip(REQUESTS, groups, strict=True):
        for seed, completion in zip(request.seeds, group, strict=True):
            assert_decoded_plainly(make_model(), request.prompt, seed, completion, sampler.settings)


@pytest.mark.gpu
def test_a_completion_can_lose_its_pages_before_its_tokens_are_read(monkeypatch):
    monkeypatch.setattr(GatheredAttention, "page_size", 4)
    with cuda():
        sampler = sampler_of(make_model().to(CUDA), cache_tokens=40)
        groups = sampler.sample(REQUESTS)
    assert_all_plain(sampler, groups)
    assert not sampler.schedulers  # its cache is free for training


def test_out_of_memory_it_samples_the_same_with_fewer_at_a_time_and_says_so_once(monkeypatch, caplog):
    heights = []

    def choose(logits, jobs, own=scheduler.choose):
        chosen = own(logits, jobs)
        heights.append(len(jobs))
        if len(heights) > 3 and len(jobs) > 2:  # with three steps unread, and each job's next uniform taken
            raise torch.OutOfMemoryError("CUDA out of memory")
        return chosen

    monkeypatch.setattr(scheduler, "choose", choose)
    with simulated_cuda():
        sampler = sampler_of(make_model().to(CUDA))
        groups = sampler.sample(REQUESTS)
    assert_all_plain(sampler, groups)
    assert heights[:6] == [9, 9, 9, 9, 4, 2] and caplog.text.count("ran out of memory") == 1


def test_a_cache_that_does_not_fit_is_freed_and_one_completion_that_does_not_is_an_error():
    requests = [Request(IDS[start : start + 2], [start]) for start in range(64)]
    with simulated_cuda() as card, pytest.MonkeyPatch.context() as monkeypatch:
        sampler = sampler_of(make_model().to(CUDA), max_new_tokens=2)
        expected = sampler.sample(requests)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))  # another program took it
        card.memory = card.allocated + 3_000_000
        assert [each[0].ids for each in sampler.sample(requests)] == [each[0].ids for each in expected]
        assert 1 < sampler.scorer.backoff.completions < 64
        card.memory = card.allocated + 20_000
        with pytest.raises(torch.OutOfMemoryError):
            sampler.sample(requests)
