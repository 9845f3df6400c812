"""Rules on connections and envelopes."""

from contextlib import closing
from typing import Any

from peer.base import clock, limits
from peer.base.errors import ProtocolError, UnreachableError
from peer.conformance.probe import CALLS, SCOPED_CALLS, Probe, refused, require
from peer.conformance.trial import Trial
from peer.protocol import envelope
from peer.protocol.cards import Identity, new_tls_pem
from peer.protocol.envelope import RefusalError
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_UNKNOWN_FIELD = b"\xf8\x7f\x01"  # field 2047, the varint 1
_UNPARSABLE = b"\xfa\x7f\x7f"  # field 2047, which claims more bytes than follow
_FIVE_MIB_FOLLOW = b"\xfa\x7f\x80\x80\xc0\x02"
_NOBODY = "0" * 32
_SKEW_MARGIN_SECONDS = 60


def _describe(trial: Trial, body: bytes | None = None, **changes: Any) -> None:
    trial.probe.attempt("Describe", trial.probe.forge(pb.CatalogRequest(), body, **changes))


def _with_header(trial: Trial, header: bytes) -> wire.Signed:
    signature = trial.home.identity.sign(b"peer.v1.Header:" + header)
    return wire.Signed(header=header, signature=signature)


def _sellers_time(trial: Trial, seconds_ahead: int) -> int:
    """By the seller's own clock, so that true skew fails no rule."""
    now = trial.probe.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.header.sent_at
    if abs(now - clock.now()) > 2 * limits.MAX_CLOCK_SKEW_SECONDS * limits.MICROS_PER_SECOND:
        now = clock.now()  # it took our request as fresh, so that cannot be its clock
    return now + seconds_ahead * limits.MICROS_PER_SECOND


def _turned_away(trial: Trial, identity: Identity, who: str) -> None:
    with closing(Probe(identity, trial.probe.card, trial.probe.timeout)) as probe:
        try:
            probe.attempt("Describe", probe.sign(pb.CatalogRequest()))
        except UnreachableError:
            return
        except RefusalError as refusal:
            require(refusal.reason == wire.REASON_UNTRUSTED, f"{who} got past TLS, and {refusal}")
            return
    raise ProtocolError(f"{who} was answered")


def replies(trial: Trial) -> None:
    """A reply is signed, and names its request."""
    request_id = envelope.new_request_id()
    request = trial.probe.sign(pb.CatalogRequest(), request_id)
    reply = trial.probe.send("Describe", request, pb.Catalog)
    require(reply.header.request_id == request_id, "the reply has another request id")


def strangers(trial: Trial) -> None:
    """A peer with no trusted card is turned away."""
    _turned_away(trial, Identity.generate(clock.now()), "a stranger")


def exact_certificate(trial: Trial) -> None:
    """Another certificate in a trusted peer's name is turned away."""
    own = trial.home.identity
    namesake = Identity(own.signing_pem, new_tls_pem(own.id, clock.now()))
    _turned_away(trial, namesake, "another certificate in your name")


def malformed(trial: Trial) -> None:
    """What does not parse is MALFORMED."""
    with refused(wire.REASON_MALFORMED, "a header that does not parse"):
        trial.probe.attempt("Describe", _with_header(trial, _UNPARSABLE))
    with refused(wire.REASON_MALFORMED, "a body that does not parse"):
        _describe(trial, _UNPARSABLE)
    with refused(wire.REASON_MALFORMED, "a request id of 15 bytes"):
        _describe(trial, request_id=envelope.new_request_id()[:-1])


def version(trial: Trial) -> None:
    """Another version is UNSUPPORTED_VERSION."""
    with refused(wire.REASON_UNSUPPORTED_VERSION, "version 999"):
        _describe(trial, version=999)


def sender(trial: Trial) -> None:
    """A sender that is not the caller is WRONG_SENDER."""
    with refused(wire.REASON_WRONG_SENDER, "a request from another sender"):
        _describe(trial, sender=_NOBODY)


def signature(trial: Trial) -> None:
    """A wrong signature is ALTERED, on every call."""
    has_scopes = any(listing.scopes for listing in trial.catalog.body.listings)
    for method, (kind, _reply) in CALLS.items():
        if method in SCOPED_CALLS and not has_scopes:
            continue
        request = trial.probe.sign(kind())
        request.signature = trial.probe.sign(kind()).signature
        with refused(wire.REASON_ALTERED, f"{method} with another request's signature"):
            trial.probe.attempt(method, request)


def body_digest(trial: Trial) -> None:
    """A body that was changed after signing is ALTERED."""
    with refused(wire.REASON_ALTERED, "a changed body"):
        _describe(trial, _UNKNOWN_FIELD, body_digest=envelope.digest(b""))


def recipient(trial: Trial) -> None:
    """A request for another peer is WRONG_RECIPIENT."""
    with refused(wire.REASON_WRONG_RECIPIENT, "a request for another peer"):
        _describe(trial, recipient=_NOBODY)


def message_type(trial: Trial) -> None:
    """Another call's message is WRONG_TYPE."""
    with refused(wire.REASON_WRONG_TYPE, "a Query sent to Describe"):
        _describe(trial, type=pb.Query.DESCRIPTOR.full_name)


def exact_bytes(trial: Trial) -> None:
    """Unknown fields and any order of fields are accepted."""
    header = trial.probe.sign(pb.CatalogRequest()).header
    trial.probe.attempt("Describe", _with_header(trial, _UNKNOWN_FIELD + header))
    _describe(trial, _UNKNOWN_FIELD)


def large_message(trial: Trial) -> None:
    """A message past gRPC's default of 4 MiB is accepted."""
    _describe(trial, _FIVE_MIB_FOLLOW + bytes(5 * 2**20))


def record_size(trial: Trial) -> None:
    """An offer, contract or settlement over 16 KiB is TOO_LARGE."""
    padding = _UNKNOWN_FIELD * (limits.MAX_RECORD_BYTES // len(_UNKNOWN_FIELD))
    for method in ("Offer", "Agree", "Settle"):
        with refused(wire.REASON_TOO_LARGE, f"a padded {method}"):
            trial.probe.attempt(method, trial.probe.forge(CALLS[method][0](), padding))


def skew(trial: Trial) -> None:
    """Clocks may differ by up to 300 s, either way."""
    within = limits.MAX_CLOCK_SKEW_SECONDS - _SKEW_MARGIN_SECONDS
    for seconds in (-within, within):
        _describe(trial, sent_at=_sellers_time(trial, seconds))


def stale(trial: Trial) -> None:
    """A request from further off is STALE."""
    beyond = limits.MAX_CLOCK_SKEW_SECONDS + _SKEW_MARGIN_SECONDS
    for seconds in (-beyond, beyond):
        sent_at = _sellers_time(trial, seconds)
        with refused(wire.REASON_STALE, f"a request dated {seconds:+} s"):
            _describe(trial, sent_at=sent_at)


def replay(trial: Trial) -> None:
    """The same bytes again are REPLAYED."""
    request = trial.probe.sign(pb.CatalogRequest())
    trial.probe.attempt("Describe", request)
    with refused(wire.REASON_REPLAYED, "a replay"):
        trial.probe.attempt("Describe", request)


def retry(trial: Trial) -> None:
    """A retry that is signed anew is answered."""
    request_id, now = envelope.new_request_id(), clock.now()
    for sent_at in (now, now + 1):
        _describe(trial, request_id=request_id, sent_at=sent_at)


def request_id(trial: Trial) -> None:
    """A request id with another body is REQUEST_ID_REUSED."""
    used = envelope.new_request_id()
    _describe(trial, request_id=used)
    with refused(wire.REASON_REQUEST_ID_REUSED, "another body under a used id"):
        _describe(trial, _UNKNOWN_FIELD, request_id=used)
