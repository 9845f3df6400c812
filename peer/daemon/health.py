"""Whether a peer can do its work, as `peer health`, `peer status` and the metrics all tell it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from peer.base import clock, limits
from peer.home.home import LIVE_FILE, Home
from peer.home.obstacles import Obstacle
from peer.protocol.listings import outline

# These load NumPy, which the status of a peer that neither sells nor subscribes can do without.
if TYPE_CHECKING:
    from peer.live.state import Progress, Setup
    from peer.seller.shelf import Item

_DRAWS_READ = 8  # enough to span the wait between two batches that each came in pieces
_LEEWAY, _GRACE_MICROS = 1.5, 600 * limits.MICROS_PER_SECOND  # as in deploy/alerts.yaml


@dataclass(frozen=True)
class FeedAge:
    """Of a listing that grows, or of a model's updates."""

    name: str
    last: int  # by the clock, when it last gained a row
    interval: int  # how long it usually waits for one

    @property
    def has_stopped(self) -> bool:
        return clock.now() - self.last > _LEEWAY * self.interval + _GRACE_MICROS


def of_listings(
    home: Home, items: Mapping[str, Item], fault: Callable[[Item], str | None]
) -> Iterator[Obstacle]:
    """What is listed and not served. `fault` says why a live listing's file gives no rows."""
    from peer.seller import controls

    if home.settings.seller and controls.is_paused(home):
        cause = "this home was restored, and serves nothing: it has lost your later decisions"
        remedy = "repeat any later `untrust` or `withdraw`, then run `peer resume`"
        yield Obstacle("", cause, remedy)
        return
    for settings in home.settings.seller:
        if (item := items.get(settings.name)) is None:
            cause = f"{settings.name} is not served: it has no draw, or was withdrawn"
            yield Obstacle("", cause, "run `peer publish`, or remove its table from peer.toml")
        elif settings.live and not item.consent:
            cause = f"{settings.name} is not live: its file is new, or this home was restored"
            yield Obstacle("", cause, "agree to live draws with `peer publish`")
        elif item.consent and (why := fault(item)):
            cause = f"{settings.name} takes no new rows from its file: {why}"
            yield Obstacle("", cause, "mend the file, or set live = false")


def listing_age(home: Home, item: Item) -> FeedAge | None:
    """None for a table, and for a series that has never grown and is not live."""
    from peer.seller import live_draws

    drawn = live_draws.latest(home.ledger, item.listing.name, _DRAWS_READ)
    if not item.kind.has_times or not (item.consent or drawn[1:]):
        return None
    waits = [outline(item.listing).step, *(later - at for at, later in pairwise(drawn))]
    if not item.consent or len(drawn) < _DRAWS_READ:  # its rows may well come once a day
        waits.append(limits.MICROS_PER_DAY)
    return FeedAge(item.listing.name, drawn[-1], max(waits))


def markets(home: Home) -> list[tuple[Setup, Progress]]:
    """The subscriptions, and any live market, that have a period under way."""
    if not (home.path / LIVE_FILE).exists():
        return []
    from peer.live.store import Store

    with closing(Store(home.path)) as store:
        states = [store.load(setup.model) for setup in store.setups() if setup.period]
    return [state for state in states if state]


def market_age(setup: Setup, progress: Progress) -> FeedAge:
    assert setup.period is not None
    last = max(progress.updated_at or progress.time, setup.period.began_at)
    name = f"model {setup.model}" if setup.model else "the live market"
    return FeedAge(name, last, max(setup.own.step, limits.MICROS_PER_DAY))
