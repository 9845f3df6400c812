"""A learner's purchases and live periods, as its ledger and its folders keep them.

A purchase's contracts pledge its value, budget, settings and data. The data file may grow while the
purchase waits, so a copy is kept for as long as it could be needed.
"""

import hashlib
import hmac
import json
import logging
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peer import kinds
from peer.base import clock, limits, money
from peer.base.errors import InputError
from peer.base.files import private_file, write_private
from peer.data.files import is_kept
from peer.data.source import FILE_FORM, Source
from peer.home import config
from peer.home.deals import Deal
from peer.home.events import Began, PeriodEnded, Purchased
from peer.home.holdings import Holding
from peer.home.home import FRAMES_FOLDER, RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.learner.results import PeriodResult, Result
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_FOLDER = ".pledged"  # hidden, so that a backup leaves it out
# Where the file lies, and how long to wait, change no figure.
_UNPLEDGED = ("data", "timeout")


@dataclass(frozen=True)
class Run:
    """One survey or purchase. The seed is secret: it hides the real directions among dummies."""

    id: str
    folder: Path
    settings: LearnerSettings
    seed: int
    data_digest: str = ""  # of the learner's file, to know a repeated purchase by

    @property
    def model_folder(self) -> Path:
        return self.folder / "model"

    @property
    def model_name(self) -> str:
        return self.settings.name or self.id

    @property
    def target(self) -> str | None:
        """The names of the columns to predict. A file of arrays has none."""
        label = self.settings.label
        return ", ".join(map(str, self.settings.targets)) or (None if label is None else str(label))

    def waiting(self, timeout: float) -> "Run":
        """This run, with at least so long for each answer."""
        longer = {"timeout": max(timeout, self.settings.timeout)}
        return replace(self, settings=self.settings.model_copy(update=longer))

    def reading(self, changes: Mapping[str, Any]) -> "Run":
        """This run, for another `data` file or one of another form."""
        if other := changes.keys() - {"data", *FILE_FORM}:
            raise InputError(f"`{min(other)}` cannot differ from the model's; `peer fit` another")
        source = config.parse(Source, {"data": self.settings.data, **changes}, "reading the file")
        changed = {key: getattr(source, key) for key in changes}
        return replace(self, settings=self.settings.model_copy(update=changed))

    def asks_as(self, other: "Run") -> bool:
        """Whether both want the same deal. Patience and a release's spelling are no part of it."""
        apart = {"timeout", "spelling"}
        return self.settings.model_dump(exclude=apart) == other.settings.model_dump(exclude=apart)


def new_run(home: Home, settings: LearnerSettings) -> Run:
    run = f"{clock.to_datetime(clock.now()):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    settings = settings.model_copy(update={"data": settings.data.resolve()})
    return Run(run, home.path / RUNS_FOLDER / run, settings, secrets.randbits(128))


def digest_of(data: Path) -> str:
    """Empty for a file that cannot be read, which its reader will explain."""
    try:
        with data.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def record_start(home: Home, run: Run, so_far: Result) -> None:
    """It is recorded again as the run goes on, each time before more is signed."""
    settings = run.settings.model_dump(mode="json")
    began = Began(settings, f"{run.seed:x}", run.data_digest, so_far.model_dump_json())
    began.record(home.ledger, subject=run.id)


def record_end(
    home: Home, run: Run, result: Result, read: dict[str, list[str]] | None = None
) -> None:
    Purchased(result.model_dump_json(), read).record(home.ledger, subject=run.id)


def load(home: Home, purchase: str) -> tuple[Run, Result]:
    """A purchase, and the last that was recorded of its result."""
    began = Began.read(home.ledger, subject=purchase)
    settings = LearnerSettings.model_validate(began[0].settings)
    if is_kept(settings.data) and (copy := home.path / FRAMES_FOLDER / settings.data.name).exists():
        settings = settings.model_copy(update={"data": copy})  # the home may have moved since
    folder = home.path / RUNS_FOLDER / purchase
    run = Run(purchase, folder, settings, int(began[0].seed, 16), began[0].data_digest)
    results: list[Began | Purchased] = [*began, *Purchased.read(home.ledger, subject=purchase)]
    latest = max(results, key=lambda event: event.entry.seq)
    return run, Result.model_validate_json(latest.result)


def finished(home: Home) -> list[str]:
    """Oldest first. A late delivery ends a purchase again, and one that broke off can reopen."""
    ended: dict[str, None] = {}
    for entry in home.ledger.entries(Began.name, Purchased.name):
        if entry.event == Purchased.name:
            ended[entry.subject] = None
        else:
            ended.pop(entry.subject, None)
    return list(ended)


def find(home: Home, purchase: str | None) -> tuple[Run, Result]:
    """A finished purchase by its id, or the newest of a name, or else the latest."""
    known = finished(home)
    if not known:
        raise InputError("nothing has been bought yet; run `peer buy`, or `peer fit`")
    if purchase is None or purchase in known:
        return load(home, purchase or known[-1])
    names = {began.entry.subject: began.settings.get("name") for began in Began.read(home.ledger)}
    newest = {str(names[each]): each for each in known if names[each]}
    if purchase not in newest:
        named = f"the models are {', '.join(newest)}, and " if newest else ""
        raise InputError(
            f"there is no purchase {purchase}; {named}the latest are {', '.join(known[-5:])}"
        )
    return load(home, newest[purchase])


def grown_since(home: Home, run: Run, result: Result) -> dict[str, Holding]:
    """The holdings that have received data since a purchase ended, named as its sellers are."""
    ended = Purchased.read(home.ledger, subject=run.id)[-1].entry.seq
    names = {(seller.id, seller.listing): seller.name for seller in result.sellers}
    grown: dict[str, Holding] = {}
    # Release 1's deliveries enter the holdings after their purchases have ended.
    own = {deal.id for deal in deals_of(home, run.id)}
    for seller, listing in home.holdings.listed(after=ended, without=own):
        holding, name = home.holdings.of(seller, listing), home.name_of(seller)
        if holding and kinds.of(holding.listing) is kinds.named(result.kind):
            is_taken = name in (*grown, *(other for (_, sold), other in names.items() if sold))
            grown[names.get((seller, listing), f"{name}/{listing}" if is_taken else name)] = holding
    return grown


def samples(home: Home) -> set[str]:
    """The ids of the deals that were samples."""
    return {deal.id for deal in home.deals.all("learner") if deal.opening.sample}


def money_of(deals: Sequence[Deal]) -> dict[str, float]:
    """A result's `spent` and `reserved`."""
    return {
        "spent": money.to_major(sum(deal.owed for deal in deals if not deal.is_open)),
        "reserved": money.to_major(sum(deal.owed for deal in deals if deal.is_open)),
    }


def deals_of(home: Home, purchase: str) -> list[Deal]:
    return [deal for deal in home.deals.all("learner") if deal.purchase == purchase]


def record_period(home: Home, period: str, result: PeriodResult) -> None:
    PeriodEnded(result.model_dump_json()).record(home.ledger, subject=period)


def is_period_over(home: Home, period: str) -> bool:
    return bool(home.ledger.entries(PeriodEnded.name, subject=period))


def periods(home: Home, *, after: int = 0) -> list[PeriodResult]:
    """The live periods that have ended, oldest first. `after` is a ledger entry's number."""
    ended = PeriodEnded.read(home.ledger, after=after)
    return [PeriodResult.model_validate_json(event.result) for event in ended]


def last_period(home: Home) -> PeriodResult | None:
    return next(iter(periods(home, after=home.ledger.latest(PeriodEnded.name) - 1)), None)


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


def pledged(home: Home, purchase: str) -> Pledged:
    """From the entry as it was written, so that it is the same under every later release."""
    facts = Began.read(home.ledger, subject=purchase, limit=1)[0].entry.facts
    settings = {key: value for key, value in facts["settings"].items() if key not in _UNPLEDGED}
    secret = hmac.digest(facts["seed"].encode(), b"pledge", "sha256").hex()
    return Pledged(secret, json.dumps(settings, sort_keys=True), facts["data_digest"])


def _copy_of(run: Run) -> Path:
    return run.folder / _FOLDER / run.settings.data.name


def keep_file(run: Run) -> Run:
    """Copy the data file, and return the run with that copy's digest."""
    if os.access(run.settings.data, os.R_OK) and run.settings.data.is_file():
        with run.settings.data.open("rb") as original, private_file(_copy_of(run)) as copy:
            shutil.copyfileobj(original, copy)
    return replace(run, data_digest=digest_of(_copy_of(run)))


def file_of(run: Run) -> Path:
    """The run's data file, or its copy if the file has changed."""
    copy, original = _copy_of(run), run.settings.data
    if not run.data_digest or digest_of(original) == run.data_digest:
        return original
    if not copy.exists() and (lines := _as_pledged(run)):
        write_private(copy, lines)
    if copy.exists():
        outcome = "it keeps to the rows that it began with; buy again for any others"
    else:
        outcome = "this home has no copy of it; an audit holds only for the file as it was then"
    log.warning("%s has changed since purchase %s began, and %s", original, run.id, outcome)
    return copy if copy.exists() else original


def _as_pledged(run: Run) -> bytes:
    """A backup has no copy, but a file that has only grown still begins with the pledged lines."""
    digest = hashlib.sha256()
    with suppress(OSError), run.settings.data.open("rb") as file:
        for line in file:
            digest.update(line)
            if digest.hexdigest() == run.data_digest:
                size = file.tell()
                file.seek(0)
                return file.read(size)
    return b""


def discard_files(home: Home) -> None:
    """All but those of purchases that are unfinished, or whose bonus could be audited."""
    ended = set(finished(home))
    needed = {
        deal.purchase
        for deal in home.deals.all("learner")
        if deal.is_open or deal.bonus or deal.purchase not in ended
    }
    for folder in (home.path / RUNS_FOLDER).glob(f"*/{_FOLDER}"):
        if folder.parent.name not in needed:
            shutil.rmtree(folder, ignore_errors=True)
