"""Lines in which the owner of a file can see how its columns were read. They hold true values."""

from collections.abc import Mapping, Sequence

import numpy as np

from peer.base.types import Floats
from peer.data.tables.layout import listed, quote


def describe_columns(
    names: Sequence[str], values: Floats, categories: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    lines = {}
    for name, column in zip(names, values.T, strict=True):
        empty = np.count_nonzero(np.isnan(column))
        if name in categories:
            found = categories[name]
            held = f"text with {len(found):,} categories, such as {listed(found[:5])}; "
        else:
            first = ", ".join("empty" if np.isnan(v) else f"{v:.10g}" for v in column[:3])
            least, most = (pick.reduce(column, initial=np.nan) for pick in (np.fmin, np.fmax))
            span = f"from {least:.10g} to {most:.10g}; " if empty < len(column) else ""
            held = f"starts {first}; {span}"
        lines[f"Column {quote(name)}"] = f"{held}empty cells: {empty:,}"
    return lines
