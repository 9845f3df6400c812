"""Starting and stopping the server of one home."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from peer.errors import InputError
from peer.home import Home
from peer.seller.service import SellerService
from peer.store.lock import exclusive
from peer.wire.client import SELLER_SERVICE
from peer.wire.replay import ReplayGuard
from peer.wire.server import Server

_GRACE_SECONDS = 5


@contextmanager
def serving(home: Home, service: SellerService) -> Iterator[Server]:
    """Serve until the block ends, then give the calls under way a moment to finish."""
    listen = home.settings.listen or home.settings.address
    if not listen:
        raise InputError(
            f'this peer has no address; set address = "host:port" in {home.settings_path}'
        )
    complaint = f"another daemon is serving {home.path}; stop it first"
    with (
        exclusive(home.path / "daemon.lock", complaint),
        closing(ReplayGuard(home.path / "requests.sqlite")) as guard,
    ):
        server = Server(
            home.identity, home.trust, guard, {SELLER_SERVICE: service.routes()}, listen
        )
        try:
            yield server
        finally:
            server.stop(_GRACE_SECONDS)
