"""The kinds of ledger entry, as types with a stored name and a version.

An entry never changes, so it must go on meaning what it meant when it was written. Settings are
therefore stored whole, with their defaults. To rename a setting or a field, or to add one whose
default is not how things were, raise the event's version and translate in its `upgraded`.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, dataclass_transform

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


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Event:
    """Each subclass is a frozen dataclass, whose fields are its entry's facts."""

    name: ClassVar[str]
    version: ClassVar[int]
    entry: Entry = field(init=False, repr=False, compare=False)  # of one that was read

    def __init_subclass__(cls, name: str = "", version: int = 1) -> None:
        cls.name, cls.version = name, version
        if inspect.get_annotations(cls):
            dataclass(frozen=True)(cls)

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


class Placed(Event):
    """Which file the ledger was in, by `serial_number`."""

    file: list[int] | None


class Opened(Placed, name="opened"):
    """A new home."""


class Copied(Placed, name="copied"):
    """The ledger is a backup, or an older one that was put back."""


class Restored(Placed, name="restored"):
    """The ledger was found to be a copy."""


class DrewLabels(Event, name="drew labels"):
    """Its subject is the table's digest."""

    target: str
    epsilon: float
    holdout: float


class Resumed(Event, name="resumed"):
    """The operator of a restored home has seen what it may have lost, and lets it serve."""


class Trusted(Event, name="trusted"):
    """The owner trusts the card that is its evidence."""


class Untrusted(Event, name="untrusted"):
    """The owner bars a peer, whatever any roster says."""


class Cleared(Event, name="cleared"):
    """What the peer has done so far is no longer held against it."""


# A seller's listings


class Drew(Event, name="drew", version=3):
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


class WentLive(Event, name="went live"):
    """The owner's consent to live draws from one file."""

    file: str
    not_before: int | None  # earlier times may have been drawn by this home's lost original


class Ticked(Event, name="ticked"):
    shape: list[int]  # of the codes


class Sketched(Event, name="sketched"):
    """The sketch of a listing's latest live rows, by which a repeat of them is known."""


class Withdrew(Event, name="withdrew"):
    start: int
    end: int


class Measured(Event, name="measured"):
    epsilon: float


class Answered(Event, name="answered"):
    accepted: bool
    new: float = 0  # what the offer's price was for, as `Count.new`
    floor: int = 0


class Approved(Event, name="approved"):
    """The seller's operator lets a contract go on."""


# A deal. Its moves are named by their states, and the first of them holds an Opening.


class Opening(Event):
    role: Role
    purchase: str = ""  # a learner's purchase or live period
    sample: bool = False  # bought by a learner to check or to judge the listing
    new: float | None = None  # what the price is for, as `Count.new`; if not said, all
    terms: str = ""  # of use, as the seller had them
    floor: int = 0  # the least that the seller expects of a live period
    published: int = 0  # the listing's records then, as the seller had them
    held: list[int] = field(default_factory=list)  # the seller's count, as `Acceptance.held`


class Sent(Event, name="sent"):
    """The last chunk of a delivery is about to leave."""


class Streamed(Event, name="streamed"):
    rows: int  # of a live deal so far, that the seller sent in time
    sent: int = 0  # in time or not
    through: int | None = None  # the time of the last of them


class Countersigned(Event, name="countersigned"):
    sent: int = 0  # as the last Streamed
    excused: bool = False  # a dispute that is the seller's own doing


class Paid(Event, name="paid"):
    """Its evidence is a Payment that the seller signed."""


# A learner's purchases


class Began(Event, name="began", version=3):
    settings: Facts
    seed: str
    data_digest: str
    result: str

    @classmethod
    def upgraded(cls, facts: Facts, version: int) -> Facts:
        unstated = (_TASK_IN_VERSION_1 if version == 1 else {}) | {"spelling": 2}
        return facts | {"settings": unstated | facts["settings"]}


class Bargained(Event, name="bargained"):
    """What one listing's seller has said to offers, for the next purchase to start from."""

    answers: list[list[Any]]  # each an `Answer` of the negotiation


class Purchased(Event, name="purchased"):
    result: str
    # If a model was trained: the deals whose data it read, for each holding by its name.
    trained_on: dict[str, list[str]] | None = None


class Reckoned(Event, name="reckoned"):
    """How a deal's pay was worked out, as its evidence. The seller gets only the digest."""


class PeriodEnded(Event, name="period"):
    result: str


class Accused(Event, name="accused"):
    complaint: str
    evidence: str  # a transcript's path within the home


class Received(Event, name="received"):
    """A settled deal's data, which is attached."""

    listing: str
    epsilon: float
