"""The one exception that reaches users as a message in place of a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec


class SapwoodError(Exception):
    """A fault that the user can mend. The message names the file, row or key, the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or all of them when none is near."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, short enough to quote inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require(module: str, extra: str, needed_by: str) -> None:
    if find_spec(module) is None:
        raise SapwoodError(f'{needed_by} needs {module}. Install it with `pip install ".[{extra}]"` in a clone.')


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError" and "can't allocate memory" not in str(error):
            raise
        raise SapwoodError(
            "The device ran out of memory. Lower train.micro_batch_tokens or rollout.cache_tokens, or in training set "
            "train.activation_checkpointing=true; none of them changes what is learned."
        ) from error
