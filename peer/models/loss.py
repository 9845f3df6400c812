"""What a purchase did to the learner's loss, on data that played no part in any choice."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict

from peer.models.metrics import METRICS

if TYPE_CHECKING:  # a result is read without NumPy
    from peer.base.types import Floats, Table
    from peer.models.objectives import Objective, Targets


class Score(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)

    alone: float
    market: float


class Loss(Score):
    metric: str = METRICS["mse"].label
    gain_error: float = 0  # one standard error of `gain`
    scores: dict[str, Score] = {}  # every metric that fits the target, by its key
    rows: int | None = None  # that were scored
    baseline: float | None = None  # of the learner's existing forecast, as it stands
    targets: dict[str, Score] = {}  # if there are several. The gain is then the mean of theirs

    @classmethod
    def of(
        cls,
        objective: "Objective",
        y: "Targets",
        alone: "Floats",
        market: "Floats",
        *,
        ordered: bool,
    ) -> Self:
        """From two models' outputs for the same rows, which may be `ordered` in time."""
        from peer.models.objectives import gain

        before, after = (objective.scores(y, outputs) for outputs in (alone, market))
        losses = (objective.losses(y, outputs) for outputs in (alone, market))
        return cls(
            alone=before[objective.metric],
            market=after[objective.metric],
            metric=METRICS[objective.metric].label,
            gain_error=gain(*losses, ordered=ordered)[1],
            scores={key: Score(alone=before[key], market=after[key]) for key in before},
            rows=len(y),
        )

    @property
    def gain(self) -> float:
        """The share of the held-out loss that the market removed."""
        return 1 - self.market / self.alone if self.alone else 0.0

    @property
    def is_clear(self) -> bool:
        """Whether the gain, or the harm, is over two standard errors from none."""
        return abs(self.gain) > 2 * self.gain_error

    @property
    def sure_gain(self) -> float:
        """The gain less its standard error, or 0 if it cannot be told from none."""
        return max(self.gain - self.gain_error, 0) if self.is_clear else 0

    def sure_gain_of(self, target: str) -> float:
        """A target's part in `sure_gain`, such that the targets' mean is no less than that."""
        for name, own in self.targets.items():
            if name.casefold() == target.casefold() and own.alone and self.sure_gain:
                return max(1 - own.market / own.alone - self.gain_error, 0)
        return 0 if self.targets else self.sure_gain


class Origin(BaseModel):
    """One fold of a backtest."""

    model_config = Score.model_config

    time: str  # of the last target that its models had seen
    loss: Loss


@dataclass(frozen=True, repr=False)
class Backtest:
    forecasts: "Table"
    loss: Loss
    origins: list[Origin]

    def __repr__(self) -> str:
        loss = self.loss
        return (
            f"Over {len(self.origins)} origins, the {loss.metric} was {loss.alone:.4g} alone and "
            f"{loss.market:.4g} with the market: a gain of {loss.gain:.1%} ± {loss.gain_error:.1%}."
        )
