"""A few short replies from before and after training, for the report."""

from sapwood.config.root import Config
from sapwood.data.prepare import Prepared
from sapwood.engine.scorer import Scorer


def previews(config: Config, data: Prepared, policy: Scorer) -> list[dict[str, str]]:
    return []
