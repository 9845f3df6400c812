"""Each caller's share of a server, so that one peer cannot starve the others."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

from peer.base import limits
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2 as pb


@dataclass
class _Share:
    calls: int = 0
    streams: int = 0
    tokens: float = limits.MAX_CALLS_PER_SECOND
    refilled_at: float = field(default_factory=time.monotonic)
    turns: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(limits.MAX_LARGE_REQUESTS)
    )


class Slot:
    """One open call's part of its caller's share, until the block ends."""

    def __init__(self, share: _Share, leave: Callable[[_Share, bool], None], streams: bool) -> None:
        self._share, self._leave, self._streams = share, leave, streams
        self._has_turn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._has_turn:
            self._share.turns.release()
        self._leave(self._share, self._streams)

    def read(self, requests: Iterator[bytes]) -> bytes:
        """A call needs a turn to read its request, and keeps it if that turns out to be large."""
        self._has_turn = self._share.turns.acquire()
        content = next(requests, b"")
        if len(content) <= limits.MAX_CHUNK_BYTES:
            self._has_turn = False
            self._share.turns.release()
        return content


class Throttle:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)
        self._streams = 0

    def slot(self, caller: str, *, streams: bool) -> Slot:
        rate = limits.MAX_CALLS_PER_SECOND
        with self._lock:
            share = self._shares[caller]
            now = time.monotonic()
            share.tokens = min(rate, share.tokens + (now - share.refilled_at) * rate)
            share.refilled_at = now
            if share.calls >= limits.MAX_OPEN_CALLS:
                raise _busy(f"{limits.MAX_OPEN_CALLS} calls open")
            if streams and share.streams >= limits.MAX_OPEN_STREAMS:
                raise _busy(f"{limits.MAX_OPEN_STREAMS} streams open")
            if streams and self._streams >= limits.SERVER_STREAMS:
                raise RefusalError(
                    pb.REASON_BUSY, f"it serves {limits.SERVER_STREAMS} streams; retry later"
                )
            if share.tokens < 1:
                raise _busy(f"{rate} calls a second")
            share.tokens -= 1
            share.calls += 1
            share.streams += streams
            self._streams += streams
        return Slot(share, self._leave, streams)

    def _leave(self, share: _Share, streams: bool) -> None:
        with self._lock:
            share.calls -= 1
            share.streams -= streams
            self._streams -= streams


def _busy(limit: str) -> RefusalError:
    return RefusalError(pb.REASON_BUSY, f"a peer may have {limit}; slow down and retry")
