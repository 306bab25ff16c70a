"""A frozen vision encoder's features on disk."""

import logging
import shutil

from torch import Tensor

from sapwood.errors import SapwoodError
from sapwood.runtime.tensor_cache import TensorCache

logger = logging.getLogger(__name__)


class FeatureCache(TensorCache):
    """A large data set's features can outgrow any disk, and checkpoints need room too.

    So a run stops adding to the cache once half of the space that was free at its start is gone.
    """

    def __init__(self, fingerprint: str) -> None:
        super().__init__(f"features/{fingerprint}")
        self._reserve, self._is_full = shutil.disk_usage(self.folder).free // 2, False

    def put(self, key: str, tensor: Tensor) -> None:
        if self._is_full:
            return
        try:
            self._is_full = shutil.disk_usage(self.folder).free - tensor.nbytes < self._reserve
            if not self._is_full:
                super().put(key, tensor)
        except (OSError, SapwoodError):
            self._is_full = True
        if self._is_full:
            logger.warning(
                "No more image features are cached, since %s is short of room or cannot be written, so other images "
                "are encoded at each use. Set SAPWOOD_CACHE to a larger disk.",
                self.folder,
            )
