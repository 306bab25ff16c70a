import numpy as np
import pytest
import torch

import sapwood
from sapwood import Config, SapwoodError
from sapwood.client import layout
from sapwood.distributed.state import ParallelState
from sapwood.runtime.device import place
from sapwood.trees.packing import deal_trees
from sapwood.trees.tree import Branch, Tree
from tests.support.parallel import LORA, PPO
from tests.support.tiny import make_model, save_model

GIB = 1 << 30


@pytest.fixture(autouse=True)
def as_the_first_process(monkeypatch):
    monkeypatch.setattr(ParallelState, "all_gather", lambda self, action: [action()])


def lay_out(settings, count=4):
    config = Config(**settings)
    return layout.lay_out(config, place(config.model), ParallelState(0, count, config.parallel))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"parallel": {"tensor": 2}, "adapter": "ia3"}, "LoRA"),
        ({"parallel": {"tensor": 2}, "model": {"quantization": "nf4"}, **LORA}, "Quantised"),
        ({"parallel": {"tensor": 4}}, "num_key_value_heads of 2"),
        ({"parallel": {"context": 3}}, "4 attention heads"),
        ({"parallel": {"context": 2}, "train": {"packing": False}}, "packing"),
        ({"parallel": {"context": 2}, "method": {"balancing_weight": 0.1}}, "balancing_weight"),
        ({"parallel": {"shard": 2}, "train": {"optimizer": "adamw_8bit"}}, "adamw_8bit cannot be split"),
        ({"parallel": {"shard": 2}, "model": {"quantization": "int8"}, **LORA}, "Quantised"),
        ({"parallel": {"offload": True}}, "on the CPU"),
        ({"parallel": {"shard": 1, "keep_gathered": True}}, "no effect"),
    ],
)
def test_what_is_not_supported_is_refused(layer, words, settings):
    with pytest.raises(SapwoodError, match=words):
        lay_out(settings(layer), 12)


def test_a_model_with_no_plan_is_refused(settings, tmp_path):
    with pytest.raises(SapwoodError, match="no plan"):
        lay_out(settings({"model": save_model(tmp_path / "gpt2", "gpt2"), "parallel": {"tensor": 2}}))


@pytest.mark.parametrize(("key", "words"), [("shard", "torchrun --nproc-per-node 2"), ("keep_gathered", "no effect")])
def test_one_process_cannot_shard(key, words, settings, tmp_path):
    with pytest.raises(SapwoodError, match=words):
        sapwood.train(settings({"parallel": {key: 2 if key == "shard" else True}}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("billions", "layer", "gpus", "expected"),
    [(1.7, {}, 8, 1), (8, {}, 8, 4), (8, LORA, 8, 1), (8, PPO, 8, 8), (70.6, LORA, 8, 4), (70.6, {}, 64, 32)],
)
def test_the_degree_of_sharding_follows_from_the_size(billions, layer, gpus, expected, settings):
    needed = layout.bytes_needed(Config(**settings(layer)), int(billions * 1e9), torch.bfloat16, layer is LORA)
    assert layout.fewest_shards(needed, 80 * GIB, gpus) == expected


def test_the_size_is_read_from_the_config(settings, monkeypatch):
    needed = 16 * make_model().num_parameters() / layout.STATE_SHARE
    for memory, expected in ((needed + 1, 1), (needed - 1, 2), (1, 4)):
        monkeypatch.setattr(layout, "device_memory", lambda placement, memory=memory: memory)
        assert lay_out(settings()).settings.shard == expected


@pytest.mark.parametrize(("context", "shard", "width"), [(1, 4, 4), (2, 2, 4), (4, 1, 4)])
def test_a_model_that_does_not_fit_is_sharded_over_its_context_too(context, shard, width, settings, monkeypatch):
    monkeypatch.setattr(layout, "_parameters", lambda config: 8 * 10**9)
    monkeypatch.setattr(layout, "device_memory", lambda placement: 80 * GIB)
    processes = lay_out(settings({"parallel": {"context": context}}), 8)
    assert (processes.settings.shard, processes.shard_size) == (shard, width)


@pytest.mark.parametrize("seed", range(20))
def test_shares_hold_each_tree_once_and_differ_by_at_most_one_tree(seed):
    rng = np.random.default_rng(seed)
    trees = [Tree((Branch.completion([0], np.arange(size)),)) for size in rng.integers(1, 200, rng.integers(0, 40))]
    shares = deal_trees(trees, int(rng.integers(1, 9)))
    assert sorted(index for share in shares for index in share) == list(range(len(trees)))
    loads = [sum(trees[index].size for index in share) for share in shares]
    for share, load in zip(shares, loads, strict=True):
        assert not share or load - min(trees[index].size for index in share) <= min(loads)
