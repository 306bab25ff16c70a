"""The token budget, and what happens when a pack does not fit all the same."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from sapwood.config.parallel import ParallelSettings
from sapwood.config.root import Config
from sapwood.distributed.model import ParallelModel
from sapwood.distributed.state import ParallelState
from sapwood.engine.attention.varlen import VarlenAttention
from sapwood.engine.check import make_runner
from sapwood.engine.memory import Footprint
from sapwood.engine.runner import ModelRunner
from sapwood.errors import SapwoodError
from sapwood.runtime.device import Placement
from sapwood.trees.tree import Branch, Tree
from tests.support import plain, steps
from tests.support.clients import ROWS, client_of, gradients, odd_loss
from tests.support.hybrids import FORKED
from tests.support.launch import launch
from tests.support.parallel import assert_alike
from tests.support.simulated_cuda import cuda, simulated_cuda
from tests.support.tiny import make_model, save_model


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if "out of memory" in record.getMessage()]


def groups(count, prompt, completions, length):
    rng = np.random.default_rng(0)
    prompts = rng.integers(3, 200, (count, prompt))
    return [
        Tree(tuple(Branch.completion(own, rng.integers(3, 200, length)) for _ in range(completions))) for own in prompts
    ]


def total(tree, logprobs):
    return -torch.cat(logprobs).sum()


@pytest.fixture(scope="module")
def deeper(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("deeper"), hidden_size=64, intermediate_size=192, num_hidden_layers=6)


@pytest.mark.parametrize(
    "settings", [{}, {"adapter": "lora"}, {"train.activation_checkpointing": True}, {"model.precision": "fp32"}]
)
def test_the_default_budget_fits_and_fills_the_memory_where_many_share_a_long_prompt(settings, deeper, caplog):
    with simulated_cuda(memory=(20 if "train.activation_checkpointing" in settings else 48) << 20) as card:
        client = client_of(deeper, **{"model.precision": "bf16"} | settings)
        budget = client.scorer.micro_batch_tokens
        client.forward_backward(groups(1, 2, 1, 2), total)
        client.optim_step()  # AdamW's moments are there from now on
        client.forward_backward(groups(1, budget // 2, 8, budget // 16), total)
    assert 256 < budget < 16384 and not warnings_of(caplog)
    assert 0.4 * card.memory < card.peak < 0.85 * card.memory


def test_an_8b_model_sharded_over_eight_cards_of_80_gb_gets_packs_of_thousands(monkeypatch):
    """Llama 3's shapes, at a 32nd of each width. The other seven processes are make-believe."""
    monkeypatch.setattr("sapwood.engine.attention.blocks.SHALLOW", 0)  # the CPU stands in for a card
    sizes = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 4008, "num_hidden_layers": 32}
    model = make_model(**sizes, num_key_value_heads=1).bfloat16()
    config, settings = Config(model="any", data="any.jsonl", method="sft"), ParallelSettings(shard=8)
    runner = replace(make_runner(model), attention=VarlenAttention, recomputes_selectively=False)
    monkeypatch.setattr(torch.distributed.ProcessGroup, "set_timeout", lambda *_: None)
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        placement, processes = Placement(model.device, torch.bfloat16), ParallelState(0, 8, settings, shard_size=8)
        small = Footprint.of(replace(runner, parallel=ParallelModel.of(model, placement, processes, full=True)), config)
    finally:
        torch.distributed.destroy_process_group()
    whole = Footprint(small.held * 32**2, small.per_token * 32, small.per_position * 32, small.chunk // 32)
    # 16 GB of shards and their training, and gathered, the embeddings and two layers. A token keeps 50 widths a layer.
    assert 25e9 < whole.held < 35e9 and whole.per_token == pytest.approx(34 * 50 * 4096, rel=0.1)
    assert 4096 <= whole.budget(80 << 30) <= 6144


def run_out(monkeypatch, tokens, *, backward, error=None):
    """Any pass over more `tokens` fails: at once, or when the last layer has its gradient and the first has not."""
    own = ModelRunner.__call__

    def fail(*_):
        raise error or torch.OutOfMemoryError("CUDA out of memory")

    def watch(layer, arguments, output):
        if output.shape[:2].numel() > tokens:
            output.register_hook(fail) if backward and output.requires_grad else fail()

    def run(runner, *arguments, **options):
        with runner.model.model.layers[0].register_forward_hook(watch):
            return own(runner, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "__call__", run)


GRPO = {"method": {"name": "grpo", "kl_coefficient": 0.1}, "data": steps.questions(2), "reward": steps.varied}
GRPO |= {"rollout": {"group_size": 12, "max_new_tokens": 12}}


@pytest.mark.parametrize(
    ("layer", "backward"),
    [
        ({"method": "sft"}, True),  # whose head forms its gradient in the forward pass
        ({"data": {"train": steps.pairs(8), "eval": steps.pairs(4, 8)}}, False),
        (GRPO, True),  # one group is too large
    ],
)
def test_a_run_goes_on_with_smaller_packs_learns_the_same_and_says_so_once(layer, backward, train, monkeypatch, caplog):
    layer = steps.settings(layer, {"train": {"steps": 2, "adam_epsilon": 1e-4}, "model": {"device": "cpu"}})
    run_out(monkeypatch, 90, backward=backward)
    run = train(layer)
    assert len(warnings_of(caplog)) == 1
    monkeypatch.undo()
    assert_alike(run, train(layer, output="roomy"))


@pytest.mark.parametrize(
    "words", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"]
)
def test_a_failure_outside_the_caching_allocator_counts_too(words, train, monkeypatch, caplog):
    run_out(monkeypatch, 90, backward=False, error=RuntimeError(words))
    train({"data": {"train": steps.pairs(8)}, "train": {"steps": 1}, "model": {"device": "cpu"}})
    assert len(warnings_of(caplog)) == 1


def gradient_of_calls(model, tokens=None):
    """The first call's closure has changed by the time that the second runs out of memory."""
    client = client_of(model, **{"model.device": "cpu"})
    trees = list(map(client.render, ROWS))
    with pytest.MonkeyPatch.context() as monkeypatch:
        if tokens and client._processes.rank == client._processes.world_size - 1:
            run_out(monkeypatch, tokens, backward=True)
        for weight, part in [(3, trees[:2]), (-1, groups(12, 10, 2, 6))]:
            figures = client.forward_backward(part, lambda *given: weight * odd_loss(*given)[0])  # noqa: B023
    client.finish_gradient()
    return figures["loss"], client.scorer.budget, {name: each.numpy() for name, each in gradients(client).items()}


@pytest.mark.parametrize("processes", [1, 2])
def test_the_gradient_of_earlier_calls_is_kept(processes, tiny_model):
    loss, _, expected = gradient_of_calls(tiny_model)
    ended = (
        [gradient_of_calls(tiny_model, 100)]
        if processes == 1
        else [each.value for each in launch(2, gradient_of_calls, tiny_model, 100)]
    )
    for own, budget, actual in ended:
        assert own == pytest.approx(loss, rel=1e-5) and budget <= 100
        plain.assert_same_gradients(
            *({name: torch.tensor(x) for name, x in each.items()} for each in (actual, expected))
        )


def test_one_tree_that_does_not_fit_is_an_error_at_once(tiny_model, monkeypatch, caplog):
    client = client_of(tiny_model)
    run_out(monkeypatch, 50, backward=True)
    with pytest.raises(SapwoodError, match="activation_checkpointing"):
        client.forward_backward(groups(1, 40, 2, 20), total)
    assert not warnings_of(caplog) and not gradients(client)


def test_a_failed_packs_memory_is_freed(deeper, caplog):
    with simulated_cuda() as card:
        client = client_of(deeper, **{"train.micro_batch_tokens": 999})
        torch.cuda.reset_peak_memory_stats()  # loading may have peaked higher than a pass does
        client.forward_backward(groups(2, 50, 2, 30), total)
        expected = {name: each.cpu() for name, each in gradients(client).items()}
        client.zero_grad()
        card.memory = 0.8 * card.peak
        client.forward_backward(groups(2, 50, 2, 30), total)
        plain.assert_same_gradients({name: each.cpu() for name, each in gradients(client).items()}, expected)
    assert len(warnings_of(caplog)) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64}),
        ("granitemoehybrid", {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_chunk_size": 256}),
    ],
)
def test_the_estimate_covers_a_hybrids_scan(name, options, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "max_position_embeddings": 1024, "initializer_range": 0.05}
    folder = save_model(tmp_path, name, **FORKED[name] | sizes | options)
    with simulated_cuda() as card:
        client = client_of(folder, **{"model.precision": "bf16", "train.micro_batch_tokens": 9999})
        estimate = Footprint.of(client.scorer.runner, client._setup.config).bytes(1024)
        torch.cuda.reset_peak_memory_stats()
        client.forward_backward(groups(2, 256, 1, 257), total)
    assert 0.4 * estimate < card.peak < estimate


@pytest.mark.gpu
def test_the_estimate_covers_a_steps_peak(deeper):
    with cuda() as card:
        before = torch.cuda.memory_allocated()
        client = client_of(deeper, **{"model.precision": "bf16", "train.micro_batch_tokens": 9999})
        estimate = Footprint.of(client.scorer.runner, client._setup.config).bytes(800)
        for trees in (groups(1, 2, 1, 2), groups(8, 20, 1, 80)):
            torch.cuda.reset_peak_memory_stats()
            client.forward_backward(trees, total)
            client.optim_step()
        peak = torch.cuda.max_memory_allocated() - before
    assert 0.6 * estimate < peak < estimate + (0 if card.is_simulated else 80 << 20)  # cuBLAS has workspaces
