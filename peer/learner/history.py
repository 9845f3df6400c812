"""A learner's purchases and live periods, as its ledger and its folders keep them."""

import hashlib
import logging
import math
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peer.base import clock
from peer.base.errors import InputError
from peer.home.deals import Deal
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.learner.results import PeriodResult, Result

log = logging.getLogger("peer")

BEGAN, PURCHASED, PERIOD = "began", "purchased", "period"
_RIVALLED = "rivalled"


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

    def waiting(self, timeout: float) -> "Run":
        """This run, with at least so long for each answer."""
        longer = {"timeout": max(timeout, self.settings.timeout)}
        return replace(self, settings=self.settings.model_copy(update=longer))

    def asks_as(self, other: "Run") -> bool:
        """Whether both want the same deal. How long each would wait for it is no part of that."""
        return self.waiting(math.inf).settings == other.waiting(math.inf).settings

    def predicts_as(self, other: "Run") -> bool:
        own, theirs = self.settings, other.settings
        return (own.data, own.target) == (theirs.data, theirs.target)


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
    facts: dict[str, Any] = {
        "settings": run.settings.model_dump(mode="json", exclude_none=True),
        "seed": f"{run.seed:x}",
        "data_digest": run.data_digest,
        "result": so_far.model_dump_json(),
    }
    home.ledger.append(BEGAN, subject=run.id, facts=facts)


def record_end(home: Home, run: Run, result: Result) -> None:
    home.ledger.append(PURCHASED, subject=run.id, facts={"result": result.model_dump_json()})


def load(home: Home, purchase: str) -> tuple[Run, Result]:
    """A purchase, and the last that was recorded of its result."""
    entries = home.ledger.entries(BEGAN, PURCHASED, subject=purchase)
    facts = entries[0].facts
    settings = LearnerSettings.model_validate(facts["settings"])
    folder = home.path / RUNS_FOLDER / purchase
    run = Run(purchase, folder, settings, int(facts["seed"], 16), facts["data_digest"])
    return run, Result.model_validate_json(entries[-1].facts["result"])


def record_rival(home: Home, run: Run) -> None:
    """Note that an unfinished purchase was asked for again with other settings."""
    home.ledger.append(_RIVALLED, subject=run.id)


def rivals(home: Home) -> list[tuple[Run, Result]]:
    """The purchases so noted since the latest began."""
    entries = home.ledger.entries(_RIVALLED, after=home.ledger.latest(BEGAN))
    return [load(home, run) for run in dict.fromkeys(entry.subject for entry in entries)]


def finished(home: Home) -> list[str]:
    """Oldest first. A purchase is recorded again when a late delivery changes its result."""
    return list(dict.fromkeys(entry.subject for entry in home.ledger.entries(PURCHASED)))


def find(home: Home, purchase: str | None) -> tuple[Run, Result]:
    """A finished purchase by its id, or the latest."""
    known = finished(home)
    if not known:
        raise InputError("nothing has been bought yet; run `peer buy`")
    if purchase is not None and purchase not in known:
        raise InputError(f"there is no purchase {purchase}; the latest are {', '.join(known[-5:])}")
    return load(home, purchase or known[-1])


def in_use(home: Home, purchase: str | None) -> Run:
    """A purchase by its id, or the latest. One that bought nothing displaces no bought model."""
    latest, result = find(home, purchase)
    if purchase is None and result.epsilon is None:
        for run, earlier in (load(home, name) for name in reversed(finished(home))):
            if earlier.epsilon is not None and run.predicts_as(latest):
                log.warning("using purchase %s, as %s bought nothing", run.id, latest.id)
                return run
    return latest


def deals_of(home: Home, purchase: str) -> list[Deal]:
    return [deal for deal in home.deals.all("learner") if deal.facts["purchase"] == purchase]


def record_period(home: Home, period: str, result: PeriodResult) -> None:
    home.ledger.append(PERIOD, subject=period, facts={"result": result.model_dump_json()})


def is_period_over(home: Home, period: str) -> bool:
    return bool(home.ledger.entries(PERIOD, subject=period))


def periods(home: Home, *, after: int = 0) -> list[PeriodResult]:
    """The live periods that have ended, oldest first. `after` is a ledger entry's number."""
    entries = home.ledger.entries(PERIOD, after=after)
    return [PeriodResult.model_validate_json(entry.facts["result"]) for entry in entries]


def last_period(home: Home) -> PeriodResult | None:
    return next(iter(periods(home, after=home.ledger.latest(PERIOD) - 1)), None)
