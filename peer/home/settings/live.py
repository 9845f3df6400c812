"""The [live] table."""

from pydantic import (
    BaseModel,
    Field,
)

from peer.base import limits
from peer.data.source import Source
from peer.home.settings.common import Money
from peer.home.settings.learner import LearnerSettings


class LiveSettings(BaseModel):
    """The [live] table: how a learner's daemon buys new values, period after period."""

    model_config = Source.model_config

    period: int = Field(
        default=168, ge=1, le=limits.KEPT_TICKS, description="The ticks that one contract covers."
    )
    value: Money = Field(description="What removing all of one period's loss is worth.")
    budget: Money = Field(description="The most that the learner pays for one period.")
    deadline: float = Field(
        default=5, gt=0, le=3600, description="Seconds that a tick waits for sellers' values."
    )
    forgetting: float = Field(
        default=0.9995, ge=0.9, le=1, description="The weight that the past keeps at each tick."
    )
    coverage: float = Field(
        default=0.9, ge=0.5, le=0.99, description="How often an interval holds the target."
    )


def check_live_task(learner: LearnerSettings | None) -> None:
    if learner is None or learner.kind_name != "columns":
        raise ValueError("[live] needs a [learner] table with a time series; add one")
