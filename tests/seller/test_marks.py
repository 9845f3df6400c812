"""Which cells are empty is public, so a seller says what each doubtful mark means."""

import numpy as np
import pandas as pd
import pytest

from peer.base.errors import InputError
from peer.home import draws
from peer.privacy.response import EMPTY
from tests.live.test_seller import Subscriber, drawn, hours, wait_for
from tests.support import HOURS, SIGNALS, TIMES, edit_settings

IS_ON = SIGNALS[1] > 0.5
KINDS = {
    "series": {"columns": ["x"]},
    "keyed": {"id": "id", "columns": ["x"]},
    "rows": {"label": "y", "ignore": ["time"]},
}


def save(market, mark, rows=HOURS):
    x = np.where(IS_ON, (50 + SIGNALS[0]).round(2).astype(str), mark)
    table = pd.DataFrame({"time": TIMES, "id": range(HOURS), "x": x, "y": SIGNALS[2] > 0})
    table[:rows].to_csv(market.folder / "s.csv", index=False)
    return {"data": market.folder / "s.csv", "name": "x", "epsilon": 4.1, "cost": 1}


def empty_cells(seller):
    blocks = draws.blocks(seller.home.ledger)
    return [int((block["codes"][-1] == EMPTY).sum()) for block in blocks]


def declare(seller, line):
    edit_settings(seller, 'name = "x"', f'name = "x"\n{line}')


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_no_kind_draws_a_mark_before_it_is_declared(market, kind):
    seller, terms = market.peer("s"), save(market, "nil") | kind
    with pytest.raises(
        InputError, match=r"s\.csv: line \d+: 'nil' in column 'x'.*`missing`.*`marks`"
    ):
        seller.publish(**terms)
    assert seller.prepare(**terms, missing=["nil"]).new_records
    assert seller.publish(**terms, marks=["nil=0"]).new_records


def test_old_rows_with_a_mark_do_not_stop_a_listing_but_new_ones_do(market):
    seller = market.peer("s")
    seller.publish(**save(market, "", 3_000), columns=["x", "y"], separate=True)
    save(market, "-", 3_000)  # as release 2 would have drawn it
    with (market.folder / "s.csv").open("a") as file:
        file.write(f"{pd.Timestamp(TIMES[3_000])},0,50,True\n")
    assert seller.publish(name="x").new_records == 1
    save(market, "-")
    with pytest.raises(InputError, match="may stand for a value"):
        seller.publish(name="x")
    declare(seller, 'marks = ["-=0"]')
    assert seller.publish(name="x").new_records == HOURS - 3_001
    assert empty_cells(seller) == [np.count_nonzero(~IS_ON[:3_000]), 0, 0]


def test_a_keyed_table_needs_a_declaration_only_for_a_new_edition(market):
    seller = market.peer("s")
    seller.publish(**save(market, "", 3_000), **KINDS["keyed"])
    save(market, "-", 3_000)
    assert seller.publish(name="x").new_records == 0
    save(market, "-")
    with pytest.raises(InputError, match="may stand for a value"):
        seller.publish(name="x", spend_again=True)
    declare(seller, 'missing = ["-"]')
    assert seller.publish(name="x", spend_again=True).new_records


def test_a_live_cell_is_empty_by_declaration_and_never_by_size(market, caplog):
    seller = market.seller("farm", live=True, missing=["-999"])
    with seller.daemon() as owner:
        owner.append("x", hours(1, 2, 3), [999, -999, -9999])
    codes = [code for _, code in Subscriber(market, seller, 3).rows()]
    assert [code == EMPTY for code in codes] == [False, True, False]
    assert "sells it as a value" in caplog.text


def test_a_daemon_holds_rows_back_from_a_new_mark_and_loses_none(market, caplog):
    seller = market.seller("farm", live=True)
    with (market.folder / "farm.csv").open("a") as file:
        file.write(f"{hours(1)[0]}:00:00Z,-\n{hours(2)[0]}:00:00Z,0.5\n")
    wait_for(lambda: "cannot be taken" in caplog.text)
    assert drawn(seller) == []
    declare(seller, 'marks = ["-=0"]')
    wait_for(lambda: drawn(seller) == [1, 2])
    assert EMPTY not in [code for _, code in Subscriber(market, seller, 2).rows()]
