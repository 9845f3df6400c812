"""A learner's task on rows: measure sellers blindly, audit them, and train on their moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import InputError
from peer.base.text import plain
from peer.base.types import Floats
from peer.data.rows.file import open_rows
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Appraisal, Ask, Measurement, Sample
from peer.kinds.rows import held
from peer.kinds.rows.model import Pooled, RowTraining
from peer.kinds.rows.wire import UNLABELLED, Description, space_mismatch
from peer.privacy.frame import unit_rows
from peer.protocol.arrays import pack, unpack
from peer.protocol.scopes import EVERYTHING, Spans
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2
from peer.valuation.checks import Check, Verdict
from peer.valuation.rows import audit, gain
from peer.valuation.rows import delivery as checking
from peer.valuation.rows.blinding import blind
from peer.valuation.rows.directions import real_directions
from peer.valuation.rows.models import Own, as_sample, typical_variance, worth_in_rows
from peer.valuation.rows.ranking import Ranker
from peer.valuation.rows.released import View, credited_rows
from peer.valuation.rows.tuning import Tuned, needs_lengths, tune_alone, tune_as_given

_LEAST_ROWS = 3
_WIDEST_TABLE = 256  # wider rows are embeddings, whose lengths say little
# How much of the rows under a seller's shared labels must resemble the learner's, for the seller
# to be worth anything, and to count in full. Estimates of it run low.
_LEAST_PURITY, _FULL_PURITY = 0.25, 0.7


@dataclass(frozen=True, kw_only=True)
class RowMeasurement(Measurement):
    listing: Description
    view: View  # in the coordinates of the blinding's basis
    shares: Floats  # of the seller's rows that resemble each of the learner's classes


class RowTask:
    def __init__(self, settings: LearnerSettings, seed: int) -> None:
        file = open_rows(settings, settings.target)
        x, y = file.load()
        self._settings = settings
        self._space = file.dimension, file.space or ""
        self._classes = file.classes or ()
        training = np.full(file.rows, True)
        if y is not None:
            training = _training_rows(
                y if self._classes else np.zeros(len(y)), settings.holdout_share
            )
        if training.sum() < _LEAST_ROWS:
            raise InputError(
                f"{settings.data} leaves {training.sum()} rows for training; "
                f"add rows or lower `holdout` to leave {_LEAST_ROWS} or more"
            )
        own = unit_rows(x[training])
        self._own = None if y is None else Own(own, y[training], self._classes)
        self._held_out = None if y is None else (unit_rows(x[~training]), y[~training])
        self._as_given: Tuned | None = None
        if y is not None and file.dimension < min(len(own), _WIDEST_TABLE):
            as_given = tune_as_given(x[training].astype(np.float64), y[training], self._classes)
            if needs_lengths(self._labelled, self._alone, as_given):
                self._as_given, self._held_out = (
                    as_given,
                    (x[~training].astype(float), y[~training]),
                )
        labels = self._own.y if self._own and self._classes else None
        real = real_directions(own, labels, settings.directions)
        if len(real) > limits.MAX_DIRECTIONS // 2 and file.dimension > limits.MAX_DIRECTIONS:
            raise InputError("`directions` leaves too little room for dummies; keep it under 200")
        self._ranker = Ranker(own, labels, real)
        self._blinding = blind(real, np.random.default_rng(seed))

    def mismatch(self, listing: pb.Listing) -> str | None:
        if listing.WhichOneof("kind") != "row_listing":
            return "it lists columns, and this task needs rows"
        kind = listing.row_listing
        return space_mismatch(self._space, (kind.dimension, kind.space))

    def wanted(self, listing: pb.Listing) -> Spans:
        return EVERYTHING

    def review(self, measured: RowMeasurement | None, held: Holding) -> RowMeasurement | None:
        return measured

    def next_sample(self, measured: RowMeasurement, held: Holding | None) -> Sample | None:
        return None

    def measure(self, listing: pb.Listing, ask: Ask) -> RowMeasurement:
        described, blinding = Description.from_listing(listing), self._blinding
        offset, second = self._ask(ask, blinding.query)
        again = self._ask(ask, blinding.check_query)
        frame, noise = described.frame, described.noise(listing.preview_epsilon)
        view = View(
            blinding.basis @ frame.centre,
            frame.radius,
            offset @ blinding.mixing,
            blinding.mixing.T @ second @ blinding.mixing,
            noise.offset,
            noise.second,
        )
        checks = [
            audit.dummy_level(view, blinding.real, described.dimension, frame.step),
            audit.overlap(view, blinding.shared, *again),
            audit.feasibility(view),
        ]
        if any(check.verdict is Verdict.FAILED for check in checks):
            # No rows have such moments, so no measure of them is defined.
            return RowMeasurement(
                checks=checks,
                score=0,
                score_error=0,
                measures={},
                listing=described,
                view=view,
                shares=np.zeros(len(self._classes) or 1),
            )
        real = view.leading(blinding.real)
        score = self._ranker.score(
            real.mean, real.covariance, described.rows, (noise.offset, noise.second)
        )
        useless = self._why_useless(described)
        return RowMeasurement(
            checks=checks,
            score=score.lower_bound,
            score_error=score.error,
            measures=score.measures | {"relevant": score.relevant},
            verdict="useless" if useless else "useful",
            note=useless or "",
            listing=described,
            view=view,
            shares=score.shares,
        )

    def _why_useless(self, listing: Description) -> str | None:
        if self._as_given:
            return (
                "rows are sold at unit length and unstandardised, which loses much of what "
                "predicts your target; see Tables in docs/rows.md for how both sides can keep it"
            )
        spelt = {name.casefold(): name for name in self._classes}
        alike = [name for name in listing.classes if name.casefold() in spelt]
        if alike and not set(listing.classes) & set(self._classes):
            own = spelt[alike[0].casefold()]
            return f"it has none of your classes, but {plain(alike[0])!r}; rename {own!r} to match"
        return None

    def _ask(self, ask: Ask, directions: Floats) -> tuple[Floats, Floats]:
        query = rows_pb2.RowQuery(directions=pack(directions, np.float32), space=self._space[1])
        answer, size = ask(pb.Query(rows=query)).rows, len(directions)
        offset = unpack(answer.offset, np.float32, (size,), "the answer's offset")
        second = unpack(answer.second, np.float32, (size, size), "the answer's second moment")
        return offset.astype(np.float64), second.astype(np.float64)

    def appraise(self, measurements: Sequence[RowMeasurement]) -> Appraisal:
        views = [measurement.view for measurement in measurements]
        similarity, copy_of = gain.similarity(views, self._blinding.real), gain.copies(views)
        if (own := self._own) is None:
            return Appraisal(similarity, copy_of, lambda _rungs: 0.0)
        room = gain.headroom(own, self._alone)
        variance = typical_variance(own.scatter / max(own.freedom, 1)) if own.freedom else own.scale
        tables = np.array([self._worths(found, variance) for found in measurements])
        worths = dict(zip(ladder.LADDER, tables.transpose(1, 0, 2).copy(), strict=True))

        def predicted(rungs: Mapping[int, float]) -> float:
            bought = sum((worths[rung][seller] for seller, rung in rungs.items()), 0.0 * own.counts)
            return gain.expected_gain(room, own.counts, bought)

        return Appraisal(similarity, copy_of, predicted)

    def _purity(self, measurement: RowMeasurement) -> tuple[float, Floats]:
        """How far the rows under shared labels resemble the learner's, and their share by class."""
        listing = measurement.listing
        if not self._classes:
            shares = measurement.shares * listing.numeric
            return min(float(shares.sum()), 1), shares
        theirs = set(listing.classes) - {UNLABELLED}
        shared = np.array([name in theirs for name in self._classes])
        shares = measurement.shares * shared
        return min(float(shares.sum() * len(theirs) / max(shared.sum(), 1)), 1), shares

    def _worths(self, measurement: RowMeasurement, variance: float) -> Floats:
        """For each rung and class, the number of the learner's own rows that a delivery equals."""
        listing = measurement.listing
        purity, shares = self._purity(measurement)
        shares = np.maximum(shares / max(purity, _LEAST_PURITY), 1e-12)
        rows = credited_rows(listing.rows, listing.dimension)
        credited = replace(listing, rows=rows)
        noise = np.array([credited.noise(rung).cross for rung in ladder.LADDER])[:, None] / shares
        # A numeric target fills only part of its range, which makes the noise count for more.
        noise *= 1 if self._classes else 2.2
        useful = float(np.interp(purity, (_LEAST_PURITY, _FULL_PURITY), (0, 1)))
        return useful * worth_in_rows(rows * shares, noise**2, variance)

    def inspect(self, measured: RowMeasurement, delivery: Delivery) -> list[Check]:
        listing, blinding = measured.listing, self._blinding
        bought = held.bought(delivery)
        consistent = checking.consistency(
            measured.view, bought, blinding.basis, blinding.real, listing.frame.step
        )
        if consistent.verdict is Verdict.FAILED or listing.numeric == bool(self._classes):
            return [consistent]
        sample = as_sample(bought, self._classes)
        alike = self._purity(measured)[0] >= _FULL_PURITY
        return [consistent, checking.labels(self._labelled, sample, bought.target_range, alike)]

    def train(self, holdings: Mapping[str, Holding]) -> RowTraining:
        own = self._labelled
        if self._held_out is None or not len(self._held_out[0]):
            raise InputError(
                f"{self._settings.data} leaves no rows for scoring; add rows or raise `holdout`"
            )
        if self._as_given:
            return RowTraining(own, self._as_given, self._held_out, {}, self._space[1], unit=False)
        usable = {}
        for name, holding in holdings.items():
            listing = Description.from_listing(holding.listing)
            if listing.numeric != bool(self._classes):
                bought = held.bought(held.best(holding))
                usable[name] = Pooled(bought, as_sample(bought, self._classes))
        return RowTraining(own, self._alone, self._held_out, usable, self._space[1])

    @property
    def _labelled(self) -> Own:
        if self._own is None:
            raise InputError(
                f"{self._settings.data} has no labels to train on; set `label` or `target`"
            )
        return self._own

    @cached_property
    def _alone(self) -> Tuned:
        return tune_alone(self._labelled)


def _training_rows(strata: NDArray[Any], holdout: float) -> NDArray[np.bool_]:
    """The same rows at every run, in proportion from each stratum, and at least one of each."""
    order = np.lexsort((np.random.default_rng(0).random(len(strata)), strata))
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    # Rounding the running total keeps the whole on target.
    quotas = np.diff(np.rint(np.cumsum(sizes) * (1 - holdout)), prepend=0)
    training = np.empty(len(strata), bool)
    places = np.arange(len(strata)) - np.repeat(starts, sizes)
    training[order] = places < np.repeat(np.maximum(quotas, 1), sizes)
    return training
