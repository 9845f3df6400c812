"""The guards on what one row, or one person, of a row listing can lose."""

import numpy as np
import pytest

from peer.base.errors import InputError
from tests.row_markets import clusters, customers, save


@pytest.fixture
def shop(market):
    return market.peer("shop")


@pytest.mark.parametrize("dimension", [8, 300])
def test_normalised_embeddings_are_the_same_records(shop, tmp_path, dimension):
    (x, y), other = (clusters(300, seed, dimension=dimension) for seed in (0, 1))
    terms = {"epsilon": 3, "classes": [0]}
    shop.publish(data=save(tmp_path, x, y), **terms)
    with pytest.raises(InputError, match="already drawn"):
        shop.publish(data=save(tmp_path, x / np.linalg.norm(x, axis=1, keepdims=True), y), **terms)
    assert shop.publish(data=save(tmp_path, *other), **terms).total_epsilon == 3


def test_the_same_persons_in_another_file_are_the_same_records(shop, tmp_path):
    def publish(seed, first):
        data = save(tmp_path, *clusters(300, seed), who=first + np.arange(300))
        return shop.publish(data=data, epsilon=3, classes=[0], person="who")

    publish(0, 0)
    with pytest.raises(InputError, match="already drawn"):
        publish(1, 290)
    assert publish(1, 300).total_epsilon == 3


def test_rows_that_repeat_an_id_need_a_person_or_a_yes(shop, tmp_path):
    rows = customers(6_000, 0)
    rows["customer_id"] //= 3
    rows.to_csv(tmp_path / "rows.csv", index=False)
    terms = {"data": tmp_path / "rows.csv", "label": "default", "epsilon": 8}
    with pytest.raises(InputError, match="up to 3 rows share one 'customer_id'"):
        shop.prepare(**terms)
    assert shop.prepare(**terms, person="customer_id").new_records == 2_000
    assert shop.prepare(**terms, per_row=True).new_records == 6_000
