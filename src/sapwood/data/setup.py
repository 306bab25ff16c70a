"""Prepares the data that a run's settings ask for."""

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared, prepare


def prepare_data(config: Config, *, allow_empty: bool = False) -> Prepared:
    return prepare(
        config.data,
        config.model,
        config.kind,
        config.train.seed,
        reserve=config.rollout.max_new_tokens,
        allow_empty=allow_empty,
        whole_chats=config.method is not None and config.method.is_classifier,
        latent=config.latent,
    )
