"""Fills a source's store, in one process or several, or finds it in the cache."""

import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import chain, groupby, islice
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import FileLock

from sapwood.data.encoding import Job
from sapwood.data.readers.rows import RawRow
from sapwood.data.readers.sources import Rows
from sapwood.data.store import Chunk, Store, write_store
from sapwood.data.summary import Summary
from sapwood.data.vision.finding import are_unchanged
from sapwood.errors import SapwoodError
from sapwood.runtime.cache_limit import Claim
from sapwood.runtime.files import atomic, cache_folder, can_cache, warn_not_cached
from sapwood.runtime.hashing import digest

logger = logging.getLogger(__name__)

BATCH = 256
_QUIET_SECONDS = 15
_worker_job: Job
_claims = WeakKeyDictionary[Store, Claim]()  # an entry is in use for as long as its store is


def open_store(rows: Rows, job: Job, *, workers: int, cached: bool) -> Store:
    if cached:
        claim = Claim(folder := cache_folder("trees") / _key(rows, job))
        if (store := _in_cache(folder, claim, rows, job, workers)) is not None:
            _claims[store] = claim
            return store
    # The mapping outlives the folder's name.
    with tempfile.TemporaryDirectory(prefix="sapwood-", ignore_cleanup_errors=True) as scratch:
        return _build(Path(scratch) / "trees", rows, job, workers)


def _in_cache(folder: Path, claim: Claim, rows: Rows, job: Job, workers: int) -> Store | None:
    """None if the cache has no whole entry, and takes no new one."""
    if (store := _open(folder, job)) is not None or not can_cache(folder.parent):
        return store
    try:
        # Processes that start together wait for the first, and then find its work.
        with FileLock(folder.with_suffix(".lock")):
            if (store := _open(folder, job)) is not None:
                return store
            for stale in [*folder.parent.glob(folder.name), *folder.parent.glob(f".{folder.name}.*.partial")]:
                shutil.rmtree(stale)
            store = _build(folder, rows, job, workers)
            claim.make_room(0)  # its size is known only now
            return store
    except OSError as error:  # the lock or the entry is another user's
        warn_not_cached(error)
        return None


def _open(folder: Path, job: Job) -> Store | None:
    try:
        store = Store(folder)
    except (OSError, ValueError):
        return None
    # The key covers the rows, but which image files they name is known only once they have been read.
    files, folders = store.summary.image_files, tuple(store.summary.image_folders)
    return store if not files or (folders == job.finder.folders and are_unchanged(files)) else None


@cache
def _code_key() -> str:
    """The code is part of the key, so that an older entry never hides a change to how rows are read."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _key(rows: Rows, job: Job) -> str:
    options = (job.kind, job.max_length, job.reserve, job.truncation, job.skip_malformed, job.finder.allow_urls)
    renderer = (job.renderer.fingerprint, job.renderer.has_chat_template)
    return digest(_code_key(), rows.content_key, repr((renderer, job.reading, options, job.for_episodes)))


def _build(folder: Path, rows: Rows, job: Job, workers: int) -> Store:
    with atomic(folder) as draft:
        write_store(draft, _with_progress(_chunks(rows, job, workers), rows.name))
    return Store(folder)


def _with_progress(chunks: Iterator[Chunk], name: str) -> Iterator[Chunk]:
    done, last_said = 0, time.monotonic()
    for chunk in chunks:
        done += len(chunk.rows)
        if time.monotonic() - last_said > _QUIET_SECONDS:
            logger.info("Rendering %s: %s rows so far", name, f"{done:,}")
            last_said = time.monotonic()
        yield chunk


def _chunks(rows: Rows, job: Job, workers: int) -> Iterator[Chunk]:
    # The examples of one input row stay in one batch.
    remaining = (list(parts) for _, parts in groupby(rows, lambda row: (row.file, row.number)))
    batches = iter(lambda: list(chain.from_iterable(islice(remaining, BATCH))), [])
    head = list(islice(batches, 2))
    if workers == 1 or len(head) < 2:
        yield from map(job, chain(head, batches))
    else:
        yield from _in_parallel(job, chain(head, batches), workers)
    yield Chunk.of([], Summary(file_warnings=list(rows.warnings)))


def _in_parallel(job: Job, batches: Iterable[list[RawRow]], workers: int) -> Iterator[Chunk]:
    """Chunks in order, with only a few batches in flight, so that memory does not grow with the file."""
    # A forked worker need not import transformers again, nor run the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(job,))
    pending: deque[Future[Chunk]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_work, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise SapwoodError("A worker died while rendering rows, perhaps out of memory. Lower data.workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(job: Job) -> None:
    global _worker_job
    _worker_job = job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork


def _work(batch: list[RawRow]) -> Chunk:
    return _worker_job(batch)
