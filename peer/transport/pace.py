"""Waiting for as long as data keeps coming, and no longer.

gRPC hands over only whole messages, so each gets the caller's timeout plus the time that its bytes
may take. A connection that carries nothing at all fails its keepalive sooner.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from peer.base import limits

# A fifth of the slowest link that is supported, since several sellers may share it.
SLOWEST_BYTES_PER_SECOND = 10_000
_FORGIVEN_CUTS, _AT_ONCE_SECONDS = 3, 0.5
_NOTICED_WITHIN_SECONDS = limits.KEEPALIVE_SECONDS + limits.KEEPALIVE_TIMEOUT_SECONDS


def seconds_for(size: int) -> float:
    return size / SLOWEST_BYTES_PER_SECOND


class Pace:
    """The progress of one download of at most `size` bytes, over any number of connections."""

    def __init__(self, timeout: float, size: int) -> None:
        self._timeout, self._size = timeout, size
        self._started = time.monotonic()
        self._received = self._cuts = 0
        self._cut_at: float | None = None

    @property
    def patience(self) -> float:
        """The seconds to wait for each further message."""
        return self._timeout + seconds_for(min(self._size, limits.MAX_CHUNK_BYTES))

    def advance(self, size: int) -> None:
        self._received += size
        self._cut_at = None

    def is_worth_resuming(self) -> bool:
        """After a failed connection: it is tried again until a timeout passes with nothing new."""
        if self._cut_at is None:
            self._cut_at, self._cuts = time.monotonic(), self._cuts + 1
        # Where the very first call fails at once, the peer is stopped rather than the link cut.
        had_begun = self._received or self._cut_at - self._started > _AT_ONCE_SECONDS
        wait = self._timeout if had_begun else min(self._timeout, _AT_ONCE_SECONDS)
        return time.monotonic() - self._cut_at < wait and not self.is_late

    @property
    def is_late(self) -> bool:
        """Padding earns no time, so `size` bounds the whole wait."""
        forgiven = min(self._cuts, _FORGIVEN_CUTS) * (_NOTICED_WITHIN_SECONDS + self._timeout)
        earned = seconds_for(min(self._received, self._size))
        return time.monotonic() - self._started > self._timeout + earned + forgiven


class Watchdog:
    """Calls `give_up` if any one wait lasts too long. With no timeout, it does nothing."""

    def __init__(self, timeout: float | None, give_up: Callable[[], object]) -> None:
        self._give_up = give_up
        self._waiting_since: float | None = None
        self._closed = threading.Event()
        self.has_fired = False
        if timeout is not None:
            threading.Thread(target=self._watch, args=(timeout,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    def _watch(self, timeout: float) -> None:
        left = timeout
        while not self._closed.wait(left):
            since = self._waiting_since
            left = timeout if since is None else since + timeout - time.monotonic()
            if left <= 0:
                self.has_fired = True
                self._give_up()
                return
