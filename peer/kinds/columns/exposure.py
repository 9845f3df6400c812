"""Measuring exposure: a trial draw of the seller's own columns, and a learner's best guess at them.

The trial has noise of its own and goes nowhere, so it spends no privacy.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from peer import ladder
from peer.base.types import Floats
from peer.data.series import Series
from peer.kinds.columns import recovery, schemes
from peer.kinds.columns.coding import Coding
from peer.kinds.columns.runs import Runs
from peer.kinds.exposure import Exposed, Exposure, Recovery
from peer.privacy.response import EMPTY

_MOST_ROWS = 2**19  # the latest: a year of minutes
# What changes give away of a slow swing depends on how the noise happens to add up.
_TRIALS_OF_CHANGES = 5
_WORTH_TELLING = 0.1  # by which the worst trial may exceed the middle one


def measure(scheme: schemes.Scheme, series: Series, cap: float, preview: float) -> Exposure:
    series = replace(series, times=series.times[-_MOST_ROWS:], values=series.values[-_MOST_ROWS:])
    trials = _TRIALS_OF_CHANGES if scheme.changes else 1
    found = [_trial(scheme, series, cap, preview) for _ in range(trials)]
    columns = [_typical(column) for column in zip(*found, strict=True)]
    as_changes = None
    if not scheme.changes and not series.categories:
        worst = max(columns, key=_most)
        other = schemes.newest(joint=scheme.joint, changes=True)
        (as_changes,) = _trial(other, series, cap, 0, only=worst.name)
    return Exposure(series.times, columns, as_changes)


def _typical(trials: Sequence[Exposed]) -> Exposed:
    middle = sorted(trials, key=_most)[len(trials) // 2]
    previews = [trial.preview for trial in trials if trial.preview]
    return replace(
        middle,
        cap=_summed_up(middle.cap, [trial.cap for trial in trials]),
        preview=middle.preview and _summed_up(middle.preview, previews),
    )


def _summed_up(shown: Recovery, trials: Sequence[Recovery]) -> Recovery:
    """Each figure's median, and its worst where that is well above."""
    shares, worst = {}, {}
    for what in shown.shares:
        found = sorted(trial.shares[what] for trial in trials)
        shares[what] = found[len(found) // 2]
        if found[-1] - shares[what] > _WORTH_TELLING:
            worst[what] = found[-1]
    return replace(shown, shares=shares, worst=worst)


def _most(column: Exposed) -> float:
    return max(column.cap.shares.values())


def _trial(
    scheme: schemes.Scheme, series: Series, cap: float, preview: float, only: str | None = None
) -> list[Exposed]:
    coding = Coding.found(scheme, series)
    records = coding.records(series)
    codes = coding.draw(records, cap)
    truths = series.values if scheme.changes else coding.sets[0].outputs(records)
    # Which cells are empty, and which times have no row, is public.
    late = np.r_[0, series.times[1:] - series.calendar.shift(series.times[:-1], 1)]
    skipped = np.maximum(np.rint(late / series.step), 0)
    absent = int(skipped.sum())
    gaps = np.column_stack([np.isnan(series.values), skipped > 0])
    hidden = np.ones(len(records), bool)
    hidden[Runs.of(series.step, len(records)).preview_rows(series.times)] = False

    def seen(rung: float, *, is_preview: bool) -> Floats:
        own = codes[ladder.LADDER.index(rung)]
        own = np.where(hidden[:, None], EMPTY, own) if is_preview else own
        return coding.decoder(rung).refitted(own).decode(own)

    def recovered(rung: float, scores: Floats, at: int) -> Recovery:
        truth, times = truths[:, at], series.times
        guess = recovery.guess(scores, at, truth, times, gaps, are_changes=scheme.changes)
        shares = recovery.shares(times, series.step, truth, guess)
        return Recovery(rung, guess, shares, with_gaps=recovery.with_gaps(truth, guess, absent))

    sold, shown = seen(cap, is_preview=False), seen(preview or cap, is_preview=True)
    return [
        Exposed(
            name,
            truths[:, at],
            recovered(cap, sold, at),
            recovered(preview, shown, at) if preview else None,
        )
        for at, name in enumerate(coding.names)
        if only in (None, name)
    ]
