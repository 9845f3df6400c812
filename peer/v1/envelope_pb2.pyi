from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_UNTRUSTED: _ClassVar[Reason]
    REASON_MALFORMED: _ClassVar[Reason]
    REASON_ALTERED: _ClassVar[Reason]
    REASON_WRONG_SENDER: _ClassVar[Reason]
    REASON_WRONG_RECIPIENT: _ClassVar[Reason]
    REASON_WRONG_TYPE: _ClassVar[Reason]
    REASON_UNSUPPORTED_VERSION: _ClassVar[Reason]
    REASON_STALE: _ClassVar[Reason]
    REASON_REPLAYED: _ClassVar[Reason]
    REASON_REQUEST_ID_REUSED: _ClassVar[Reason]
    REASON_UNKNOWN_LISTING: _ClassVar[Reason]
    REASON_MISMATCH: _ClassVar[Reason]
    REASON_TOO_LARGE: _ClassVar[Reason]
    REASON_TOO_MANY_OFFERS: _ClassVar[Reason]
    REASON_NO_STANDING_OFFER: _ClassVar[Reason]
    REASON_CREDIT_LIMIT: _ClassVar[Reason]
    REASON_UNKNOWN_DEAL: _ClassVar[Reason]
    REASON_WRONG_STATE: _ClassVar[Reason]
    REASON_UNDERPAID: _ClassVar[Reason]
    REASON_NOT_FOR_SALE: _ClassVar[Reason]
    REASON_NOT_ALLOWED: _ClassVar[Reason]
    REASON_BUSY: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_LISTING_CHANGED: _ClassVar[Reason]
    REASON_AWAITING_APPROVAL: _ClassVar[Reason]
REASON_UNSPECIFIED: Reason
REASON_UNTRUSTED: Reason
REASON_MALFORMED: Reason
REASON_ALTERED: Reason
REASON_WRONG_SENDER: Reason
REASON_WRONG_RECIPIENT: Reason
REASON_WRONG_TYPE: Reason
REASON_UNSUPPORTED_VERSION: Reason
REASON_STALE: Reason
REASON_REPLAYED: Reason
REASON_REQUEST_ID_REUSED: Reason
REASON_UNKNOWN_LISTING: Reason
REASON_MISMATCH: Reason
REASON_TOO_LARGE: Reason
REASON_TOO_MANY_OFFERS: Reason
REASON_NO_STANDING_OFFER: Reason
REASON_CREDIT_LIMIT: Reason
REASON_UNKNOWN_DEAL: Reason
REASON_WRONG_STATE: Reason
REASON_UNDERPAID: Reason
REASON_NOT_FOR_SALE: Reason
REASON_NOT_ALLOWED: Reason
REASON_BUSY: Reason
REASON_INTERNAL: Reason
REASON_LISTING_CHANGED: Reason
REASON_AWAITING_APPROVAL: Reason

class Signed(_message.Message):
    __slots__ = ("header", "body", "signature")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    body: bytes
    signature: bytes
    def __init__(self, header: _Optional[bytes] = ..., body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("version", "type", "sender", "recipient", "sent_at", "request_id", "body_digest", "request_digest")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECIPIENT_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BODY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    version: int
    type: str
    sender: str
    recipient: str
    sent_at: int
    request_id: bytes
    body_digest: bytes
    request_digest: bytes
    def __init__(self, version: _Optional[int] = ..., type: _Optional[str] = ..., sender: _Optional[str] = ..., recipient: _Optional[str] = ..., sent_at: _Optional[int] = ..., request_id: _Optional[bytes] = ..., body_digest: _Optional[bytes] = ..., request_digest: _Optional[bytes] = ...) -> None: ...

class Card(_message.Message):
    __slots__ = ("version", "name", "address", "key", "certificate", "issued_at")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_FIELD_NUMBER: _ClassVar[int]
    version: int
    name: str
    address: str
    key: bytes
    certificate: bytes
    issued_at: int
    def __init__(self, version: _Optional[int] = ..., name: _Optional[str] = ..., address: _Optional[str] = ..., key: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., issued_at: _Optional[int] = ...) -> None: ...

class SignedCard(_message.Message):
    __slots__ = ("card", "signature")
    CARD_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    card: bytes
    signature: bytes
    def __init__(self, card: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "detail")
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    reason: Reason
    detail: str
    def __init__(self, reason: _Optional[_Union[Reason, str]] = ..., detail: _Optional[str] = ...) -> None: ...
