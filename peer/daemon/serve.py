"""The server of one home, and what every daemon does with other peers, whatever it trades."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from peer.base.errors import PeerError
from peer.base.files import exclusive
from peer.daemon import status
from peer.daemon.jobs import LearnerService
from peer.home import membership, obstacles, reconciling
from peer.home.home import DAEMON_LOCK, Home
from peer.home.obstacles import Obstacle
from peer.home.reconciling import Book, Comparison
from peer.learner import recovery
from peer.live import FEED_SERVICE, LIVE_SERVICE
from peer.live.feed import Feed, Streams
from peer.seller import controls, live_draws
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.transport.client import SELLER_SERVICE
from peer.transport.server import Call, ReplayGuard, Route, Server
from peer.v1 import accounts_pb2 as accounts
from peer.v1 import envelope_pb2 as wire
from peer.v1 import roster_pb2 as roster

log = logging.getLogger("peer")

_POLL_SECONDS = 1
_NEWS_SECONDS = 30
_RESTORED_SECONDS = 300
_ACCOUNTS_SECONDS = 3_600
_GRACE_SECONDS = 5


class Neighbours:
    """It keeps rosters, cards and accounts in step with other peers."""

    def __init__(self, home: Home, shelf: Shelf, faults: Callable[[], list[Obstacle]]) -> None:
        self._home, self._shelf, self._faults = home, shelf, faults
        self._stopped = threading.Event()

    def services(self) -> Mapping[str, Sequence[Route]]:
        return {
            membership.SERVICE: [Route("Sync", roster.News, self._sync, for_guests=True)],
            reconciling.SERVICE: [
                Route("Compare", accounts.Summary, self._compare),
                Route("Exchange", accounts.Records, self._exchange),
                Route("Explain", accounts.StandingRequest, self._explain),
            ],
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """A restored home catches up first, or its live market would sign for periods again."""
        _attempt(lambda: recovery.after_restore(self._home))
        worker = threading.Thread(target=self._keep_up, daemon=True)
        worker.start()
        try:
            yield
        finally:
            self._stopped.set()
            worker.join()

    def _sync(self, call: Call[roster.News]) -> wire.Signed:
        membership.absorb(self._home, call.caller, call.body)
        return call.reply(membership.news_for(self._home, call.caller.id, call.body.held))

    def _compare(self, call: Call[accounts.Summary]) -> wire.Signed:
        return call.reply(Book(self._home, call.caller).compare(call.body))

    def _exchange(self, call: Call[accounts.Records]) -> wire.Signed:
        book = Book(self._home, call.caller)
        book.take(call.body.records, Comparison(call.caller.name, call.caller.id))
        return call.reply(accounts.Records(records=book.page(call.body.wanted)))

    def _explain(self, call: Call[accounts.StandingRequest]) -> wire.Signed:
        items, caller = self._shelf.items(with_ticks=False), call.caller
        standing = accounts.Standing(currency=self._home.settings.currency)
        is_owner = caller.id == self._home.identity.id
        for obstacle in self._faults() if is_owner else obstacles.against(self._home, caller):
            standing.obstacles.add(cause=obstacle.cause, remedy=obstacle.remedy)
        if is_owner:
            return call.reply(standing)
        own = self._home.settings.name
        if self._home.settings.seller and controls.is_paused(self._home):
            cause = f"{own} was restored from a backup, and serves nothing for now"
            standing.obstacles.add(cause=cause, remedy=f"{own} runs `peer resume`")
        for name, item in items.items():
            if item.listing.for_sale and item.may_measure(caller) and not item.may_buy(caller):
                cause = f"{own} lets {caller.name} measure {name}, but not buy it"
                standing.obstacles.add(cause=cause, remedy=f"{own} adds {caller.id} to `may_buy`")
        return call.reply(standing)

    def _keep_up(self) -> None:
        home, told = self._home, None

        def pass_on_changes() -> None:
            nonlocal told
            if told is not (told := home.trust.by_certificate()):
                membership.refresh(home)

        chores: list[tuple[float, Callable[[], object]]] = [
            (_POLL_SECONDS, pass_on_changes),
            (_NEWS_SECONDS, lambda: membership.refresh(home)),
            (_NEWS_SECONDS, home.ledger.checkpoint),
            (_RESTORED_SECONDS, lambda: recovery.after_restore(home)),
            (_ACCOUNTS_SECONDS, self._compare_accounts),
        ]
        done_at = [time.monotonic()] * len(chores)
        while not self._stopped.wait(_POLL_SECONDS):
            for place, (every, chore) in enumerate(chores):
                if time.monotonic() - done_at[place] >= every and not self._stopped.is_set():
                    _attempt(chore)
                    done_at[place] = time.monotonic()

    def _compare_accounts(self) -> None:
        dealt_with = {deal.peer for deal in self._home.deals.all()}
        recovery.catch_up(self._home, (c for c in self._home.trust.cards() if c.id in dealt_with))


def _attempt(chore: Callable[[], object]) -> None:
    try:
        chore()
    except PeerError:
        pass  # a fault of the home, which every call meets too, and logs without its details
    except Exception:
        log.exception("keeping up with other peers failed")


def _faults(home: Home, shelf: Shelf, feed: Feed, learner: LearnerService | None) -> list[Obstacle]:
    """Why the daemon is not ready, as it sees it: it may be kept from files that its owner sees."""
    items = shelf.items(with_ticks=False)
    found = [*obstacles.faults(home), *status.of_listings(home, items, feed.fault)]
    if fault := learner and learner.fault:
        found.append(
            Obstacle("", f"the live market has stopped: {fault}", "mend that, and it goes on")
        )
    return found


@contextmanager
def serving(
    home: Home,
    service: SellerService,
    learner: LearnerService | None = None,
    feed: Feed | None = None,
) -> Iterator[Server]:
    """Serve until the block ends, then give the calls under way a moment to finish."""
    listen = home.listen
    if home.ledger.refusal:
        raise home.ledger.refusal
    complaint = f"another daemon is serving {home.path}; stop it first"
    with ExitStack() as stack:
        stack.enter_context(exclusive(home.path / DAEMON_LOCK, complaint))
        home.ledger.verify(attachments=False)
        home.restored_at()
        guard = stack.enter_context(closing(ReplayGuard(home.path / "requests.sqlite")))
        feed = feed or Feed(home, service.shelf)
        faults, observe = partial(_faults, home, service.shelf, feed, learner), None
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
            **(learner.services() if learner else {}),
        }
        server = Server(lambda: home.identity, home.trust, guard, services, listen, observe)
        stack.callback(server.stop, _GRACE_SECONDS)
        stack.enter_context(feed.running())
        stack.enter_context(neighbours.running())
        if learner:
            stack.enter_context(learner.running())
        yield server
