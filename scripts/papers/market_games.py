"""Figures 7 and 8: whole batch markets in one process, from the draw to the held-out gain."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from peer import ladder
from peer.base import money
from peer.data.export import write_table
from peer.data.series import Series
from peer.game.choice import choose, utility
from peer.game.negotiation import negotiate
from peer.game.offers import Offer, Portion, SellerType, accepts
from peer.game.terms import Demand, Mechanism, Round, SellerProfile
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.task import ColumnMeasurement, ColumnTask
from scripts.papers.market_model import BUDGET, HISTORY, SELLERS, VALUE, Floats, sample

# The paper draws privacy preferences from a uniform range that it does not give. This one holds
# both of its budgets. Its costs all have a weight of 1.
CAPS = (1, 6)
COST = LEAKAGE = 1
PAPERS_UTILITY, SURPLUS = "The paper's utility S", "Surplus in money"

_TIMES = np.datetime64("2025-01-01T00", "us") + np.arange(HISTORY).astype("timedelta64[h]")
_STEP = 3_600_000_000


class Market:
    """Three sellers with random caps and one draw each, as the learner has measured them."""

    def __init__(self, task: ColumnTask, x: Floats, rng: np.random.Generator) -> None:
        # The negotiation draws from its own stream, so that it cannot shift later markets' caps.
        self._task, self._rng = task, rng.spawn(1)[0]
        self._types = [SellerType(rng.uniform(*CAPS), COST, LEAKAGE, 0) for _ in SELLERS]
        self._stocks = [_stock(x[:, at], kind.cap) for at, kind in enumerate(self._types, 1)]
        self._measured = [self._measure(stock) for stock in self._stocks]
        self._listed = [at for at, found in enumerate(self._measured) if found.verdict == "useful"]
        gain = task.appraise([self._measured[at] for at in self._listed]).gain
        self._gain = cache(lambda sellers, rung: gain(dict.fromkeys(sellers, rung)))

    def rounds(self, mechanism: Mechanism, epsilon: float | None) -> list[Round]:
        def post(offer: Offer) -> list[bool]:
            return [
                accepts(self._types[at], offer, Portion(HISTORY * offer.epsilon))
                for at in self._listed
            ]

        candidates = [SellerProfile(HISTORY, self._stocks[at].preview_rung) for at in self._listed]
        return negotiate(candidates, self._gain, _demand(epsilon), post, self._rng, mechanism)

    def utilities(self, epsilon: float) -> dict[str, dict[str, float]]:
        """Both baselines pay Algorithm 1's opening price, and neither negotiates."""
        played = self.rounds("paper", epsilon)
        opening = played[0].offer
        everyone = {
            at: ladder.round_down(min(kind.cap, epsilon)) for at, kind in enumerate(self._types)
        }
        willing = {
            at: epsilon
            for at in everyone
            if accepts(self._types[at], opening, Portion(HISTORY * opening.epsilon))
        }
        return {
            "Case I": self._realised(opening, everyone),
            "Case II": self._realised(opening, willing),
            "Algorithm 1": self._concluded(played, "paper", epsilon),
            "Default": self._concluded(self.rounds("default", epsilon), "default", epsilon),
        }

    def utility_by_default(self) -> dict[str, float]:
        """With ε negotiated too."""
        return self._concluded(self.rounds("default", None), "default", None)

    def _concluded(
        self, played: list[Round], mechanism: Mechanism, epsilon: float | None
    ) -> dict[str, float]:
        choice = choose(played, self._gain, _demand(epsilon), mechanism)
        if choice is None:
            return self._realised(Offer(ladder.LN10, 0, 0), {})
        offer = played[choice.round].offer
        return self._realised(offer, {self._listed[at]: offer.epsilon for at in choice.sellers})

    def _realised(self, offer: Offer, rungs: Mapping[int, float]) -> dict[str, float]:
        def holding(stock: Any, rung: float) -> Holding:
            chunks = list(stock.chunks(rung, np.arange(HISTORY)))
            return Holding("", [Delivery(stock.describe(), rung, chunks)])

        model = self._task.train(
            {SELLERS[at]: holding(self._stocks[at], rung) for at, rung in rungs.items()}
        )
        gain = 1 - model.loss.market / model.loss.alone
        papers, plain = (
            utility(offer, len(rungs), gain, _demand(None), mechanism) / money.MINOR_PER_MAJOR
            for mechanism in ("paper", "default")
        )
        return {PAPERS_UTILITY: papers, SURPLUS: plain, "Sellers": len(rungs), "Gain": gain}

    def _measure(self, stock: ColumnStock) -> ColumnMeasurement:
        listing = stock.describe()
        listing.preview_epsilon = stock.preview_rung
        return self._task.measure(listing, stock.measure)


def markets(rng: np.random.Generator, count: int, **correlations: float) -> Iterator[Market]:
    """Markets on one sample of the data, each with its own caps and noise."""
    x, y = sample(rng, HISTORY, **correlations)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "a1.csv"
        write_table({"time": _TIMES, "y": y, "x1": x[:, 0]}, path)
        task = ColumnTask(LearnerSettings(data=path, target="y", features=["x1"], model="linear"))
    return (Market(task, x, rng) for _ in range(count))


def _stock(column: Floats, cap: float) -> ColumnStock:
    settings = SellerSettings(data=Path("unread"), name="x", columns=["x"], epsilon=cap)
    series = Series(_TIMES.astype(np.int64), column[:, None], ("x",), _STEP)
    block = ColumnDraft(settings, settings.top_rung, [], series).draw()
    return ColumnStock([block], settings.preview_rung)


def _demand(epsilon: float | None) -> Demand:
    return Demand(money.to_minor(VALUE), money.to_minor(BUDGET), epsilon=epsilon)
