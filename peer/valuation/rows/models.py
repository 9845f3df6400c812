"""Linear models on the learner's rows pooled with bought moments, with leave-one-out losses.

Classes get a ridge-regularised linear discriminant, which takes its class shares from the learner
alone, so sellers may hold any mix of classes. A numeric target gets ridge regression.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.valuation.rows.released import Bought, credited_rows, denoised

_VALIDATION_ROWS = 1_000
_TEMPERATURES = 2.0 ** np.arange(-8, 12.5, 0.5)
# Noise in the label moments calls for this multiple of its variance as further ridge.
_NOISE_RIDGE = 10


@dataclass(frozen=True)
class Sample:
    """One source's moments, in the order of the learner's classes.

    For classes, `moments` are the class means and `covariance` is within classes. For a numeric
    target, `moments` is one row: the covariance of the features with the target.
    """

    covariance: Floats
    moments: Floats
    counts: Floats  # the rows behind each row of `moments`
    noise: Floats  # the variance of an entry in each
    covariance_rows: float
    covariance_noise: float


class Own:
    """The learner's unit rows. `y` holds indices into `classes`, or numbers if there are none."""

    def __init__(self, x: Floats, y: NDArray[Any], classes: Sequence[str]) -> None:
        self.x, self.y, self.classes = x, y, tuple(classes)
        self.groups = self.y if classes else np.zeros(len(y), np.intp)
        self.counts = np.bincount(self.groups, minlength=len(classes)).astype(np.float64)
        self.means = np.zeros((len(self.counts), x.shape[1]))
        np.add.at(self.means, self.groups, self.x)
        self.means /= np.maximum(self.counts, 1)[:, None]
        residuals = self.x - self.means[self.groups]
        self.scatter = residuals.T @ residuals
        self.freedom = len(x) - np.count_nonzero(self.counts)
        self.scale = max(float(x.var(axis=0).mean()), 1e-12)
        self.cross = np.zeros(x.shape[1]) if classes else residuals.T @ (self.y - self.y.mean())
        # A class's only row cannot be left out.
        spare = np.flatnonzero(self.counts[self.groups] > 1)
        self.validated = np.random.default_rng(0).permutation(spare)[:_VALIDATION_ROWS]
        self.residuals = residuals[self.validated]


@dataclass(frozen=True)
class Model:
    weights: Floats  # one row for each class, giving log-odds; or one row, giving the target
    intercepts: Floats

    def outputs(self, x: Floats) -> Floats:
        return x @ self.weights.T + self.intercepts


@dataclass(frozen=True)
class Fit:
    model: Model
    losses: Floats  # for each validated row when left out: its Brier score or squared error

    @property
    def loss(self) -> float:
        return float(self.losses.sum()) / max(len(self.losses), 1)


def as_sample(bought: Bought, classes: Sequence[str]) -> Sample:
    view = bought.view
    dimension = len(view.offset)
    rows = credited_rows(bought.rows, dimension)
    if bought.target_range:
        unit = (bought.target_range[1] - bought.target_range[0]) / 2
        moments = unit * (bought.cross - np.outer(bought.totals, view.offset))
        noise = unit**2 * (bought.cross_noise**2 + (bought.totals * view.offset_noise) ** 2)
        counts, covariance = np.array([float(rows)]), view.covariance
    else:
        held = bought.totals > max(3 * bought.totals_noise, 0.5 / rows)
        shares, cross = bought.totals[held], bought.cross[held]
        lengths = np.sum(cross**2, axis=1) + 1e-300
        signal = np.maximum(1 - dimension * bought.cross_noise**2 / lengths, 0)
        covariance = view.second - (cross.T * (signal / shares)) @ cross
        place = {name: at for at, name in enumerate(np.array(bought.classes, object)[held])}
        moments = np.zeros((len(classes), dimension))
        counts, noise = np.zeros((2, len(classes)))
        for ours, name in enumerate(classes):
            if (at := place.get(name)) is not None:
                moments[ours] = view.centre + cross[at] / shares[at]
                counts[ours] = rows * min(shares[at], 1)
                noise[ours] = (bought.cross_noise / shares[at]) ** 2
    covariance = denoised(covariance, view.second_noise)
    # Noise falls with the row count, so rows that are not credited earn no precision either.
    doubt = (bought.rows / rows) ** 2
    return Sample(covariance, moments, counts, noise * doubt, rows, view.second_noise**2 * doubt)


def typical_variance(covariance: Floats) -> float:
    """The variance of the directions that matter, against which noise is weighed."""
    return max(float(np.linalg.norm(covariance) / np.sqrt(len(covariance))), 1e-12)


def worth_in_rows(counts: Floats, noise: Floats, variance: float) -> Floats:
    """How many rows with no noise would give moments as precise."""
    return counts / (1 + counts * noise / variance)


def fit(own: Own, samples: Sequence[Sample], ridge: float, trust: float) -> Fit:
    """`ridge` is in units of the mean variance. A bought row counts for `trust` of an own row."""
    return (_discriminant if own.classes else _regression)(own, samples, ridge * own.scale, trust)


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = odds / odds.sum(axis=-1, keepdims=True)
    return shares


def _inverse(matrix: Floats, ridge: float) -> Floats:
    return np.asarray(np.linalg.inv(matrix + ridge * np.eye(len(matrix))), np.float64)


def _discriminant(own: Own, samples: Sequence[Sample], ridge: float, trust: float) -> Fit:
    scatter, freedom = own.scatter.copy(), float(own.freedom)
    sums, counts = own.means * own.counts[:, None], own.counts.copy()
    sampling, noise = own.counts.copy(), np.zeros(len(counts))
    for sample in samples:
        variance = typical_variance(sample.covariance)
        rows = trust / (1 / sample.covariance_rows + sample.covariance_noise / variance**2)
        scatter += rows * sample.covariance
        freedom += rows
        weights = trust * worth_in_rows(sample.counts, sample.noise, variance)
        sums += weights[:, None] * sample.moments
        counts += weights
        sampling += weights**2 / np.maximum(sample.counts, 1e-9)
        noise += weights**2 * sample.noise
    freedom, counts = max(freedom, 1), np.maximum(counts, 1e-9)
    means, noise = sums / counts[:, None], noise / counts**2
    covariance = scatter / freedom
    precision = _inverse(covariance, ridge + _NOISE_RIDGE * float(noise.mean()))
    origin = means[own.counts > 0].mean(axis=0)
    means -= origin
    slopes = means @ precision
    lengths = np.sum(slopes * means, axis=1)

    # Leaving a row out changes the covariance by rank one, and moves its own class's mean away.
    y, u = own.y[own.validated], own.residuals
    at, size = np.arange(len(y)), own.counts[y]
    x = own.x[own.validated] - origin
    white = u @ precision
    leverage = np.sum(white * u, axis=1)
    removed = size / (size - 1) / freedom
    boost = removed / np.maximum(1 - removed * leverage, 1e-12)
    along = np.sum(white * x, axis=1)[:, None] - white @ means.T
    distances = np.sum(x @ precision * x, axis=1)[:, None] - 2 * x @ slopes.T + lengths
    distances += boost[:, None] * along**2

    # An uncertain mean looks farther from every row than it is, by this much on average.
    fresh = leverage * (1 + boost * leverage) * size / (size - 1)
    reach = float(fresh.mean() if len(y) else np.sum(precision * covariance))
    bias = reach * sampling / counts**2 + np.trace(precision) * noise
    distances -= bias
    distances[at, y] = (distances[at, y] * counts[y] ** 2 + reach) / (counts[y] - 1) ** 2

    priors = np.log(np.maximum(own.counts, 1e-300) / own.counts.sum())
    temperature, losses = _calibrated(-distances / 2, priors, y)
    intercepts = (bias - lengths) / 2 - slopes @ origin
    return Fit(Model(slopes / temperature, intercepts / temperature + priors), losses)


def _calibrated(scores: Floats, priors: Floats, y: NDArray[np.intp]) -> tuple[float, Floats]:
    """The temperature with the least Brier score, and each row's score at it."""

    def brier(temperature: float) -> Floats:
        errors = softmax(scores / temperature + priors)
        errors[np.arange(len(y)), y] -= 1
        return np.asarray(np.sum(errors**2, axis=1))

    best = min(_TEMPERATURES, key=lambda temperature: brier(temperature).sum()) if len(y) else 1.0
    return float(best), brier(best)


def _regression(own: Own, samples: Sequence[Sample], ridge: float, trust: float) -> Fit:
    scatter, cross = own.scatter.copy(), own.cross.copy()
    rows, noise = float(len(own.y)), 0.0
    target_variance = max(float(own.y.var()), 1e-300)
    for sample in samples:
        variance = typical_variance(sample.covariance) * target_variance
        weight = trust * float(worth_in_rows(sample.counts, sample.noise, variance)[0])
        scatter += weight * sample.covariance
        cross += weight * sample.moments[0]
        rows += weight
        noise += weight**2 * float(sample.noise[0]) / target_variance
    precision = _inverse(scatter / rows, ridge + _NOISE_RIDGE * noise / rows**2) / rows
    slopes = precision @ cross
    u, count = own.residuals, len(own.y)
    leverage = np.sum(u @ precision * u, axis=1) + 1 / count
    errors = (own.y[own.validated] - own.y.mean() - u @ slopes) / np.maximum(1 - leverage, 1e-12)
    intercept = own.y.mean() - own.means @ slopes
    return Fit(Model(slopes[None], intercept), errors**2)
