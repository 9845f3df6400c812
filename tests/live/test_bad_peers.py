"""A live stream, and a request for one, are input like any other, however well they are signed."""

from contextlib import closing
from dataclasses import replace
from itertools import count
from unittest import mock

import numpy as np

from peer import live
from peer.daemon.serve import serving
from peer.kinds.columns import wire as columns
from peer.kinds.columns.codes import Cells
from peer.live.feed import Streams
from peer.protocol.envelope import RefusalError
from peer.protocol.states import State
from peer.transport.grpc_link import GrpcLink
from peer.v1 import envelope_pb2, live_pb2
from peer.v1 import market_pb2 as pb
from tests.faults import mutations
from tests.faults.test_bad_sellers import Forger
from tests.live.test_market import Live
from tests.live.test_seller import HOUR, LAST, Subscriber, hours, wait_for
from tests.support import all_cells

PERIOD = 4


def rows(times, code=0, width=1):
    cells = Cells(np.array(times, np.int64), np.full((len(times), width), code, np.uint8))
    return live_pb2.LiveRows(cells=columns.pack_cells(cells))


class Streamer(Forger):
    """Answers each subscription with the messages that `script` makes of its period's times."""

    def __init__(self, home):
        super().__init__(home)
        self.script, self.calls = None, 0

    def subscribe(self, call):
        self.calls += 1
        terms = self._deals.move(
            self._deals.get(call.body.deal), State.DELIVERED
        ).contract.offer.live
        times = range(terms.after + HOUR, terms.through + 1, HOUR)
        yield from map(call.reply, self.script(times))


def stage(market, script, **terms):
    game = Live(market, {"max_rounds": 3}, period=PERIOD, **terms)
    game.add("honest", 0)
    bad = game.add("bad", 1, serve=False)
    streamer = Streamer(bad.home)
    streamer.script = script
    with mock.patch.object(Streams, "subscribe", streamer.subscribe):
        market.start(bad, serving(bad.home, streamer))
    return game, streamer


def test_no_wrong_message_is_used_paid_or_kept_and_none_stops_a_forecast(market, monkeypatch):
    monkeypatch.setattr("peer.live.receiver._LONGEST_PAUSE_SECONDS", 0.001)
    times = [LAST + hour * HOUR for hour in range(1, PERIOD + 1)]
    sound = rows(times)
    wrong = [
        *map(rows, ([], [LAST], times[:1] * 2, times[::-1], [times[-1] + HOUR], [2**62])),
        rows(range(times[0], times[0] + 20_000)),
        rows(times, code=16),
        rows(times, width=2),
        pb.Catalog(),
        *(
            mutations.apply(sound, path, change)
            for path, change in mutations.edits(sound)
            if "codes" not in path or change[0] not in ("fill", "scale")
        ),
    ]
    wrong = [message for message in wrong if message != sound]  # an empty field, emptied
    left = iter(wrong)
    game, streamer = stage(market, lambda _: [next(left, rows([]))], deadline=0.01)
    game.start()
    game.play(1, 1, "honest")
    wait_for(lambda: streamer.calls > len(wrong))
    assert not game.receivers()["bad"].intake.usage.ticks
    for tick in range(2, PERIOD + 1):
        game.feed(tick, "honest")
        game.hear("honest", tick)
        assert game.observe(tick).latest.forecasts[0].sellers == ["honest"]
    paid = {seller.name: seller.paid for seller in game.finish().live.periods[0].sellers}
    assert paid["bad"] == 0 < paid["honest"]


def test_rows_crammed_into_one_step_are_paid_as_one(market):
    game, _ = stage(market, lambda times: [rows(range(times[0] - PERIOD + 1, times[0] + 1))])
    game.start()
    game.play(1, 1, "honest")
    game.set_deadline(0.01)
    game.play(2, PERIOD, "honest")
    assert game.ticks()[0]["bad"] == 1


def test_a_seller_cannot_claim_a_step_that_makes_room_for_a_flood(market, caplog):
    def finer(body):
        if isinstance(body, pb.Catalog):
            body.listings[0].column_listing.step = 1
        return preview if isinstance(body, pb.MeasurementResponse) else body

    game, streamer = stage(market, lambda _: [])
    item = streamer.shelf.items()["x"]
    cells = all_cells(item.stock, item.listing.preview_epsilon)
    shown = replace(item.stock.description, step=1).runs.preview_rows(cells.times)
    packed = columns.pack_cells(Cells(cells.times[shown], cells.codes[shown]))
    preview, streamer.forge = pb.MeasurementResponse(columns={"cells": packed}), finer
    with caplog.at_level("INFO", "peer"):
        game.start()
        game.play(1, 1, "honest")
    assert "bad is left out: it has over 4,096 values for each tick" in caplog.text
    assert list(game.receivers()) == ["honest"]


def test_a_seller_that_alters_its_listing_still_sits_out_and_is_remembered_once(market):
    def altered(body):
        if isinstance(body, pb.Catalog):
            body.listings[0].column_listing.names[0] = f"x{next(names)}"
        return body

    names = count()
    game, streamer = stage(market, lambda times: [rows(times, code=255)])
    streamer.forge = altered
    game.start()
    game.play(1, 2 * PERIOD + 1, "honest")
    assert len(game.running.setup.listings) == 2
    assert ["bad" in period for period in game.ticks()] == [True, False, True]


def test_no_field_of_a_live_offer_or_subscription_fails_the_seller(market):
    seller = market.seller("farm", live=True, cost=0)
    with seller.daemon() as owner:
        owner.append("x", hours(*range(1, 12)), np.ones(11))
    subscriber = Subscriber(market, seller)
    client, allowed = subscriber.client, list(subscriber.rows())
    link = GrpcLink(client.link.identity, seller.card(), 20, live.LIVE_SERVICE)
    market.stack.enter_context(closing(link))

    def streamed(request):
        replies = link.stream("Subscribe", link.sign(request), live_pb2.LiveRows, 20)
        return sum(reply.body.cells.times.shape[0] for reply in replies)

    def bought(terms):
        return streamed(live_pb2.Subscription(deal=client.agree(client.offer(terms)[0])))

    request = live_pb2.Subscription(deal=subscriber.deal, after=LAST)
    cases = [(streamed, mutations.apply(request, *edit)) for edit in mutations.edits(request)]
    for path, change in mutations.edits(subscriber.terms):
        if path[:1] in (("live",), ("rows",)):
            cases.append((bought, mutations.apply(subscriber.terms, path, change)))
    for after in (-(2**63), LAST - 99 * HOUR):
        cases.append((bought, pb.PriceOffer.FromString(subscriber.terms.SerializeToString())))
        cases[-1][1].live.CopyFrom(pb.LiveTerms(after=after, through=after + 10 * HOUR))
    reasons = set()
    for act, message in cases:
        try:
            assert act(message) <= len(allowed)
        except RefusalError as refusal:
            reasons.add(envelope_pb2.Reason.Name(refusal.reason))
    assert reasons == {"REASON_MALFORMED", "REASON_UNKNOWN_DEAL"}
