"""A home's whole `peer.toml`."""

from typing import Self

from pydantic import (
    BaseModel,
    Field,
    PositiveInt,
    model_validator,
)

from peer.base import limits
from peer.data.source import Source
from peer.home.settings.common import Address, Money, Name
from peer.home.settings.learner import LearnerSettings
from peer.home.settings.live import LiveSettings, check_live_task
from peer.home.settings.seller import SellerSettings, distinct_names


class PeerSettings(BaseModel):
    """A home's `peer.toml`."""

    model_config = Source.model_config

    name: Name = Field(description="The name that other peers see.")
    address: Address = Field(default="", description="The host:port that other peers dial.")
    listen: Address = Field(
        default="", description="The host:port to bind, if it differs from the address."
    )
    credit_limit: Money = Field(
        default=0, description="The overdue or disputed debt that a learner may have."
    )
    offers_per_day: PositiveInt = Field(
        default=limits.OFFERS_PER_DAY, description="The offers answered for each learner."
    )
    metrics: Address = Field(default="", description="The host:port of Prometheus metrics, if any.")
    seller: list[SellerSettings] = Field(default=[], max_length=limits.MAX_LISTINGS)
    learner: LearnerSettings | None = None
    live: LiveSettings | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        distinct_names(self.seller)
        if self.live:
            check_live_task(self.learner)
        return self
