"""The protocol of the measurements paper's Appendix A: one buyer, and sellers of skewed classes."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, homogeneity_score

from scripts.papers.measurements_sets import BUYER_ROWS, Indices, Rows

TASKS = ("binary", "multiclass", "clustering")
MAX_TEST_ROWS = 1_000


@dataclass(frozen=True)
class Market:
    """Who holds which rows of a data set. Sellers may share rows with each other only."""

    classes: Indices
    buyer: Indices
    test: Indices
    sellers: list[Indices]


def seller_rows(total: int) -> int:
    """The paper gives a seller 500 of RetinaMNIST's 1,600 rows, and 1,500 of a larger set."""
    return min(1_500, total * 500 // 1_600)


def draw_market(y: Indices, classes: Indices, sizes: list[int], rng: np.random.Generator) -> Market:
    """Draw each seller's class weights from a Dirichlet whose parameters are the class shares."""
    test, rest = np.split(rng.permutation(len(y)), [min(MAX_TEST_ROWS, len(y) // 5)])
    buyer = rest[np.isin(y[rest], classes)][:BUYER_ROWS]
    pool = np.setdiff1d(rest, buyer)
    shares = np.bincount(y) / len(y)
    sellers = []
    for size in sizes:
        weights = np.maximum(rng.dirichlet(shares), np.finfo(float).tiny)
        # The largest Gumbel-perturbed keys are a weighted sample without replacement.
        keys = np.log(weights)[y[pool]] + rng.gumbel(size=len(pool))
        sellers.append(pool[np.argsort(-keys)[:size]])
    return Market(classes, buyer, test, sellers)


def downstream_scores(x: Rows, y: Indices, market: Market, held: Indices) -> list[float]:
    """Test scores, in the order of TASKS, of models trained on the rows `held` alone."""
    wanted = np.isin(y, market.classes)
    # A buyer of every class leaves no negative class, so its later half stands as positive.
    later_half = np.isin(y, market.classes[len(market.classes) // 2 :])
    positive = later_half if wanted.all() else wanted
    test, wanted_test = market.test, market.test[wanted[market.test]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        if np.ptp(positive[held].astype(int)):
            guesses = LogisticRegression().fit(x[held], positive[held]).predict(x[test])
        else:
            guesses = positive[held[0]]
        forest = RandomForestClassifier(10, max_depth=5, random_state=0).fit(x[held], y[held])
        clusters = KMeans(len(market.classes), random_state=0).fit(x[held])
    truth, rows = y[wanted_test], x[wanted_test]
    return [
        float(np.mean(guesses == positive[test])),
        f1_score(
            truth, forest.predict(rows), labels=market.classes, average="macro", zero_division=0
        ),
        homogeneity_score(truth, clusters.predict(rows)),
    ]
