"""Reading a listing's file, for a first draw or as its earlier draws did."""

from dataclasses import replace
from typing import Any

from peer.base.errors import InputError
from peer.data.series import Series, check_unmoved, read_series
from peer.home.settings import SellerSettings
from peer.kinds.columns.coding import Coding
from peer.kinds.selling import Block


def options(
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


def read(settings: SellerSettings, coding: Coding | None) -> Series:
    source, keywords = options(settings, coding)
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
