"""What a purchase's contracts commit the learner to: its value, budget, settings and data.

The data file may grow while a purchase waits, so a copy is kept for as long as it could be needed.
"""

import hmac
import json
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from peer.base import limits, money
from peer.base.files import private_file
from peer.home.events import Began
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.learner import history
from peer.learner.history import Run
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_FOLDER = ".pledged"  # hidden, so that a backup leaves it out
# Where the file lies, and how long to wait, change no figure.
_UNPLEDGED = ("data", "timeout")


@dataclass(frozen=True)
class Pledged:
    """What an auditor is shown. The secret keeps a seller from guessing at the digests."""

    secret: str
    settings: str  # as JSON
    data_digest: str

    def message(self) -> bytes:
        def keyed(text: str) -> bytes:
            return hmac.digest(self.secret.encode(), text.encode(), "sha256")

        settings = json.loads(self.settings)
        return pb.Pledge(
            salt=keyed("salt")[: limits.SALT_BYTES],
            value=money.to_minor(settings["value"]),
            budget=money.to_minor(settings["budget"]),
            settings_digest=keyed(self.settings),
            data_digest=keyed(self.data_digest),
        ).SerializeToString()


def of(home: Home, purchase: str) -> Pledged:
    """From the entry as it was written, so that it is the same under every later release."""
    facts = Began.read(home.ledger, subject=purchase, limit=1)[0].entry.facts
    settings = {key: value for key, value in facts["settings"].items() if key not in _UNPLEDGED}
    secret = hmac.digest(facts["seed"].encode(), b"pledge", "sha256").hex()
    return Pledged(secret, json.dumps(settings, sort_keys=True), facts["data_digest"])


def _copy_of(run: Run) -> Path:
    return run.folder / _FOLDER / run.settings.data.name


def keep_file(run: Run) -> Run:
    """Copy the data file, and return the run with that copy's digest."""
    if not run.data_digest:  # it cannot be read, which its reader will explain
        return run
    with run.settings.data.open("rb") as original, private_file(_copy_of(run)) as copy:
        shutil.copyfileobj(original, copy)
    return replace(run, data_digest=history.digest_of(_copy_of(run)))


def file_of(run: Run) -> Path:
    """The run's data file, or its copy if the file has changed."""
    copy, original = _copy_of(run), run.settings.data
    if not run.data_digest or history.digest_of(original) == run.data_digest:
        return original
    if copy.exists():
        return copy
    log.warning(
        "%s has changed since purchase %s began, and this home has no copy of it; "
        "an audit holds only for the file and the rows as they were then",
        original,
        run.id,
    )
    return original


def settings_of(run: Run) -> LearnerSettings:
    if (data := file_of(run)) != run.settings.data:
        log.warning(
            "%s has changed, and purchase %s keeps to the rows that it began with; "
            "buy again for any others",
            run.settings.data,
            run.id,
        )
    return run.settings.model_copy(update={"data": data})


def discard_files(home: Home) -> None:
    """All but those of purchases that are unfinished, or whose bonus could be audited."""
    finished = set(history.finished(home))
    needed = {
        deal.purchase
        for deal in home.deals.all("learner")
        if deal.is_open or deal.bonus or deal.purchase not in finished
    }
    for folder in (home.path / RUNS_FOLDER).glob(f"*/{_FOLDER}"):
        if folder.parent.name not in needed:
            shutil.rmtree(folder, ignore_errors=True)
