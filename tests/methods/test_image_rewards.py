"""A reward model that was trained on images rewards completions to prompts with images."""

import pytest
import torch

import sapwood
from sapwood.config.model import ModelSettings
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer
from sapwood.models.load import load_classifier
from sapwood.rewards.model import RewardModelFunction
from sapwood.runtime.device import place
from tests.support import pictures
from tests.support.image_rows import answer, question, settings_for
from tests.support.tiny_vision import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_its_scores_are_those_of_the_models_own_forward_pass(family, tmp_path):
    quick = {"train": {"steps": 1, "learning_rate": 1e-2, "checkpoint_every": None}, "log": {"samples": 0}}
    judge = str(sapwood.train(settings_for(family, "reward", "pairs", quick, {"output": tmp_path / "judge"})).output)
    settings = ModelSettings(name=judge, precision="fp32")
    ours, twin = (load_classifier(settings, place(settings)) for _ in range(2))
    prompts = [question(number) for number in (0, 0, 1, 2)]
    prompts.append([*question(3), *answer("A cat"), *question(0)])
    completions = [answer(text) for text in ("A cat", "No", "A cat", "A cat", "Yes")]
    expected = []
    for prompt, completion in zip(prompts, completions, strict=True):
        parts = [part for turn in prompt if isinstance(turn["content"], list) for part in turn["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        inputs = pictures.stock(tmp_path / "judge/model", prompt + completion, images or None)
        with torch.no_grad():
            expected.append(twin(**inputs).logits.item())
    function = RewardModelFunction(judge, lambda name: Scorer(make_runner(ours), 999))
    assert function(prompts, completions, [None] * 5) == pytest.approx(expected, abs=1e-4)
    assert abs(expected[0] - expected[2]) > 1e-3  # which differ only in their image

    if family == FAMILIES[0]:
        run = sapwood.train(
            settings_for(family, "grpo", "prompts", quick, {"output": tmp_path / "rl"}) | {"reward": judge}
        )
        assert run.metrics[0]["reward_spread"] > 0
