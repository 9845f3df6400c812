"""The [learner] table."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from peer.base import clock, limits
from peer.data.source import Column
from peer.home.settings.common import Data, Epsilon, KindName, Money, Needs

_NEEDED: Needs = {"columns": {"target": "name the `target` column to predict"}}
_ONLY_FOR: dict[str, tuple[KindName, ...]] = {"start": ("columns",), "end": ("columns",)}


def _digest(value: str) -> str:
    if len(value) < limits.TERMS_DIGEST_CHARS:
        raise ValueError(
            f"give all {limits.TERMS_DIGEST_CHARS} characters that `peer survey` shows"
        )
    return value.lower()


class LearnerSettings(Data):
    """What a learner wants to predict, and what that is worth to it."""

    features: list[Column] = Field(default=[], description="Its own other columns.")
    own_lags: list[PositiveInt] = Field(
        default=[], max_length=limits.MAX_LAGS, description="Steps back for the target."
    )
    lags: list[NonNegativeInt] = Field(
        default=[0],
        min_length=1,
        max_length=limits.MAX_LAGS,
        description="Steps back for bought columns.",
    )
    horizons: list[PositiveInt] = Field(
        default=[],
        max_length=limits.MAX_LAGS,
        description="Steps ahead to forecast, one model each.",
    )
    baseline: Column | None = Field(
        default=None,
        description="The column of your existing forecast, which the market must beat.",
    )
    holdout: float = Field(
        default=0.3, gt=0, lt=1, description="The share of the rows kept for scoring."
    )
    directions: PositiveInt | Literal["scree"] = Field(
        default=10, description='Rows: principal components to ask about, or "scree".'
    )
    start: datetime | None = Field(
        default=None, description="The first time to buy. Default: the first that the task can use."
    )
    end: datetime | None = Field(
        default=None, description="Buy only times before this. Default: all that the task can use."
    )
    value: Money | None = Field(default=None, description="What removing all the loss is worth.")
    budget: Money | None = Field(default=None, description="The most that the learner pays.")
    epsilon: Epsilon | None = Field(
        default=None, description="Fix the asked ε, rounded down to a rung. Default: negotiated."
    )
    explore: float = Field(
        default=0.05, ge=0, le=1, description="The share of the budget that samples may take."
    )
    must_buy: list[str] = Field(
        default=[], description="Sellers to buy from whatever the survey says, within the budget."
    )
    min_gain: float = Field(
        default=0, ge=0, le=1, description="The least share of the loss worth a purchase."
    )
    bonus: float = Field(
        default=0.5, ge=0, le=1, description="The share of the surplus paid by Shapley value."
    )
    mechanism: Literal["default", "paper"] = Field(
        default="default", description="default, or paper for the market paper's own game."
    )
    max_rounds: int = Field(default=16, ge=1, le=64, description="The most offers to post.")
    sellers: list[str] = Field(
        default=[], description="The trusted peers to ask. Default: all that have an address."
    )
    include_failed: bool = Field(
        default=False, description="Also ask sellers that failed an earlier audit."
    )
    accept_terms: list[Annotated[str, AfterValidator(_digest)]] = Field(
        default=[], description="The digests of the terms of use that you accept."
    )
    timeout: float = Field(
        default=limits.TIMEOUT_SECONDS,
        gt=0,
        le=limits.MAX_TIMEOUT_SECONDS,
        description="Seconds that a seller has for each answer.",
    )

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        self._check_keys(_NEEDED, _ONLY_FOR)
        if self.start and self.end and self.instant(self.start) >= self.instant(self.end):
            raise ValueError("`end` must come after `start`; swap them")
        return self

    def instant(self, time: datetime) -> int:
        """In microseconds. A time that states no zone is in the file's."""
        from peer.data.tables import zones  # it loads Arrow

        zoned = time if time.tzinfo else time.replace(tzinfo=zones.named(self.timezone))
        return clock.from_datetime(zoned)
