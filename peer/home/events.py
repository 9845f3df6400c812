"""Every kind of ledger entry, as a type with a version.

An entry never changes, so it must go on meaning what it meant when it was written. Settings are
therefore stored whole, with their defaults. To rename a setting or a field, or to add one whose
default is not how things were, raise the event's version and translate in its `upgraded`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from peer.base.errors import StorageError
from peer.home.ledger import Entry, Ledger

Facts = dict[str, Any]
Role = Literal["learner", "seller"]

# Version 1 left these out wherever they had their defaults.
_READING_IN_VERSION_1: Facts = {
    **dict.fromkeys(("time_format", "ambiguous_times", "repeats", "label", "space", "delimiter")),
    **dict.fromkeys(("decimal", "header", "sheet", "target", "target_range", "person")),
    **{key: [] for key in ("vector", "ignore", "missing", "columns")},
    "time": "time",
    "timezone": "UTC",
    "encoding": "utf-8",
    "rows_per_person": 1,
}
_TASK_IN_VERSION_1: Facts = {
    **dict.fromkeys(("time_format", "ambiguous_times", "repeats", "label", "space", "delimiter")),
    **dict.fromkeys(("decimal", "header", "sheet", "kind", "target", "baseline", "value")),
    **dict.fromkeys(("budget", "epsilon")),
    "explore": 0,
    "model": "linear",
}


@dataclass(frozen=True)
class Event:
    name: ClassVar[str]
    version: ClassVar[int] = 1
    entry: Entry = field(init=False, repr=False, compare=False)  # of one that was read

    @classmethod
    def upgraded(cls, facts: Facts, version: int) -> Facts:
        """The facts of an earlier version, as today's."""
        return facts

    @classmethod
    def of(cls, entry: Entry) -> Self:
        facts = {key: fact for key, fact in entry.facts.items() if key != "attachments"}
        version = facts.pop("version", 1)
        if version > cls.version:
            raise StorageError(f"ledger entry {entry.seq} is from a newer peermarket; upgrade it")
        event = cls(**(facts if version == cls.version else cls.upgraded(facts, version)))
        object.__setattr__(event, "entry", entry)
        return event

    @classmethod
    def read(cls, ledger: Ledger, **filters: Any) -> list[Self]:
        """Oldest first. The filters are those of `Ledger.entries`."""
        return [cls.of(entry) for entry in ledger.entries(cls.name, **filters)]

    @property
    def facts(self) -> Facts:
        named = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return {"version": self.version, **named}

    def record(
        self,
        ledger: Ledger,
        peer: str = "",
        subject: str = "",
        evidence: bytes = b"",
        attachments: Mapping[str, bytes] | None = None,
    ) -> Entry:
        return ledger.append(self.name, peer, subject, self.facts, evidence, attachments)


# The home


@dataclass(frozen=True)
class Placed(Event):
    """Which file the ledger was in, by `serial_number`."""

    file: list[int] | None


class Opened(Placed):
    name = "opened"


class Copied(Placed):
    name = "copied"


class Restored(Placed):
    name = "restored"


@dataclass(frozen=True)
class DrewLabels(Event):
    """Its subject is the table's digest."""

    name = "drew labels"

    target: str
    epsilon: float
    holdout: float


class Resumed(Event):
    """The operator of a restored home has seen what it may have lost, and lets it serve."""

    name = "resumed"


class Trusted(Event):
    name = "trusted"


class Untrusted(Event):
    name = "untrusted"


class Cleared(Event):
    """What the peer has done so far is no longer held against it."""

    name = "cleared"


# A seller's listings


@dataclass(frozen=True)
class Drew(Event):
    name = "drew"
    version = 3

    records: int
    epsilon: float
    total_epsilon: float  # of these records, over every draw that covers them
    file: str
    reading: Facts  # the listing's `kind`, and the settings that a second draw may not change
    firm_by_default: bool = True  # what `require_firm` is, if the listing's table leaves it out

    @classmethod
    def upgraded(cls, facts: Facts, version: int) -> Facts:
        left_out = _READING_IN_VERSION_1 if version == 1 else {}
        return facts | {"reading": left_out | facts["reading"], "firm_by_default": False}


@dataclass(frozen=True)
class WentLive(Event):
    """The owner's consent to live draws from one file."""

    name = "went live"

    file: str
    not_before: int | None  # earlier times may have been drawn by this home's lost original


@dataclass(frozen=True)
class Ticked(Event):
    name = "ticked"

    shape: list[int]  # of the codes


class Sketched(Event):
    name = "sketched"


@dataclass(frozen=True)
class Withdrew(Event):
    name = "withdrew"

    start: int
    end: int


@dataclass(frozen=True)
class Measured(Event):
    name = "measured"

    epsilon: float


@dataclass(frozen=True)
class Answered(Event):
    name = "answered"

    accepted: bool
    new: float = 0  # what the offer's price was for, as `Count.new`
    floor: int = 0


class Approved(Event):
    name = "approved"


# A deal. Its moves are named by their states, and the first of them holds an Opening.


@dataclass(frozen=True)
class Opening(Event):
    role: Role
    purchase: str = ""  # a learner's purchase or live period
    sample: bool = False  # bought by a learner to check or to judge the listing
    new: float | None = None  # what the price is for, as `Count.new`; if not said, all
    terms: str = ""  # of use, as the seller had them
    floor: int = 0  # the least that the seller expects of a live period
    published: int = 0  # the listing's records then, as the seller had them
    held: list[int] = field(default_factory=list)  # the seller's count, as `Acceptance.held`


class Sent(Event):
    """The last chunk of a delivery is about to leave."""

    name = "sent"


@dataclass(frozen=True)
class Streamed(Event):
    name = "streamed"

    rows: int  # of a live deal so far, that the seller sent in time
    sent: int = 0  # in time or not
    through: int | None = None  # the time of the last of them


@dataclass(frozen=True)
class Countersigned(Event):
    name = "countersigned"

    sent: int = 0  # as the last Streamed
    excused: bool = False  # a dispute that is the seller's own doing


class Paid(Event):
    """Its evidence is a Payment that the seller signed."""

    name = "paid"


# A learner's purchases


@dataclass(frozen=True)
class Began(Event):
    name = "began"
    version = 3

    settings: Facts
    seed: str
    data_digest: str
    result: str

    @classmethod
    def upgraded(cls, facts: Facts, version: int) -> Facts:
        unstated = (_TASK_IN_VERSION_1 if version == 1 else {}) | {"spelling": 2}
        return facts | {"settings": unstated | facts["settings"]}


@dataclass(frozen=True)
class Bargained(Event):
    """What one listing's seller has said to offers, for the next purchase to start from."""

    name = "bargained"

    answers: list[list[Any]]  # each an `Answer` of the negotiation


@dataclass(frozen=True)
class Purchased(Event):
    name = "purchased"

    result: str
    # If a model was trained: the deals whose data it read, for each holding by its name.
    trained_on: dict[str, list[str]] | None = None


class Reckoned(Event):
    """How a deal's pay was worked out, as its evidence. The seller gets only the digest."""

    name = "reckoned"


@dataclass(frozen=True)
class PeriodEnded(Event):
    name = "period"

    result: str


@dataclass(frozen=True)
class Accused(Event):
    name = "accused"

    complaint: str
    evidence: str  # a transcript's path within the home


@dataclass(frozen=True)
class Received(Event):
    """A settled deal's data, which is attached."""

    name = "received"

    listing: str
    epsilon: float
