"""Tensors on disk, keyed by content."""

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from sapwood.runtime.files import atomic, cache_folder, digest

CHECKSUM_BYTES = 32


class TensorCache:
    """A file for each tensor, which starts with its own checksum, so that a damaged one is only a miss."""

    def __init__(self, kind: str) -> None:
        self.folder = cache_folder(kind)

    def get(self, key: str) -> Tensor | None:
        try:
            content = (self.folder / digest(key)).read_bytes()
            checksum, body = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
            return load(body)["tensor"] if checksum == digest(key, body).encode() else None
        except (OSError, SafetensorError):
            return None

    def put(self, key: str, tensor: Tensor) -> None:
        body = save({"tensor": tensor.cpu().contiguous()})
        with atomic(self.folder / digest(key)) as draft:
            draft.write_bytes(digest(key, body).encode() + body)
