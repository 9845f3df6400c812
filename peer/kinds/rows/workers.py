"""Where the parts of a listing are worked on: in this machine's threads, or on a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from peer.base import limits, text
from peer.base.errors import InputError, PeerError, UnreachableError

if TYPE_CHECKING:
    from peer.data.shards import Map

_PACKAGE = "peermarket"
_MOST_THREADS = 8  # more would outrun a disk
_TASKS_A_THREAD = 4  # sent to a cluster ahead of their turn


@contextmanager
def threads(most: int = _MOST_THREADS) -> Iterator["Map"]:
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
def cluster(scheduler: str) -> Iterator["Map"]:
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
