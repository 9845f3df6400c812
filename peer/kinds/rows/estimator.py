"""A row purchase's model as a scikit-learn estimator.

Fitting one again pools the new rows with the bought moments, and makes every choice anew.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.mixed import frame_columns, frame_vectors, is_frame
from peer.data.rows import number_labels
from peer.kinds.rows.basis import Basis, drafted
from peer.kinds.rows.space import Examples, HeldMoments, Space
from peer.kinds.rows.stacking import LinearScores, Stack, Stacker
from peer.models.objectives import Objective
from peer.models.stored import label_values


class _MarketModel(BaseEstimator):  # type: ignore[misc]
    """`space` says how X is read: a table by its column names, or embeddings as they are."""

    def __init__(
        self,
        bought: Sequence[HeldMoments] = (),
        space: Space | None = None,
        model: str = "auto",
        metric: str | None = None,
    ) -> None:
        self.bought, self.space, self.model, self.metric = bought, space, model, metric

    def _read(self, x: Any, *, reset: bool) -> Any:
        space = (self.space if reset else self.space_) or Space()
        if space.basis:
            return frame_columns(x, space.basis.names, space.source())
        if space.columns and is_frame(x):
            x = frame_vectors(x, space.columns, space.source())
        return validate_data(self, x, reset=reset, ensure_min_samples=2 if reset else 1)

    def _train(self, x: Any, y: NDArray[Any], classes: Sequence[str]) -> Self:
        data, space = self._read(x, reset=True), self.space or Space()
        if space.basis:
            space = replace(space, basis=Basis(drafted(data)))
        elif self.bought and data.shape[1] != space.dimension:
            raise InputError(
                f"X has {data.shape[1]} features, but the bought moments have "
                f"{space.dimension}; embed it as the sellers did"
            )
        else:
            space = replace(space, dimension=data.shape[1], unit=True)
        examples = Examples(space, data, y, tuple(classes))
        features = examples.inputs.features
        if len(features) != len(y):
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {len(features)}, {len(y)}"
            )
        samples = [sample for sample in map(examples.sample, self.bought) if sample]
        stacker = Stacker(
            features, examples.own, self.model, Objective.of(self.metric, len(classes))
        )
        stack = stacker.fit(LinearScores(examples.own, samples), tuple(range(len(samples))))
        return self._adopt(stack, space)

    def _adopt(self, stack: Stack, space: Space) -> Self:
        self.stack_, self.space_ = stack, space
        self.coef_, self.intercept_ = stack.linear.weights, stack.linear.intercepts
        self.n_features_in_ = len(space.basis.names) if space.basis else space.dimension
        return self

    def _outputs(self, x: Any) -> Floats:
        check_is_fitted(self)
        return self.stack_.outputs(self.space_.inputs(self._read(x, reset=False)))


class MarketClassifier(ClassifierMixin, _MarketModel):  # type: ignore[misc]
    """Bought classes are matched to `y`'s by their spelling."""

    def fit(self, X: Any, y: ArrayLike) -> Self:  # noqa: N803
        values = validate_data(self, y=y)
        check_classification_targets(values)
        self.classes_, indices = np.unique(values, return_inverse=True)
        self._order = np.arange(len(self.classes_))
        names, places = number_labels(self.classes_, "label", lambda _: "a row", None)
        return self._train(X, indices, [names[place] for place in places])

    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        return self._outputs(X)[:, self._order]

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        chosen = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[chosen])


class MarketRegressor(RegressorMixin, _MarketModel):  # type: ignore[misc]
    """It predicts the mean, or what its metric calls for, such as the median."""

    def fit(self, X: Any, y: ArrayLike) -> Self:  # noqa: N803
        return self._train(X, validate_data(self, y=y, y_numeric=True).astype(np.float64), ())

    def predict(self, X: Any) -> Floats:  # noqa: N803
        return self._outputs(X)[:, 0]


def restore(
    stack: Stack, space: Space, classes: Sequence[str], bought: Sequence[HeldMoments], family: str
) -> MarketClassifier | MarketRegressor:
    terms = bought, space, family
    if not classes:
        metric = stack.own.objective.smooth.metric if stack.own else None
        return MarketRegressor(*terms, metric)._adopt(stack, space)
    classifier = MarketClassifier(*terms)._adopt(stack, space)
    # scikit-learn's scorers expect the classes, and so the probabilities, in sorted order.
    classifier.classes_, order = np.unique(label_values(classes), return_index=True)
    classifier._order = order
    classifier.coef_, classifier.intercept_ = classifier.coef_[order], classifier.intercept_[order]
    return classifier
