"""The markets seen from outside: their periods, added up."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from peer.base import money
from peer.base.errors import InputError
from peer.base.text import counted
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
from peer.models.loss import Loss, Score
from peer.v1 import live_pb2 as pb

# A seller is judged on the latest periods that have so many steps with a scored forecast.
_FEWEST_STEPS = 60
FEWEST_SHOWN = 10  # forecasts: the gain of fewer says nothing


@dataclass(frozen=True)
class ClaimedGain:
    """What a purchase measured on its hold-out, as shares of the own model's loss."""

    gain: float
    shapley: dict[str, float]  # by seller


@dataclass(frozen=True)
class SubscriptionStatus:
    """What a stored model's forecasts have realised, and what they have cost."""

    model: str
    spent: float  # the open period's rows so far included
    loss: Loss | None
    periods: list[PeriodResult]
    is_open: bool  # whether the last of them is under way
    claims: dict[str, ClaimedGain]  # by the purchase that each period names
    advice: list[str]  # a sentence on each seller that no longer pays for itself

    @property
    def headline(self) -> str:
        cost = f"Its rows have cost {self.spent:,.2f} since {self.periods[0].start[:10]}."
        if self.loss is None or (self.loss.rows or 0) < FEWEST_SHOWN:
            return f"Too few forecasts have met their outcomes to show a gain. {cost}"
        gain, claimed = self.loss.gain, self.claims[str(self.periods[-1].purchase)].gain
        return (
            f"Over {counted(self.loss.rows or 0, 'forecast')}, bought data made the loss "
            f"{abs(gain):.1%} {'lower' if gain >= 0 else 'higher'}; the claim was {claimed:.1%} "
            f"lower. {cost}"
        )


def subscriptions(
    home: Home, ended: Sequence[PeriodResult], under_way: Sequence[PeriodResult] = ()
) -> list[SubscriptionStatus]:
    found = []
    for model in dict.fromkeys(each.model for each in (*ended, *under_way) if each.model):
        past, running = ([p for p in some if p.model == model] for some in (ended, under_way))
        every, claims = past + running, {}
        for purchase in {each.purchase for each in every if each.purchase}:
            bought = history.load(home, purchase)[1]
            shapley = {seller.name: seller.shapley for seller in bought.sellers}
            claims[purchase] = ClaimedGain(bought.loss.gain if bought.loss else 0, shapley)
        verdicts = (
            _loss_maker(s.name, past) or _loss_maker(s.name, running) for s in every[-1].sellers
        )
        spent, advice = _sum([each.spent for each in every]), list(filter(None, verdicts))
        found.append(
            SubscriptionStatus(model, spent, _pooled(every), every, bool(running), claims, advice)
        )
    return found


def _loss_maker(name: str, periods: Sequence[PeriodResult]) -> str | None:
    """Say so if a seller's value, with a standard error added, is worth less than its price."""
    parts: list[tuple[PeriodResult, PeriodSeller]] = []
    for period in reversed(periods):
        if sum(each.ticks for each, _ in parts) < _FEWEST_STEPS:
            parts += [(period, part) for part in period.sellers if part.name == name]
    if sum(each.ticks for each, _ in parts) < _FEWEST_STEPS or not parts[0][1].ticks:
        return None
    weights = np.array([each.ticks for each, _ in parts]) / sum(each.ticks for each, _ in parts)
    share = float(weights @ [part.shapley for _, part in parts])
    error = float(np.linalg.norm(weights * [part.shapley_error for _, part in parts]))
    value = sum(each.value for each, _ in parts)
    price = sum(part.paid - part.bonus for _, part in parts)
    # Where no `value` was given, only harm is sure not to pay.
    if share + error >= (price / value if value else 0):
        return None
    worth = f", worth {share * value:,.2f}," if value and share > 0 else ""
    return (
        f"{name} no longer pays for itself: from {parts[-1][0].start[:10]} it "
        f"{'removed' if share > 0 else 'added'} {abs(share):.1%} ± {error:.1%} of the loss{worth} "
        f"for {price:,.2f}. `peer update --without {name}` signs no further period."
    )


def periods(home: Home) -> tuple[list[PeriodResult], list[PeriodResult]]:
    """Every market's that have ended, and those under way, as if they ended now."""
    ended, under_way = history.periods(home), []
    if (home.path / LIVE_FILE).exists():
        with closing(Store(home.path)) as store:
            for setup, progress in store.states():
                if setup.period and not history.is_period_over(home, setup.period.id):
                    under_way.append(pay.summary(home, store, setup, progress))
    return ended, under_way


def recorded(home: Home, purchase: str | None, after: int | None) -> Iterator[pb.Tick]:
    run = history.find(home, purchase)[0]
    with closing(Store(home.path)) as store:
        if not store.ticks(run.model_name, None):
            raise InputError(f"{run.model_name} has made no forecast yet; run `peer update`")
        while ticks := store.ticks(run.model_name, after):
            yield from ticks
            after = ticks[-1].time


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
        audit="passed",
        note="it joined the live market",
        score=None,
        score_error=None,
        measures={},
        checks=[],
        bought=False,
        deal=None,
        paid=0,
        bonus=0,
    )


def _sum(amounts: Sequence[float]) -> float:
    return money.to_major(sum(map(money.to_minor, amounts)))
