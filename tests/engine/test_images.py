import json
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sapwood.config.rollout import RolloutSettings
from sapwood.engine.check import make_runner
from sapwood.engine.runner import ModelRunner
from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.engine.vision import Vision
from sapwood.errors import SapwoodError
from sapwood.models.activation_checkpointing import checkpoint_activations
from sapwood.sampling.completions import Request
from sapwood.sampling.sampler import LocalSampler
from sapwood.trees.tree import Tree
from tests.support import plain, tiny, tiny_vision
from tests.support.plain_vision import (
    arguments,
    completion_to,
    count_encodings,
    prompt_of,
    scorer_of,
    stock,
    token_logps,
)
from tests.support.tiny_vision import CONTROLS, FAMILIES, folder_of, make_tokenizer

both_families = pytest.mark.parametrize("family", FAMILIES)
both_paths = pytest.mark.parametrize("packing", [True, False])


def mixed_trees(folder):
    """Equal ids under other images, an image in two trees, two images, one after a trained token, and plain text."""
    groups = [
        (prompt_of(folder, [5, 6], 0, [7]), [[8, 9, 10], [8, 11]]),
        (prompt_of(folder, [5, 6], 1, [7]), [[8, 9, 10]]),
        (prompt_of(folder, [5, 6, 7]), [[12, 13], [14]]),
        (prompt_of(folder, 2, [20], 0, [21]), [[22, 23]]),
    ]
    late = prompt_of(folder, [5, 30, 31], 3, [32, 33])
    late = replace(late, trained=np.isin(late.ids, [31, 33]))
    return [
        *(Tree(tuple(completion_to(prompt, ids) for ids in completions)) for prompt, completions in groups),
        Tree((late,)),
    ]


@both_families
@both_paths
@pytest.mark.parametrize("train_vision", [False, True])
def test_log_probabilities_and_gradients_are_those_of_a_plain_forward(family, packing, train_vision):
    folder = folder_of(family)
    trees, twin, scorer = mixed_trees(folder), stock(folder), scorer_of(folder, 999, packing, train_vision)
    assert scorer.runner.packed == packing
    expected = [token_logps(twin, branch) for branch in plain.branches_of(trees)]
    sum((row + 1) * logp.sum() for row, logp in enumerate(expected)).backward()
    gradients = plain.gradients(twin)
    text_only = {
        name: g for name, g in gradients.items() if "lm_head" in name or "text_m" in name or "language" in name
    }
    assert len(text_only) < len(gradients)
    for budget in (999, 45, 1):
        if budget == 1:
            checkpoint_activations(scorer.runner.model)
        for scores in replace(scorer, micro_batch_tokens=budget)(trees):
            for row, logp, mask in zip(scores.rows, scores.logp, scores.mask, strict=True):
                torch.testing.assert_close(logp[mask], expected[row], atol=2e-4, rtol=0)
            ((scores.rows + 1) * scores.logp.sum(1)).sum().backward()
        plain.assert_same_gradients(plain.gradients(scorer.runner.model), gradients if train_vision else text_only)


@pytest.mark.parametrize("model_type", tiny_vision.RELATIVES)
def test_each_familys_other_class_matches_a_plain_forward_too(model_type):
    folder = folder_of(model_type)
    scorer, branch = scorer_of(folder), completion_to(prompt_of(folder, [5], 2, [6], 0), [7, 8])
    assert scorer.runner.packed and scorer.runner.model.config.model_type == model_type
    torch.testing.assert_close(
        scorer.table([Tree((branch,))])[0], token_logps(stock(folder), branch), atol=2e-4, rtol=0
    )


def test_a_processor_may_cut_smaller_tiles_than_the_encoders_own(tmp_path):
    folder, file = tiny_vision.save_model(tmp_path, "idefics3"), tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_image_size": {"longest_edge": 16}}))
    scorer, branch = scorer_of(folder), completion_to(prompt_of(folder, [5], 2, [6]), [7, 8])
    assert scorer.runner.packed
    torch.testing.assert_close(
        scorer.table([Tree((branch,))])[0], token_logps(stock(folder), branch), atol=2e-4, rtol=0
    )


def test_a_window_goes_by_depth_and_not_by_position(tmp_path):
    windowed = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    folder = tiny_vision.save_model(tmp_path, "qwen2_5_vl", **windowed)
    scorer, twin, prompt = scorer_of(folder), stock(folder), prompt_of(folder, [5, 6], 2, [7])
    assert scorer.runner.packed and twin.config.text_config.layer_types[1] == "sliding_attention"
    ((completion,),) = sample(scorer, [prompt], [[1]])
    branch = completion_to(prompt, completion.ids)
    torch.testing.assert_close(scorer.table([Tree((branch,))])[0], token_logps(twin, branch), atol=2e-4, rtol=0)
    assert completion.logprobs == pytest.approx(token_logps(twin, branch, 1.0, banned("qwen2_5_vl")).tolist(), abs=2e-4)


@both_families
@both_paths
def test_a_trained_encoder_runs_once_for_each_distinct_image_in_a_pack(family, packing, cache):
    scorer = scorer_of(folder_of(family), packing=packing, train_vision=True)
    calls = count_encodings(scorer.runner.model)
    scorer.sums(mixed_trees(folder_of(family)))
    assert len(calls) == 4 and not (cache / "features").exists()


@both_families
def test_frozen_features_are_cached_by_content(family, cache, tmp_path):
    trees = mixed_trees(folder_of(family))

    def run(folder, change=lambda model: None, **options):
        scorer = scorer_of(folder, budget=1, **options)
        change(scorer.runner.model)
        calls = count_encodings(scorer.runner.model)
        return scorer.sums(trees), len(calls)

    sums, calls = run(folder_of(family))
    assert calls == 4
    elsewhere = str(shutil.copytree(folder_of(family), tmp_path / "copy"))
    assert run(elsewhere) == (sums, 0)
    assert run(elsewhere, lambda model: model.lm_head.weight.data.mul_(2))[1] == 0
    first, second, *_ = sorted(cache.glob("features/*/*"))
    first.write_bytes(first.read_bytes()[:-4] + b"oops")
    second.write_bytes(b"")
    assert run(elsewhere) == (sums, 2)
    assert run(elsewhere, precision="bf16")[1] == 4
    last = "model.connector.modality_projection.proj" if family == "idefics3" else "model.visual.merger.mlp.2"
    assert run(elsewhere, lambda model: model.get_submodule(last).weight.data.mul_(2))[1] == 4


def test_a_disk_that_fills_up_stops_the_cache_and_not_the_run(cache, monkeypatch, caplog):
    folder, free = folder_of("idefics3"), iter([1 << 20, 1 << 20, 1 << 19])
    trees, scorer = mixed_trees(folder), scorer_of(folder)
    expected = scorer_of(folder, train_vision=True).sums(trees)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=next(free)))
    assert scorer.sums(trees) == expected
    assert len(list(cache.glob("features/*/*"))) == 1 and caplog.text.count("short of room") == 1


def banned(family):
    return make_tokenizer(family).convert_tokens_to_ids(CONTROLS[family])


def sample(scorer, prompts, seeds, stops=(), **settings):
    sampler = LocalSampler(scorer, RolloutSettings(max_new_tokens=8, **settings), stops, lambda ids, **options: "")
    return sampler.sample([Request(p.ids, each, p.images) for p, each in zip(prompts, seeds, strict=True)])


@both_families
@both_paths
def test_completions_are_those_of_transformers_with_image_tokens_banned(family, packing):
    folder, stops = folder_of(family), range(3, 40)
    scorer, twin = scorer_of(folder, 45, packing), stock(folder)
    for model in (scorer.runner.model, twin):  # unbanned, these would often be the likeliest
        model.lm_head.weight.data[banned(family)] *= 5
    prompts = [prompt_of(folder, *parts) for parts in ([[5], 0, [7]], [[5], 1, [7]], [[5, 6]], [2, [8], 3])]
    groups = sample(scorer, prompts, [[None, 3 * i, 3 * i + 1] for i in range(4)], stops, temperature=0.7)
    assert len({len(completion.ids) for group in groups for completion in group}) > 1
    for prompt, group in zip(prompts, groups, strict=True):
        options = {"max_new_tokens": 8, "eos_token_id": list(stops), "suppress_tokens": banned(family)}
        twin.model.rope_deltas = None
        assert group[0].ids == twin.generate(**arguments(twin, prompt), **options)[0, len(prompt) :].tolist()
        tree = Tree(tuple(completion.branch() for completion in group))
        table = scorer.table([tree], options=ForwardOptions(group[0].distribution))
        for completion, branch, row in zip(group, tree.branches, table, strict=True):
            expected = token_logps(twin, branch, 0.7, banned(family)).tolist()
            assert completion.logprobs == pytest.approx(expected, abs=5e-4)
            assert row[: len(expected)].tolist() == pytest.approx(expected, abs=5e-4)


@both_families
def test_only_the_text_model_takes_the_attention_over_packs(family):
    model = tiny_vision.make_model(family)
    assert make_runner(model).packed
    assert model.config.text_config._attn_implementation == "sapwood"
    assert model.config.vision_config._attn_implementation == "eager"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_finds_wrong_positions_and_text_still_runs(precision, monkeypatch):
    monkeypatch.setattr(Vision, "has_axes", False)
    folder = folder_of("qwen2_5_vl")
    scorer, (with_image, _, text, *_) = scorer_of(folder, precision=precision), mixed_trees(folder)
    assert scorer.runner.packed and scorer.sums([text])
    with pytest.raises(SapwoodError, match=r"cannot read images: .* position_ids in a way of its own"):
        scorer.sums([with_image])


def test_the_self_check_takes_the_plain_path_if_only_packs_get_an_image_wrong(monkeypatch, caplog):
    row_of = ModelRunner.row_of

    def on_one_axis(self, branches, pack):
        return row_of(self, branches, pack)[0], torch.from_numpy(pack.depths)

    monkeypatch.setattr(ModelRunner, "row_of", on_one_axis)
    with caplog.at_level(logging.WARNING):
        runner = make_runner(tiny_vision.make_model("qwen2_5_vl"))
    assert not runner.packed and runner.vision and "on an image differ" in caplog.text


def test_a_text_model_refuses_images():
    with pytest.raises(SapwoodError, match="cannot read images: it has no vision encoder"):
        Scorer(make_runner(tiny.make_model()), 99).sums(mixed_trees(folder_of("idefics3"))[:1])
