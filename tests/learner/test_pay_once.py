"""Random lives of one market, against a separate tally of what each record has been paid."""

import math
import random
from dataclasses import dataclass
from datetime import UTC

import numpy as np
import pytest

from peer import Peer, ladder
from peer.data.export import write_table
from peer.protocol.scopes import Scope, Spans
from peer.v1 import market_pb2 as pb
from tests.support import free_port

HOUR = 3_600 * 10**6
FIRST = 473_000 * HOUR
HISTORY, COST = 1_500, 2
X = np.random.default_rng(0).standard_normal((2, 3_000))
Y = np.roll(X[0], 1) + 0.3 * X[1]
RUNGS = (1.5, 3.0, ladder.LN60)


def stamps(hours):
    return (FIRST + HOUR * np.asarray(hours)).astype("M8[us]")


def moment(hour):
    return stamps([hour])[0].item().replace(tzinfo=UTC)


@dataclass
class Life:
    market: object
    rng: random.Random

    def __post_init__(self):
        market, self.file = self.market, self.market.folder / "farm.csv"
        # Some rows are missing at first, and are published late, in the middle of what was sold.
        self.late = set(self.rng.sample(range(HISTORY), 60))
        self.published, self.withdrawn, self.newest = [], set(), HISTORY - 1
        self.held, self.tallied, self.pieces = {}, set(), 0.0
        task = {"data": str(market.folder / "own.csv"), "target": "y", "lags": [1], "max_rounds": 4}
        task |= {"model": "linear", "must_buy": ["farm"], "bonus": 0}
        live = {"period": 4, "value": 1_000, "budget": 100, "deadline": 60}
        listen = f"127.0.0.1:{free_port()}"
        market.learner = market.peer("live", listen=listen, learner=task, live=live)
        self.seller = market.peer("farm", address=f"127.0.0.1:{free_port()}", offers_per_day=10**6)
        self.seller.trust(market.learner.card())
        market.learner.trust(self.seller.card())
        self.publish()
        market.start(self.seller)

    def publish(self):
        hours = [hour for hour in range(self.newest + 1) if hour not in self.late]
        write_table({"time": stamps(hours), "x": X[0, hours]}, self.file)
        self.seller.publish(
            data=self.file, name="x", columns=["x"], epsilon=4.1, cost=COST, live=True
        )
        self.published += sorted(set(hours) - set(self.published))
        own = range(self.newest + 1)
        write_table({"time": stamps(own), "y": Y[own]}, self.market.folder / "own.csv")

    def grow(self):
        self.market.stop(self.seller)  # or the daemon would draw some of the rows first
        self.late -= set(sorted(self.late)[::2])
        self.newest += self.rng.randrange(1, 100)
        self.publish()
        self.market.start(self.seller)

    def withdraw(self):
        start = self.rng.randrange(HISTORY)
        self.seller.withdraw("x", moment(start), moment(start + 40))
        self.withdrawn |= set(range(start, start + 40))

    def restart(self):
        self.market.stop(self.seller)
        self.market.start(self.seller)
        self.market.learner = self.market.stack.enter_context(Peer(self.market.learner.home.path))

    def span(self):
        start = self.rng.randrange(-100, self.newest)
        return start, start + self.rng.randrange(101, 1_500)

    def rise(self, hours, rung):
        return sum(max(rung - self.held.get(hour, 0), 0) for hour in hours)

    def on_sale(self, start, end):
        return [h for h in self.published if start <= h < end and h not in self.withdrawn]

    def buy(self):
        (start, end), rung = self.span(), self.rng.choice(RUNGS)
        hours = self.on_sale(start, end)
        share = self.rise(hours, rung) / (len(hours) * rung or 1)
        result = self.market.learner.buy(
            start=moment(start),
            end=moment(end),
            epsilon=rung,
            value=10**4,
            budget=10**3,
            again=True,
        )
        assert result.sellers[0].bought == (share > 1e-9), result.sellers[0].note
        assert result.spent == pytest.approx((result.price or 0) * share, abs=0.011)
        self.tally()
        assert self.rise(hours, rung) == 0

    def quote(self):
        """The seller's least price is its cost for the rises alone."""
        (start, end), rung = self.span(), self.rng.choice(RUNGS)
        if hours := self.on_sale(start, end):
            client = self.market.client(self.seller)
            least = self.rise(hours, rung) * COST / 10
            for price, enough in (
                (math.ceil(least + 1e-6), True),
                (math.ceil(least - 1e-6) - 1, False),
            ):
                terms = client.terms(price, rung)
                scope = Scope(terms.rows, Spans((FIRST + start * HOUR, FIRST + end * HOUR)))
                terms.MergeFrom(pb.PriceOffer(rows=len(hours), scope=scope.to_wire()))
                assert price < 0 or client.offer(terms)[1] == enough

    def live(self):
        learner = self.market.learner
        with learner.serve(), learner.daemon() as observer, self.seller.daemon() as owner:
            for _ in range(self.rng.randrange(2, 7)):
                self.newest += 1
                owner.append("x", stamps([self.newest]), [X[0, self.newest]])
                observer.observe(stamps([self.newest]), [Y[self.newest]])
                self.published.append(self.newest)
        assert learner.settle(give_up=True) == {}
        self.tally()

    def tally(self):
        """No deal is charged for more than the rises that it brought."""
        for deal in self.market.learner.home.deals.all():
            if deal.id in self.tallied or deal.state != "settled":
                continue
            offer = deal.contract.offer
            edges = list(deal.settlement.counted if deal.is_live else offer.scope.edges)
            listed = self.published if deal.is_live else self.on_sale(-math.inf, math.inf)
            hours = [h for h in listed if sum(edge <= FIRST + h * HOUR for edge in edges) % 2]
            charged = deal.settlement.ticks * offer.epsilon if deal.is_live else deal.opening.new
            assert charged == pytest.approx(self.rise(hours, offer.epsilon))
            self.held |= {hour: max(offer.epsilon, self.held.get(hour, 0)) for hour in hours}
            self.tallied.add(deal.id)
            self.pieces += charged


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_record_is_charged_twice_and_pieces_sum_to_the_whole(market, seed):
    life = Life(market, random.Random(seed))
    steps = (
        [life.buy] * 5
        + [life.quote] * 4
        + [life.live] * 2
        + [life.grow, life.withdraw, life.restart]
    )
    life.rng.shuffle(steps)
    for step in [*steps, life.quote]:
        step()

    assert life.pieces == pytest.approx(sum(life.held.values()))
    held = {record.epsilon: record.rows for record in market.learner.holdings()}
    assert held == {rung: list(life.held.values()).count(rung) for rung in set(life.held.values())}
    own, theirs = (
        {deal.deal: (deal.state, deal.amount) for deal in party.ledger() if deal.state != "lapsed"}
        for party in (market.learner, life.seller)
    )
    assert own == theirs
    assert any(deal.ticks for deal in life.seller.ledger())
