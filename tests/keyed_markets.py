"""Made-up customers, and keyed listings of them, with and without a network."""

import numpy as np

from peer import ladder
from peer.data.export import write_table
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.keyed import KIND
from peer.protocol.scopes import NOTHING
from tests.support import free_port


def customers(count, start=0, seed=0):
    """`spend` and `lapsed` follow `age`, which the learner has, and `debt` and `plan`."""
    rng = np.random.default_rng([seed, start])
    age, debt, junk = rng.normal(size=(3, count))
    plan = rng.choice(["gold", "silver", "basic"], count)
    score = 0.6 * age + 1.5 * debt + 1.5 * (plan == "gold")
    return {
        "id": np.array([f"customer-{at:07}" for at in range(start, start + count)]),
        "age": age.round(3),
        "town": rng.choice(["north", "south"], count),
        "debt": debt.round(3),
        "plan": plan,
        "junk": junk.round(3),
        "spend": (score + 0.5 * rng.normal(size=count)).round(3),
        "lapsed": np.where(score + rng.logistic(size=count) > 1, "yes", "no"),
    }


def written(path, table, rows=slice(None)):
    write_table({name: values[rows] for name, values in table.items()}, path)
    return path


def selling(data, columns, **terms):
    terms = {"name": "-".join(columns), "id": "id", "epsilon": 4.1} | terms
    return SellerSettings(data=data, columns=columns, **terms)


def task_of(data, **settings):
    settings = {"id": "id", "features": ["age", "town"], "model": "linear"} | settings
    return KIND.task(LearnerSettings(data=data, **settings), 0)


def buying_from(market, table):
    """A `Market` whose learner has these customers."""
    market.task |= {"data": written(market.folder / "ours.csv", table), "target": "spend"}
    market.task |= {"id": "id", "features": ["age", "town"], "epsilon": 4.1}
    return market


def serving(market, name, table, rows, /, **terms):
    seller = market.peer(name, address=f"127.0.0.1:{free_port()}")
    seller.publish(data=written(market.folder / f"{name}.csv", table, rows), **terms)
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    market.start(seller)
    return seller


class Listed:
    def __init__(self, settings, draft=None):
        draft = draft or KIND.draft(settings, settings.top_rung, [])
        self.stock = KIND.stock([draft.draw()], settings, settings.preview_rung, NOTHING)
        self.listing = self.stock.describe()
        self.listing.name, self.listing.preview_epsilon = settings.name, settings.preview_rung

    def measured(self, task):
        return task.measure(self.listing, self.stock.measure)

    def delivery(self, rung=ladder.LN60, places=slice(None)):
        return Delivery(self.listing, rung, list(self.stock.chunks(rung, self.stock.keys[places])))

    def holding(self, rung=ladder.LN60, places=slice(None)):
        return Holding("seller", [self.delivery(rung, places)])
