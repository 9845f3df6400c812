"""Column listings on the learner's side: measuring, appraising and inspecting them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer import ladder
from peer.base.errors import ProtocolError
from peer.base.types import Times
from peer.data.series import Series
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Appraisal, Ask, Sample, Task
from peer.kinds.columns import KIND, audit, held, wire
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.forecaster import lags_read
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.survey import ColumnMeasurement, ColumnSurvey
from peer.kinds.columns.training import ColumnTraining, backtest
from peer.models.loss import Backtest
from peer.privacy.response import EMPTY
from peer.protocol.offers import holds_columns, outline
from peer.protocol.scopes import Spans
from peer.v1 import columns_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check, Verdict

__all__ = ["ColumnMeasurement", "ColumnTask"]

# A higher rung is judged in place of a lower one once it holds this share as many rows.
_ENOUGH_OF_A_RUNG = 1 / 8


class ColumnTask(Task[ColumnMeasurement]):
    """Forecasting the learner's target from its own columns, the calendar and bought columns."""

    def __init__(self, settings: LearnerSettings, own: Series | None = None) -> None:
        """The learner's file is read, unless its series is given as `own`."""
        self.problem = Problem(settings, own)
        self._survey = ColumnSurvey(self.problem)

    def summary(self) -> dict[str, str]:
        lines = self.problem.series.summary()
        if gate := self.problem.plan[0].gate:
            lines["Gate"] = f"each day is forecast at {gate} on the day before"
        return lines

    def mismatch(self, listing: pb.Listing) -> str | None:
        if not holds_columns(listing):
            return "it holds rows, and this learner needs columns; ask a seller of time series"
        problem, found = self.problem, wire.unpack_description(listing)
        nearest = problem.plan[0]
        if not nearest.lags_of(found, problem.own):
            late = -(-found.delay // problem.own.step)
            needed = late + (1 if nearest.horizon else nearest.ahead)
            return (
                f"its delay is {late:,} of the learner's steps, so no value arrives in time for a "
                f"forecast; add {needed:,} to `lags`"
            )
        training, held_out = problem.training, problem.held_out
        trained, scored = (self._survey.overlap(found, times) for times in (training, held_out))
        if trained and scored:
            return None
        if trained or scored:
            part, times = ("held-out", held_out) if trained else ("training", training)
            remedy = "change `holdout`, or cut the learner's file to the times in common"
        else:
            part, times = "", np.r_[training[0], held_out[-1]]
            remedy = "check `time_format` and `timezone`, or ask for other dates"
        return (
            f"no times in common: it covers {_spell(found.first_time, found.last_time)}, and the "
            f"learner's {part + ' rows cover' if part else 'data covers'} "
            f"{_spell(times[0], times[-1])}; {remedy}"
        )

    def wanted(self, listing: pb.Listing) -> Spans:
        own, furthest = self.problem.own, self.problem.plan[-1]
        # The forecasts past the learner's last row read values up to their own times.
        ahead = max(furthest.ahead, min(furthest.target_lags, default=0))
        later = -min(lags_read(furthest, own, wire.unpack_description(listing)), default=0)
        steps = [-furthest.reach, ahead + max(later, 0)]
        first, last = own.calendar.shift(own.times[[0, -1]], steps).tolist()
        step = max(outline(listing).step, own.step)
        return Spans.of([(first - 3 * step, last + own.step // 2 + 1)])

    def measure(self, listing: pb.Listing, ask: Ask) -> ColumnMeasurement:
        listed = wire.unpack_description(listing)
        if not listing.preview_epsilon:
            return replace(_blank(listed), note="it shows no preview")
        rung = ladder.as_rung(listing.preview_epsilon)
        if rung is None:
            raise ProtocolError("the listing's preview_epsilon is not on the ladder")
        book = listed.codebooks()[rung]
        answer = ask(pb.Query(columns=columns_pb2.ColumnQuery()))
        cells = wire.unpack_cells(answer.columns.cells, book)
        check_preview(listed, cells.times)
        signal = listed.signal(cells.times, book.decode(cells.codes))
        return self._survey.judged(
            replace(_blank(listed), cells=cells, book=book), signal, rung, "its preview"
        )

    def review(self, measured: ColumnMeasurement | None, holding: Holding, /) -> ColumnMeasurement:
        cells, rungs = held.merged(KIND.current(holding))
        counts = {rung: np.count_nonzero(rows) for rung, rows in rungs.items()}
        rung = max(r for r, n in counts.items() if n >= _ENOUGH_OF_A_RUNG * max(counts.values()))
        newest, codes = held.described(holding), cells.codes[rungs[rung]]
        scores = newest.codebooks()[rung].refitted(codes).decode(codes)
        listed = measured.description if measured else newest
        books, signal = listed.codebooks(), listed.signal(cells.times[rungs[rung]], scores)
        found = self._survey.judged(
            measured or _blank(listed), signal, rung, "what was bought of it"
        )
        if measured is None:
            return found

        def told(each: ColumnMeasurement) -> float:
            return each.share * float(books[each.rung].kept.max())

        # What was found stands against cells that tell less, or not much more.
        if measured.verdict == "useful":
            outweighs = told(found) > (1 if found.verdict == "useful" else 4) * told(measured)
            return found if outweighs else measured
        return found if found.findings else measured

    def next_sample(self, measured: ColumnMeasurement, holding: Holding | None, /) -> Sample | None:
        return self._survey.next_sample(measured, holding is not None)

    def appraise(self, measurements: Sequence[ColumnMeasurement]) -> Appraisal:
        similarity = np.eye(len(measurements))
        if judged := [index for index, found in enumerate(measurements) if found.findings]:
            nearest = [replace(m, findings=m.findings[:1]) for m in measurements if m.findings]
            similarity[np.ix_(judged, judged)] = self._survey.moments(nearest)[0].similarity()
        previews = [(found.cells, found.book) for found in measurements]
        copy_of = audit.find_copies(previews) if previews else {}
        return Appraisal(similarity, copy_of, self._survey.gains(measurements))

    def shown_gain(self, reviewed: ColumnMeasurement, holding: Holding, epsilon: float, /) -> float:
        """An open verdict counts as measured: a sample in few stretches ties with some dummy."""
        if reviewed.findings and reviewed.verdict == "cannot tell":
            reviewed = replace(reviewed, verdict="useful")
        return super().shown_gain(reviewed, holding, epsilon)

    def inspect(self, measured: ColumnMeasurement, delivery: Delivery) -> list[Check]:
        listed, shown = measured.description, measured.cells
        book = listed.codebooks()[delivery.epsilon]
        cells = held.merged([delivery])[0]
        checks = [_check_complete(listed, cells)]
        if checks[0].verdict is Verdict.PASSED and len(shown.times):
            # A scope leaves out withdrawn rows, which the preview shows as empty.
            asked = delivery.spans.hold(shown.times) & (shown.codes != EMPTY).any(axis=1)
            due = Cells(shown.times[asked], shown.codes[asked])
            rows = np.isin(cells.times, due.times)
            previewed = Cells(cells.times[rows], cells.codes[rows])
            checks.append(audit.check_cells(due, measured.book, previewed, book))
            if checks[-1].verdict is not Verdict.FAILED and len(cells.times):
                times, values, quieter = audit.comparable(shown, measured.book, cells, book)
                sold = listed.signal(times, values)
                span = cells.times[0], min(cells.times[-1], shown.times[-1])
                alone = self.problem.alone[0]
                checks.append(audit.check_signal(alone, sold, quieter, listed.runs, *span))
        return checks

    def backtest(self, holdings: Mapping[str, Holding], origins: int) -> Backtest:
        return backtest(self.problem, held.bought_of(holdings), origins)

    def train(self, holdings: Mapping[str, Holding]) -> ColumnTraining:
        return ColumnTraining(self.problem, held.bought_of(holdings))


def _blank(listed: wire.Description) -> ColumnMeasurement:
    """Of a listing of which no cell has been seen."""
    rung = ladder.LADDER[0]
    return ColumnMeasurement(
        checks=[],
        score=0,
        score_error=0,
        measures={},
        verdict="cannot tell",
        description=listed,
        cells=Cells(np.zeros(0, np.int64), np.zeros((0, len(listed.names)), np.uint8)),
        book=listed.codebooks()[rung],
        findings=[],
        rung=rung,
    )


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
