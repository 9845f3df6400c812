"""Streaming a live deal's rows. Each stream pulls from its own cursor, so none piles up unread."""

from collections.abc import Iterator

from peer.base import limits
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

# The count of rows sent is stored each time that it has grown by this share, and at the end.
_NOTED_GROWTH = 0.1
_ENDS = (State.SETTLED, State.DISPUTED, State.LAPSED)


class Streams:
    def __init__(self, home: Home, shelf: Shelf, feed: Feed) -> None:
        self._home, self._feed = home, feed
        self._access = Access(home, shelf)

    def routes(self) -> list[Route]:
        return [Route("Subscribe", pb.Subscription, self.subscribe, streams=True)]

    def subscribe(self, call: Call[pb.Subscription]) -> Iterator[wire.Signed]:
        ledger = self._home.ledger
        closed = ledger.latest(*_ENDS)
        deal = self._access.deal(call.caller.id, call.body.deal)
        if not deal.is_live or deal.state not in (State.AGREED, State.DELIVERED):
            raise RefusalError(wire.REASON_WRONG_STATE, "that is not a live deal under way")
        offer = deal.contract.offer
        epsilon = offers.from_wire(offer).epsilon
        cursor, left = max(offer.live.after, call.body.after), offer.rows
        noted = deal.latest(Streamed)
        sent, unnoted = noted.sent if noted else 0, list[int]()
        try:
            while left and cursor < offer.live.through:
                last_closed, closed = closed, ledger.latest(*_ENDS)
                if closed != last_closed:
                    deal = self._access.deal(call.caller.id, deal.id)
                if not call.is_active() or self._feed.is_stopped or not deal.is_open:
                    return
                item = self._access.releasable(call.caller, deal)
                cells, cursor = self._feed.rows(item, epsilon, cursor, offer.live.through, left)
                if len(cells.times):
                    if left == offer.rows and call.body.HasField("counted"):
                        self._check_arriving(deal, call.body)
                    left -= len(cells.times)
                    unnoted += cells.times[(cells.codes != EMPTY).any(axis=1)].tolist()
                    if not deal.was_delivered or len(unnoted) > sent * _NOTED_GROWTH:
                        deal, sent = self._note(deal, unnoted), sent + len(unnoted)
                        unnoted = []
                    yield call.reply(pb.LiveRows(cells=columns.pack_cells(cells)))
                elif cursor < offer.live.through:
                    self._feed.wait(offer.listing, cursor)
        finally:
            if unnoted and not self._feed.is_stopped:
                self._note(deal, unnoted)

    def _check_arriving(self, deal: Deal, asked: pb.Subscription) -> None:
        """A row that is on its way at the deadline is sent, but not counted. One more could be."""
        noted = (self._home.deals.get(deal.id) or deal).latest(Streamed)
        most = 2 * asked.counted + limits.UNCOUNTED_ROWS_A_DEAL
        if noted and noted.rows >= most and (noted.through or 0) <= asked.after:
            raise RefusalError(
                wire.REASON_WRONG_STATE,
                "most of the rows that were sent came too late to count; raise `deadline`",
            )

    def _note(self, deal: Deal, times: list[int]) -> Deal:
        """Add the rows at these times to the count, but for any that an earlier stream sent."""
        ledger, deals = self._home.ledger, self._home.deals
        with ledger.transaction():
            deal = deals.get(deal.id) or deal
            if not deal.is_open:
                return deal
            deal = deals.move(deal, State.DELIVERED)
            had = deal.latest(Streamed) or Streamed(0)
            new = [time for time in times if had.through is None or time > had.through]
            if not new:
                return deal
            # Of rows drawn together, as after an outage here, at most one was on time.
            late = live_draws.bunched_after(
                ledger, deal.contract.offer.listing, deal.entries[0].seq
            )
            sent = had.sent + len(new)
            return deals.note(deal, Streamed(max(sent - late, 0), sent, new[-1]))
