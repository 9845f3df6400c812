"""Noising a column, beside OpenDP's randomised response with the same levels and odds."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import opendp.prelude as dp

from peer import ladder
from peer.data.series import Series
from peer.home.settings import SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.privacy import response
from scripts.benchmarks.table import Row, faster, medians

HOUR = 3_600_000_000
TOP = ladder.LADDER[-1]
OPENDP_VALUES = 3_000  # it takes one value a call, so its time for each does not depend on this


def compare(count: int) -> Iterator[Row]:
    values = np.random.default_rng(0).normal(size=(count, 1))
    series = Series(np.arange(count) * HOUR, values, ("x",), HOUR)
    settings = SellerSettings(data=Path(), name="x", columns=["x"], epsilon=TOP)
    draft = ColumnDraft(settings, TOP, [], series=series)
    channel = response.separate_noise(count, 1).channels[TOP]
    respond = dp.m.make_randomized_response(list(range(channel.levels)), channel.truthful)
    levels = [index % channel.levels for index in range(OPENDP_VALUES)]
    ours, theirs = medians(draft.draw, lambda: list(map(respond, levels)))
    # A draw finds the levels, quantises, and then releases each value once at every rung.
    ours, theirs = ours / count / len(ladder.LADDER), theirs / OPENDP_VALUES
    yield faster(f"Noising a column of {count:,}, each response", ours, "OpenDP", theirs, 1_000)


def rows(_folder: Path) -> Iterator[Row]:
    dp.enable_features("contrib")
    for count in (25_000, 1_000_000):
        yield from compare(count)
