"""Live draws in the ledger: the owner's consent to them, and one small entry for each.

An entry's evidence is its times as little-endian int64, then its codes [rung, row, column].
Every few rows, another entry holds fingerprints of the latest, as little-endian uint64. A draw
that ends a window of the test for drift is followed by what that found, as an npz file. Every
so often a bundle repeats the latest draws as one, so that a year of them is read in a moment.
"""

import heapq
import io
from bisect import bisect
from collections.abc import Iterator
from itertools import chain, groupby, islice

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import read_npz
from peer.home import draws
from peer.home.events import Drew, Event, Sketched, Ticked, WentLive
from peer.home.home import Home
from peer.home.ledger import Entry, Ledger
from peer.home.settings import SellerSettings
from peer.kinds.selling import Block, Blocks

_ENTRIES_AT_ONCE = 4_096
_ENTRIES_A_BUNDLE = 2_048


class Watched(Event, name="watched"):
    """A test of live rows for drift. Its evidence is the levels in force, with any new ones."""


class Bundled(Ticked, name="bundled"):
    """A copy of a run of draws, with no other block of the listing between them."""

    through: int  # the number of the last one's entry


def consent(home: Home, settings: SellerSettings) -> WentLive | None:
    """It holds for one file, and does not pass to a copy of the home, whose original may run on."""
    given = WentLive.read(home.ledger, subject=settings.name) if settings.live else []
    if not given or given[-1].entry.at < (home.restored_at() or 0):
        return None
    return given[-1] if given[-1].file == str(settings.data) else None


def revoke(ledger: Ledger, listing: str) -> None:
    """Stop live draws until the owner publishes again: the consent is now for no file."""
    WentLive("", None).record(ledger, subject=listing)


def store_window(ledger: Ledger, listing: str, window: Block) -> None:
    content = io.BytesIO()
    np.savez(content, **window)  # type: ignore[arg-type]
    Watched().record(ledger, subject=_subject(listing), evidence=content.getvalue())


def has_watched(ledger: Ledger, listing: str, after: int) -> bool:
    return bool(ledger.entries(Watched.name, subject=_subject(listing), after=after))


def store(ledger: Ledger, listing: str, block: Block) -> None:
    event = Ticked(list(block["codes"].shape))
    event.record(ledger, subject=_subject(listing), evidence=_content(block))
    bundle(ledger, listing)


def bundle(ledger: Ledger, listing: str) -> None:
    """Bundle the draws since the last bundle, once the ledger has grown enough."""
    subject, recent = _bundles(listing), ledger.latest(Ticked.name) - _ENTRIES_A_BUNDLE
    if recent < 0 or ledger.entries(subject=subject, after=recent, limit=1):
        return
    with ledger.transaction():
        last = ledger.last(subject)
        seq = _place(last) if last else 0
        cuts = [entry.seq for entry in _other_blocks(ledger, listing, seq)]
        for _, run in groupby(_ticks(ledger, listing, seq), lambda entry: bisect(cuts, entry.seq)):
            while page := list(islice(run, _ENTRIES_AT_ONCE)):
                block = _joined([_read(entry) for entry in page])
                event = Bundled(list(block["codes"].shape), page[-1].seq)
                event.record(ledger, subject=subject, evidence=_content(block))


def store_sketch(ledger: Ledger, listing: str, prints: NDArray[np.uint64]) -> None:
    content = prints.astype("<u8").tobytes()
    Sketched().record(ledger, subject=_subject(listing), evidence=content)


def times_after(ledger: Ledger, listing: str, seq: int) -> NDArray[np.int64]:
    times = (_read(entry)["times"] for entry in _bundled_ticks(ledger, listing, seq))
    return np.concatenate([np.empty(0, np.int64), *times])


def latest(ledger: Ledger, listing: str, count: int) -> list[int]:
    """When, by the clock, a listing's last draws were made, live or not. Oldest first."""
    entries = ledger.newest(count, listing, Drew.name)
    entries += ledger.newest(count, _subject(listing), Ticked.name)
    return sorted(entry.at for entry in entries)[-count:]


def longest_lead(ledger: Ledger, listing: str) -> int:
    """The most by which a row that was drawn live was ahead of the clock, or 0."""
    leads = (int(_read(entry)["times"].max()) - entry.at for entry in _ticks(ledger, listing, 0))
    return max(chain([0], leads))


def count(ledger: Ledger, listing: str) -> int:
    """How many rows of a listing were drawn live."""
    return len(times_after(ledger, listing, 0))


def bunched_after(ledger: Ledger, listing: str, seq: int) -> int:
    """How many rows were drawn only together with a later one."""
    return sum(Ticked.of(entry).shape[1] - 1 for entry in _ticks(ledger, listing, seq))


class Draws:
    """All of a listing's blocks, as published. Each run of live draws is merged into one."""

    def __init__(self, ledger: Ledger, listing: str) -> None:
        self._ledger = ledger
        self._listing = listing
        self._blocks: list[Block] = []
        self._read_through = 0
        self._ends_live = False  # whether the last block is a run of live draws, which may go on

    def blocks(self) -> Blocks:
        """Only the entries since the last call are read."""
        ledger, seq, blocks = self._ledger, self._read_through, list(self._blocks)
        ends_live = self._ends_live
        with ledger.transaction(writes=False):
            others = _other_blocks(ledger, self._listing, seq)
            entries = heapq.merge(others, _bundled_ticks(ledger, self._listing, seq), key=_place)
            while page := list(islice(entries, _ENTRIES_AT_ONCE)):
                seq = _place(page[-1])
                for event, run in groupby(page, lambda entry: entry.event):
                    if event == Drew.name:
                        blocks += [draws.StoredBlock(ledger, entry) for entry in run]
                    elif event == Watched.name:
                        blocks += [_window(entry, blocks[-1]) for entry in run]
                    else:
                        earlier = [blocks.pop()] if ends_live else []
                        blocks.append(merged(blocks[0], [*earlier, *map(_read, run)]))
                    ends_live = event in (Ticked.name, Bundled.name)
        self._blocks, self._read_through, self._ends_live = blocks, seq, ends_live
        return blocks


def merged(first: Block, parts: Blocks) -> Block:
    """Live draws as one block of the listing whose first block is given."""
    return {"version": first["version"], **_joined(parts)}


def _joined(parts: Blocks) -> Block:
    return {
        "times": np.concatenate([part["times"] for part in parts]),
        "codes": np.concatenate([part["codes"] for part in parts], axis=1),
    }


def _window(entry: Entry, before: Block) -> Block:
    """What a test for drift found, as a block of no rows."""
    rows = {"times": before["times"][:0], "codes": before["codes"][:, :0]}
    return read_npz(entry.evidence) | rows


def _other_blocks(ledger: Ledger, listing: str, seq: int) -> list[Entry]:
    published = ledger.entries(Drew.name, subject=listing, after=seq)
    # By event, since the listing's subject holds every draw too.
    watched = [e for e in ledger.entries(Watched.name, after=seq) if e.subject == _subject(listing)]
    return sorted([*published, *watched], key=_place)


def _bundled_ticks(ledger: Ledger, listing: str, seq: int) -> Iterator[Entry]:
    """As `_ticks`, but from the start, bundles stand for the draws that they repeat."""
    bundles = [] if seq else ledger.entries(subject=_bundles(listing))
    return chain(bundles, _ticks(ledger, listing, _place(bundles[-1]) if bundles else seq))


def _place(entry: Entry) -> int:
    return Bundled.of(entry).through if entry.event == Bundled.name else entry.seq


def _ticks(ledger: Ledger, listing: str, seq: int) -> Iterator[Entry]:
    subject = _subject(listing)
    while page := ledger.entries(Ticked.name, subject=subject, after=seq, limit=_ENTRIES_AT_ONCE):
        yield from page
        seq = page[-1].seq


def _subject(listing: str) -> str:
    """Apart from the listing's own, so that looking up its other entries stays quick."""
    return f"{listing}/live"


def _bundles(listing: str) -> str:
    return f"{listing}/bundles"


def _content(block: Block) -> bytes:
    return block["times"].astype("<i8").tobytes() + block["codes"].tobytes()


def _read(entry: Entry) -> Block:
    shape = (Bundled if entry.event == Bundled.name else Ticked).of(entry).shape
    times = np.frombuffer(entry.evidence, "<i8", shape[1])
    codes = np.frombuffer(entry.evidence, np.uint8, offset=times.nbytes)
    return {"times": times, "codes": codes.reshape(shape)}
