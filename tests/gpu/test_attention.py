"""Attention on CUDA, through the real gather code. In float32, the stand-in kernel lets it be held exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sapwood.engine.attention import varlen
from sapwood.engine.attention.check import check_attention
from sapwood.engine.attention.interface import Layer
from sapwood.engine.attention.varlen import VarlenAttention
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer
from sapwood.models.activation_checkpointing import checkpoint_activations
from sapwood.trees.packing import Pack
from sapwood.trees.tree import Branch
from tests.support import plain
from tests.support.attention import WINDOWS, dense, random_pack, random_states, saved_bytes, visibility
from tests.support.clients import ROWS, client_of, odd_loss
from tests.support.families import family
from tests.support.simulated_cuda import CUDA, cuda, simulated_cuda

PLAIN = Layer(0.4, None, None, None, 0.0)
GROUP = Pack.of([Branch.completion(np.full(200, 3), np.full(5, 4 + index)) for index in range(30)])


def assert_matches_dense(card, pack, kind, dtype=torch.float32, sizes=(8, 4)):
    """Returns what attention did, forward and backward."""
    states = random_states(pack, CUDA, dtype, sizes)
    direction = torch.randn(len(pack), 6, sizes[1], device=CUDA)
    with card.counted() as counts:
        output = VarlenAttention(pack, CUDA)(*states, Layer(0.4, WINDOWS[kind], None, None, 0.0)).float()
        actual = output, *torch.autograd.grad(output, states, direction)
    output = dense(*states, visibility(pack, kind))
    for own, expected in zip(actual, (output, *torch.autograd.grad(output, states, direction)), strict=True):
        assert (own - expected).float().norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * expected.float().norm()
    assert not counts.reads and not counts.uploads
    return counts.calls


@pytest.mark.parametrize("kind", ["none", "sliding"])
@pytest.mark.parametrize("seed", range(8))
def test_any_pack_is_one_call_that_matches_a_dense_softmax(kind, seed):
    with simulated_cuda(float32_flash=True, torch_2_11=seed % 2) as card:
        calls = assert_matches_dense(card, random_pack(seed), kind)
    assert calls["_varlen_attn"] == calls["_varlen_attn_backward"] == 1 and not calls["sdpa"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["none", "sliding"])
@pytest.mark.parametrize("pack", [random_pack(0), GROUP, Pack.of([Branch.of([5, 6], [0, 1]), Branch.of([7], [0])])])
def test_in_bf16_too(pack, kind):
    with cuda() as card:
        assert assert_matches_dense(card, pack, kind, torch.bfloat16, (64, 64))["_varlen_attn"] == 1


@pytest.mark.gpu
def test_no_copy_of_a_prompt_is_kept_for_the_backward_pass():
    with cuda():
        states = random_states(GROUP, CUDA, torch.bfloat16, (8, 8))
        kept = saved_bytes(lambda: VarlenAttention(GROUP, CUDA)(*states, PLAIN), states)
    assert kept == states[0].nbytes + 4 * 6 * len(GROUP)  # the output, and a log-sum-exp for each head


def test_copies_that_would_pass_the_workspace_are_made_a_few_at_a_time(monkeypatch):
    peaks = []
    for share in (1, 2e-4):
        monkeypatch.setattr(varlen, "WORKSPACE_SHARE", share)
        with simulated_cuda(float32_flash=True) as card:
            states = random_states(GROUP, CUDA, sizes=(8, 8))
            VarlenAttention(GROUP, CUDA)(*states, PLAIN).sum().backward()
            peaks.append(card.peak)
    assert peaks[1] < peaks[0] / 3
    with simulated_cuda(float32_flash=True) as card:
        assert 1 < assert_matches_dense(card, GROUP, "none")["_varlen_attn"] <= 30


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 8), (torch.bfloat16, 512)])
def test_what_flash_attention_does_not_take_runs_in_blocks_on_a_fused_kernel(dtype, size):
    pack = Pack.of([Branch.completion(np.full(100, 3), [end]) for end in (4, 5)])
    with cuda() as card, card.counted() as counts:
        VarlenAttention(pack, CUDA)(*random_states(pack, CUDA, dtype, (size, size)), PLAIN)
    assert counts.calls["sdpa"] + counts.calls["_scaled_dot_product_efficient_attention"] == 2


@pytest.mark.parametrize(
    ("name", "calls"), [("llama", 2), ("gemma3_text", 2), ("gpt2", 2), ("olmoe", 2), ("gemma2", 0), ("lfm2", 0)]
)
def test_models_match_a_plain_forward(name, calls, caplog):
    rng, twin = np.random.default_rng(0), family(name)
    trees = [plain.random_tree(rng) for _ in range(3)]
    expected = torch.nn.utils.rnn.pad_sequence(plain.token_logps(twin, plain.branches_of(trees)), batch_first=True)
    expected.sum().backward()
    with simulated_cuda(float32_flash=True) as card:
        model = family(name).to(CUDA)
        scorer = Scorer(make_runner(model), 9999)
        if name == "gemma3_text":
            checkpoint_activations(model)
        with card.counted() as counts:
            (output,) = scorer(trees)
        output.logp.sum().backward()
        torch.testing.assert_close(output.logp.cpu(), expected[output.rows], atol=1e-4, rtol=0)
        gradients = {key: gradient.cpu() for key, gradient in plain.gradients(model).items()}
    plain.assert_same_gradients(gradients, plain.gradients(twin))
    assert counts.calls["_varlen_attn"] == calls and "Attention runs" not in caplog.text


def top_left(call):
    """As a kernel would that lined its causal mask up with the first key, and so hid the ancestors."""
    return replace(call, keys=None, lengths=(call.lengths[0], call.lengths[0], *call.lengths[2:]))


def wider_window(call):
    return replace(call, window=(call.window[0] + (call.window[0] > 0), 0))


def too_old(call):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize("flaw", [top_left, wider_window, too_old])
def test_a_kernel_that_fails_its_check_gives_way_to_sdpa_in_one_line(flaw, caplog, monkeypatch):
    check_attention.cache_clear()
    monkeypatch.setattr(varlen, "_call", lambda *given, own=varlen._call: flaw(own(*given)))
    with simulated_cuda() as card:
        runner = make_runner(family("mistral").to(CUDA, torch.bfloat16))
        with card.counted() as counts:
            Scorer(runner, 99).table([plain.random_tree(np.random.default_rng(0))])
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("sapwood")]
    assert runner.packed and "FlashAttention failed its check" in line and "\n" not in line
    assert counts.calls["sdpa"] and not counts.calls["_varlen_attn"]


@pytest.mark.parametrize("settings", [{}, {"train.activation_checkpointing": True}])
def test_the_models_own_attention_never_goes_to_cudnn(settings, tiny_model):
    with simulated_cuda() as card:
        client = client_of(tiny_model, **{"train.packing": False, "model.precision": "bf16"} | settings)
        with card.counted() as counts:
            client.forward_backward(map(client.render, ROWS), odd_loss)
            client.sample([{"prompt": "Go"}], max_new_tokens=2)
    assert counts.calls["sdpa"] and not counts.calls["sdpa_that_may_take_cudnn"]
