"""The Python entry point."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.load import read_file
from sapwood.config.root import Config

if TYPE_CHECKING:
    from sapwood.training.run import Run


def train(config: Config | Mapping[str, Any] | str | os.PathLike[str]) -> "Run":
    """Trains as `sapwood train` does, from a `Config`, a dict or the path of a YAML file.

    A mistake in the settings, the data or a reward raises `SapwoodError`.
    """
    if isinstance(config, str | os.PathLike):
        config = read_file(Path(config))
    if not isinstance(config, Config):
        config = Config(**config)
    # torch takes seconds to import, so the settings are checked first.
    from sapwood.report.terminal import terminal
    from sapwood.training.run import run

    with terminal() as listener:
        return run(config, listener)
