"""A peer's home: the folder that holds its settings, keys, ledger and purchases."""

import json
import os
import tomllib
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from peer.base import clock
from peer.base.errors import InputError, StorageError
from peer.base.files import remove_durably, serial_number, write_private, writing
from peer.base.lock import exclusive
from peer.home import config
from peer.home.deals import Deals
from peer.home.events import Copied, Opened, Placed, Restored
from peer.home.holdings import Holdings
from peer.home.ledger import Ledger
from peer.home.settings import PeerSettings, SellerSettings
from peer.home.trust import Trust
from peer.protocol import cards
from peer.protocol.cards import Card
from peer.protocol.identity import Identity, new_tls_pem
from peer.transport.dialer import SELLER_SERVICE, Dialer, GrpcDialer

if TYPE_CHECKING:
    from peer.transport.client import Link

SETTINGS_FILE = "peer.toml"
SIGNING_KEY_FILE = "identity.pem"
TLS_FILE = "tls.pem"
LEDGER_FILE = "ledger.sqlite"
RUNS_FOLDER = "purchases"
_UNFINISHED = ".unfinished"  # there from before a home's first file until after its last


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
        self._dialer = dialer or GrpcDialer()
        self.settings_path = path / SETTINGS_FILE
        if (path / _UNFINISHED).exists() or not (path / SIGNING_KEY_FILE).exists():
            raise InputError(f"no peer lives in {path}; run `peer init`, or pass --home")
        try:
            self.identity = Identity(
                (path / SIGNING_KEY_FILE).read_bytes(), (path / TLS_FILE).read_bytes()
            )
        except (OSError, ValueError) as error:
            raise StorageError(
                f"cannot read the keys in {path} ({error}); restore them from a backup"
            ) from None
        self.ledger = Ledger(path / LEDGER_FILE, self.identity.sign)
        self.holdings = Holdings(self.ledger)
        self.deals = Deals(self.ledger, self.identity)
        self._settings: tuple[tuple[int, ...], PeerSettings] | None = None

    @classmethod
    def create(cls, path: Path, **values: Any) -> "Home":
        """Make a home. With no values, its `peer.toml` is there already, as in a deployment."""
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
    def settings(self) -> PeerSettings:
        """`peer.toml` as it is now. The same object until the file changes."""
        try:
            status = self.settings_path.stat()
        except OSError:
            raise InputError(f"{self.settings_path} is missing; restore it") from None
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if self._settings is None or self._settings[0] != stamp:
            self._settings = stamp, config.load(PeerSettings, self.settings_path)
        return self._settings[1]

    @cached_property
    def trust(self) -> Trust:
        return Trust(self.ledger, self.card())

    def card(self) -> Card:
        return cards.issue(self.identity, self.settings.name, self.settings.address, clock.now())

    def dial(self, card: Card, timeout: float, service: str = SELLER_SERVICE) -> "Link":
        return self._dialer.open(self.identity, card, timeout, service)

    def name_of(self, peer: str) -> str:
        card = self.trust.known(peer)
        return card.name if card else self.settings.name

    @property
    def is_copy(self) -> bool:
        """Whether this ledger has an original elsewhere. Unlike `restored_at`, it notes nothing."""
        places = self._places()
        return len(places) != 1 or places[0].file != serial_number(self.ledger.path)

    def restored_at(self) -> int | None:
        """When this ledger was last found to be a copy, whose original may have drawn more.

        A backup says so itself, and a copy made by hand is another file than the one recorded.
        """
        file = serial_number(self.ledger.path)
        with self.ledger.transaction():
            places = self._places()
            if not places or places[-1].file != file:
                return Restored(file).record(self.ledger).at
        return places[-1].entry.at if places[-1].entry.event == Restored.name else None

    def _places(self) -> list[Placed]:
        return list(map(Placed.of, self.ledger.entries(Opened.name, Copied.name, Restored.name)))

    def renew_certificate(self) -> None:
        tls_pem = new_tls_pem(self.identity.id, clock.now())
        write_private(self.path / TLS_FILE, tls_pem)
        self.identity = Identity(self.identity.signing_pem, tls_pem)

    def add_listing(self, listing: SellerSettings) -> None:
        """Append a [[seller]] table, leaving the owner's comments and layout as they are."""
        values = json.loads(listing.model_dump_json(exclude_defaults=True))
        table = tomli_w.dumps({"name": listing.name, **values})
        content = self.settings_path.read_bytes() + f"\n[[seller]]\n{table}".encode()
        try:
            tomllib.loads(content.decode("utf-8-sig"))
        except ValueError:
            raise InputError(
                f"{self.settings_path} sets `seller` inline; write it as [[seller]] tables"
            ) from None
        write_private(self.settings_path, content)
