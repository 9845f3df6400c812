"""The markets seen from outside: their periods, added up."""

import math
from collections.abc import Sequence
from contextlib import closing

from peer.base import money
from peer.home.home import LIVE_FILE, Home
from peer.learner import history
from peer.learner.results import (
    LiveResult,
    PeriodResult,
    PeriodSeller,
    Result,
    SellerResult,
    Similarity,
)
from peer.live import pay
from peer.live.store import Store
from peer.valuation.loss import Loss, Score


def periods(home: Home) -> tuple[list[PeriodResult], list[PeriodResult]]:
    """Every market's that have ended, and those under way, as if they ended now."""
    ended, under_way = history.periods(home), []
    if (home.path / LIVE_FILE).exists():
        with closing(Store(home.path)) as store:
            for setup in store.setups():
                stored = store.load(setup.model)
                period = stored and stored[0].period
                if stored and period and not history.is_period_over(home, period.id):
                    under_way.append(pay.summary(home, store, *stored))
    return ended, under_way


def totals(periods: Sequence[PeriodResult], history_loss: Loss | None = None) -> LiveResult:
    scored = sum(period.scored for period in periods)
    return LiveResult(
        ticks=sum(period.ticks for period in periods),
        spent=_sum([period.spent for period in periods]),
        loss=_pooled(periods),
        coverage=sum(period.covered for period in periods) / scored if scored else None,
        history_loss=history_loss,
        periods=[period for period in periods if period.ticks or period.spent],
    )


def _pooled(periods: Sequence[PeriodResult]) -> Loss | None:
    """Over the periods that were scored by the latest one's metric."""
    losses = [(period.loss, period.scored) for period in periods if period.loss]
    losses = [(loss, rows) for loss, rows in losses if loss.metric == losses[-1][0].metric]
    if not losses:
        return None

    def mean(scores: Sequence[tuple[Score, int]]) -> dict[str, float]:
        total = sum(rows for _, rows in scores)
        return {
            key: sum(getattr(score, key) * rows for score, rows in scores) / total
            for key in ("alone", "market")
        }

    latest, whole = losses[-1][0], sum(loss.alone * rows for loss, rows in losses)
    error = math.hypot(*(loss.gain_error * loss.alone * rows for loss, rows in losses))
    scores = {
        key: Score(**mean([(loss.scores[key], n) for loss, n in losses if key in loss.scores]))
        for key in latest.scores
    }
    rows = sum(rows for _, rows in losses)
    found = {"gain_error": error / (whole or 1), "scores": scores, "rows": rows}
    return latest.model_copy(update=mean(losses) | found)


def result(home: Home) -> Result | None:
    """The latest purchase and every live period that has ended, as one. None with no period."""
    ended = [period for period in history.periods(home) if not period.model]
    if not ended:
        return None
    if history.finished(home):
        bought = history.find(home, None)[1]
    else:
        nothing = Similarity(names=[], matrix=[])
        bought = Result(stage="purchase", kind="columns", sellers=[], similarity=nothing)
    if bought.kind != "columns":
        return None
    live = totals(ended, bought.loss)
    sellers = {(seller.id, seller.listing): seller for seller in bought.sellers}
    parts: dict[tuple[str, str | None], list[tuple[PeriodSeller, float]]] = {}
    own_error = sum(period.loss.alone * period.scored for period in ended if period.loss)
    for period in live.periods:
        weight = period.loss.alone * period.scored / own_error if period.loss and own_error else 0
        for part in period.sellers:
            sellers.setdefault((part.id, part.listing), _newcomer(part))
            parts.setdefault((part.id, part.listing), []).append((part, weight))
    return bought.model_copy(
        update={
            "live": live,
            "loss": live.loss,
            "spent": _sum([bought.spent, live.spent]),
            "sellers": [_with(seller, parts.get(key, [])) for key, seller in sellers.items()],
        }
    )


def _with(seller: SellerResult, parts: Sequence[tuple[PeriodSeller, float]]) -> SellerResult:
    ticks = sum(part.ticks for part, _ in parts)
    return seller.model_copy(
        update={
            "ticks": ticks,
            "bought": seller.bought or ticks > 0,
            "shapley": sum(part.shapley * weight for part, weight in parts),
            "shapley_error": 0,
            "paid": _sum([seller.paid, *(part.paid for part, _ in parts)]),
            "bonus": _sum([seller.bonus, *(part.bonus for part, _ in parts)]),
        }
    )


def _newcomer(part: PeriodSeller) -> SellerResult:
    return SellerResult(
        **part.model_dump(include={"name", "id", "listing"}),
        terms="",
        rank=None,
        audit="passed",
        note="it joined the live market",
        score=None,
        score_error=None,
        measures={},
        checks=[],
        predicted_gain=None,
        bought=False,
        deal=None,
        shapley=0,
        shapley_error=0,
        paid=0,
        bonus=0,
    )


def _sum(amounts: Sequence[float]) -> float:
    return money.to_major(sum(map(money.to_minor, amounts)))
