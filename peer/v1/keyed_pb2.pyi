from peer.v1 import array_pb2 as _array_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KeyedListing(_message.Message):
    __slots__ = ("coding", "salt", "first", "origin", "names", "centres", "shares", "width", "id_case", "scorecard", "changes")
    CODING_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CENTRES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ID_CASE_FIELD_NUMBER: _ClassVar[int]
    SCORECARD_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    coding: str
    salt: bytes
    first: int
    origin: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    centres: _array_pb2.Array
    shares: _array_pb2.Array
    width: int
    id_case: str
    scorecard: _containers.RepeatedCompositeFieldContainer[ScoreColumn]
    changes: int
    def __init__(self, coding: _Optional[str] = ..., salt: _Optional[bytes] = ..., first: _Optional[int] = ..., origin: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ..., centres: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., shares: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., width: _Optional[int] = ..., id_case: _Optional[str] = ..., scorecard: _Optional[_Iterable[_Union[ScoreColumn, _Mapping]]] = ..., changes: _Optional[int] = ...) -> None: ...

class ScoreColumn(_message.Message):
    __slots__ = ("name", "bins", "points")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BINS_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    bins: _containers.RepeatedScalarFieldContainer[str]
    points: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., bins: _Optional[_Iterable[str]] = ..., points: _Optional[_Iterable[float]] = ...) -> None: ...

class LabelTable(_message.Message):
    __slots__ = ("salt", "codes")
    SALT_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    salt: bytes
    codes: bytes
    def __init__(self, salt: _Optional[bytes] = ..., codes: _Optional[bytes] = ...) -> None: ...

class KeyedQuery(_message.Message):
    __slots__ = ("salt",)
    SALT_FIELD_NUMBER: _ClassVar[int]
    salt: bytes
    def __init__(self, salt: _Optional[bytes] = ...) -> None: ...

class KeyedRecords(_message.Message):
    __slots__ = ("edges", "codes")
    EDGES_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    edges: _containers.RepeatedScalarFieldContainer[int]
    codes: _array_pb2.Array
    def __init__(self, edges: _Optional[_Iterable[int]] = ..., codes: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...
