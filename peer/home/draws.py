"""Draws as ledger entries: the noised arrays of a listing, stored once and for good."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import read_npy
from peer.home.events import Drew
from peer.home.ledger import Entry, Ledger


class StoredBlock(Mapping[str, NDArray[Any]]):
    """One draw's arrays. Each is read on first use, so rungs that nobody buys take no memory."""

    def __init__(self, ledger: Ledger, entry: Entry) -> None:
        self.entry = entry
        self.drew = Drew.of(entry)
        self._ledger = ledger
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._loaded:
            self._loaded[name] = read_npy(self._ledger.attachment(self.entry, name))
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.entry.facts["attachments"]

    def __len__(self) -> int:
        return len(self.entry.facts["attachments"])


def store(ledger: Ledger, listing: str, block: Mapping[str, NDArray[Any]], drew: Drew) -> None:
    attachments = {name: _npy(array) for name, array in block.items()}
    drew.record(ledger, subject=listing, attachments=attachments)


def blocks(ledger: Ledger, listing: str | None = None) -> list[StoredBlock]:
    """One listing's draws, or every listing's, oldest first."""
    return [StoredBlock(ledger, entry) for entry in ledger.entries(Drew.name, subject=listing)]


def subject_of(listing: str, learner: str = "") -> str:
    """A commissioned score's draws are apart from its listing's. No name has a slash."""
    return f"{listing}/{learner}" if learner else listing


def commissioned(ledger: Ledger, listing: str) -> list[str]:
    """The ids of the learners for which a score of this listing was drawn."""
    subjects = (entry.subject.partition("/") for entry in ledger.entries(Drew.name))
    return list(
        dict.fromkeys(learner for name, _, learner in subjects if learner and name == listing)
    )


def _npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
