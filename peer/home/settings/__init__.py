"""What a user can set: in a peer's `peer.toml`, in a scenario, as flags, or from Python."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, model_validator

from peer.base import limits
from peer.data.source import Source
from peer.home.settings.common import Address, KindName, Money, Name
from peer.home.settings.learner import LearnerSettings, LiveSettings
from peer.home.settings.seller import SellerSettings, distinct_names
from peer.transport import channel

__all__ = [
    "KindName",
    "LearnerSettings",
    "LiveSettings",
    "PeerSettings",
    "SellerSettings",
    "distinct_names",
]


def _currency(value: str) -> str:
    if not re.fullmatch("([A-Z]{3})?", value):
        raise ValueError("a currency is three capital letters, such as EUR")
    return value


def _proxy(value: str) -> str:
    channel.parse_proxy(value)
    return value


class PeerSettings(BaseModel):
    """A home's `peer.toml`."""

    model_config = Source.model_config

    name: Name = Field(description="The name that other peers see.")
    address: Address = Field(default="", description="The host:port that other peers dial.")
    listen: Address = Field(
        default="", description="The host:port to bind, if it differs from the address."
    )
    proxy: Annotated[str, AfterValidator(_proxy)] = Field(
        default="", description="The HTTP proxy for calls to other peers, as http://host:port."
    )
    currency: Annotated[str, AfterValidator(_currency)] = Field(
        default="", description="The currency of all money here. Two peers' must match to trade."
    )
    due_days: int = Field(
        default=30, ge=1, le=366, description="The days that a learner has to pay for a deal."
    )
    credit_limit: Money = Field(
        default=0, description="The overdue or disputed debt that a learner may have."
    )
    monthly_budget: Money | None = Field(
        default=None, description="The most that it signs for in a calendar month, in UTC."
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
            self.live.check_task(self.learner)
        return self
