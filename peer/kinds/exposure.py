"""What a learner would recover of a seller's columns. It holds true values, for the seller."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from peer import ladder

if TYPE_CHECKING:
    from peer.base.types import Floats, Times

_RAW = 0.9  # of the values' variance: a release that gives this much back hides nothing
_WORTH_SAYING = 0.2


@dataclass(frozen=True)
class Recovery:
    rung: float
    guess: Floats  # at each time
    shares: dict[str, float]  # of the variance, by "values", "daily means" and "monthly means"
    worst: dict[str, float] = field(default_factory=dict)  # of those that trials differed on
    with_gaps: float | None = None  # the share of the values' variance, if each gap is a 0

    def __str__(self) -> str:
        luck = {what: f" ({share:.0%} in the worst trial)" for what, share in self.worst.items()}
        said = ", ".join(
            f"{share:.0%} of its {what}{luck.get(what, '')}" for what, share in self.shares.items()
        )
        if self.with_gaps is None:
            return said
        return f"{said}, and {self.with_gaps:.0%} of its values if its gaps stand for 0"


@dataclass(frozen=True)
class Exposed:
    name: str
    truth: Floats
    cap: Recovery
    preview: Recovery | None


@dataclass(frozen=True)
class Exposure:
    times: Times
    columns: list[Exposed]
    as_changes: Exposed | None  # the most exposed column, had its changes been sold

    def lines(self) -> dict[str, str]:
        lines = {
            "Exposure": "ε protects each row by itself, and a learner can smooth over many. Below "
            "is the share of the variance that one recovered from a trial draw, which is not kept"
        }
        for column in self.columns:
            free = f"; from the free preview, {column.preview}" if column.preview else ""
            lines[f"Recovered of {column.name}"] = f"at the cap, {column.cap}{free}"
        if gapped := [column.name for column in self.columns if column.cap.with_gaps is not None]:
            lines["Gaps"] = (
                f"Learners see, with no noise, at which times {', '.join(gapped)} has no value. If "
                'a gap stands for a value such as 0, write that value, or set marks = ["=0"]'
            )
        if raw := [column for column in self.columns if column.cap.shares["values"] >= _RAW]:
            lines["Warning"] = (
                f"At ε = {ladder.label(raw[0].cap.rung)}, a learner gets practically your raw data "
                f"of {', '.join(column.name for column in raw)}"
            )
        if other := self.as_changes:
            now = next(column for column in self.columns if column.name == other.name).cap.shares
            if max(now[what] - share for what, share in other.cap.shares.items()) > _WORTH_SAYING:
                lines["To hide more"] = (
                    f'set release = "changes". Of {other.name}, a learner then recovers {other.cap}'
                )
        return lines
