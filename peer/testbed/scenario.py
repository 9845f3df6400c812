"""A scenario: one learner and its sellers, some of which may misbehave."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from peer.data.source import Source
from peer.home.settings import (
    LearnerSettings,
    LiveSettings,
    SellerSettings,
    distinct_names,
)

LEARNER_NAME = "learner"
MAX_SELLERS = 256

Behaviour = Literal[
    "honest", "noise", "switch", "inflate", "tailor", "borrow", "hang", "crash", "leave"
]
_ONLY_FOR = {
    "switch": ("columns", "keyed"),
    "leave": ("columns",),
    "inflate": ("rows", "keyed"),
    "tailor": ("rows",),
    "borrow": ("rows",),
}


class ScenarioSeller(SellerSettings):
    behaviour: Behaviour = Field(default="honest", description="How this seller acts.")
    shows: Path | None = Field(default=None, description="The file that a borrower shows.")

    @model_validator(mode="after")
    def _can_behave_so(self) -> Self:
        kind = self.kind_name
        if kind not in _ONLY_FOR.get(self.behaviour, (kind,)):
            raise ValueError(f"a seller of {kind} cannot {self.behaviour}; change `behaviour`")
        if (self.behaviour == "borrow") != (self.shows is not None):
            raise ValueError('`shows` and behaviour = "borrow" go together; set both or neither')
        if self.name.casefold() == LEARNER_NAME:
            raise ValueError(f"the name {LEARNER_NAME} is the learner's; rename this seller")
        return self

    @property
    def listing(self) -> SellerSettings:
        """The settings that a real peer would have."""
        return SellerSettings(**self.model_dump(exclude={"behaviour", "shows"}, exclude_unset=True))


class ScenarioLive(LiveSettings):
    ticks: PositiveInt = Field(description="The learner's last rows, to be replayed one by one.")


class Scenario(BaseModel):
    model_config = Source.model_config

    learner: LearnerSettings = Field(description="The [learner] table.")
    seller: list[ScenarioSeller] = Field(
        min_length=1, max_length=MAX_SELLERS, description="One [[seller]] table for each seller."
    )
    live: ScenarioLive | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        distinct_names(self.seller)
        if self.live:
            self.live.check_task(self.learner)
        elif any(seller.behaviour == "leave" for seller in self.seller):
            raise ValueError("a seller can only leave a live market; add a [live] table")
        return self
