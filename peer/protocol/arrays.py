"""NumPy arrays on the wire."""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.v1 import array_pb2

Element = TypeVar("Element", np.uint8, np.int64, np.float32, np.float64)

_ELEMENT_TYPES = {
    np.uint8: array_pb2.ELEMENT_TYPE_UINT8,
    np.int64: array_pb2.ELEMENT_TYPE_INT64,
    np.float32: array_pb2.ELEMENT_TYPE_FLOAT32,
    np.float64: array_pb2.ELEMENT_TYPE_FLOAT64,
}


def pack(values: ArrayLike, element: type[Element]) -> array_pb2.Array:
    array = np.asarray(values, dtype=np.dtype(element).newbyteorder("<"))
    return array_pb2.Array(
        element_type=_ELEMENT_TYPES[element], shape=array.shape, data=array.tobytes()
    )


def unpack(
    message: array_pb2.Array, element: type[Element], shape: tuple[int | None, ...], name: str
) -> NDArray[Element]:
    """Read another peer's array as a read-only view. None in `shape` allows any length."""
    dtype = np.dtype(element).newbyteorder("<")
    if message.element_type != _ELEMENT_TYPES[element]:
        raise ProtocolError(f"{name} must hold {dtype.name} elements")
    found = tuple(message.shape)
    if len(found) != len(shape) or any(
        wanted not in (None, length) for wanted, length in zip(shape, found, strict=True)
    ):
        allowed = " x ".join("any" if length is None else str(length) for length in shape)
        raise ProtocolError(f"{name} has shape {found[:8]}, but must be {allowed}")
    data = message.data
    # An empty array fits any other lengths, even ones that NumPy cannot hold.
    absurd = math.prod(filter(None, found)) > limits.MAX_DELIVERY_BYTES
    if absurd or len(data) != math.prod(found) * dtype.itemsize:
        raise ProtocolError(f"{name} has {len(data)} bytes, which does not fit its shape {found}")
    array = np.frombuffer(data, dtype=dtype).reshape(found)
    if dtype.kind == "f" and not np.isfinite(array).all():
        raise ProtocolError(f"{name} holds NaN or infinity")
    return array
