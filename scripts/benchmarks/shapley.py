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


def tables(sellers):
    """Training and held-out rows whose columns share three factors. ls-spa needs them centred."""
    rng = np.random.default_rng(sellers)
    x = rng.normal(size=(2 * ROWS, 3)) @ rng.normal(size=(3, sellers)) / 2
    x += rng.normal(size=x.shape)
    y = x @ rng.normal(size=sellers) / np.sqrt(sellers) + rng.normal(size=2 * ROWS)
    x, y = x - x[:ROWS].mean(axis=0), y - y[:ROWS].mean()
    return x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]


def timed(work, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return result, float(np.median(seconds))


def compare(sellers):
    x_train, y_train, x_test, y_test = data = tables(sellers)
    ours, our_time = timed(lambda: shapley(*data), repeats=5)
    theirs, their_time = timed(
        lambda: ls_spa(x_train, x_test, y_train, y_test, tolerance=TOLERANCE)
    )
    print(
        f"| {sellers} | {our_time:.4f} | {np.linalg.norm(ours.errors):.1e} | {their_time:.1f} "
        f"| {np.linalg.norm(theirs.attribution_errors) / 1.96:.1e} "
        f"| {np.linalg.norm(ours.values - theirs.attribution):.1e} "
        f"| {their_time / our_time:.0f}× |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sellers", type=int, nargs="*", default=[16, 20, 100])
    print("An error is the norm of the standard errors; the distance is between the two results.")
    print("| Sellers | peer s | Error | ls-spa s | Error | Distance | Speed-up |")
    for sellers in parser.parse_args().sellers:
        compare(sellers)


if __name__ == "__main__":
    main()
