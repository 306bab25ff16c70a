"""Whole runs: the stages in turn, what each checks, the teacher's cache, and resuming."""

import gc
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel

import sapwood
from sapwood.config.data import ImageBudget
from sapwood.config.root import Config
from sapwood.engine import scorer
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.models.load import load
from sapwood.runtime.device import place
from sapwood.trees.visibility import MARKUP, Rules
from tests.support import latent, steps, tiny_vision
from tests.support.latent import layer, one_in_three


@pytest.fixture
def run(tmp_path):
    return lambda name, *layers: sapwood.train(steps.settings(*layers, {"output": tmp_path / name}))


@pytest.mark.parametrize(("family", "adapter"), [("idefics3", "lora"), ("qwen2_5_vl", None)])
def test_the_three_stages_and_vlpo_run_in_turn(run, tmp_path, family, adapter):
    base = tiny_vision.save_model(tmp_path / "base", family)
    evals = {"data": {"eval": [latent.row(0), latent.row(1)]}, "train": {"steps": 4}, "log": {"samples": 0}}
    first = run("1", layer(1, base), {"adapter": adapter})
    second = run("2", layer(2, first.output, hide_question_images=True), evals)
    third = run("3", layer(3, first.output, teacher=second.output, edge_mask_schedule="linear"), evals)
    rollout = {"max_new_tokens": 8, "group_size": 6, "latent_slots": 2, "latent_shift": adapter is None}
    last = run(
        "4",
        {"method": "vlpo", "model": third.output, "data": latent.questions(3), "reward": one_in_three},
        {"rollout": rollout},
    )
    for each in (second, third):
        before, after = (line for line in each.metrics if "eval_loss" in line)
        assert after["eval_text_loss"] < before["eval_text_loss"]
    assert after["eval_alignment_loss"] < before["eval_alignment_loss"]
    assert [line["edge_mask"] for line in third.metrics if "loss" in line] == pytest.approx([0.7, 0.525, 0.35, 0.175])
    assert last.metrics[0]["grad_norm"] > 0 and last.metrics[0]["sampler_gap"] < 1e-4
    records = [LatentRecord.load(str(each.output)) for each in (first, second, third, last)]
    assert [(record.stage, record.slots) for record in records] == [(1, None), (2, 3), (3, 3), (3, 2)]
    assert records[1].rules == Rules(hide_question_images=True, hide_auxiliary_images=True)
    size = len(tiny_vision.make_tokenizer(family))
    ids = AutoTokenizer.from_pretrained(last.output / "model").convert_tokens_to_ids(list(MARKUP))
    assert ids == list(range(size, size + 5))
    if adapter is None:
        assert AutoModelForImageTextToText.from_pretrained(last.output / "model").lm_head.out_features == size + 5


@pytest.mark.parametrize(("tied", "spare"), [(False, 0), (True, 0), (False, 20)])
def test_new_markup_can_be_ranked_first_and_loads_alike_every_time(tmp_path, tied, spare):
    size = len(tiny_vision.make_tokenizer("idefics3"))
    base = tiny_vision.save_model(tmp_path, "idefics3", tied=tied, vocab_size=size + spare)
    padded = AutoModelForImageTextToText.from_pretrained(base)
    padded.lm_head.weight.data[size:] = 0
    padded.save_pretrained(base)
    model = Config(**layer(1, {"name": base, "special_tokens": ["<mine>"]})).model
    first, second = (load(model, place(model)).model.lm_head.weight for _ in range(2))
    assert torch.equal(first, second)
    assert (first[size : size + 5] @ first.T).argmax(1).tolist() == list(range(size, size + 5))
    torch.testing.assert_close(first[size + 5], first[:size].mean(0) * (not spare))


def test_scoring_at_another_stage_is_named(staged, caplog):
    sapwood.score(layer(1, staged(3)))
    assert "is of stage 3, and is scored as stage 1" in caplog.text


def test_a_model_records_whether_it_read_the_observation_tags(run, staged, caplog):
    tagged = run("1", layer(1, staged(1), observation_tags=True)).output
    with pytest.raises(SapwoodError, match=r"trained with method\.observation_tags=true"):
        sapwood.score(layer(1, tagged))
    assert sapwood.score(layer(1, tagged, observation_tags=True)) != sapwood.score(
        layer(1, tagged, observation_tags=False)
    )
    run("2", layer(2, tagged))
    assert "observation_tags=true, and reads these rows the other way" in caplog.text


def test_a_setting_is_refused_where_it_cannot_be_honoured(staged):
    with pytest.raises(SapwoodError, match=r"Name that run as method\.teacher"):
        sapwood.train(layer(3, staged(1)))
    with pytest.raises(SapwoodError, match=r"Remove rollout\.latent_shift"):
        Config(method="grpo", model="m", data="d", reward="number", rollout={"latent_shift": True})
    unsaid = {"method": {"name": "latent_sft", "stage": 3}, "data": [latent.row(0)]}
    with pytest.raises(SapwoodError, match=r"trained with method\.slots=3, which is not the default"):
        sapwood.score(unsaid | {"model": staged(3)})
    with pytest.raises(SapwoodError, match=r"trained with method\.hide_question_images=true"):
        sapwood.score(layer(2, staged(2, hide_question_images=True)))
    with pytest.raises(SapwoodError, match="on the plain path"):
        sapwood.score(layer(3, staged(3)) | {"train": {"packing": False}})


def test_teacher_states_are_cached_by_content(run, staged, cache, tmp_path, monkeypatch):
    ran, run_latent = [], scorer.run_latent
    monkeypatch.setattr(scorer, "run_latent", lambda runner, rows, *a: ran.extend(rows) or run_latent(runner, rows, *a))

    def rows_run(*layers, **options):
        ran.clear()
        run("cache", layer(2, staged(1), **options), {"train": {"cache_only": True}}, *layers)
        return len(ran)

    assert rows_run() == 4 and not (tmp_path / "cache" / "model").exists()
    assert rows_run(teacher=shutil.copytree(staged(1), tmp_path / "copy"), slots=5, hide_question_images=True) == 0
    damaged = next(cache.glob("teacher/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    assert rows_run() == 1
    assert rows_run(alignment_layers="last") == 4
    assert rows_run(teacher_image_tokens=tiny_vision.TILE_TOKENS) == 4
    assert rows_run({"model": {"precision": "bf16"}}) == 4


def test_a_cached_teacher_leaves_memory_and_a_lost_state_is_an_error(staged, cache):
    def models():
        gc.collect()
        return sum(isinstance(each, PreTrainedModel) for each in gc.get_objects() if isinstance(each, torch.nn.Module))

    before, plain = models(), steps.build(layer(2, staged(1), alignment_weight=0))
    one = models() - before
    del plain
    examples = list(steps.prepare_data(Config(**steps.settings(layer(2, staged(1))))).train)
    method = steps.build(layer(2, staged(1)), examples=examples)
    assert models() - before == one
    shutil.rmtree(cache / "teacher")
    with pytest.raises(SapwoodError, match="have gone from the cache"):
        method.plan_step(examples, 1)


def test_a_resumed_run_ends_as_an_unbroken_one(run, staged, tmp_path):
    copy = shutil.copytree(staged(2), tmp_path / "teacher")
    common = layer(3, staged(1), teacher=copy, edge_mask_ratio=0.9), {"train": {"schedule": "constant"}}
    whole = run("whole", *common, {"train": {"steps": 3}})
    run("broken", *common)
    resumed = run("broken", *common, {"train": {"steps": 3}, "method": {"online_teacher": True}})
    torch.testing.assert_close(*(load_file(each.output / "model/model.safetensors") for each in (whole, resumed)))
    shutil.copy(f"{staged(3)}/model.safetensors", copy)
    with pytest.raises(SapwoodError, match="weights of the teacher"):
        run("broken", *common, {"train": {"steps": 4}})


def test_each_stage_checks_what_it_starts_from_and_learns_from(staged, tmp_path, caplog):
    base = tiny_vision.save_model(tmp_path / "base", "idefics3")
    wider = tiny_vision.save_model(tmp_path / "wider", "idefics3", markup=True, hidden_size=64)
    vlpo = {"method": "vlpo", "data": latent.questions(2), "reward": one_in_three}
    for settings, message in [
        (layer(1, staged(2)), "Stage 1 starts from a model with no latents, and .* is a result of stage 2"),
        (layer(2, base), "Stage 2 starts from .* stage 1, and .* has no latent tokens. Set model"),
        (layer(3, staged(2), teacher=staged(2)), "Stage 3 starts from .* stage 1, and .* is a result of stage 2"),
        (layer(2, staged(2)), "Stage 2 learns from .* stage 1, and .* stage 2. Set method.teacher"),
        (layer(3, staged(1), teacher=staged(1)), "Stage 3 learns from .* stage 2, and .* stage 1. Set method.teacher"),
        (layer(3, staged(1), teacher=staged(2), slots=4), "Set method.slots=3"),
        (layer(2, staged(1), teacher=wider), "width 64, and the model is .* width 32"),
        (layer(2, staged(1)) | {"train": {"packing": False}}, "on the plain path"),
        (layer(2, staged(1), require_observation=False) | {"data": [latent.row(0, steps=0)]}, "no latents to learn"),
        (vlpo | {"model": base}, "vlpo starts from .* stage 3, and .* has no latent tokens"),
        (vlpo | {"model": staged(1)}, "vlpo starts from .* stage 3, and .* is a result of stage 1"),
        (vlpo | {"model": wider}, "Set rollout.latent_slots"),
    ]:
        with pytest.raises(SapwoodError, match=message):
            steps.build(settings)
    assert "does not record its stage, so it is taken to be a result of stage 3" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "method.stage"),
        ({"stage": 4}, "method.stage"),
        ({"stage": 1, "slots": 4}, "slots would have no effect"),
        ({"stage": 1, "teacher": "x"}, "teacher would have no effect"),
        ({"stage": 2, "edge_mask_ratio": 0.5}, "it is for stage 3"),
        ({"stage": 2, "alignment_weight": 0, "teacher": "x"}, "alignment_weight is 0"),
        ({"stage": 2, "observations_only": True, "observation_weight": 3}, "observation_weight would have no effect"),
        ({"stage": 2, "hide_slots": True}, "hides from the aligned tokens"),
        ({"stage": 2, "observations_see": "own_image"}, "hides from the aligned tokens"),
        ({"stage": 2, "balancing_weight": 0.1}, "balancing_weight would have no effect"),
        ({"stage": 1, "as_released": True}, "as_released would have no effect"),
        ({"stage": 2, "as_released": True, "alignment_at": "end"}, "leaves alignment_at unset"),
        ({"stage": 3, "as_released": True, "alignment_weight": 0}, "as_released would have no effect"),
        ({"stage": 3, "teacher": "x", "observations_see": "own_slots"}, "it is for stage 2"),
        ({"stage": 3, "teacher": "x", "edge_mask_start": 0.5}, "edge_mask_schedule is not set"),
        ({"stage": 3, "teacher": "x", "edge_mask_schedule": "cosine", "edge_mask_ratio": 0.5}, "sets the share"),
    ],
)
def test_a_setting_that_its_stage_ignores_is_refused(options, message):
    with pytest.raises(SapwoodError, match=message):
        Config(method={"name": "latent_sft", **options}, model="m", data="d")


def test_image_budgets_have_each_stages_defaults():
    def budgets(stage, given, **options):
        method = {"name": "latent_sft", "stage": stage, **({"teacher": "x"} if stage > 1 else {}), **options}
        config = Config(method=method, model="m", data={"train": "d", "image_tokens": given})
        return config.latent.image_budgets(config.data.image_tokens)

    def budget(total, each, first=None):
        return ImageBudget(total=total, each=each, first=first)

    assert budgets(1, {}) == (budget(2000, 1280), None)
    assert budgets(2, {}) == (budget(1500, 1280), budget(2000, 1280))
    assert budgets(2, {"first": 1280}) == (budget(800, 800, 1280),) * 2
    assert budgets(3, {}) == (budget(2000, 2000), budget(1000, 500))
    assert budgets(3, 64, teacher_image_tokens={"total": 99}) == (budget(2000, 64), budget(99, 64))
    with pytest.raises(SapwoodError, match=r"would ignore data\.image_tokens\.first"):
        budgets(3, {"first": 1280})
