import numpy as np
import pytest
import torch

from sapwood.engine.attention import blocks
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.trees.tree import Branch, Distribution, Tree
from tests.support import plain
from tests.support.families import PACKED, PLAIN, family
from tests.support.plain import assert_matches_plain
from tests.support.tiny import VOCABULARY, make_model


@pytest.mark.parametrize("name", [*PACKED, *PLAIN])
def test_every_family_matches_a_plain_forward(name, caplog):
    runner, twin = make_runner(family(name)), family(name)
    assert (runner.packed, runner.separate_head) == (name in PACKED, True), caplog.text
    for seed in range(3):
        rng = np.random.default_rng(seed)
        trees = [plain.random_tree(rng, longest=20) for _ in range(4)]
        assert_matches_plain(Scorer(runner, [1, 90, 999][seed], [None, 7, 1][seed]), twin, trees, rng)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("seed", range(6))
def test_every_way_of_cutting_blocks_gives_the_same_result(name, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(blocks, "SHORT_BLOCK", int(rng.choice([1, 10, 40])))
    monkeypatch.setattr(blocks, "LONG_BLOCK", int(rng.choice([3, 16])))
    monkeypatch.setattr(blocks, "KEPT_KEYS", seed % 3 * 2)
    trees = [plain.random_tree(rng) for _ in range(4)]
    assert_matches_plain(Scorer(make_runner(family(name)), 200), family(name), trees, rng)


def test_chunked_attention_goes_by_depth():
    options = {
        "attention_chunk_size": 6,
        "attn_temperature_tuning": False,
        "head_dim": 8,
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    }
    runner, rng = make_runner(make_model("llama4_text", **options)), np.random.default_rng(0)
    assert runner.packed
    trees = [plain.random_tree(rng) for _ in range(4)]
    assert_matches_plain(Scorer(runner, 200), make_model("llama4_text", **options), trees, rng)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2", "qwen3_5_text"])
def test_changing_one_tree_does_not_move_its_neighbour(name):
    scorer = Scorer(make_runner(family(name)), 999)
    neighbour = Tree((Branch.completion([50, 51], range(60, 70)),))
    before, after = (
        scorer.table([Tree((Branch.completion([9, 10], [11, 12, last]),)), neighbour])[1] for last in (13, 99)
    )
    assert torch.equal(before, after)


def test_longrope_trees_keep_their_own_regime():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [7.0] * 4}
    options = {"original_max_position_embeddings": 16, "rope_parameters": rope}
    scorer, twin = Scorer(make_runner(make_model("phi3", **options)), 999), make_model("phi3", **options)
    trees = [Tree((Branch.completion([5, 6], range(9, 9 + n)),)) for n in (14, 15, 3, 30)]
    assert scorer.runner.packed
    for row, tree in zip(scorer.table(trees), trees, strict=True):
        (expected,) = plain.token_logps(twin, tree.branches)
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_temperature_entropy_and_exact_kl(chunk_size):
    trees = [plain.random_tree(np.random.default_rng(seed)) for seed in range(3)]
    branches, twin = plain.branches_of(trees), make_model()
    own = plain.distributions(twin, branches, 0.6)
    other = plain.distributions(make_model(seed=1), branches, 0.6)
    pairs = [[torch.distributions.Categorical(logits=x) for x in pair] for pair in zip(own, other, strict=True)]
    entropy = sum(p.entropy().sum() for p, _ in pairs)
    kl = sum(torch.distributions.kl_divergence(p, q).sum() for p, q in pairs)
    (entropy + 2 * kl).backward()

    scorer = Scorer(make_runner(make_model()), 999, chunk_size)
    reference = Scorer(make_runner(make_model(seed=1), packing=False), 999)
    (scores,) = scorer(trees, ForwardOptions(Distribution(0.6), entropy=True, kl_to=reference))
    torch.testing.assert_close(scores.tokens["entropy"].sum(), entropy)
    torch.testing.assert_close(scores.tokens["kl"].sum(), kl)
    (scores.tokens["entropy"] + 2 * scores.tokens["kl"]).sum().backward()
    plain.assert_same_gradients(plain.gradients(scorer.runner.model), plain.gradients(twin))


def test_the_head_sees_each_trained_position_once_and_in_chunks():
    model, shapes = make_model(), []
    scorer = Scorer(make_runner(model), 999, 4)
    model.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(tuple(output.shape)))
    prompt = range(10, 40)
    scorer.table([Tree((Branch.completion(prompt, [1, 2, 3, 4]), Branch.completion(prompt, [5, 6, 7])))])
    assert shapes == [(2, VOCABULARY), (4, VOCABULARY)]


def test_a_large_group_needs_no_square_mask(monkeypatch):
    scorer, sizes, bias = Scorer(make_runner(make_model()), 9999), [], blocks._bias
    monkeypatch.setattr(blocks, "_bias", lambda seen, dtype: sizes.append(seen.numel()) or bias(seen, dtype))
    tree = Tree(tuple(Branch.completion([3] * 50, [first] * 20) for first in range(4, 204)))
    (scores,) = scorer([tree])
    assert scores.size == 50 + 200 * 19  # a branch's last token does not run
    assert sum(sizes) < scores.size * (50 + blocks.SHORT_BLOCK)


@pytest.mark.parametrize("packing", [True, False])
def test_balancing_loss_matches_transformers(packing):
    branches = [Branch.completion([first], range(20, 20 + first)) for first in (5, 9, 14)]
    twin, (ids, mask) = family("olmoe"), plain.padded(branches)
    expected = twin(input_ids=ids, attention_mask=mask, output_router_logits=True).aux_loss
    expected.backward()
    scorer = Scorer(make_runner(family("olmoe"), packing=packing), 999)
    (scores,) = scorer([Tree((branch,)) for branch in branches], ForwardOptions(balance=True))
    torch.testing.assert_close(scores.balance, expected)
    scores.balance.backward()
    plain.assert_same_gradients(plain.gradients(scorer.runner.model), plain.gradients(twin))


@pytest.mark.parametrize("packing", [True, False])
def test_a_group_splits_into_parts_that_fit(packing):
    scorer = Scorer(make_runner(make_model(), packing=packing), 40)
    tree = plain.random_group(np.random.default_rng(0), 12)
    parts = scorer.split(tree)
    assert len(parts) > 1
    assert plain.branches_of(parts) == list(tree.branches)
    assert all(scores.size <= 40 for scores in scorer(parts))
