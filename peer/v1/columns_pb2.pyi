from peer.v1 import array_pb2 as _array_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnListing(_message.Message):
    __slots__ = ("names", "step", "first_time", "last_time", "history_rows", "filled", "centres", "shares", "delay", "ahead", "calendar", "coding", "later_levels", "decoded", "gate", "gate_zone")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FIRST_TIME_FIELD_NUMBER: _ClassVar[int]
    LAST_TIME_FIELD_NUMBER: _ClassVar[int]
    HISTORY_ROWS_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    CENTRES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    CALENDAR_FIELD_NUMBER: _ClassVar[int]
    CODING_FIELD_NUMBER: _ClassVar[int]
    LATER_LEVELS_FIELD_NUMBER: _ClassVar[int]
    DECODED_FIELD_NUMBER: _ClassVar[int]
    GATE_FIELD_NUMBER: _ClassVar[int]
    GATE_ZONE_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    step: int
    first_time: int
    last_time: int
    history_rows: int
    filled: _containers.RepeatedScalarFieldContainer[int]
    centres: _array_pb2.Array
    shares: _array_pb2.Array
    delay: int
    ahead: int
    calendar: str
    coding: str
    later_levels: _containers.RepeatedCompositeFieldContainer[ColumnLevels]
    decoded: _array_pb2.Array
    gate: str
    gate_zone: str
    def __init__(self, names: _Optional[_Iterable[str]] = ..., step: _Optional[int] = ..., first_time: _Optional[int] = ..., last_time: _Optional[int] = ..., history_rows: _Optional[int] = ..., filled: _Optional[_Iterable[int]] = ..., centres: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., shares: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., delay: _Optional[int] = ..., ahead: _Optional[int] = ..., calendar: _Optional[str] = ..., coding: _Optional[str] = ..., later_levels: _Optional[_Iterable[_Union[ColumnLevels, _Mapping]]] = ..., decoded: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., gate: _Optional[str] = ..., gate_zone: _Optional[str] = ...) -> None: ...

class ColumnLevels(_message.Message):
    __slots__ = ("centres", "shares")
    CENTRES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    centres: _array_pb2.Array
    shares: _array_pb2.Array
    def __init__(self, centres: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., shares: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class ColumnCells(_message.Message):
    __slots__ = ("times", "codes", "later_codes", "time_gaps")
    TIMES_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    LATER_CODES_FIELD_NUMBER: _ClassVar[int]
    TIME_GAPS_FIELD_NUMBER: _ClassVar[int]
    times: _array_pb2.Array
    codes: _array_pb2.Array
    later_codes: _array_pb2.Array
    time_gaps: bytes
    def __init__(self, times: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., codes: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., later_codes: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., time_gaps: _Optional[bytes] = ...) -> None: ...

class TimeGaps(_message.Message):
    __slots__ = ("first", "unit", "gaps", "counts")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    first: int
    unit: int
    gaps: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, first: _Optional[int] = ..., unit: _Optional[int] = ..., gaps: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class ColumnQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ColumnMeasurement(_message.Message):
    __slots__ = ("cells",)
    CELLS_FIELD_NUMBER: _ClassVar[int]
    cells: ColumnCells
    def __init__(self, cells: _Optional[_Union[ColumnCells, _Mapping]] = ...) -> None: ...

class ColumnChunk(_message.Message):
    __slots__ = ("cells",)
    CELLS_FIELD_NUMBER: _ClassVar[int]
    cells: ColumnCells
    def __init__(self, cells: _Optional[_Union[ColumnCells, _Mapping]] = ...) -> None: ...
