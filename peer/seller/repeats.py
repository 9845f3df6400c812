"""The guards of a draw: which listings already cover some records, and which were bought."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from peer import kinds
from peer.data.source import Column, Source
from peer.home.draws import StoredBlock
from peer.home.events import Drew, Event, Facts, Sketched
from peer.home.home import Home
from peer.home.ledger import Ledger
from peer.home.settings import SellerSettings
from peer.kinds.selling import Draft
from peer.privacy import slots
from peer.protocol.offers import outline

Prints = NDArray[np.uint64]

SKETCH = "sketch"
# Enough fingerprints to know a short extract by, and too few to rebuild a long series from.
_SKETCH_LEAST, _SKETCH_ONE_IN = 4_096, 8


class SpentAgain(Event, name="spent again"):
    """The owner's word that its subject may draw what these listings draw."""

    listings: list[str]


def sketch(prints: Prints) -> Prints:
    """What a draw stores of its sorted fingerprints."""
    return prints[: max(_SKETCH_LEAST, len(prints) // _SKETCH_ONE_IN)]


class Sketches:
    """Every listing's stored fingerprints. Each question reads only the entries that are new."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._read_through = 0
        self._published: list[tuple[str, Prints]] = []
        self._live: dict[str, Prints] = {}

    def live(self, listing: str) -> Prints:
        """Sorted, of the rows that were drawn live."""
        self._read()
        return self._live.get(listing, np.empty(0, np.uint64))

    def holders(self, prints: Prints) -> set[str]:
        """The listings that have drawn some of the records with these sorted fingerprints."""
        self._read()
        stored = [*self._published, *self._live.items()]
        return {listing for listing, own in stored if _meet(own, prints)}

    def allowed(self, listing: str) -> set[str]:
        """The listing, and those whose records the owner has let it share."""
        pairs = [{e.entry.subject, o} for e in SpentAgain.read(self._ledger) for o in e.listings]
        return {listing}.union(*(pair for pair in pairs if listing in pair))

    def _read(self) -> None:
        added: dict[str, list[bytes]] = {}
        for entry in self._ledger.entries(Drew.name, Sketched.name, after=self._read_through):
            if entry.event == Drew.name:
                self._published.append((entry.subject, StoredBlock(self._ledger, entry)[SKETCH]))
            else:
                added.setdefault(entry.subject.rpartition("/")[0], []).append(entry.evidence)
            self._read_through = entry.seq
        for listing, parts in added.items():
            new = np.frombuffer(b"".join(parts), "<u8")
            self._live[listing] = np.union1d(self._live.get(listing, new), new)


def _meet(one: Prints, other: Prints) -> bool:
    few, many = sorted((one, other), key=len)
    return bool((many.searchsorted(few) != many.searchsorted(few, "right")).any())


def of_same_rows(firsts: Iterable[StoredBlock], settings: SellerSettings) -> list[StoredBlock]:
    """Of the listings' first draws, the others that read any of the same rows of the same file."""
    return [
        first
        for first in firsts
        if first.entry.subject != settings.name
        and first.drew.file == str(settings.data)
        and not _are_apart(settings, first.drew.reading.get("where"))
    ]


def _are_apart(source: Source, where: str | list[str] | None) -> bool:
    """Whether two choices of a long table's rows give one column two values."""
    if not (source.where and where):
        return False
    from peer.data.long import conditions

    def spelt(value: str) -> str | float:
        try:
            return float(value)
        except ValueError:
            return value.strip().casefold()

    ours, theirs = (conditions(s) for s in (source, source.model_copy(update={"where": where})))
    return any(
        a.casefold() == b.casefold() and spelt(x) != spelt(y) for a, x in ours for b, y in theirs
    )


def share_a_column(first: StoredBlock, columns: Sequence[Column]) -> bool:
    """By the names that they were read under. A listing that names none reads whole rows."""
    drawn = first.get("columns", first.get("names", np.empty(0))).tolist()
    folded = [{str(column).casefold() for column in side} for side in (drawn, columns)]
    return not all(folded) or bool(folded[0] & folded[1])


def loss(subject: str, epsilon: float, reading: Facts) -> float:
    """The most that a draw at this rung spends on one row of its file."""
    if reading.get("commissions") and "/" not in subject:
        return slots.COUNT_COST
    if reading.get("release") != "changes":
        return epsilon
    # A series' value enters two changes. Two histories of a person may have their events apart.
    return epsilon * (
        2 if kinds.named(reading["kind"]).has_times else 1 + 2 * int(reading["events"])
    )


def summed(blocks: Iterable[StoredBlock]) -> float:
    """The ε that these draws can spend on one row. A series' draws, or changes, count as one."""
    each = {}
    for block in blocks:
        reading = block.drew.reading
        is_one = kinds.named(reading["kind"]).has_times or reading.get("release") == "changes"
        edition = 0 if is_one else block.entry.seq
        each[block.entry.subject, edition] = loss(block.entry.subject, block.drew.epsilon, reading)
    return sum(each.values())


def spent(repeats: Sequence[StoredBlock]) -> float:
    """A bound on the ε spent on any one record."""
    return max([summed(repeats), *(block.drew.total_epsilon for block in repeats)])


def bought_from(home: Home, draft: Draft) -> str | None:
    """The listing of another's that one of the draft's columns was bought from, in words."""
    columns = set(draft.columns)
    for seller, listing in home.holdings.listed():
        name, holding = home.name_of(seller), home.holdings.of(seller, listing)
        if holding is None:
            continue
        sold = (*outline(holding.listing).names, *holding.listing.keyed_listing.names)
        exported = {f"{own}.{column}" for own in (name, f"{name}/{listing}") for column in sold}
        if columns & exported or draft.follows(holding):
            return f"{name}'s listing {listing}"
    return None
