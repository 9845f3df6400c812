"""Following a table that grows, at a cost that does not grow with it."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from peer.base.errors import InputError, PeerError
from peer.data.series import Series, read_series
from peer.data.source import Column, Source

log = logging.getLogger("peer")

POLL_SECONDS = 0.2
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_END_BYTES = 2**15
_READING_NOTES = ("Times", "Numbers")


class Follower:
    """Of rows with one time the first is kept, unless `repeats` says otherwise.

    With `corrections`, a later row's filled cells take the place of the earlier row's.
    `reading` holds further keywords of `read_series`.
    """

    def __init__(
        self,
        source: Source,
        columns: Sequence[Column],
        step: int,
        scratch: Path,
        *,
        corrections: bool = False,
        **reading: Any,
    ) -> None:
        self.source = source
        # A correction that is added as a second row must not stop the rows after it.
        repeats = source.repeats or ("update" if corrections else "first")
        self._reading = source.model_copy(update={"repeats": repeats})
        self._columns, self._options = columns, {"growing": True, "step": step, **reading}
        self._scratch = scratch
        self._stamp: tuple[int, ...] = ()
        self._notes: list[str | None] = []
        self._end = (0, b"")  # the last bytes that were read, and where they start
        self.fault: str | None = None  # why it takes no rows; this may quote a value

    def poll(self) -> Series | None:
        """If the file has changed, rows that include all that were added to it."""
        try:
            status = self.source.data.stat()
        except OSError as error:
            self._stamp = ()
            raise InputError(f"{self.source.data} cannot be found ({error.strerror})") from None
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp == self._stamp:
            return None
        self._stamp = stamp
        end, excerpt = self._ends(status.st_size)
        series = self._read_excerpt(excerpt) if excerpt else None
        if series is None:
            series = self._read(self._reading)
            self._notes = [series.notes.get(key) for key in _READING_NOTES]
        self._end = end
        return series

    @contextmanager
    def logging_faults(self, command: str) -> Iterator[None]:
        """Log a fault once, without the values that it may quote, and lose no row to it."""
        stamp = self._stamp
        try:
            yield
        except Exception as error:  # or the thread would end, and the daemon look well without it
            why = str(error) if isinstance(error, PeerError | OSError) else type(error).__name__
            if self.fault is None:
                hidden = f"it cannot be read as it was, and {command} says why"
                told = hidden if isinstance(error, InputError) else why
                log.error("new rows of %s cannot be taken: %s", self.source.data, told)
            self.fault, self._end = why, (0, b"")
            if not isinstance(error, InputError):  # it may pass with no change to the file
                self._stamp = ()
        else:
            self.fault = self.fault if stamp == self._stamp else None

    def _read(self, source: Source) -> Series:
        return read_series(source, self._columns, **self._options)

    def _ends(self, size: int) -> tuple[tuple[int, bytes], bytes]:
        """The file's last bytes and, if it has only grown, its first lines and its latest."""
        if self.source.data.suffix.lower() not in _TEXT_SUFFIXES or size < 4 * _END_BYTES:
            return (0, b""), b""
        start, known = self._end
        with self.source.data.open("rb") as file:
            head = file.read(_END_BYTES)
            file.seek(size - _END_BYTES)
            end = (size - _END_BYTES, file.read(_END_BYTES))
            file.seek(start)
            tail = file.read() if known else b""
        if not known or not tail.startswith(known) or b"\0" in head:
            return end, b""
        return end, head[: head.rfind(b"\n") + 1] + tail[tail.find(b"\n") + 1 :]

    def _read_excerpt(self, excerpt: bytes) -> Series | None:
        """None unless its times and numbers are read as those of the whole file were."""
        suffix = self.source.data.suffix
        with tempfile.NamedTemporaryFile(dir=self._scratch, prefix=".", suffix=suffix) as file:
            file.write(excerpt)
            file.flush()
            source = self._reading.model_copy(update={"data": Path(file.name)})
            with suppress(InputError):
                series = self._read(source)
                if [series.notes.get(key) for key in _READING_NOTES] == self._notes:
                    return series
        return None
