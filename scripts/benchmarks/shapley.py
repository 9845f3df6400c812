"""Held-out Shapley values through `peer.shapley`, beside ls-spa."""

import time

import numpy as np
from ls_spa import ls_spa
from threadpoolctl import threadpool_limits

import peer
from scripts.benchmarks.table import Row, duration, faster, medians

ROWS = 10_000
TOLERANCE = 1e-3
# The share of a column's variance that it has in common with the others. The more they overlap,
# the more orders a sampler needs.
OVERLAPS = (0.4, 0.9)
EXACT_TARGETS = {16: 1_000, 20: 50}
SAMPLED_SELLERS, SAMPLED_TARGET = 100, 3
# ls-spa's quasi-random orders: no slower than its default, and closer to the truth.
ORDERS = "argsort"
PILOT_ORDERS, MOST_ORDERS = 2**11, 2**15
REFERENCE_RUNS = 3


def tables(sellers, overlap):
    """Training and held-out rows whose columns share three factors. ls-spa needs them centred."""
    rng = np.random.default_rng(sellers)
    shared = rng.normal(size=(2 * ROWS, 3)) @ rng.normal(size=(3, sellers)) / np.sqrt(3)
    x = np.sqrt(overlap) * shared + np.sqrt(1 - overlap) * rng.normal(size=shared.shape)
    y = x @ rng.normal(size=sellers) / np.sqrt(sellers) + 0.5 * rng.normal(size=2 * ROWS)
    x, y = x - x[:ROWS].mean(axis=0), y - y[:ROWS].mean()
    return x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]


def timed(work, *arguments, **options):
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def theirs(data, **options):
    x_train, y_train, x_test, y_test = data
    return ls_spa(x_train, x_test, y_train, y_test, perms=ORDERS, **options)


def exact(sellers, overlap):
    data = tables(sellers, overlap)
    # Its default cap can stop it short of the tolerance, and it draws all its orders up front.
    # So a first run finds how many it needs.
    first = theirs(data, tolerance=TOLERANCE, max_samples=MOST_ORDERS)
    orders = 1 << (256 * len(first.error_history) - 1).bit_length()
    assert np.linalg.norm(peer.shapley(*data).values - first.attribution) < 2 * TOLERANCE
    (ours,) = medians(lambda: peer.shapley(*data), repeats=25)
    (other,) = medians(lambda: theirs(data, tolerance=TOLERANCE, max_samples=orders), repeats=1)
    work = f"Exact Shapley, {sellers} sellers, {overlap:.0%} overlap"
    return faster(work, ours, "ls-spa", other, EXACT_TARGETS[sellers])


def reference(data):
    """The mean of further runs, made independent by reordering the columns, and its variance."""
    x_train, y_train, x_test, y_test = data
    values, variance = np.zeros(x_train.shape[1]), 0
    for seed in range(REFERENCE_RUNS):
        order = np.random.default_rng(seed).permutation(len(values))
        found = peer.shapley(x_train[:, order], y_train, x_test[:, order], y_test)
        values[order] += found.values / REFERENCE_RUNS
        variance += np.sum(found.errors**2) / REFERENCE_RUNS**2
    return values, variance


def sampled(overlap):
    data = tables(SAMPLED_SELLERS, overlap)
    truth, doubt = reference(data)
    found, ours = timed(peer.shapley, *data)

    def excess(result):
        """Its squared error, as a multiple of ours."""
        return max(np.sum((result.attribution - truth) ** 2) - doubt, 0) / np.sum(found.errors**2)

    pilot = theirs(data, tolerance=0, max_samples=PILOT_ORDERS)
    orders = 2 ** round(np.log2(np.clip(PILOT_ORDERS * excess(pilot), 256, MOST_ORDERS)))
    result, other = timed(theirs, data, tolerance=0, max_samples=orders)
    # What is left of the difference in error counts only if it is in ls-spa's favour.
    other *= min(float(excess(result)), 1)
    error = np.linalg.norm(found.errors)
    work = f"Sampled Shapley, {SAMPLED_SELLERS} sellers, {overlap:.0%} overlap, error {error:.4f}"
    return faster(work, ours, "ls-spa", other, SAMPLED_TARGET)


def rows(_folder):
    threadpool_limits(1)  # with more, ls-spa's two BLAS libraries fight, and it is 14 times slower
    for sellers in EXACT_TARGETS:
        yield from (exact(sellers, overlap) for overlap in OVERLAPS)
    yield from map(sampled, OVERLAPS)
    for sellers in (8, 23):
        data = tables(sellers, OVERLAPS[0])
        (seconds,) = medians(lambda data=data: peer.shapley(*data), repeats=3)
        yield Row(f"Exact Shapley, {sellers} sellers", duration(seconds))
