"""A scope at the seller: its records, what the learner has paid for, and its blocks."""

import hmac
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from peer.base import clock, limits
from peer.base.errors import ProtocolError
from peer.base.types import Keys, Places
from peer.home.deals import Deal
from peer.home.home import Home
from peer.protocol import commitments, offers, scopes
from peer.protocol.commitments import Committed
from peer.protocol.scopes import Count, Scope, Spans
from peer.protocol.states import State, price_for
from peer.seller.shelf import Item
from peer.v1 import market_pb2 as pb

# A quarter of 64 blocks is a fair sample. The largest block still fits one chunk.
_BLOCKS, _FEWEST_KEYS, _MOST_KEYS = 64, 16, 12_288
_KEPT_ACCOUNTS = 64
_ROUNDING = 1e-9

Mask = NDArray[np.bool_]  # of a listing's keys


@dataclass(frozen=True)
class Balance:
    """What one learner has of one listing."""

    scope: Count
    held: float  # of the whole listing, as `Count.held`
    paid: int  # in prices


def places(item: Item, scope: Scope, edition: int) -> Places:
    """Where a scope's records stand among the listing's keys, by rising key."""
    published, odd = divmod(scope.published, item.records_a_key)
    if odd or not 0 < scope.published <= item.listing.rows:
        raise ProtocolError(f"the records on offer must be among the listing's {item.listing.rows}")
    keys = item.stock.keys[:published]
    chosen = np.flatnonzero((scope.spans - Spans.of(item.withdrawn[:edition])).hold(keys))
    return chosen[np.argsort(keys[chosen], kind="stable")]


def _on_offer(item: Item, offer: pb.PriceOffer) -> Places:
    if offer.HasField("scope"):
        return places(item, Scope.of(offer), offer.edition)
    return np.arange(len(places(item, Scope.of(offer), 0)))


class Accounts:
    """Each round of a negotiation asks the same of the ledger, so the latest answers are kept."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._kept: dict[object, Balance] = {}

    def of(self, learner: str, item: Item, scope: Scope, edition: int) -> Balance:
        listing, settled = item.listing, self._home.ledger.latest(State.SETTLED)
        key = (learner, listing.name, listing.rows, scope, edition, settled)
        if (account := self._kept.get(key)) is None:
            deals = [d for d in _deals(self._home, learner, item) if d.state is State.SETTLED]
            levels = _levels(item, deals)
            account = Balance(
                Count.of(levels[places(item, scope, edition)], item.records_a_key),
                Count.of(levels, item.records_a_key).held,
                sum(price_for(deal.contract, deal.settlement.ticks) for deal in deals),
            )
            self._kept = {**(self._kept if len(self._kept) < _KEPT_ACCOUNTS else {}), key: account}
        return account

    def on_offer(self, learner: str, item: Item, offer: pb.PriceOffer) -> Balance:
        """It refuses an offer that miscounts its records."""
        if offer.HasField("live"):  # each period stands alone
            account = Balance(Count.unheld(offers.period_rows(item.listing, offer.live)), 0, 0)
        else:
            edition = offer.edition if offer.HasField("scope") else 0
            account = self.of(learner, item, Scope.of(offer), edition)
        if not 0 < offer.rows == account.scope.total:
            raise ProtocolError(f"the offer's rows must be {account.scope.total}, and not 0")
        return account


def is_sample(home: Home, learner: str, item: Item, offer: pb.PriceOffer) -> bool:
    """Whether a learner that disputed this, and all else that it can, would keep only a sample.

    A live period counts for the rows that were already published when it was signed.
    """
    keys, deals, listed = item.stock.keys, _deals(home, learner, item), item.listing.rows
    paid = _levels(item, [deal for deal in deals if deal.state is State.SETTLED])
    new = rising(keys, paid, offer, listed)
    if len(keys) == 1:  # the records are sold only together, so a sample is a lower rung
        return not new.any() or offer.epsilon <= item.kind.sample_share * item.type.cap + _ROUNDING
    cleared, now = home.deals.cleared_through(learner), clock.now()
    others = (
        rising(keys, paid, deal.contract.offer, deal.opening.published if deal.is_live else listed)
        for deal in deals
        if not deal.contract.firm
        and (deal.is_open or (deal.is_bad_debt(now) and deal.entries[-1].seq > cleared))
    )
    return is_within_sample(new, others, item.kind.on_sale(item.listing))


def rising(keys: Keys, paid: NDArray[np.uint8], offer: pb.PriceOffer, published: int) -> Mask:
    """Which of the first so many keys an offer takes past the level that is paid for."""
    scope = Scope.of(offer)
    found = scope.spans.hold(keys) & (paid < scopes.level(offer.epsilon))
    found[min(scope.published, published) :] = False
    return found


def is_within_sample(new: Mask, others: Iterable[Mask], on_sale: int) -> bool:
    if not new.any():
        return True
    return int(reduce(np.logical_or, others, new).sum()) <= scopes.most_in_sample(on_sale)


def _deals(home: Home, learner: str, item: Item) -> list[Deal]:
    deals = home.deals.all("seller", learner)
    return [deal for deal in deals if deal.contract.offer.listing == item.listing.name]


def _levels(item: Item, settled: list[Deal]) -> np.ndarray:
    """For each key, the place in HELD_AT of the highest rung that these deals paid for."""
    keys = item.stock.keys
    levels = np.zeros(len(keys), np.uint8)
    if not settled:
        return levels
    order = np.argsort(keys, kind="stable")
    for deal in settled:
        offer = deal.contract.offer
        scope = Scope.paid_for(offer, deal.settlement)
        parts = (order[slice(*keys.searchsorted(span, sorter=order))] for span in scope.spans)
        paid = np.concatenate([order[:0], *parts])
        # However wide a live settlement's ranges are, it holds no more rows than it paid for.
        most = deal.settlement.ticks if deal.is_live else None
        paid = paid[paid < scope.published // item.records_a_key][:most]
        levels[paid] = np.maximum(levels[paid], scopes.level(offer.epsilon))
    return levels


def commit(home: Home, learner: str, item: Item, offer: pb.PriceOffer) -> pb.Commitment:
    commitment = pb.Commitment(listing=item.listing, offer=offer)
    commitment.listing.ClearField("terms")
    keys, chosen = item.stock.keys, _on_offer(item, offer)
    size = min(max(-(-len(chosen) // _BLOCKS), _FEWEST_KEYS), _MOST_KEYS)
    edges = [*keys[chosen[::size]].tolist(), int(keys[chosen[-1]]) + 1]
    del chosen  # `_blocks` finds them again
    for block, chunk in _blocks(home, learner, item, offer, list(pairwise(edges))):
        block.digest = commitments.digest(chunk.salt, chunk.block)
        commitment.blocks.append(block)
    return commitment


def chunks(home: Home, learner: str, item: Item, contract: pb.Contract) -> Iterator[pb.Chunk]:
    """A deal's delivery, the same at every call."""
    offer = contract.offer
    if not contract.HasField("commitment"):
        return _chunks(item, offer, _on_offer(item, offer))
    committed = Committed(contract)
    ranges = [key for key, _ in groupby((due.block.start, due.block.end) for due in committed.due)]
    if committed.is_hashed:
        blocks = _blocks(home, learner, item, committed.commitment.offer, ranges)
        return (chunk for _, chunk in blocks)
    return (chunk for _, _, part in _cut(item, offer, ranges) for chunk in part)


def _chunks(item: Item, offer: pb.PriceOffer, chosen: Places) -> Iterator[pb.Chunk]:
    plain = item.stock.chunks(offers.from_wire(offer).epsilon, chosen)
    return map(item.kind.shortened, plain) if offer.HasField("scope") else plain


def _cut(
    item: Item, offer: pb.PriceOffer, ranges: list[tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], int, Iterator[pb.Chunk]]]:
    """Each range, how many of the offer's records it has, and their chunks."""
    chosen = _on_offer(item, offer)
    bounds = item.stock.keys[chosen].searchsorted(ranges)
    for span, (first, last) in zip(ranges, bounds, strict=True):
        rows = (last - first) * item.records_a_key
        yield span, rows, _chunks(item, offer, chosen[first:last])


def _blocks(
    home: Home, learner: str, item: Item, offer: pb.PriceOffer, ranges: list[tuple[int, int]]
) -> Iterator[tuple[pb.Block, pb.Chunk]]:
    # Unsalted, a short block could be guessed from its digest. A salt that has been revealed fits
    # no other content, and since it comes from the seller's key, none has to be stored.
    records = offer.listing, offer.edition, offer.epsilon, offer.scope.published, *offer.scope.edges
    content = repr((learner, *records))
    secret = hmac.digest(home.identity.signing_pem, content.encode(), "sha256")
    for (start, end), rows, part in _cut(item, offer, ranges):
        for place, chunk in enumerate(part):
            salt = hmac.digest(secret, f"{start} {end} {place}".encode(), "sha256")
            sealed = pb.Chunk(block=chunk.SerializeToString(), salt=salt[: limits.SALT_BYTES])
            yield pb.Block(start=start, end=end, rows=rows), sealed
