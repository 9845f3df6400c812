"""The result of one audit check, for either kind of listing."""

from dataclasses import dataclass, field
from enum import StrEnum

_DOUBTFUL = 0.5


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

    @property
    def is_doubtful(self) -> bool:
        """Whether it came so near to failing that more data should decide."""
        return self.figures.get("share of alarm", 0) > _DOUBTFUL
