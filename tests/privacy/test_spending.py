"""What a buyer can get from a column listing, measured against the seller's true values.

The allowances come from the protocol's text, by way of a learner that shares no code with `peer`.
"""

import numpy as np
import pytest

from peer.privacy import drift
from tests.compatibility import release_1_learner as protocol
from tests.support import free_port

START = np.datetime64("2024-01-01T00:00")
SHORT_HISTORY = 1_100  # for two columns, about the most rows whose levels cost the full 0.45
ROWS = 20_000
FAR = 1e40  # past every cut, so the true level is known though the cuts are not


@pytest.fixture
def seller(market):
    seller = market.peer("farm", address=f"127.0.0.1:{free_port()}")
    seller.trust(market.learner.card())
    market.start(seller)
    return seller


def publish(market, seller, values, name="x", **settings):
    columns = [f"c{index}" for index in range(values.shape[1])]
    cells = np.column_stack([(START + np.arange(len(values))).astype(str), values.astype(str)])
    data = market.folder / f"{name}.csv"
    data.write_text("".join(",".join(row) + "\n" for row in [["time", *columns], *cells.tolist()]))
    seller.publish(
        data=data,
        name=name,
        columns=columns,
        epsilon=8,
        separate=True,
        missing=["none"],
        **settings,
    )


def test_columns_share_the_budget_for_their_levels(market, seller):
    rng = np.random.default_rng(0)
    rows, columns = 4_000, 16
    counts = {name: rng.integers(800, 1_600, columns) for name in "abcd"}
    for name, ones in counts.items():
        publish(market, seller, rng.permuted(np.arange(rows)[:, None] < ones, axis=0) * 1, name)
    errors = []
    for listing in market.client(seller).listings():
        listed = listing.column_listing
        shares, centres = (protocol.unpack(part, "<f8") for part in (listed.shares, listed.centres))
        errors.extend(rows * (shares * (centres > 0.5)).sum(axis=1) - counts[listing.name])
    # No ε-private release tells a count to within ln 2 / ε more than half of the time.
    assert len(errors) == 4 * columns
    assert np.median(np.abs(errors)) > np.log(2) / (protocol.level_cost(listed) / columns)


@pytest.mark.parametrize("arrival", ["first", "later", "live"])
def test_every_row_gets_the_channel_that_its_history_paid_for(market, seller, monkeypatch, arrival):
    monkeypatch.setattr(drift, "has_left", lambda *_: False)
    rng = np.random.default_rng(1)
    signs = rng.choice([-1, 1], (ROWS, 2))
    history = signs if arrival == "first" else rng.normal(size=(SHORT_HISTORY, 2))
    publish(market, seller, history, live=arrival == "live", require_firm=False)
    if arrival == "later":
        publish(market, seller, np.vstack([history, FAR * signs]), require_firm=False)
    if arrival == "live":
        with seller.daemon() as owner:
            assert owner.append("x", START + len(history) + np.arange(ROWS), FAR * signs) == ROWS

    client = market.client(seller)
    listed = client.listings()[0].column_listing
    assert listed.history_rows == len(history)
    for rung in protocol.LADDER:
        deal = client.agree(client.offer(client.terms(10**6, rung))[0])
        _, codes = protocol.cells(*(chunk.columns.cells for chunk in client.fetch(deal)))
        levels, keep = protocol.channel(listed, rung)
        for column, sign in zip(codes[-ROWS:].T, signs.T, strict=True):
            low, high = (
                np.bincount(column[sign == side], minlength=levels) / np.sum(sign == side)
                for side in (-1, 1)
            )
            # Only a kept cell depends on its value. The tolerance is 7 standard errors or more.
            assert len(high) == levels
            assert (high - low).max() == pytest.approx(keep, abs=7 / np.sqrt(ROWS)), rung
