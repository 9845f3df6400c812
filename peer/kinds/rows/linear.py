"""Linear models on the learner's rows pooled with bought moments, and each row's left-out score.

Classes get a ridge-regularised linear discriminant, which takes its class shares from the learner
alone, so sellers may hold any mix of classes. A numeric target gets ridge regression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats, Places
from peer.kinds.rows.released import DeliveredMoments
from peer.models.model import Design
from peer.models.tuning import by_person, folds

# Noise in the label moments calls for this multiple of its variance as further ridge.
_NOISE_RIDGE = 10
_PERSON_FOLDS = 10


@dataclass(frozen=True)
class SourceMoments:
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


class OwnRows:
    """The learner's rows. `y` holds indices into `classes`, or numbers if there are none."""

    def __init__(
        self,
        x: Floats,
        y: NDArray[Any],
        classes: Sequence[str],
        persons: NDArray[Any] | None = None,
    ) -> None:
        self.x, self.y, self.classes = x, y, tuple(classes)
        self.persons = None if persons is None else by_person(y, persons)[0]
        self.groups = y if classes else np.zeros(len(y), np.intp)
        self.counts = np.bincount(self.groups, minlength=len(classes)).astype(np.float64)
        sums = [x[self.groups == group].sum(axis=0) for group in range(len(self.counts))]
        self.means = np.array(sums) / np.maximum(self.counts, 1)[:, None]
        self.residuals = x - self.means[self.groups]
        self.scatter = self.residuals.T @ self.residuals
        self.freedom = len(x) - np.count_nonzero(self.counts)
        self.scale = max(float(x.var(axis=0).mean()), 1e-12)
        # Without a class's only row, a model is far worse at that class than the final one will be.
        # Such rows therefore judge nothing, unless there are few others.
        spare = np.flatnonzero(self.counts[self.groups] > 1)
        self.judges = spare if 2 * len(spare) > len(y) else np.arange(len(y))

    def part(self, rows: Places) -> "OwnRows":
        persons = None if self.persons is None else self.persons[rows]
        return OwnRows(self.x[rows], self.y[rows], self.classes, persons)

    @cached_property
    def design_effect(self) -> float:
        """How many of these rows say as much as one independent row."""
        if self.persons is None:
            return 1
        targets = np.eye(len(self.classes))[self.y] if self.classes else self.y[:, None]
        apart = targets - targets.mean(axis=0)
        together = sum(np.sum(np.bincount(self.persons, column) ** 2) for column in apart.T)
        return max(float(together / (np.sum(apart**2) or 1)), 1)


@archived("Linear")
@dataclass(frozen=True)
class Linear:
    weights: Floats  # one row for each class, giving log-likelihoods; or one, giving the target
    intercepts: Floats

    def outputs(self, x: Floats) -> Floats:
        return x @ self.weights.T + self.intercepts


@dataclass(frozen=True)
class Fit:
    model: Linear
    left_out: Floats  # each own row's outputs, from the model that the other rows give


def as_sample(bought: DeliveredMoments, classes: Sequence[str]) -> SourceMoments:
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
    return SourceMoments(
        covariance, moments, counts, noise * doubt, rows, view.second_noise**2 * doubt
    )


def credited_rows(claimed: int, dimension: int) -> int:
    """A row count is only a claim, so it stops counting where more rows hardly help."""
    return min(claimed, max(10_000, 50 * dimension))


def denoised(matrix: Floats, noise: float) -> Floats:
    """The positive semi-definite matrix expected under symmetric Gaussian noise of a known level.

    Such noise pushes eigenvalues apart by a known amount, which is taken back here.
    """
    values, vectors = np.linalg.eigh(matrix)
    if spread := noise**2 * len(values):
        gaps = values[:, None] - values
        blur = spread / np.sqrt(len(values)) / 2
        values = values - 2 * spread * np.mean(gaps / (gaps**2 + blur), axis=1)
    root = vectors * np.sqrt(np.maximum(values, 0))
    return np.asarray(root @ root.T)


def typical_variance(covariance: Floats) -> float:
    """The variance of the directions that matter, against which noise is weighed."""
    return max(float(np.linalg.norm(covariance) / np.sqrt(len(covariance))), 1e-12)


def worth_in_rows(counts: Floats, noise: Floats, variance: float) -> Floats:
    """How many rows with no noise would give moments as precise."""
    return counts / (1 + counts * noise / variance)


def fits(
    own: OwnRows, samples: Sequence[SourceMoments], trust: float, ridges: Sequence[float]
) -> list[Fit]:
    """A fit for each ridge, in units of the mean variance. A bought row counts `trust` own rows."""
    path = _discriminants if own.classes else _regressions
    terms = samples, trust * own.design_effect, [ridge * own.scale for ridge in ridges]
    found = list(path(own, *terms))
    if own.persons is not None and own.persons.any():
        # A row is not left out while its person's other rows stay in.
        for fold in folds(own.y, _PERSON_FOLDS, Design(persons=own.persons)):
            others = own.part(np.delete(np.arange(len(own.y)), fold))
            for whole, without in zip(found, path(others, *terms), strict=True):
                whole.left_out[fold] = without.model.outputs(own.x[fold])
    return found


def _discriminants(
    own: OwnRows, samples: Sequence[SourceMoments], trust: float, ridges: Sequence[float]
) -> Iterator[Fit]:
    scatter, freedom = own.scatter.copy(), float(own.freedom)
    sums, counts = own.means * own.counts[:, None], own.counts.copy()
    sampling, noise = own.counts * own.design_effect, np.zeros(len(counts))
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
    variances, axes = np.linalg.eigh(scatter / freedom)
    variances = np.maximum(variances, 0)
    precisions = 1 / (variances + np.array(ridges)[:, None] + _NOISE_RIDGE * float(noise.mean()))
    # Along those axes, a row is u plus the centre of the own rows of its class.
    origin = means[own.counts > 0].mean(axis=0)
    u, centres, means = own.residuals @ axes, (own.means - origin) @ axes, (means - origin) @ axes
    y, at, size = own.y, np.arange(len(own.y)), own.counts[own.y]
    leverages, outwards = precisions @ (u * u).T, precisions @ (u * centres[y]).T

    share = size / np.maximum(size - 1, 1)
    # A class whose only row is left out has no mean, unless a seller gives it one.
    remaining = counts[y] - 1
    lost = remaining < 0.5
    for precision, leverage, outward in zip(precisions, leverages, outwards, strict=True):
        slopes = means * precision
        lengths = np.sum(slopes * means, axis=1)
        apart = (centres**2 @ precision)[:, None] - 2 * centres @ slopes.T + lengths
        across = outward[:, None] - u @ slopes.T
        distances = leverage[:, None] + 2 * across + apart[y]

        # Leaving a row out changes the covariance by rank one, and moves its own class's mean away.
        boost = share / freedom / np.maximum(1 - share / freedom * leverage, 1e-12)
        distances += boost[:, None] * (leverage[:, None] + across) ** 2

        # An uncertain mean looks farther from every row than it is, by this much on average.
        fresh = (leverage * (1 + boost * leverage) * share)[size > 1]
        reach = float(fresh.mean() if len(fresh) else precision @ variances)
        bias = reach * sampling / counts**2 + precision.sum() * noise
        distances -= bias
        moved = (distances[at, y] * counts[y] ** 2 + reach) / np.maximum(remaining, 0.5) ** 2
        distances[at, y] = np.where(lost, distances[:, own.counts > 0].max(axis=1), moved)

        slopes = slopes @ axes.T
        model = Linear(slopes, (bias - lengths) / 2 - slopes @ origin)
        yield Fit(model, (distances.min(axis=1, keepdims=True) - distances) / 2)


def _regressions(
    own: OwnRows, samples: Sequence[SourceMoments], trust: float, ridges: Sequence[float]
) -> Iterator[Fit]:
    scatter, cross = own.scatter.copy(), own.residuals.T @ (own.y - own.y.mean())
    rows, noise = float(len(own.y)), 0.0
    target_variance = max(float(own.y.var()), 1e-300)
    for sample in samples:
        variance = typical_variance(sample.covariance) * target_variance
        weight = trust * float(worth_in_rows(sample.counts, sample.noise, variance)[0])
        scatter += weight * sample.covariance
        cross += weight * sample.moments[0]
        rows += weight
        noise += weight**2 * float(sample.noise[0]) / target_variance
    variances, axes = np.linalg.eigh(scatter / rows)
    u = own.residuals @ axes
    for ridge in ridges:
        precision = 1 / (np.maximum(variances, 0) + ridge + _NOISE_RIDGE * noise / rows**2) / rows
        slopes = precision * (cross @ axes)
        leverage = u**2 @ precision + 1 / len(own.y)
        errors = (own.y - own.y.mean() - u @ slopes) / np.maximum(1 - leverage, 1e-12)
        slopes = axes @ slopes
        yield Fit(
            Linear(slopes[None], own.y.mean() - own.means @ slopes), (own.y - errors)[:, None]
        )
