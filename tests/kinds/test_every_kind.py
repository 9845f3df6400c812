"""What every kind of listing must do, through `Peer`. A new kind adds its world to `WORLDS`."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from scipy.special import huber

from peer import Peer
from peer.base.errors import StorageError
from peer.home.settings import KindName
from peer.models import stored
from peer.models.metrics import METRICS, Metric
from peer.protocol import receipts
from tests.support import Market, free_port

DELTA = 1.5  # where the Huber loss turns from squared to absolute


@dataclass
class World:
    """`y` has a skewed noise, so its mean, median and Huber centre differ. `junk` tells nothing."""

    listings: dict[str, dict]
    task: dict
    fresh: pd.DataFrame  # that no model is trained on
    column: str = "prediction"


def noise(rng, rows):
    return 4 * (rng.random(rows) < 0.25) + 0.1 * rng.normal(size=rows)


def features(key, keys, own_rows, terms):
    """Other columns of the same times or persons."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(len(keys), 4)), columns=["own", "a", "b", "junk"])
    table[key] = keys
    table["y"] = table.own + 2.5 * table.a + 1.8 * table.b + noise(rng, len(keys))
    listings = {
        name: {"data": table[[key, name]], "columns": [name], **terms}
        for name in ("a", "b", "junk")
    }
    mine = table[[key, "own", "y"]]
    return listings, {"data": mine[:own_rows], "features": ["own"], **terms}, mine[own_rows:]


def series():
    times = pd.date_range("2024-01-01", periods=7_000, freq="h")
    return World(*features("time", times, 4_000, {}), column="forecast")


def keyed():
    return World(*features("id", [f"c{at}" for at in range(9_000)], 6_000, {"id": "id"}))


def rows(width=40, texts=()):
    """More rows of the same columns."""
    names = [f"x{at}" for at in range(width)]

    def table(count, seed, signal=2):
        rng = np.random.default_rng(seed)
        found = pd.DataFrame(rng.normal(size=(count, width)), columns=names)
        found["y"] = signal * found.sum(axis=1) / width**0.5 + noise(rng, count)
        for name in texts:
            codes = rng.integers(6, size=count)
            found[name] = np.array(list("uvwxyz"))[codes]
            found["y"] += signal * (codes % 2 - 0.5) / 2
        return found

    terms = {"kind": "rows", "target": "y"} | ({} if texts else {"vector": names})
    sold = {"a": table(12_000, 1), "b": table(12_000, 2), "junk": table(2_000, 3, signal=0)}
    listings = {n: {"data": data, "target_range": [-8, 12], **terms} for n, data in sold.items()}
    return World(listings, {"data": table(120, 0), **terms}, table(3_000, 4))


WORLDS = {
    "columns": series,
    "keyed": keyed,
    "rows": rows,
    "rows of a mixed table": lambda: rows(14, ["job", "town", "plan", "bank", "car"]),
}


class Purchased:
    """A learner that has bought from all of a world's sellers."""

    def __init__(self, market, world):
        self.market, self.world, self.learner = market, world, market.learner
        self.task = {"target": "y", "model": "linear", "value": 1e5, "budget": 1e4} | world.task
        self.empty_handed = market.peer("empty-handed")
        self.sellers = [self._seller(name, terms) for name, terms in world.listings.items()]
        self.terms = {"must_buy": list(world.listings), "bonus": 0.5}
        self.result = self.learner.buy(**self.task, **self.terms)
        if world.column == "forecast":  # a series' fresh rows are later ones, and must be bought
            grown = pd.concat([world.task["data"], world.fresh])
            self.learner.buy(**self.task | {"data": grown}, **self.terms)

    def _seller(self, name, terms):
        seller = self.market.peer(name, address=f"127.0.0.1:{free_port()}")
        seller.publish(name="x", epsilon=6, cost=0.001, **terms)
        for learner in (self.learner, self.empty_handed):
            seller.trust(learner.card())
            learner.trust(seller.card())
        self.market.start(seller)
        return seller

    def fitted(self, learner=None, **settings):
        """A model's loss, and its outputs for the fresh rows."""
        learner = learner or self.learner
        result = learner.fit(**self.task | settings)
        return result.loss, learner.predict(self.world.fresh, purchase=result.purchase)

    def errors(self, table):
        return self.world.fresh["y"].to_numpy() - table[self.world.column]


@pytest.fixture(scope="module", autouse=True)
def _huber():
    """All that it takes to add a metric."""
    METRICS["huber"] = Metric("Huber loss", lambda y, outputs, _: huber(DELTA, y - outputs[:, 0]))
    yield
    del METRICS["huber"]


@pytest.fixture(scope="module", params=WORLDS)
def bought(request, tmp_path_factory):
    market = Market(tmp_path_factory.mktemp("kind"))
    with market.stack:
        found = Purchased(market, WORLDS[request.param]())
        assert found.result.kind == request.param.split()[0]
        yield found


def test_every_kind_has_a_world():
    assert set(get_args(KindName)) <= set(WORLDS)


def test_both_ledgers_hold_the_same_deals_and_each_has_a_receipt(bought):
    own = {deal.deal: (deal.state, deal.amount) for deal in bought.learner.ledger()}
    assert own == {d.deal: (d.state, d.amount) for each in bought.sellers for d in each.ledger()}
    assert 0 < bought.result.spent <= bought.task["budget"]
    for deal, (_, amount) in own.items():
        assert receipts.verify(bought.learner.receipt(deal)).amount == amount


def test_the_sellers_share_the_whole_gain_by_what_they_add(bought):
    values = {seller.name: seller.shapley for seller in bought.result.sellers}
    assert sum(values.values()) == pytest.approx(bought.result.loss.gain)
    assert min(values["a"], values["b"]) > max(2 * values["junk"], 0.03)


def test_the_claimed_gain_is_the_gain_on_fresh_rows(bought):
    table = bought.learner.predict(bought.world.fresh, purchase=bought.result.purchase)
    alone = bought.fitted(bought.empty_handed)[1]
    gain = 1 - np.mean(bought.errors(table) ** 2) / np.mean(bought.errors(alone) ** 2)
    loss = bought.result.loss
    assert not table["in_sample"].any()
    assert gain > 0.1
    assert loss.gain == pytest.approx(gain, abs=4 * loss.gain_error + 0.03)


def test_what_is_held_serves_the_next_purchase_for_nothing(bought):
    before = bought.learner.holdings()
    again = bought.learner.buy(**bought.task | {"value": 1e-3})
    assert (again.spent, bought.learner.holdings()) == (0, before)
    assert again.loss.gain == pytest.approx(bought.result.loss.gain, abs=0.02)


def test_the_model_and_the_data_open_again_from_the_home_alone(bought):
    purchase = bought.result.purchase
    with Peer(bought.learner.home.path) as reopened:
        table, exported = reopened.predict(purchase=purchase), reopened.export(purchase)
    assert len(table[bought.world.column]) == len(bought.task["data"])
    assert table["in_sample"].mean() > 0.6
    assert {name[0] for name in exported} >= {"a", "b"}


def test_quantiles_price_the_deal_and_hold_their_share(bought):
    loss, table = bought.fitted(quantiles=[0.1, 0.9])
    y = bought.world.fresh["y"]
    assert (loss.metric, loss.gain > 0) == ("pinball loss", True)
    assert 0.68 < np.mean((table["q0.1"] <= y) & (y <= table["q0.9"])) < 0.92


@pytest.mark.slow
def test_an_added_metric_is_scored_and_aimed_at(bought):
    loss, table = bought.fitted(metric="huber")
    errors = {"huber": bought.errors(table)}
    errors |= {key: bought.errors(bought.fitted(metric=key)[1]) for key in ("mse", "mae")}
    alone = bought.errors(bought.fitted(bought.empty_handed, metric="huber")[1])
    gain = 1 - huber(DELTA, errors["huber"]).mean() / huber(DELTA, alone).mean()
    assert (loss.metric, loss.market) == ("Huber loss", loss.scores["huber"].market)
    assert loss.gain == pytest.approx(gain, abs=4 * loss.gain_error + 0.03)
    # The best forecast lies between the mean and the median, where the loss's slopes cancel.
    slope = {key: each.clip(-DELTA, DELTA).mean() for key, each in errors.items()}
    assert slope["mse"] < slope["huber"] < slope["mae"]
    assert abs(slope["huber"]) < 3 * DELTA / len(bought.task["data"]) ** 0.5


def test_a_survey_foretells_the_gain_in_the_learners_metric(bought):
    """A small gain is half as large in absolute as in squared error. The Huber loss is between."""
    found = {}
    for key in ("mse", "huber", "mae"):
        surveyed = bought.empty_handed.survey(**bought.task, metric=key, sellers=["a"])
        found[key] = next(each.predicted_gain for each in surveyed.sellers if each.name == "a")
    assert found["mae"] == pytest.approx(found["mse"] / 2, rel=0.15)
    assert 1.1 * found["mae"] < found["huber"] < 0.9 * found["mse"]


def test_data_that_does_not_help_leaves_the_own_model(bought):
    data = bought.task["data"]
    shuffled = {"data": data.assign(y=np.random.default_rng(0).permutation(data["y"]))}
    loss, table = bought.fitted(**shuffled)
    alone = bought.fitted(bought.empty_handed, **shuffled)[1]
    assert 0 <= loss.gain < 0.03
    assert np.allclose(table[bought.world.column], alone[bought.world.column]) == (loss.gain == 0)


def test_a_damaged_or_newer_model_is_named(bought):
    purchase = bought.learner.fit(**bought.task).purchase
    (path,) = (bought.learner.home.path / "purchases" / purchase).rglob(stored.FILE)
    np.savez(path, version=99)
    with pytest.raises(StorageError, match="needs a newer peermarket"):
        bought.learner.predict(purchase=purchase)
    path.write_bytes(b"PK")
    with pytest.raises(StorageError, match="cannot read the model"):
        bought.learner.export(purchase)
