"""Copying a home while it runs, and bringing the copy back."""

import io
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from peer.data.files import replacing
from peer.errors import InputError, StorageError
from peer.home import LEDGER_FILE, SETTINGS_FILE, SIGNING_KEY_FILE, TLS_FILE, Home, mark_as_copy
from peer.store.ledger import Ledger

FORMAT = b"peermarket backup 1\n"
_FORMAT_FILE = "FORMAT"


def write(home: Home, target: Path) -> None:
    """Write one archive of the keys, settings, ledger and purchases. Only its owner can read it."""
    with tempfile.TemporaryDirectory(dir=home.path, prefix=".backup-") as scratch:
        snapshot = Path(scratch, LEDGER_FILE)
        home.ledger.copy_to(snapshot)
        with closing(Ledger(snapshot, home.identity.sign)) as copy:
            copy.verify()
            mark_as_copy(copy)
        # After the ledger: a file that an entry names is always written before that entry.
        folders = [path for path in home.path.iterdir() if path.is_dir() and path.name[0] != "."]
        kept = [path for folder in folders for path in folder.rglob("[!.]*") if path.is_file()]
        kept += [home.path / name for name in (SETTINGS_FILE, SIGNING_KEY_FILE, TLS_FILE)]
        with replacing(target) as file:
            Path(file.name).chmod(0o600)
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                marker = tarfile.TarInfo(_FORMAT_FILE)
                marker.size = len(FORMAT)
                archive.addfile(marker, io.BytesIO(FORMAT))
                archive.add(snapshot, LEDGER_FILE)
                for path in kept:
                    archive.add(path, path.relative_to(home.path))


def restore(source: Path, target: Path) -> None:
    """Unpack a backup into an empty home. It is checked first, so a bad one changes nothing."""
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} is not empty; move it aside, or pass another --home")
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".restore-") as scratch:
        try:
            with tarfile.open(source) as archive:
                archive.extractall(scratch, filter="data")
            marker = Path(scratch, _FORMAT_FILE)
            found = marker.read_bytes()
        except (tarfile.TarError, OSError) as error:
            raise StorageError(f"cannot restore {source}: {error}; use a `peer backup`") from None
        if found != FORMAT:
            raise StorageError(f"{source} is of a later format; upgrade peermarket")
        marker.unlink()
        with closing(Home(Path(scratch))) as unpacked:
            unpacked.ledger.verify()
            unpacked.restored_at()
        for path in Path(scratch).rglob("*"):
            path.chmod(0o700 if path.is_dir() else 0o600)
        for path in Path(scratch).iterdir():
            path.rename(target / path.name)
