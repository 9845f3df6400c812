"""Reproduce "Privacy-Aware Data Acquisition under Data Similarity in Regression Markets"
(Pandey, Pinson and Popovski).

Usage: python -m scripts.papers.market OUT
"""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

import peer
from peer import ladder
from peer.base import money
from peer.game.choice import ALPHA, BETA, valuation
from peer.ladder import LN10, LN60
from scripts.papers import market_figures as figures
from scripts.papers import market_games as games
from scripts.papers import market_online as online
from scripts.papers.common import SEED, Table, publish, repeatable
from scripts.papers.market_model import (
    COEFFICIENTS,
    HISTORY,
    INTERCEPT,
    SELLERS,
    SIMILARITY,
    Floats,
    as_sold,
    sample,
)
from scripts.papers.market_online import PERIOD, TICKS

CORRELATIONS = (0, 0.25, 0.5, 0.75, 1)
DEVIATIONS, RUNGS = (0, 0.5, 1, 2, 4), (8, LN60, LN10, 1, 0.5)
PRICE = 100  # in Figures 1, 3 and 6
STRICT = 0.5  # the cap of an a4 that takes "extreme privacy measures"
LEAVES_AT = TICKS // 4
UTILITY_MARKETS, ROUND_MARKETS = 60, 20


def figure_1(out: Path, _rng: np.random.Generator) -> Table:
    steps = np.linspace(0, ladder.LADDER[-1], 161)
    pairs = [(ALPHA, BETA), (0.15, BETA), (0.9, BETA), (ALPHA, -0.6), (ALPHA, -0.2)]
    names = [f"α = {alpha}, β = {beta}" for alpha, beta in pairs]
    panels = {
        f"Price {price}": {
            name: [valuation(epsilon, price, *pair) for epsilon in steps]
            for name, pair in zip(names, pairs, strict=True)
        }
        for price in (1, PRICE)
    }
    figures.lines(out / "market-1.png", panels, steps, ("ε", "Valuation U"))
    return {
        f"{title}, {name}": {
            "U at ε = 1": np.interp(1, steps, curve),
            "U at ε = 8": curve[-1],
            "Rising": str((np.diff(curve) > 0).all()),
            "Concave": str((np.diff(curve, 2) < 0).all()),
        }
        for title, curves in panels.items()
        for name, curve in curves.items()
    }


def figure_2(out: Path, rng: np.random.Generator) -> Table:
    """The paper's a4 adds Gaussian noise. The product's uses randomised response."""
    gaussian, response = np.zeros((2, len(DEVIATIONS), len(CORRELATIONS), len(SELLERS)))
    for across, rho in enumerate(CORRELATIONS):
        x, y = sample(rng, 10 * HISTORY, rho34=rho)
        for down, (deviation, rung) in enumerate(zip(DEVIATIONS, RUNGS, strict=True)):
            noised = x[:, 3] + rng.normal(0, deviation, len(y))
            gaussian[down, across] = _shares(np.column_stack([x[:, :3], noised]), y)
            response[down, across] = _shares(np.column_stack([x[:, :3], as_sold(x[:, 3], rung)]), y)
    grids = {
        "a4's Gaussian noise σ": ([f"{deviation:g}" for deviation in DEVIATIONS], gaussian),
        "a4's ε in peermarket": (list(map(ladder.label, RUNGS)), response),
    }
    figures.heatmaps(out / "market-2.png", grids, SELLERS, CORRELATIONS)
    return {
        f"ρ = {CORRELATIONS[across]}, σ = {DEVIATIONS[down]}": _by_seller(gaussian[down, across])
        for across, down in product((0, 2, -1), (0, -1))
    }


def figure_3(out: Path, rng: np.random.Generator) -> Table:
    """a4's cap is under the asked ε. Algorithm 1 posts one ε for all, so there a4 declines."""
    x, y = sample(rng, HISTORY + TICKS, rho23=SIMILARITY)
    asked = _all_sold(x, LN10)
    supplied = np.column_stack([asked[:, :2], as_sold(x[:, 3], STRICT)])
    came = np.ones((TICKS, 2))
    settled = online.settled_shares(
        online.replay(x[:, 0], y, asked[:, :2]), came, money.to_minor(PRICE)
    )
    cases = {
        "Case I": online.recursive_shares(online.replay(x[:, 0], y, asked)),
        "Case II": online.recursive_shares(online.replay(x[:, 0], y, supplied)),
        "Algorithm 1": np.pad(settled, [(0, 0), (0, 1)]),
    }
    _draw_pay(out / "market-3.png", cases)
    return {case: _by_seller(shares.mean(axis=0)) for case, shares in cases.items()}


def figure_4(out: Path, rng: np.random.Generator) -> Table:
    x, y = sample(rng, HISTORY + TICKS, rho23=SIMILARITY)
    names, truth = [f"θ{at}" for at in range(5)], [INTERCEPT, *COEFFICIENTS]
    panels = {
        title: dict(zip(names, online.replay(x[:, 0], y, bought).coefficients.T, strict=True))
        for title, bought in _at_each_privacy(x).items()
    }
    labels = ("Tick", "Coefficient (grey: the true ones)")
    figures.lines(out / "market-4.png", panels, np.arange(TICKS), labels, levels=truth)
    means = {
        title: {n: line.mean() for n, line in lines.items()} for title, lines in panels.items()
    }
    return {"True": dict(zip(names, truth, strict=True))} | means


def figure_5(out: Path, rng: np.random.Generator) -> Table:
    x, y = sample(rng, HISTORY + TICKS, rho23=SIMILARITY)
    panels, seen = {}, np.arange(1, TICKS + 1)
    for title, bought in _at_each_privacy(x).items():
        full, partial = (online.replay(x[:, 0], y, bought[:, :width]) for width in (3, 2))
        errors = {"Central": full.alone, "Partial": partial.market, "Full": full.market}
        panels[title] = {name: (error.cumsum() / seen)[PERIOD:] for name, error in errors.items()}
    figures.lines(
        out / "market-5.png", panels, seen[PERIOD:], ("Tick", "Mean squared error so far")
    )
    return {title: {n: line[-1] for n, line in lines.items()} for title, lines in panels.items()}


def figure_6(out: Path, rng: np.random.Generator) -> Table:
    x, y = sample(rng, HISTORY + TICKS, rho23=SIMILARITY)
    asked = _all_sold(x, LN10)
    supplied = asked.copy()
    supplied[HISTORY + LEAVES_AT :, 2] = np.nan
    played, came = online.replay(x[:, 0], y, supplied), ~np.isnan(supplied[HISTORY:])
    cases = {
        "Case I": online.recursive_shares(online.replay(x[:, 0], y, asked)),
        "Case II": online.recursive_shares(played),
        "Algorithm 1": online.settled_shares(played, came, money.to_minor(PRICE)),
    }
    _draw_pay(out / "market-6.png", cases)
    after = LEAVES_AT // PERIOD
    return {
        f"{case}, after a4 left": _by_seller(shares[after:].mean(axis=0))
        | {"a4, at most": shares[after:, 2].max()}
        for case, shares in cases.items()
    }


def figure_7(out: Path, rng: np.random.Generator) -> Table:
    outcomes: dict[tuple[str, str], list[dict[str, float]]] = {}
    for market in games.markets(rng, UTILITY_MARKETS, rho23=SIMILARITY):
        for epsilon in (LN10, LN60):
            for case, outcome in market.utilities(epsilon).items():
                outcomes.setdefault((f"ε = {ladder.label(epsilon)}", case), []).append(outcome)
        outcomes.setdefault(("ε negotiated", "Default"), []).append(market.utility_by_default())
    means = {
        key: {measure: _mean([outcome[measure] for outcome in found]) for measure in found[0]}
        for key, found in outcomes.items()
    }
    panels: dict[str, dict[str, dict[str, tuple[float, float]]]] = {}
    for measure, (budget, case) in product((games.PAPERS_UTILITY, games.SURPLUS), list(means)[:-1]):
        panels.setdefault(measure, {}).setdefault(budget, {})[case] = means[budget, case][measure]
    figures.bars(out / "market-7.png", panels)
    return {
        ", ".join(key): {measure: _spelt(*mean) for measure, mean in row.items()}
        for key, row in means.items()
    }


def figure_8(out: Path, rng: np.random.Generator) -> Table:
    budgets = {"ε = ln 10": LN10, "ε = ln 60": LN60, "ε negotiated": None}
    counts: dict[str, dict[str, list[tuple[float, float]]]] = {"Algorithm 1": {}, "Default": {}}
    for rho in CORRELATIONS:
        markets = list(games.markets(rng, ROUND_MARKETS, rho34=rho))
        for lines, mechanism in zip(counts.values(), ("paper", "default"), strict=True):
            for name, epsilon in budgets.items():
                rounds = [len(market.rounds(mechanism, epsilon)) for market in markets]
                lines.setdefault(name, []).append(_mean(rounds))
    means, errors = (
        {
            title: {n: np.array(line)[:, at] for n, line in lines.items()}
            for title, lines in counts.items()
        }
        for at in (0, 1)
    )
    labels = ("Correlation of a3 and a4", "Rounds")
    figures.lines(out / "market-8.png", means, CORRELATIONS, labels, errors=errors)
    return {
        f"{title}, {name}": {
            f"ρ = {rho}": _spelt(*mean) for rho, mean in zip(CORRELATIONS, line, strict=True)
        }
        for title, lines in counts.items()
        for name, line in lines.items()
    }


FIGURES = {
    "Figure 1, valuation": figure_1,
    "Figure 2, share of the contribution": figure_2,
    "Figure 3, mean share of the pay": figure_3,
    "Figure 4, mean coefficients": figure_4,
    "Figure 5, mean squared error": figure_5,
    "Figure 6, mean share of the pay": figure_6,
    "Figure 7, utility ± standard error": figure_7,
    "Figure 8, rounds ± standard error": figure_8,
}


def _shares(x: Floats, y: Floats) -> Floats:
    """The sellers' shares of what they add together. x1 is independent of all of them."""
    half = len(y) // 2
    values = peer.shapley(x[:half], y[:half], x[half:], y[half:]).values[1:].clip(0)
    return values / values.sum()


def _all_sold(x: Floats, rung: float) -> Floats:
    return np.column_stack([as_sold(column, rung) for column in x[:, 1:].T])


def _at_each_privacy(x: Floats) -> dict[str, Floats]:
    return {"No noise": x[:, 1:], "ε = ln 60": _all_sold(x, LN60), "ε = ln 10": _all_sold(x, LN10)}


def _by_seller(values: Floats) -> dict[str, float]:
    return dict(zip(SELLERS, values, strict=True))


def _draw_pay(path: Path, cases: dict[str, Floats]) -> None:
    panels = {case: _by_seller(shares.T) for case, shares in cases.items()}
    figures.lines(path, panels, np.arange(PERIOD, TICKS + 1, PERIOD), ("Tick", "Share of the pay"))


def _mean(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))


def _spelt(mean: float, error: float) -> str:
    places = 0 if abs(mean) >= 100 else 2
    return f"{mean:,.{places}f} ± {error:,.{places}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Reproduce the market paper.")
    parser.add_argument("out", type=Path, help="a folder for the figures and tables")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    with repeatable():
        tables = {
            title: draw(out, np.random.default_rng([SEED, at]))
            for at, (title, draw) in enumerate(FIGURES.items(), 1)
        }
    publish(tables, out / "market")


if __name__ == "__main__":
    main()
