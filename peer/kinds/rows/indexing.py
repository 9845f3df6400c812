"""The two passes over a row listing's true rows, part by part.

What a worker runs is deterministic: the pilot sample is picked, and all noise is drawn, by the
seller's own process.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import limits, progress, text
from peer.base.errors import InputError, PeerError, UnreachableError
from peer.data.rows import Part, RowFile, open_rows
from peer.data.shards import Map, open_shards
from peer.home.settings import SellerSettings
from peer.privacy.frame import Frame
from peer.privacy.sums import BLOCK_ROWS, Sums, sum_rows

_PACKAGE = "peermarket"
_MOST_THREADS = 8  # more would outrun a disk
_TASKS_A_THREAD = 4  # sent to a cluster ahead of their turn

Vectors = NDArray[np.float32]
Integers = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_SCAN_VALUES = 2**20
# A row's direction is told by some of its features, rounded far more coarsely than float32 is.
_DIRECTION_FEATURES, _FEWEST_FEATURES, _DIRECTION_STEPS = 32, 6, 1_021
# Over all threads, each of which holds a few batches and Gram matrices.
_FEATURES_AT_ONCE = 2**12


@contextmanager
def _threads(most: int = _MOST_THREADS) -> Iterator[Map]:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    count = min(cores, most, _MOST_THREADS)
    if count <= 1:
        yield map
        return
    from threadpoolctl import threadpool_limits

    with threadpool_limits(cores // count, "blas"), ThreadPoolExecutor(count) as pool:
        yield partial(_in_order, pool.submit, count + 1)


@contextmanager
def _cluster(scheduler: str) -> Iterator[Map]:
    """Use a cluster that is already running. It is left as it was found."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError(f"`scheduler` needs Dask; run: pip install '{_PACKAGE}[dask]'") from None
    try:
        connect: Any = Client  # Dask's own annotations are partial
        client = connect(scheduler, timeout=limits.TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UnreachableError(
            f"no Dask scheduler answers at {scheduler} ({text.plain(str(error))}); "
            "check `scheduler` and Dask's TLS settings"
        ) from None

    def run(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        submit = partial(client.submit, _returning_errors, pure=False)
        try:
            ahead = _TASKS_A_THREAD * _ready_threads(client, scheduler)
            for outcome in _in_order(submit, ahead, work, items):
                if isinstance(outcome, PeerError):
                    raise outcome
                yield outcome
        except (KilledWorker, CancelledError, OSError) as error:
            raise UnreachableError(
                f"the Dask cluster at {scheduler} failed ({type(error).__name__}), and nothing "
                "was drawn; see its logs, and publish again"
            ) from None

    with client:
        yield run


def _ready_threads(client: Any, scheduler: str) -> int:
    """Privacy rests on how rows are clipped, so every worker must run the same code."""
    try:
        client.wait_for_workers(1, timeout=limits.TIMEOUT_SECONDS)
    except TimeoutError:
        raise UnreachableError(
            f"the Dask cluster at {scheduler} has no workers; start some"
        ) from None
    wanted = version(_PACKAGE)
    for worker, found in client.run(version, _PACKAGE, on_error="return").items():
        if found != wanted:
            has = f"has {_PACKAGE} {found}" if isinstance(found, str) else f"lacks {_PACKAGE}"
            raise InputError(f"the Dask worker {worker} {has}; install {wanted} there")
    return max(1, sum(client.nthreads().values()))


def _returning_errors(work: Callable[[Any], Any], item: Any) -> Any:
    """Dask would write a raised error, with the true values that it quotes, to its logs."""
    try:
        return work(item)
    except PeerError as error:
        return type(error)(f"{error} (found by a Dask worker)")


def _in_order(
    submit: Callable[..., Any], ahead: int, work: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    """Like an executor's `map`, but only so many items and results are in memory at once."""
    pending: deque[Any] = deque()
    for item in items:
        pending.append(submit(work, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def open_listing(settings: SellerSettings) -> RowFile:
    if not settings.data.is_dir():
        return open_rows(settings, settings.target, person=settings.person)
    with _cluster(settings.scheduler) if settings.scheduler else _threads() as run:
        return open_shards(settings, settings.target, settings.person, run)


def scan(file: RowFile, picked: Integers, scheduler: str | None) -> tuple[Hashes, Vectors]:
    """Check every row. Return the hashes of all, and the `picked` ones, whose numbers rise."""
    hashes = np.empty((file.rows, 2), np.uint64)
    pilot = np.empty((len(picked), file.dimension), np.float32)

    def within(rows: slice) -> slice:
        return slice(*np.searchsorted(picked, [rows.start, rows.stop]))

    parts = file.parts(_SCAN_VALUES // file.dimension)
    tasks = ((part, picked[within(part.rows)]) for part in parts)
    with progress.bar("Checking rows", file.rows) as advance, _workers(file, scheduler) as run:
        for rows, hashed, kept in run(_scan_part, tasks):
            hashes[rows], pilot[within(rows)] = hashed, kept
            advance(len(hashed))
    return hashes[hashes != 0], pilot


def sum_all(
    file: RowFile,
    frame: Frame,
    y: NDArray[Any] | None,
    classes: int,
    counts: Integers | None,
    scheduler: str | None,
) -> Sums:
    """The true sums within a frame. With `counts`, each row is summed that many times."""
    tasks = (
        (part, *(None if column is None else column[part.rows] for column in (y, counts)))
        for part in file.parts(BLOCK_ROWS)
    )
    total = _nothing(frame, classes)
    with progress.bar("Indexing rows", file.rows) as advance, _workers(file, scheduler) as run:
        for rows, sums in run(partial(_sum_part, frame, classes), tasks):
            total += sums
            advance(rows.stop - rows.start)
    return total


def _workers(file: RowFile, scheduler: str | None) -> AbstractContextManager[Map]:
    if scheduler:
        return _cluster(scheduler)
    return _threads(min(_FEATURES_AT_ONCE // file.dimension, file.rows // BLOCK_ROWS))


def _scan_part(task: tuple[Part, Integers]) -> tuple[slice, Hashes, Vectors]:
    part, picked = task
    hashes, kept, start = [], [], part.rows.start
    for x in part.vectors():
        hashes.append(np.column_stack([_hash_rows(x), _hash_directions(x)]))
        kept.append(x[picked[(picked >= start) & (picked < start + len(x))] - start])
        start += len(x)
    return part.rows, np.concatenate(hashes), np.concatenate(kept)


def _sum_part(
    frame: Frame, classes: int, task: tuple[Part, NDArray[Any] | None, Integers | None]
) -> tuple[slice, Sums]:
    part, y, counts = task
    total, start = _nothing(frame, classes), 0
    for x in part.vectors():
        rows, start = slice(start, start + len(x)), start + len(x)
        labels = None if y is None else y[rows]
        if counts is None:
            total += sum_rows(frame, x, labels, classes)
            continue
        repeated = np.repeat(np.arange(len(x)), counts[rows])
        for taken in np.split(repeated, range(BLOCK_ROWS, len(repeated), BLOCK_ROWS)):
            total += sum_rows(frame, x[taken], None if labels is None else labels[taken], classes)
    return part.rows, total


def _nothing(frame: Frame, classes: int) -> Sums:
    return sum_rows(frame, np.empty((0, len(frame.centre))), None, classes)


def _hash_directions(x: Vectors) -> Hashes:
    """Hashes that a change of length leaves alone, or 0 for a row too plain to be known so."""
    some = x[:, :: -(-x.shape[1] // _DIRECTION_FEATURES)]
    largest = np.maximum(np.abs(some).max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    steps = np.rint(some / largest * _DIRECTION_STEPS) + np.float32(0)  # the sum turns -0 into 0
    is_telling = np.count_nonzero(steps % _DIRECTION_STEPS, axis=1) >= _FEWEST_FEATURES
    return np.where(is_telling, _hash_rows(np.ascontiguousarray(steps)), 0).astype(np.uint64)


def _hash_rows(x: Vectors) -> Hashes:
    words = x.view(np.uint32).astype(np.uint64) if x.shape[1] % 2 else x.view(np.uint64)
    # Powers of one odd number: unlike a generator's stream, these never change with NumPy.
    factors = np.cumprod(np.full(words.shape[1], 0x9E3779B97F4A7C15, np.uint64))
    hashes: Hashes = np.einsum("ij,j->i", words, factors)
    return hashes
