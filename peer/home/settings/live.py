"""The [live] table."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from peer.base import limits
from peer.data.source import Source
from peer.home.settings.common import Money
from peer.home.settings.learner import LearnerSettings


class LiveSettings(BaseModel):
    """The [live] table: how a learner buys new values, period after period."""

    model_config = Source.model_config

    purchase: str | None = Field(
        default=None,
        min_length=1,
        description="The name of a stored model to supply. Default: survey and learn as it goes.",
    )
    period: int | None = Field(
        default=None,
        ge=1,
        le=limits.KEPT_TICKS,
        description="The ticks that one contract covers. Default: 168, or for a model, a month.",
    )
    value: Money | None = Field(
        default=None, description="What removing all of one period's loss is worth."
    )
    budget: Money | None = Field(
        default=None, description="The most that the learner pays for one period."
    )
    without: list[str] = Field(
        default=[], description="A model's sellers with which no further contract is signed."
    )
    deadline: float = Field(
        default=5, gt=0, le=3600, description="Seconds that a tick waits for sellers' values."
    )
    forgetting: float = Field(
        default=0.9995, ge=0.9, le=1, description="The weight that the past keeps at each tick."
    )
    coverage: float = Field(
        default=0.9, ge=0.5, le=0.99, description="How often an interval holds the target."
    )

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.purchase and (self.value is None or self.budget is None):
            raise ValueError("[live] needs `value` and `budget`, or a model's name in `purchase`")
        if self.without and not self.purchase:
            raise ValueError("`without` is for a stored model; name it in `purchase`")
        return self

    def check_task(self, learner: LearnerSettings | None) -> None:
        if not self.purchase and (learner is None or learner.kind_name != "columns"):
            raise ValueError("[live] needs a [learner] table with a time series; add one")
