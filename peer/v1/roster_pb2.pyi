from peer.v1 import envelope_pb2 as _envelope_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Roster(_message.Message):
    __slots__ = ("name", "version", "issued_at", "expires_at", "signer", "members")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    SIGNER_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    issued_at: int
    expires_at: int
    signer: _envelope_pb2.SignedCard
    members: _containers.RepeatedCompositeFieldContainer[_envelope_pb2.SignedCard]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., issued_at: _Optional[int] = ..., expires_at: _Optional[int] = ..., signer: _Optional[_Union[_envelope_pb2.SignedCard, _Mapping]] = ..., members: _Optional[_Iterable[_Union[_envelope_pb2.SignedCard, _Mapping]]] = ...) -> None: ...

class SignedRoster(_message.Message):
    __slots__ = ("roster", "signature")
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    roster: bytes
    signature: bytes
    def __init__(self, roster: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class HeldRoster(_message.Message):
    __slots__ = ("signer", "name", "version", "issued_at")
    SIGNER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_FIELD_NUMBER: _ClassVar[int]
    signer: str
    name: str
    version: int
    issued_at: int
    def __init__(self, signer: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., issued_at: _Optional[int] = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("held", "rosters", "cards")
    HELD_FIELD_NUMBER: _ClassVar[int]
    ROSTERS_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedCompositeFieldContainer[HeldRoster]
    rosters: _containers.RepeatedCompositeFieldContainer[SignedRoster]
    cards: _containers.RepeatedCompositeFieldContainer[_envelope_pb2.SignedCard]
    def __init__(self, held: _Optional[_Iterable[_Union[HeldRoster, _Mapping]]] = ..., rosters: _Optional[_Iterable[_Union[SignedRoster, _Mapping]]] = ..., cards: _Optional[_Iterable[_Union[_envelope_pb2.SignedCard, _Mapping]]] = ...) -> None: ...
