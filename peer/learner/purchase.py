"""One run of the market, from survey to settlement.

Invariants:
- a contract is in the ledger before it is sent, and its price is held against the budget until the
  deal is settled, disputed or lapsed;
- the contracts that follow the samples are recorded together, as are their amounts and the result;
- so a run that is cut short can be taken up from the ledger and its stored messages.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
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
from peer.learner.candidate import Candidate, at_once, each_found
from peer.learner.deal import Evidence, Interview
from peer.learner.exchange import Exchange
from peer.learner.held import Held
from peer.learner.history import Run
from peer.learner.labels import LabelBook
from peer.learner.negotiation import Bargain, Shortlist, demand_of
from peer.learner.results import Result, Similarity, Stage
from peer.learner.sampling import Sampler
from peer.protocol import envelope
from peer.protocol.cards import Card
from peer.protocol.scopes import Scope
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.models.loss import Backtest

log = logging.getLogger("peer")


class Purchase:
    def __init__(self, home: Home, run: Run, data: Path | None = None) -> None:
        """`data` stands in for the run's file."""
        self._home, self._run, self._settings = home, run, run.settings
        self._kind = kinds.named(run.settings.kind_name)
        self._unsettled = self._kind.unsettled(home)
        reading = run.settings.model_copy(update={"data": data or run.settings.data})
        self._task = self._kind.task(reading, run.seed)
        self._evidence = Evidence(home, run.folder)
        self._exchange = Exchange(home, self._kind, self._task, self._evidence, run.id)
        self._labels = LabelBook(home, self._task, run.settings)
        self._links = ExitStack()
        self._candidates: list[Candidate] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._links.close()

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._home, self._task, self._settings, self._exchange)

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
        return self._task.backtest(self._readable(self._used()), origins)

    def buy(self, *, dry_run: bool) -> Result:
        """It may go on with a run that was cut short when it had bought only samples."""
        self._measure()
        sampler = self._sampler
        if not dry_run:
            history.record_start(self._home, self._run, self._result("purchase"))
            sampler.explore(self._candidates, self._owed())
        listed = self._shortlist()
        unspent, room = demand_of(self._settings).budget - self._owed(), self._home.deals.room()
        bargain = self._negotiate(listed, min(unspent, room))
        if not dry_run:  # which would change the purchase that it quotes
            bargain.remember(self._home.ledger)
        choice = _distinct(listed, bargain.choose())
        is_stuck = bargain.has_anything_new and not choice
        if is_stuck and room < unspent and room < self._worth(listed):
            raise BudgetError(
                f"nothing could be bought for the {money.to_major(room):,.2f} that is left of "
                "`monthly_budget`; raise it, or wait for the next month"
            )
        for index, candidate in enumerate(listed.candidates):
            if not (candidate.note or (choice and index in choice.sellers)):
                candidate.note = bargain.why_not(index, choice)
        result = self._updated(
            self._result("dry run" if dry_run else "purchase", listed),
            rounds=sampler.rounds + len(bargain.rounds),
            negotiation=bargain.results(),
            plan=choice and bargain.plan(choice),
            month_left=money.to_major(room) if room < unspent else None,
            samples_at_most=money.to_major(sampler.most_for(self._candidates)) if dry_run else 0,
            **_terms(bargain, choice),
        )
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
            self._exchange.await_approval([each for each in candidates if each.deal.is_open])
        at_once(self._exchange.acquire, candidates)
        return self._conclude(so_far)

    def settle_late(self, so_far: Result, deal: Deal) -> None:
        """Take a delivery that came after training. If sound, it earns its price and is used."""
        candidates = self._recall(so_far, history.deals_of(self._home, self._run.id))
        late = next((each for each in candidates if each.is_sold_by(deal)), None)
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
            candidate.deals = list(filter(candidate.is_sold_by, deals))

    def _recall(self, so_far: Result, deals: Sequence[Deal]) -> list[Candidate]:
        """Rebuild the candidates of these deals from the stored answers."""
        sellers = {deal.peer for deal in deals}
        cards = [card for card in self._home.trust.cards() if card.id in sellers]
        interviews = [self._interview(card, recalls=True) for card in cards]
        found = at_once(
            lambda asked: survey.measure_seller(self._task, asked, self._settings.accept_terms),
            interviews,
        )
        self._adopt([each for of_seller in found for each in of_seller], deals)
        earlier = {(seller.id, seller.listing): seller for seller in so_far.sellers}
        recalled = []
        for candidate in self._candidates:
            if was := earlier.get((candidate.card.id, candidate.listing.name)):
                candidate.name = was.name
                candidate.note = candidate.note if candidate.deals else was.note
            if candidate.deals and candidate.interview:
                # If the answers were lost, fresh ones may show a listing that has since changed.
                offer, listing = candidate.deal.contract.offer, candidate.listing
                if (Scope.of(offer).published, offer.edition) == (listing.rows, listing.edition):
                    recalled.append(candidate)
        return recalled

    def _shortlist(self) -> Shortlist:
        used = negotiation.in_use(self._home, self._candidates)
        return Shortlist(self._task, self._candidates, self._settings, used)

    def _negotiate(self, listed: Shortlist, budget: int) -> Bargain:
        home, settings, demand = self._home, self._settings, demand_of(self._settings)

        def aim(candidate: Candidate) -> None:
            with candidate.at_fault():
                wanted = negotiation.wanted(self._task, settings, candidate.listing)
                negotiation.aim(home, candidate, wanted)

        at_once(aim, listed.candidates)
        # A listing that is wholly held meets `must_buy` already, unless a higher ε is asked for.
        required = frozenset(
            index
            for index, each in enumerate(listed.candidates)
            if negotiation.is_required(each, settings) and each.in_hand.new(demand.rungs[0])
        )
        # With those for samples, there are at most half as many rounds again.
        rounds = min(demand.max_rounds, demand.max_rounds * 3 // 2 - self._sampler.rounds)
        demand = replace(demand, budget=budget, max_rounds=rounds, must_buy=required)
        bargain = Bargain(listed.candidates, listed.gain, demand, settings.mechanism, home.ledger)
        for candidate in listed.candidates:
            if candidate.failed:
                candidate.accuse(home)
        return bargain

    def _worth(self, listed: Shortlist) -> float:
        """The most that all which is on offer could be worth."""
        if any(negotiation.is_required(each, self._settings) for each in listed.candidates):
            return math.inf
        demand, everyone = demand_of(self._settings), tuple(range(len(listed.candidates)))
        return demand.value * listed.gain(everyone, demand.rungs[-1])

    def _contract(
        self, result: Result, listed: Shortlist, bargain: Bargain, choice: Choice | None
    ) -> Result:
        """Buy the chosen listings, and replace those that fail while a replacement pays."""
        candidates, tried, before = listed.candidates, set[int](), self._owed()
        while choice and (untried := [i for i in choice.sellers if i not in tried]):
            tried.update(untried)
            result = self._updated(result, **_terms(bargain, choice))
            history.record_start(self._home, self._run, result)
            self._sign(listed, choice, bargain.contracts(choice, untried))
            # A sound sample has been paid for, so replacing its seller would pass the quote.
            if all(candidates[i].audit == "passed" for i in choice.sellers):
                break
            kept = tuple(i for i in choice.sellers if candidates[i].delivery)
            prices = sum(each.offer.price for each in bargain.contracts(choice, kept).values())
            again = bargain.choose(
                excluded={
                    i
                    for i, each in enumerate(candidates)
                    # Sellers that have delivered are not kept waiting for another's operator.
                    if each.audit != "passed"
                    or (i not in kept and (i in tried or (kept and each.listing.needs_approval)))
                },
                kept=replace(choice, sellers=kept),
                reserved=self._owed() - before - prices,
            )
            choice = _distinct(listed, again, kept)
        return result

    def _sign(
        self, listed: Shortlist, choice: Choice, accepted: dict[Candidate, pb.Contract]
    ) -> None:
        """Buy each one's sample, then sign for the rests that pay, and fetch them."""
        exchange, stops = self._exchange, partial(self._sampler.stops, listed, choice)
        wanted = []
        for candidate, contract in accepted.items():
            candidate.note, offer = "", contract.offer
            if candidate.listing.commission:
                contract.firm = True
                contract.commission.CopyFrom(self._labels.terms())
            # Or each repeat of a purchase that stopped at its sample would pay for another.
            was_sampled = self._sampler.was_sampled(candidate, offer.epsilon)
            if not (was_sampled and stops(candidate, offer, is_earlier=True)):
                wanted.append(candidate)
        at_once(Interview.keep, {each.interview for each in wanted if each.interview})
        begun = each_found(lambda each: exchange.begin(each, accepted[each]), wanted)
        rests = {
            each: rest
            for each, rest in begun.items()
            if not (rest.contract.firm and each.deals and stops(each, accepted[each].offer))
        }
        pledged = envelope.digest(history.pledged(self._home, self._run.id).message())
        with self._home.ledger.transaction():
            for candidate, rest in rests.items():
                rest.contract.pledge = pledged if candidate.listing.scopes else b""
                with candidate.at_fault():
                    exchange.propose(candidate, rest)
        signed = [each for each in rests if each.audit == "passed"]
        exchange.await_approval(signed)
        at_once(exchange.acquire, signed)

    def _owed(self) -> int:
        """The most that this run's deals can come to, as they stand."""
        return sum(deal.owed for deal in history.deals_of(self._home, self._run.id))

    def _used(self) -> dict[Candidate, Held]:
        """What the model reads: the holdings, and the deliveries that wait for their pay."""
        in_use, used = negotiation.in_use(self._home, self._candidates), {}
        for candidate in self._candidates:
            if candidate.delivery:
                come = Holding(candidate.card.id, [candidate.delivery], [candidate.deal.id])
                used[candidate] = Held(candidate.held.holding + come if candidate.held else come)
            elif candidate.held and candidate in in_use:
                used[candidate] = candidate.held
        return used

    def _readable(self, used: dict[Candidate, Held]) -> dict[str, Holding]:
        # An auditor must get all that a bonus was reckoned on, and an open contract has no receipt.
        is_audited = self._settings.bonus and any(each.delivery for each in used)
        found = {each.name: held.holding for each, held in used.items()}
        for each in used:
            if open_rows := self._unsettled.get((each.card.id, each.listing.name)):
                if is_audited:
                    log.warning(
                        "with a bonus, the model is trained without the rows of %s's open period; "
                        "run `peer fit` to add them",
                        each.name,
                    )
                else:
                    found[each.name] += open_rows
        return found

    def _conclude(self, so_far: Result, *, with_bonus: bool = True) -> Result:
        used = self._used()
        training = self._task.train(self._readable(used))
        with writing(self._run.folder):
            self._run.model_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        training.save(self._run.model_folder)
        shapley = bonus.shapley_values(training, {each.name: each.card.id for each in used})
        figures = {name: {"shapley": v, "shapley_error": e} for name, (v, e) in shapley.items()}
        sellers = [seller.model_copy(update=figures.get(seller.name)) for seller in so_far.sellers]
        so_far = so_far.model_copy(update={"sellers": sellers})
        waiting = [each for each in used if each.delivery]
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
            read = {each.name: list(held.holding.deals) for each, held in used.items()}
            history.record_end(self._home, self._run, result, read)
        at_once(
            self._exchange.close,
            [each for each in self._candidates if each.interview and each.deals],
        )
        return result

    def _result(self, stage: Stage, listed: Shortlist | None = None) -> Result:
        settings = self._settings
        ranks = {each: rank for rank, each in enumerate(listed.ranked if listed else (), 1)}
        sellers = []
        for candidate in self._candidates:
            seller = candidate.result()
            known = {"rank": ranks.get(candidate), "reused": self._reused(candidate)}
            predicted = listed.predicted.get(candidate) if listed else None
            sellers.append(seller.model_copy(update=known | {"predicted_gain": predicted}))
        may_commission = any(
            each.listing.commission and each.listing.for_sale for each in self._candidates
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
        usable, own = self._task.wanted(candidate.listing), {deal.id for deal in candidate.deals}
        held = candidate.held
        if open_rows := self._unsettled.get((candidate.card.id, candidate.listing.name)):
            held = Held(held.holding + open_rows)
        had = held.count(usable, without=own)
        return had.total - had.rows[0]

    def _updated(self, result: Result, **changes: Any) -> Result:
        candidates = {each.name: each for each in self._candidates if each.listing.name}
        sellers = [
            candidates[s.name].result(s) if s.name in candidates else s for s in result.sellers
        ]
        return result.model_copy(update={**changes, "sellers": sellers})


def _distinct(listed: Shortlist, choice: Choice | None, kept: Sequence[int] = ()) -> Choice | None:
    """Without the copies of a draw that is chosen or kept."""
    return choice and replace(
        choice, sellers=tuple(sorted(listed.distinct([*kept, *choice.sellers])))
    )


def _terms(bargain: Bargain, choice: Choice | None) -> dict[str, float]:
    offer = bargain.rounds[choice.round].offer if choice else None
    return {"epsilon": offer.epsilon, "price": money.to_major(offer.price)} if offer else {}
