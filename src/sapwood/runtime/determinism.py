"""The switch for kernels that give the same bits on every run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from sapwood.errors import SapwoodError

NO_SUCH_KERNEL = " does not have a deterministic implementation"  # torch's words, after the operator's name


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Under it, FlashAttention's backward pass and the sums of scattered gradients add in a fixed order."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, as it starts
    switches: Any = torch.utils.deterministic
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    filled = switches.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    switches.fill_uninitialized_memory = False  # nothing reads it, and filling would commit the whole KV cache
    try:
        yield
    except RuntimeError as error:
        operator, found, _ = str(error).partition(NO_SUCH_KERNEL)
        if not found:
            raise
        raise SapwoodError(
            f"This run needs {operator}, of which torch has no deterministic kernel. Remove train.deterministic."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        switches.fill_uninitialized_memory = filled
