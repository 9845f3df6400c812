"""A row purchase's model as a scikit-learn estimator.

Fitting one again pools the new rows with the bought moments, and chooses its settings anew.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.rows import labels
from peer.kinds.rows.stored import Stored, label_values
from peer.privacy.frame import unit_rows
from peer.valuation.rows.models import Model, Own, as_sample, softmax
from peer.valuation.rows.released import Bought
from peer.valuation.rows.tuning import tune, tune_alone, tune_as_given


class _MarketModel(BaseEstimator):  # type: ignore[misc]
    """`coef_` and `intercept_` apply to rows scaled to unit length, which every method does.

    Without `unit_length`, rows are read as they are, and nothing bought is used.
    """

    def __init__(self, bought: Sequence[Bought] = (), unit_length: bool = True) -> None:
        self.bought = bought
        self.unit_length = unit_length

    def _train(self, x: Floats, y: NDArray[Any], classes: Sequence[str]) -> Self:
        if not self.unit_length:
            return self._adopt(tune_as_given(x.astype(np.float64), y, classes).fit.model)
        for bought in self.bought:
            if len(bought.view.offset) != x.shape[1]:
                raise InputError(
                    f"X has {x.shape[1]} features, but the bought moments have "
                    f"{len(bought.view.offset)}; embed it as the sellers did"
                )
        own = Own(unit_rows(x), y, classes)
        samples = [
            as_sample(bought, classes)
            for bought in self.bought
            if bool(bought.classes) == bool(classes)
        ]
        return self._adopt(tune(own, samples, tune_alone(own)).fit.model)

    def _adopt(self, model: Model) -> Self:
        self.coef_, self.intercept_ = model.weights, model.intercepts
        self.n_features_in_ = model.weights.shape[1]
        return self

    def _outputs(self, x: ArrayLike) -> Floats:
        check_is_fitted(self)
        rows = validate_data(self, x, reset=False)
        rows = unit_rows(rows) if self.unit_length else rows
        return Model(self.coef_, self.intercept_).outputs(rows)


class MarketClassifier(ClassifierMixin, _MarketModel):  # type: ignore[misc]
    """A regularised linear discriminant. Bought classes are matched to `y`'s by their spelling."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:  # noqa: N803
        x, values = validate_data(self, X, y)
        check_classification_targets(values)
        self.classes_, indices = np.unique(values, return_inverse=True)
        names, places = labels.encode(self.classes_, "label", lambda _: "a row", ())
        return self._train(x, indices, [names[place] for place in places])

    def predict_proba(self, X: ArrayLike) -> Floats:  # noqa: N803
        return softmax(self._outputs(X))

    def predict(self, X: ArrayLike) -> NDArray[Any]:  # noqa: N803
        chosen = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[chosen])


class MarketRegressor(RegressorMixin, _MarketModel):  # type: ignore[misc]
    """Ridge regression."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:  # noqa: N803
        x, values = validate_data(self, X, y, y_numeric=True)
        return self._train(x, values.astype(np.float64), ())

    def predict(self, X: ArrayLike) -> Floats:  # noqa: N803
        return self._outputs(X)[:, 0]


def restore(stored: Stored) -> MarketClassifier | MarketRegressor:
    bought, model = tuple(stored.bought.values()), stored.model
    if not stored.classes:
        return MarketRegressor(bought, stored.unit)._adopt(model)
    classifier = MarketClassifier(bought, stored.unit)
    # scikit-learn's scorers expect the classes, and so the probabilities, in sorted order.
    classifier.classes_, order = np.unique(label_values(stored.classes), return_index=True)
    return classifier._adopt(Model(model.weights[order], model.intercepts[order]))
