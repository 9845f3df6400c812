"""A learner written for release 1 completes deals with today's seller.

It signs no firm contract, so it buys a whole listing at once only without `require_firm`.
"""

import json

import numpy as np
import pytest

from tests.compatibility import release_1_learner as old
from tests.support import HOURS, SIGNALS, TIMES, command, free_port

PRICE = 50_000
RUNG = 6


@pytest.fixture
def seller(market):
    return market.peer("farm", address=f"127.0.0.1:{free_port()}")


@pytest.fixture
def learner(market, seller):
    learner, card = old.Learner("old"), market.folder / "old.json"
    card.write_text(learner.card())
    seller.trust(card)
    market.start(seller)
    with learner.dial(command("card", "--home", seller.home.path).stdout):
        yield learner


def buy(learner, seller, listing):
    assert listing.for_sale
    assert learner.offer(listing, RUNG, 1) is None
    deal = learner.agree(learner.offer(listing, RUNG, PRICE))
    chunks = learner.deliver(deal)
    learner.settle(deal, PRICE + 25)
    receipt = json.loads(seller.receipt(deal))
    assert (receipt["learner_id"], receipt["outcome"]) == (learner.id, "settled")
    assert (receipt["price"], receipt["amount"]) == (500, 500.25)
    return chunks


def test_a_release_1_learner_buys_columns(market, seller, learner):
    true = SIGNALS[:2].T * [1, 30] + [0, 500]
    true[::50, 1] = np.nan
    lines = [f"{time}:00,{a},{b}" for time, (a, b) in zip(TIMES, true, strict=True)]
    data = market.folder / "farm.csv"
    data.write_text("\n".join(["time,a,b", *lines, ""]).replace("nan", ""))
    seller.publish(data=data, columns=["a", "b"], separate=True, epsilon=RUNG, require_firm=False)

    (listing,) = learner.describe()
    listed = listing.column_listing
    assert (listed.names, listing.rows) == (["a", "b"], HOURS)
    shown_times, shown = old.cells(learner.measure(listing, columns={}).columns.cells)
    times, codes = old.cells(*(chunk.columns.cells for chunk in buy(learner, seller, listing)))
    assert np.array_equal(times, TIMES.astype("M8[us]").astype(np.int64))
    assert np.array_equal(codes == old.EMPTY, np.isnan(true))
    assert listed.filled == (codes != old.EMPTY).sum(axis=0).tolist()

    previewed = old.in_preview(listed, times)
    assert np.array_equal(shown_times, times[previewed])
    (few, low), (many, high) = (old.channel(listed, e) for e in (listing.preview_epsilon, RUNG))
    agrees = (codes[previewed] // (many // few) == shown)[shown != old.EMPTY]
    expected = low / high + (1 - low / high) / few
    assert agrees.mean() == pytest.approx(expected, abs=3.3 / np.sqrt(len(agrees)))

    errors = old.decode_columns(listed, RUNG, codes) - true
    assert (np.nanmean(errors**2, axis=0) < 0.7 * np.nanvar(true, axis=0)).all()


@pytest.mark.parametrize("numeric", [False, True], ids=["classes", "numbers"])
def test_a_release_1_learner_buys_rows(market, seller, learner, numeric):
    rng = np.random.default_rng(0)
    y = rng.choice(3, 20_000, p=[0.5, 0.3, 0.2])
    x = (rng.normal(size=(3, 8))[y] + rng.normal(size=(len(y), 8)) + 1).astype(np.float32)
    np.savez(market.folder / "shop.npz", X=x, y=x[:, 0].astype(float) if numeric else y)
    seller.publish(data=market.folder / "shop.npz", epsilon=RUNG, require_firm=False)

    (listing,) = learner.describe()
    listed = listing.row_listing
    assert (listing.rows, listed.dimension, listed.numeric_target) == (*x.shape, numeric)
    directions = np.linalg.qr(rng.normal(size=(8, 3)))[0].T
    measured = learner.measure(listing, rows={"directions": old.pack(directions, "<f4")}).rows
    chunks = buy(learner, seller, listing)

    z = x / np.linalg.norm(x, axis=1, keepdims=True) - old.unpack(listed.centre, "<f4")
    z *= np.minimum(1, listed.radius / np.linalg.norm(z, axis=1, keepdims=True))
    if numeric:
        ends = chunks[0].rows.target_low, chunks[0].rows.target_high
        t = np.interp(x[:, :1], ends, (-1, 1))
    else:
        assert set(listed.classes) - {""} == {"0", "1", "2"}  # "" stands for rows with no label
        t = y.astype(str)[:, None] == np.array(listed.classes)
    offset, second = z.mean(axis=0), z.T @ z / len(z)
    true = [directions @ offset, directions @ second @ directions.T]
    true += [offset, second, t.T @ z / len(z), t.mean(axis=0)]
    found = [old.unpack(measured.offset, "<f4"), old.unpack(measured.second, "<f4")]
    for noised, exact in zip([*found, *old.decode_rows(listed, chunks)], true, strict=True):
        assert noised == pytest.approx(exact, abs=0.01)
