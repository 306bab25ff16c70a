"""Makes the scorer that a run's settings ask for."""

from transformers import PreTrainedModel

from sapwood.config.root import Config
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer


def make_scorer(model: PreTrainedModel, config: Config) -> Scorer:
    train = config.train
    # Packs run under Sapwood's own attention, on one device.
    packing = train.packing and config.model.attention is None and config.model.device != "spread"
    return Scorer(make_runner(model, packing=packing), train.micro_batch_tokens, train.head_chunk_tokens)
