"""A user's own scikit-learn estimator, known by a line of text so that nothing is pickled.

The text is "module:factory", or JSON that gives an estimator's class and parameters. A stored
model keeps that text and its training rows, and is fitted again when it is opened.
"""

import importlib.util
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats

# Estimators that this process was handed. Some, such as a local class's, no text could rebuild.
_GIVEN: dict[str, Any] = {}
# Parameters that take a list with an entry for each column, of which 0 asks nothing.
_CONSTRAINTS = ("monotone_constraints", "monotonic_cst")


def describe(estimator: Any) -> str:
    """The text that stands for an estimator in settings."""
    if isinstance(estimator, type) or not all(
        hasattr(estimator, method) for method in ("fit", "predict", "get_params")
    ):
        raise ValueError("a model must be a scikit-learn estimator, with fit and predict")
    from sklearn.base import clone

    text = json.dumps(_spell(estimator), sort_keys=True)
    _GIVEN[text] = clone(estimator)
    return text


def build(text: str) -> Any:
    """A fresh estimator. Any seed that was left open is fixed, so that a refit is the same fit."""
    from sklearn.base import clone

    try:
        if text in _GIVEN:
            estimator = clone(_GIVEN[text])
        else:
            estimator = _read(json.loads(text)) if text.startswith("{") else _find(text)()
        parameters = estimator.get_params()
    except Exception as error:  # a user's code may raise anything
        raise InputError(
            f"cannot make the `model` {text[:200]} ({type(error).__name__}: {error}); give "
            '"module:factory", for a function on PYTHONPATH that returns a scikit-learn estimator'
        ) from error
    seeds = [k for k, v in parameters.items() if k.endswith("random_state") and v is None]
    return estimator.set_params(**dict.fromkeys(seeds, 0))


@archived("Header")
@dataclass(frozen=True)
class Header:
    """What a table's inputs are called. A column of text has an input for each category."""

    own: Mapping[str, tuple[str, ...]]  # the user's columns, with the categories of each
    added: tuple[str, ...] = ()  # the inputs that follow them: a baseline, and what was bought

    @property
    def inputs(self) -> list[str]:
        own = ([f"{name}={c}" for c in kinds] or [name] for name, kinds in self.own.items())
        return [*(name for names in own for name in names), *self.added]

    def frame(self, x: Floats, estimator: Any) -> Any:
        """With text as one column of categories if the estimator can read that, or else one-hot."""
        pd = importlib.import_module("pandas")

        if not _reads_text(estimator):
            return pd.DataFrame(x, columns=self.inputs)
        columns, start = {}, 0
        for name, kinds in {**self.own, **dict.fromkeys(self.added, ())}.items():
            part, start = x[:, start : start + (len(kinds) or 1)], start + (len(kinds) or 1)
            columns[name] = (
                pd.Categorical.from_codes(part.argmax(1), kinds) if kinds else part[:, 0]
            )
        return pd.DataFrame(columns)

    def widened(self, estimator: Any, width: int) -> Any:
        """An estimator that was set up for the user's columns, made to read the added ones too."""
        for key, value in estimator.get_params().items():
            if key.endswith(_CONSTRAINTS) and isinstance(value, list | tuple | np.ndarray):
                estimator.set_params(**{key: [*value, *[0] * (width - len(value))]})
        first = estimator
        while hasattr(first, "steps"):
            first = first.steps[0][1]
        if self.added and getattr(first, "remainder", None) == "drop":
            first.transformers = [*first.transformers, ("peer", "passthrough", [*self.added])]
        return estimator


def _reads_text(estimator: Any) -> bool:
    """Whether it picks columns by name, encodes text, or is a booster that knows categories."""
    from sklearn.compose import ColumnTransformer
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

    return any(
        isinstance(part, ColumnTransformer | OneHotEncoder | OrdinalEncoder | TargetEncoder)
        or type(part).__module__.startswith("lightgbm")
        or getattr(part, "categorical_features", None) is not None
        or getattr(part, "enable_categorical", False)
        for part in (estimator, *estimator.get_params().values())
    )


@archived("Refitted")
@dataclass(frozen=True)
class Refitted:
    text: str
    x: Floats  # with no gaps
    y: NDArray[Any]
    classes: int
    header: Header | None = None

    def predict(self, x: Floats) -> Floats:
        """Probabilities [row, class], or values [row, 1]."""
        if self.classes and len(present := np.unique(self.y)) == 1:
            return np.tile(np.eye(self.classes)[present], (len(x), 1))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                outputs = self._outputs(x)
        except InputError:
            raise
        except Exception as error:  # a user's code may raise anything
            raise InputError(f"the `model` failed ({type(error).__name__}: {error})") from error
        if not np.isfinite(outputs).all():
            raise InputError("the `model` predicted a missing or infinite value; use another")
        return outputs

    def _outputs(self, x: Floats) -> Floats:
        given = self._given(x, self._fitted)
        if not self.classes:
            return np.asarray(self._fitted.predict(given), np.float64).reshape(len(x), 1)
        outputs = np.zeros((len(x), self.classes))
        outputs[:, np.unique(self.y)] = self._fitted.predict_proba(given)
        return outputs

    def _given(self, x: Floats, estimator: Any) -> Any:
        has_frames = importlib.util.find_spec("pandas") is not None
        return self.header.frame(x, estimator) if self.header and has_frames else x

    @cached_property
    def _fitted(self) -> Any:
        from sklearn.base import is_classifier

        estimator = build(self.text)
        if self.classes and not hasattr(estimator, "predict_proba"):
            raise InputError("for classes, the `model` must be a classifier with predict_proba")
        if not self.classes and hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator):
            raise InputError("for a numeric target, the `model` must be a regressor")
        given = self._given(self.x, estimator)
        if self.header and given is not self.x:
            estimator = self.header.widened(estimator, given.shape[1])
        estimator.fit(given, np.unique(self.y, return_inverse=True)[1] if self.classes else self.y)
        return estimator


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(getattr, path.split("."), importlib.import_module(module))


def _spell(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_spell(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _spell(list(value))}
    if isinstance(value, dict):
        return {"dict": _spell([list(item) for item in value.items()])}
    if hasattr(value, "__qualname__") or isinstance(value, np.ufunc):
        name = getattr(value, "__qualname__", value.__name__)
        found = f"{getattr(value, '__module__', 'numpy')}:{name}"
        return {"name": found} if "<" not in name else {"name": found, "id": id(value)}
    if hasattr(value, "get_params"):
        parameters = {key: _spell(each) for key, each in value.get_params(deep=False).items()}
        return {"class": _spell(type(value)), "parameters": parameters}
    return {"opaque": repr(value)}


def _read(spelt: Any) -> Any:
    match spelt:
        case list():
            return [_read(item) for item in spelt]
        case {"tuple": items}:
            return tuple(_read(items))
        case {"dict": items}:
            return dict(_read(items))
        case {"name": name}:
            return _find(name)
        case {"class": kind, "parameters": parameters}:
            if not hasattr(found := _read(kind), "get_params") or not isinstance(found, type):
                raise ValueError(f"{kind} is no estimator's class")
            return found(**{key: _read(each) for key, each in parameters.items()})
        case {"opaque": shown}:
            raise ValueError(f"its parameter {shown} cannot be written down")
    return spelt
