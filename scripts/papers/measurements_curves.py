"""The experiments behind Figures 2, 8, 9 and 10. None adds noise for privacy, as in the paper."""

from collections.abc import Callable, Iterable
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from peer.privacy.frame import unit_rows
from peer.valuation.rows.ranking import Spread, diversity
from scripts.papers.measurements_sets import BUYER_ROWS, Buyer, DataSet, Indices, Measured, Rows

# By line, then measure: the value at each step.
Curves = dict[str, dict[str, list[float]]]
Images = NDArray[np.floating]

FOREIGN_SHARES = np.linspace(0, 1, 11)
SEVERITIES = np.linspace(0, 1, 6)

_SELLER_ROWS = 1_000
_REPEATS = 20

# Each takes images with pixels from 0 to 1, and a severity from 0 to 1.
_CORRUPTIONS: dict[str, Callable[[Images, float, np.random.Generator], Images]] = {
    "Gaussian noise": lambda x, s, rng: x + rng.normal(0, s / 2, x.shape),
    "impulse noise": lambda x, s, rng: np.where(
        rng.random(x.shape) < s / 3, rng.integers(2, size=x.shape), x
    ),
    "blur": lambda x, s, _: gaussian_filter(x, (0, 1.5 * s, 1.5 * s)),
    "low contrast": lambda x, s, _: x + 0.8 * s * (x.mean(axis=(1, 2), keepdims=True) - x),
    "brightness": lambda x, s, _: x + s / 2,
}


def out_of_domain(sets: dict[str, DataSet], rng: np.random.Generator) -> dict[str, Curves]:
    """For a buyer of each set, sellers whose rows are replaced by more and more of another's."""
    splits = {name: _buyer_and_rest(data, rng) for name, data in sets.items()}
    curves: dict[str, Curves] = {name: {} for name in sets}
    for home, away in permutations(sets, 2):
        if sets[home].x.shape[1] != sets[away].x.shape[1]:
            continue
        buyer, rest = splits[home]
        size = min(_SELLER_ROWS, len(rest), len(splits[away][1]))
        own, foreign = sets[home].x[rest[:size]], sets[away].x[splits[away][1][:size]]
        counts = np.rint(FOREIGN_SHARES * size).astype(int)
        curves[home][away] = _series(
            buyer.measure(np.vstack([foreign[:count], own[count:]])) for count in counts
        )
    return curves


def class_counts(sets: dict[str, DataSet], rng: np.random.Generator) -> Curves:
    """For a buyer of all classes, sellers of one size that hold 1, 2, 3… random classes."""
    curves = {}
    for name, data in sets.items():
        if data.y is None or data.classes < 3:
            continue
        buyer, rest = _buyer_and_rest(data, rng)
        sizes = np.bincount(data.y[rest], minlength=data.classes)
        size, present = min(_SELLER_ROWS, sizes[sizes > 0].min()), np.flatnonzero(sizes)
        steps = []
        for count in range(1, min(len(present), 20) + 1):
            picks = (rng.choice(present, count, replace=False) for _ in range(_REPEATS))
            pools = (rest[np.isin(data.y[rest], pick)] for pick in picks)
            found = _series(buyer.measure(data.x[rng.permutation(p)[:size]]) for p in pools)
            steps.append({measure: float(np.mean(values)) for measure, values in found.items()})
        curves[name] = _series(steps)
    return curves


def absolute_diversity(sets: dict[str, DataSet], rng: np.random.Generator) -> dict[str, Measured]:
    """Diversity with no projection, of equal samples from each set and from all of them mixed."""
    size = min(_SELLER_ROWS, *(len(data.x) for data in sets.values()))
    samples = {name: unit_rows(rng.choice(d.x, size, replace=False)) for name, d in sets.items()}
    if len(sets) > 1 and len({rows.shape[1] for rows in samples.values()}) == 1:
        samples["all mixed"] = rng.choice(np.vstack(list(samples.values())), size, replace=False)
    return {name: diversity(Spread.of(rows), size) for name, rows in samples.items()}


def corruption(digits: DataSet, rng: np.random.Generator) -> Curves:
    """For a buyer of clean 8 × 8 digits, sellers whose images are more and more corrupted."""
    buyer, rest = _buyer_and_rest(digits, rng)
    images = digits.x[rest].reshape(-1, 8, 8)

    def as_rows(corrupted: Images) -> Rows:
        return np.clip(corrupted, 0, 1).reshape(len(rest), -1).astype(np.float32)

    return {
        name: _series(buyer.measure(as_rows(corrupt(images, s, rng))) for s in SEVERITIES)
        for name, corrupt in _CORRUPTIONS.items()
    }


def _buyer_and_rest(data: DataSet, rng: np.random.Generator) -> tuple[Buyer, Indices]:
    own, rest = np.split(rng.permutation(len(data.x)), [BUYER_ROWS])
    return Buyer(data.x[own], None if data.y is None else data.y[own]), rest


def _series(steps: Iterable[Measured]) -> dict[str, list[float]]:
    steps = list(steps)
    return {measure: [step[measure] for step in steps] for measure in steps[0]}
