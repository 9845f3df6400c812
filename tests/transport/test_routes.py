"""What can lie between two peers: a proxy, a tunnel that leads nowhere, a slow link."""

import base64
import socket
import threading
import time
from contextlib import closing, suppress

import pytest

from peer.base import limits
from peer.base.errors import InputError, UnreachableError
from peer.transport import client
from peer.v1 import market_pb2 as pb
from tests.support import edit_settings, free_port


def listening(market, handle):
    """Serve each connection to a local port in a thread of its own. Return the address."""
    listener = market.stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def serve(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def splice(near, port, pause=0.0):
    """Carry both ways. Replies pause for so long after each 4 kB."""

    def pump(source, sink, pause):
        with suppress(OSError):
            while data := source.recv(4_096):
                sink.sendall(data)
                time.sleep(pause)
            sink.shutdown(socket.SHUT_WR)

    with socket.create_connection(("127.0.0.1", port)) as far:
        threading.Thread(target=pump, args=(near, far, 0), daemon=True).start()
        pump(far, near, pause)


def behind(market, address, **terms):
    """A seller whose card has an address that is not where it listens, and that port."""
    port = free_port()
    seller = market.seller("farm", peer_settings={"listen": f"127.0.0.1:{port}"}, **terms)
    edit_settings(seller, seller.card().address, address(port))
    market.learner.trust(seller.card())
    return seller, port


def set_proxy(peer, url):
    peer.home.settings_path.write_text(f'name = "learner"\nproxy = "{url}"\n')


@pytest.mark.slow
def test_a_purchase_goes_through_the_proxy_whatever_the_environment_says(market, monkeypatch):
    monkeypatch.setenv("no_proxy", "*,farm.invalid")
    seller, port = behind(market, lambda _: "farm.invalid:7401")
    asked, login = set(), base64.b64encode(b"ann:p@ss")

    def connect(connection):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += connection.recv(1) or b"\r\n"
        asked.add(b" ".join(head.split()[:2]))
        if login not in head:
            return connection.sendall(b"HTTP/1.1 407 No\r\n\r\n")
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return splice(connection, port)

    proxy = listening(market, connect)
    set_proxy(market.learner, f"http://ann:wrong@{proxy}")
    fault = market.learner.browse().unreachable["farm"]
    assert f"the proxy at {proxy} answered 407" in fault
    assert "wrong" not in fault
    set_proxy(market.learner, f"http://ann:p%40ss@{proxy}")
    assert market.buy().sellers[0].bought
    market.learner.join(seller.roster(seller.card(), market.learner.card()))
    seller.renew()
    assert market.learner.browse().unreachable == {}
    assert asked == {b"CONNECT farm.invalid:7401"}
    edit_settings(seller, 'name = "farm"', f'name = "farm"\nproxy = "http://{proxy}"')
    seller.health()  # its own daemon is dialled directly


def test_the_environments_proxy_is_ignored(market, monkeypatch):
    visits = []
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{listening(market, visits.append)}")
    monkeypatch.delenv("no_proxy", raising=False)
    market.seller("farm")
    assert (len(market.learner.browse().listings), visits) == (1, [])


@pytest.mark.parametrize("url", ["socks5://a:1", "a:1", "http://a", "http://a:1/path"])
def test_a_proxy_that_cannot_be_used_is_refused(market, url):
    with pytest.raises(InputError, match="http://host:port"):
        market.peer("lab", proxy=url)


def test_a_stopped_seller_behind_a_tunnel_is_not_said_to_distrust(market):
    seller, _ = behind(market, lambda port: listening(market, lambda near: splice(near, port)))
    seller.untrust("learner")
    assert "does not trust you" in market.learner.browse().unreachable["farm"]
    market.stop(seller)
    assert "no peer answered behind it" in market.learner.browse().unreachable["farm"]


@pytest.mark.slow
def test_a_reply_that_is_on_its_way_may_outlast_the_timeout(market):
    def slowly(port):
        return listening(market, lambda near: splice(near, port, pause=0.15))

    seller, _ = behind(market, slowly, terms="é" * limits.MAX_TERMS_CHARS)  # 40 kB, in 1.5 s
    with closing(market.learner.home.dial(seller.card(), 20)) as link:
        link.call("Describe", pb.CatalogRequest(), pb.Catalog)
        link.timeout = 1.2
        assert link.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.body.listings


def test_a_streams_timeout_is_for_each_reply_and_not_for_the_readers_own_time(market):
    seller = market.seller("farm", require_firm=False, live=True)
    client = market.client(seller)
    request = client.link.sign(pb.DeliveryRequest(deal=client.agree()))
    for reply in client.link.stream("Deliver", request, pb.Chunk, 1.5):
        time.sleep(1.7 * reply.body.last)
    silent = listening(market, lambda connection: connection.recv(2**16) and time.sleep(30))
    mute = market.client(market.peer("mute", address=silent)).link
    with pytest.raises(UnreachableError, match="did not answer in time"):
        next(mute.stream("Deliver", request, pb.Chunk, 0.2))


def test_a_download_goes_on_while_data_comes_and_no_longer(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(client.time, "monotonic", lambda: now[0])
    download = client.Download(10, 20 * 2**20)
    for chunk in range(20):
        now[0] += 2**20 / 45_000  # what is left of 50 kB/s after the packets' headers
        assert download.patience > 2**20 / 45_000
        download.advance(2**20)
        assert not download.is_late
        if chunk == 3:
            now[0] += 30
            assert download.is_worth_resuming()
    assert download.is_worth_resuming()
    now[0] += 11
    assert not download.is_worth_resuming()

    padded = client.Download(10, 10_000)
    padded.advance(2**30)
    now[0] += 12
    assert padded.is_late
