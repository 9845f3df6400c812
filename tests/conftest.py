import logging
import os

# The suite runs in parallel processes, whose BLAS threads would only fight for the same cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import random
import secrets
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from peer.cli.main import main
from peer.kinds.keyed import draft, labels
from peer.privacy import mechanisms
from peer.protocol.envelope import RefusalError
from peer.v1 import envelope_pb2
from tests.support import Market, free_port


def pytest_addoption(parser):
    parser.addoption("--noise", default="0", help="a seed for the privacy noise, or `real`")


def _seed_noise(config, name):
    """In this process only. Each test and fixture gets the same noise, whatever ran before it."""
    if (seed := config.getoption("--noise")) != "real":
        mechanisms.os = SimpleNamespace(urandom=random.Random(f"{seed} {name}").randbytes)
        # Salts, samples and the seeds of purchases decide verdicts too.
        salts, samples, seeds = (random.Random(f"{seed} {name} {at}") for at in range(3))
        draft.secrets = labels.secrets = SimpleNamespace(token_bytes=salts.randbytes)
        secrets.choice, secrets.randbits = samples.choice, seeds.getrandbits


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    _seed_noise(request.config, f"{request.node.nodeid} {fixturedef.argname}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _seed_noise(item.config, item.nodeid)


@pytest.fixture(autouse=True)
def _default_log():
    """A command run in this process sets up the log, which the next test must not inherit."""
    yield
    logger = logging.getLogger("peer")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def market(tmp_path):
    market = Market(tmp_path)
    with market.stack:
        yield market


@pytest.fixture
def farm(market):
    """A seller that is trusted and serves, and has listed nothing yet."""
    seller = market.peer("farm", address=f"127.0.0.1:{free_port()}")
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    market.start(seller)
    return seller


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process, and return its status, output and errors."""
    for setting in ("gc.set_threshold", "atexit.register", "signal.signal"):
        monkeypatch.setattr(setting, lambda *_: None)

    def run(peer, *words):
        monkeypatch.setattr(sys, "argv", ["peer", *map(str, words), "--home", str(peer.home.path)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def refused():
    """`with refused("STALE"):` expects a refusal for that reason."""

    @contextmanager
    def expect(reason, match=None):
        with pytest.raises(RefusalError, match=match) as caught:
            yield
        assert envelope_pb2.Reason.Name(caught.value.reason) == f"REASON_{reason}"

    return expect
