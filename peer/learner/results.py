"""What a survey or a purchase found. Money is in major units. It is also the JSON output."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from peer import ladder
from peer.settings import Kind
from peer.valuation.checks import Check

Audit = Literal["passed", "failed", "unreachable"]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class SellerResult(_Model):
    name: str
    id: str
    listing: str | None
    terms: str  # of use, which a contract would sign
    rank: int | None
    audit: Audit
    note: str  # why it was left out, where it was
    score: float | None
    score_error: float | None
    measures: dict[str, float]
    checks: list[Check]
    predicted_gain: float | None  # alone, at its preview's ε
    bought: bool
    deal: str | None
    shapley: float
    shapley_error: float
    paid: float
    bonus: float  # the part of `paid` above the price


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
    predicted_gain: float
    gain_by_epsilon: list[tuple[float, float]]


class Loss(_Model):
    alone: float
    market: float

    @property
    def gain(self) -> float:
        """The share of the held-out loss that the market removed."""
        return 1 - self.market / self.alone if self.alone else 0.0


class Result(_Model):
    stage: Literal["survey", "dry run", "purchase"]
    kind: Kind
    purchase: str | None = None
    epsilon: float | None = None
    price: float | None = None
    rounds: int = 0
    spent: float = 0
    reserved: float = 0  # the prices of signed contracts whose sellers could not be reached
    value: float | None = None
    budget: float | None = None
    loss: Loss | None = None
    sellers: list[SellerResult]
    similarity: Similarity
    negotiation: list[RoundResult] = []
    plan: Plan | None = None

    @property
    def headline(self) -> str:
        """The outcome in a sentence or two."""
        if self.stage == "survey":
            ranked = sum(seller.rank is not None for seller in self.sellers)
            return f"{ranked} of {len(self.sellers)} sellers passed measurement."
        held = f" {self.reserved:,.2f} is held for open contracts; `peer settle` closes them."
        held = held if self.reserved else ""
        if self.epsilon is None or self.plan is None:
            why = "no seller delivered" if self.plan else "no offer that was accepted would pay"
            why = why if self.rounds else "no seller has data that would help"
            return f"Nothing {'would be' if self.loss is None else 'was'} bought: {why}.{held}"
        terms = f"at ε = {ladder.label(self.epsilon)}"
        if self.loss is None:
            return (
                f"It would buy from {', '.join(self.plan.sellers)} {terms} for "
                f"{self.plan.cost:,.2f} plus a bonus, to remove about "
                f"{self.plan.predicted_gain:.1%} of the error. No contract was signed."
            )
        count = sum(seller.bought and seller.audit == "passed" for seller in self.sellers)
        return (
            f"Bought from {count} seller{'s' * (count != 1)} {terms} for {self.spent:,.2f} of a "
            f"budget of {self.budget:,.2f}. The held-out error went from {self.loss.alone:.4g} to "
            f"{self.loss.market:.4g}, {abs(self.loss.gain):.1%} "
            f"{'lower' if self.loss.gain >= 0 else 'higher'}.{held}"
        )
