"""Keeping a command's output off the files that a peer depends on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from peer.base.errors import InputError
from peer.home.events import Began, Drew
from peer.home.home import (
    DRAWS_FILE,
    FRAMES_FOLDER,
    RETIRED_TLS_FILE,
    RUNS_FOLDER,
    SETTINGS_FILE,
    SIGNING_KEY_FILE,
    TLS_FILE,
    Home,
)

# Anything else in a home's folder is its owner's, such as yesterday's output.
_OWN = (
    *(SETTINGS_FILE, SIGNING_KEY_FILE, TLS_FILE, RETIRED_TLS_FILE, DRAWS_FILE),
    *("*.sqlite*", "*.lock", f"{RUNS_FOLDER}/**/*", f"{FRAMES_FOLDER}/*", "labels/*"),
)


def check(home: Home, output: Path | None, source: Path | None = None) -> None:
    """Refuse an output that is part of the home, its data, or the command's own `source`."""
    if output is None or not output.exists():
        return
    own = [path for pattern in _OWN for path in home.path.glob(pattern)]
    for what, paths in (("part of the home", own), ("your data", {source, *_data_files(home)})):
        if any(path and path.exists() and path.samefile(output) for path in paths):
            raise InputError(f"{output} is {what}, and would be lost; write to another file")


def _data_files(home: Home) -> Iterator[Path]:
    with suppress(InputError):  # a home with broken settings can still be backed up
        settings = home.settings
        yield from (table.data for table in (*settings.seller, settings.learner) if table)
    yield from (Path(drew.file) for drew in Drew.read(home.ledger))
    yield from (Path(began.settings["data"]) for began in Began.read(home.ledger))
