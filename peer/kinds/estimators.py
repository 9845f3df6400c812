"""A purchase of rows, or of columns by id, as scikit-learn estimators and a transformer.

Fitting one again trains on the new rows with the same bought data, and makes every choice anew.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from peer.base.errors import InputError
from peer.base.types import Floats, Places
from peer.data.formats import FrameTable
from peer.data.frames import as_arrow
from peer.data.layout import fold, listed
from peer.data.mixed import is_frame
from peer.data.persons import find_persons
from peer.data.rows import number_labels
from peer.kinds.base import Predictor
from peer.kinds.keyed import training as keyed
from peer.kinds.keyed.model import KeyedModel
from peer.kinds.rows import training as rows
from peer.kinds.rows.model import RowModel
from peer.kinds.tables import TableModel
from peer.models.objectives import Objective
from peer.models.stored import label_values

# Weights become copies of rows: so many for an average row, unless that makes too many in all.
_COPIES, _MOST_COPIES = 8, 2**16
_FEWEST_DISTINCT, _FINE = 4, 0.9  # of the distinct rows, the share that a fine column tells apart


class _Market(BaseEstimator):  # type: ignore[misc]
    """A table's columns are found by name. Embeddings may also come as an array."""

    purchase: TableModel | None

    def _read(self, x: Any, model: TableModel | None, *, reset: bool) -> Any:
        if model and (_has_columns(x, model) or (model.columns and is_frame(x) and not reset)):
            return model.read(x)
        if not reset and model and not model.dimension:
            raise InputError(
                f"this model reads the columns {listed(model.columns)} by name; pass a data frame"
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            return validate_data(self, x, reset=reset)

    def _meeting(self, data: Any) -> TableModel | None:
        """The purchase, or else None and a warning if it says nothing of such rows."""
        model = self.purchase
        if model is None or not isinstance(data, np.ndarray):
            return model
        if not model.dimension:
            _warn_unused(f"X is not a frame with {listed(model.columns)}")
        elif data.shape[1] != model.dimension:
            _warn_unused(f"X has {data.shape[1]} features, and not {model.dimension}")
        else:
            return model
        return None


def _has_columns(x: Any, model: TableModel) -> bool:
    """Whether it is a frame with any of the model's."""
    return not {*map(fold, _names(x))}.isdisjoint(map(fold, model.columns))


def _names(x: Any) -> list[str]:
    """A frame's columns. An array has none."""
    names = (getattr(x, "column_names", None) or getattr(x, "columns", x)) if is_frame(x) else ()
    return [*map(str, names)]


def _warn_unused(why: str) -> None:
    warnings.warn(f"the bought data is not used: {why}", stacklevel=2)


class _MarketModel(_Market):
    def __init__(
        self, purchase: TableModel | None = None, model: str = "auto", metric: str | None = None
    ) -> None:
        self.purchase, self.model, self.metric = purchase, model, metric

    def _train(self, x: Any, y: NDArray[Any], classes: Sequence[str], weights: Any) -> Self:
        data = self._read(x, self.purchase, reset=True)
        earlier = self._meeting(data)
        cells = earlier.cells(data) if earlier else data
        if len(cells) != len(y):
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {len(cells)}, {len(y)}"
            )
        taken, persons = _weighted(np.column_stack([cells, y]), weights)
        if earlier and _has_columns(x, earlier):
            table, lines = FrameTable(as_arrow(x)), np.arange(len(y)) + 1
            named = earlier.person if earlier.person in table.names else None
            found = find_persons(table, named, lines)
            persons = found.hashes[taken] if found else persons
            used = {*map(fold, [*earlier.columns, *([found.column] if found else [])])}
            if others := [name for name in _names(x) if fold(name) not in used]:
                warnings.warn(
                    f"the model ignores {listed(others)}, as it reads only the columns that it was "
                    "bought for; drop them, or train on them with `Peer.fit`",
                    stacklevel=3,
                )
        if len(np.unique(taken)) < 2:
            raise ValueError("it takes more than 1 sample to fit a model")
        objective = Objective.of(self.metric, len(classes))
        terms = data, taken, y[taken], tuple(classes), persons, self.model, objective
        if isinstance(earlier, KeyedModel):
            return self._adopt(keyed.refit(earlier, *terms))
        model = rows.refit(earlier if isinstance(earlier, RowModel) else None, *terms)
        if isinstance(earlier, RowModel) and earlier.purchases and not model.scores:
            _warn_unused(f"its sellers have none of the classes {listed(classes)}")
        return self._adopt(model)

    def _adopt(self, model: TableModel) -> Self:
        self.model_, self.n_features_in_ = model, len(model.columns) or model.dimension
        if model.columns:
            self.feature_names_in_ = np.array(model.columns, object)
        for name in ("coef_names_", "coef_", "intercept_"):
            self.__dict__.pop(name, None)
        if linear := model.coefficients():
            order = getattr(self, "_order", slice(None))
            self.coef_names_ = np.array(linear[0], object)
            self.coef_, self.intercept_ = linear[1][order], linear[2][order]
        return self

    def _outputs(self, x: Any) -> Floats:
        check_is_fitted(self)
        return self.model_.outputs(self._read(x, self.model_, reset=False))


def _weighted(table: Floats, weights: Any) -> tuple[Places, NDArray[Any] | None]:
    """Each row as often as it weighs, and which are copies of one, so that they share a fold.

    Rows that X itself repeats are copies too, unless no column is fine enough to tell rows apart.
    """
    weights = np.ones(len(table)) if weights is None else check_array(weights, ensure_2d=False)
    if weights.shape != (len(table),) or weights.min() < 0 or not weights.any():
        raise ValueError("`sample_weight` needs a weight for each row: none below, nor all, zero")
    kept = np.flatnonzero(weights)
    totals = weights[kept].astype(float)
    distinct, first, which = np.unique(
        np.nan_to_num(table[kept], nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    is_fine = (len(np.unique(column)) > _FINE * len(distinct) for column in distinct.T[:-1])
    if len(distinct) >= _FEWEST_DISTINCT and any(is_fine):
        kept, totals = kept[first], np.bincount(which.ravel(), totals)
    if not np.ptp(totals):
        return kept, None
    most = max(min(_COPIES * len(kept), _MOST_COPIES), len(kept))
    if (totals % 1).any() or totals.sum() > most:
        totals = totals * most / totals.sum()
    order = np.random.default_rng(0).permutation(len(kept))  # or rounding would follow a pattern
    kept, counts = kept[order], np.diff(np.rint(np.cumsum(totals[order])), prepend=0).astype(int)
    return np.repeat(kept, counts), np.repeat(np.arange(len(kept)), counts)


class MarketClassifier(ClassifierMixin, _MarketModel):  # type: ignore[misc]
    """Bought classes are matched to `y`'s by their spelling."""

    def fit(self, X: Any, y: ArrayLike, sample_weight: Any = None) -> Self:  # noqa: N803
        values = validate_data(self, y=y)
        check_classification_targets(values)
        self.classes_, indices = np.unique(values, return_inverse=True)
        self._order = np.arange(len(self.classes_))
        spelt, places = number_labels(self.classes_, "label", lambda _: "a row", None)
        names = [spelt[place] for place in places]
        known = self.purchase.classes if self.purchase else ()
        if names == [str(at) for at in range(len(known))]:
            # An ensemble such as VotingClassifier numbers the classes in their sorted order.
            names = [known[at] for at in np.argsort(label_values(known))]
        return self._train(X, indices, names, sample_weight)

    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        return self._outputs(X)[:, self._order]

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        chosen = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[chosen])


class MarketRegressor(RegressorMixin, _MarketModel):  # type: ignore[misc]
    """It predicts the mean, or what its metric calls for, such as the median."""

    def fit(self, X: Any, y: ArrayLike, sample_weight: Any = None) -> Self:  # noqa: N803
        values = validate_data(self, y=y, y_numeric=True).astype(np.float64)
        return self._train(X, values, (), sample_weight)

    def predict(self, X: Any) -> Floats:  # noqa: N803
        return self._outputs(X)[:, 0]


class MarketFeatures(TransformerMixin, _Market):  # type: ignore[misc]
    """From raw rows to what was bought about them. `fit` learns nothing from them."""

    def __init__(self, purchase: TableModel) -> None:
        self.purchase: TableModel = purchase

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: N803
        model, x = self.purchase, self._framed(X)
        if hasattr(X, "columns"):
            validate_data(self, X, skip_check_array=True)
        self.is_unused_ = not _has_columns(x, model) and not self._meeting(validate_data(self, x))
        return self

    def transform(self, X: Any) -> Floats:  # noqa: N803
        model, x = self.purchase, self._framed(X)
        if getattr(self, "is_unused_", False):
            rows = len(validate_data(self, x, reset=False))
            return np.zeros((rows, len(model.feature_names())))
        if isinstance(model, KeyedModel) and is_frame(x):
            data = model.read(x, ids_only=True)
        else:
            data = self._read(x, model, reset=False)
        return np.column_stack([*model.bought_features(data).values()])

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        return np.array(self.purchase.feature_names(), object)

    def _framed(self, x: Any) -> Any:
        """Ids may come alone, as a `ColumnTransformer` gives one column."""
        if not isinstance(self.purchase, KeyedModel) or (is_frame(x) and np.ndim(x) != 1):
            return x
        ids = np.asarray(x)
        is_ids = ids.shape[1:] in ((), (1,)) and ids.ndim and ids.dtype.kind in "iuUO"
        return {self.purchase.id_name: ids.ravel().tolist()} if is_ids else x


def estimator(stored: Predictor) -> MarketClassifier | MarketRegressor:
    """The stored model as it is, fitted."""
    model = _table_model(stored)
    if not model.classes:
        return MarketRegressor(model, model.family, model.objective.smooth.metric)._adopt(model)
    classifier = MarketClassifier(model, model.family)
    # scikit-learn's scorers expect the classes, and so the probabilities, in sorted order.
    classifier.classes_, classifier._order = np.unique(
        label_values(model.classes), return_index=True
    )
    return classifier._adopt(model)


def transformer(stored: Predictor) -> MarketFeatures:
    if not (model := _table_model(stored)).feature_names():
        raise InputError("this model holds no bought features; buy some, or else run `peer fit`")
    features = MarketFeatures(model)
    features.is_unused_ = False  # which marks it as fitted
    return features


def _table_model(stored: Predictor) -> TableModel:
    if not isinstance(stored, TableModel):
        raise InputError("this purchase is of a time series; use `predict`, or `export` its data")
    if isinstance(stored, KeyedModel) and not stored.encoding.profile:
        raise InputError("this model is from before release 3; run `peer fit`, which is free")
    return stored
