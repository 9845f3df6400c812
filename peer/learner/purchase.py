"""One run of the market, from survey to settlement.

Invariants:
- a contract is in the ledger before it is sent, and its price is held against the budget until the
  deal is settled, disputed or lapsed;
- every amount of a purchase is recorded in one transaction, with its result, before any is sent;
- so a run that is cut short can be taken up from the ledger and its stored messages.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from peer.base import money, progress
from peer.base.errors import InputError
from peer.base.files import writing
from peer.game.negotiation.terms import Choice
from peer.game.pay import apportion, split_pay
from peer.home.deals import Deal
from peer.home.home import Home
from peer.kinds.buying import Training
from peer.learner import history, kinds, survey
from peer.learner.evidence import Evidence, Interview
from peer.learner.history import Run
from peer.learner.lot import Lot, at_once
from peer.learner.lot_steps import LotSteps
from peer.learner.negotiation import Bargain, demand_of
from peer.learner.results import Loss, Result
from peer.learner.survey import Shortlist
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb


def _loss(training: Training) -> Loss:
    return Loss(alone=training.loss_alone, market=training.loss_market, metric=training.metric)


class Purchase:
    def __init__(self, home: Home, run: Run) -> None:
        self._home = home
        self._run = run
        self._settings = run.settings
        self._task = kinds.task(run.settings, run.seed)
        self._evidence = Evidence(home, run.folder)
        self._steps = LotSteps(home, self._task, self._evidence)
        self._links = ExitStack()
        self._lots: list[Lot] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._links.close()

    def survey(self) -> Result:
        sellers = survey.sellers_to_ask(self._home, self._settings)
        self._lots = survey.measure_all(
            self._home,
            self._task,
            [self._interview(card) for card in sellers],
            include_failed=self._settings.include_failed,
        )
        self._shortlist = Shortlist(self._task, self._lots, self._settings.accept_terms)
        return Result(
            stage="survey",
            kind="rows" if self._settings.holds_rows else "columns",
            target=None if self._settings.target is None else str(self._settings.target),
            bonus_rate=self._settings.bonus,
            value=self._settings.value,
            budget=self._settings.budget,
            sellers=[lot.result() for lot in self._lots],
            similarity=self._shortlist.similarity,
        )

    def buy(self, *, dry_run: bool) -> Result:
        surveyed = self.survey()
        bargain = Bargain(self._shortlist, self._settings)
        for lot in self._shortlist.lots:
            if lot.failed:
                survey.accuse(self._home, lot)
        choice = bargain.choose()
        offer = bargain.rounds[choice.round].offer if choice else None
        result = self._updated(
            surveyed,
            stage="dry run",
            rounds=len(bargain.rounds),
            negotiation=bargain.results(),
            plan=bargain.plan(choice) if choice else None,
            epsilon=offer.epsilon if offer else None,
            price=money.to_major(offer.price) if offer else None,
        )
        if dry_run:
            return result
        history.record_start(self._home, self._run, result)
        with progress.bar("Buying"):
            self._contract(bargain, choice)
            return self._conclude(result)

    def resume(self, so_far: Result, deals: Sequence[Deal], *, give_up: bool) -> Result:
        """Finish a run that was cut short. It signs no new contract."""
        self._recall(so_far, deals)
        # Deals on an earlier offer were given up for lost, and are settled as latecomers.
        final = offers.from_wire(deals[-1].contract.offer)
        current = [
            lot
            for lot in self._lots
            if lot.deal and offers.from_wire(lot.deal.contract.offer) == final
        ]
        if not give_up:
            self._steps.await_approval(current)
        at_once(self._steps.acquire, current)
        return self._conclude(so_far)

    def settle_late(self, so_far: Result, deal: Deal) -> None:
        """Take a delivery that came after training. If sound, it earns its price and is used."""
        paid = [other for other in self._deals() if other.state is State.SETTLED]
        lots = self._recall(so_far, [deal, *paid])
        late = next((lot for lot in lots if lot.deal is deal), None)
        if late is None or late.audit != "passed":
            raise InputError(
                f"the delivery cannot be checked, as {self._settings.data} or the measurements in "
                f"{self._run.folder} have changed; restore them"
            )
        self._steps.acquire(late)
        if late.delivery is None:
            return
        for lot in lots:
            if lot is not late and lot.audit == "passed":
                with lot.at_fault():
                    self._steps.inspect(lot)
        loss, offer = so_far.loss, deal.contract.offer
        # A model that cannot be rebuilt whole is better left as it is.
        if sum(lot.delivery is not None for lot in lots) == len(paid) + 1:
            loss = _loss(self._train(lots))
        self._lots = [late]
        spent = sum(other.owed for other in paid) + offer.price
        with self._home.ledger.transaction():
            self._steps.owe(late, offer.price)
            result = self._updated(
                so_far,
                stage="purchase",
                purchase=self._run.id,
                loss=loss,
                spent=money.to_major(spent),
                reserved=money.to_major(sum(other.owed for other in self._deals()) - spent),
                epsilon=so_far.epsilon or offer.epsilon,
                price=so_far.price or money.to_major(offer.price),
            )
            history.record_end(self._home, self._run, result)

    def _interview(self, card: Card) -> Interview:
        link = Link(self._home.identity, card, self._settings.timeout)
        return Interview(self._links.enter_context(closing(link)), self._evidence)

    def _recall(self, so_far: Result, deals: Sequence[Deal]) -> list[Lot]:
        """Rebuild the lots of these deals from the stored answers."""
        by_listing = {(deal.peer, deal.contract.offer.listing): deal for deal in deals}
        earlier = {(seller.id, seller.listing): seller for seller in so_far.sellers}
        sellers = {deal.peer for deal in deals}
        cards = [card for card in self._home.trust.cards() if card.id in sellers]
        interviews = [self._interview(card) for card in cards]
        for lots in at_once(lambda asked: survey.measure_seller(self._task, asked), interviews):
            for lot in lots:
                key = (lot.card.id, lot.listing.name)
                deal = by_listing.get(key)
                # If the answers were lost, fresh ones may show a listing that has since changed.
                shown = lot.listing.rows, lot.listing.edition
                if deal and (deal.contract.offer.rows, deal.contract.offer.edition) == shown:
                    lot.deal, lot.name = deal, earlier[key].name
                    lot.rank, lot.predicted_gain = earlier[key].rank, earlier[key].predicted_gain
                    self._lots.append(lot)
        return self._lots

    def _contract(self, bargain: Bargain, choice: Choice | None) -> None:
        """Buy the chosen listings, and replace those that fail while a replacement pays."""
        lots = self._shortlist.lots
        while choice and (wanted := [lots[i] for i in choice.sellers if lots[i].deal is None]):
            at_once(Interview.keep, {lot.interview for lot in wanted})
            with self._home.ledger.transaction():
                for lot in wanted:
                    contract = bargain.contract(choice, lot)
                    self._steps.propose(lot, contract, self._run.id)
            self._steps.await_approval(wanted)
            at_once(self._steps.acquire, wanted)
            kept = tuple(i for i in choice.sellers if lots[i].delivery is not None)
            if kept == choice.sellers:
                return
            epsilon = bargain.rounds[choice.round].offer.epsilon
            choice = bargain.choose(
                excluded={
                    i
                    for i, lot in enumerate(lots)
                    # Sellers that have delivered are not kept waiting for another's operator.
                    if lot.audit != "passed"
                    or (kept and i not in kept and lot.listing.needs_approval)
                },
                kept=Choice(choice.round, kept, self._shortlist.gain(kept, epsilon))
                if kept
                else None,
                reserved=self._reserved(),
            )

    def _deals(self) -> list[Deal]:
        return history.deals_of(self._home, self._run.id)

    def _reserved(self) -> int:
        """Money held for contracts that brought no data, but that their sellers may yet fulfil."""
        trained = {lot.deal.id for lot in self._lots if lot.deal and lot.delivery is not None}
        return sum(deal.owed for deal in self._deals() if deal.id not in trained)

    def _train(self, bought: Sequence[Lot]) -> Training:
        training = self._task.train({lot.name: lot.delivery for lot in bought})
        with writing(self._run.folder):
            self._run.model_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        training.save(self._run.model_folder)
        return training

    def _conclude(self, so_far: Result) -> Result:
        bought = [lot for lot in self._lots if lot.delivery is not None]
        training = self._train(bought)
        loss = _loss(training)
        terms = bought[0].deal.contract.offer if bought and bought[0].deal else None
        reserved = self._reserved()
        amounts = self._divide(bought, training, terms, loss.gain, reserved) if terms else {}
        with self._home.ledger.transaction():
            for lot, amount in amounts.items():
                self._steps.owe(lot, amount)
            result = self._updated(
                so_far,
                stage="purchase",
                purchase=self._run.id,
                loss=loss,
                spent=money.to_major(sum(amounts.values())),
                reserved=money.to_major(reserved),
                epsilon=terms.epsilon if terms else None,
                price=money.to_major(terms.price) if terms else None,
            )
            history.record_end(self._home, self._run, result)
        at_once(self._steps.close, self._lots)
        return result

    def _divide(
        self, bought: list[Lot], training: Training, terms: pb.PriceOffer, gain: float, held: int
    ) -> dict[Lot, int]:
        """Each lot's pay. The players are sellers, whose listings then share alike."""
        players: dict[str, list[Lot]] = {}
        for lot in bought:
            players.setdefault(lot.card.id, []).append(lot)
        values, errors = training.shapley([[lot.name for lot in own] for own in players.values()])
        totals = split_pay(
            offers.from_wire(terms),
            values,
            [len(own) for own in players.values()],
            gain,
            demand_of(self._settings),
            self._settings.mechanism,
            held,
        )
        amounts = {}
        for own, value, error, total in zip(players.values(), values, errors, totals, strict=True):
            for lot, amount in zip(own, apportion(total, [1] * len(own)), strict=True):
                lot.shapley, lot.shapley_error = value / len(own), error / len(own)
                amounts[lot] = amount
        return amounts

    def _updated(self, result: Result, **changes: Any) -> Result:
        fresh = {lot.name: lot.result() for lot in self._lots}
        sellers = [fresh.get(seller.name, seller) for seller in result.sellers]
        return result.model_copy(update={**changes, "sellers": sellers})
