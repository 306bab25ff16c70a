"""A model and its renderer, loaded for use with no gradient."""

from transformers import PreTrainedModel

from sapwood.config.data import DataSettings
from sapwood.config.model import ModelSettings
from sapwood.config.train import TrainSettings
from sapwood.data.rendering import Renderer
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer


def load_renderer(model: ModelSettings, data: DataSettings) -> Renderer:
    options, controls = data.template_options, data.allow_control_tokens
    return Renderer.load(model, template=data.template, options=options, allow_control_tokens=controls)


def make_scorer(model: PreTrainedModel, train: TrainSettings) -> Scorer:
    return Scorer(make_runner(model, packing=train.packing), train.micro_batch_tokens, train.head_chunk_tokens)
