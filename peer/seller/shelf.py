"""The listings that a daemon serves: its stored draws, on the terms in its `peer.toml`."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from peer import kinds
from peer.base import limits
from peer.base.errors import InputError
from peer.game.offers import SellerType
from peer.home import draws
from peer.home.draws import StoredBlock
from peer.home.events import Drew, Resumed, Ticked, WentLive, Withdrew
from peer.home.home import Home
from peer.home.settings import PeerSettings, SellerSettings
from peer.home.trust import is_listed
from peer.kinds.base import Kind
from peer.kinds.selling import Stock
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Spans
from peer.seller import controls, live_draws
from peer.seller.live_draws import Draws
from peer.seller.prices import Tariff
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")


@dataclass(frozen=True)
class Item:
    settings: SellerSettings
    tariff: Tariff
    kind: Kind
    stock: Stock
    listing: pb.Listing
    first: StoredBlock  # its first draw
    withdrawn: Sequence[tuple[int, int]]  # ranges of keys, one for each edition
    consent: WentLive | None  # to live draws
    drawn_through: int  # the ledger's latest `peer publish` when this was built
    scores: Mapping[str, "Item"]  # those that were commissioned of it, by their learners' ids

    @cached_property
    def type(self) -> SellerType:
        return self.tariff.seller_type

    @property
    def records_a_key(self) -> int:
        return self.listing.rows // len(self.stock.keys)

    def seen_by(self, caller: Card) -> "Item":
        return self.scores.get(caller.id, self)

    def may_measure(self, caller: Card) -> bool:
        named = self.settings.may_measure
        return self.may_buy(caller) if named is None else _is_among(caller, named)

    def may_buy(self, caller: Card) -> bool:
        return _is_among(caller, self.settings.may_buy)


def _is_among(caller: Card, allowed: list[str] | None) -> bool:
    return allowed is None or is_listed(caller, allowed)


class Shelf:
    """Follows the ledger and the settings, so that publishing or repricing needs no restart."""

    def __init__(self, home: Home, disguise: Callable[[Stock], Stock] | None = None) -> None:
        """With `disguise`, the testbed's liars serve something else than their stock."""
        self._home = home
        self._disguise = disguise
        self._lock = threading.Lock()
        self._built_from: tuple[PeerSettings, int] | None = None
        self._items: dict[str, Item] = {}
        self._draws: dict[str, Draws] = {}
        self._ticked = 0
        self._complaint = ""

    def items(self, *, with_ticks: bool = True) -> dict[str, Item]:
        """Without ticks, a stock may lack the latest live rows, and a tick rebuilds nothing."""
        ledger = self._home.ledger
        with self._lock:
            settings = self._settings()
            drawn = ledger.latest(Drew.name, Withdrew.name, WentLive.name, Resumed.name)
            built = self._built_from
            changed = built is None or built[0] is not settings or built[1] != drawn
            ticked = ledger.latest(Ticked.name) if changed or with_ticks else self._ticked
            if changed or ticked != self._ticked:
                kept = {} if changed else {n: i for n, i in self._items.items() if not i.consent}
                listed = [s for s in settings.seller if changed or s.name in self._items]
                items = {s.name: kept.get(s.name) or self._item(s) for s in listed}
                self._home.mark_draws()  # in case whoever drew them was killed before it could
                self._items = {name: item for name, item in items.items() if item}
                self._built_from, self._ticked = (settings, drawn), ticked
            return self._items

    def get(self, name: str, caller: Card, *, with_ticks: bool = True) -> Item:
        """A listing that the caller may not measure is one that it cannot tell exists."""
        item = self.items(with_ticks=with_ticks).get(name)
        if item is None or not item.may_measure(caller):
            raise RefusalError(
                envelope_pb2.REASON_UNKNOWN_LISTING, f"there is no listing named {name[:80]!r}"
            )
        return item.seen_by(caller)

    def _settings(self) -> PeerSettings:
        """Serve nothing while the file is broken: the edit may have been meant to lower a cap."""
        try:
            settings = self._home.settings
        except InputError as error:
            if str(error) != self._complaint:
                # The error may quote a cost, which does not belong in a log.
                log.error("peer.toml is broken, so nothing is served; `peer health` says why")
            self._complaint = str(error)
            raise RefusalError(
                envelope_pb2.REASON_INTERNAL, "the seller's settings are broken; try again later"
            ) from None
        self._complaint = ""
        return settings

    def _item(self, settings: SellerSettings, learner: str = "") -> Item | None:
        subject = draws.subject_of(settings.name, learner)
        drawn_through = self._home.ledger.latest(Drew.name)
        stored = self._draws.setdefault(subject, Draws(self._home.ledger, subject))
        blocks = stored.blocks()
        if not blocks:
            log.warning("%s is not served until `peer publish` draws it", settings.name)
            return None
        if controls.is_paused(self._home):
            log.warning("%s is not served by this restored home until `peer resume`", settings.name)
            return None
        withdrawn = controls.withdrawals(self._home.ledger, settings.name)
        if withdrawn.whole:
            return None
        drawn = [block for block in blocks if isinstance(block, StoredBlock)]
        first, kind = drawn[0], kinds.named(drawn[0].drew.reading["kind"])
        settings = controls.as_drawn(settings, first)
        tariff = Tariff.of(settings, drawn)
        # Each edition is a draw of its own, so free previews of them would add up.
        has_changes = first.drew.reading.get("release") == "changes"  # its first stays on show
        is_later_edition = kind.has_editions and len(drawn) > 1 and not has_changes
        on_commission = first.drew.reading.get("commissions")
        preview = 0 if is_later_edition or on_commission else min(settings.preview_rung, tariff.cap)
        try:
            stock = kind.stock(blocks, settings, preview, Spans.of(withdrawn.ranges))
        except InputError as error:
            log.warning("%s is not served: %s", settings.name, error)
            return None
        stock = self._disguise(stock) if self._disguise else stock
        consent = live_draws.consent(self._home, settings)
        if settings.live and not consent:
            log.warning("%s is not live until `peer publish` agrees to that", settings.name)
        longest = int(settings.longest_period * limits.MICROS_PER_DAY) if kind.has_times else 0
        listing = pb.Listing(
            name=settings.name,
            description=settings.description,
            preview_epsilon=preview,
            edition=len(withdrawn.ranges),
            scopes=True,
            live=bool(consent and longest),
            longest_period=longest,
            currency=self._home.settings.currency,
            due_days=self._home.settings.due_days,
            min_bonus=settings.min_bonus,
            require_firm=settings.require_firm,
            needs_approval=settings.approval,
            terms=settings.terms,
        )
        listing.MergeFrom(stock.describe())
        scores: dict[str, Item] = {}
        if listing.commission:
            learners = draws.commissioned(self._home.ledger, settings.name)
            scores = {each: item for each in learners if (item := self._item(settings, each))}
            listing.needs_approval, listing.for_sale = True, len(learners) < settings.commissions
        return Item(
            settings,
            tariff,
            kind,
            stock,
            listing,
            first,
            withdrawn.ranges,
            consent,
            drawn_through,
            scores,
        )
