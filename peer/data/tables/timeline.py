"""From a table's time columns to the time of each row, in UTC."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base import zones
from peer.base.calendar import Calendar
from peer.base.errors import InputError
from peer.base.types import Times
from peer.base.zones import DAY
from peer.data.source import Source
from peer.data.tables.arrow import flags, to_numpy
from peer.data.tables.layout import quote
from peer.data.tables.parts import as_text, join_parts
from peer.data.tables.table import Cells
from peer.data.tables.times import Stamps, parse_times
from peer.data.tables.zones import offsets_of_names, skipped, to_utc, whole_days

_MINUTE = DAY // 1_440


@dataclass(frozen=True)
class Timeline:
    times: Times  # in the file's order
    cells: Cells  # as they were written
    clock: Calendar  # the zone of the times and whether they are dates, with no step
    note: str
    intervals: bool
    local: bool  # the times went through the rules of daylight saving
    rows: NDArray[np.intp] | slice  # those of the table that have a time


def read_timeline(
    parts: Sequence[Cells],
    source: Source,
    *,
    step: int = 0,
    blank: NDArray[np.bool_],
    groups: Times | None = None,
) -> Timeline:
    """`blank` rows hold no value. `step` is 0 unless it is known."""
    cells, stamps = _stamps(parts, source)
    zone = _zone(cells, source)
    rows: NDArray[np.intp] | slice = slice(None)
    clock = Calendar(step)
    if (wall := whole_days(stamps, zone, step)) is not None:
        # Daily rows stay 24 hours apart, so that a lag of one step always finds the day before.
        clock = Calendar(step, dates=not (stamps.zoned.any() or wall[0] % DAY), zone=zone)
        times = clock.from_wall(wall)
    else:
        # An export may keep an empty row for the hour that the clocks skipped.
        if blank.any() and not (unreal := blank & skipped(stamps, zone)).all() and unreal.any():
            rows = np.flatnonzero(~unreal)
            cells = cells.take(rows)
            stamps = replace(stamps, micros=stamps.micros[rows], zoned=stamps.zoned[rows])
        times = to_utc(stamps, cells, source, None if groups is None else groups[rows])
    how = "the zone is stated in the file" if stamps.zoned.all() else f"taken as {zone}"
    if source.period_minutes:
        how = f"periods of {source.period_minutes} minutes from midnight in {zone}"
    elif zones.fixed_offset(clock.zone) is None:
        how = f"days in {zone}, without daylight saving"
    note = f"{quote(cells.written(0))} read as {stamps.spelling}; {how}"
    local = wall is None and not stamps.zoned.all()
    return Timeline(times, cells, clock, note, stamps.intervals, local, rows)


def read_latest_instants(cells: Cells, source: Source) -> Times:
    """For each cell, the latest instant that it can mean."""
    plain = source.model_copy(update={"period_minutes": None})
    try:
        stamps = _stamps([cells], plain)[1]
    except InputError:
        if source.time_format is None:
            raise
        stamps = _stamps([cells], plain.model_copy(update={"time_format": None}))[1]
    latest = np.maximum(*zones.from_wall(stamps.micros, source.timezone))
    return np.where(stamps.zoned, stamps.micros, latest)


def _zone(cells: Cells, source: Source) -> str:
    """The setting, or else the place that stored times name."""
    stored = getattr(cells.values.type, "tz", None)
    if stored and source.timezone == "UTC":
        with suppress(InputError):
            zones.named(stored)
            return str(stored)
    return source.timezone


def _stamps(parts: Sequence[Cells], source: Source) -> tuple[Cells, Stamps]:
    dated = parts[:-1] if source.period_minutes else parts
    if not dated:
        raise InputError("`period_minutes` needs a date and a period; name both columns in `time`")
    cells = join_parts(dated, source.time_format)
    stamps = parse_times(cells, source.time_format, joined=len(dated) > 1)
    if stamps.zone_names is not None:
        stamps = _with_named_offsets(stamps, cells, source.timezone)
    if source.period_minutes:
        stamps = _with_periods(stamps, cells, parts[-1], source.period_minutes, source.timezone)
    return cells, stamps


def _with_named_offsets(stamps: Stamps, cells: Cells, zone: str) -> Stamps:
    """Abbreviations are shared between places, so only `timezone` says what one means."""
    assert stamps.zone_names is not None
    found = stamps.zone_names.dictionary_encode()
    rows = np.flatnonzero(flags(found.is_valid()))
    names = found.dictionary.to_pylist()
    years = stamps.micros[rows].astype("M8[us]").astype("M8[Y]").astype(np.int64) + 1970
    pairs, which = np.unique(
        years * len(names) + to_numpy(found.indices)[rows], return_inverse=True
    )
    named = [names[at] for at in pairs % len(names)]
    offsets = offsets_of_names(named, (pairs // len(names)).tolist(), zone)
    fixed = (zones.fixed_offset(zone) or None) if len(names) == 1 else None
    offsets = [
        0 if name in ("UTC", "GMT") else fixed or offset
        for name, offset in zip(named, offsets, strict=True)
    ]
    if None in offsets:
        raise cells.error(
            rows[(which == offsets.index(None)).argmax()],
            f"has a zone's abbreviation that is not one of {zone}; set `timezone` to the place, "
            'such as "America/New_York", or to its offset',
        )
    stamps.micros[rows] -= np.array(offsets, np.int64)[which]
    stamps.zoned[rows] = True
    return stamps


def _with_periods(days: Stamps, dates: Cells, periods: Cells, minutes: int, zone: str) -> Stamps:
    """Periods count the time that passes, so a day on which the clocks change has more or fewer."""
    if (timed := days.micros % DAY != 0).any():
        raise dates.error(int(timed.argmax()), "has a time of day; remove `period_minutes`")
    text = as_text(periods)
    if (wrong := ~flags(pc.match_substring_regex(text, r"^0*[1-9]\d{0,3}$"))).any():
        raise periods.error(int(wrong.argmax()), "is not a period's number from 1; correct it")
    midnight, following = (zones.from_wall(days.micros + ahead, zone)[0] for ahead in (0, DAY))
    starts = midnight + (to_numpy(text.cast("int64")) - 1) * minutes * _MINUTE
    if (late := starts >= following).any():
        raise periods.error(
            int(late.argmax()),
            f"is past the end of its day in {zone}; check `period_minutes` and `timezone`",
        )
    return Stamps(starts, np.ones(len(starts), bool), days.spelling)
