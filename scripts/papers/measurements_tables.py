"""Tables 1 and 2, and rank quality against ε: Kendall τ between each measure and test scores."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import kendalltau, rankdata

from peer import ladder
from peer.base import progress
from scripts.papers.measurements_protocol import TASKS, downstream_scores, draw_market, seller_rows
from scripts.papers.measurements_sets import SAMPLED, Buyer, DataSet, Indices, Rows

# By privacy level, then measure, then data set: τ for each market (rows) and task (columns).
Taus = dict[str, dict[str, dict[str, list[list[float]]]]]

NO_NOISE = "no noise"
DEFAULT_PRIVACY = ladder.label(ladder.LN10)

_BUYER_CLASSES = 3
_CLASSES_IN_PAPER = {"retinamnist": [1, 2, 3]}


def _equal_sizes(rows: int, sellers: int) -> list[int]:
    return [rows] * sellers


def _unequal_sizes(rows: int, sellers: int) -> list[int]:
    return [round(size) for size in np.geomspace(rows / 5, rows, sellers)]


@dataclass(frozen=True)
class Protocol:
    markets: int = 3
    sellers: int = 50
    rungs: tuple[float, ...] = (ladder.LN10,)
    all_classes: bool = False
    sizes: Callable[[int, int], list[int]] = _equal_sizes


PROTOCOLS = {
    "paper": Protocol(5, 100, rungs=(0.5, 1.0, ladder.LN10, ladder.LN60, 8.0)),
    "buyer of all classes": Protocol(all_classes=True),
    "unequal sellers": Protocol(10, sizes=_unequal_sizes),
}


def rank_agreement(sets: dict[str, DataSet], protocol: Protocol, rng: np.random.Generator) -> Taus:
    taus: Taus = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, data in sets.items():
        if data.y is None or data.classes < 2:
            continue
        with progress.bar(f"Ranking sellers of {name}", total=protocol.markets) as advance:
            for _ in range(protocol.markets):
                classes = np.arange(data.classes)
                if not protocol.all_classes:
                    drawn = rng.permutation(classes)[:_BUYER_CLASSES]
                    classes = np.array(_CLASSES_IN_PAPER.get(name, drawn))
                found = _one_market(data.x, data.y, np.sort(classes), protocol, rng)
                for (privacy, measure), by_task in found.items():
                    taus[privacy][measure][name].append(by_task)
                advance(1)
    return taus


def _one_market(
    x: Rows, y: Indices, classes: Indices, protocol: Protocol, rng: np.random.Generator
) -> dict[tuple[str, str], list[float]]:
    market = draw_market(y, classes, protocol.sizes(seller_rows(len(y)), protocol.sellers), rng)
    buyer = Buyer(x[market.buyer], y[market.buyer])
    scores = np.array([downstream_scores(x, y, market, held) for held in market.sellers])
    values = defaultdict(list)
    for held in market.sellers:
        previews = buyer.measure_privately(x[held], y[held], list(protocol.rungs))
        for privacy, measured in {NO_NOISE: buyer.measure(x[held]), **previews}.items():
            for measure, value in measured.items():
                values[privacy, measure].append(value)
        # Two yardsticks that no buyer has: the seller's labels, and the test scores themselves.
        counts = np.bincount(y[held], minlength=y.max() + 1)[classes]
        values[NO_NOISE, "true class counts"].append(-float(np.mean((counts + 1.0) ** -0.5)))
    values[NO_NOISE, "hindsight"] = list(rankdata(scores, axis=0).mean(axis=1))
    # τ is undefined where all sellers tie, which counts as no agreement.
    return {
        key: [float(np.nan_to_num(kendalltau(column, task).statistic)) for task in scores.T]
        for key, column in values.items()
    }


def by_set(taus: Taus, privacy: str, task: str | None = None) -> dict[str, dict[str, float]]:
    """Each measure's mean τ on each set and over the sets, for one task or over all three."""
    columns = slice(None) if task is None else TASKS.index(task)
    table = {}
    for measure, sets in taus[privacy].items():
        row = {name: float(np.array(found)[:, columns].mean()) for name, found in sets.items()}
        table[measure] = row | {"average": float(np.mean(list(row.values())))}
    return table


def lead(taus: Taus, privacy: str) -> dict[str, str | float]:
    """The default ranking against the best of the paper's measures, paired market by market."""
    averages = {measure: row["average"] for measure, row in by_set(taus, privacy).items()}
    ours = {"default", SAMPLED, "coverage", "true class counts", "hindsight"}
    best = max(sorted(averages.keys() - ours), key=lambda measure: averages[measure])
    default, rival = (np.array(list(taus[privacy][m].values())) for m in ("default", best))
    gaps = (default - rival).mean(axis=2)
    return {
        "default": averages["default"],
        SAMPLED: averages.get(SAMPLED, ""),
        "coverage": averages["coverage"],
        "best of the paper's": best,
        "its τ": averages[best],
        "lead": float(gaps.mean()),
        "standard error": float(np.sqrt(gaps.var(axis=1, ddof=1).mean() / gaps.size)),
    }
