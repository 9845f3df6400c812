"""A learner that only queries row listings: learner.py {rounds,rate} HOME PORT..."""

import statistics
import sys
from functools import partial

import numpy as np

from peer import Peer
from peer.base import limits
from peer.learner.candidate import at_once
from peer.protocol.arrays import pack, unpack
from peer.v1 import market_pb2 as pb
from peer.v1 import rows_pb2
from scripts.benchmarks.actors import orders
from scripts.benchmarks.actors.orders import DIMENSION, DIRECTIONS
from scripts.benchmarks.table import seconds_of

MATRIX = np.random.default_rng(0).uniform(-0.07, 0.07, (DIRECTIONS, DIMENSION)).astype(np.float32)


def new_query():
    return pb.Query(listing="rows", rows=rows_pb2.RowQuery(directions=pack(MATRIX, np.float32)))


def measure(query, link):
    answer = link.call("Measure", query, pb.MeasurementResponse).reply.body.rows
    return unpack(answer.second, np.float32, (DIRECTIONS, DIRECTIONS), "the answer")


def rounds(links):
    def one_round():
        at_once(partial(measure, new_query()), links)

    for (count,) in orders.orders():
        orders.answer(statistics.median(seconds_of(one_round) for _ in range(count)))


def rate(links):
    call = partial(measure, new_query(), *links)
    for count, threads in orders.orders():
        orders.answer(orders.calls_a_second(call, count, threads))


def main(job, home, *ports):
    with Peer(home) as peer:
        for port in ports:
            orders.wait_for(int(port))
        links = [peer.home.dial(card, limits.TIMEOUT_SECONDS) for card in peer.trusted()]
        {"rounds": rounds, "rate": rate}[job](links)


if __name__ == "__main__":
    main(*sys.argv[1:])
