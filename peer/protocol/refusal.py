"""A refused call: its machine-readable reason, and the gRPC status that goes with it."""

from collections.abc import Sequence

from peer.base.errors import PeerError
from peer.v1 import envelope_pb2 as pb

_REASONS_BY_STATUS = {
    "PERMISSION_DENIED": (
        pb.REASON_UNTRUSTED,
        pb.REASON_WRONG_RECIPIENT,
        pb.REASON_CREDIT_LIMIT,
        pb.REASON_NOT_ALLOWED,
    ),
    "INVALID_ARGUMENT": (
        pb.REASON_MALFORMED,
        pb.REASON_WRONG_TYPE,
        pb.REASON_MISMATCH,
        pb.REASON_UNDERPAID,
    ),
    "UNAUTHENTICATED": (pb.REASON_ALTERED, pb.REASON_WRONG_SENDER),
    "UNIMPLEMENTED": (pb.REASON_UNSUPPORTED_VERSION,),
    "FAILED_PRECONDITION": (
        pb.REASON_STALE,
        pb.REASON_NO_STANDING_OFFER,
        pb.REASON_WRONG_STATE,
        pb.REASON_NOT_FOR_SALE,
        pb.REASON_LISTING_CHANGED,
        pb.REASON_AWAITING_APPROVAL,
    ),
    "ALREADY_EXISTS": (pb.REASON_REPLAYED, pb.REASON_REQUEST_ID_REUSED),
    "NOT_FOUND": (pb.REASON_UNKNOWN_LISTING, pb.REASON_UNKNOWN_DEAL),
    "RESOURCE_EXHAUSTED": (pb.REASON_TOO_LARGE, pb.REASON_TOO_MANY_OFFERS, pb.REASON_BUSY),
    "INTERNAL": (pb.REASON_INTERNAL,),
}
STATUS_OF = {reason: status for status, reasons in _REASONS_BY_STATUS.items() for reason in reasons}


class RefusalError(PeerError):
    """Raised by the peer that refuses a message, and again by the caller that hears of it."""

    def __init__(self, reason: pb.Reason, detail: str, evidence: Sequence[pb.Signed] = ()) -> None:
        super().__init__(detail)
        self.reason = reason
        self.evidence = evidence  # for a caller: its request, and the signed refusal
