"""Reading a listing of columns, which comes in either of two arms of `Listing.kind`."""

from peer.v1 import columns_pb2
from peer.v1 import market_pb2 as pb

COLUMN_ARMS = ("column_listing", "coded_listing")


def holds_columns(listing: pb.Listing) -> bool:
    return listing.WhichOneof("kind") in COLUMN_ARMS


def is_ahead(listing: pb.Listing) -> bool:
    """Whether its seller says that its rows are published before their times."""
    return bool(outline(listing).ahead or outline(listing).gate)


def outline(listing: pb.Listing) -> columns_pb2.ColumnListing:
    """It is empty for a listing of another kind."""
    return listing.coded_listing if listing.HasField("coded_listing") else listing.column_listing
