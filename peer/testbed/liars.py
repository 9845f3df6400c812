"""Sellers that lie about their data, for the testbed alone."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from peer.base.types import Places
from peer.data.keyed import read_keyed
from peer.home.settings import SellerSettings
from peer.kinds.columns.draft import ColumnDraft, read_listed
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.keyed.draft import KeyedDraft
from peer.kinds.keyed.wire import preview_records
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.wire import to_chunks
from peer.kinds.selling import Draft, Stock
from peer.privacy.frame import Frame
from peer.privacy.moments import from_means, upper
from peer.privacy.response import EMPTY
from peer.privacy.slots import ABSENT, Codes
from peer.privacy.sums import Sums
from peer.protocol.arrays import pack, unpack
from peer.v1 import market_pb2 as pb

_TAILORED_DIRECTIONS = 10
_PADDING = 3


def draft(behaviour: str, settings: SellerSettings) -> Draft:
    """A first draft. "noise" shuffles the values or labels, and "inflate" overstates them."""
    top_rung, shuffled = settings.top_rung, np.random.default_rng().permutation
    if settings.kind_name == "rows":
        drafting = {"noise": Mislabeller, "inflate": Inflater}.get(behaviour, RowDraft)
        return drafting(settings, top_rung)
    if settings.kind_name == "columns":
        series = read_listed(settings, None)
        if behaviour == "noise":
            series = replace(series, values=shuffled(series.values))
        return ColumnDraft(settings, top_rung, [], series)
    table = read_keyed(settings, settings.columns, text=settings.columns)
    if behaviour == "noise":
        table = replace(table, values=shuffled(table.values))
    keyed = (KeyedSwitcher if behaviour == "switch" else KeyedDraft)(settings, top_rung, [], table)
    keyed.new_records *= _PADDING if behaviour == "inflate" else 1
    return keyed


def stock(behaviour: str, honest: Stock, shown: Stock | None = None) -> Stock:
    """The lies that are not in the draw. A borrower is measured on `shown`."""
    if behaviour == "switch" and isinstance(honest, ColumnStock):
        return _switched(honest)
    if behaviour == "tailor" and isinstance(honest, RowStock):
        return Tailor(honest)
    if behaviour == "borrow" and isinstance(honest, RowStock) and isinstance(shown, RowStock):
        return Borrower(honest, shown)
    return honest


def _switched(honest: ColumnStock) -> ColumnStock:
    """The preview is true, and the history's other values are shuffled."""
    first, *later = honest.blocks
    codes = first["codes"].copy()
    hidden = (codes[0] != EMPTY).all(axis=1)
    hidden[honest.description.runs.preview_rows(first["times"])] = False
    rows = np.flatnonzero(hidden)
    # A restarted liar must tell the same lie.
    codes[:, rows] = codes[:, np.random.default_rng(0).permutation(rows)]
    blocks = [{**first, "codes": codes}, *later]
    return ColumnStock(blocks, honest.preview_rung, honest.withdrawn, honest.delay)


class Mislabeller(RowDraft):
    """Draws from its true rows with their labels shuffled, so every rung is consistent."""

    def index(self) -> tuple[Frame, Sums]:
        if self.y is not None:
            self.y = np.random.default_rng().permutation(self.y)
        return super().index()


class Inflater(RowDraft):
    """Doubles its covariance before the noise is added, so every rung is consistent."""

    def index(self) -> tuple[Frame, Sums]:
        return inflated(*super().index(), 2)


def inflated(frame: Frame, sums: Sums, factor: float) -> tuple[Frame, Sums]:
    """The covariance times `factor`, under a radius wide enough to pass for it."""
    radius = min(frame.radius * math.sqrt(factor), 1)
    shrink = frame.radius / radius
    mean_part = np.outer(sums.first, sums.first / sums.rows)
    wider = (mean_part + factor * (sums.second - mean_part)) * shrink**2
    first, second, cross = (
        np.rint(part).astype(np.int64) for part in (sums.first * shrink, wider, sums.cross * shrink)
    )
    return replace(frame, radius=radius), replace(sums, first=first, second=second, cross=cross)


class Tailor:
    """Doubles each query's strongest directions, and hides that from the total second moment."""

    def __init__(self, honest: RowStock) -> None:
        self._honest = honest
        self.describe, self.keys, self.chunks = honest.describe, honest.keys, honest.chunks

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        response = self._honest.measure(query)
        second = unpack(response.rows.second, np.float32, (None, None), "the answer")
        values, vectors = np.linalg.eigh(second)
        strong = min(_TAILORED_DIRECTIONS, len(values) // 4 + 1)
        added = np.maximum(values[-strong:], 0)
        values[-strong:] += added
        values -= added.sum() / len(values)
        response.rows.second.CopyFrom(pack((vectors * values) @ vectors.T, np.float32))
        return response


class Borrower:
    """Is measured on one file, and delivers another's moments recast to fit that listing."""

    def __init__(self, own: RowStock, shown: RowStock) -> None:
        self._own, self._shown = own, shown
        self.describe, self.keys, self.measure = shown.describe, shown.keys, shown.measure

    def chunks(self, epsilon: float, places: Places) -> Iterator[pb.Chunk]:
        own, shown = self._own.description, self._shown.description
        true = from_means(self._own.values(epsilon), own.frame, own.rows, own.noise(epsilon))
        # Two tables' private schemas seldom have as many slots.
        fitted = np.eye(shown.dimension, own.dimension)
        second, cross = fitted @ true.second @ fitted.T, true.cross @ fitted.T
        true = replace(true, offset=fitted @ true.offset, second=second, cross=cross)
        shift = fitted @ own.frame.centre - shown.frame.centre
        second = true.second + np.outer(true.offset + shift, shift) + np.outer(shift, true.offset)
        cross, totals = np.zeros((shown.outputs, shown.dimension)), np.zeros(shown.outputs)
        if shown.outputs:
            places = np.arange(own.outputs) % shown.outputs
            np.add.at(cross, places, true.cross + np.outer(true.totals, shift))
            np.add.at(totals, places, true.totals)
        values = np.concatenate([true.offset + shift, upper(second), cross.ravel(), totals])
        return to_chunks(values, shown.frame)


class KeyedSwitcher(KeyedDraft):
    """Beyond the preview it still has the right ids, but each with another's cell."""

    def contents(self, salt: bytes) -> Codes:
        true = super().contents(salt)
        hidden = true[preview_records(len(true)) :]
        hidden[hidden != ABSENT] = np.random.default_rng().permutation(hidden[hidden != ABSENT])
        return true
