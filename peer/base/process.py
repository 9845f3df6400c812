"""Settings of the whole process: its BLAS threads, its heap and its signals."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_M_ARENA_MAX = -8  # of glibc's mallopt(3)

# A library may turn the KeyboardInterrupt into another error, as when it is being imported.
interrupted = threading.Event()

_lock = threading.Lock()
_limit = ExitStack()
_holders = 0  # the limit is the whole process's, so the last to leave lifts it


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For a purchase, whose matrices are small and whose sellers have a thread each.

    More would spin against each other, and take several times as long on a busy machine. A number
    that the user chose in OPENBLAS_NUM_THREADS stands.
    """
    global _holders
    with _lock:
        if not _holders and "OPENBLAS_NUM_THREADS" not in os.environ:
            from threadpoolctl import threadpool_limits

            _limit.enter_context(threadpool_limits(1, "blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


def clean_up_on_signals() -> None:
    """Stop as for Ctrl-C, so that temporary files and child processes go too."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a background job ignores SIGINT
        signal.signal(number, interrupt)


def interrupt(_number: int, _frame: object) -> None:
    interrupted.set()
    raise KeyboardInterrupt


def share_one_heap() -> None:
    """Or each thread would keep the memory of the largest work that it ever did."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
