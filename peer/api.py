"""The Python API. The commands on a home are thin layers over its methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from peer import upgrade
from peer.base import clock
from peer.base.errors import InputError, PeerError, StorageError, VerificationError
from peer.base.files import is_held
from peer.home import accounts, home, membership, obstacles, reconciling
from peer.home.accounts import DealRecord
from peer.home.home import DAEMON_LOCK, FRAMES_FOLDER, Home
from peer.protocol import cards, receipts, rosters
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError
from peer.protocol.rosters import Roster
from peer.transport.client import Dialer
from peer.v1.accounts_pb2 import Standing, StandingRequest

# The roles load NumPy, pydantic and gRPC, which `peer card` and `peer ledger` should not wait for.
if TYPE_CHECKING:
    from peer.base.types import Table
    from peer.daemon.owner import Daemon
    from peer.daemon.status import Status
    from peer.home.settings import LearnerSettings, SellerSettings
    from peer.kinds.base import Predictor
    from peer.learner.audit import Finding
    from peer.learner.held import HoldingRecord
    from peer.learner.results import Result
    from peer.learner.survey import Catalog
    from peer.live.resupply import Update
    from peer.models.loss import Backtest
    from peer.seller.commissions import Commission
    from peer.seller.controls import Holder
    from peer.seller.publishing import Publication
    from peer.v1.live_pb2 import Tick

File = str | os.PathLike[str]
Parsed = TypeVar("Parsed")
_HEALTH_TIMEOUT_SECONDS = 5


class Peer:
    """A peer's home, opened. The default is $PEER_HOME, or else ~/.peermarket."""

    def __init__(self, path: File | None = None, *, dialer: Dialer | None = None) -> None:
        """A `dialer` takes the place of the network, for tests and simulations."""
        self.home = Home(home.locate(path), dialer)
        upgrade.run(self.home)

    @classmethod
    def init(cls, path: File | None = None, **settings: Any) -> Self:
        """Make a home with new keys. Settings are those of peer.toml, such as name and address."""
        Home.create(home.locate(path), **settings).close()
        return cls(path)

    @classmethod
    def restore(cls, backup_file: File, path: File | None = None) -> Self:
        from peer.home import backup

        backup.restore(Path(backup_file), home.locate(path))
        return cls(path)

    def backup(self, file: File) -> None:
        """With a damaged model or transcript, it writes FILE.partial, spares FILE, and raises."""
        from peer.daemon import outputs, purchases
        from peer.home import backup

        outputs.check(self.home, Path(file))
        if fault := purchases.fault(self.home):
            backup.write(self.home, Path(f"{file}.partial"))
            raise StorageError(f"the backup is in {file}.partial, and is not whole: {fault}")
        backup.write(self.home, Path(file))
        self.home.note_success("backup")

    def prune(self, *, days: float = 30, dry_run: bool = False) -> dict[Path, int]:
        """Delete the older models and transcripts that nothing needs. Return the bytes of each."""
        from peer.daemon import purchases

        return purchases.prune(self.home, days, dry_run=dry_run)

    def renew(self) -> Card:
        """Replace the TLS key and certificate, and return the new card, which `spread` sends."""
        self.home.renew_certificate()
        return self.card()

    def close(self) -> None:
        self.home.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def card(self) -> Card:
        return self.home.card()

    def trust(self, *given: Card | File) -> list[Card]:
        """Trust cards, or card files. A running daemon follows at once."""
        return self.home.trust.add([read_card(card) for card in given])

    def untrust(self, peer: str) -> Card:
        return self.home.trust.remove(peer)

    def trusted(self) -> list[Card]:
        return self.home.trust.cards()

    def roster(
        self,
        *members: Card | File,
        name: str = "market",
        days: float = 90,
        keep: bool = False,
        remove: Sequence[str] = (),
    ) -> Roster:
        """Sign a roster's next version. With `keep` or `remove`, it starts from the last one."""
        given = [read_card(card) for card in members]
        return membership.sign(self.home, given, name, days, keep=keep, remove=remove)

    def join(self, roster: Roster | File) -> None:
        """Trust the members of a roster, and of its later versions."""
        membership.join(self.home, read_roster(roster))

    def leave(self, roster: str) -> membership.RosterRecord:
        return membership.leave(self.home, roster)

    def rosters(self) -> list[membership.RosterRecord]:
        return membership.records(self.home)

    def spread(self) -> dict[str, str]:
        """Exchange rosters and renewed cards with every peer now. Return those not reached."""
        return membership.spread(self.home)

    def browse(self, *sellers: str, timeout: float = 0) -> Catalog:
        """The listings of these sellers, or of all. It draws no preview."""
        from peer.learner import survey

        return survey.browse(self.home, sellers, timeout)

    def paid(
        self, *deals: str, reference: str, amount: float | None = None, day: date | None = None
    ) -> list[DealRecord]:
        """Sign, as the seller, that what was left of each deal has come, or `amount` of one."""
        return accounts.pay(self.home, deals, reference, amount, day)

    def statements(
        self, peer: str | None = None, month: str | None = None
    ) -> list[accounts.Statement]:
        """The account with each peer, or with one, for each month, or for one such as 2031-05."""
        return accounts.statements(self.home, peer, month)

    def clear(self, peer: str) -> Card:
        """Stop holding a peer's disputed or overdue debts, or its failed audits, against it."""
        card = self.home.trust.find(peer)
        self.home.deals.clear(card.id)
        return card

    def prepare(
        self, listing: SellerSettings | None = None, *, spend_again: bool = False, **settings: Any
    ) -> Publication:
        """Read a listing and say what publishing it means. Nothing is drawn until `.commit()`.

        Settings are the keys of [[seller]]. A name or a file alone stands for its table of
        peer.toml.
        """
        from peer.home import config
        from peer.home.settings import SellerSettings
        from peer.seller import publishing

        if "data" in settings and not isinstance(settings["data"], str | os.PathLike):
            if listing is None and not settings.get("name"):
                raise InputError("a frame has no file to be named after; give the listing a `name`")
            settings = self._with_file(settings)
        if listing is None:
            listed = {table.name: table for table in self.home.settings.seller}
            name = settings.get("name") or Path(settings.get("data", "")).stem
            is_stated = "data" in settings and settings.keys() - {"data", "name"}
            listing = None if is_stated else listed.get(name)
            settings["name"] = name
        values = listing.model_dump(exclude_unset=True) if listing else {}
        listing = config.parse(SellerSettings, values | settings, "publish")
        return publishing.prepare(self.home, listing, spend_again=spend_again)

    def publish(
        self, listing: SellerSettings | None = None, *, spend_again: bool = False, **settings: Any
    ) -> Publication:
        """Prepare a listing and draw it. This cannot be taken back."""
        publication = self.prepare(listing, spend_again=spend_again, **settings)
        publication.commit()
        for score in publication.scores():
            score.commit()
        return publication

    @contextmanager
    def serve(self) -> Iterator[int]:
        """Serve in background threads until the block ends. It yields the port."""
        from peer.daemon.jobs import LearnerService
        from peer.daemon.serve import serving
        from peer.seller.service import SellerService
        from peer.seller.shelf import Shelf

        shelf = Shelf(self.home)
        shelf.items()
        learner = LearnerService(self.home, lambda overrides: self._task(None, overrides))
        with serving(self.home, SellerService(self.home, shelf), learner) as server:
            yield server.port

    def daemon(self) -> Daemon:
        """A connection to this home's running daemon, as its owner. Close it, or use `with`."""
        from peer.daemon.owner import Daemon

        return Daemon(self.home)

    def status(self) -> Status:
        """Peers, listings, contracts, loss and spending, whether or not the daemon is running."""
        from peer.daemon.status import status

        return status(self.home)

    def health(self, *, alive: bool = False) -> None:
        """Raise unless this home's daemon is ready or, with `alive`, unless it answers at all."""
        try:
            with closing(self.home.dial_own(_HEALTH_TIMEOUT_SECONDS, reconciling.SERVICE)) as link:
                told = link.call("Explain", StandingRequest(), Standing).reply.body.obstacles
        except PeerError as error:
            if alive and isinstance(error, RefusalError):
                return
            if alive and isinstance(error, InputError) and is_held(self.home.path / DAEMON_LOCK):
                return  # peer.toml does not say where it listens, and it could not start again
            _ = self.home.settings  # a broken peer.toml is the better explanation
            if fault := next(obstacles.faults(self.home), None):
                raise PeerError(f"{error}. Also, {fault.cause}") from None
            raise
        if told and not alive:
            raise PeerError("not ready: " + ". ".join(f"{x.cause}; {x.remedy}" for x in told))

    def resume(self) -> None:
        """Let a restored home serve again, once its trust and withdrawals have been checked."""
        from peer.seller import controls

        controls.resume(self.home)

    def waiting(self) -> list[DealRecord]:
        """The contracts that wait for this seller's approval."""
        from peer.seller import controls

        return [accounts.record(self.home, deal) for deal in controls.waiting(self.home)]

    def commission(self, deal: str) -> Commission | None:
        """What approving a commission would spend, or None for another deal. It draws nothing."""
        from peer.seller.commissions import Commission

        found = self.home.deals.find(deal)
        return Commission(self.home, found) if found.contract.HasField("commission") else None

    def approve(self, deal: str, *, reject: bool = False) -> DealRecord:
        """Approving a commission fits and draws its score. That cannot be taken back."""
        from peer.seller import commissions, controls

        if not reject and (commission := self.commission(deal)):
            return accounts.record(self.home, commission.commit())
        decided = controls.decide(self.home, deal, approve=not reject)
        commissions.discard_labels(self.home, decided)
        return accounts.record(self.home, decided)

    def withdraw(
        self, listing: str, start: datetime | str | None = None, end: datetime | str | None = None
    ) -> list[Holder]:
        """Stop releasing a listing, or its times from `start` until before `end`, for good.

        A time with no zone is in the listing's. Return who may already have some of it.
        """
        from peer.seller import controls

        return controls.withdraw(self.home, listing, start, end)

    def survey(self, task: LearnerSettings | None = None, **settings: Any) -> Result:
        """Measure, audit and rank the sellers, for free.

        Settings are the keys of [learner], and override `task` or that table of peer.toml.
        """
        from peer.learner import commands

        return commands.survey(self.home, self._task(task, settings))

    def buy(
        self,
        task: LearnerSettings | None = None,
        *,
        dry_run: bool = False,
        again: bool = False,
        **settings: Any,
    ) -> Result:
        """Survey, negotiate, buy, train and pay. A dry run stops before any contract.

        It pays only for records that are not held. With the same settings and file it returns the
        earlier purchase, unless `again` is set.
        """
        from peer.learner import commands

        return commands.buy(self.home, self._task(task, settings), dry_run=dry_run, again=again)

    def labels(self, task: LearnerSettings | None = None, **settings: Any) -> dict[str, str]:
        """What a seller could recover of your labels, if a commission would still draw them."""
        from peer.learner import commands

        return commands.labels(self.home, self._task(task, settings))

    def fit(self, task: LearnerSettings | None = None, **settings: Any) -> Result:
        """Train and score a model on the holdings, offline and for nothing. `predict` uses it."""
        from peer.learner import commands

        return commands.fit(self.home, self._task(task, settings))

    def backtest(
        self, task: LearnerSettings | None = None, *, origins: int = 5, **settings: Any
    ) -> Backtest:
        """Forecast the held-out times from rolling origins, alone and with the holdings."""
        from peer.learner import commands

        return commands.backtest(self.home, self._task(task, settings), origins)

    def holdings(self) -> list[HoldingRecord]:
        """What this learner's settled deals gave it: a record for each listing and rung."""
        from peer.learner import held

        return held.records(self.home)

    def settle(self, *, give_up: bool = False, timeout: float = 0) -> reconciling.OpenDeals:
        """Reconcile with every peer, and close the deals that were left open. Return the rest.

        With `give_up`, a purchase stops waiting for approvals, and goes on without those sellers.
        A delivery that can no longer be checked, as the learner's data is gone, earns its price.
        Each period that no daemon is running ends early, and is paid for pro rata.
        `timeout` gives sellers longer for each answer than their purchases did.
        """
        from peer.learner import commands
        from peer.live import pay

        pay.wind_up(self.home, early=None if give_up else ())
        left = commands.settle(self.home, give_up=give_up, timeout=timeout)
        for deal in self.home.deals.outstanding("learner") if give_up else ():
            if deal.is_live and deal.is_open:
                left.setdefault(deal.id, "a daemon or an update is running its period; stop that")
        return left

    def result(self, purchase: str | None = None) -> Result:
        """A purchase's result. By default the latest, with any live periods that have ended."""
        from peer.learner import history
        from peer.live import totals

        live = None if purchase else totals.result(self.home)
        return live or history.find(self.home, purchase)[1]

    def predict(self, data: object = None, *, purchase: str | None = None, **reading: Any) -> Table:
        """A bought model's predictions for a file or frame, by default the one it trained on.

        It is read as that one was, but for any settings such as `decimal` that are given here.
        """
        from peer import kinds
        from peer.data import frames
        from peer.learner import history
        from peer.live import pay

        run, result = history.find(self.home, purchase)
        run = run.reading(reading)
        given = run.settings.data if data is None else data
        with frames.borrowed(given, self.home.path / FRAMES_FOLDER) as path:
            settings = run.settings.model_copy(update={"data": path, "kind": result.kind})
            grown = pay.later_holdings(self.home, run, result)
            return kinds.named(result.kind).predict(run.model_folder, settings, grown)

    def update(
        self,
        data: object = None,
        *,
        purchase: str | None = None,
        budget: float | None = None,
        without: Sequence[str] = (),
        **reading: Any,
    ) -> Update:
        """Fetch a model's new rows, and return the forecasts whose outcomes are not yet known.

        The table's `gaps` name each listing that they lack, and why. `budget` is for a period.
        No further contract is signed with the sellers in `without`. The rest is as for `predict`.
        """
        from peer.data import frames
        from peer.learner import history
        from peer.live import subscription

        live = self.home.settings.live
        run, result = history.find(self.home, purchase or (live.purchase if live else None))
        if result.kind == "keyed":
            from peer.live import editions  # it loads all that a purchase does

            predict = partial(self.predict, data, purchase=run.id, **reading)
            return editions.update(self.home, run, predict, budget, without)
        terms = {"budget": budget, "without": list(without) or None}
        given = {key: value for key, value in terms.items() if value is not None}
        if data is None:
            return subscription.update(self.home, purchase, reading, **given)
        with frames.borrowed(data, self.home.path / FRAMES_FOLDER) as path:
            return subscription.update(self.home, purchase, reading | {"data": path}, **given)

    def recorded(
        self, purchase: str | None = None, after: datetime | None = None
    ) -> Iterator[Tick]:
        """A model's forecasts as each update made them, from past a time or else the newest."""
        from peer.live import totals

        if (time := None if after is None else clock.parsed(after)) and not time.tzinfo:
            raise InputError(f"state the offset of {after}, as in 2031-05-04T12:00+02:00")
        return totals.recorded(self.home, purchase, clock.from_datetime(time) if time else None)

    def export(self, purchase: str | None = None) -> Table:
        """The held data: decoded columns on the learner's times, or labelled moments.

        With a purchase's id, it is only what that purchase's model was trained on.
        """
        from peer import kinds
        from peer.learner import history
        from peer.live import pay

        if not history.finished(self.home) and self.home.settings.live:
            self.fit()  # a live market that began with no purchase has no model to export by
        run, result = history.find(self.home, purchase)
        grown = {} if purchase == run.id else pay.later_holdings(self.home, run, result)
        return kinds.named(result.kind).export(run.model_folder, grown)

    def model(self, purchase: str | None = None) -> Any:
        """The model of a table or of embeddings, as a fitted scikit-learn estimator."""
        from peer.kinds import estimators

        return estimators.estimator(self._stored(purchase))

    def features(self, purchase: str | None = None) -> Any:
        """A scikit-learn transformer from raw rows to what was bought about them, by name."""
        from peer.kinds import estimators

        return estimators.transformer(self._stored(purchase))

    def _stored(self, purchase: str | None) -> Predictor:
        from peer import kinds
        from peer.learner import history

        run, result = history.find(self.home, purchase)
        grown = history.grown_since(self.home, run, result)
        return kinds.named(result.kind).model(run.model_folder).reading(grown)

    def audit_pack(self, file: File, *, purchase: str | None = None) -> Path:
        """Write what an auditor needs to recompute a purchase's figures, beside its data file.

        Return that file, which is a copy in the home if the original has changed since.
        """
        from peer.daemon import outputs
        from peer.learner import audit

        outputs.check(self.home, Path(file))
        return audit.write_pack(self.home, purchase, Path(file))

    def ledger(self) -> list[DealRecord]:
        return accounts.records(self.home)

    def receipt(self, deal: str | None = None) -> str:
        """A deal's receipt as JSON text: by the start of its id, or else the latest."""
        return accounts.receipt(self.home, deal)

    def verify_ledger(self) -> int:
        """Check that no entry was edited or removed. Return the number of entries."""
        return self.home.ledger.verify()

    def verify(self) -> int:
        """As `verify_ledger`, and check every model, transcript and stored frame too."""
        from peer.daemon import purchases

        entries = self.verify_ledger()
        if fault := purchases.fault(self.home):
            raise VerificationError(fault)
        return entries

    def _task(self, task: LearnerSettings | None, overrides: dict[str, Any]) -> LearnerSettings:
        from peer.home import config
        from peer.home.settings import LearnerSettings

        base = task or self.home.settings.learner
        values = base.model_dump(exclude_unset=True) if base else {}
        if "data" not in values | overrides:
            raise InputError("name your data file, or set `data` under [learner] in peer.toml")
        if "data" in overrides and not isinstance(overrides["data"], str | os.PathLike):
            overrides = self._with_file(values | overrides)
        return config.parse(LearnerSettings, values | overrides, "the learner's settings")

    def _with_file(self, given: dict[str, Any]) -> dict[str, Any]:
        """Settings are stored, and purchases resumed, with a path; so a frame becomes a file."""
        from peer.data import frames
        from peer.home.events import Began

        folder, settings = self.home.path / FRAMES_FOLDER, self.home.settings
        in_use = [table.data for table in (*settings.seller, settings.learner) if table]
        in_use += [Path(began.settings["data"]) for began in Began.read(self.home.ledger)]
        frames.prune(folder, in_use)
        frame, implied = frames.unpaired(given["data"], given)
        return given | implied | {"data": frames.keep(frame, folder)}


def verify(path: File) -> receipts.Receipt | receipts.Transcript:
    """Verify a receipt or a transcript, with no home and no network."""
    from peer import kinds

    if Path(path).suffix == receipts.TRANSCRIPT_SUFFIX:
        return _parsed(path, receipts.verify_transcript)
    return _parsed(path, lambda text: receipts.verify(text, kinds.of))


def audit(pack: File, data: File, *, model: str | None = None) -> list[Finding]:
    """Recompute a purchase's figures from its pack and the learner's file, with no home."""
    from peer.learner.audit import check

    return check(Path(pack), Path(data), model)


def read_card(given: Card | File) -> Card:
    return given if isinstance(given, Card) else _parsed(given, cards.from_json)


def read_roster(given: Roster | File) -> Roster:
    return given if isinstance(given, Roster) else _parsed(given, rosters.from_json)


def _parsed(path: File, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        return parse(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except VerificationError as error:
        raise VerificationError(f"{path}: {error}") from None
