"""One run of the market, from survey to settlement.

Invariants:
- a contract is in the ledger before it is sent, and its price is held against the budget until the
  deal is settled, disputed or lapsed;
- the contracts that follow the samples are recorded together, as are their amounts and the result;
- so a run that is cut short can be taken up from the ledger and its stored messages.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from peer import kinds
from peer.base import money, progress
from peer.base.errors import BudgetError, InputError
from peer.base.files import writing
from peer.game.terms import Choice
from peer.home.deals import Deal
from peer.home.holdings import Holding
from peer.home.home import Home
from peer.learner import bonus, history, negotiation, survey
from peer.learner.candidate import Candidate, at_once
from peer.learner.evidence import Evidence, Interview
from peer.learner.exchange import Exchange
from peer.learner.held import Held
from peer.learner.history import Run
from peer.learner.labels import LabelBook
from peer.learner.negotiation import Bargain, Shortlist, demand_of
from peer.learner.results import Result, Similarity, Stage
from peer.learner.sampling import Sampler
from peer.models.training import Training
from peer.protocol import envelope
from peer.protocol.cards import Card
from peer.protocol.scopes import Scope
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.models.loss import Backtest

# Of the previewed gain. With half of the link, a sample lies midway between junk and honest data.
_LEAST_OF_PREVIEW = 0.25
_MOST_UNSAMPLED = 7 / 8  # of the records on offer; beyond it, a listing has outgrown its sample


class Purchase:
    def __init__(self, home: Home, run: Run) -> None:
        self._home, self._run, self._settings = home, run, run.settings
        self._kind = kinds.named(run.settings.kind_name)
        self._task = self._kind.task(history.settings_of(run), run.seed)
        self._evidence = Evidence(home, run.folder)
        self._exchange = Exchange(home, self._kind, self._task, self._evidence, run.id)
        self._labels = LabelBook(home, self._task, run.settings)
        self._links = ExitStack()
        self._candidates: list[Candidate] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._links.close()

    def survey(self) -> Result:
        self._measure()
        return self._result("survey", self._shortlist())

    def fit(self) -> Result:
        """Train on the holdings alone, with no network."""
        self._adopt([], [])
        for candidate in self._candidates:
            candidate.note = ""
        result = self._result("fit")
        history.record_start(self._home, self._run, result)
        return self._conclude(result)

    def backtest(self, origins: int) -> "Backtest":
        self._adopt([], [])
        holdings = {candidate.name: held.holding for candidate, held in self._used().items()}
        return self._task.backtest(holdings, origins)

    def buy(self, *, dry_run: bool) -> Result:
        """It may go on with a run that was cut short when it had bought only samples."""
        self._measure()
        sampler = Sampler(self._home, self._task, self._settings, self._exchange)
        if not dry_run:
            history.record_start(self._home, self._run, self._result("purchase"))
            sampler.explore(self._candidates, self._owed())
        listed = self._shortlist()
        bargain = self._negotiate(listed, sampler.rounds)
        if not dry_run:  # which would change the purchase that it quotes
            bargain.remember(self._home.ledger)
        choice = self._distinct(listed, bargain.choose())
        month_left = self._month_left()
        is_stuck = bargain.has_anything_new and not choice
        if is_stuck and month_left is not None and month_left < self._most_worth(listed):
            raise BudgetError(
                f"nothing could be bought for the {month_left:,.2f} that is left of "
                "`monthly_budget`; raise it, or wait for the next month"
            )
        for index, candidate in enumerate(listed.candidates):
            if not (candidate.note or (choice and index in choice.sellers)):
                candidate.note = bargain.why_not(index, choice)
        result = self._result("dry run" if dry_run else "purchase", listed)
        negotiated = {
            "rounds": sampler.rounds + len(bargain.rounds),
            "negotiation": bargain.results(),
            "month_left": month_left,
            "samples_at_most": money.to_major(sampler.most_for(self._candidates)) if dry_run else 0,
        }
        result = self._updated(result, **negotiated, **_terms(bargain, choice))
        result = result.model_copy(update={"plan": choice and bargain.plan(choice)})
        if dry_run:
            return result
        with progress.bar("Buying"):
            return self._conclude(self._contract(result, listed, bargain, choice))

    def finish_samples(self, so_far: Result, deals: Sequence[Deal]) -> None:
        at_once(self._exchange.acquire, self._recall(so_far, deals))

    def resume(self, so_far: Result, deals: Sequence[Deal], *, give_up: bool) -> Result:
        """Finish a run that was cut short. It signs no new contract."""
        candidates = self._recall(so_far, deals)
        if not give_up:
            self._exchange.await_approval(
                [candidate for candidate in candidates if candidate.deal.is_open]
            )
        at_once(self._exchange.acquire, candidates)
        return self._conclude(so_far)

    def settle_late(self, so_far: Result, deal: Deal) -> None:
        """Take a delivery that came after training. If sound, it earns its price and is used."""
        candidates = self._recall(so_far, history.deals_of(self._home, self._run.id))
        late = next(
            (
                candidate
                for candidate in candidates
                if any(d.id == deal.id for d in candidate.deals)
            ),
            None,
        )
        if late is None or late.audit != "passed":
            raise InputError(
                f"the delivery cannot be checked, as {self._settings.data} or the measurements in "
                f"{self._run.folder} have changed; restore them"
            )
        self._exchange.acquire(late)
        if late.delivery:
            self._conclude(so_far, with_bonus=False)

    def _interview(self, card: Card, *, recalls: bool = False) -> Interview:
        link = self._links.enter_context(closing(self._home.dial(card, self._settings.timeout)))
        return Interview(link, self._evidence, recalls=recalls)

    def _measure(self) -> None:
        home, settings = self._home, self._settings
        interviews = list(map(self._interview, home.trust.sellers(settings.sellers)))
        candidates = survey.measure_all(
            home,
            self._task,
            interviews,
            include_failed=settings.include_failed,
            accept_terms=settings.accept_terms,
        )
        self._adopt(candidates, history.deals_of(home, self._run.id))

    def _adopt(self, candidates: Sequence[Candidate], deals: Sequence[Deal]) -> None:
        self._candidates = survey.with_holdings(self._home, self._task, self._settings, candidates)
        if self._settings.commission:
            self._labels.check_holdout()
        for candidate in self._candidates:
            candidate.deals = [
                d
                for d in deals
                if (d.peer, d.contract.offer.listing) == (candidate.card.id, candidate.listing.name)
            ]

    def _recall(self, so_far: Result, deals: Sequence[Deal]) -> list[Candidate]:
        """Rebuild the candidates of these deals from the stored answers."""
        sellers = {deal.peer for deal in deals}
        cards = [card for card in self._home.trust.cards() if card.id in sellers]
        interviews = [self._interview(card, recalls=True) for card in cards]
        found = at_once(
            lambda asked: survey.measure_seller(self._task, asked, self._settings.accept_terms),
            interviews,
        )
        self._adopt([candidate for candidates in found for candidate in candidates], deals)
        earlier = {(seller.id, seller.listing): seller for seller in so_far.sellers}
        recalled = []
        for candidate in self._candidates:
            if was := earlier.get((candidate.card.id, candidate.listing.name)):
                candidate.name, candidate.note = (
                    was.name,
                    candidate.note if candidate.deals else was.note,
                )
            if candidate.deals and candidate.interview:
                # If the answers were lost, fresh ones may show a listing that has since changed.
                offer = candidate.deal.contract.offer
                if (Scope.of(offer).published, offer.edition) == (
                    candidate.listing.rows,
                    candidate.listing.edition,
                ):
                    recalled.append(candidate)
        return recalled

    def _shortlist(self) -> Shortlist:
        used = negotiation.in_use(self._home, self._candidates)
        return Shortlist(self._task, self._candidates, self._settings, used)

    def _negotiate(self, listed: Shortlist, rounds_so_far: int) -> Bargain:
        def aim(candidate: Candidate) -> None:
            with candidate.at_fault():
                negotiation.aim(
                    self._home,
                    candidate,
                    negotiation.wanted(self._task, self._settings, candidate.listing),
                )

        at_once(aim, listed.candidates)
        # A listing that is wholly held meets `must_buy` already, unless a higher ε is asked for.
        lowest = demand_of(self._settings).rungs[0]
        required = (
            index
            for index, candidate in enumerate(listed.candidates)
            if negotiation.is_required(candidate, self._settings) and candidate.in_hand.new(lowest)
        )
        demand = demand_of(self._settings)
        # With those for samples, there are at most half as many rounds again.
        rounds = min(demand.max_rounds, demand.max_rounds * 3 // 2 - rounds_so_far)
        demand = replace(
            demand,
            budget=min(demand.budget - self._owed(), self._home.deals.room()),
            max_rounds=rounds,
            must_buy=frozenset(required),
        )
        bargain = Bargain(
            listed.candidates, listed.gain, demand, self._settings.mechanism, self._home.ledger
        )
        for candidate in listed.candidates:
            if candidate.failed:
                survey.accuse(self._home, candidate)
        return bargain

    @staticmethod
    def _distinct(
        listed: Shortlist, choice: Choice | None, kept: Sequence[int] = ()
    ) -> Choice | None:
        return choice and replace(
            choice, sellers=tuple(sorted(listed.distinct([*kept, *choice.sellers])))
        )

    def _contract(
        self, result: Result, listed: Shortlist, bargain: Bargain, choice: Choice | None
    ) -> Result:
        """Buy the chosen listings, and replace those that fail while a replacement pays."""
        candidates, tried, before = listed.candidates, set[int](), self._owed()
        while choice and (wanted := [candidates[i] for i in choice.sellers if i not in tried]):
            tried.update(choice.sellers)
            result = self._updated(result, **_terms(bargain, choice))
            history.record_start(self._home, self._run, result)
            self._sign(
                listed,
                choice,
                {candidate: bargain.contract(choice, candidate) for candidate in wanted},
            )
            kept = tuple(i for i in choice.sellers if candidates[i].delivery)
            # A sound sample has been paid for, so replacing its seller would pass the quote.
            if all(candidates[i].audit == "passed" for i in choice.sellers):
                break
            epsilon = bargain.rounds[choice.round].offer.epsilon
            prices = sum(bargain.contract(choice, candidates[i]).offer.price for i in kept)
            again = bargain.choose(
                excluded={
                    i
                    for i, candidate in enumerate(candidates)
                    # Sellers that have delivered are not kept waiting for another's operator.
                    if candidate.audit != "passed"
                    or (i in tried and i not in kept)
                    or (kept and i not in kept and candidate.listing.needs_approval)
                },
                kept=Choice(choice.round, kept, listed.gain(kept, epsilon)) if kept else None,
                reserved=self._owed() - before - prices,
            )
            choice = self._distinct(listed, again, kept)
        return result

    def _sign(
        self, listed: Shortlist, choice: Choice, accepted: dict[Candidate, pb.Contract]
    ) -> None:
        exchange = self._exchange
        for candidate, contract in accepted.items():
            candidate.note = ""
            if candidate.listing.commission:
                contract.firm = True
                contract.commission.CopyFrom(self._labels.terms())
        # Or each repeat of a purchase that stopped at its sample would pay for another.
        accepted = {
            candidate: contract
            for candidate, contract in accepted.items()
            if not self._was_sampled(candidate, contract.offer.epsilon)
            or not self._stops(listed, choice, candidate, contract, again=True)
        }
        at_once(
            Interview.keep, {candidate.interview for candidate in accepted if candidate.interview}
        )
        begun = at_once(lambda candidate: exchange.begin(candidate, accepted[candidate]), accepted)
        rests = {
            candidate: rest
            for candidate, rest in zip(accepted, begun, strict=True)
            if rest
            and not (
                rest.contract.firm and self._stops(listed, choice, candidate, accepted[candidate])
            )
        }
        pledged = envelope.digest(history.pledged(self._home, self._run.id).message())
        with self._home.ledger.transaction():
            for candidate, rest in rests.items():
                rest.contract.pledge = pledged if candidate.listing.scopes else b""
                with candidate.at_fault():
                    exchange.propose(candidate, rest)
        signed = [candidate for candidate in rests if candidate.audit == "passed"]
        exchange.await_approval(signed)
        at_once(exchange.acquire, signed)

    def _was_sampled(self, candidate: Candidate, epsilon: float) -> bool:
        """Whether its last deal was a sample that no rest followed, and is still of use as one."""
        if (
            not candidate.held or self._kind.sample_rung(epsilon) < epsilon
        ):  # that one is free again
            return False
        last = self._home.deals.get(candidate.held.holding.deals[-1])
        is_enough = candidate.in_hand.rows[0] <= _MOST_UNSAMPLED * candidate.in_hand.total
        return bool(
            is_enough and last and last.opening.sample and last.contract.HasField("commitment")
        )

    def _stops(
        self,
        listed: Shortlist,
        choice: Choice,
        candidate: Candidate,
        accepted: pb.Contract,
        *,
        again: bool = False,
    ) -> bool:
        """Whether the gain that its sample shows, carried to the whole, is under its price."""
        if not ((candidate.deals or again) and candidate.held) or negotiation.is_required(
            candidate, self._settings
        ):
            return False
        if candidate.verdict == "useless":
            return True
        epsilon, price = accepted.offer.epsilon, accepted.offer.price
        # A preview vouches for nothing if the sample has nearly contradicted it.
        # The checks of an earlier purchase's sample are not kept, so that one is always doubted.
        is_doubted = again or any(check.is_doubtful for check in candidate.checks)
        reviewed = (
            self._task.review(None, candidate.held.holding) if is_doubted else candidate.measurement
        )
        shown = self._task.shown_gain(reviewed, candidate.held.holding, epsilon)
        index = listed.candidates.index(candidate)
        if is_doubted and shown < _LEAST_OF_PREVIEW * (promised := listed.alone(index, epsilon)):
            candidate.note = (
                f"its sample shows a gain of {shown:.1%}, where its preview promised "
                f"{promised:.1%}; `must_buy` buys the rest regardless"
            )
            return True
        gain = max(listed.part_of(index, choice.sellers, epsilon, shown), 0)
        worth = math.floor(gain * demand_of(self._settings).value)
        if worth < price:
            candidate.note = (
                f"by its sample, it would remove {gain:.1%} of the loss, which is worth "
                f"{money.to_major(worth):,.2f} and costs {money.to_major(price):,.2f}; "
                "`must_buy` buys the rest regardless"
            )
        return worth < price

    def _owed(self) -> int:
        """The most that this run's deals can come to, as they stand."""
        return sum(deal.owed for deal in history.deals_of(self._home, self._run.id))

    def _month_left(self) -> float | None:
        """What is left of `monthly_budget`, if that is less than this run could still spend."""
        room = self._home.deals.room()
        is_less = room < demand_of(self._settings).budget - self._owed()
        return money.to_major(room) if is_less else None

    def _most_worth(self, listed: Shortlist) -> float:
        """What all that is on offer could be worth, in major units."""
        if any(
            negotiation.is_required(candidate, self._settings) for candidate in listed.candidates
        ):
            return math.inf
        demand, everyone = demand_of(self._settings), tuple(range(len(listed.candidates)))
        return money.to_major(demand.value) * listed.gain(everyone, demand.rungs[-1])

    def _used(self) -> dict[Candidate, Held]:
        """What the model reads: the holdings, and the deliveries that wait for their pay."""
        used = {
            candidate: candidate.held
            for candidate in negotiation.in_use(self._home, self._candidates)
            if candidate.held
        }
        for candidate in self._candidates:
            if candidate.delivery:
                had = candidate.held.holding if candidate.held else Holding(candidate.card.id, [])
                grown = [*had.deliveries, candidate.delivery], [*had.deals, candidate.deal.id]
                used[candidate] = Held(Holding(had.seller, *grown))
        return {candidate: used[candidate] for candidate in self._candidates if candidate in used}

    def _train(self, used: dict[Candidate, Held]) -> Training:
        training = self._task.train(
            {candidate.name: held.holding for candidate, held in used.items()}
        )
        with writing(self._run.folder):
            self._run.model_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        training.save(self._run.model_folder)
        return training

    def _conclude(self, so_far: Result, *, with_bonus: bool = True) -> Result:
        used = self._used()
        training = self._train(used)
        shapley = bonus.shapley_values(
            training, {candidate.name: candidate.card.id for candidate in used}
        )
        figures = {name: {"shapley": v, "shapley_error": e} for name, (v, e) in shapley.items()}
        sellers = [seller.model_copy(update=figures.get(seller.name)) for seller in so_far.sellers]
        so_far = so_far.model_copy(update={"sellers": sellers})
        waiting = [candidate for candidate in used if candidate.delivery]
        claim = None
        if waiting and with_bonus:
            claim = bonus.claim(self._home, self._run, self._task, training, used, shapley)
        with self._home.ledger.transaction():
            owed = bonus.settlements(self._home, self._run, claim) if claim else {}
            for candidate in waiting:
                self._exchange.pay(candidate, owed.get(candidate))
            deals = history.deals_of(self._home, self._run.id)
            bought = [
                d.contract.offer for d in deals if d.state is State.SETTLED and not d.opening.sample
            ]
            result = self._updated(
                so_far,
                stage="fit" if so_far.stage == "fit" else "purchase",
                purchase=self._run.id,
                loss=training.loss,
                epsilon=bought[-1].epsilon if bought else None,
                price=(so_far.price or money.to_major(bought[-1].price)) if bought else None,
                **history.money_of(deals),
            )
            read = {candidate.name: list(held.holding.deals) for candidate, held in used.items()}
            history.record_end(self._home, self._run, result, read)
        at_once(
            self._exchange.close,
            [
                candidate
                for candidate in self._candidates
                if candidate.interview and candidate.deals
            ],
        )
        return result

    def _result(self, stage: Stage, listed: Shortlist | None = None) -> Result:
        settings = self._settings
        ranks = {
            candidate: rank for rank, candidate in enumerate(listed.ranked if listed else (), 1)
        }
        sellers = [
            candidate.result().model_copy(
                update={
                    "rank": ranks.get(candidate),
                    "predicted_gain": listed.predicted.get(candidate) if listed else None,
                    "reused": self._reused(candidate),
                }
            )
            for candidate in self._candidates
        ]
        may_commission = any(
            candidate.listing.commission and candidate.listing.for_sale
            for candidate in self._candidates
        )
        return Result(
            stage=stage,
            kind=self._kind.name,
            target=self._run.target,
            reading=self._task.summary() | (self._labels.summary() if may_commission else {}),
            bonus_rate=settings.bonus,
            value=settings.value,
            budget=settings.budget,
            sellers=sellers,
            similarity=listed.similarity if listed else Similarity(names=[], matrix=[]),
        )

    def _reused(self, candidate: Candidate) -> int:
        """The usable records that were held before this run."""
        if not candidate.held:
            return 0
        had = candidate.held.count(
            self._task.wanted(candidate.listing), without={d.id for d in candidate.deals}
        )
        return had.total - had.rows[0]

    def _updated(self, result: Result, **changes: Any) -> Result:
        candidates = {
            candidate.name: candidate for candidate in self._candidates if candidate.listing.name
        }
        sellers = [
            candidates[s.name].result(s) if s.name in candidates else s for s in result.sellers
        ]
        return result.model_copy(update={**changes, "sellers": sellers})


def _terms(bargain: Bargain, choice: Choice | None) -> dict[str, float]:
    offer = bargain.rounds[choice.round].offer if choice else None
    return {"epsilon": offer.epsilon, "price": money.to_major(offer.price)} if offer else {}
