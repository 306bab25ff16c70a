"""Makes the scorer that a run's settings ask for."""

from dataclasses import replace

from transformers import PreTrainedModel

from sapwood.config.root import Config
from sapwood.engine.check import make_runner
from sapwood.engine.scorer import Scorer
from sapwood.engine.team import Team
from sapwood.errors import SapwoodError


def make_scorer(model: PreTrainedModel, config: Config, team: Team = Team()) -> Scorer:
    train = config.train
    # Packs run under Sapwood's own attention, on one device.
    packing = train.packing and config.model.attention is None and config.model.device != "spread"
    # The self-check follows a gradient back to each token, so it needs them all in one process.
    runner = make_runner(model, packing=packing, team=replace(team, context=None))
    if team.context and not (runner.packed and runner.separate_head):
        raise SapwoodError("parallel.context needs the fast path, which this model is not on. Use parallel.shard.")
    return Scorer(replace(runner, team=team), train.micro_batch_tokens, train.head_chunk_tokens)
