"""Copying a home while it runs, and bringing the copy back.

A backup is a tar archive. Its last member, the manifest, holds the format's version and the
SHA-256 of every other member, since tar itself checks no content.
"""

import hashlib
import io
import json
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from peer.base.errors import InputError, PeerError, StorageError
from peer.base.files import exclusive, move_durably, private_file, writing
from peer.base.sqlite import Database
from peer.home.home import (
    FRAMES_FOLDER,
    LEDGER_FILE,
    LIVE_FILE,
    RETIRED_TLS_FILE,
    RUNS_FOLDER,
    SETTINGS_FILE,
    SIGNING_KEY_FILE,
    TLS_FILE,
    Home,
    mark_as_copy,
)
from peer.home.ledger import Ledger

FORMAT = "peermarket backup 1"
_MANIFEST = "MANIFEST.json"
_RESTORING = ".restore"
_OF_THE_VOLUME = "lost+found"


def write(home: Home, target: Path) -> None:
    """Archive the keys, settings, ledger, purchases and live state, for the owner's eyes alone.

    It only reads the home, whose disk may be full.
    """
    with writing(target), _workshop(target.parent / f".backup-{home.identity.id}") as scratch:
        members = _snapshots(home, scratch)
        # After the ledger: a file that an entry names is always written before that entry.
        paths = [home.path / name for name in (SETTINGS_FILE, SIGNING_KEY_FILE, TLS_FILE)]
        paths += home.path.glob(RETIRED_TLS_FILE)
        paths += [
            path
            for folder in (RUNS_FOLDER, FRAMES_FOLDER)
            for path in (home.path / folder).rglob("[!.]*")
            if path.is_file() and not path.parent.name.startswith(".")
        ]
        members |= {path.relative_to(home.path).as_posix(): path for path in paths}
        with private_file(scratch / "tar") as file, tarfile.open(fileobj=file, mode="w") as archive:
            digests = {}
            for name, path in members.items():
                if "/" in name and not path.exists():
                    continue  # a purchase under way has discarded it
                with _readable(path) as content:
                    digests[name] = hashlib.file_digest(content, "sha256").hexdigest()
                    _add(archive, name, content)
            manifest = json.dumps({"format": FORMAT, "sha256": digests}, indent=1)
            _add(archive, _MANIFEST, io.BytesIO(manifest.encode()))
        move_durably(scratch / "tar", target)


@contextmanager
def _workshop(folder: Path) -> Iterator[Path]:
    """Its name is always the same, so that the next run removes what a killed one left."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive(folder / "lock", f"another backup or restore is at work in {folder.parent}"):
        try:
            shutil.rmtree(folder / "work", ignore_errors=True)
            (folder / "work").mkdir(mode=0o700)
            yield folder / "work"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _snapshots(home: Home, folder: Path) -> dict[str, Path]:
    # Before the ledger, which must hold every deal that the live state names.
    if (live := home.path / LIVE_FILE).exists():
        with closing(Database(live, "", str(live), "delete it, and back up again")) as state:
            state.copy_to(folder / LIVE_FILE)
    home.ledger.copy_to(folder / LEDGER_FILE)
    with closing(Ledger(folder / LEDGER_FILE, home.identity.sign)) as copy:
        try:
            copy.verify()
        except PeerError:
            home.ledger.verify()  # so that the error names the original
            raise
        mark_as_copy(copy)
        if not copy.checkpoint():
            raise StorageError(f"another process is reading {folder}; back up again")
    return {path.name: path for path in folder.glob("*.sqlite")}


def _readable(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}; correct that") from None


def _add(archive: tarfile.TarFile, name: str, content: BinaryIO) -> None:
    member = tarfile.TarInfo(name)
    member.mode, member.size = 0o600, content.seek(0, io.SEEK_END)
    content.seek(0)
    archive.addfile(member, content)


def restore(source: Path, target: Path) -> None:
    """Unpack a backup into an empty home. It is checked first, so a bad one changes nothing."""
    if any(not path.name.startswith((_RESTORING, _OF_THE_VOLUME)) for path in target.glob("*")):
        raise InputError(f"{target} is not empty; move it aside, or pass another --home")
    if not source.is_file():
        raise InputError(f"there is no file {source}; check the path")
    with writing(target):
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _workshop(target / _RESTORING) as folder:
            _unpack(source, folder)
            with closing(Home(folder)) as unpacked:
                unpacked.ledger.verify()
                unpacked.restored_at()  # here, so that a full disk leaves no half-restored home
            # The key goes last, since a folder is a home only once it has one.
            for path in sorted(folder.iterdir(), key=lambda path: path.name == SIGNING_KEY_FILE):
                move_durably(path, target / path.name)


def _unpack(source: Path, folder: Path) -> None:
    try:
        with tarfile.open(source, "r:") as archive:
            manifest = json.load(_open(archive, _MANIFEST))
            if manifest["format"] != FORMAT:
                raise StorageError(f"{source} is of another format; upgrade peermarket")
            digests = dict(manifest["sha256"])
            if sorted(archive.getnames()) != sorted([*digests, _MANIFEST]):
                raise ValueError("it does not hold the files that it lists")
            for name, digest in digests.items():
                path = folder / name
                if not path.resolve().is_relative_to(folder.resolve()):
                    raise ValueError("it names a file outside the home")
                found, content = hashlib.sha256(), _open(archive, name)
                with private_file(path) as file:
                    while block := content.read(2**20):
                        found.update(block)
                        file.write(block)
                if found.hexdigest() != digest:
                    raise ValueError(f"{name} has changed")
    except (tarfile.TarError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise StorageError(
            f"{source} is damaged or is no backup ({error}); use another `peer backup`"
        ) from None


def _open(archive: tarfile.TarFile, name: str) -> io.BufferedReader:
    member = archive.getmember(name)
    if not member.isfile():
        raise ValueError(f"{name} is no plain file")
    return tarfile.ExFileObject(archive, member)
