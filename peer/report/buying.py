"""The one account of a learner's result, which the terminal and the page both render."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from peer import kinds
from peer.base.text import counted
from peer.kinds.evidence import DUMMIES
from peer.learner.results import PeriodResult, Result, SellerResult
from peer.live.totals import FEWEST_SHOWN, SubscriptionStatus
from peer.models.loss import Loss, Origin
from peer.report.wording import epsilon, listed, money, number, percent, time
from peer.valuation.checks import Check, Verdict

_REASONS_SHOWN = 8


class Exhibit(NamedTuple):
    """A table of plain text. A header that starts with > is of numbers."""

    title: str
    note: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


class Outcome(StrEnum):
    BOUGHT = "Bought"
    HELD = "Already held"
    PLANNED = "Would buy"
    SHORTLISTED = "Shortlisted"
    PASSED_OVER = "Not bought"
    LEFT_OUT = "Left out"
    FAILED = "Failed audit"
    UNAVAILABLE = "Unavailable"


@dataclass(frozen=True)
class SellerOutcome:
    """Where one seller ended up, and why."""

    seller: SellerResult
    outcome: Outcome
    checks: list[Check]
    point: tuple[float, float] | None  # its relevance and its diversity

    @property
    def chosen(self) -> bool:
        return self.outcome in (Outcome.BOUGHT, Outcome.PLANNED)

    @property
    def evidence(self) -> str:
        """What its verdict rests on, and whether any of it was paid for."""
        seller, measures = self.seller, self.seller.measures
        parts = []
        if "preview_rows" in measures and "preview_epsilon" in measures:
            rows = counted(int(measures["preview_rows"]), "row")
            parts.append(f"judged on {rows} at ε = {epsilon(measures['preview_epsilon'])}")
        if seller.sampled:
            cost = "" if seller.bought else f" for {money(seller.paid)}"
            parts.append(f"sampled{cost}")
        return "; ".join(parts)

    @property
    def has_weak_check(self) -> bool:
        return any(check.verdict is Verdict.NO_POWER for check in self.checks)


class BuyingSummary:
    def __init__(self, result: Result) -> None:
        self.result = result

    @cached_property
    def outcomes(self) -> list[SellerOutcome]:
        """Every seller, by rank."""
        ranked = sorted(self.result.sellers, key=lambda seller: seller.rank or math.inf)
        return [SellerOutcome(s, self._outcome(s), _checks(s), self._point(s)) for s in ranked]

    @cached_property
    def chosen(self) -> list[SellerOutcome]:
        return [each for each in self.outcomes if each.chosen]

    @property
    def rests_on_holdings(self) -> bool:
        """Whether data from earlier purchases has a part in the model's loss."""
        loss, reused = self.result.loss, any(seller.reused for seller in self.result.sellers)
        return reused and loss is not None and loss.market != loss.alone

    @cached_property
    def failed(self) -> list[SellerOutcome]:
        return [each for each in self.outcomes if each.outcome is Outcome.FAILED]

    @cached_property
    def paid(self) -> list[SellerResult]:
        """The best paid first."""
        sellers = [s.seller for s in self.outcomes if s.outcome is Outcome.BOUGHT or s.seller.paid]
        return sorted(sellers, key=lambda seller: -seller.paid)

    @property
    def expected_cost(self) -> float:
        return self.result.plan.cost + self.result.plan.expected_bonus if self.result.plan else 0

    def spelt(self, loss: float) -> str:
        is_rate = self.result.loss and self.result.loss.metric == "error rate"
        return percent(loss) if is_rate else number(loss)

    @property
    def sellers(self) -> Exhibit:
        return Exhibit(
            "The sellers",
            "A seller's expected gain is the share of your loss that it would remove alone, at the "
            "ε of its free, noised preview.",
            ("Seller", ">Rank", ">Expected gain", "Outcome", "Verdict", "Why"),
            [
                (
                    each.seller.name,
                    str(each.seller.rank or ""),
                    "" if (gain := each.seller.predicted_gain) is None else percent(gain),
                    each.outcome,
                    (each.seller.verdict or "") * (each.seller.audit == "passed"),
                    each.seller.note or each.evidence,
                )
                for each in self.outcomes
            ],
        )

    @property
    def measures(self) -> Exhibit:
        measured = [each.seller for each in self.outcomes if each.seller.score is not None]
        return Exhibit(
            "Every measure",
            kinds.named(self.result.kind).score_means,
            ("Seller", ">Score", "Measures"),
            [
                (
                    seller.name,
                    f"{seller.score:.3f} ± {seller.score_error:.3f}",
                    ", ".join(f"{name} {number(x)}" for name, x in seller.measures.items()),
                )
                for seller in measured
            ],
        )

    @property
    def leads(self) -> Exhibit:
        return Exhibit(
            "Values that are said to be known ahead",
            "That is only a seller's word: measured values would look as good in its history. So "
            "the history earns no bonus. Compare its claim with its newest row.",
            ("Seller", "Lead"),
            [
                (each.seller.name, str(each.seller.lead))
                for each in self.outcomes
                if each.seller.lead
            ],
        )

    @property
    def timing(self) -> Exhibit:
        timed = [(each.seller.name, each.seller.measures) for each in self.outcomes]
        return Exhibit(
            "If the values came a step later",
            "A series that is stamped too early seems worth more than it is. Ask when a seller's "
            "values are really known if its gain falls steeply.",
            ("Seller", ">As stamped", ">One step later"),
            [
                (name, percent(found["gain_on_time"]), percent(found["gain_one_step_late"]))
                for name, found in timed
                if "gain_one_step_late" in found
            ],
        )

    @property
    def rounds(self) -> Exhibit:
        has_held = any(seller.reused or seller.sampled for seller in self.result.sellers)
        return Exhibit(
            "The negotiation",
            "In each round every seller got the same offer, and said only yes or no. A higher ε "
            "buys less noise, and costs a seller more privacy."
            + has_held
            * " Each is paid only for its share of the price that you did not hold.",
            ("Round", ">ε", ">Price", ">Most sellers", "Accepted by", "Outcome"),
            [
                (
                    str(at),
                    epsilon(played.epsilon),
                    money(played.price),
                    str(played.max_sellers),
                    listed(played.accepted),
                    "the deal" * (at == self.final_round),
                )
                for at, played in enumerate(self.result.negotiation, 1)
            ],
        )

    @property
    def pay(self) -> Exhibit:
        """Of the sellers that were paid, and of those whose held data the model reads."""
        is_live = self.result.live is not None
        held = [each.seller for each in self.outcomes if each.outcome is Outcome.HELD]
        return Exhibit(
            "Pay",
            "A sound delivery earns the price. A seller's Shapley value is the share of the loss "
            "that it removed, averaged over every order of joining."
            + bool(self.result.bonus_rate) * " It divides the bonus."
            + is_live * " Pay is for the history and all periods, and the values for the periods.",
            ("Seller", ">Shapley value", ">Price", ">Bonus", ">Amount", *[">Ticks"] * is_live),
            [
                (
                    seller.name,
                    _with_error(seller.shapley, seller.shapley_error),
                    *map(money, (seller.paid - seller.bonus, seller.bonus, seller.paid)),
                    *[number(seller.ticks or 0)] * is_live,
                )
                for seller in (*self.paid, *(each for each in held if not each.paid))
            ],
        )

    @property
    def checks(self) -> Exhibit:
        return Exhibit(
            "The audit",
            "The checks compare what a seller showed and delivered with what an honest one would.",
            ("Seller", "Check", "Outcome", "Evidence"),
            [
                (each.seller.name * (at == 0), check.name, check.verdict, check.evidence)
                for each in self.outcomes
                for at, check in enumerate(each.checks)
            ],
        )

    @property
    def reasons(self) -> Exhibit:
        columns = [
            (max(points.values()) - min(points.values()), seller.name, column, points)
            for seller in self.result.sellers
            for column, points in seller.scorecard.items()
        ]
        rows = []
        for spread, seller, column, points in sorted(columns, reverse=True)[:_REASONS_SHOWN]:
            bins = sorted(points, key=points.__getitem__)
            rows.append((seller, column, f"{spread:.2f}", bins[0], bins[-1]))
        return Exhibit(
            "The reasons behind the score",
            "Its strongest columns, by the range of their points. --json has every bin's points.",
            ("Seller", "Column", ">Range", "Lowest", "Highest"),
            rows,
        )

    @cached_property
    def final_round(self) -> int | None:
        """The round whose offer stood in the end. A failed seller can move it from the plan's."""
        result, names = self.result, {s.seller.name for s in self.chosen if s.seller.deal}
        fits = [
            at
            for at, played in enumerate(result.negotiation, 1)
            if (played.epsilon, played.price) == (result.epsilon, result.price)
            and names <= set(played.accepted)
        ]
        if result.plan and result.plan.round in fits:
            return result.plan.round
        return fits[-1] if fits else None

    @property
    def gain(self) -> float:
        """The share of the loss that was removed, or in a dry run is expected to be."""
        if self.result.loss:
            return self.result.loss.gain
        return self.result.plan.predicted_gain if self.result.plan else 0

    def _outcome(self, seller: SellerResult) -> Outcome:
        result = self.result
        if seller.audit == "failed":
            return Outcome.FAILED
        if seller.audit != "passed" and not seller.ticks:
            return Outcome.UNAVAILABLE
        if seller.bought:
            return Outcome.BOUGHT
        if result.stage == "dry run" and result.plan and seller.name in result.plan.sellers:
            return Outcome.PLANNED
        if seller.reused and self.rests_on_holdings:
            return Outcome.HELD
        if seller.name not in result.similarity.names:
            return Outcome.LEFT_OUT
        return Outcome.SHORTLISTED if result.stage == "survey" else Outcome.PASSED_OVER

    @property
    def has_volumes(self) -> bool:
        """Whether diversity was measured as a volume, or must come from the sellers' likeness."""
        return any("volume_per_row" in seller.measures for seller in self.result.sellers)

    def _point(self, seller: SellerResult) -> tuple[float, float] | None:
        if self.has_volumes:
            point = seller.measures.get("relevant"), seller.measures.get("volume_per_row")
        else:
            point = seller.score, self._distinctness.get(seller.name)
        relevance, diversity = point
        if relevance is None or diversity is None or not math.isfinite(relevance + diversity):
            return None
        return relevance, diversity

    @cached_property
    def _distinctness(self) -> dict[str, float]:
        """The share of a column's variance that the most similar other seller's does not hold."""
        similarity = self.result.similarity
        return {
            name: 1 - max((value**2 for other, value in enumerate(row) if other != at), default=0)
            for at, (name, row) in enumerate(zip(similarity.names, similarity.matrix, strict=True))
        }


def scores(loss: Loss) -> Exhibit:
    rows = counted(loss.rows, "row") if loss.rows else "rows"
    return Exhibit(
        "Scores",
        f"These are measured on {rows} that played no part in any choice. "
        f"The {loss.metric} is what counts.",
        ("Metric", ">Alone", ">With the market"),
        [
            (key.replace("_", " "), number(s.alone), number(s.market))
            for key, s in loss.scores.items()
        ],
    )


def targets(loss: Loss) -> Exhibit:
    return Exhibit(
        "Target by target",
        "The purchase's gain is the mean of these.",
        ("Target", ">Alone", ">With the market", ">Loss removed"),
        [
            (
                name,
                number(s.alone),
                number(s.market),
                f"{1 - s.market / s.alone if s.alone else 0:.1%}",
            )
            for name, s in loss.targets.items()
        ],
    )


def origins(tested: Sequence[Origin]) -> Exhibit:
    return Exhibit(
        "Origin by origin",
        "At each origin, both models are fitted to the rows up to it, and forecast until the next.",
        ("Origin", ">Rows", ">Alone", ">With the market", ">Loss removed"),
        [
            (
                time(origin.time),
                *map(number, (origin.loss.rows or 0, origin.loss.alone, origin.loss.market)),
                _with_error(origin.loss.gain, origin.loss.gain_error),
            )
            for origin in tested
        ],
    )


def periods(ended: Sequence[PeriodResult]) -> Exhibit:
    return Exhibit(
        "Every period",
        "A seller earns its share of the price for each tick that came in time.",
        ("Period", "Ends", ">Ticks", ">ε", ">Price", ">Loss removed", ">Spent", "Sellers"),
        [
            (
                str(period.number),
                time(period.end),
                number(period.ticks),
                epsilon(period.epsilon) if period.epsilon else "",
                "" if period.price is None else money(period.price),
                percent(period.loss.gain) if period.loss else "",
                money(period.spent),
                listed([seller.name for seller in period.sellers if seller.ticks]),
            )
            for period in ended
        ],
    )


def months(found: SubscriptionStatus) -> list[Exhibit]:
    """A subscription's periods, and each seller's part in them."""
    whole, parts = [], []
    for period in found.periods:
        claim = found.claims[str(period.purchase)]
        loss = period.loss if period.scored >= FEWEST_SHOWN else None
        is_open = found.is_open and period is found.periods[-1]
        when = period.end[: 7 if period.start[:7] == period.end[:7] else 10] + " so far" * is_open
        realised = _with_error(loss.gain, loss.gain_error) if loss else ""
        whole.append(
            (when, number(period.scored), realised, percent(claim.gain), money(period.spent))
        )
        for seller in period.sellers:
            realised = _with_error(seller.shapley, seller.shapley_error) if loss else ""
            claimed = percent(claim.shapley[seller.name]) if seller.name in claim.shapley else ""
            worth = money(seller.shapley * period.value) if loss and period.value else ""
            parts.append(
                (
                    when,
                    seller.name,
                    number(seller.ticks),
                    realised,
                    claimed,
                    worth,
                    money(seller.paid),
                )
            )
    return [
        Exhibit(
            f"The model {found.model}",
            "Realised is the share of the loss that bought data removed from forecasts made before "
            "their outcomes. Claimed is what the hold-out showed when the model was trained.",
            ("Period", ">Forecasts", ">Realised", ">Claimed", ">Cost"),
            whole,
        ),
        Exhibit(
            f"The sellers of {found.model}",
            "Each one's Shapley value, and what that is worth at your `value`.",
            ("Period", "Seller", ">Rows", ">Realised", ">Claimed", ">Worth", ">Cost"),
            parts,
        ),
    ]


def _with_error(share: float, error: float) -> str:
    return f"{percent(share)} ± {percent(error)}" if error else percent(share)


def _checks(seller: SellerResult) -> list[Check]:
    """The audit's checks. A preview that loses to a dummy is no lie, so the audit omits that."""
    measures = seller.measures
    if measures.get("dummies_beaten") != DUMMIES:
        return seller.checks
    evidence = (
        f"What was seen of it explains {percent(measures['preview_gain'])} of what the learner "
        f"cannot, and fits the true errors better than each of {DUMMIES} dummies."
    )
    return [Check("dummies", Verdict.PASSED, evidence), *seller.checks]
