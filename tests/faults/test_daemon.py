"""A daemon among bad clocks, cut connections, rivals and signals, and what it reports."""

import json
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import pytest

from peer import Peer
from peer.base import clock, limits
from peer.base.errors import InputError, UnreachableError
from peer.protocol import cards
from peer.transport import client
from peer.transport.grpc_link import GrpcLink
from peer.v1 import market_pb2 as pb
from tests.support import SIGNALS, edit_settings, free_port


def test_a_second_daemon_on_one_home_is_refused_and_harms_nothing(market):
    seller = market.seller("farm")
    with Peer(seller.home.path) as twin, pytest.raises(InputError, match="another daemon"):
        market.start(twin)
    assert market.client(seller).listings()


@pytest.mark.parametrize("key", ["listen", "metrics"])
def test_a_port_in_use_is_named_and_leaves_the_home_free(market, key):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        taken = f"127.0.0.1:{rival.getsockname()[1]}"
        seller = market.seller("farm", serve=False, peer_settings={key: taken})
        with pytest.raises(InputError, match=f"{taken}.*`{key}`"):
            market.start(seller)
    market.start(seller)
    seller.health()


def relay(market, port, cut_after):
    """Forward connections to a port, and cut the first once it has brought back so many bytes."""
    listener = market.stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def pump(source, sink, allowance):
        with suppress(OSError), source:
            while allowance and (data := source.recv(min(allowance, 4096))):
                sink.sendall(data)
                allowance -= len(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            for allowance in (cut_after, 2**30, 2**30):
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far, 2**30), (far, near, allowance)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_delivery_that_is_cut_resumes_where_it_stopped(market, monkeypatch):
    port = free_port()
    seller = market.seller("farm", peer_settings={"listen": f"127.0.0.1:{port}"})
    edit_settings(seller, seller.card().address, relay(market, port, cut_after=30_000))
    market.learner.trust(seller.card())
    asked, stream = [], GrpcLink.stream

    def noted(link, method, request, *rest):
        asked.append(pb.DeliveryRequest.FromString(request.body).first_chunk)
        return stream(link, method, request, *rest)

    monkeypatch.setattr(GrpcLink, "stream", noted)
    assert market.buy(max_rounds=3).sellers[0].paid > 0
    assert len(asked) > 2
    assert max(asked) > 0
    assert [deal.state for deal in seller.ledger()] == ["settled"] * 2


class Skewed:
    """The clock module, for a peer whose clock is wrong."""

    def __init__(self, seconds):
        self.now = lambda: clock.now() + seconds * limits.MICROS_PER_SECOND

    def __getattr__(self, name):
        return getattr(clock, name)


def test_a_purchase_bears_some_clock_skew_and_names_more(market, monkeypatch):
    market.seller("farm")
    monkeypatch.setattr(client, "clock", Skewed(-3_600))
    with pytest.raises(UnreachableError, match=r"36\d\d s behind.*synchronise"):
        market.buy()
    monkeypatch.setattr(client, "clock", Skewed(250))
    assert market.buy().sellers[0].paid > 0


def test_a_card_or_certificate_from_the_future_blames_the_clocks(market):
    seller = market.seller("farm", serve=False)
    next_week = clock.from_datetime(datetime.now(UTC) + timedelta(days=7))
    own = seller.home.identity
    with pytest.raises(InputError, match="ahead of this clock"):
        market.learner.trust(cards.issue(own, "farm", "", next_week))
    (seller.home.path / "tls.pem").write_bytes(cards.new_tls_pem(own.id, next_week))
    market.start(seller)
    with pytest.raises(UnreachableError, match="correct the clock"):
        market.client(seller).listings()


def scrape(address, timeout=20):
    with closing(HTTPConnection(address, timeout=timeout)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def is_stuck(metrics):
    """A scrape reads the ledger, so it stalls once a call is waiting to write there."""
    try:
        scrape(metrics, timeout=1)
    except TimeoutError:
        return True
    return False


@pytest.mark.slow
def test_a_real_daemon_reports_no_secret_and_finishes_its_call_on_sigterm(market, refused):
    metrics = f"127.0.0.1:{free_port()}"
    terms = {"cost": 0.7319, "leakage": 0.2583, "min_price": 6.917, "epsilon": 5.713}
    seller = market.seller("farm", serve=False, peer_settings={"metrics": metrics}, **terms)
    daemon = market.spawn(seller, "--json-logs", stderr=subprocess.PIPE, text=True)
    assert market.buy().sellers[0].bought
    caller = market.client(seller)
    with refused("UNKNOWN_LISTING"):
        caller.preview("\n{forged}")
    edit_settings(seller, "0.7319", "-0.7319")
    with refused("INTERNAL"):
        caller.listings()
    edit_settings(seller, "-0.7319", "0.7319")
    shown = scrape(metrics)
    assert 'peer_deals{role="seller",state="settled"} 2.0' in shown
    assert 'peer_call_seconds_count{method="Agree",outcome="OK"} 2.0' in shown
    assert 'count{method="Measure",outcome="REASON_UNKNOWN_LISTING"} 1.0' in shown

    # Holding the ledger keeps an Agree under way while the signal arrives.
    contract, _ = caller.offer(caller.terms())
    with closing(sqlite3.connect(seller.home.ledger.path)) as lock, ThreadPoolExecutor() as pool:
        lock.execute("BEGIN IMMEDIATE")
        agreed = pool.submit(caller.agree, contract)
        while not is_stuck(metrics):
            time.sleep(0.05)
        daemon.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        lock.rollback()
        assert agreed.result() == seller.ledger()[-1].deal
    log = daemon.communicate(timeout=60)[1]
    assert daemon.returncode == 0
    lines = [json.loads(line) for line in log.splitlines()]
    assert {tuple(line) for line in lines} == {("time", "level", "message")}
    assert lines[-1]["message"] == "stopped"
    keys = (seller.home.identity.signing_pem, seller.home.identity.tls_pem)
    secrets = [*map(str, terms.values()), *(key.decode().splitlines()[1] for key in keys)]
    labels = " ".join(line.rpartition(" ")[0] for line in shown.splitlines() if "le=" not in line)
    assert not [text for text in (*secrets, *map(str, SIGNALS[0])) if text in log + labels]
