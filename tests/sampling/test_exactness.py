"""Decoding in bf16, its self-check, and the path that a GPU takes."""

import numpy as np
import pytest
import torch

from sapwood.sampling import attention, graphs
from sapwood.sampling.attention import InPlaceAttention, StepAttention
from sapwood.sampling.check import decoding_error
from sapwood.sampling.completions import Request
from sapwood.trees.tree import Tree
from tests.support.decoders import assert_decoded_plainly, plain_logp, sampler_of
from tests.support.families import PACKED, family
from tests.support.simulated_cuda import CUDA, simulated_cuda
from tests.support.tiny import make_model

PROMPTS = [np.random.default_rng(length).integers(30, 200, length, dtype=np.int32) for length in (3, 61, 250)]
REQUESTS = [Request(prompt, [1, 2]) for prompt in PROMPTS]


def qwen2(biased):
    model = make_model("qwen2", hidden_size=64, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    for layer in model.model.layers if biased else ():
        # As in Qwen2, they lie where the position encoding turns slowest.
        layer.self_attn.q_proj.bias.data[7::8] = 66
        layer.self_attn.k_proj.bias.data[7::8] = 170
    model.set_attn_implementation("sdpa")  # eager attention rounds its own logits
    return model.bfloat16()


def sampler_gap(sampler):
    completions = [completion for group in sampler.sample(REQUESTS[:2]) for completion in group]
    table = sampler.scorer.table([Tree((completion.branch(),)) for completion in completions]).cpu()
    return (table - torch.tensor([completion.logprobs for completion in completions])).abs().mean().item()


def test_qwen2s_biases_do_not_widen_the_gap_between_sampling_and_training(caplog):
    plain, biased = (sampler_gap(sampler_of(qwen2(biased), stops=())) for biased in (False, True))
    assert biased < max(2 * plain, 0.02) and not caplog.text


@pytest.mark.parametrize("name", PACKED)
def test_rounding_passes_the_self_check(name, caplog):
    assert decoding_error(sampler_of(family(name).bfloat16()).scorer)[0] == "pages in place"
    assert "Decoding" not in caplog.text


def leaking(self, window):
    return torch.arange(self._table.shape[1] * self.page_size) <= self._depths[:, None] + 1


def rounding(vectors, indices, starts, weights, sums=attention._weighted_sums):
    return sums(vectors, indices, starts, weights).bfloat16().to(vectors.dtype)


@pytest.mark.parametrize("fault", [(StepAttention, "_visible", leaking), (attention, "_weighted_sums", rounding)])
def test_a_planted_fault_selects_the_models_own_cache_in_one_line(fault, monkeypatch, caplog):
    monkeypatch.setattr(*fault)
    sampler = sampler_of(qwen2(biased=True))
    for _ in range(2):
        sampler.sample(REQUESTS[:1])
    assert caplog.text.count("Decoding takes the model's own cache") == 1
    assert decoding_error(sampler.scorer)[0] == "the model's own cache"


def test_the_check_reaches_a_window_that_is_longer_than_its_text(monkeypatch, caplog):
    monkeypatch.setattr(StepAttention, "_visible", lambda self, window, own=StepAttention._visible: own(self, None))
    assert decoding_error(sampler_of(family("mistral", sliding_window=4096)).scorer)[0] == "the model's own cache"
    assert "pages in place failed its check" in caplog.text


def test_the_fallback_decodes_a_model_that_trains_on_packs(monkeypatch):
    monkeypatch.setattr(InPlaceAttention, "_attend", lambda self, query, layer: query)
    sampler = sampler_of(make_model())
    for request, group in zip(REQUESTS, sampler.sample(REQUESTS), strict=True):
        assert_decoded_plainly(make_model(), request.prompt, 1, group[0], sampler.settings)
    assert sampler.scorer.runner.packed and decoding_error(sampler.scorer)[1] < 1e-4


def test_a_token_that_the_model_masks_is_no_fault_at_a_low_temperature():
    model, twin = make_model(), make_model()
    for each in (model, twin):
        each.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([5]), -3.4e38))
    (completion, _), *_ = sampler_of(model, temperature=0.7).sample(REQUESTS[:1])
    logp = plain_logp(twin, PROMPTS[0], completion.ids, 0.7)
    assert completion.entropy == pytest.approx(torch.special.entr(logp.exp()).sum(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize(("torch_2_11", "kernel"), [(False, "varlen_attn on pages"), (True, "gathered pages")])
def test_on_a_gpu_a_step_is_one_graph_and_one_read_serves_eight(torch_2_11, kernel, caplog):
    if not torch_2_11:
        pytest.importorskip("torch", "2.12")
    with simulated_cuda(torch_2_11=torch_2_11) as card:
        sampler = sampler_of(family("gemma3_text").bfloat16().to(CUDA), stops=(), max_new_tokens=16, top_p=0.9)
        assert decoding_error(sampler.scorer)[0] == f"{kernel}, in CUDA graphs"
        sampler.sample([Request(PROMPTS[2], range(4), keep=True)])  # which captures the graphs
        with card.counted() as counts:
            (group,) = sampler.sample([Request(PROMPTS[2], [5, None])])
    assert (len(counts.reads), counts.uploads, counts.calls["graph"]) == (2, [], 15) and "Decoding" not in caplog.text
    for completion in group:
        expected = plain_logp(family("gemma3_text").bfloat16().float(), PROMPTS[2], completion.ids)
        assert completion.logprobs == pytest.approx(expected[range(16), completion.ids].tolist(), abs=0.15)


def test_a_graph_that_replays_wrongly_is_dropped_in_one_line(monkeypatch, caplog):
    monkeypatch.setattr(graphs.Graph, "__call__", lambda self, inputs: torch.zeros_like(self.output))
    with simulated_cuda():
        sampler = sampler_of(make_model().to(CUDA))
        ((completion, _),), _ = (sampler.sample(REQUESTS[:1]) for _ in range(2))
    assert caplog.text.count("without CUDA graphs") == 1
    assert_decoded_plainly(make_model(), PROMPTS[0], 1, completion, sampler.settings)


def test_on_a_gpu_the_cache_is_sized_from_free_memory():
    with simulated_cuda(memory=40_000_000) as card:
        sampler = sampler_of(make_model().to(CUDA), max_new_tokens=1)
        other = torch.empty(5_000_000, device=CUDA)
        sampler.sample([Request(PROMPTS[0], [1], keep=True)])
        pages = sampler.schedulers[False].decoder.pages
        assert 0.6 < pages.limit * pages.size * 2 * 2 * 16 * 4 / (card.memory - other.nbytes) < 0.7
