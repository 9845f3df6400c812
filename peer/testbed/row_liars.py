"""Sellers of rows that misbehave, for the testbed alone."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from peer.base.errors import InputError
from peer.base.types import Places
from peer.home.settings import SellerSettings
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.wire import to_chunks
from peer.kinds.selling import Draft, Stock
from peer.privacy.frame import Frame
from peer.privacy.moments import from_means, upper
from peer.privacy.sums import Sums
from peer.protocol.arrays import pack, unpack
from peer.v1 import market_pb2 as pb

_TAILORED_DIRECTIONS = 10


def draft(behaviour: str, settings: SellerSettings) -> Draft:
    kind = {"noise": Mislabeller, "inflate": Inflater}.get(behaviour, RowDraft)
    return kind(settings, settings.top_rung, [])


def stock(behaviour: str, stock: RowStock, shown: RowStock | None) -> Stock:
    if behaviour == "tailor":
        return Tailor(stock)
    if behaviour != "borrow":
        return stock
    if shown is None:
        raise InputError('a seller that does "borrow" needs `shows`: a file of rows like its own')
    return Borrower(stock, shown)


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
