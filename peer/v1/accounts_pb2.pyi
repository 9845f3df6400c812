from peer.v1 import envelope_pb2 as _envelope_pb2
from peer.v1 import market_pb2 as _market_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Payment(_message.Message):
    __slots__ = ("deal", "amount", "reference", "received_at", "nonce")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_AT_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    deal: str
    amount: int
    reference: str
    received_at: int
    nonce: bytes
    def __init__(self, deal: _Optional[str] = ..., amount: _Optional[int] = ..., reference: _Optional[str] = ..., received_at: _Optional[int] = ..., nonce: _Optional[bytes] = ...) -> None: ...

class DealRecord(_message.Message):
    __slots__ = ("evidence", "payments", "sent", "sent_through")
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    PAYMENTS_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    SENT_THROUGH_FIELD_NUMBER: _ClassVar[int]
    evidence: _market_pb2.Receipt
    payments: _containers.RepeatedCompositeFieldContainer[_envelope_pb2.Signed]
    sent: int
    sent_through: int
    def __init__(self, evidence: _Optional[_Union[_market_pb2.Receipt, _Mapping]] = ..., payments: _Optional[_Iterable[_Union[_envelope_pb2.Signed, _Mapping]]] = ..., sent: _Optional[int] = ..., sent_through: _Optional[int] = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("deal", "digest")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    deal: bytes
    digest: bytes
    def __init__(self, deal: _Optional[bytes] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("same", "marks")
    SAME_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    same: bool
    marks: _containers.RepeatedCompositeFieldContainer[Mark]
    def __init__(self, same: bool = ..., marks: _Optional[_Iterable[_Union[Mark, _Mapping]]] = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("records", "wanted")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[DealRecord]
    wanted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, records: _Optional[_Iterable[_Union[DealRecord, _Mapping]]] = ..., wanted: _Optional[_Iterable[str]] = ...) -> None: ...

class StandingRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Standing(_message.Message):
    __slots__ = ("obstacles", "currency")
    OBSTACLES_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    obstacles: _containers.RepeatedCompositeFieldContainer[Obstacle]
    currency: str
    def __init__(self, obstacles: _Optional[_Iterable[_Union[Obstacle, _Mapping]]] = ..., currency: _Optional[str] = ...) -> None: ...

class Obstacle(_message.Message):
    __slots__ = ("cause", "remedy")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    cause: str
    remedy: str
    def __init__(self, cause: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...
