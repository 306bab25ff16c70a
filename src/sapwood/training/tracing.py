"""A profiler's trace of one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from sapwood.errors import SapwoodError

TRACE = "trace.json.gz"


@contextmanager
def tracing(folder: Path) -> Iterator[None]:
    """Writes what runs within the block, on the host and on any GPU, in the format that Perfetto opens."""
    with profiler.profile(record_shapes=True) as profile:
        yield
    try:
        profile.export_chrome_trace(str(folder / TRACE))
    except OSError as error:
        raise SapwoodError(
            f"{folder / TRACE} cannot be written: {error.strerror}. Remove train.profile_step."
        ) from error
