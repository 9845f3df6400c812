"""The result of one audit check, for either kind of listing."""

from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NO_POWER = "no power"  # the noise is too large for this check to tell a liar apart


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    evidence: str  # one sentence: what was seen, against what an honest seller would show
    figures: dict[str, float] = field(default_factory=dict)
