"""A peer's home: the folder that holds its settings, keys, ledger and purchases."""

from __future__ import annotations

import json
import os
import tomllib
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from peer.base import clock, text
from peer.base.errors import InputError, StorageError
from peer.base.files import exclusive, remove_durably, serial_number, write_private, writing
from peer.home.deals import Deals
from peer.home.events import (
    Copied,
    Drew,
    DrewLabels,
    Opened,
    Placed,
    Restored,
    Resumed,
    Ticked,
    Withdrew,
)
from peer.home.holdings import Holdings
from peer.home.ledger import Entry, Ledger
from peer.home.trust import Trust
from peer.protocol import cards
from peer.protocol.cards import Card, Identity, new_tls_pem
from peer.transport.channel import parse_proxy
from peer.transport.client import SELLER_SERVICE, Dialer, Link

# Checking all the settings loads pydantic, which `peer ledger` and `peer health` can do without.
if TYPE_CHECKING:
    from peer.home.settings import PeerSettings, SellerSettings

SETTINGS_FILE = "peer.toml"
SIGNING_KEY_FILE = "identity.pem"
TLS_FILE = "tls.pem"
RETIRED_TLS_FILE = "tls-retired.json"  # the last few, by which a renewal is announced
LEDGER_FILE = "ledger.sqlite"
DAEMON_LOCK = "daemon.lock"
LIVE_FILE = "live.sqlite"
DRAWS_FILE = "draws.count"  # how far the ledger has got, which shows an older one put in its place
RUNS_FOLDER = "purchases"
FRAMES_FOLDER = "frames"  # copies of the DataFrames and arrays that were passed as data
_SUCCESSES_FOLDER = "last"  # an empty file for each job, with the time when it last succeeded
_RETIRED_KEPT = 3
_MARK_DIGITS = 18
_UNFINISHED = ".unfinished"  # there from before a home's first file until after its last
# The entries whose loss would let records be drawn twice, or released after a withdrawal.
_IRREVERSIBLE = (Drew.name, Ticked.name, Withdrew.name, Restored.name, DrewLabels.name)

Stamp = tuple[int, int, int]


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _mark_of(entry: Entry) -> bytes:
    """Its time tells it from the entry of that number in a ledger that went another way."""
    return f"{entry.seq:0{_MARK_DIGITS}} {entry.at:0{_MARK_DIGITS}}\n".encode()


def mark_as_copy(ledger: Ledger) -> None:
    """Make sure that this ledger counts as restored, wherever it is put back."""
    Copied(None).record(ledger)


def locate(path: str | os.PathLike[str] | None) -> Path:
    return Path(path or os.environ.get("PEER_HOME") or "~/.peermarket").expanduser().resolve()


def _check_vacant(path: Path, values: dict[str, Any]) -> None:
    if (path / _UNFINISHED).exists():
        return
    if (path / SIGNING_KEY_FILE).exists() or (path / LEDGER_FILE).exists():
        raise InputError(f"a peer already lives in {path}; use it, or pass another --home")
    if values and (path / SETTINGS_FILE).exists():
        raise InputError(f"{path / SETTINGS_FILE} exists; run `peer init` with no settings")


class Home:
    def __init__(self, path: Path, dialer: Dialer | None = None) -> None:
        self.path = path
        self._dialer = dialer
        self.settings_path = path / SETTINGS_FILE
        if (path / _UNFINISHED).exists() or not (path / SIGNING_KEY_FILE).exists():
            raise InputError(f"no peer lives in {path}; run `peer init`, or pass --home")
        self._tls_path = path / TLS_FILE
        self._identity: tuple[Stamp, Identity] | None = None
        self.ledger = Ledger(path / LEDGER_FILE, self.identity.sign)
        self.holdings = Holdings(self.ledger)
        self.deals = Deals(self.ledger, self.identity, lambda: self.settings.monthly_budget)
        self._settings: tuple[Stamp, PeerSettings] | None = None

    @classmethod
    def create(cls, path: Path, **values: Any) -> Home:
        """Make a home. With no values, its `peer.toml` is there already, as in a deployment."""
        import tomli_w

        from peer.home import config
        from peer.home.settings import PeerSettings

        settings, unfinished = path / SETTINGS_FILE, path / _UNFINISHED
        _check_vacant(path, values)
        if values or not settings.exists():
            config.parse(PeerSettings, values, "peer init")
        else:
            config.load(PeerSettings, settings)
        with writing(path):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with writing(path), exclusive(path / "init.lock", f"`peer init` is running in {path}"):
            _check_vacant(path, values)  # again, as another `peer init` may just have ended
            write_private(unfinished, b"")
            for leftover in path.glob(f"{LEDGER_FILE}*"):
                leftover.unlink()
            if values:
                write_private(settings, tomli_w.dumps(values).encode())
            identity = Identity.generate(clock.now())
            write_private(path / TLS_FILE, identity.tls_pem)
            write_private(path / SIGNING_KEY_FILE, identity.signing_pem)
            with closing(Ledger(path / LEDGER_FILE, identity.sign, create=True)) as ledger:
                Opened(serial_number(ledger.path)).record(ledger)
            remove_durably(unfinished)
        return cls(path)

    def close(self) -> None:
        self.ledger.close()

    @property
    def identity(self) -> Identity:
        """The keys as they are now. The same object until the certificate is renewed."""
        try:
            stamp = _stamp(self._tls_path)
            if self._identity is None or self._identity[0] != stamp:
                signing_pem = (self.path / SIGNING_KEY_FILE).read_bytes()
                self._identity = stamp, Identity(signing_pem, self._tls_path.read_bytes())
        except (OSError, ValueError) as error:
            raise StorageError(
                f"cannot read the keys in {self.path} ({error}); restore them from a backup"
            ) from None
        return self._identity[1]

    @property
    def settings(self) -> PeerSettings:
        """`peer.toml` as it is now. The same object until the file changes."""
        try:
            stamp = _stamp(self.settings_path)
        except OSError:
            raise InputError(f"{self.settings_path} is missing; restore it") from None
        if self._settings is None or self._settings[0] != stamp:
            from peer.home import config
            from peer.home.settings import PeerSettings

            self._settings = stamp, config.load(PeerSettings, self.settings_path)
        return self._settings[1]

    def _plain(self, key: Literal["name", "address", "listen"]) -> str:
        """One setting, without checking the others if it is plainly right."""
        if self._settings is None:
            with suppress(OSError, ValueError, TypeError):
                value = tomllib.loads(self.settings_path.read_text("utf-8-sig")).get(key, "")
                if text.is_name(value) if key == "name" else value == "" or text.is_address(value):
                    return str(value)
        return str(getattr(self.settings, key))

    @cached_property
    def trust(self) -> Trust:
        return Trust(self.ledger, lambda: self.identity, self.card)

    def card(self) -> Card:
        return cards.issue(self.identity, self._plain("name"), self._plain("address"), clock.now())

    def dial(
        self,
        card: Card,
        timeout: float,
        service: str = SELLER_SERVICE,
        *,
        identity: Identity | None = None,
    ) -> Link:
        """A link to the peer on a card, which the caller closes. Opening it sends nothing."""
        identity = identity or self.identity
        if self._dialer:
            return self._dialer.open(identity, card, timeout, service)
        from peer.transport.grpc_link import GrpcLink

        url = "" if card.id == identity.id else self.settings.proxy  # its own daemon is local
        return GrpcLink(identity, card, timeout, service, parse_proxy(url))

    def dial_own(self, timeout: float, service: str = SELLER_SERVICE) -> Link:
        """A link to this home's daemon where it is bound, which need not be where others dial."""
        host, _, port = self.listen.rpartition(":")
        host = {"0.0.0.0": "127.0.0.1", "[::]": "localhost"}.get(host, host)
        return self.dial(replace(self.card(), address=f"{host}:{port}"), timeout, service)

    @property
    def listen(self) -> str:
        if not (listen := self._plain("listen") or self._plain("address")):
            raise InputError(
                f'this peer has no address; set address = "host:port" in {self.settings_path}'
            )
        return listen

    def name_of(self, peer: str) -> str:
        card = self.trust.known(peer)
        return card.name if card else self._plain("name")

    @property
    def is_copy(self) -> bool:
        """Whether this ledger has an original elsewhere. Unlike `restored_at`, it notes nothing."""
        places = self._places()
        is_moved = len(places) != 1 or places[0].file != serial_number(self.ledger.path)
        return is_moved or self.is_rolled_back

    def restored_at(self) -> int | None:
        """When this ledger was last found to be a copy, whose original may have drawn more.

        A backup says so itself, and a copy made by hand is another file than the one recorded. An
        old ledger that was written over this one lacks the draws that are counted beside it.
        """
        self.mark_draws()
        file = serial_number(self.ledger.path)
        with self.ledger.transaction():
            places = self._places()
            is_new_copy = not places or places[-1].file != file
            latest = Restored(file).record(self.ledger) if is_new_copy else places[-1].entry
        if is_new_copy:
            self.mark_draws()
        return latest.at if latest.event == Restored.name else None

    @property
    def is_unresumed(self) -> bool:
        """Whether its owner has not run `peer resume` since it was last found to be a copy."""
        restored_at = self.restored_at()
        return restored_at is not None and not Resumed.read(self.ledger, since=restored_at)

    @property
    def is_rolled_back(self) -> bool:
        """Whether the ledger lacks the entry that was last marked. A damaged mark is a yes."""
        with self.ledger.transaction(writes=False):
            if (mark := self._read_mark()) is None:
                return False
            seq = mark[:_MARK_DIGITS]
            found = self.ledger.entries(after=int(seq) - 1, limit=1) if seq.isdigit() else []
        return mark not in map(_mark_of, found)

    def mark_draws(self) -> None:
        """Note the ledger's latest draw outside it: once that is durable, and before it is served.

        So a kill leaves the mark behind the ledger, which does no harm, and never ahead of it.
        """
        ledger, path = self.ledger, self.path / DRAWS_FILE
        if self._read_mark() == _mark_of(self._latest_irreversible()):
            return
        with ledger.transaction():
            if self.is_rolled_back:
                mark_as_copy(ledger)
                Restored(serial_number(ledger.path)).record(ledger)
        with ledger.transaction():  # only as a lock, so that the mark never moves back
            latest = self._latest_irreversible()
            mark = _mark_of(latest)
            if len(self._read_mark() or b"") != len(mark):
                write_private(path, mark)
                return
            # In place, so that it needs no free space. A live row does not wait for the disk twice.
            with writing(path), path.open("r+b", buffering=0) as file:
                file.write(mark)
                if latest.event != Ticked.name:
                    os.fsync(file.fileno())

    def _latest_irreversible(self) -> Entry:
        """Or else the first entry."""
        return self.ledger.entries(after=self.ledger.latest(*_IRREVERSIBLE) - 1, limit=1)[0]

    def _read_mark(self) -> bytes | None:
        path = self.path / DRAWS_FILE
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}; correct that") from None

    def _places(self) -> list[Placed]:
        return list(map(Placed.of, self.ledger.entries(Opened.name, Copied.name, Restored.name)))

    def note_success(self, job: str) -> None:
        """If that cannot be written, the job only seems overdue."""
        path = self.path / _SUCCESSES_FOLDER / job
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            os.utime(path, ns=(clock.now() * 1_000,) * 2)

    def last_success(self, job: str) -> int | None:
        path = self.path / _SUCCESSES_FOLDER / job
        return path.stat().st_mtime_ns // 1_000 if path.exists() else None

    def renew_certificate(self) -> None:
        kept = (self.identity, *self.retired_identities())[:_RETIRED_KEPT]
        retired = json.dumps([identity.tls_pem.decode() for identity in kept])
        write_private(self.path / RETIRED_TLS_FILE, retired.encode())
        write_private(self._tls_path, new_tls_pem(self.identity.id, clock.now()))

    def retired_identities(self) -> list[Identity]:
        """With this peer's earlier certificates, newest first. Nothing is served under them."""
        path = self.path / RETIRED_TLS_FILE
        try:
            retired = json.loads(path.read_bytes()) if path.exists() else []
            return [Identity(self.identity.signing_pem, pem.encode()) for pem in retired]
        except (OSError, ValueError) as error:
            raise StorageError(f"cannot read {path} ({error}); delete it") from None

    def add_listing(self, listing: SellerSettings) -> None:
        """Append a [[seller]] table, leaving the owner's comments and layout as they are."""
        import tomli_w

        values = json.loads(listing.model_dump_json(exclude_defaults=True))
        # Left out, it would be the default of the listing's first draw, which may be another.
        values |= listing.model_dump(include={"require_firm"}, exclude_unset=True)
        table = tomli_w.dumps({"name": listing.name, **values})
        content = self.settings_path.read_bytes() + f"\n[[seller]]\n{table}".encode()
        try:
            tomllib.loads(content.decode("utf-8-sig"))
        except ValueError:
            raise InputError(
                f"{self.settings_path} sets `seller` inline; write it as [[seller]] tables"
            ) from None
        write_private(self.settings_path, content)
