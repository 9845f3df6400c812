"""Column listings on the seller's side: the rows that are new, and their one draw."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import clock, limits, progress
from peer.base.errors import InputError
from peer.base.types import Times
from peer.data.series import Series, check_rows, check_unmoved, in_phase, read_series
from peer.home.holdings import Holding
from peer.home.settings import SellerSettings
from peer.kinds.columns import KIND, exposure, held
from peer.kinds.columns.codes import Scheme, newest
from peer.kinds.columns.coding import Coding, recorded, unspent_times
from peer.kinds.columns.fingerprints import (
    Directions,
    are_followed,
    directions_of,
    fingerprints,
    have_moved,
)
from peer.kinds.selling import Block, Blocks, Draft, Exposure
from peer.privacy import categories, drift, levels
from peer.protocol.scopes import Spans


class ColumnDraft(Draft):
    """The rows of a series that no earlier block has drawn, from `not_before` on.

    The series is read from the listing's file unless one is given.
    """

    def __init__(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        series: Series | None = None,
        not_before: int | None = None,
    ) -> None:
        self._blocks = blocks
        self._coding = coding = Coding.load(blocks) if blocks else None
        series = series or read_listed(settings, coding)
        self._top_rung, self._gate = top_rung, settings.daily_gate
        self._preview_rung = min(settings.preview_rung, top_rung)
        drawn = np.concatenate([series.times[:0], *(block["times"] for block in blocks)])
        if coding:
            series = as_drawn(settings, series, coding, blocks[0])
            phase = series.step, int(drawn[0])
            times, rows = in_phase(series.times, *phase)
            series = replace(series, times=times, values=series.values[rows])
            drawn = in_phase(drawn, *phase)[0]
        self._scheme = coding.scheme if coding else _first_scheme(settings, series)
        new = ~np.isin(series.times, drawn, assume_unique=True)
        skipped = new & (not_before is not None and series.times < not_before)
        series.refuse_undeclared(series.times[new & ~skipped])
        # A row with no value may yet get one, which it could not once it was drawn.
        blank = new & np.isnan(series.values).all(axis=1)
        if blank.all():
            raise InputError(f"{settings.data} has no value for sale in any row; fill some in")
        self._blank_rows, self.withheld_records = int(blank.sum()), 0
        self.skipped_records = int((skipped & ~blank).sum())
        kept = ~(blank if coding else blank | skipped)
        self._series = series = replace(
            series, times=series.times[kept], values=series.values[kept]
        )
        self._new = (new & ~skipped)[kept]
        if not coding and (fault := _too_little(self._scheme, series)):
            raise InputError(fault)
        self._waiting = np.isin(series.times, unspent_times(blocks, not_before))
        if len(drawn) + self.new_records > limits.MAX_SERIES_ROWS:
            raise InputError(
                f"a listing holds at most {limits.MAX_SERIES_ROWS:,} rows; "
                "publish the later rows as another listing"
            )
        if settings.live:  # a mistyped year would leave no later row for the daemon to draw
            past = max(int(series.times.searchsorted(clock.now())), 1)
            ahead = series.times[past:], series.values[past:]
            check_rows(
                ahead, int(series.times[past - 1]), series.step, settings.steps_ahead(series.step)
            )

    def withhold(self, times: Spans) -> None:
        """Were such rows drawn, the listing's count would tell of each as it came."""
        series, gone = self._series, times.hold(self._series.times)
        self.withheld_records = int((self._new & gone).sum())
        self._new, self._waiting = self._new & ~gone, self._waiting & ~gone
        self._series = replace(series, values=np.where(gone[:, None], np.nan, series.values))

    @property
    def new_records(self) -> int:
        return int(self._new.sum())

    @property
    def new_times(self) -> Times:
        return self._series.times[self._new]

    @property
    def columns(self) -> tuple[str, ...]:
        return self._series.names

    def summary(self) -> dict[str, str]:
        lines, scheme = self._series.summary(), self._scheme
        if drawn := int((~self._new).sum()) - self.skipped_records - self.withheld_records:
            lines["Already drawn"] = f"{drawn:,} of these rows, which stay as they were drawn"
        if self.skipped_records:
            lines["Skipped"] = f"{self.skipped_records:,} rows that may have been drawn before"
        if self._blank_rows:
            lines["Empty"] = (
                f"{self._blank_rows:,} more rows, which are drawn once they have a value"
            )
        if self.withheld_records:
            lines["Withdrawn"] = f"{self.withheld_records:,} new rows, which are not drawn"
        lines["Public"] = (
            "to trusted peers: the column names, every row's time, which cells are empty, and "
            "a noisy outline of each column's distribution"
        )
        if self._preview_rung:
            lines["Public"] += (
                ". About one row in eight of the first draw is shown free, as the preview"
            )
        if self._series.categories:
            lines["Public categories"] = self._categories()
        if self._gate:
            lines["Gate"] = f"each day's values are out by {self._gate} on the day before"
        if scheme.changes:
            lines["Sold"] = (
                "each value's change since the step before. ε covers a jump of any size at any "
                "one time; one value enters two changes, and is covered by 2ε"
            )
        for title, rung in (("cap", self._top_rung), ("preview", self._preview_rung)):
            if rung:
                lines[f"At the {title}, ε = {ladder.label(rung)}"] = self._meaning(rung)
        return lines | self._drift()

    def exposure(self) -> Exposure | None:
        if not self.new_records or _too_little(self._scheme, self._series):
            return None
        with progress.bar("Measuring what a learner would recover"):
            return exposure.measure(self._scheme, self._series, self._top_rung, self._preview_rung)

    def fingerprints(self) -> NDArray[np.uint64]:
        times = self._series.times
        new = None if self._has_moved else self._new
        return np.concatenate([fingerprints(times, c, new) for c in self._series.values.T])

    @cached_property
    def _has_moved(self) -> bool:
        """Then every row is under another time, and those that look new were drawn too."""
        series = self._series
        return have_moved(_directions(self._blocks), series.times, series.values, series.step)

    def fingerprints_apart(self) -> NDArray[np.uint64]:
        if self._has_moved:
            return self.fingerprints()
        times, values = self._series.times[self._new], self._series.values[self._new]
        return np.unique(np.concatenate([fingerprints(times, column) for column in values.T]))

    def repeats(self, blocks: Blocks) -> bool:
        return are_followed(_directions(blocks), self._series.times, self._series.values, self._new)

    def follows(self, holding: Holding) -> bool:
        if holding.listing.WhichOneof("kind") not in KIND.arms:
            return False
        bought = held.Bought.of(holding).signal
        theirs = directions_of(bought.times, bought.values, np.ones(len(bought.times), bool))
        return are_followed(theirs, self._series.times, self._series.values, self._new)

    def draw(self) -> Block:
        with progress.bar("Drawing noise"):
            coding = self._coding or Coding.found(self._scheme, self._series)
            records, top = coding.records(self._series), self._top_rung
            if self._coding:
                codes, found = coding.draw_later(records[self._waiting], records[self._new], top)
            else:
                codes, found = coding.draw(records, top), coding.stored()
        times = self._series.times
        return {
            **found,
            "version": coding.version,
            "times": times[self._new],
            "codes": codes,
            "directions": directions_of(times, self._series.values, self._new),
        }

    def _meaning(self, rung: float) -> str:
        rows = self._coding.history_rows if self._coding else self.new_records
        channel = self._scheme.noise(rows, len(self.columns)).channels[rung]
        record = "row" if self._scheme.joint else "change" if self._scheme.changes else "value"
        level = "cell" if self._scheme.joint else "level"
        return (
            f"each {record} becomes one of {channel.levels} {level}s, and its true {level} is "
            f"released {channel.truthful:.0%} of the time (a blind guess gets "
            f"{1 / channel.levels:.0%})"
        )

    def _categories(self) -> str:
        if self._coding:
            return ", ".join(name for name in self._coding.names if name not in self.columns)
        return (
            "some of the commonest of those above, up to 8 for a column, selected privately. "
            "A name that one row alone holds gets out with a chance under "
            f"δ = {categories.LONE_NAME_CHANCE:g}"
        )

    def _drift(self) -> dict[str, str]:
        """The share goes by true values. So it comes with no advice: acting on it would show."""
        coding = self._coding
        if not coding or not self.new_records:
            return {}
        bounds = coding.sets[coding.current].bounds
        share = drift.outside(coding.records(self._series)[self._new], bounds) / self.new_records
        lacking = coding.window - self.new_records - int(self._waiting.sum())
        outcome = (
            "This listing's levels never change"
            if not coding.scheme.drifts
            else f"The next private test for new levels comes after {lacking:,} more rows"
            if lacking > 0
            else "The draw tests in private whether they need new levels"
        )
        return {"Drift": f"{share:.0%} of the new rows lie outside the levels' range. {outcome}"}


def read_options(
    settings: SellerSettings, coding: Coding | None
) -> tuple[SellerSettings, dict[str, Any]]:
    """The source and the keywords for `read_series`.

    A category that is not public must be read as it is: were it left empty, that would show.
    """
    forecasts = {"issued": settings.issued, "ahead": settings.daily_gate or settings.ahead}
    if coding is None:
        has_cells = not settings.separate and settings.release == "values"
        return settings, {**forecasts, "text": settings.columns if has_cells else ()}
    text = [coding.columns[at] for at in coding.text]
    source = settings.model_copy(update={"categorical": [*settings.categorical, *text]})
    return source, {**forecasts, "text": text}


def read_listed(settings: SellerSettings, coding: Coding | None) -> Series:
    source, keywords = read_options(settings, coding)
    return read_series(source, settings.columns, **keywords)


def as_drawn(settings: SellerSettings, series: Series, coding: Coding, first: Block) -> Series:
    """A later reading, on the first draw's calendar. It is refused if its records have moved."""
    if [name.casefold() for name in series.names] != [name.casefold() for name in coding.columns]:
        raise InputError(
            f"{settings.name} was drawn from the columns {list(coding.columns)}, "
            f"but now reads {list(series.names)}; restore them"
        )
    if "calendar" not in first:
        check_unmoved(settings, series)
    return replace(series, step=coding.calendar.step, spacing=coding.calendar.spelt())


def _directions(blocks: Blocks) -> Directions:
    stored = (block["directions"] for block in blocks if "directions" in block)
    return np.vstack([np.empty((0, 3), np.int64), *stored])


def _first_scheme(settings: SellerSettings, series: Series) -> Scheme:
    if len(series.names) > limits.MAX_COLUMNS:
        raise InputError(f"a listing holds at most {limits.MAX_COLUMNS} columns; name fewer")
    settings.check_gate(series.calendar)
    if len(set(series.names)) < len(series.names):
        raise InputError("two of the columns for sale have one name; rename one in the file")
    joint = bool(series.categories) or (len(series.names) > 1 and not settings.separate)
    return newest(joint=joint, changes=settings.release == "changes")


def _too_little(scheme: Scheme, series: Series) -> str | None:
    """Why a history cannot be drawn well. Only public facts decide: times and empty cells."""
    needed = levels.FEWEST_VALUES * len(series.names)
    counts = (~np.isnan(recorded(scheme, series))).sum(axis=0)
    what = "changes from one step to the next" if scheme.changes else "values"
    for name, count in zip(series.names, counts, strict=True):
        if count < needed:
            return (
                f"column {name!r} has {count:,} {what}, too few to find its levels in private; "
                f"publish once it has {needed:,} ({levels.FEWEST_VALUES} for each column listed)"
            )
    return None
