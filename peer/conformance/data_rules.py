"""Rules on listings and measurements, and what a delivery of either kind must hold."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.conformance.probe import refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.kinds.columns import wire as columns
from peer.kinds.columns.task import check_preview
from peer.kinds.rows import wire as rows
from peer.learner.survey import checked_listings
from peer.privacy.response import EMPTY
from peer.protocol.arrays import pack, unpack
from peer.v1 import columns_pb2, rows_pb2
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Cells

_DIRECTIONS = 8
_ROUNDING = 1e-4  # of the largest value: well past float32's, and far below any noise

Moments = tuple[NDArray[np.float32], NDArray[np.float32]]


def _measure(trial: Trial, query: pb.Query) -> pb.MeasurementResponse:
    query.listing = query.listing or trial.listing.name
    return trial.probe.call("Measure", query, pb.MeasurementResponse).reply.body


def _row_query(directions: NDArray[np.floating]) -> pb.Query:
    return pb.Query(rows=rows_pb2.RowQuery(directions=pack(directions, np.float32)))


def _directions(trial: Trial) -> NDArray[np.float64]:
    shape = (_DIRECTIONS, trial.listing.row_listing.dimension)
    return np.random.default_rng(0).uniform(-1, 1, shape) / math.sqrt(shape[1])


def _moments(trial: Trial, directions: NDArray[np.float64]) -> Moments:
    answer, count = _measure(trial, _row_query(directions)).rows, len(directions)
    return (
        unpack(answer.offset, np.float32, (count,), "the offset"),
        unpack(answer.second, np.float32, (count, count), "the second moment"),
    )


def _same(first: Sequence[NDArray[np.floating]], second: Moments) -> bool:
    return all(
        np.abs(one - other).max() <= _ROUNDING * np.abs(other).max()
        for one, other in zip(first, second, strict=True)
    )


def _cells(trial: Trial, parts: Sequence[columns_pb2.ColumnCells]) -> Cells:
    book = columns.unpack_description(trial.listing).codebooks()[trial.rung]
    read = [columns.unpack_cells(part, book) for part in parts]
    return Cells(
        np.concatenate([part.times for part in read]), np.concatenate([part.codes for part in read])
    )


def _preview(trial: Trial) -> Cells:
    return _cells(trial, [_measure(trial, pb.Query(columns={})).columns.cells])


def _holds_rows(trial: Trial) -> bool:
    return trial.listing.HasField("row_listing")


@step
def catalog(trial: Trial) -> None:
    """Every listing's fields are in range."""
    for listing in checked_listings(trial.catalog.body):
        if listing.HasField("row_listing"):
            dimension = rows.Description.from_listing(listing).dimension
            require(1 <= dimension <= limits.MAX_DIMENSION, f"a row has {dimension:,} features")
        elif listing.HasField("column_listing"):
            columns.unpack_description(listing)


def unknown_listing(trial: Trial) -> None:
    """A name that is not listed is UNKNOWN_LISTING."""
    with refused(wire.REASON_UNKNOWN_LISTING, "a query for no listing"):
        _measure(trial, pb.Query(listing="conformance-no-such-listing", columns={}))


def bad_queries(trial: Trial) -> None:
    """A query that does not fit the listing is refused."""
    catalog(trial)
    width = trial.listing.row_listing.dimension
    cases = [(wire.REASON_MISMATCH, "a row query", _row_query(np.ones((1, 1))))]
    if _holds_rows(trial):
        too_many = np.zeros((limits.MAX_DIRECTIONS + 1, width))
        cases = [
            (wire.REASON_MISMATCH, "a column query", pb.Query(columns={})),
            (wire.REASON_MISMATCH, "another dimension", _row_query(np.ones((1, width + 1)))),
            (wire.REASON_MALFORMED, "a query of NaN", _row_query(np.full((1, width), np.nan))),
            (wire.REASON_TOO_LARGE, f"{len(too_many)} directions", _row_query(too_many)),
        ]
    for reason, what, query in cases:
        with refused(reason, what):
            _measure(trial, query)


@step
def measurement(trial: Trial) -> Cells | Moments:
    """A measurement has its shape, and a preview keeps to its runs."""
    catalog(trial)
    if _holds_rows(trial):
        offset, second = found = _moments(trial, _directions(trial))
        require(_same((offset, second.T), found), "the second moment is not symmetric")
        return found
    cells = _preview(trial)
    check_preview(columns.unpack_description(trial.listing), cells.times)
    return cells


def one_draw(trial: Trial) -> None:
    """Measuring again reads the same draw."""
    first = measurement(trial)
    if isinstance(first, Cells):
        again = _preview(trial)
        same = np.array_equal(again.times, first.times) and np.array_equal(again.codes, first.codes)
    else:
        # Other directions in the same span, so that remembering each query's answer is not enough.
        mix = np.tri(_DIRECTIONS) / _DIRECTIONS
        due = (mix @ first[0], mix @ first[1] @ mix.T)
        same = _same(due, _moments(trial, mix @ _directions(trial)))
    require(same, "two measurements differ, so each one spends privacy")


def check_complete(trial: Trial, chunks: Sequence[pb.Chunk], count: int) -> None:
    if _holds_rows(trial):
        rows.from_chunks(chunks, rows.Description.from_listing(trial.listing), trial.rung)
        return
    listed = columns.unpack_description(trial.listing)
    cells = _cells(trial, [chunk.columns.cells for chunk in chunks])
    distinct = len(np.unique(cells.times))
    require(
        distinct == len(cells.times) == count, f"{distinct:,} distinct rows came, not {count:,}"
    )
    first, last = cells.times.min(), cells.times.max()
    require(listed.first_time <= first and last <= listed.last_time, "it covers other times")
    if count == listed.rows:
        require((first, last) == (listed.first_time, listed.last_time), "it covers other times")
        filled = (cells.codes != EMPTY).sum(axis=0)
        require(np.array_equal(filled, listed.filled), "it has other empty cells than listed")


def check_same_draw(trial: Trial, chunks: Sequence[pb.Chunk]) -> None:
    shown = measurement(trial)
    if not isinstance(shown, Cells):
        sold = rows.from_chunks(chunks, rows.Description.from_listing(trial.listing), trial.rung)
        directions = _directions(trial)
        projected = (directions @ sold.offset, directions @ sold.second @ directions.T)
        require(_same(projected, shown), "the delivered moments are not the measured ones")
        return
    listed = columns.unpack_description(trial.listing)
    cells = _cells(trial, [chunk.columns.cells for chunk in chunks])
    _, in_delivery, in_preview = np.intersect1d(cells.times, shown.times, return_indices=True)
    due = listed.runs.preview_rows(np.sort(cells.times[: listed.history_rows]))
    require(len(in_preview) == len(due), f"{len(in_preview):,} of {len(due):,} rows were previewed")
    if not len(due):
        raise SkipError("the price bought no previewed row; raise --price")
    differing = np.sum(cells.codes[in_delivery] != shown.codes[in_preview])
    require(not differing, f"{differing:,} cells differ from the preview at the same ε")


RULES = (catalog, unknown_listing, bad_queries, measurement, one_draw)
