"""Streaming a live deal's rows. Each stream pulls from its own cursor, so none piles up unread."""

from collections.abc import Iterator

from peer.home.deals import Deal
from peer.home.events import Streamed
from peer.home.home import Home
from peer.kinds.columns import wire as columns
from peer.live.feed import Feed
from peer.privacy.response import EMPTY
from peer.protocol import offers
from peer.protocol.refusal import RefusalError
from peer.protocol.states import State
from peer.seller import live_draws
from peer.seller.access import Access
from peer.seller.shelf import Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.codes import Cells

# The count of rows sent is stored each time that it has grown by this much.
_NOTED_GROWTH = 1.1


class Streams:
    def __init__(self, home: Home, shelf: Shelf, feed: Feed) -> None:
        self._home, self._feed = home, feed
        self._access = Access(home, shelf)

    def routes(self) -> list[Route]:
        return [Route("Subscribe", pb.Subscription, self.subscribe, streams=True)]

    def subscribe(self, call: Call[pb.Subscription]) -> Iterator[wire.Signed]:
        ledger = self._home.ledger
        closed = ledger.latest(State.SETTLED, State.DISPUTED, State.LAPSED)
        deal = self._access.deal(call.caller.id, call.body.deal)
        if not deal.is_live or deal.state not in (State.AGREED, State.DELIVERED):
            raise RefusalError(wire.REASON_WRONG_STATE, "that is not a live deal under way")
        offer = deal.contract.offer
        epsilon = offers.from_wire(offer).epsilon
        # The rows before the caller's cursor are read again, as they count towards the deal's.
        cursor, left, sent, noted = offer.live.after, offer.rows, 0, 0
        while left and cursor < offer.live.through:
            self._feed.wait(offer.listing, cursor)
            if closed != (closed := ledger.latest(State.SETTLED, State.DISPUTED, State.LAPSED)):
                deal = self._access.deal(call.caller.id, deal.id)
            if not call.is_active() or self._feed.is_stopped or not deal.is_open:
                return
            item = self._access.releasable(call.caller, deal)
            cells, cursor = self._feed.rows(item, epsilon, cursor, offer.live.through, left)
            left -= len(cells.times)
            sent += int((cells.codes != EMPTY).any(axis=1).sum())
            if (unseen := cells.times > call.body.after).any():
                if not deal.was_delivered or sent > noted * _NOTED_GROWTH:
                    deal, noted = self._note(deal, sent), sent
                packed = columns.pack_cells(Cells(cells.times[unseen], cells.codes[unseen]))
                yield call.reply(pb.LiveRows(cells=packed))

    def _note(self, deal: Deal, sent: int) -> Deal:
        ledger, deals = self._home.ledger, self._home.deals
        with ledger.transaction():
            deal = deals.move(deal, State.DELIVERED)
            # Of rows drawn together, as after an outage here, at most one was on time.
            late = live_draws.bunched_after(
                ledger, deal.contract.offer.listing, deal.entries[0].seq
            )
            return deals.note(deal, Streamed(max(sent - late, 0)))
