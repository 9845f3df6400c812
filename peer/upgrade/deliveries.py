"""Release 1's deliveries, from the transcripts in its purchases' folders into the holdings."""

import logging
from collections.abc import Sequence

from peer import kinds
from peer.base.errors import ProtocolError, StorageError
from peer.home.deals import Deal
from peer.home.holdings import Delivery
from peer.home.home import RUNS_FOLDER, Home
from peer.learner.deal import Evidence, chunks_in
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")


def upgrade(home: Home, deals: Sequence[Deal]) -> bool:
    """Hold the data of these settled deals. False if a damaged transcript may yet be restored."""
    is_finished = True
    for deal in deals:
        try:
            delivery = _transcribed(home, deal)
        except StorageError as error:
            log.warning("the data of deal %s cannot be read: %s", deal.id[:12], error)
            is_finished = False
        except ProtocolError as error:
            log.warning("the data of deal %s is not held: %s", deal.id[:12], error)
        else:
            home.holdings.add(deal.peer, deal.id, delivery)
    return is_finished


def _transcribed(home: Home, deal: Deal) -> Delivery:
    folder, offer = home.path / RUNS_FOLDER / deal.purchase, deal.contract.offer
    evidence = Evidence(home, folder)
    chunks = [pb.Chunk.FromString(each.body) for each in chunks_in(evidence.delivered(deal.id))]
    interview = evidence.measured(deal.peer) if chunks else []
    for listing in pb.Catalog.FromString(interview[1].body).listings if interview else ():
        if listing.name == offer.listing and (kind := kinds.of(listing)):
            delivery = Delivery(listing, offer.epsilon, chunks)
            kind.keys(delivery)  # one that was paid for unchecked may not even parse
            return delivery
    raise ProtocolError(f"{folder} has no transcript of it")
