"""What a learner makes of one row listing, from its preview and from what is held of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np

from peer import ladder
from peer.base import limits
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.kinds.buying import Measurement
from peer.kinds.rows import audit, gain
from peer.kinds.rows.basis import Translation
from peer.kinds.rows.linear import (
    OwnRows,
    as_sample,
    credited_rows,
    typical_variance,
    worth_in_rows,
)
from peer.kinds.rows.released import DeliveredMoments, View
from peer.kinds.rows.space import Examples, are_numbers, class_mismatch, matched_classes
from peer.kinds.rows.wire import UNLABELLED, RowDescription
from peer.models.model import class_probabilities
from peer.models.objectives import Objective
from peer.privacy.schema import Schema
from peer.valuation.checks import Check, Verdict
from peer.valuation.rows.directions import real_directions
from peer.valuation.rows.ranking import Ranker, RankScore, with_counts

_CHECK_DIRECTIONS = 64

# How much of the rows under a seller's shared labels must resemble the learner's, for the seller
# to be worth anything, to be called useful, and to count in full. Estimates of it run low.
_LEAST_PURITY, _USEFUL_PURITY, FULL_PURITY = 0.25, 0.5, 0.7
_LEAST_EXPLAINED = 0.05  # of the learner's signal, by the columns that a table shares with it
_NEGLIGIBLE_GAIN = 0.015  # a hold-out of a few thousand rows cannot tell less from none
_FLAT_HEADROOM = 0.1  # below it, even a seller larger than the learner may add nothing
_CURVE_ROWS = 1_000  # with fewer, a learning curve that still falls often looks flat
_UNSEEN_SCORE = -10.0
# Of what more rows would bring a table's linear score, the part that shows beside the own model.
_TABLE_REACH = 0.5
_NUMERIC_NOISE = 2.2  # a numeric target fills only part of its range, so noise counts for more
_COVARIANCE_NOISE = 2.0  # the second moments' noise harms a score too, beside the label moments'
# A score this uncertain comes of a preview so noisy that even like rows would seem unlike.
_VAGUE_ERROR = 0.5


@dataclass(frozen=True)
class Blinding:
    """Only the two queries ever leave the learner."""

    real: int  # how many of the basis's first rows are real directions
    basis: Floats  # orthonormal rows: the real directions, then uniformly random dummies
    mixing: Floats  # the secret rotation: query = mixing @ basis
    query: Floats
    shared: Floats  # a random subspace of the basis: check_query = shared @ basis
    check_query: Floats


def blind(real: Floats, rng: np.random.Generator) -> Blinding:
    """Take as many dummies as a query allows.

    Up to that dimension they fill the space, so the query is a uniformly random rotation and says
    nothing of the learner.
    """
    count, dimension = real.shape
    size = min(dimension, limits.MAX_DIRECTIONS)
    basis = _orthonormal(np.vstack([real, rng.standard_normal((size - count, dimension))]))
    basis[:count] = real
    mixing = _orthonormal(rng.standard_normal((size, size)))
    shared = _orthonormal(rng.standard_normal((min(_CHECK_DIRECTIONS, -(-size // 2)), size)))
    return Blinding(count, basis, mixing, mixing @ basis, shared, shared @ basis)


def _orthonormal(rows: Floats) -> Floats:
    q, r = np.linalg.qr(rows.T)
    # Without these signs, Gaussian rows would not give a uniform rotation.
    return np.ascontiguousarray((q * np.sign(np.diagonal(r))).T)


@dataclass(frozen=True, kw_only=True)
class RowMeasurement(Measurement):
    listing: RowDescription
    view: View | None = None  # along the blinding's basis; None if there is no preview
    ranked: RankScore | None = None  # None if no rows could have such moments
    purity: float = 0  # how far its rows under the shared labels are like the learner's


@dataclass(frozen=True)
class _Meeting:
    """The coordinates in which the learner's rows can be compared with a listing's."""

    own: OwnRows
    translation: Translation | None
    directions: Floats
    ranker: Ranker
    explained: float  # of what the learner's features explain, the share that shows here


class Surveyor:
    def __init__(self, examples: Examples, directions: int | Literal["scree"], seed: int) -> None:
        self._examples, self._directions, self._seed = examples, directions, seed
        self._meeting, self._blinding = cache(self._meet), cache(self._blind)
        self._real, dimension = self._meeting(None).directions, examples.space.dimension
        if len(self._real) > limits.MAX_DIRECTIONS // 2 and dimension > limits.MAX_DIRECTIONS:
            raise InputError("`directions` leaves too little room for dummies; keep it under 200")

    def blinding(self, listing: RowDescription) -> Blinding:
        return self._blinding(listing.dimension if listing.table else None)

    def _blind(self, slots: int | None) -> Blinding:
        """A table is asked for all its slots at once, in a random rotation."""
        real = self._real if slots is None else np.eye(slots)
        return blind(real, np.random.default_rng(self._seed))

    def _meet(self, schema: Schema | None) -> _Meeting:
        examples, explained = self._examples, 1.0
        translation = examples.translation(schema)
        own = examples.along(translation.own) if translation else examples.own
        if translation and examples.y is not None:
            explained = self.curve.explained(own)
        labels = own.y if own.classes else None
        directions = real_directions(own.x, labels, self._directions)
        return _Meeting(own, translation, directions, Ranker(own.x, labels, directions), explained)

    @cached_property
    def curve(self) -> gain.LearningCurve:
        return gain.LearningCurve(self._examples.own)

    def unseen(self, listing: RowDescription) -> RowMeasurement:
        """A listing with no preview is taken to be half like the learner's rows."""
        counts = self._examples.own.counts
        shares = _USEFUL_PURITY * counts[counts > 0] / counts.sum()
        ranked = RankScore(_UNSEEN_SCORE, 0, _UNSEEN_SCORE, {}, _USEFUL_PURITY, shares)
        found = RowMeasurement(listing=listing, ranked=ranked, purity=_USEFUL_PURITY)
        found = replace(found, verdict="cannot tell", note="it has no preview")
        return self._with_verdict(self._scored(found, ranked))

    def from_delivery(self, listing: RowDescription, bought: DeliveredMoments) -> RowMeasurement:
        view = bought.view.along(self.blinding(listing).basis)
        return self.judge(listing, view, [])

    def judge(self, listing: RowDescription, view: View, checks: list[Check]) -> RowMeasurement:
        found = RowMeasurement(listing=listing, view=view, checks=checks)
        if any(check.verdict is Verdict.FAILED for check in checks):
            return replace(found, verdict="useless", note="no rows have the moments that it shows")
        meeting = self._meeting(listing.schema)
        if meeting.translation:
            real = view.along(meeting.directions @ meeting.translation.kept)
        else:
            real = view.leading(len(meeting.directions))
        noise = view.offset_noise, view.second_noise
        score = meeting.ranker.score(real.mean, real.covariance, listing.rows, noise)
        measures = score.measures | {"relevant": score.relevant}
        found = replace(found, measures=measures, ranked=score, purity=self._purity(listing, score))
        return self._with_verdict(self._scored(found, score))

    def _scored(self, found: RowMeasurement, score: RankScore) -> RowMeasurement:
        explained = max(self._meeting(found.listing.schema).explained, _LEAST_EXPLAINED)
        return replace(found, score=score.lower_bound + np.log(explained), score_error=score.error)

    def _with_verdict(self, found: RowMeasurement) -> RowMeasurement:
        listing, examples = found.listing, self._examples
        if examples.y is None:
            return replace(found, verdict="cannot tell", note="your rows have no labels")
        note = class_mismatch(listing.classes, examples.classes, listing.numeric)
        if not note and self._meeting(listing.schema).explained < _LEAST_EXPLAINED:
            note = "the columns that it shares with you say little of what you predict"
        if note:
            return replace(found, verdict="useless", note=note, purity=0)
        if note := self._enough(found):
            return replace(found, verdict="useless", note=note)
        if found.purity < _USEFUL_PURITY:
            note = f"only about {found.purity:.0%} of its rows resemble yours"
            # A table's columns have names, which vouch for more than an embedding's do.
            is_sure = found.score_error < _VAGUE_ERROR and not listing.table
            if found.purity <= _LEAST_PURITY and is_sure:
                return replace(found, verdict="useless", note=note)
            return replace(found, verdict="cannot tell", note=note)
        if listing.table and listing.table.outcome != examples.outcome:
            note = f"it predicts {listing.table.outcome!r}, and you {examples.outcome!r}"
            return replace(found, verdict="cannot tell", note=note, purity=_USEFUL_PURITY)
        return found

    def _enough(self, found: RowMeasurement) -> str:
        """A note if the learning curve is too flat for even rows like the learner's to help.

        While it still falls, sellers that each add little may add up, and small ones the more so.
        """
        own = self._examples.own
        is_outdone = self._examples.space.baseline and not self.headroom
        is_measured = len(own.y) >= _CURVE_ROWS * own.design_effect or is_outdone
        flat = _FLAT_HEADROOM if found.listing.rows >= len(own.y) else 2 * _NEGLIGIBLE_GAIN
        if not is_measured or self.headroom >= flat:
            return ""
        most = self.gain([self.worths(replace(found, purity=FULL_PURITY))[ladder.LADDER[-1]]])
        note = (
            "you already have enough rows: by your learning curve, its rows would remove "
            f"about {most:.1%} of the loss; `must_buy` buys them regardless"
        )
        return note if most < _NEGLIGIBLE_GAIN else ""

    def gain(self, worths: Sequence[Floats]) -> float:
        """The share of the squared error or log loss that rows of such `worths` would remove."""
        return self.headroom * self.curve.covered(worths) if self.headroom else 0.0

    def _shares(self, listing: RowDescription, score: RankScore) -> Floats:
        """Of the seller's rows, those like each of the learner's classes and labelled as such."""
        own = self._examples.own
        # A table's classes overlap too much to be told apart without their labels.
        shares = score.relevant * own.counts / len(own.y)
        if not listing.table:
            shares[own.counts > 0] = score.shares  # a class may be wholly held out
        if not own.classes:
            return shares
        theirs = matched_classes(listing.classes, own.classes)
        return np.asarray(shares * [name in theirs for name in own.classes])

    def _purity(self, listing: RowDescription, score: RankScore) -> float:
        """Classes that the learner lacks do not count against a seller, and are taken as even."""
        ours = matched_classes(listing.classes, self._examples.classes)
        shared = len({*ours} - {UNLABELLED})
        listed = max(len({*listing.classes} - {UNLABELLED}), shared, 1)
        return min(float(self._shares(listing, score).sum()) * listed / max(shared, 1), 1)

    def labels(self, found: RowMeasurement, bought: DeliveredMoments) -> Check | None:
        """The check on a delivery's labels, or None if they are not the learner's."""
        listing, classes = found.listing, self._examples.classes
        if self._examples.y is None or class_mismatch(listing.classes, classes, listing.numeric):
            return None
        meeting, bought = self._meeting(listing.schema), self._examples.in_own_words(bought)
        if meeting.translation:
            bought = bought.along(meeting.translation.kept)
        alike = found.purity >= FULL_PURITY
        numbered = alike and bool(classes) and are_numbers(classes)
        # Among other people, a table's columns may well bear otherwise on its outcome.
        alike = alike and not listing.table
        sample = as_sample(bought, classes)
        check = audit.labels(meeting.own, sample, bought.target_range, alike, numbered)
        is_other = listing.table and listing.table.outcome != self._examples.outcome
        if check.verdict is Verdict.FAILED and is_other:
            return replace(check, verdict=Verdict.NO_POWER)
        return check

    def review(self, found: RowMeasurement, bought: DeliveredMoments) -> RowMeasurement:
        """Labels settle what a preview, which has none, left open."""
        check, classes = self.labels(found, bought), self._examples.classes
        if check is None or found.ranked is None:
            return found
        if audit.RENUMBERED in check.figures:
            note = "class names mismatch: it numbers your classes in another order; renumber yours"
            return replace(found, verdict="useless", note=note, purity=0)
        if classes:
            theirs = np.array(matched_classes(bought.classes, classes), object)
            counts = np.array([bought.totals[theirs == name].sum() for name in classes])
            ranked = with_counts(found.ranked, counts * bought.rows, bought.rows)
            found = self._scored(found, ranked)
        if check.verdict is Verdict.PASSED and found.verdict != "useless":
            # They show that some of its rows are like the learner's, and not that all are.
            purity = max(found.purity, _USEFUL_PURITY)
            return replace(found, verdict="useful", note="", purity=purity)
        if found.verdict == "cannot tell":
            return replace(found, note=f"{found.note}, and its labels do not settle it", purity=0)
        return found

    def covariance(self, found: RowMeasurement) -> Floats:
        """Along the learner's real directions, which are the same for every listing."""
        if found.view is None:
            return np.zeros((len(self._real),) * 2)
        if translation := self._meeting(found.listing.schema).translation:
            whole = translation.covariance(found.view.along(translation.kept).covariance)
            return np.asarray(self._real @ whole @ self._real.T)
        return found.view.leading(len(self._real)).covariance

    @cached_property
    def headroom(self) -> float:
        examples, own = self._examples, self._examples.own
        if examples.y is None:
            return 0
        room = self.curve.headroom()
        if examples.space.baseline and len(own.classes) <= 2:
            # More rows improve only the linear score, which may never catch up with the baseline.
            scores = examples.inputs.features[:, -1:]
            outputs = class_probabilities(scores) if own.classes else scores
            existing = Objective.of(None, len(own.classes)).losses(own.y, outputs).mean()
            reachable = (1 - room) * np.nanmean(self.curve.losses)
            room = float(np.clip(1 - reachable / (existing or 1e-300), 0, room))
        return room * (_TABLE_REACH if examples.space.basis else 1)

    def worths(self, found: RowMeasurement) -> dict[float, Floats]:
        """At each rung, the learner's own rows of each class that a delivery is as good as."""
        listing, meeting = found.listing, self._meeting(found.listing.schema)
        own, useful = meeting.own, np.interp(found.purity, (_LEAST_PURITY, FULL_PURITY), (0, 1))
        if found.ranked is None or not useful:
            return dict.fromkeys(ladder.LADDER, 0 * own.counts)
        ranked = replace(found.ranked, relevant=1) if listing.table else found.ranked
        shares = self._shares(listing, ranked)
        shares = np.maximum(shares / max(self._purity(listing, ranked), _LEAST_PURITY), 1e-12)
        credited = replace(listing, rows=credited_rows(listing.rows, listing.dimension))
        variance = typical_variance(own.scatter / own.freedom) if own.freedom else own.scale
        noises = np.array([credited.noise(rung).cross for rung in ladder.LADDER])[:, None] / shares
        noises *= _COVARIANCE_NOISE * (1 if own.classes else _NUMERIC_NOISE)
        worths = useful * worth_in_rows(credited.rows * shares, noises**2, variance)
        return dict(zip(ladder.LADDER, worths * meeting.explained**2, strict=True))
