"""What a purchase did to the learner's loss, on data that played no part in any choice."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Metric = Literal["mean squared error", "error rate"]


class Loss(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)

    alone: float
    market: float
    metric: Metric = "mean squared error"
    gain_error: float = 0  # one standard error of `gain`

    @property
    def gain(self) -> float:
        """The share of the held-out loss that the market removed."""
        return 1 - self.market / self.alone if self.alone else 0.0
