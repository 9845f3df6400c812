"""The arms of `Listing.kind` that the suite can try. A listing of any other is skipped."""

from typing import Any

from peer.conformance.arms.base import Arm
from peer.conformance.arms.columns import ColumnArm
from peer.conformance.arms.keyed import KeyedArm
from peer.conformance.arms.rows import RowArm
from peer.v1 import market_pb2 as pb

ARMS: dict[str, type[Arm[Any]]] = {
    "column_listing": ColumnArm,
    "coded_listing": ColumnArm,
    "keyed_listing": KeyedArm,
    "row_listing": RowArm,
    "table_listing": RowArm,
}


def of(listing: pb.Listing) -> type[Arm[Any]] | None:
    arm = ARMS.get(listing.WhichOneof("kind") or "")
    return arm if arm and arm.knows(listing) else None
