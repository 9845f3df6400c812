"""Which past values a forecast may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Lags:
    """One model's inputs, in the learner's steps back from the time that it predicts."""

    ahead: int  # when the forecast is made
    target: tuple[int, ...]
    features: int
    bought: tuple[int, ...]
    has_baseline: bool  # an existing forecast, read at the predicted time itself

    @classmethod
    def of(
        cls, own_lags: Sequence[int], lags: Sequence[int], horizon: int | None, has_baseline: bool
    ) -> Self:
        """With a horizon, lag 1 is the newest value when the forecast is made, and so is lag 0."""
        target, bought = (
            tuple(sorted({max(lag, 1) + horizon - 1 if horizon else lag for lag in given}))
            for given in (own_lags, lags)
        )
        return cls(
            ahead=horizon or min(target + bought),
            target=target,
            features=horizon or 0,
            bought=bought,
            has_baseline=has_baseline,
        )

    def in_time(self, delay: int, step: int) -> tuple[int, ...]:
        """The bought lags that have arrived when the forecast is made. Both are in microseconds."""
        return tuple(lag for lag in self.bought if (lag - self.ahead) * step >= delay)
