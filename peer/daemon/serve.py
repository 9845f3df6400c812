"""Starting and stopping the server of one home."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol

from peer.base.files import exclusive
from peer.daemon import health
from peer.daemon.neighbours import Neighbours
from peer.home import obstacles
from peer.home.home import Home
from peer.home.obstacles import Obstacle
from peer.live.feed import Feed
from peer.live.protocol import FEED_SERVICE, LIVE_SERVICE
from peer.live.streams import Streams
from peer.seller import live_draws
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.transport.client import SELLER_SERVICE
from peer.transport.server import ReplayGuard, Route, Server

_GRACE_SECONDS = 5


class Role(Protocol):
    """A further job of the daemon, such as the learner's."""

    def services(self) -> Mapping[str, Sequence[Route]]: ...

    def running(self) -> AbstractContextManager[None]:
        """Do its work in the background. Leaving the block ends its streams."""

    @property
    def fault(self) -> str | None:
        """Why that work has stopped."""


def _faults(home: Home, shelf: Shelf, feed: Feed, other: Role | None) -> list[Obstacle]:
    """Why the daemon is not ready, as it sees it: it may be kept from files that its owner sees."""
    items = shelf.items(with_ticks=False)
    found = [*obstacles.faults(home), *health.of_listings(home, items, feed.fault)]
    if fault := other and other.fault:
        found.append(
            Obstacle("", f"the live market has stopped: {fault}", "mend that, and it goes on")
        )
    return found


@contextmanager
def serving(
    home: Home, service: SellerService, other: Role | None = None, feed: Feed | None = None
) -> Iterator[Server]:
    """Serve until the block ends, then give the calls under way a moment to finish."""
    listen = home.listen
    if home.ledger.refusal:
        raise home.ledger.refusal
    complaint = f"another daemon is serving {home.path}; stop it first"
    with ExitStack() as stack:
        stack.enter_context(exclusive(home.path / "daemon.lock", complaint))
        home.ledger.verify(attachments=False)
        home.restored_at()
        guard = stack.enter_context(closing(ReplayGuard(home.path / "requests.sqlite")))
        feed = feed or Feed(home, service.shelf)
        faults, observe = partial(_faults, home, service.shelf, feed, other), None
        if home.settings.metrics:
            from peer.daemon.metrics import exporting

            observe = stack.enter_context(exporting(home, service.shelf, faults))
        for listing in service.shelf.items():
            live_draws.bundle(home.ledger, listing)
        neighbours = Neighbours(home, service.shelf, faults)
        services = {
            SELLER_SERVICE: service.routes(),
            LIVE_SERVICE: Streams(home, service.shelf, feed).routes(),
            FEED_SERVICE: feed.routes(),
            **neighbours.services(),
            **(other.services() if other else {}),
        }
        server = Server(lambda: home.identity, home.trust, guard, services, listen, observe)
        stack.callback(server.stop, _GRACE_SECONDS)
        stack.enter_context(feed.running())
        stack.enter_context(neighbours.running())
        if other:
            stack.enter_context(other.running())
        yield server
