"""Ids and categories meet, however each peer and each release spells them."""

import uuid

import numpy as np
import pandas as pd
import pytest

from peer.base.errors import InputError
from peer.data.mixed import open_mixed, read_columns
from peer.data.source import Source
from peer.kinds.keyed.held import editions_of
from peer.kinds.rows.basis import Basis, drafted
from peer.kinds.rows.public import open_table_listing
from peer.kinds.rows.space import Space
from peer.privacy import slots
from tests.keyed_markets import Listed, selling, written
from tests.row_markets import save_table, seller_settings
from tests.support import edit_settings

RNG = np.random.default_rng(0)
EMAILS = [f"Ann.Lee{n}@Example.org" for n in range(2_000)]
UUIDS = [str(uuid.UUID(bytes=RNG.bytes(16))).upper() for _ in range(2_000)]
CODES = [f"Cust{n}" for n in range(2_000)]


def edition(folder, ids, **terms):
    path = written(folder / "s.csv", {"id": np.array(ids), "x": RNG.normal(size=len(ids))})
    return editions_of(Listed(selling(path, ["x"], epsilon=8, **terms)).holding(8))[0]


def is_found(seen, ids):
    return seen.readings(ids).decoded()[0].mean() > 0.7


@pytest.mark.parametrize(("ids", "meet"), [(EMAILS, True), (UUIDS, True), (CODES, False)])
def test_ids_meet_in_any_case_only_where_it_means_nothing(tmp_path, ids, meet):
    others = [each.swapcase() for each in ids]
    seen, old = edition(tmp_path, ids), edition(tmp_path, ids, spelling=2)
    assert (is_found(seen, ids), is_found(seen, others)) == (True, meet)
    assert (is_found(old, ids), is_found(old, others)) == (True, False)


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_ids_in_one_case_are_hashed_as_release_2_looks_them_up(tmp_path, case):
    ids = [*map(case, UUIDS)]
    seen = edition(tmp_path, ids)
    places = slots.slots_of(slots.hashes(bytes.fromhex(seen.edition.salt), ids), seen.symbols.size)
    assert np.array_equal(seen.symbols.ravel()[places], seen.look_up(ids))


def test_a_listing_keeps_its_spelling_and_a_copy_in_another_is_noticed(market):
    jobs = RNG.choice(["cook", "NA", "-"], len(EMAILS))
    seller, table = market.peer("s"), {"id": np.array(EMAILS), "job": jobs}
    terms = {"id": "id", "columns": ["job"], "epsilon": 4.1, "cost": 1}
    seller.publish(data=written(market.folder / "s.csv", table), spelling=2, **terms)
    edit_settings(seller, "spelling = 2", "")
    assert seller.publish(name="s").new_records == 0
    with pytest.raises(InputError, match="already drawn for the listing s"):
        seller.publish(data=written(market.folder / "t.csv", table), missing=["-"], **terms)


def people(rows=6_000):
    kinds = {
        "owner": ["TRUE", "FALSE"],
        "sex": ["M", "F"],
        "job": ["Clerk.", "Head  Cook"],
        "gene": ["AA", "Aa", "aa"],
        "y": ["no", "yes"],
    }
    return pd.DataFrame({name: RNG.choice(values, rows) for name, values in kinds.items()})


def listed_schema(folder, table, **terms):
    settings = seller_settings(save_table(folder, table), label="y", **terms)
    return open_table_listing(settings, 3.0).terms.schema


def test_a_table_lists_its_categories_as_release_2_reads_them(tmp_path):
    table = people()
    new, old = listed_schema(tmp_path, table), listed_schema(tmp_path, table, spelling=2)
    assert new.fields[:3] == old.fields[:3]
    assert [field.categories for field in new.fields] == [
        ("false", "true"),
        ("f", "m"),
        ("clerk.", "head cook"),
        ("AA", "Aa", "aa"),
    ]


@pytest.mark.parametrize("release", [2, 3])
def test_other_spellings_fall_into_the_same_slots_of_either_release(tmp_path, release):
    table = people()
    schema = listed_schema(tmp_path, table, spelling=release)
    other = table.replace(
        {"TRUE": "1", "FALSE": "0", "Clerk.": "clerk", "Head  Cook": "HEAD COOK."}
    )
    one, two = (
        schema.encode(open_mixed(Source(data=save_table(tmp_path, t), label="y"), None).columns)
        for t in (table, other)
    )
    assert np.array_equal(one, two)
    assert not one[:, [run.stop - 1 for run in schema.runs()]].any()
    assert len(np.unique(one, axis=0)) == (24 if release == 3 else 8)


def test_a_stored_model_of_release_2_reads_rows_by_its_rules(tmp_path):
    source = Source(data=save_table(tmp_path, people(50)), label="y")
    trained = open_mixed(source.model_copy(update={"spelling": 2}), None).columns
    space = Space(basis=Basis(drafted(trained)), reading='{"missing": []}')
    again = read_columns(space.source(source), space.basis.names)
    assert np.array_equal(space.inputs(again).features, space.inputs(trained).features)


@pytest.mark.parametrize("is_label", [True, False])
def test_a_frame_with_text_and_its_outcome_are_a_mixed_table(market, is_label):
    x = people(300).drop(columns="y").assign(y=1.0)  # a feature may have the outcome's name
    truth = (x.sex == "M").to_numpy()
    market.learner.fit(data=(x, truth * (1 if is_label else 1.0)), model="linear")
    assert market.learner.predict(x)["prediction"] == pytest.approx(truth * 1, abs=0.1)
