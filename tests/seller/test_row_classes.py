"""What a row listing tells of its class names, and what choosing them spends."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from peer import Peer, ladder
from peer.base.errors import InputError
from peer.home import draws
from peer.kinds.rows.draft import draw_block
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.wire import purchase
from peer.privacy import discovery, frame, moments
from peer.privacy.mechanisms import DELTA, budget, delta_at
from peer.privacy.sums import sum_rows
from tests.row_markets import buy, clusters, failed, learner, publish, save

SECRET = "a diagnosis that one person has"
NAMES = np.array(["flu", "cold", "mumps", "gout"], "U40")


@pytest.fixture
def seller(tmp_path):
    with Peer.init(tmp_path / "home", name="clinic") as peer:
        yield peer


def published(seller, path, **terms):
    terms = {"name": "shop", "epsilon": 5, "preview_epsilon": 3} | terms
    summary = seller.publish(data=path, **terms).summary
    return summary, RowStock(draws.blocks(seller.home.ledger), 3.0)


def test_a_rare_name_is_neither_stored_nor_listed(seller, tmp_path):
    x, y = clusters(1_400, 0)
    labels = NAMES[y]
    labels[7] = SECRET
    summary, stock = published(seller, save(tmp_path, x, labels))
    assert stock.description.classes == ("cold", "flu", "gout", "mumps", "")
    assert summary["Public class names"].startswith("'cold', 'flu', 'gout', 'mumps' (selected")
    assert SECRET in summary["Without a label"]
    assert "`classes`" in summary["Without a label"]
    assert SECRET not in draws.blocks(seller.home.ledger)[0]["classes"]


def test_the_names_drawn_are_those_of_the_summary(seller, tmp_path):
    # Each class is as likely to be selected as not, so no second selection would agree.
    y = np.arange(60 * 123) % 60
    summary, stock = published(seller, save(tmp_path, clusters(len(y), 0)[0], y))
    names = stock.description.classes[:-1]
    assert 5 < len(names) < 55
    assert summary["Public class names"].startswith(", ".join(map(repr, names)) + " (")
    assert list(names) == sorted(names, key=int)


def test_many_rows_of_one_person_do_not_make_a_name_public(seller, tmp_path):
    x, y = clusters(3_000, 0)
    persons = np.minimum(np.arange(3_000), 1_500)
    path = save(tmp_path, x, np.where(persons == 1_500, SECRET, NAMES[y]), who=persons)
    _, stock = published(seller, path, person="who", rows_per_person=100)
    assert set(stock.description.classes) == {*NAMES, ""}


def test_declared_names_are_listed_and_other_rows_pass_the_audit(seller, tmp_path):
    x, y = clusters(5_000, 0)
    path = save(tmp_path, x, NAMES[y])
    summary, stock = published(seller, path, classes=["flu", " cold", "rabies"])
    assert stock.description.classes == ("cold", "flu", "rabies", "")
    assert summary["Declared, but in no row"] == "'rabies'"
    own_x, own_y = clusters(2_000, 1)
    delivery, checks = buy(learner(save(tmp_path, own_x, NAMES[own_y])), stock)
    assert not failed(checks)
    true = [np.mean(y == 1), np.mean(y == 0), 0, np.mean(y > 1)]
    assert np.allclose(
        purchase(delivery).bought.totals, true, atol=6 * purchase(delivery).bought.totals_noise
    )


def test_declared_names_are_pinned(seller, tmp_path):
    published(seller, save(tmp_path, *clusters(50, 0)), classes=[2, 1])
    settings = seller.home.settings_path
    assert seller.prepare(name="shop").summary["Public class names"] == "'1', '2'"
    settings.write_text(settings.read_text().replace('"2"', '"3"'))
    with Peer(tmp_path / "home") as edited, pytest.raises(InputError, match="`classes` was"):
        edited.prepare(name="shop")


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ([], "large enough.*declare them in `classes`"),
        (["flu"], "no row of .* has a label in `classes`"),
        ([1, "1.0"], "named twice"),
        ([1, " "], "no row can have"),
        (["a\nb"], "no row can have"),
        ([[1]], "text or a number"),
        (["a" * 2_001], "shorten it"),
        (list(range(1_000)), "999"),
    ],
)
def test_unusable_classes_are_refused_before_any_draw(seller, tmp_path, declared, words):
    with pytest.raises(InputError, match=words):
        published(seller, save(tmp_path, *clusters(8, 0)), classes=declared)
    assert not draws.blocks(seller.home.ledger)


def test_classes_need_labels(seller, tmp_path):
    with pytest.raises(InputError, match="`classes` needs"):
        published(seller, save(tmp_path, clusters(8, 0)[0]), classes=["flu"])


@pytest.mark.parametrize("declared", [[], [0, 1]])
@pytest.mark.parametrize("slots", [1, 4])
def test_names_and_frame_spend_their_budget_and_no_more(
    seller, tmp_path, monkeypatch, slots, declared
):
    spent = []

    def sampler(sensitivity):
        def draw(sigma, count):
            spent.append((sensitivity / sigma) ** 2)
            return np.zeros(count, np.int64)

        return draw

    monkeypatch.setattr(frame, "discrete_gaussian", sampler(2 * 2**14))
    monkeypatch.setattr(discovery, "discrete_gaussian", sampler(math.sqrt(2) * slots * 2**10))
    path = save(tmp_path, *clusters(1_000, 0), who=np.arange(1_000))
    published(seller, path, person="who", rows_per_person=slots, classes=declared)
    assert sum(spent) == pytest.approx(0.08**2)


@pytest.mark.parametrize("slots", [1, 100])
def test_lone_names_fit_in_the_delta_that_every_rung_leaves(monkeypatch, slots):
    def selected(sigmas):
        """Whether a name that fills one person's slots passes with this much noise."""
        monkeypatch.setattr(
            discovery, "discrete_gaussian", lambda s, n: np.full(n, int(sigmas * s))
        )
        return len(discovery.select_classes(np.array([0]), np.array([slots]), slots, 9))

    spare = min(DELTA - delta_at(rung, math.sqrt(budget(rung))) for rung in ladder.LADDER)
    least = norm.isf(spare / 2 / slots)
    assert not selected(least)
    assert selected(least + 0.2)


def test_selection_has_the_documented_chances():
    sizes = np.repeat([1, 100, 150], 2_000)
    picked = discovery.select_classes(np.repeat(np.arange(6_000), sizes), None, 1, 6_000)
    assert np.allclose(np.bincount(picked // 2_000) / 2_000, [0, 0.15, 0.9], atol=0.05)


def test_one_person_with_most_rows_does_not_move_the_centre(seller, tmp_path):
    persons = np.minimum(np.arange(30_000), 5_000)
    x = np.where((persons == 5_000)[:, None], [0.0, 1.0], [1.0, 0.0])
    _, stock = published(seller, save(tmp_path, x, who=persons), person="who")
    assert np.allclose(stock.description.frame.centre, [1, 0], atol=0.06)


def release_1_block(x, labels):
    names, y = np.unique(labels, return_inverse=True)
    within = frame.estimate_frame(x)
    block = draw_block(within, sum_rows(within, x, y, len(names)), 5.0, "", names.tolist())
    return {**block, "version": np.array(1)}


@pytest.mark.parametrize(("rare", "dimension"), [(1, 24), (300, 24), (300, 200)])
def test_release_1_hides_unsupported_names_and_passes_the_audit(tmp_path, rare, dimension):
    x, y = clusters(1_000, 0, dimension=dimension)
    labels = NAMES[y]
    labels[:rare] = [f"a rare one, {number}" for number in range(rare)]
    block = release_1_block(x, labels)
    # One stored share in a million supports a lone name; none does here.
    block["rung_7"][-rare - 4 : -4] = np.minimum(block["rung_7"][-rare - 4 : -4], 0.04)
    stock = RowStock([block], 3.0)
    assert stock.description.classes == ("cold", "flu", "gout", "mumps", "")
    own_x, own_y = clusters(2_000, 1, dimension=dimension)
    task = learner(save(tmp_path, own_x, NAMES[own_y]))
    for rung in (0.5, 5.0):
        delivery, checks = buy(task, stock, rung)
        assert "delivery" not in failed(checks)
        stored = block[f"rung_{ladder.LADDER.index(rung)}"]
        assert np.array_equal(purchase(delivery).bought.totals[:-1], stored[-4:])
        assert list(stock.chunks(rung, [0])) == list(RowStock([block], 1.0).chunks(rung, [0]))


def test_release_1_is_served_as_stored_if_every_name_is_supported():
    block = release_1_block(*clusters(1_000, 0))
    stock = RowStock([block], 3.0)
    assert stock.description.classes == ("0", "1", "2", "3")
    assert np.array_equal(stock.values(0.5), block["rung_0"])


def test_release_1_with_no_supported_name_is_not_for_sale():
    stock = RowStock([release_1_block(*clusters(3, 0))], 3.0)
    assert not stock.describe().for_sale
    assert len(stock.values(5.0)) == moments.value_count(24, 0)


def test_the_unnamed_class_is_listed_even_if_it_is_empty(tmp_path):
    assert publish(save(tmp_path, *clusters(50, 0))).description.classes == (*"0123", "")
