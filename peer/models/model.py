"""A fitted model of any family, and the recipe from which it can be fitted again."""

from dataclasses import dataclass, field, replace

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.models.estimators import Header, Refitted
from peer.models.linear import Indices, Logistic, Mask, Ridge, softmax
from peer.models.objectives import Objective, Targets
from peer.models.quantiles import Band, ErrorQuantiles
from peer.models.trees import Forest

_MOST_TREE_ROWS = 2**16
_MOST_CORRECTING_INPUTS = 64
# Of the rows. Trees that stand alone need more, since no linear model makes up for a seller.
_MASKED_SHARE, _MASKED_SHARE_ALONE = 0.15, 0.5
# A bought column that hardly varied has a weight that is mostly noise. So beyond the values that
# were fitted, it counts for at most this many standard deviations.
FARTHEST_BOUGHT = 40
_FILLING_PENALTY = 1e-4
# No class is impossible: this many rows' worth of probability is spread over all of them.
_DOUBT_ROWS = 0.5


@archived("Model")
@dataclass(frozen=True)
class Model:
    """For a number, the parts that it has are summed. For classes they are averaged."""

    objective: Objective
    anchor: int | None = None  # the input that holds an existing forecast, or log-odds
    ridge: Ridge | None = None
    logistic: Logistic | None = None
    forest: Forest | None = None
    watched: Indices | None = None  # the inputs that trees read, if they correct a ridge
    estimator: Refitted | None = None  # if so, the ridge only fills its gaps
    spread: ErrorQuantiles | None = None
    floor: float = -np.inf
    ceiling: float = np.inf
    present: Indices | None = None  # the classes that the trees know
    doubt: float = 0
    bounds: Floats | None = None  # [2, input]: a value beyond these is read as if at them

    def predict(self, x: Floats) -> Floats:
        """Outputs [row, output], as `Objective` lays them out."""
        if self.objective.classes:
            return self._probabilities(x)
        return self.around(x, self.point(x))

    def bounded(self, x: Floats) -> Floats:
        return x if self.bounds is None else x.clip(*self.bounds)

    def point(self, x: Floats) -> Floats:
        """The forecast before any quantile or floor."""
        x = self.bounded(x)
        if self.estimator and self.ridge and len(x):
            return self.estimator.predict(self.ridge.fill(x))[:, 0]
        point = self.linear(x)
        if self.forest:
            point = point + self.forest.predict(self.tree_inputs(x, point))[:, 0]
        return point

    def around(self, x: Floats, point: Floats) -> Floats:
        outputs = self.spread.outputs(x, point, self.objective) if self.spread else point[:, None]
        return outputs.clip(self.floor, self.ceiling)

    def linear(self, x: Floats) -> Floats:
        start = np.zeros(len(x)) if self.anchor is None else x[:, self.anchor]
        return start + self.ridge.predict(x) if self.ridge else start

    def coefficients(self) -> tuple[Floats, Floats] | None:
        """The weights [output, input] and intercepts of its linear part, if it has one."""
        if fit := self.logistic:
            return fit.weights.T, fit.intercepts - fit.centre @ fit.weights
        if self.estimator or not self.ridge:
            return None
        inputs = len(self.ridge.penalty)
        at = self.linear(np.eye(inputs + 1, inputs))
        return (at[:-1] - at[-1])[None], at[-1:]

    def tree_inputs(self, x: Floats, linear: Floats) -> Floats:
        return x if self.watched is None else np.column_stack([x[:, self.watched], linear])

    def _probabilities(self, x: Floats) -> Floats:
        classes, parts = self.objective.classes, []
        if self.estimator and self.ridge and len(x):
            parts.append(self.estimator.predict(self.ridge.fill(x)))
        if self.logistic:
            parts.append(self.logistic.predict(x))
        if self.forest:
            parts.append(np.zeros((len(x), classes)))
            parts[-1][:, self.present] = class_probabilities(self.forest.predict(x))
        if not parts and self.anchor is not None:
            parts.append(class_probabilities(x[:, [self.anchor]]))
        mean = np.mean(parts, axis=0) if parts else np.zeros((len(x), classes))
        return np.asarray(mean * (1 - self.doubt) + self.doubt / classes)


def class_probabilities(scores: Floats) -> Floats:
    """Of two classes, trees score only the second."""
    return softmax(np.pad(scores, ((0, 0), (int(scores.shape[1] == 1), 0))))


@dataclass(frozen=True)
class Design:
    """What is known of a matrix. By default its rows are independent, and its inputs alike."""

    ordered: bool = False  # rows are in order of time
    tiers: Indices | None = None  # of each input: a ridge has one penalty for each tier
    sellers: Indices | None = None  # of each input, or -1: a seller's inputs go missing together
    anchor: int | None = None  # the input that holds an existing forecast, which has no gaps
    band: Band = ()  # and any that hold its quantiles
    volatility: int | None = None  # the input that only widens the quantiles of a series
    floor: float = -np.inf  # of the target
    ceiling: float = np.inf
    persons: Indices | None = None  # of each row that tunes: one person's rows share a fold
    header: Header | None = None  # of a table's inputs, for a user's estimator

    def origins(self, inputs: int) -> Indices:
        """For each input, a number that only the categories of one column of text share."""
        sizes = [len(kinds) or 1 for kinds in self.header.own.values()] if self.header else []
        sizes += [1] * (inputs - sum(sizes))
        return np.repeat(np.arange(len(sizes)), sizes)

    def masked(self, x: Floats, share: float) -> Floats:
        """The rows, some of them without some sellers, so that trees learn to do without any."""
        if self.sellers is None or (count := self.sellers.max(initial=-1) + 1) < 2:
            return x
        rng = np.random.default_rng(0)
        rate = np.where(rng.random(len(x)) < share, rng.random(len(x)), 0)
        gone = rng.random((len(x), count)) < rate[:, None]
        return np.where(gone[:, self.sellers] & (self.sellers >= 0), np.nan, x)


@dataclass(frozen=True)
class Recipe:
    """Every choice that validation made. With no penalty, strength or rounds, it is the anchor."""

    objective: Objective
    design: Design = field(default_factory=Design)
    penalty: Floats | None = None  # the ridge's
    strength: float | None = None  # the logistic regression's
    rounds: int = 0
    trending: Mask | None = None  # [inputs, target]: what trees that correct a ridge may not read
    estimator: str | None = None
    spread: ErrorQuantiles | None = None

    def fit(self, x: Floats, y: Targets, watch: tuple[Floats, Targets] | None = None) -> Model:
        """Trees stop short of their rounds once the `watch` rows no longer gain."""
        model, sellers = self._unbounded(x, y, watch), self.design.sellers
        if sellers is None or model.ridge is None:
            return model
        reach = np.where(sellers >= 0, FARTHEST_BOUGHT * model.ridge.scale[:-1], np.inf)
        low, high = model.ridge.centre[:-1] - reach, model.ridge.centre[:-1] + reach
        bounds = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
        return replace(model, bounds=np.array(bounds))

    def _unbounded(self, x: Floats, y: Targets, watch: tuple[Floats, Targets] | None) -> Model:
        classes, anchor = self.objective.classes, self.design.anchor
        y = y.astype(np.intp if classes else np.float64)
        doubt = _DOUBT_ROWS / (len(y) + 1)
        model = Model(
            self.objective,
            anchor,
            spread=self.spread,
            floor=self.design.floor,
            ceiling=self.design.ceiling,
            doubt=doubt,
        )
        if self.estimator:
            ridge = Ridge.fit(x, y, np.full(x.shape[1], _FILLING_PENALTY))
            estimator = Refitted(self.estimator, ridge.fill(x), y, classes, self.design.header)
            return replace(model, ridge=ridge, estimator=estimator)
        if self.penalty is not None:
            model = replace(model, ridge=Ridge.fit(x, y - model.linear(x), self.penalty))
        if self.strength is not None:
            model = replace(model, logistic=next(Logistic.path(x, y, classes, [self.strength]))[1])
        if not self.rounds or not x.shape[1]:
            return model
        if len(y) > _MOST_TREE_ROWS:
            rows = np.random.default_rng(0).choice(len(y), _MOST_TREE_ROWS, replace=False)
            x, y = x[rows], y[rows]
        grow = self._classifying if classes else self._correcting
        share = _MASKED_SHARE if classes or model.ridge else _MASKED_SHARE_ALONE
        return grow(model, self.design.masked(x, share), y, watch)

    def _classifying(
        self, model: Model, x: Floats, y: Targets, watch: tuple[Floats, Targets] | None
    ) -> Model:
        present = np.unique(y)
        if len(present) < 2:
            return replace(model, logistic=next(Logistic.path(x, y, self.objective.classes))[1])
        if watch:
            known = np.isin(watch[1], present)
            watch = (watch[0][known], watch[1][known].astype(np.intp)) if known.any() else None
        origins = self.design.origins(x.shape[1])
        forest = Forest.grow_ranked(x, y, "log_loss", self.rounds, watch, origins)
        return replace(model, forest=forest, present=present)

    def _correcting(
        self, model: Model, x: Floats, y: Targets, watch: tuple[Floats, Targets] | None
    ) -> Model:
        origins = self.design.origins(x.shape[1])
        if model.ridge:
            weights = np.zeros(x.shape[1])
            weights[model.ridge.used] = np.abs(model.ridge.weights)
            strongest = np.argsort(-weights, kind="stable")[:_MOST_CORRECTING_INPUTS]
            model = replace(model, watched=np.sort(strongest))
            origins = np.append(origins[model.watched], len(origins))

        def posed(x: Floats, y: Targets) -> tuple[Floats, Floats]:
            linear = model.linear(x)
            return model.tree_inputs(x, linear), y - linear

        inputs, left = posed(x, y)
        if self.trending is not None and model.watched is not None:
            inputs[:, self.trending[np.append(model.watched, -1)]] = 0  # so no tree splits on them
        unit = float(left.std()) or 1.0  # scikit-learn's tolerances are absolute
        if watch:
            watch = posed(*watch)
            watch = watch[0], watch[1] / unit
        forest = Forest.grow_ranked(
            inputs, left / unit, "squared_error", self.rounds, watch, origins
        )
        return replace(
            model, forest=replace(forest, start=forest.start * unit, leaves=forest.leaves * unit)
        )
