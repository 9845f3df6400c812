"""Keeping a stored keyed model supplied with its listings' editions of changes.

Each is one firm deal, at the rung that the model was trained on. Nothing is surveyed or trained.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from peer import kinds
from peer.base import money
from peer.base.errors import InputError, PeerError
from peer.base.types import Table
from peer.home import membership
from peer.home.events import Purchased
from peer.home.home import Home
from peer.learner import commands, held, history, negotiation, recovery
from peer.learner.candidate import Candidate
from peer.learner.deal import Evidence, Interview
from peer.learner.exchange import Exchange
from peer.learner.history import Run
from peer.live.receiver import relisted
from peer.live.resupply import Gap, Supplier, SupplyError, Update, agreed_rate, spelt
from peer.protocol import envelope, offers
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb


def update(
    home: Home,
    run: Run,
    predict: Callable[[], Table],
    budget: float | None = None,
    without: Sequence[str] = (),
) -> Update:
    """With no `budget`, it pays the rates last agreed and no more."""
    membership.refresh(home)
    read = Purchased.read(home.ledger, subject=run.id)[-1].trained_on or {}
    supplies = [_Supply(home, run, name, deals) for name, deals in read.items()]
    if not (supplies := [each for each in supplies if each.has_changes]):
        raise InputError(
            f'purchase {run.id} reads no listing with release = "changes"; `peer buy` looks for '
            "new editions of others"
        )
    dropped = {home.trust.find(name).id for name in without}
    gaps, notes, left = [], [], None if budget is None else money.to_minor(budget)
    with commands.alone(home):
        recovery.after_restore(home)
        for supply in supplies:
            try:
                supply.fetch(left, may_sign=supply.seller not in dropped)
                if supply.signed:
                    notes.append(f"Bought {supply.name}'s changes for {spelt(supply.signed)}.")
            except PeerError as error:
                fault = SupplyError.of(error)
                gaps.append(Gap(supply.name, fault.cause, str(fault)))
            left = None if left is None else left - supply.signed
    return Update(predict(), run.model_name, gaps, notes)


class _Supply:
    """One listing of a model. `read` are the deals that it was trained on."""

    def __init__(self, home: Home, run: Run, name: str, read: Sequence[str]) -> None:
        self._home, self._run, self.name = home, run, name
        trained = [deal for deal in map(home.deals.get, read) if deal]
        self.seller, last = trained[-1].peer, trained[-1].contract.offer
        self._listing, self._rung = last.listing, offers.from_wire(last).epsilon
        self._known = max(deal.contract.offer.scope.published for deal in trained)
        self.signed = 0  # the price of a new contract, which is a debt even if no delivery comes
        self._held = held.of(home, self.seller, last.listing)
        self.has_changes = bool(
            self._held and self._held.kind.has_changes(self._held.holding.listing)
        )

    def fetch(self, budget: int | None, *, may_sign: bool) -> None:
        assert self._held is not None
        home, run = self._home, self._run
        card, evidence = home.trust.find(self.seller), Evidence(home, run.folder)
        exchange = Exchange(home, kinds.named(run.settings.kind_name), None, evidence, "")
        with closing(home.dial(card, run.settings.timeout)) as link:
            candidate = Candidate(self.name, card, Interview(link, evidence), held=self._held)
            candidate.listing = relisted(link, self._held.holding.listing)
            for deal in home.deals.outstanding("learner"):
                is_ours = (deal.peer, deal.contract.offer.listing) == (card.id, self._listing)
                if is_ours and deal.contract.firm and not (deal.purchase or deal.is_closed):
                    candidate.deals.append(deal)
                    _finish(exchange, candidate)
            negotiation.aim(home, candidate, Spans.of([(self._known, candidate.listing.rows)]))
            if may_sign and candidate.in_hand.new(self._rung):
                accepted = self._accepted(candidate, budget)
                pledged = envelope.digest(history.pledged(home, run.id).message())
                exchange.propose_firm(candidate, accepted, pledged)
                self.signed = accepted.offer.price
                _finish(exchange, candidate)

    def _accepted(self, candidate: Candidate, budget: int | None) -> pb.Contract:
        home, subject = self._home, candidate.subject.offer
        rate = replace(agreed_rate(home, self.seller, self._listing), epsilon=self._rung)
        supplier = Supplier(home, self._run.settings, candidate.link, candidate.listing, rate)
        price = rate.cost(candidate.count.new(self._rung))
        most = price + 1 if budget is None else budget
        if price > most:
            raise SupplyError("budget", f"its changes cost {spelt(price)}; raise `budget`")
        if contract := supplier.offer(subject, price) or supplier.bargain(subject, price, most):
            return contract
        supplier.check_cap(subject, most / subject.rows / self._rung)
        raise SupplyError(
            "price",
            f"its price has risen to over {spelt(most)} for its changes; a higher `--budget` "
            "bargains with it",
        )


def _finish(exchange: Exchange, candidate: Candidate) -> None:
    exchange.finish(candidate)
    if candidate.audit != "passed":
        raise SupplyError("refused" if candidate.failed else "unreachable", candidate.note)
