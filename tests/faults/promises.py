"""What must hold of two homes after any crash, once the command has been repeated.

What a deal covers is worked out here, record by record, with none of the product's counting.
"""

import json
import math
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from peer.base import clock
from peer.protocol import receipts
from peer.v1 import market_pb2 as pb

_A_MONTH = 30 * 86_400 * 10**6
_ROUNDING = 2  # minor units: a whole offer's price is rounded up, and so is its sample's


class BrokenPromiseError(AssertionError):
    pass


def require(holds, otherwise):
    if not holds:
        raise BrokenPromiseError(otherwise)


def nothing_lost(peer, at_death):
    peer.verify_ledger()
    before = at_death or []
    require(peer.home.ledger.entries()[: len(before)] == before, "an entry was lost")


def drawn_once(seller, records):
    """Each listing has so many records, so its draws must add up to that."""
    drawn = Counter()
    for entry in seller.home.ledger.entries("drew", "ticked"):
        listing = entry.subject.removesuffix("/live")
        drawn[listing] += entry.facts.get("records") or entry.facts["shape"][1]
    require(set(drawn.values()) == {records}, f"of {records} records, it drew {dict(drawn)}")


def commissioned_once(learner, seller):
    """Return the listing's count of records."""
    draws = seller.home.ledger.entries("drew")
    counts = learner.home.ledger.count("drew labels"), len(draws) - 1
    require(counts == (1, 1), f"the labels and the score were drawn {counts} times")
    return draws[0].facts["records"]


def nobody_blamed(learner, seller):
    require(not learner.home.ledger.count("accused", "disputed"), "the seller was accused")
    debts = seller.home.deals.bad_debts(learner.card().id, clock.now() + _A_MONTH)
    require(not debts, f"the learner is locked out, by {[(d.id, d.state) for d in debts]}")


def ledgers_agree(learner, seller):
    # A contract that never reached the seller lapses in the learner's ledger alone.
    own = [deal for deal in learner.ledger() if deal.countersigned or deal.state != "lapsed"]
    views = [
        {(deal.deal, deal.state, deal.amount, deal.ticks, deal.countersigned) for deal in deals}
        for deals in (own, seller.ledger())
    ]
    require(views[0] == views[1], f"the ledgers disagree: {views[0] ^ views[1]}")
    for deal in own:
        require(deal.countersigned, f"a deal is {deal.state}, and not closed")
        if deal.state == "settled":
            both = {receipts.verify(peer.receipt(deal.deal)).amount for peer in (learner, seller)}
            due = deal.price * (1 if deal.ticks is None else deal.ticks / deal.rows)
            require(both == {deal.amount} and deal.amount >= round(due, 2), "a debt was lost")


def paid_once_and_held(learner, keys):
    """`keys` are those of a listing's records, in the order of their publication."""
    rungs = defaultdict(lambda: np.zeros(len(keys)))
    for deal in learner.home.deals.all():
        if deal.state != "settled":
            continue
        offer = deal.contract.offer
        held, covered = rungs[offer.listing], _covered(deal, keys)
        rises = np.maximum(offer.epsilon - held[covered], 0)
        if deal.is_live:
            new = np.count_nonzero(rises == offer.epsilon)
            require(deal.settlement.ticks == new, f"{deal.settlement.ticks} ticks had {new} new")
        else:
            require(len(rises) == offer.rows, "a contract miscounts its records")
            _priced_for(learner, deal, rises.sum())
        held[covered] += rises
    due = Counter((name, rung) for name, held in rungs.items() for rung in held[held > 0].round(6))
    found = Counter({(r.listing, round(r.epsilon, 6)): r.rows for r in learner.holdings()})
    require(found == due, f"it paid for {dict(due)}, and holds {dict(found)}")


def _covered(deal, keys):
    offer = deal.contract.offer
    edges = deal.settlement.counted if deal.is_live else offer.scope.edges
    covered = np.zeros(len(keys), bool)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        covered |= (start <= keys) & (keys < end)
    return covered & (deal.is_live or np.arange(len(keys)) < offer.scope.published)


def _priced_for(learner, deal, new):
    """`new` is the sum of the rises in ε that the deal brought."""
    is_meant = math.isclose(deal.opening.new, new, abs_tol=1e-6)
    require(is_meant, f"it paid twice: for rises in ε of {deal.opening.new}, but got {new}")
    if deal.contract.HasField("commitment"):
        whole = pb.Commitment.FromString(deal.contract.commitment.body).offer
        began = learner.home.ledger.entries("began", subject=deal.purchase)
        result = [entry for entry in began if entry.seq < deal.entries[0].seq][-1].facts["result"]
        rate = 100 * json.loads(result)["price"] / (whole.rows * whole.epsilon)
        price = deal.contract.offer.price
        require(abs(price - rate * new) <= _ROUNDING, f"it paid {price} for {rate * new:.1f}")


def purchase_finished(learner, deals, budget):
    """`deals` are those of the interrupted command and of the repeated one."""
    settled = [deal for deal in deals if deal.state == "settled"]
    bought = {deal.contract.offer.listing for deal in settled if not deal.opening.sample}
    require(bought, "the repeated command bought nothing but samples")
    spent, result = sum(deal.settlement.amount for deal in settled) / 100, learner.result()
    require(spent <= budget, f"it spent {spent} of a budget of {budget}")
    told = result.spent, result.reserved
    require(told == (spent, 0), f"it spent {spent}, but says that it spent and reserved {told}")
    used = " ".join(learner.export(result.purchase))
    require(
        all(f"seller/{name}" in used or "seller.score" in used for name in bought),
        "a paid delivery is not in the model",
    )


def periods_finished(learner, deals, budget, ticks):
    """`budget` is for each period, and `ticks` is how many the learner observed."""
    require(deals, "no period had a contract")
    spent, periods = Counter(), learner.result().live.periods
    for deal in deals:
        spent[deal.purchase] += deal.settlement.amount
    require(max(spent.values()) <= 100 * budget, f"of {budget} a period, it spent {dict(spent)}")
    told = round(100 * sum(period.spent for period in periods))
    require(told == spent.total(), f"it spent {spent.total()}, but says {told}")
    require(all(a.end < b.start for a, b in pairwise(periods)), "two budgets cover one tick")
    counted = sum(period.ticks for period in periods)
    require(counted == ticks, f"its periods have {counted} of the {ticks} ticks")
