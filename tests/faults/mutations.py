"""Wrong versions of a message, one field at a time, and of bytes."""

import math
import os
import random
from collections.abc import MutableSequence

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from peer.v1 import array_pb2

# PEER_FUZZ=100 runs a hundred times as many cases.
EFFORT = int(os.environ.get("PEER_FUZZ", "1"))

_VALUES = {
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_ENUM: [0, 1, 99],
    Field.CPPTYPE_UINT32: [0, 1, 2**32 - 1],
    Field.CPPTYPE_UINT64: [0, 1, 20_000_000, 2**64 - 1],
    Field.CPPTYPE_INT64: [0, 1, -1, 2**57, -(2**55), 2**63 - 1, -(2**63)],
    Field.CPPTYPE_DOUBLE: [0, -1, 1e-320, 0.001, 0.5, 8, 1e30, 1e308, math.inf, math.nan],
    Field.CPPTYPE_STRING: ["", "other", "\x1b[2J\n{0}%s[/red]", "9" * 30_000],
}
_ELEMENTS = {
    array_pb2.ELEMENT_TYPE_UINT8: (np.uint8, [0, 1, 254, 255]),
    array_pb2.ELEMENT_TYPE_INT64: (np.int64, [0, 2**57, -(2**55), 2**63 - 1, -(2**63)]),
    array_pb2.ELEMENT_TYPE_FLOAT32: (np.float32, [0, 1e-44, 1, -3e38, 3e38, math.nan]),
    array_pb2.ELEMENT_TYPE_FLOAT64: (np.float64, [0, 1e-320, -1e300, 1e300, 1e308, math.nan]),
}


def edits(message, path=()):
    """Every (path, change) that `apply` can make to a message like this one."""
    yield path, ("clear",)
    if isinstance(message, array_pb2.Array):
        for value in _ELEMENTS[message.element_type][1]:
            for part in ("first", "last", "all"):
                yield path, ("fill", part, value)
        for factor in (1e-30, -1, 1e30):
            yield path, ("scale", factor)
        for shape in ([], [0], [0, 2**32 - 1], [2**32 - 1] * 2, [1] * 70):
            yield path, ("reshape", shape)
        return
    for field in message.DESCRIPTOR.fields:
        here, held = (*path, field.name), getattr(message, field.name)
        is_repeated = isinstance(held, MutableSequence)
        if is_repeated:
            yield from ((here, (change,)) for change in ("empty", "repeat", "shorten"))
            if not held:
                continue
            here, held = (*here, 0), held[0]
        if field.message_type is None:
            values = [b"", bytes(99)] if field.type == Field.TYPE_BYTES else _VALUES[field.cpp_type]
            yield from ((here, ("set", value)) for value in values)
        elif is_repeated or message.HasField(field.name):
            yield from edits(held, here)
        else:
            yield here, ("switch",)  # to another kind


def apply(message, path, change):
    """A changed copy of the message."""
    changed = target = parent = type(message).FromString(message.SerializeToString())
    for step in path:
        parent, target = target, target[step] if step == 0 else getattr(target, step)
    match change:
        case ["set", value] if path[-1] == 0:
            parent[0] = value
        case ["set", value]:
            setattr(parent, path[-1], value)
        case ["clear"]:
            target.Clear()
        case ["switch"]:
            target.SetInParent()
        case ["empty"]:
            del target[:]
        case ["shorten"]:
            del target[-1:]
        case ["repeat"]:
            target.extend(list(target) * 70)
        case ["reshape", shape]:
            target.shape[:], target.data = shape, b""
        case _:
            target.data = _changed_values(target, change).tobytes()
    return changed


def _changed_values(array, change):
    values = np.frombuffer(array.data, _ELEMENTS[array.element_type][0]).copy()
    if change[0] == "scale":
        with np.errstate(all="ignore"):
            return (values * float(change[1])).astype(values.dtype)
    values[{"first": 0, "last": -1, "all": slice(None)}[change[1]]] = change[2]
    return values


def damaged(content, count, seed=0):
    """Copies of some bytes, each with a flipped bit, or a stretch cut, doubled or overwritten."""
    rng = random.Random(seed)
    for _ in range(count * EFFORT):
        start = rng.randrange(len(content))
        stop = min(start + rng.choice([1, 2, 8, 512]), len(content))
        head, part, tail = content[:start], content[start:stop], content[stop:]
        flipped = bytes([part[0] ^ 1 << rng.randrange(8)]) + part[1:]
        middle = rng.choice([flipped, flipped, flipped, rng.randbytes(len(part)), b"", part * 2])
        yield head + middle + tail if rng.random() < 0.95 else head
