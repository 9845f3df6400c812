"""A peer's home: the folder that holds its settings, keys, ledger and purchases."""

import json
import os
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from peer import clock, config
from peer.deals import Deals
from peer.errors import InputError, StorageError
from peer.files import write_private
from peer.settings import PeerSettings, SellerSettings
from peer.store.ledger import Ledger
from peer.trust import Trust
from peer.wire import cards
from peer.wire.cards import Card
from peer.wire.identity import Identity

SETTINGS_FILE = "peer.toml"
SIGNING_KEY_FILE = "identity.pem"
TLS_FILE = "tls.pem"
LEDGER_FILE = "ledger.sqlite"


def locate(path: str | os.PathLike[str] | None) -> Path:
    return Path(path or os.environ.get("PEER_HOME") or "~/.peermarket").expanduser().resolve()


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_path = path / SETTINGS_FILE
        if not (path / SIGNING_KEY_FILE).exists():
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
        self.deals = Deals(self.ledger)
        self._settings: tuple[tuple[int, ...], PeerSettings] | None = None

    @classmethod
    def create(cls, path: Path, **values: Any) -> "Home":
        """Make a home. With no values, its `peer.toml` is there already, as in a deployment."""
        if (path / SIGNING_KEY_FILE).exists() or (path / LEDGER_FILE).exists():
            raise InputError(f"a peer already lives in {path}; use it, or pass another --home")
        if values and (path / SETTINGS_FILE).exists():
            raise InputError(f"{path / SETTINGS_FILE} exists; run `peer init` with no settings")
        if values or not (path / SETTINGS_FILE).exists():
            config.parse(PeerSettings, values, "peer init")
            write_private(path / SETTINGS_FILE, tomli_w.dumps(values).encode())
        config.load(PeerSettings, path / SETTINGS_FILE)
        identity = Identity.generate(clock.now())
        write_private(path / TLS_FILE, identity.tls_pem)
        write_private(path / SIGNING_KEY_FILE, identity.signing_pem)
        Ledger(path / LEDGER_FILE, identity.sign, create=True).close()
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
