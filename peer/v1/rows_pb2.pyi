from peer.v1 import array_pb2 as _array_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RowListing(_message.Message):
    __slots__ = ("dimension", "space", "classes", "numeric_target", "centre", "radius")
    DIMENSION_FIELD_NUMBER: _ClassVar[int]
    SPACE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    NUMERIC_TARGET_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    RADIUS_FIELD_NUMBER: _ClassVar[int]
    dimension: int
    space: str
    classes: _containers.RepeatedScalarFieldContainer[str]
    numeric_target: bool
    centre: _array_pb2.Array
    radius: float
    def __init__(self, dimension: _Optional[int] = ..., space: _Optional[str] = ..., classes: _Optional[_Iterable[str]] = ..., numeric_target: bool = ..., centre: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., radius: _Optional[float] = ...) -> None: ...

class TableListing(_message.Message):
    __slots__ = ("rows", "columns", "outcome", "schema_budget")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_BUDGET_FIELD_NUMBER: _ClassVar[int]
    rows: RowListing
    columns: _containers.RepeatedCompositeFieldContainer[TableColumn]
    outcome: str
    schema_budget: float
    def __init__(self, rows: _Optional[_Union[RowListing, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[TableColumn, _Mapping]]] = ..., outcome: _Optional[str] = ..., schema_budget: _Optional[float] = ...) -> None: ...

class TableColumn(_message.Message):
    __slots__ = ("name", "knots", "categories")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KNOTS_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    knots: _containers.RepeatedScalarFieldContainer[float]
    categories: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., knots: _Optional[_Iterable[float]] = ..., categories: _Optional[_Iterable[str]] = ...) -> None: ...

class RowQuery(_message.Message):
    __slots__ = ("directions", "space")
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    SPACE_FIELD_NUMBER: _ClassVar[int]
    directions: _array_pb2.Array
    space: str
    def __init__(self, directions: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., space: _Optional[str] = ...) -> None: ...

class RowMeasurement(_message.Message):
    __slots__ = ("offset", "second")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SECOND_FIELD_NUMBER: _ClassVar[int]
    offset: _array_pb2.Array
    second: _array_pb2.Array
    def __init__(self, offset: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., second: _Optional[_Union[_array_pb2.Array, _Mapping]] = ...) -> None: ...

class RowChunk(_message.Message):
    __slots__ = ("values", "target_low", "target_high")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TARGET_LOW_FIELD_NUMBER: _ClassVar[int]
    TARGET_HIGH_FIELD_NUMBER: _ClassVar[int]
    values: _array_pb2.Array
    target_low: float
    target_high: float
    def __init__(self, values: _Optional[_Union[_array_pb2.Array, _Mapping]] = ..., target_low: _Optional[float] = ..., target_high: _Optional[float] = ...) -> None: ...
