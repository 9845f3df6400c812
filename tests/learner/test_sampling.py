"""Samples for the listings of which a survey cannot tell, and sellers that must be bought."""

import numpy as np
import pytest

from peer.base.errors import InputError
from peer.data.export import write_table
from tests.support import HOURS, SIGNALS, TIMES


@pytest.fixture
def curved(market):
    """The target is a U of the first signal, which two levels cannot show."""
    write_table({"time": TIMES, "y": np.abs(SIGNALS[0]) + 0.1 * SIGNALS[3]}, market.task["data"])
    market.task |= {"model": "auto", "epsilon": 6}
    return market


def test_a_sample_finds_what_the_preview_cannot_and_counts_towards_the_purchase(curved):
    seller = curved.seller("farm", epsilon=6, preview_epsilon=0.5, cost=0.1)
    assert curved.learner.survey(**curved.task).sellers[0].verdict == "cannot tell"
    result = curved.buy()
    (found,) = result.sellers
    assert (found.verdict, found.sampled, found.bought, result.loss.gain > 0.5) == (
        "useful",
        True,
        True,
        True,
    )
    assert sum(deal.opening.new for deal in curved.learner.home.deals.all()) == pytest.approx(
        6 * HOURS
    )
    assert sum(deal.amount for deal in seller.ledger()) == pytest.approx(result.spent)
    assert len(result.negotiation) < result.rounds <= 24


def test_samples_stay_within_explore_and_junk_is_not_bought(curved):
    for signal in (1, 2):
        curved.seller(f"junk{signal}", signal, epsilon=6, preview_epsilon=0.5, cost=0.1)
    result = curved.buy(explore=0.01, min_gain=0.05)
    assert 0 < result.spent <= 9
    assert all(found.note and not found.bought and not found.bonus for found in result.sellers)
    assert result.loss.gain < 0.05


def test_with_no_money_to_explore_nothing_is_signed_and_the_note_says_why(curved):
    curved.seller("farm", epsilon=6, preview_epsilon=0.5)
    assert "`explore`" in curved.buy(explore=0).sellers[0].note
    assert curved.learner.ledger() == []


def test_a_required_seller_is_bought_whatever_the_survey_says(curved):
    curved.seller("junk", 1, epsilon=6, cost=0.1)
    with pytest.raises(InputError, match="no one trusted peer is called nobody"):
        curved.buy(must_buy=["nobody"])
    result = curved.buy(must_buy=["junk"])
    assert (result.sellers[0].bought, curved.learner.holdings()[0].rows) == (True, HOURS)
    assert result.sellers[0].bonus < 0.01 * result.value


def test_the_same_draws_and_settings_give_the_same_deal(market):
    for signal in range(3):
        market.seller(f"s{signal}", signal, cost=1 + 3 * signal)
    first, second = (market.buy(dry_run=True) for _ in range(2))
    assert (first.plan, first.negotiation, first.sellers) == (
        second.plan,
        second.negotiation,
        second.sellers,
    )


@pytest.mark.slow
def test_every_seller_that_is_left_out_has_a_note(market):
    market.seller("good")
    market.seller("dear", 1, cost=10**6)
    market.seller("shy", 2, may_measure=["learner"], may_buy=[])
    market.seller("down", serve=False)
    result = market.buy(timeout=2)
    assert [(s.name, s.bought, bool(s.note)) for s in result.sellers] == [
        ("good", True, False),
        *((name, False, True) for name in ("dear", "shy", "down")),
    ]


def test_a_required_seller_is_paid_a_fair_price_for_what_is_not_held_yet(market):
    seller = market.seller("farm")
    market.buy(epsilon=4.1)
    write_table(
        {"time": TIMES, "z": np.random.default_rng(0).normal(size=HOURS)}, market.folder / "z.csv"
    )
    seller.publish(data=market.folder / "z.csv", columns=["z"], epsilon=4.1, cost=1)
    result = market.buy(must_buy=["farm"], bonus=0, explore=0)
    assert [found.bought for found in result.sellers] == [False, True]
    assert result.spent < 3 * 4 * result.epsilon


def test_a_required_seller_that_never_accepts_does_not_raise_the_others_price(market):
    market.seller("good")
    market.seller("dear", 1, cost=10**6)
    result = market.buy(must_buy=["dear"], bonus=0)
    assert [found.bought for found in result.sellers] == [True, False]
    assert result.spent < 3 * 4 * result.epsilon
