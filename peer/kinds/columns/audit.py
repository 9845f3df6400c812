"""Checking a delivery against its preview, and previews against each other for a resold draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times, union
from peer.kinds.columns.align import Places, Signal
from peer.kinds.columns.codes import Cells, Codebook, Runs, surprise
from peer.kinds.columns.fitting import OwnModel
from peer.models.linear import centre_and_scale
from peer.valuation.checks import Check, Verdict

_CELL_FALSE_ALARM = 1e-5
# In standard errors. It is this high because lucky previews are the ones that get bought.
_ALARM = 4.8
_TOLERATED_SHORTFALL = 0.1  # so small a loss of signal is no lie, however many rows make it sure
_ENOUGH_POWER = 1.25
_FEWEST_RUNS = 5

# The chance that a pair of independent draws is taken for one, whatever their data.
_FALSE_MATCH = 1e-8
_TWEAKED = 0.05
_MOST_TIMES = 16_384


def check_cells(shown: Cells, shown_book: Codebook, sold: Cells, sold_book: Codebook) -> Check:
    """The preview's cells, as delivered, must differ from it as often as the ladder says."""
    name = "delivered cells"
    shown, sold = shown_book.drawn(shown), sold_book.drawn(sold)
    empty = shown.codes >= shown_book.levels
    if not np.array_equal(shown.times, sold.times) or np.any(
        empty != (sold.codes >= sold_book.levels)
    ):
        evidence = "In the preview runs, the delivery has other times or other empty cells."
        return Check(name, Verdict.FAILED, evidence)
    levels = min(shown_book.levels, sold_book.levels)
    equal = shown_book.merged(shown.codes, levels) == sold_book.merged(sold.codes, levels)
    trials, agreed = np.sum(~empty, dtype=float), np.sum(equal & ~empty, dtype=float)
    copied = min(shown_book.keep, sold_book.keep) / max(shown_book.keep, sold_book.keep)
    due = copied + (1 - copied) / levels
    alarm = math.log(2 / _CELL_FALSE_ALARM)
    seen, unrelated = surprise(np.array([agreed, trials / levels]), np.array(trials), due)
    passed = Verdict.PASSED if unrelated > alarm else Verdict.NO_POWER
    verdict = Verdict.FAILED if seen > alarm else passed
    rate = float(agreed / max(trials, 1))
    evidence = (
        f"{rate:.1%} of {trials:,.0f} previewed cells came with the same level; "
        f"one draw at the agreed ε gives {due:.1%}."
    )
    return Check(name, verdict, evidence, {"agreement": rate, "expected": due})


@dataclass(frozen=True)
class _Contrast:
    """One kind of signal, inside the preview runs and between them."""

    inside: float
    between: float
    error: float
    alarm: float

    @property
    def shortfall(self) -> float:
        """In units of the alarm: above 1 fails."""
        if self.between > (1 - _TOLERATED_SHORTFALL) * self.inside or self.inside <= 0:
            return 0.0
        return (self.inside - self.between) / (self.alarm * self.error)

    @property
    def power(self) -> float:
        """The shortfall that no signal at all between the runs would give."""
        return self.inside / (self.alarm * self.error)


def comparable(
    shown: Cells, shown_book: Codebook, sold: Cells, book: Codebook
) -> tuple[Times, Floats, float]:
    """The preview and the delivery as one series, and how much less noise its preview runs have.

    Each cell becomes what it would be, on average, at the lower of the two rungs. A delivery that
    covers the preview at a higher rung needs no such loss. Its values are only clipped, since a few
    extreme ones would swamp the rest.
    """
    if book.keep >= shown_book.keep and len(union(shown.times, sold.times)) == len(sold.times):
        values = book.decode(sold.codes)
        return sold.times, values.clip(-1, 1, out=values), 1.0
    lower = min(shown_book, book, key=lambda each: each.keep)
    times = union(shown.times, sold.times)
    values = np.empty((len(times), sold.codes.shape[1]))
    for cells, own in sorted([(shown, shown_book), (sold, book)], key=lambda pair: pair[1].keep):
        copied = lower.keep / own.keep
        merged = own.merged(cells.codes, lower.levels)
        expected = copied * lower.decode(merged) + (1 - copied) * lower.scores.mean(axis=1)
        values[times.searchsorted(cells.times)] = expected
    return times, values, lower.keep / shown_book.keep


def check_signal(
    alone: OwnModel, sold: Signal, quieter: float, runs: Runs, first: int, last: int
) -> Check:
    """From `first` to `last`, the rows between the preview runs must hold as much signal as theirs.

    The protocol scatters the runs, so an honest seller's are a fair sample of its history.
    """
    name = "delivered signal"
    rows = slice(sold.times.searchsorted(first), sold.times.searchsorted(last, "right"))
    sold = replace(sold, times=sold.times[rows], values=sold.values[rows])
    centre = centre_and_scale(sold.values)[0]
    indices = union(runs.index(sold.times))
    starts = sold.times.searchsorted(indices * runs.length)
    totals = _learner_products(alone, sold, centre, starts)
    totals["persistence from step to step"] = _persistence(sold, centre, starts)
    contrasts = {
        what: contrast
        for what, (sums, sizes) in totals.items()
        if (contrast := _contrast(runs.shown(indices), sums, sizes, quieter))
    }
    if not contrasts:
        return Check(name, Verdict.NO_POWER, "The preview has too few runs to compare with.")
    what = max(contrasts, key=lambda what: contrasts[what].shortfall)
    verdict = Verdict.FAILED
    if contrasts[what].shortfall <= 1:
        what = max(contrasts, key=lambda what: contrasts[what].power)
        verdict = Verdict.PASSED if contrasts[what].power > _ENOUGH_POWER else Verdict.NO_POWER
    found = contrasts[what]
    if verdict is Verdict.NO_POWER:
        evidence = "The preview runs hold too little signal for its absence elsewhere to show."
    else:
        evidence = (
            f"Between the preview runs, the data's {what} is {found.between / found.inside:.0%} "
            f"of that inside them; an honest seller's is 100% ± {found.error / found.inside:.0%}."
        )
    worst = max(contrast.shortfall for contrast in contrasts.values())
    figures = {"inside": found.inside, "between": found.between, "share of alarm": worst}
    return Check(name, verdict, evidence, figures)


def _by_run(starts: Places, rows: Places, terms: Floats | None = None) -> Floats:
    """The sum of these rows' terms, or else their number, in each run."""
    return np.bincount(starts.searchsorted(rows, "right") - 1, terms, len(starts)).astype(float)


def _persistence(sold: Signal, centre: Floats, starts: Places) -> tuple[Floats, Floats]:
    """For each run, the summed products of values with those before them, and how many rows."""
    products = np.nan_to_num(sold.values - centre, copy=False)
    products[1:] *= products[:-1]  # NumPy copies what overlaps
    products[:1] = 0
    sums = np.add.reduceat(products, starts)
    return sums @ np.sign(sums.sum(axis=0)), np.diff(starts, append=len(products)).astype(float)


def _learner_products(
    alone: OwnModel, sold: Signal, centre: Floats, starts: Places
) -> dict[str, tuple[Floats, Floats]]:
    """As `_persistence`, of products with the learner's values, each dated by the seller's row."""
    own = alone.own
    series = np.column_stack([alone.residual, alone.target - alone.target.mean()])
    series /= np.maximum(series.std(axis=0), 1e-300)
    sums, read = np.zeros((2, len(starts))), np.zeros(len(sold.times), np.bool_)
    for lag in alone.inputs.lags_of(sold, own):
        moments = alone.inputs.moments(own, sold, [lag], alone.times)[:, 0]
        start, stop = sold.span(moments, own)
        met = stop > start
        values = np.nan_to_num(sold.read(moments[met], own) - centre, copy=False)
        # Weights from all rows alike favour neither side of the comparison.
        terms = values @ (values.T @ series[met]) * series[met] / len(moments)
        read[stop[met] - 1] = True
        sums += [_by_run(starts, stop[met] - 1, term) for term in terms.T]
    sizes = _by_run(starts, np.flatnonzero(read))
    return {
        "link with what the learner cannot yet explain": (sums[0], sizes),
        "link with the target": (sums[1], sizes),
    }


def _contrast(
    shown: NDArray[np.bool_], sums: Floats, sizes: Floats, quieter: float
) -> _Contrast | None:
    """Compare mean terms. Errors are taken run by run, since neighbouring rows are alike."""
    shown, sums, sizes = shown[sizes > 0], sums[sizes > 0], sizes[sizes > 0]
    count = int(shown.sum())
    if min(count, len(shown) - count) < _FEWEST_RUNS:
        return None
    inside, between = (sums[side].sum() / sizes[side].sum() for side in (shown, ~shown))
    within, without = (
        np.sum((sums[side] - mean * sizes[side]) ** 2) / (side.sum() - 1)
        for side, mean in ((shown, inside), (~shown, between))
    )
    # Signal that comes in bursts skews either side's variance, so each is a floor for the other.
    error = math.sqrt(
        max(within, without * quieter**2) * count / sizes[shown].sum() ** 2
        + max(within, without) * (len(shown) - count) / sizes[~shown].sum() ** 2
    )
    # The first correction of a normal quantile towards Student's.
    alarm = _ALARM * (1 + (_ALARM**2 + 1) / (4 * len(shown)))
    return _Contrast(float(inside), float(between), max(error, 1e-12), alarm)


def find_copies(previews: Sequence[tuple[Cells, Codebook]]) -> dict[int, int]:
    """Map each listing that shares a column's draw with an earlier one to the first such.

    Independent noise limits how often two previews agree, even on the same data. Rungs of one
    draw agree more often than that.
    """
    times, listings = np.unique(np.concatenate([c.times for c, _ in previews]), return_counts=True)
    times = times[listings > 1]
    times = times[:: 1 + len(times) // _MOST_TIMES]
    halves = np.hstack([_halves(cells, book, times) for cells, book in previews])
    owner = np.repeat(np.arange(len(previews)), [len(book.centres) for _, book in previews])
    keep = np.array([book.keep for _, book in previews])[owner]
    trials = (np.abs(halves).T @ np.abs(halves)).astype(np.float64)
    agreed = (trials + np.abs(halves.T @ halves)) / 2  # a column turned upside down counts too
    alarm = math.log(2 / _FALSE_MATCH)
    limit = (1 + np.outer(keep, keep)) / 2
    too_alike = (agreed > limit * trials) & (surprise(agreed, trials, limit) > alarm)
    # At the ends of the ladder, one draw agrees with itself barely more than two would. There the
    # noisy shares of the levels give it away, if the cells bear them out.
    shares = np.vstack([book.shares for _, book in previews])
    table = np.unique(shares, axis=0, return_inverse=True)[1].ravel()
    due = (1 + np.minimum.outer(keep, keep) / np.maximum.outer(keep, keep)) / 2
    fits = (agreed > (due - _TWEAKED) * trials) | (surprise(agreed, trials, due) < alarm)
    same = too_alike | (table[:, None] == table) & fits
    copy_of: dict[int, int] = {}
    for later, earlier in sorted(owner[np.argwhere(same)].tolist()):
        if earlier < later:
            copy_of.setdefault(later, copy_of.get(earlier, earlier))
    return copy_of


def _halves(cells: Cells, book: Codebook, times: Times) -> NDArray[np.float32]:
    """[time, column]: -1 for the lower half of the levels, 1 for the upper, 0 for no value."""
    _, places, rows = np.intersect1d(times, cells.times, assume_unique=True, return_indices=True)
    codes = cells.codes[rows]
    halves = np.zeros((len(times), codes.shape[1]), np.float32)
    halves[places] = np.where(codes < book.levels // 2, -1, codes < book.levels)
    return halves
