import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from peer import ladder
from peer.base.errors import InputError
from peer.cli.schema import command
from peer.data.mixed import open_mixed
from peer.data.source import Source
from peer.kinds.rows import KIND, public
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.wire import from_chunks
from peer.privacy import moments
from peer.privacy.frame import Frame
from tests.row_markets import customers, publish, save_table, seller_settings

TERMS = {"label": "default", "ignore": ["spend"], "classes": ["no", "yes"]}


def draft(folder, rows, **terms):
    return RowDraft(seller_settings(save_table(folder, rows), **TERMS | terms), 5.0)


def read(folder, text, **settings):
    (folder / "t.csv").write_text(text)
    return open_mixed(Source(data=folder / "t.csv", label="y", **settings), None)


def test_cells_are_read_one_by_one(tmp_path):
    text = (
        'zip,pay,kind,y\n01234,"$1,200.50",Big  Box,a\n1234,?,big box,b\n99,12%,NA,a\n7,many,-,a\n'
    )
    columns = read(tmp_path, text, categorical=[1], missing=["-"]).columns
    zips, pay, kinds = columns.values()
    assert zips.texts[zips.which].tolist() == ["01234", "1234", "99", "7"]
    assert np.array_equal(pay.numbers[pay.which], [1200.5, np.nan, 0.12, np.nan], equal_nan=True)
    assert kinds.texts[kinds.which].tolist() == ["big box", "big box", "NA", ""]


@pytest.mark.parametrize(
    ("header", "row", "settings", "is_mixed"),
    [
        ("f0,f1,y", "1,2", {}, False),
        ("f0,f1,y", "1,", {}, True),
        ("f0,town,y", "1,Oslo", {}, True),
        ("age,pay,y", "1,2", {}, True),
        ("age,pay,y", "1,2", {"vector": ["age", "pay"]}, False),
        ("age,pay,y", "1,2", {"space": "agreed"}, False),
        (",".join(f"e{at}" for at in range(16)) + ",text,y", "0.5," * 16 + "words", {}, False),
    ],
)
def test_a_file_is_taken_for_a_table_or_for_embeddings(tmp_path, header, row, settings, is_mixed):
    assert bool(read(tmp_path, f"{header}\n{row},a\n{row},b\n", **settings)) == is_mixed


def test_the_summary_shows_all_that_is_public_and_a_rare_category_is_not(tmp_path):
    rows = customers(4000, 0)
    rows.loc[7, ["job"]] = "the only astronaut"
    drafted = draft(tmp_path, rows)
    lines, stock = drafted.summary(), RowStock([drafted.draw()], 3.0)
    assert "mixed table" in lines["Read as"]
    assert "In 1 rows, 'the only astronaut' share" in lines["Column 'job'"]
    assert b"astronaut" not in stock.describe().SerializeToString()
    assert not stock.describe().HasField("row_listing")
    fields = stock.description.schema.fields
    assert [field.name for field in fields] == ["age", "income", "job", "owner"]
    for field in fields:
        shown = [*(f"{knot:.10g}" for knot in field.knots), *map(repr, field.categories)]
        assert ", ".join(shown) in lines[f"Column {field.name!r}"]


def test_the_moments_are_the_two_way_tables_with_their_stated_noise(tmp_path, monkeypatch):
    monkeypatch.setattr("peer.kinds.rows.draft.estimate_frame", lambda x, *_: Frame(0 * x[0], 1.0))
    rows = customers(400, 0).assign(**{f"c{n}": np.arange(400) % 5 for n in range(12)})
    path = save_table(tmp_path, rows)
    stock = publish(path, **TERMS)
    listed, mixed = stock.description, open_mixed(seller_settings(path, **TERMS), None)
    assert listed.table.schema_budget == moments.schema_allowance(3.0)
    x = listed.schema.encode(mixed.columns)
    for rung in (1.0, 5.0):
        found = from_chunks(list(stock.chunks(rung, [0])), listed, rung)
        errors = (found.second - x.T @ x / len(x))[np.triu_indices(x.shape[1], 1)]
        assert errors.std() / found.noise.second == pytest.approx(
            1, abs=4.5 / np.sqrt(len(errors) * 2)
        )


def test_each_person_has_one_say_in_the_schema(tmp_path):
    rows = customers(4000, 0).assign(customer_id=np.maximum(np.arange(4000), 1000))
    rows.loc[:1000, "job"] = "one person's"
    lines = draft(tmp_path, rows, person="customer_id").summary()
    assert "one person's" not in lines["Column 'job'"].partition("privately")[0]


def test_the_schema_spends_what_the_listing_states(tmp_path, monkeypatch):
    spent, find = [], public.find_fields
    monkeypatch.setattr(public, "find_fields", lambda c, b, s: spent.append(b) or find(c, b, s))
    stock = RowStock([draft(tmp_path, customers(2000, 0)).draw()], 3.0)
    assert spent == [stock.description.table.schema_budget]


def test_a_preview_cannot_be_lowered_beneath_its_schema(tmp_path):
    block = draft(tmp_path, customers(2000, 0)).draw()
    assert RowStock([block], ladder.LN10).describe().for_sale
    listing = RowStock([block], 3.0).describe()
    listing.preview_epsilon = 3
    assert KIND.least_rung(listing) == ladder.LN10
    with pytest.raises(InputError, match="raise `preview_epsilon`"):
        RowStock([block], 1.0)


def test_a_drafted_schema_is_shared_and_costs_no_privacy(tmp_path):
    sample, schema = save_table(tmp_path, customers(60, 9)), tmp_path / "schema.toml"
    arguments = [str(sample), "--label", "default", "--ignore", "spend", "-o", str(schema)]
    assert CliRunner().invoke(command, arguments).exit_code == 0
    first, second = (
        RowStock(
            [draft(tmp_path, customers(30, seed), schema=schema).draw()], 0.5
        ).description.table
        for seed in (1, 2)
    )
    assert first == second
    assert first.schema_budget == 0
    assert first.schema.fields[2].categories == ("", *"abcdefg")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("age = [", "is not TOML"),
        ("age = 3", "'age' needs `knots`"),
        ("[age]\nknots = [2, 1]", "do not rise"),
        ("[age]\nknots = [1]\ncategories = ['a']", "both"),
        ("[height]\nknots = [1]", "declares none of the columns"),
        (f"[age]\nknots = {list(range(600))}", "declare fewer"),
    ],
    ids=range(6),
)
def test_a_bad_schema_is_refused(tmp_path, text, words):
    (tmp_path / "schema.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        draft(tmp_path, customers(50, 0), schema=tmp_path / "schema.toml")


def test_a_table_too_small_for_a_private_schema_is_told_to_declare_one(tmp_path):
    rows = pd.DataFrame({"job": [*"abcdefghij"], "default": "no", "spend": 1})
    with pytest.raises(InputError, match="`peer schema`"):
        # The column passes for one of numbers by luck about half of the time.
        [draft(tmp_path, rows) for _ in range(40)]


def test_fingerprints_tell_a_copy_from_other_persons_who_are_alike(tmp_path):
    def prints(rows):
        return set(
            draft(tmp_path, rows[["age", "job", "owner", "default", "spend"]]).fingerprints()
        )

    rows, others = (
        customers(1500, seed).assign(age=lambda r: r.age + r.index % 9 * 99) for seed in (0, 1)
    )
    whole = prints(rows)
    assert whole & prints(rows.sample(frac=1, random_state=0))
    assert whole & prints(rows[300:900])
    assert not whole & prints(others)


def test_a_forgotten_label_is_not_published_as_a_feature(tmp_path):
    path = save_table(tmp_path, customers(50, 0).rename(columns={"default": "Class"}))
    with pytest.raises(InputError, match="'Class' seems to hold labels"):
        RowDraft(seller_settings(path, kind="rows"), 5.0)


@pytest.mark.parametrize("cell", ["\uff11", "1\u00a0", "1.0", "1e0", "$1", "one", "1e200"])
def test_one_cell_does_not_change_how_the_others_are_read(tmp_path, cell):
    def others(first):
        values = read(tmp_path, f"n,y\n7,a\n{first},a\n" + "1,a\n2.5,b\n" * 3).columns["n"]
        return values.texts[values.which][2:].tolist(), values.numbers[values.which][2:].tolist()

    assert others(cell) == others("1") == (["1", "2.5"] * 3, [1, 2.5] * 3)


@pytest.mark.parametrize("cell", ["1,5", "1.5"])
def test_one_cell_does_not_pick_the_decimal_mark_for_many(tmp_path, cell):
    with pytest.raises(InputError, match="set `decimal`"):
        read(tmp_path, f"pay;y\n{cell};a\n" + "45,000;a\n30,000;b\n" * 25)
