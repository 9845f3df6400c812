from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnListing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ColumnQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ColumnMeasurement(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ColumnChunk(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
