"""Keeping a stored keyed model supplied with its listings' editions of changes.

Each is one firm deal, at the rung that the model was trained on. Nothing is surveyed or trained.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from peer import kinds
from peer.base import money
from peer.base.errors import InputError, PeerError
from peer.base.types import Table
from peer.game.offers import Offer
from peer.home import membership
from peer.home.events import Purchased
from peer.home.home import Home
from peer.learner import commands, held, history, negotiation, recovery, survey
from peer.learner.candidate import Candidate
from peer.learner.evidence import Evidence, Interview
from peer.learner.exchange import Exchange
from peer.learner.history import Run
from peer.learner.negotiation import Bargain, ask, demand_of
from peer.live.resupply import SupplyError
from peer.live.subscription import Gap, Update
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
                paid = supply.fetch(left, may_sign=supply.seller not in dropped)
                left = None if left is None else left - paid
                notes += [f"Bought {supply.name}'s changes for {money.to_major(paid):,.2f}."] * (
                    paid > 0
                )
            except PeerError as error:
                fault = SupplyError.of(error)
                gaps.append(Gap(supply.name, fault.cause, str(fault)))
    return Update(predict(), run.model_name, gaps, notes)


class _Supply:
    """One listing of a model. `read` are the deals that it was trained on."""

    def __init__(self, home: Home, run: Run, name: str, read: Sequence[str]) -> None:
        self._home, self._run, self.name = home, run, name
        trained = [deal for deal in map(home.deals.get, read) if deal]
        self.seller, last = trained[-1].peer, trained[-1].contract.offer
        self._listing, self._rung = last.listing, offers.from_wire(last).epsilon
        self._known = max(deal.contract.offer.scope.published for deal in trained)
        self._held = held.of(home, self.seller, last.listing)
        self.has_changes = bool(
            self._held and self._held.kind.has_changes(self._held.holding.listing)
        )

    def fetch(self, budget: int | None, *, may_sign: bool) -> int:
        """Return the price of what is newly signed for."""
        home, run = self._home, self._run
        card, evidence = home.trust.find(self.seller), Evidence(home, run.folder)
        exchange = Exchange(home, kinds.named(run.settings.kind_name), None, evidence, "")
        with closing(home.dial(card, run.settings.timeout)) as link:
            candidate = Candidate(self.name, card, Interview(link, evidence), held=self._held)
            candidate.listing = self._relisted(candidate)
            for deal in home.deals.outstanding("learner"):
                is_ours = (deal.peer, deal.contract.offer.listing) == (card.id, self._listing)
                if is_ours and deal.contract.firm and not (deal.purchase or deal.is_closed):
                    candidate.deals.append(deal)
                    exchange.finish(candidate)
            negotiation.aim(home, candidate, Spans.of([(self._known, candidate.listing.rows)]))
            if not (may_sign and candidate.in_hand.new(self._rung)):
                return 0
            accepted = self._accepted(candidate, budget)
            pledged = envelope.digest(history.pledged(home, run.id).message())
            exchange.propose_firm(candidate, accepted, pledged)
            exchange.finish(candidate)
        if candidate.audit != "passed":
            raise SupplyError("refused" if candidate.failed else "unreachable", candidate.note)
        return accepted.offer.price

    def _relisted(self, candidate: Candidate) -> pb.Listing:
        assert self._held is not None
        catalog = candidate.link.call(
            "Describe", pb.CatalogRequest(samples=True), pb.Catalog
        ).reply.body
        had, kind = self._held.holding.listing, self._held.kind
        for listing in survey.checked_listings(catalog):
            if listing.name == had.name and kind.draw_of(listing) == kind.draw_of(had):
                accepted = [*self._run.settings.accept_terms, offers.terms_digest(had.terms).hex()]
                if why := survey.unaccepted_terms(listing, accepted):
                    raise SupplyError("terms", why)
                if listing.currency != self._home.settings.currency:
                    raise SupplyError("terms", "it now sells in another currency")
                return listing
        raise SupplyError("withdrawn", "it has withdrawn the listing, or no longer shows it to you")

    def _accepted(self, candidate: Candidate, budget: int | None) -> pb.Contract:
        settings, price = (
            self._run.settings,
            math.ceil(self._rate() * candidate.count.new(self._rung)),
        )
        if budget is not None and price > budget:
            raise SupplyError(
                "budget", f"its changes cost {money.to_major(price):,.2f}; raise `budget`"
            )
        # A price that was rounded down in the purchase may fall short by one unit.
        for tried in (price, price + 1)[: 1 + (price != budget)]:
            if contract := ask(candidate, Offer(self._rung, tried, 1), settings.bonus):
                return contract
        if budget is not None and candidate.audit == "passed":
            demand = replace(
                demand_of(settings), budget=budget, epsilon=self._rung, must_buy=frozenset({0})
            )
            bargain = Bargain([candidate], lambda *_: 1.0, demand, "default")
            if choice := bargain.choose():
                return bargain.contract(choice, candidate)
        if candidate.audit != "passed":
            raise SupplyError("refused", candidate.note)
        raise SupplyError(
            "price",
            f"it declines {money.to_major(budget or price):,.2f} for its changes, as its price has "
            "risen or its cap has fallen; a higher `budget` bargains with it",
        )

    def _rate(self) -> float:
        """For rows times ε, in the last purchase or update. A sample and its rest are one."""
        deals = [
            deal
            for deal in self._home.deals.all("learner", self.seller)
            if deal.settlement.amount and deal.contract.offer.listing == self._listing
        ]
        last = [d for d in deals if d.contract.offer_id == deals[-1].contract.offer_id]
        bought = sum(
            d.opening.new or d.contract.offer.rows * d.contract.offer.epsilon for d in last
        )
        return sum(deal.contract.offer.price for deal in last) / (bought or 1) * (1 - 1e-12)
