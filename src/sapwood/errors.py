"""The one exception that reaches users as a message in place of a traceback."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path


class SapwoodError(Exception):
    """A fault that the user can mend. The message names the file, row or key, the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or all of them when none is near."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def first_few(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, short enough to quote inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require(module: str, extra: str, needed_by: str) -> None:
    if find_spec(module) is None:
        raise SapwoodError(f"{needed_by} needs {module}. {install_hint(extra)}")


def install_hint(extra: str) -> str:
    """A sentence with the command that adds an extra. Sapwood is on no index, so it names where it came from."""
    from importlib import metadata  # `sapwood --help` does not wait for these
    from urllib.request import url2pathname

    try:
        installed = metadata.distribution("sapwood")
    except metadata.PackageNotFoundError:
        return f'Install it with `pip install ".[{extra}]"` in a clone.'
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url, repository = origin.get("url", ""), origin.get("vcs_info")
    if repository:
        url = url.replace("file:///", "file://localhost/")  # older pips refuse an address with no host here
        target = f'"sapwood[{extra}] @ {repository["vcs"]}+{url}@{repository["commit_id"]}"'
    elif url.startswith("file://") and (path := Path(url2pathname(url.removeprefix("file://")))).exists():
        target = ("-e " if origin.get("dir_info", {}).get("editable") else "") + f'"{path}[{extra}]"'
    else:  # the wheel or the clone is gone, so the extra's own packages are named
        needs = [line.partition(";") for line in installed.requires or ()]
        target = " ".join(f'"{name.strip()}"' for name, _, marker in needs if extra in re.findall(r"[\w-]+", marker))
    return f"Install it with `pip install {target}`."


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's caching allocator has a class for it. CUDA's context, graphs and cuBLAS allocate outside that."""
    words = "can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return "MemoryError" in type(error).__name__ or any(each in str(error) for each in words)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SapwoodError(
            "The device ran out of memory. Lower train.micro_batch_tokens or rollout.cache_tokens, or in training set "
            "train.activation_checkpointing=true or raise parallel.shard; none of them changes what is learned. If the "
            "weights do not fit, start a new run with adapter=lora, and then with model.quantization=nf4 as well."
        ) from error
