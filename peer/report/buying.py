"""What a learner's result means to the person who approves it."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from peer.base.text import counted
from peer.kinds.evidence import DUMMIES
from peer.learner.results import Result, SellerResult
from peer.report.wording import epsilon, money, number, percent
from peer.valuation.checks import Check, Verdict


class Status(StrEnum):
    BOUGHT = "Bought"
    HELD = "Already held"
    PLANNED = "Would buy"
    SHORTLISTED = "Shortlisted"
    PASSED_OVER = "Not bought"
    LEFT_OUT = "Left out"
    FAILED = "Failed audit"
    UNAVAILABLE = "Unavailable"


@dataclass(frozen=True)
class Standing:
    """Where one seller ended up, and why."""

    seller: SellerResult
    status: Status
    why: str
    checks: list[Check]
    point: tuple[float, float] | None  # its relevance and its diversity

    @property
    def chosen(self) -> bool:
        return self.status in (Status.BOUGHT, Status.PLANNED)

    @property
    def evidence(self) -> str:
        """What its verdict rests on, and whether any of it was paid for."""
        seller, measures = self.seller, self.seller.measures
        parts = []
        if "preview_rows" in measures and "preview_epsilon" in measures:
            rows = counted(int(measures["preview_rows"]), "row")
            parts.append(f"{rows} at ε = {epsilon(measures['preview_epsilon'])}")
        if seller.sampled:
            cost = "" if seller.bought else f" for {money(seller.paid)}"
            parts.append(f"sampled{cost}")
        return "; ".join(parts)

    @property
    def has_weak_check(self) -> bool:
        return any(check.verdict is Verdict.NO_POWER for check in self.checks)


class Story:
    def __init__(self, result: Result) -> None:
        self.result = result

    @cached_property
    def standings(self) -> list[Standing]:
        """Every seller, by rank."""
        ranked = sorted(self.result.sellers, key=lambda seller: seller.rank or math.inf)
        return [Standing(s, *self._status(s), _checks(s), self._point(s)) for s in ranked]

    @cached_property
    def chosen(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.chosen]

    @property
    def rests_on_holdings(self) -> bool:
        """Whether data from earlier purchases has a part in the model's loss."""
        loss, reused = self.result.loss, any(seller.reused for seller in self.result.sellers)
        return reused and loss is not None and loss.market != loss.alone

    @cached_property
    def failed(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.status is Status.FAILED]

    @cached_property
    def paid(self) -> list[SellerResult]:
        """The best paid first."""
        sellers = [s.seller for s in self.standings if s.status is Status.BOUGHT or s.seller.paid]
        return sorted(sellers, key=lambda seller: -seller.paid)

    @property
    def expected_cost(self) -> float:
        return self.result.plan.cost + self.result.plan.expected_bonus if self.result.plan else 0

    def spelt(self, loss: float) -> str:
        is_rate = self.result.loss and self.result.loss.metric == "error rate"
        return percent(loss) if is_rate else number(loss)

    @property
    def timed(self) -> list[SellerResult]:
        """The sellers whose gain was also found with their values a step later."""
        return [s.seller for s in self.standings if "gain_one_step_late" in s.seller.measures]

    @property
    def measures(self) -> list[str]:
        return list(dict.fromkeys(name for s in self.result.sellers for name in s.measures))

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

    @property
    def outcome(self) -> str:
        result, sellers = self.result, counted(len({s.seller.id for s in self.chosen}), "seller")
        if result.stage == "survey":
            best = max((seller.predicted_gain or 0 for seller in result.sellers), default=0)
            passed = result.headline.removesuffix(".")
            if best <= 0:
                return f"{passed}, and none is expected to help."
            return f"{passed}, and the best alone could cut the loss by about {percent(best)}."
        if result.live:
            done = f"data from {sellers} {self._change}" if self.chosen else "no data was bought"
            ticks = counted(result.live.ticks, "live tick")
            return f"Over {ticks}, {done}, for {money(result.spent)} in all."
        if not self.chosen and self.rests_on_holdings:
            cost = f"samples cost {money(result.spent)}" if result.spent else "nothing is owed"
            return f"The data that you already hold {self._change}, and {cost}."
        if not self.chosen:
            return result.model_copy(update={"reserved": 0}).headline
        if result.loss is None:
            return (
                f"Data from {sellers} would cut the loss by about {percent(self.gain)}, "
                f"for about {money(self.expected_cost)}."
            )
        held = ", with what you already hold," * self.rests_on_holdings
        return f"Data from {sellers}{held} {self._change}, for {money(result.spent)}."

    @property
    def _change(self) -> str:
        if self.result.loss is None:
            return "is not scored yet"
        if self.gain and not self.result.loss.is_clear:
            move = f"{'cut' if self.gain > 0 else 'raise'} the loss by {percent(abs(self.gain))}"
            return f"seems to {move}, which cannot be told from chance"
        verb = "cut" if self.gain > 0 else "raised"
        return f"{verb} the loss by {percent(abs(self.gain))}" if self.gain else "changed nothing"

    def _status(self, seller: SellerResult) -> tuple[Status, str]:
        result = self.result
        if seller.audit == "failed" or (seller.audit != "passed" and not seller.ticks):
            return Status.FAILED if seller.audit == "failed" else Status.UNAVAILABLE, seller.note
        if seller.bought:
            return Status.BOUGHT, ""
        if result.stage == "dry run" and result.plan and seller.name in result.plan.sellers:
            return Status.PLANNED, ""
        if seller.reused and self.rests_on_holdings:
            return Status.HELD, seller.note
        if seller.name not in result.similarity.names:
            return Status.LEFT_OUT, seller.note
        return Status.SHORTLISTED if result.stage == "survey" else Status.PASSED_OVER, seller.note

    @property
    def has_volumes(self) -> bool:
        """Whether diversity was measured as a volume, or must come from the sellers' likeness."""
        return "volume_per_row" in self.measures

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
