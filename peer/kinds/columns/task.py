"""Column listings on the learner's side: measuring, appraising and inspecting them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from peer import ladder
from peer.base.errors import InputError, ProtocolError
from peer.base.types import Floats, Times
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Appraisal, Ask, Measurement, Sample
from peer.kinds.columns import held, wire
from peer.kinds.columns.model import ColumnTraining, plan_lags, read_own
from peer.privacy.response import EMPTY
from peer.protocol.scopes import Spans
from peer.v1 import columns_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check, Verdict
from peer.valuation.columns import audit
from peer.valuation.columns.align import Signal
from peer.valuation.columns.baseline import Baseline
from peer.valuation.columns.codes import Cells, Codebook
from peer.valuation.columns.copies import find_copies
from peer.valuation.columns.design import Design, centre_and_scale
from peer.valuation.columns.gain import Gains
from peer.valuation.columns.preview import (
    DUMMIES,
    DummyTest,
    Preview,
    against_dummies,
    align_preview,
    strongest_lags,
)

_FEWEST_TRAINING_ROWS = 20
# Listings are ranked at one rung, so that a bolder preview earns no better rank.
_RANKING_RUNG = ladder.LN10


@dataclass(frozen=True, kw_only=True)
class ColumnMeasurement(Measurement):
    description: wire.Description
    cells: Cells
    book: Codebook
    previews: list[Preview]  # one for each horizon, or none if it meets too few training rows


class ColumnTask:
    """Regression of the learner's target on its own past and on bought columns.

    The learner's columns and their names are read from its file, unless they are given as `own`.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        seed: int,
        own: tuple[Signal, tuple[str, ...]] | None = None,
    ) -> None:
        self._settings, self._seed = settings, seed
        signal, self._names = own or read_own(settings)
        self._step = signal.step
        plan = plan_lags(settings)
        longest = max(plan[-1].target + plan[-1].bought)
        if longest * signal.step > int(signal.times[-1] - signal.times[0]):
            raise InputError(
                f"a lag of {longest:,} steps is longer than {settings.data}; "
                "lower `own_lags`, `lags` or `horizons`"
            )
        unscaled = np.zeros(len(self._names)), np.ones(len(self._names))
        times = signal.times[~np.isnan(signal.values[:, 0])]
        for lags in (plan[0], plan[-1]):  # every horizon is trained and scored on the same rows
            if len(times):
                times = times[Design(signal, lags, *unscaled).allows(times)]
        split = int(len(times) * (1 - settings.holdout))
        if split < _FEWEST_TRAINING_ROWS or split == len(times):
            raise InputError(
                f"{settings.data} leaves {split} rows to train on and {len(times) - split} to "
                f"score, but {_FEWEST_TRAINING_ROWS} and 1 are needed; add rows that have a "
                "target, or lower `own_lags` or `holdout`"
            )
        self._training, self._held_out = times[:split], times[split:]
        scaling = centre_and_scale(signal, until=times[split - 1])
        self._baselines = [
            Baseline.fit(Design(signal, lags, *scaling), self._training) for lags in plan
        ]
        losses = np.array([np.mean(b.residual**2) + 1e-30 for b in self._baselines])
        self._weights: list[float] = (losses / losses.sum()).tolist()
        self._nearest = self._baselines[0]

    def mismatch(self, listing: pb.Listing) -> str | None:
        if not listing.HasField("column_listing"):
            return "it holds rows, and this learner needs columns; ask a seller of time series"
        found = wire.unpack_description(listing)
        lags = self._nearest.design.lags
        if not lags.in_time(found.delay, self._step):
            late = -(-found.delay // self._step)
            needed = late + (1 if self._settings.horizons else lags.ahead)
            return (
                f"its delay is {late:,} of the learner's steps, so no value arrives in time for a "
                f"forecast; add {needed:,} to `lags`"
            )
        trained, scored = (self._overlap(found, t) for t in (self._training, self._held_out))
        if trained and scored:
            return None
        if trained or scored:
            part, times = ("held-out", self._held_out) if trained else ("training", self._training)
            remedy = "change `holdout`, or cut the learner's file to the times in common"
        else:
            part, times = "", np.r_[self._training[0], self._held_out[-1]]
            remedy = "check `time_format` and `timezone`, or ask for other dates"
        return (
            f"no times in common: it covers {_spell(found.first_time, found.last_time)}, and the "
            f"learner's {part + ' rows cover' if part else 'data covers'} "
            f"{_spell(times[0], times[-1])}; {remedy}"
        )

    def wanted(self, listing: pb.Listing) -> Spans:
        lags, own = self._baselines[-1].design.lags, self._nearest.design.own.times
        back = max(lags.bought) * self._step + 3 * max(listing.column_listing.step, self._step)
        # The forecasts past the learner's last row read values up to their own times.
        return Spans.of([(int(own[0]) - back, int(own[-1]) + lags.ahead * self._step + 1)])

    def review(self, measured: ColumnMeasurement | None, held: Holding) -> ColumnMeasurement | None:
        return measured

    def next_sample(self, measured: ColumnMeasurement, held: Holding | None) -> Sample | None:
        return None

    def measure(self, listing: pb.Listing, ask: Ask) -> ColumnMeasurement:
        description = wire.unpack_description(listing)
        rung = ladder.as_rung(listing.preview_epsilon)
        if rung is None:
            raise ProtocolError("the listing's preview_epsilon is not on the ladder")
        books = description.codebooks()
        answer = ask(pb.Query(columns=columns_pb2.ColumnQuery()))
        cells = wire.unpack_cells(answer.columns.cells, books[rung])
        check_preview(description, cells.times)
        values = books[rung].decode(cells.codes)
        signal = Signal(cells.times, values, description.step, description.delay)
        coverage = self._coverage(description)
        aligned = [align_preview(b, signal, books, rung, coverage) for b in self._baselines]
        previews = [preview for preview in aligned if preview] if all(aligned) else []
        score, error, measures = 0.0, 0.0, {}
        useless: str | None = "its preview meets too few of the training rows to be judged"
        if previews:
            pairs = list(zip(self._baselines, previews, strict=True))
            test = DummyTest.pooled(
                [against_dummies(*pair, np.random.default_rng(self._seed)) for pair in pairs]
            )
            previews = [
                strongest_lags(baseline, replace(preview, coverage=preview.coverage * test.trust))
                for baseline, preview in pairs
            ]
            gains = [each.gain({0: _RANKING_RUNG}) for each in self._gains([previews])]
            score = float(np.dot(self._weights, gains))
            error = min(1, test.error * max(1, score / max(test.explained, 1e-9)))
            beaten = int(np.sum(test.explained > test.dummies))
            horizons = sorted(set(self._settings.horizons))
            measures = {
                "preview_rows": len(previews[0].rows),
                "preview_gain": test.explained,
                "best_dummy": float(test.dummies.max()),
                "dummies_beaten": beaten,
                **{f"gain_h{h}": gain for h, gain in zip(horizons, gains, strict=False)},
            }
            tied = f"its preview fits {DUMMIES - beaten} of {DUMMIES} dummies as well as the target"
            useless = None if beaten == DUMMIES else tied
        return ColumnMeasurement(
            checks=[],
            score=score,
            score_error=error,
            measures=measures,
            verdict="useless" if useless else "useful",
            note=useless or "",
            description=description,
            cells=cells,
            book=books[rung],
            previews=previews,
        )

    def appraise(self, measurements: Sequence[ColumnMeasurement]) -> Appraisal:
        if not measurements:
            return Appraisal(np.zeros((0, 0)), {}, lambda _rungs: 0.0)
        if not all(found.previews for found in measurements):
            raise ValueError("only listings whose previews could be judged can be appraised")
        gains = self._gains([found.previews for found in measurements])
        weighted = list(zip(self._weights, gains, strict=True))

        def gain(rungs: Mapping[int, float]) -> float:
            return sum(weight * horizon.gain(rungs) for weight, horizon in weighted)

        copy_of = find_copies([(found.cells, found.book) for found in measurements])
        return Appraisal(gains[0].similarity(), copy_of, gain)

    def inspect(self, measured: ColumnMeasurement, delivery: Delivery) -> list[Check]:
        listed, shown = measured.description, measured.cells
        book = listed.codebooks()[delivery.epsilon]
        came = held.cells(delivery)
        order = np.argsort(came.times, kind="stable")
        cells = Cells(came.times[order], came.codes[order])
        checks = [_check_complete(listed, cells)]
        if checks[0].verdict is Verdict.PASSED:
            # A scope leaves out withdrawn rows, which the preview shows as empty.
            asked = delivery.spans.hold(shown.times) & (shown.codes != EMPTY).any(axis=1)
            due = Cells(shown.times[asked], shown.codes[asked])
            rows = np.isin(cells.times, due.times)
            previewed = Cells(cells.times[rows], cells.codes[rows])
            checks.append(audit.check_cells(due, measured.book, previewed, book))
            if checks[-1].verdict is not Verdict.FAILED and len(shown.times):
                times, values, quieter = audit.comparable(shown, measured.book, cells, book)
                sold = Signal(times, values, listed.step, listed.delay)
                end = shown.times[-1]
                checks.append(audit.check_signal(self._nearest, sold, quieter, listed.runs, end))
        return checks

    def train(self, holdings: Mapping[str, Holding]) -> ColumnTraining:
        bought = {name: held.decoded(holding) for name, holding in holdings.items()}
        return ColumnTraining(self._settings, self._baselines, self._held_out, self._names, bought)

    def _gains(self, listings: Sequence[Sequence[Preview]]) -> list[Gains]:
        """For each horizon, the gains of these listings, each given by its previews."""
        return list(map(Gains, self._baselines, zip(*listings, strict=True)))

    def _overlap(self, listed: wire.Description, times: Times) -> float:
        """The share of these rows for which the listing's range has a value in time."""
        lags = self._nearest.design.lags.in_time(listed.delay, self._step)
        if not lags:
            return 0.0
        ends = listed.first_time, listed.last_time + max(listed.step, self._step)
        start, stop = np.searchsorted(times, np.add.outer(ends, np.array(lags) * self._step))
        return float(np.mean(stop - start) / len(times))

    def _coverage(self, listed: wire.Description) -> Floats:
        """For each column, the share of the latest rows that it should have a value for."""
        steps = (listed.last_time - listed.first_time) / max(listed.step, self._step) + 1
        return np.minimum(listed.filled / steps, 1) * self._overlap(listed, self._held_out)


def check_preview(listed: wire.Description, times: Times) -> None:
    if (
        (np.diff(times) <= 0).any()
        or len(times) > listed.history_rows
        or len(listed.runs.preview_rows(times)) < len(times)
        or ((times < listed.first_time) | (times > listed.last_time)).any()
    ):
        raise ProtocolError("the preview's times must rise, within the listing's preview runs")


def _check_complete(listed: wire.Description, cells: Cells) -> Check:
    filled = (cells.codes != EMPTY).sum(axis=0)
    span = _spell(cells.times[0], cells.times[-1]) if len(cells.times) else "no times"
    ends = (cells.times[0], cells.times[-1]) if len(cells.times) else ()
    if len(cells.times) == listed.rows:
        complete = np.array_equal(filled, listed.filled) and ends == (
            listed.first_time,
            listed.last_time,
        )
    else:
        complete = bool(np.all(len(cells.times) - filled <= listed.rows - listed.filled))
    evidence = (
        f"{len(cells.times):,} rows with {filled.sum():,} values came, for {span}; the listing "
        f"has {listed.rows:,} with {listed.filled.sum():,}, for "
        f"{_spell(listed.first_time, listed.last_time)}."
    )
    return Check("delivered rows", Verdict.PASSED if complete else Verdict.FAILED, evidence)


def _spell(first: int, last: int) -> str:
    ends = np.datetime_as_string(np.array([first, last], "datetime64[us]"), unit="s")
    return " to ".join(ends).replace("T", " ") + " UTC"
