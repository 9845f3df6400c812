"""Numbers, times and other people's text, as the page spells them."""

from collections.abc import Sequence
from datetime import datetime

from peer import ladder
from peer.base import clock
from peer.base.text import plain

_NAMES_SHOWN = 6


def printable(text: str) -> str:
    """The whole text, with any character that is invisible or reorders others spelt out."""
    return text if text.isprintable() else "".join(map(plain, text))


def money(major: float) -> str:
    return f"{major:,.2f}".replace("-", "−")


def percent(share: float) -> str:
    return f"{round(share, 3) + 0:.1%}".replace("-", "−")


def number(value: float) -> str:
    return (f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}").replace("-", "−")


def epsilon(value: float) -> str:
    """A rung by its name and, if that is a logarithm, its value. Sums of rungs are rounded up."""
    rung = ladder.as_rung(value)
    if rung is None:
        return f"{-(-value * 100 // 1) / 100:g}"
    return ladder.label(rung) + (f" ≈ {rung:.1f}" if rung in (ladder.LN10, ladder.LN60) else "")


def time(when: int | str) -> str:
    """From microseconds, or from ISO text in UTC."""
    moment = datetime.fromisoformat(when) if isinstance(when, str) else clock.to_datetime(when)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def listed(names: Sequence[str]) -> str:
    if len(names) > _NAMES_SHOWN + 1:
        names = [*names[:_NAMES_SHOWN], f"{len(names) - _NAMES_SHOWN} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "nobody"


def interval(share: float, error: float) -> str:
    """Two standard errors either way."""
    return f"{percent(share - 2 * error)} to {percent(min(share + 2 * error, 1))}"
