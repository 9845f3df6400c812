"""What a survey or a purchase found. Money is in major units. It is also the JSON output."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

from peer import ladder
from peer.base import clock, limits
from peer.base.text import counted
from peer.home.settings import KindName
from peer.models.loss import Loss
from peer.protocol.offers import outline
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check

Audit = Literal["passed", "failed", "unreachable"]
Stage = Literal["survey", "dry run", "purchase", "fit"]
ALL_HELD = "you already hold all of it that the task can use"


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


@dataclass(frozen=True)
class Lead:
    """How far ahead of the clock a listing that is published `ahead` runs, in hours."""

    claimed: float
    real: float  # of its newest row; negative if that is in the past

    @classmethod
    def of(cls, listing: pb.Listing) -> "Lead | None":
        listed, hour = outline(listing), 3_600 * limits.MICROS_PER_SECOND
        claimed, real = listed.ahead * listed.step, listed.last_time - clock.now()
        return cls(claimed=claimed / hour, real=round(real / hour, 2)) if listed.ahead else None

    def __str__(self) -> str:
        claimed, real = (
            f"{abs(hours):.3g} h" if abs(hours) < 100 else f"{abs(hours) / 24:,.0f} days"
            for hours in (self.claimed, self.real)
        )
        side = "ahead of" if self.real >= 0 else "behind"
        return f"claims {claimed}; its newest row is {real} {side} the clock"


class SellerResult(_Model):
    name: str
    id: str
    listing: str | None
    terms: str  # of use, which a contract would sign
    rank: int | None = None
    audit: Audit
    note: str  # why it was left out, where it was
    score: float | None
    score_error: float | None
    measures: dict[str, float]
    scorecard: dict[str, dict[str, float]] = {}  # a commissioned score's points, by column and bin
    checks: list[Check]
    predicted_gain: float | None = None  # alone, at its preview's ε
    verdict: Literal["useful", "useless", "cannot tell"] | None = None
    lead: Lead | None = None
    sampled: bool = False
    bought: bool  # more than a sample
    reused: int = 0  # the records that were held already, and cost nothing
    deal: str | None  # the last, which follows any samples
    shapley: float = 0
    shapley_error: float = 0
    paid: float
    bonus: float  # the part of `paid` above the price
    ticks: int | None = None  # in a live market, the rows that it delivered on time


class RoundResult(_Model):
    epsilon: float
    price: float
    max_sellers: int
    accepted: list[str]
    declined: list[str]


class Similarity(_Model):
    names: list[str]
    matrix: list[list[float]]


class Plan(_Model):
    """The deal that the negotiation ended on, before any seller could fail."""

    round: int  # from 1
    sellers: list[str]
    cost: float
    expected_bonus: float = 0  # on top of `cost`, if the gain comes true
    predicted_gain: float
    gain_by_epsilon: list[tuple[float, float]]


class TracePoint(_Model):
    time: str
    alone: float  # the losses since the point before
    market: float
    coefficients: dict[str, float]  # of the nearest horizon, in the data's own units


class PeriodSeller(_Model):
    name: str
    id: str
    listing: str
    deal: str
    ticks: int
    late: int  # the rows that came after their deadlines
    shapley: float
    shapley_error: float = 0
    paid: float
    bonus: float


class PeriodResult(_Model):
    number: int
    start: str  # the times of its first tick and its last
    end: str
    ticks: int
    epsilon: float | None
    price: float | None  # for every tick of the period
    rounds: int
    budget: float
    spent: float
    scored: int  # the forecasts whose targets became known, at all horizons
    covered: int  # those of them whose intervals held the target
    loss: Loss | None
    sellers: list[PeriodSeller]
    trace: list[TracePoint]
    model: str | None = None  # the name of a subscribed model, and its purchase
    purchase: str | None = None
    value: float = 0  # of removing all the loss of the scored steps


class LiveResult(_Model):
    ticks: int
    spent: float
    loss: Loss | None
    coverage: float | None
    history_loss: Loss | None  # on the hold-out of the purchase that came before
    periods: list[PeriodResult]


class Result(_Model):
    stage: Stage
    kind: KindName
    target: str | None = None
    purchase: str | None = None
    epsilon: float | None = None
    price: float | None = None  # for a whole scope; a seller gets its new share of that
    rounds: int = 0
    spent: float = 0
    reserved: float = 0  # the prices of signed contracts whose sellers could not be reached
    value: float | None = None
    budget: float | None = None
    month_left: float | None = None  # of `monthly_budget` at the start, if under `budget`
    samples_at_most: float = 0  # in a dry run: what samples of undecided listings could cost
    bonus_rate: float | None = None
    loss: Loss | None = None
    reading: dict[str, str] = {}  # how the learner's own file was read; it holds true values
    sellers: list[SellerResult]
    similarity: Similarity
    negotiation: list[RoundResult] = []
    plan: Plan | None = None
    live: LiveResult | None = None  # if so, `loss` is over its ticks, and pay includes its periods

    def __repr__(self) -> str:
        return f"<Result: {self.headline}>"

    def __str__(self) -> str:
        return self.headline

    @property
    def headline(self) -> str:
        return " ".join(self.sentences)

    @property
    def sentences(self) -> list[str]:
        """The outcome, and then what qualifies it."""
        if self.stage == "survey":
            verdicts = [seller.verdict for seller in self.sellers if seller.rank]
            found = [f"{verdicts.count('useful')} of {len(self.sellers)} sellers would help."]
            if unsure := verdicts.count("cannot tell"):
                found.append(f"Only a sample can tell of {unsure} more.")
            return found
        if self.live:
            return _live_sentences(self.live, self.spent)
        sentences = [] if self.stage == "fit" else [self._deal()]
        if reused := [seller for seller in self.sellers if seller.reused]:
            rows = sum(seller.reused for seller in reused)
            sentences.append(
                f"{rows:,} rows that you hold from {counted(len(reused), 'seller')} "
                "are reused for nothing."
            )
        elif self.stage == "fit":
            sentences.append("Nothing that you hold suits this task, so the model is your own.")
            if self.kind == "keyed":
                sentences.append("A commissioned score is read only if `commission` is set.")
        if self.epsilon is None and self.spent:
            sentences.append(f"Samples cost {self.spent:,.2f}.")
        if self.loss and (reused or self.epsilon or self.loss.gain):
            sentences.append(_outcome(self.loss))
        if self.stage == "dry run":
            sentences.append("No contract was signed.")
        if self.samples_at_most:
            sentences.append(
                "That leaves out the sellers that only a sample can judge. A purchase spends up to "
                f"{self.samples_at_most:,.2f} on samples, and buys those that help too. "
                "A dry run with `must_buy` shows what one would cost, and `explore = 0` keeps a "
                "purchase to this quote."
            )
        if self.month_left is not None:
            sentences.append(f"Only {self.month_left:,.2f} of `monthly_budget` was left for it.")
        if self.reserved:
            sentences.append(
                f"{self.reserved:,.2f} is held for open contracts; `peer settle` closes them."
            )
        return sentences

    def _deal(self) -> str:
        if self.epsilon is None or self.plan is None:
            nothing = "Nothing new" if any(seller.reused for seller in self.sellers) else "Nothing"
            return f"{nothing} {'was' if self.loss else 'would be'} bought: {self._why_nothing()}."
        terms = f"at ε = {ladder.label(self.epsilon)}"
        if self.loss is None:
            bonus = self.plan.expected_bonus
            extra = f" plus a bonus of up to about {bonus:,.2f}" if bonus else ""
            return (
                f"It would buy from {counted(len(self.plan.sellers), 'seller')} {terms} for "
                f"{self.plan.cost:,.2f}{extra}, to "
                f"remove about {self.plan.predicted_gain:.1%} of the loss."
            )
        count = sum(seller.bought and seller.audit == "passed" for seller in self.sellers)
        return (
            f"Bought from {counted(count, 'seller')} {terms} for {self.spent:,.2f} "
            f"of a budget of {self.budget:,.2f}."
        )

    def _why_nothing(self) -> str:
        sound = [seller for seller in self.sellers if seller.audit == "passed"]
        if self.plan:
            was_stopped = any(seller.sampled for seller in sound)
            return "no sample showed enough gain" if was_stopped else "no seller delivered"
        if self.rounds:
            return "no offer that was accepted would pay"
        for seller in sound:
            if seller.note == ALL_HELD:
                return "you hold all that would help"
            if seller.note.startswith("you already have enough"):
                return seller.note
            if seller.note and seller.verdict != "useless":
                return f"{seller.name} may help, but {seller.note}"
        return "no seller has data that would help"


def _outcome(loss: Loss) -> str:
    error = f" ± {loss.gain_error:.1%}" if loss.gain_error else ""
    doubt = " That cannot be told from no gain." if loss.gain_error and not loss.is_clear else ""
    raw = (
        ""
        if loss.baseline is None
        else f" Your own forecast, as it stands, has {loss.baseline:.4g}."
    )
    return (
        f"The held-out {loss.metric} went from {loss.alone:.4g} to {loss.market:.4g}, "
        f"{abs(loss.gain):.1%}{error} {'lower' if loss.gain >= 0 else 'higher'}.{doubt}{raw}"
    )


def _live_sentences(live: LiveResult, spent: float) -> list[str]:
    cost = f"{live.ticks:,} live ticks cost {live.spent:,.2f}, or {spent:,.2f} with the history."
    if live.loss is None:
        return [cost]
    return [
        cost,
        f"Their loss was {live.loss.market:.4g} against {live.loss.alone:.4g} alone, "
        f"{abs(live.loss.gain):.1%} {'lower' if live.loss.gain >= 0 else 'higher'}.",
    ]
