from peer.v1 import columns_pb2 as _columns_pb2
from peer.v1 import envelope_pb2 as _envelope_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_KIND_UNSPECIFIED: _ClassVar[JobKind]
    JOB_KIND_SURVEY: _ClassVar[JobKind]
    JOB_KIND_DRY_RUN: _ClassVar[JobKind]
    JOB_KIND_PURCHASE: _ClassVar[JobKind]
JOB_KIND_UNSPECIFIED: JobKind
JOB_KIND_SURVEY: JobKind
JOB_KIND_DRY_RUN: JobKind
JOB_KIND_PURCHASE: JobKind

class Subscription(_message.Message):
    __slots__ = ("deal", "after", "counted")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    deal: str
    after: int
    counted: int
    def __init__(self, deal: _Optional[str] = ..., after: _Optional[int] = ..., counted: _Optional[int] = ...) -> None: ...

class LiveRows(_message.Message):
    __slots__ = ("cells",)
    CELLS_FIELD_NUMBER: _ClassVar[int]
    cells: _columns_pb2.ColumnCells
    def __init__(self, cells: _Optional[_Union[_columns_pb2.ColumnCells, _Mapping]] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("time", "values", "texts")
    class TextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    time: int
    values: _containers.RepeatedScalarFieldContainer[float]
    texts: _containers.ScalarMap[int, str]
    def __init__(self, time: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., texts: _Optional[_Mapping[int, str]] = ...) -> None: ...

class NewRows(_message.Message):
    __slots__ = ("listing", "rows")
    LISTING_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    listing: str
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    def __init__(self, listing: _Optional[str] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ...) -> None: ...

class Appended(_message.Message):
    __slots__ = ("drawn", "skipped")
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    drawn: int
    skipped: int
    def __init__(self, drawn: _Optional[int] = ..., skipped: _Optional[int] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("kind", "settings_json")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    kind: JobKind
    settings_json: str
    def __init__(self, kind: _Optional[_Union[JobKind, str]] = ..., settings_json: _Optional[str] = ...) -> None: ...

class JobQuery(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "step", "done", "total", "result_json", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RESULT_JSON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    step: str
    done: float
    total: float
    result_json: str
    error: str
    def __init__(self, id: _Optional[str] = ..., step: _Optional[str] = ..., done: _Optional[float] = ..., total: _Optional[float] = ..., result_json: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class Observations(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    def __init__(self, rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ...) -> None: ...

class Observed(_message.Message):
    __slots__ = ("ticks", "latest")
    TICKS_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    ticks: int
    latest: Tick
    def __init__(self, ticks: _Optional[int] = ..., latest: _Optional[_Union[Tick, _Mapping]] = ...) -> None: ...

class TickQuery(_message.Message):
    __slots__ = ("after", "follow")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    after: int
    follow: bool
    def __init__(self, after: _Optional[int] = ..., follow: bool = ...) -> None: ...

class Tick(_message.Message):
    __slots__ = ("time", "forecasts", "values", "backlog")
    TIME_FIELD_NUMBER: _ClassVar[int]
    FORECASTS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    time: int
    forecasts: _containers.RepeatedCompositeFieldContainer[Forecast]
    values: _containers.RepeatedCompositeFieldContainer[BoughtValue]
    backlog: bool
    def __init__(self, time: _Optional[int] = ..., forecasts: _Optional[_Iterable[_Union[Forecast, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[BoughtValue, _Mapping]]] = ..., backlog: bool = ...) -> None: ...

class Forecast(_message.Message):
    __slots__ = ("time", "value", "low", "high", "alone", "sellers", "quantiles", "target")
    TIME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    SELLERS_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    time: int
    value: float
    low: float
    high: float
    alone: float
    sellers: _containers.RepeatedScalarFieldContainer[str]
    quantiles: _containers.RepeatedCompositeFieldContainer[Quantile]
    target: str
    def __init__(self, time: _Optional[int] = ..., value: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., alone: _Optional[float] = ..., sellers: _Optional[_Iterable[str]] = ..., quantiles: _Optional[_Iterable[_Union[Quantile, _Mapping]]] = ..., target: _Optional[str] = ...) -> None: ...

class Quantile(_message.Message):
    __slots__ = ("level", "value")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    level: float
    value: float
    def __init__(self, level: _Optional[float] = ..., value: _Optional[float] = ...) -> None: ...

class BoughtValue(_message.Message):
    __slots__ = ("column", "time", "value")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    column: str
    time: int
    value: float
    def __init__(self, column: _Optional[str] = ..., time: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
