"""Neighbouring tables: one person is added, removed or changed."""

import math
from fractions import Fraction

import numpy as np
import opendp.prelude as dp
import pytest
from scipy.stats import beta, chisquare

from peer.kinds.keyed import KIND, wire
from peer.kinds.keyed.held import Seen
from peer.kinds.keyed.readings import CODES, UNSEEN
from peer.kinds.keyed.wire import Edition
from peer.ladder import LADDER, LN10
from peer.privacy import categories, cells, levels, mechanisms, slots
from tests.keyed_markets import Listed, customers, selling, written


def steps(noise):
    """Each rung's exact matrix from the rung above, built from the sampler's thresholds alone."""
    above = 20
    for rung, channel in noise.channels.items():
        copy, k = Fraction(channel.threshold, 2**28), channel.levels
        rows = [
            [copy * (i * k // above == j) + (1 - copy) / k for j in range(k)] for i in range(above)
        ]
        yield rung, np.array(rows)
        above = k


def joint(noise, rungs):
    """The exact chance of the codes at these rungs together, given each true content."""
    table, since, last = np.eye(20, dtype=int)[:17].astype(object), None, np.arange(20)
    for rung, step in steps(noise):
        since = step if since is None else since @ step
        if rung == max(rungs):
            table, last, since = table @ since, np.arange(step.shape[1]), None
        elif rung in rungs:
            table = (table[:, :, None] * since[last]).reshape(17, -1)
            last, since = np.arange(table.shape[1]) % step.shape[1], None
    return table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("records", "is_score"), [(500, False), (24_013, False), (5_000_000, False), (90_000, True)]
)
def test_preview_and_delivery_together_are_within_epsilon_in_exact_arithmetic(records, is_score):
    dp.enable_features("contrib")
    noise = slots.noise(records, is_score)
    for top in LADDER[:: 2 if records > 500 else 5]:
        table = joint(noise, {top, min(top, LN10)})
        assert set(table.sum(axis=1)) == {1}
        loss = math.log(max(table.max(axis=0) / table.min(axis=0)))
        # Rung 3 can keep no more than 3.5 does, which has twice the codes.
        assert top - (0.2 if top == 3 else 1e-4) <= loss + noise.cost <= top
        channel = noise.channels[top]
        oracle = dp.m.make_randomized_response(list(range(channel.levels)), channel.truthful)
        assert oracle.map(1) == pytest.approx(loss)
        assert np.allclose(slots.chances(noise, top), joint(noise, {top}).astype(float))


def test_one_person_moves_one_slot_even_among_collisions():
    rng, ids = np.random.default_rng(0), [str(at) for at in range(40)]
    hashed, own = slots.hashes(b"salt", ids), rng.integers(16, size=40, dtype=np.uint8)
    table, moved = slots.filled(hashed, own, 2, 16), []
    assert np.array_equal(table, slots.filled(hashed[::-1], own[::-1], 2, 16))
    for at in range(40):
        changed = np.where(np.arange(40) == at, own ^ 1, own)
        for other in ((np.delete(hashed, at), np.delete(own, at)), (hashed, changed)):
            moved.append(np.sum(slots.filled(*other, 2, 16) != table))
    assert set(moved) == {0, 1}


def test_the_count_and_the_cells_spend_no_more_than_the_channel_leaves(tmp_path, monkeypatch):
    spent = []

    def spy(real):
        return lambda *given: (spent.append(given[-1]), real(*given))[1]

    for module in (slots, levels, cells, categories):
        monkeypatch.setattr(module, "noisy_counts", spy(mechanisms.noisy_counts))
    monkeypatch.setattr("peer.kinds.keyed.draft.noisy_counts", spy(mechanisms.noisy_counts))
    monkeypatch.setattr(levels, "noisy_max", spy(mechanisms.noisy_max))
    settings = selling(written(tmp_path / "a.csv", customers(3000)), ["debt", "plan"])
    draft = KIND.draft(settings, 3.0, [])
    draft.summary()
    listed = Listed(settings.model_copy(update={"epsilon": 3}), draft)
    # The count, which comes first, is paid for twice.
    assert spent[0] + sum(spent) == pytest.approx(slots.noise(listed.listing.rows).cost)


@pytest.mark.parametrize("ids", [2_999, 3_001])
def test_one_person_changes_a_listing_only_through_noisy_results(tmp_path, monkeypatch, ids):
    """Given the same noisy results, a neighbouring table takes the same steps to one outline."""
    results, table = [], customers(3_001)
    monkeypatch.setattr(levels, "random_words", np.arange)

    def published(rows):
        steps = []

        def replayed(real):
            def step(figures, *public):
                if len(steps) == len(results):
                    results.append(real(figures, *public))
                steps.append((np.shape(figures), public[0], public[-1]))
                return results[len(steps) - 1]

            return step

        for module in (slots, levels, cells, categories):
            monkeypatch.setattr(module, "noisy_counts", replayed(mechanisms.noisy_counts))
        monkeypatch.setattr(levels, "noisy_max", replayed(mechanisms.noisy_max))
        data = written(tmp_path / f"{rows}.csv", table, slice(rows))
        listing = Listed(selling(data, ["debt", "plan"])).listing
        for random in ("salt", "origin"):
            listing.keyed_listing.ClearField(random)
        return steps, listing

    assert published(3_000) == published(ids)


def test_the_listed_count_is_noised_and_each_draw_has_its_own_salt(tmp_path):
    settings = selling(written(tmp_path / "a.csv", customers(2000)), ["debt"], epsilon=0.5)
    listings = [Listed(settings).listing for _ in range(6)]
    assert len({listing.keyed_listing.salt for listing in listings}) == 6
    assert len({listing.rows for listing in listings}) > 1
    noise = np.array([slots.noisy_records(2000) - 2000 for _ in range(2000)])
    assert np.abs(noise).mean() == pytest.approx(1 / slots.COUNT_EPSILON, rel=0.15)


def test_samples_follow_the_exact_joint_channel():
    rungs, records = {LN10, 3.5, 5.0}, 4000
    for content in (5, slots.ABSENT):
        drawn = slots.respond(slots.noise(records), np.full((records, 32), content, np.uint8), 5.0)
        codes = tuple(drawn[LADDER.index(rung)].ravel() for rung in sorted(rungs, reverse=True))
        expected = joint(slots.noise(records), rungs)[content].astype(float) * records * 32
        seen = np.bincount(np.ravel_multi_index(codes, (20, 10, 5)), minlength=len(expected))
        common = expected > 20
        pooled = [np.r_[x[common], x[~common].sum()] for x in (seen, expected)]
        assert chisquare(*pooled).pvalue > 1e-8


def test_sampled_outputs_of_a_member_another_value_and_a_stranger_are_within_epsilon(tmp_path):
    """Slots are independent, so each id of one real listing is a trial of its own."""
    count, top = 16_000, 3.0
    ids = np.arange(3 * count).astype(str)
    table = {"id": ids[: 2 * count], "x": np.repeat([1, 9], count)}
    listed = Listed(selling(written(tmp_path / "a.csv", table), ["x"], epsilon=top))
    edition = Edition.of(listed.listing)
    preview = wire.previewed(edition, LN10, listed.stock.measure(wire.query(edition)))
    shown, bought = (
        Seen.nothing(edition).plus(records).look_up(ids.tolist())
        for records in (preview, wire.delivered(listed.delivery(top)))
    )
    outcomes = np.where(shown == UNSEEN, 5, shown % CODES) * 5 + bought % CODES
    seen = np.array([np.bincount(group, minlength=30) for group in outcomes.reshape(3, -1)])
    least = np.nan_to_num(beta.ppf(1e-9, seen.max(axis=0), count - seen.max(axis=0) + 1))
    most = beta.isf(1e-9, seen.min(axis=0) + 1, count - seen.min(axis=0))
    allowed = top - slots.noise(edition.records).cost
    assert allowed - 0.8 < np.log((least / most).max()) <= allowed


def test_the_guesses_that_publish_shows_are_those_of_a_real_buyer():
    rng, count = np.random.default_rng(0), 20_000
    own = rng.choice(16, count, p=np.arange(1, 17) / 136).astype(np.uint8)
    hashed = slots.hashes(b"salt", [str(at) for at in range(2 * count)])
    noise = slots.noise(count)
    codes = slots.respond(noise, slots.filled(hashed[:count], own, count, 16), 3.5)[-1].ravel()
    members, strangers = codes[slots.slots_of(hashed, count * 16)].reshape(2, -1)
    by_code = [np.bincount(each, minlength=10) for each in (members, strangers)]
    by_cell = np.bincount(own // 2 * 10 + members, minlength=80).reshape(8, 10)
    found = np.max(by_code, axis=0).sum() / 2, by_cell.max(axis=0).sum(), by_cell.sum(axis=1).max()
    assert slots.guesses(noise, own, count * 16, 3.5) == pytest.approx(
        (*np.divide(found, count), 8), abs=0.02
    )
