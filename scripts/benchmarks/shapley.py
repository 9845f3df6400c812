"""Held-out Shapley values beside ls-spa (pip install ls-spa), in CPU seconds.

Run from the repository's root: python -m scripts.benchmarks.shapley
"""

import argparse
import time

import numpy as np
from ls_spa import ls_spa

from peer.game.shapley import shapley

ROWS = 10_000
TOLERANCE = 1e-3
# The share of a column's variance that is its own. Sampling is harder when columns overlap.
OWN_SHARES = (0.6, 0.1)


def tables(sellers, own_share):
    """Training and held-out rows whose columns share three factors. ls-spa needs them centred."""
    rng = np.random.default_rng(sellers)
    shared = rng.normal(size=(2 * ROWS, 3)) @ rng.normal(size=(3, sellers)) / np.sqrt(3)
    x = np.sqrt(1 - own_share) * shared + np.sqrt(own_share) * rng.normal(size=shared.shape)
    y = x @ rng.normal(size=sellers) / np.sqrt(sellers) + 0.5 * rng.normal(size=2 * ROWS)
    x, y = x - x[:ROWS].mean(axis=0), y - y[:ROWS].mean()
    return x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]


def timed(work, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return result, float(np.median(seconds))


def compare(sellers, own_share):
    x_train, y_train, x_test, y_test = data = tables(sellers, own_share)
    ours, our_time = timed(lambda: shapley(*data), repeats=3)
    theirs, their_time = timed(
        lambda: ls_spa(x_train, x_test, y_train, y_test, tolerance=TOLERANCE)
    )
    print(
        f"| {sellers} | {1 - own_share:.0%} | {our_time:.4f} "
        f"| {np.linalg.norm(ours.errors):.1e} | {their_time:.1f} "
        f"| {np.linalg.norm(theirs.attribution_errors) / 1.96:.1e} "
        f"| {np.linalg.norm(ours.values - theirs.attribution):.1e} "
        f"| {their_time / our_time:.0f}× |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sellers", type=int, nargs="*", default=[16, 20, 100])
    print("An error is the norm of the standard errors; the distance is between the two results.")
    print("| Sellers | Shared | peer s | Error | ls-spa s | Error | Distance | Speed-up |")
    for sellers in parser.parse_args().sellers:
        for own_share in OWN_SHARES:
            compare(sellers, own_share)


if __name__ == "__main__":
    main()
