"""Models as named plain arrays, fit for an .npz file. Reading them unpickles nothing."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Table
from peer.valuation.models.estimators import Refitted
from peer.valuation.models.linear import Logistic, Ridge
from peer.valuation.models.model import Model
from peer.valuation.models.objectives import Objective
from peer.valuation.models.spread import Spread
from peer.valuation.models.trees import Forest

# The names of these classes and of their fields are part of every stored format.
_CLASSES = (Model, Objective, Ridge, Logistic, Forest, Refitted, Spread)


def to_arrays(value: Any, name: str) -> Table:
    """`name` holds the outline of a tree of dataclasses, and `name`.0 and so on its arrays."""
    arrays: Table = {}

    def outline(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            key = f"{name}.{len(arrays)}"
            arrays[key] = part
            return {"array": key}
        if is_dataclass(part):
            content = {field.name: outline(getattr(part, field.name)) for field in fields(part)}
            return {"class": type(part).__name__, "fields": content}
        if isinstance(part, Mapping):
            return {"mapping": [[key, outline(each)] for key, each in part.items()]}
        if isinstance(part, tuple | list):
            return [outline(each) for each in part]
        return part.item() if isinstance(part, np.generic) else part

    text = json.dumps(outline(value))
    return arrays | {name: np.array(text)}


def from_arrays(arrays: Mapping[str, NDArray[Any]], name: str, also: Iterable[type] = ()) -> Any:
    """Lists come back as tuples. Only a model's own classes, and those in `also`, are made.

    Damage raises KeyError, TypeError or ValueError.
    """
    classes = {kind.__name__: kind for kind in (*_CLASSES, *also)}

    def rebuilt(part: Any) -> Any:
        match part:
            case {"array": key}:
                return arrays[key]
            case {"class": kind, "fields": content}:
                return classes[kind](**{key: rebuilt(each) for key, each in content.items()})
            case {"mapping": items}:
                return {key: rebuilt(each) for key, each in items}
            case list():
                return tuple(map(rebuilt, part))
        return part

    return rebuilt(json.loads(str(arrays[name])))
