"""The self-check's branch with an image, and what the model's own forward pass makes of it."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from sapwood.engine.runner import Runner
from sapwood.engine.vision import Vision
from sapwood.models.sample_image import SampleImage
from sapwood.trees.tree import Branch


class ImageProbe:
    def __init__(self, config: PreTrainedConfig, text: Branch) -> None:
        self._sample = SampleImage.of(config)
        self._arguments = self._sample.among(torch.from_numpy(text.ids).long())

    @torch.no_grad()
    def states(self, runner: Runner) -> Tensor:
        """[tokens, width], as `runner` gives them."""
        branch = Branch.reply(self._arguments["input_ids"][0].numpy(), [], (self._sample.image,))
        states = replace(runner, vision=Vision(runner.model, self._sample))([branch])
        return states.values[states.paths[0]]

    @torch.no_grad()
    def own_states(self, runner: Runner) -> Tensor:
        """The same from ids and pixels, with the model left to merge them and to work out its positions."""
        model = runner.model
        module = model.base_model if runner.separate_head else model
        output = module(**{name: each.to(model.device) for name, each in self._arguments.items()}, use_cache=False)
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None  # it would shift the positions of a later call
        return runner.states_of(output)[0]
