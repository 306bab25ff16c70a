"""Prepares the data that a run's settings ask for."""

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared, prepare
from sapwood.errors import SapwoodError


def prepare_data(config: Config, *, allow_empty: bool = False) -> Prepared:
    """`allow_empty` is for commands that look at the rows, and train nothing."""
    data = prepare(
        config.data,
        config.model,
        config.kind,
        config.train.seed,
        reserve=config.rollout.max_new_tokens,
        allow_empty=allow_empty,
        whole_chats=config.method is not None and config.method.is_classifier,
        latent=config.latent,
    )
    train = data.train
    if config.model.train_vision and not allow_empty and not train.table.index["images"][train.units].any():
        raise SapwoodError(
            "model.train_vision has nothing to learn from, because no training row shows the model an image. "
            "Remove it, or name the images' column with data.columns.images."
        )
    return data
