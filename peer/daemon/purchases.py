"""The files that purchases leave in a home: checking them, and pruning those that nothing needs.

Receipts and holdings are in the ledger, which nothing here changes.
"""

import hashlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from peer.base import clock, limits
from peer.base.errors import InputError, VerificationError
from peer.base.files import writing
from peer.data.files import is_kept
from peer.home.events import Accused, Began, Purchased
from peer.home.home import (
    FRAMES_FOLDER,
    LEDGER_FILE,
    LIVE_FILE,
    RUNS_FOLDER,
    SIGNING_KEY_FILE,
    Home,
)
from peer.learner import history
from peer.protocol import receipts
from peer.protocol.states import State

_FAULTS_NAMED = 3


def fault(home: Home) -> str:
    """Which files are damaged, and which models in use have gone. Empty if none."""
    found = list(_faults(home))
    more = len(found) - _FAULTS_NAMED
    return ". ".join(found[:_FAULTS_NAMED]) + f". There are {more:,} more" * (more > 0)


def _faults(home: Home) -> Iterator[str]:
    runs = home.path / RUNS_FOLDER
    for path in sorted([*runs.rglob("[!.]*.*"), *(home.path / FRAMES_FOLDER).glob("frame-*")]):
        if not path.parent.name.startswith(".") and not _is_sound(path):
            yield f"{path} is damaged; take it from a backup, or delete it"
    for purchase in sorted(_in_use(home)):
        is_trained = Purchased.read(home.ledger, subject=purchase)[-1].trained_on is not None
        if is_trained and not any((runs / purchase).glob("model/*.npz")):
            yield f"the model in {runs / purchase} has gone; take it from a backup, or `peer fit`"


def _is_sound(path: Path) -> bool:
    try:
        if path.suffix == receipts.TRANSCRIPT_SUFFIX:
            receipts.verify_transcript(path.read_bytes())
        elif is_kept(path):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32] in path.name
        elif path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
    except FileNotFoundError:
        pass  # a purchase under way has discarded it
    except (VerificationError, zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError):
        return False
    return True


def _in_use(home: Home) -> set[str]:
    """The latest purchase, and the newest of each name."""
    names = {began.entry.subject: began.settings.get("name") for began in Began.read(home.ledger)}
    finished = history.finished(home)
    return {*finished[-1:], *{names[each]: each for each in finished if names[each]}.values()}


def _needed(home: Home) -> set[str]:
    """The purchases and periods whose folders stay whole."""
    began, finished = Began.read(home.ledger), set(history.finished(home))
    needed = _in_use(home) | {each.entry.subject for each in began if each.settings.get("name")}
    needed |= {Path(event.evidence).parent.name for event in Accused.read(home.ledger)}
    held = home.holdings.deals()
    for deal in home.deals.all("learner"):
        # Release 1 kept a delivery only as a transcript.
        is_unheld = deal.state is State.SETTLED and not (deal.is_live or deal.id in held)
        is_unfinished = not deal.is_closed or not (deal.is_live or deal.purchase in finished)
        if is_unheld or is_unfinished or deal.state is State.DISPUTED:
            needed.add(deal.purchase)
    if home.settings.live:
        needed.add(home.settings.live.purchase or "")
    if (home.path / LIVE_FILE).exists():
        from peer.live.store import Store

        with closing(Store(home.path)) as store:
            needed |= {setup.purchase for setup in store.setups()}
    return needed


def prune(home: Home, days: float, *, dry_run: bool) -> dict[Path, int]:
    """Delete what nothing needs and nothing has touched for `days`. Return the bytes of each."""
    if not days >= 1:
        raise InputError("keep at least 1 day, since newer files may belong to a running command")
    home.ledger.verify(attachments=False)  # a lost entry could hide a need
    needed, settings = _needed(home), home.settings
    # An audit of a bonus needs the ledger and the data file, and neither model nor transcript.
    audited = {deal.purchase for deal in home.deals.all("learner") if deal.bonus}
    data = {table.data.name for table in (*settings.seller, settings.learner) if table}
    data |= {
        Path(began.settings["data"]).name
        for began in Began.read(home.ledger)
        if began.entry.subject in needed | audited or _age(began.entry.at) < days
    }
    found: list[Path] = []
    for folder in (home.path / RUNS_FOLDER).glob("*/"):
        if folder.name not in needed:
            found += folder.glob("[!.]*") if folder.name in audited else [folder]
    found += [path for path in (home.path / FRAMES_FOLDER).glob("frame-*") if path.name not in data]
    # What a kill leaves: a file half written, and the copy of the ledger that release 2 backed up.
    found += home.path.glob(".*.part")
    copies = (path.parent for path in home.path.glob(f".????????/{LEDGER_FILE}"))
    found += [copy for copy in copies if not (copy / SIGNING_KEY_FILE).exists()]
    pruned = {}
    for path in sorted(path for path in found if not path.is_symlink()):
        parts = [part.lstat() for part in (path, *path.rglob("*"))]
        if min(_age(part.st_mtime_ns // 1_000) for part in parts) >= days:
            pruned[path] = sum(part.st_size for part in parts)
    for path in () if dry_run else pruned:
        with writing(path):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return pruned


def _age(time: int) -> float:
    return (clock.now() - time) / limits.MICROS_PER_DAY
