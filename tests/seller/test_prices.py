"""`price`: 30 days of a series, or a whole table, at the cap."""

import sys

import numpy as np
import pytest
from click.testing import CliRunner

from peer import ladder
from peer.base.errors import InputError
from peer.cli import selling
from peer.cli.main import cli
from peer.data.export import write_table
from peer.game.offers import Portion, least_price
from peer.home.settings import SellerSettings
from peer.seller.prices import Tariff, rows_in_30_days
from peer.seller.shelf import Shelf
from tests.keyed_markets import customers, written
from tests.support import HOURS, SIGNALS, TIMES, edit_settings

DAYS = np.arange("2023-01-01", "2025-01-01", dtype="M8[D]")


def least(client, rows, epsilon=ladder.LN60):
    """Whether the seller takes each of some prices for its first rows."""

    def takes(price):
        terms = client.terms(price, epsilon)
        terms.rows = rows
        return client.offer(terms)[1]

    return takes


def shown(*arguments, **options):
    result = CliRunner().invoke(cli, list(map(str, arguments)), **options)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize(
    ("times", "rows"),
    [
        (TIMES, 720),
        (TIMES[:100], 720),
        (np.delete(TIMES, np.s_[1000:1900]), 720),
        (TIMES[TIMES.astype(int) % 24 < 12], 360),
        (DAYS[np.is_busday(DAYS)], 30 * 5 / 7),
        (DAYS[::7], 30 / 7),
        (np.arange("1900", "2000", dtype="M8[Y]"), 30 / 365),
    ],
    ids=["hours", "four days", "an outage", "daylight", "weekdays", "weeks", "years"],
)
def test_the_rows_of_30_days(times, rows):
    assert rows_in_30_days(times.astype("M8[us]").astype(np.int64)) == pytest.approx(rows)


def test_a_unit_costs_its_price_to_the_hundredth_whatever_the_weights():
    rng = np.random.default_rng(0)
    for _ in range(500):
        cap, rows, cents = rng.choice(ladder.LADDER), rng.integers(1, 10**5), rng.integers(1, 10**7)
        gamma, psi = rng.uniform(0.2, 3, 2)
        leakage = rng.random() * gamma * 10 * cents / rows / cap
        terms = {"price": cents / 100, "gamma": gamma, "psi": psi, "leakage": leakage}
        settings = SellerSettings(name="x", data="x.csv", columns=["x"], epsilon=cap, **terms)
        seller = Tariff(settings, float(cap), int(rows)).seller_type
        for units in (1, 12):
            assert least_price(seller, 1, Portion(float(units * rows * cap))) == units * cents


def test_a_series_keeps_its_rate_as_it_grows_until_its_price_is_edited(market):
    data = market.folder / "part.csv"
    write_table({"time": TIMES[:1000], "x": SIGNALS[0, :1000]}, data)
    seller = market.seller("farm", data=data, price=50)
    takes = least(market.client(seller), 720)
    assert (takes(4999), takes(5000)) == (False, True)
    kept = np.r_[:1000, 1000:HOURS:2]
    write_table({"time": TIMES[kept], "x": SIGNALS[0, kept]}, data)
    seller.publish(data=data, name="x", columns=["x"], epsilon=4.1)  # the listed price stands
    assert (takes(4999), takes(5000)) == (False, True)
    with pytest.raises(InputError, match=r"other settings \(`price`\)"):
        seller.publish(name="x", price=80)
    edit_settings(seller, "price = 50.0", "price = 80")
    assert (takes(7999), takes(8000)) == (False, True)
    edit_settings(seller, "epsilon = 4.1", "epsilon = 3")
    takes = least(market.client(seller), 720, epsilon=3)
    assert (takes(7999), takes(8000)) == (False, True)


def test_each_edition_and_each_table_costs_the_price(market):
    seller, data = market.peer("shop"), market.folder / "shop.csv"

    def whole(name):
        item = Shelf(seller.home).items()[name]
        return least_price(item.type, 1, Portion(item.kind.on_sale(item.listing) * item.type.cap))

    for count in (1000, 3000):
        written(data, customers(count))
        seller.publish(data=data, id="id", columns=["debt"], epsilon=3, price=120, spend_again=True)
        assert whole("shop") == 12_000
    table = {"a": SIGNALS[0], "who": np.arange(HOURS) // 2, "y": np.arange(HOURS) % 2}
    write_table(table, data := market.folder / "rows.csv")
    seller.publish(data=data, label="y", person="who", rows_per_person=2, epsilon=5, price=7)
    assert whole("rows") == 700


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [({"cost": 1}, "only one"), ({"psi": 0}, "`psi`"), ({"leakage": 90}, "`leakage` alone")],
)
def test_a_price_that_cannot_hold_is_refused(market, terms, complaint):
    with pytest.raises(InputError, match=complaint):
        market.seller("farm", price=50, **terms)


def test_every_summary_speaks_in_the_unit(market):
    seller, private = market.seller("farm", price=50), market.seller("shy", 1, cost=2)
    summary = seller.prepare(name="x").summary["Guaranteed price"]
    assert "50.00 for 30 days at ε = ln 60" in summary
    assert "all 4,000 come to 277.78" in summary
    assert "5.90 for 30 days" in private.prepare(name="x").summary["Guaranteed price"]
    stated, other = (market.client(each).listings()[0] for each in (seller, private))
    assert [f.name for f, _ in stated.ListFields()] == [f.name for f, _ in other.ListFields()]
    client = market.client(seller)
    offers = [least(client, 1440)(8000), least(client, 720, 1)(2000), least(client, 720, 8)(10**6)]
    assert offers == [False, True, False]
    (tally,) = seller.status().offers
    assert (tally.received, tally.declined, tally.best_declined_price) == (3, 2, 40)
    assert tally.best_accepted_price == round(20 * ladder.LN60, 2)
    assert tally.best_accepted == round(20 / 0.72, 4)
    status = shown("status", "--home", seller.home.path)
    assert "50.00 30 days" in status
    assert "40.00 81.89 30 days" in status


@pytest.mark.slow
def test_a_terminal_is_asked_for_a_price_once(market, monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda own: own is sys.stdin)
    seller = market.peer("farm")
    flags = market.task["data"], "--columns", "y", "--epsilon", 1, "--home", seller.home.path
    said = shown("publish", *flags, input="-3\nsome\n12.5\ny\n")
    assert said.count("Your least price for 30 days at ε = 1:") == 3
    assert said.count(selling.PRICE_TITLE) == said.count("12.50 for 30 days") == 1
    assert seller.home.settings.seller[0].price == 12.5
    assert "Your least price" not in shown("publish", *flags)
