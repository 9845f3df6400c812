"""Verdicts on column listings, and the samples that would settle an open one."""

import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from peer import ladder
from peer.base.types import Floats, Times
from peer.kinds.buying import Measurement, Sample
from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import Cells, Codebook
from peer.kinds.columns.gain import Gains
from peer.kinds.columns.preview import HorizonFit, beaten, examine
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.wire import Description
from peer.kinds.evidence import DUMMIES, DummyTest
from peer.protocol.scopes import Spans

# Listings are ranked at one rung, so that a bolder preview earns no better rank.
_RANKING_RUNG = ladder.LN10
_QUARTERS = 4
_FEWEST_RUNS, _MOST_RUNS = 8, 40
_NEGLIGIBLE_GAIN = 0.01
_ROWS_TO_GIVE_UP = 100
# Of a listing that cannot be judged: what it would remove if it were of use, and that chance.
_HOPED_GAIN, _LEAST_CHANCE = 0.2, 0.1
# A useful listing that cannot yet be told has often beaten all but a few dummies, as junk seldom
# does. So the chance rises by this much more, over the last few only: by this power of them.
_MORE_CHANCE, _CHANCE_POWER = 0.5, 20
_TWO_LEVELS_WORTH = 0.1  # of a sample, since they cannot show a curve
_MOST_CURVE_GROWTH = 1.5  # from the rung that showed a curve to any other
# Each seller has a thread. More at work than there are cores would only take memory and turns.
_CORES = threading.Semaphore(os.cpu_count() or 1)

_Gain = Callable[[Mapping[int, float]], float]


@dataclass(frozen=True, kw_only=True)
class ColumnMeasurement(Measurement):
    description: Description
    cells: Cells  # the preview's; none if the seller was not reached
    book: Codebook  # of the preview
    findings: list[HorizonFit]  # for each of the plan, or none if too few training rows were met
    rung: float  # of the cells that were judged
    share: float = 0  # of the listing's training rows among them
    chance: float = _LEAST_CHANCE  # that it is of use, while that cannot be told
    exhausted: bool = False  # no more cells of two levels would tell


class ColumnSurvey:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def overlap(self, listed: Description, times: Times) -> float:
        """The share of these rows for which the listing's range has a value in time."""
        own = self._problem.own
        lags = self._problem.plan[0].lags_of(listed, own)
        if not lags:
            return 0.0
        ends = np.array([[listed.first_time], [listed.last_time + max(listed.step, own.step)]])
        start, stop = np.searchsorted(times, own.calendar.shift(ends, lags))
        return float(np.mean(stop - start) / len(times))

    def judged(
        self, blank: ColumnMeasurement, signal: Signal, rung: float, what: str
    ) -> ColumnMeasurement:
        """The measurement that these decoded cells give. `what` names them in a note."""
        problem, listed = self._problem, blank.description
        density = self._density(blank)
        findings = self._findings(listed, signal, rung, density)
        found = replace(blank, findings=findings, rung=rung, score=0.0, score_error=0.0)
        if not findings:
            note = f"{what} meets too few of the training rows to be judged"
            return replace(found, verdict="cannot tell", note=note)
        whole = self.overlap(listed, problem.training) * max(density.max(), 1e-9)
        share = min(findings[0].met / max(whole, 1e-9), 1)
        explained = fmean(each.straight + each.curved for each in findings)
        error = fmean(each.error for each in findings)
        book = listed.codebooks()[rung]
        shows_curves = book.levels > 2
        test = DummyTest(
            beaten=beaten(self._by_target([each.statistics for each in findings])),
            gain=explained,
            ceiling=(max(explained, 0) + 2 * error) / book.kept.max(),
            share_seen=share,
            can_refute=shows_curves and len(findings[0].preview.rows) >= _ROWS_TO_GIVE_UP,
        )
        if (note := test.note(what)) and not shows_curves:
            note += ", but two levels cannot show a curved effect"
        if note and _misses_gate(listed, problem):
            note += f"; it publishes a day at {listed.gate}, after the learner's gate"
        least_gain = max(_NEGLIGIBLE_GAIN, problem.settings.min_gain)
        found = replace(
            found,
            verdict=test.verdict(least_gain),
            note=note,
            share=share,
            chance=_LEAST_CHANCE + _MORE_CHANCE * (test.beaten / DUMMIES) ** _CHANCE_POWER,
            exhausted=test.is_hopeless(least_gain),
        )
        return self._scored(found, signal, density, test, error)

    def gains(self, found: Sequence[ColumnMeasurement], horizons: Sequence[Gains] = ()) -> _Gain:
        """The share of the loss that listings remove, each at its rung.

        `horizons` are the `moments` of the useful ones, if those are at hand.
        """
        useful = [index for index, each in enumerate(found) if each.verdict == "useful"]
        horizons = horizons or self.moments([found[index] for index in useful])
        losses = self._by_target([alone.loss + 1e-300 for alone in self._problem.alone])
        weights = losses / losses.sum(axis=0) / losses.shape[1]  # every target counts alike
        weighted = list(zip(weights.ravel().tolist(), horizons, strict=False))
        places = {index: place for place, index in enumerate(useful)}
        beyond = cache(lambda index, rung: _beyond_straight(found[index], rung))

        def gain(rungs: Mapping[int, float]) -> float:
            known = {places[index]: rung for index, rung in rungs.items() if index in places}
            straight = sum(weight * horizon.gain(known) for weight, horizon in weighted)
            # Whether two listings' curves differ is not known, so only the greater counts.
            curved = max(map(beyond, rungs, rungs.values()), default=0)
            return self._in_metric(straight + curved * (1 - straight))

        return gain

    def moments(self, found: Sequence[ColumnMeasurement]) -> list[Gains]:
        """For each horizon. Every listing must have findings."""
        previews = zip(*([each.preview for each in m.findings] for m in found), strict=True)
        residuals = [alone.residual for alone in self._problem.alone]
        return list(map(Gains, residuals, previews))

    def next_sample(self, found: ColumnMeasurement, is_held: bool) -> Sample | None:
        """One more quarter of the training rows, in runs that are long beside the lags."""
        problem, listed = self._problem, found.description
        own, lags = problem.own, problem.plan[0].lags_of(listed, problem.own)
        books = listed.codebooks()
        # Two levels that have told all that they can are no start on a sample with more.
        counts = is_held and not (found.exhausted and books[found.rung].levels <= 2)
        taken = int(_QUARTERS * found.share + 0.5) if counts else 0
        times = own.calendar.shift(problem.training, -min(lags, default=0))
        times = times[(times >= listed.first_time) & (times < listed.last_time + listed.step)]
        if taken >= _QUARTERS or not lags or len(times) < _QUARTERS * _FEWEST_RUNS:
            return None
        length = 4 * (max(lags) - min(lags) + 1)
        runs = int(np.clip(len(times) // (_QUARTERS * length), _FEWEST_RUNS, _MOST_RUNS))
        # A seller cannot guess the learner's values, and the same values give the same sample.
        seed = hashlib.sha256(own.values[: len(problem.training), 0].tobytes()).digest()
        order = np.random.default_rng(list(seed)).random((runs, _QUARTERS)).argsort(axis=1)
        edges = np.append(times, times[-1] + own.step)[
            np.arange(order.size + 1) * len(times) // order.size
        ]
        edges = edges - max(listed.step, own.step) // 2
        chosen = np.flatnonzero(order <= taken)
        spans = Spans.of(zip(edges[chosen].tolist(), edges[chosen + 1].tolist(), strict=True))
        hope, covered = _hope(found), self.overlap(listed, problem.held_out)
        return Sample(spans, lambda rung: self._in_metric(hope[rung] * covered))

    def _scored(
        self,
        found: ColumnMeasurement,
        signal: Signal,
        density: Floats,
        test: DummyTest,
        error: float,
    ) -> ColumnMeasurement:
        measures = {
            "preview_rows": len(found.findings[0].preview.rows),
            "preview_epsilon": found.rung,
            **test.measures,
        }
        if found.verdict != "useful":
            return replace(found, measures=measures, score_error=min(error, 1))
        rank, at, moments = {0: _RANKING_RUNG}, {0: found.rung}, self.moments([found])
        gain = self.gains([found], moments)
        score = gain(rank)
        if horizons := sorted(set(self._problem.settings.horizons)):
            gains = self._by_target([self._in_metric(each.gain(rank)) for each in moments])
            each = gains.mean(axis=1).tolist()
            measures |= {f"gain_h{h}": gain for h, gain in zip(horizons, each, strict=True)}
        # A series that is stamped too early would lose much of its gain if it were a step later.
        listed, own = found.description, self._problem.own
        later = self._findings(listed, signal, found.rung, density, max(listed.step // own.step, 1))
        measures["gain_on_time"] = gain(at)
        measures["gain_one_step_late"] = (
            self.gains([replace(found, findings=later)])(at) if later else 0
        )
        error = min(1, error * max(1, score / max(test.gain, 1e-9)))
        return replace(found, score=score, score_error=error, measures=measures)

    def _findings(
        self, listed: Description, signal: Signal, rung: float, density: Floats, late: int = 0
    ) -> list[HorizonFit]:
        books = listed.codebooks()
        coverage = density * self.overlap(listed, self._problem.held_out)
        findings = []
        for alone in self._problem.alone:
            lags = [lag + late for lag in alone.inputs.lags_of(listed, alone.own)]
            with _CORES:
                finding = examine(alone, signal, lags, books, rung, coverage) if lags else None
            if not finding:
                return []
            findings.append(finding)
        return findings

    def _density(self, found: ColumnMeasurement) -> Floats:
        """For each column, how often the learner's rows find a value, within the listing's range.

        The preview shows that for its runs. The listing's counts would be misled by a stray time.
        """
        listed, shown, own = found.description, found.cells, self._problem.own
        times = np.r_[self._problem.training, self._problem.held_out]
        if len(shown.times):
            moments = times - min(listed.step, own.step) // 2, times
            is_shown = np.all([listed.runs.shown(listed.runs.index(m)) for m in moments], axis=0)
            times = times[is_shown & (times >= shown.times[0]) & (times <= shown.times[-1])]
        if not len(shown.times) or not len(times):
            return np.asarray(listed.filled / listed.rows)
        signal = listed.signal(shown.times, found.book.decode(shown.codes))
        return np.asarray((~np.isnan(signal.read(times, own))).mean(axis=0))

    def _by_target(self, values: ArrayLike) -> Floats:
        """[horizon, target, ...], from one value for each of the problem's plan."""
        return np.reshape(values, (-1, len(self._problem.settings.targets), *np.shape(values)[1:]))

    def _in_metric(self, gain: float) -> float:
        """Evidence is in squared error."""
        return float(1 - max(1 - gain, 0) ** self._problem.alone[0].elasticity)


def _misses_gate(listed: Description, problem: Problem) -> bool:
    ours, theirs, times = problem.plan[0].gate, listed.gate, problem.held_out
    return bool(ours and theirs and (theirs.before(times) > ours.before(times)).all())


def _hope(found: ColumnMeasurement) -> dict[float, float]:
    """At each rung, what a listing may remove, times the chance. Finer levels may show far more."""
    coarse = 0 if found.exhausted else _TWO_LEVELS_WORTH
    return {
        rung: _HOPED_GAIN * found.chance * book.kept.max() * (1 if book.levels > 2 else coarse)
        for rung, book in found.description.codebooks().items()
    }


def _beyond_straight(found: ColumnMeasurement, rung: float) -> float:
    """The share of what a linear model leaves that the listing should remove at this rung."""
    books = found.description.codebooks()
    if found.verdict == "cannot tell":
        # So that a learner that insists on it asks for a rung that could show something.
        return _hope(replace(found, chance=_LEAST_CHANCE))[rung]
    if found.verdict == "useless" or not any(each.curved for each in found.findings):
        return 0
    curved = fmean(each.curved * each.preview.coverage.max() for each in found.findings)
    # A curve shows only in what further levels keep beyond the best of two.
    coarse = [book for book in books.values() if book.levels <= 2]
    least = max(coarse, key=lambda book: book.keep).kept.mean() if coarse else 0
    sold, shown = (max(books[at].kept.mean() - least, 0) for at in (rung, found.rung))
    return float(min(curved * min(sold / max(shown, 1e-9), _MOST_CURVE_GROWTH), 0.95))
