"""The [learner] and [live] tables."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from peer.base import clock, limits
from peer.data.source import Column
from peer.home.settings.common import Data, Epsilon, Money, Name, Needs, OnlyFor
from peer.models import metrics

_NEEDED: Needs = {"columns": {"target": "name the `target` column to predict"}}
_ONLY_FOR: OnlyFor = {
    ("columns",): ("start", "end", "known_ahead", "bounds", "gate"),
    ("keyed",): ("commission",),
    ("rows", "keyed"): ("person",),
}
_FAMILY = re.compile(r"auto|linear|trees|[\w.]+:[\w.]+|\{.*\}")


def _family(value: object) -> str:
    """An estimator that Python passes becomes text, so that a purchase's settings can be stored."""
    if not isinstance(value, str):
        from peer.models.estimators import describe

        return describe(value)
    if not _FAMILY.fullmatch(value):
        raise ValueError('a model must be "auto", "linear", "trees" or "module:factory"')
    return value


def _share_or_time(value: object) -> float | datetime:
    """A number is never taken for a time."""
    if isinstance(value, datetime):
        return value
    with suppress(ValueError):
        if 0 < (share := float(str(value))) < 1:
            return share
    with suppress(ValueError):
        return datetime.fromisoformat(str(value))
    raise ValueError("give a share between 0 and 1, or a date such as 2024-07-01")


def _with_ranges(value: object) -> object:
    """Each text such as "25-48" stands for all its steps."""
    steps: list[object] = []
    for item in value if isinstance(value, list | tuple | range) else [value]:
        ends = re.fullmatch(r"\s*(\d+)\s*[-\u2013]\s*(\d+)\s*", str(item))
        span = range(int(ends[1]), int(ends[2]) + 1) if ends else [item]
        if not span or span[limits.MAX_LAGS :]:
            raise ValueError(f'a range such as "25-48" must rise, by under {limits.MAX_LAGS}')
        steps += span
    return steps


def _digest(value: str) -> str:
    if len(value) < limits.TERMS_DIGEST_CHARS:
        raise ValueError(
            f"give all {limits.TERMS_DIGEST_CHARS} characters that `peer survey` shows"
        )
    return value.lower()


def _plain(target: Column | list[Column] | None) -> Column | list[Column] | None:
    """A list of one target is that target."""
    return next(iter(target), None) if isinstance(target, list) and len(target) < 2 else target


def _listed(columns: Column | list[Column] | None) -> list[Column]:
    return columns if isinstance(columns, list) else [] if columns is None else [columns]


class LearnerSettings(Data):
    """What a learner wants to predict, and what that is worth to it."""

    name: Name | None = Field(
        default=None, description="The model's name. `--purchase NAME` means the newest of a name."
    )
    target: Annotated[Column | list[Column] | None, AfterValidator(_plain)] = Field(  # type: ignore[assignment]
        default=None, description="The numeric column to predict, or several of a series."
    )
    bounds: tuple[float, float] | None = Field(
        default=None, description="Columns: the least and the greatest value to forecast."
    )
    features: list[Column] = Field(default=[], description="Its own other columns.")
    known_ahead: list[Column] = Field(
        default=[], description="Those of the features that are read at the predicted time."
    )
    own_lags: list[PositiveInt] = Field(
        default=[], max_length=limits.MAX_LAGS, description="Steps back for the target."
    )
    lags: list[NonNegativeInt] = Field(
        default=[],
        max_length=limits.MAX_LAGS,
        description="Steps back for bought columns. Default: the least of own_lags, or else 0.",
    )
    horizons: Annotated[list[PositiveInt], BeforeValidator(_with_ranges)] = Field(
        default=[],
        max_length=limits.MAX_LAGS,
        description="Steps ahead to forecast, one model each, or ranges such as 25-48.",
    )
    baseline: Column | list[Column] | None = Field(
        default=None,
        description="The column of your existing forecast, or one for each horizon or quantile.",
    )
    person: Column | None = Field(
        default=None,
        description="Tables: the column of rows that belong together. Default: an id that repeats.",
    )
    model: Annotated[str, BeforeValidator(_family)] = Field(
        default="auto",
        description="auto, linear, trees, or module:factory for a scikit-learn estimator.",
    )
    metric: Annotated[str, AfterValidator(metrics.known)] | None = Field(
        default=None,
        description=f"The loss that prices the deal: {', '.join(metrics.METRICS)}. "
        "Default: mse; log_loss for classes; pinball with quantiles.",
    )
    quantiles: list[Annotated[float, Field(gt=0, lt=1)]] = Field(
        default=[], max_length=99, description="Quantiles to forecast, such as 0.1, 0.5 and 0.9."
    )
    holdout: Annotated[float | datetime, BeforeValidator(_share_or_time)] = Field(
        default=0.3,
        description="The share of the rows kept for scoring, or the first time that is.",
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
    commission: Epsilon | None = Field(
        default=None,
        description="Keyed: the ε at which your labels may go to a seller, for a score.",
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
        default=0,
        ge=0,
        le=1,
        description="The share of the surplus to pay on top of the prices, by Shapley value.",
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
        self._check_forecasts()
        return self

    def _check_forecasts(self) -> None:
        if self.gate and self.horizons:
            raise ValueError("a `gate` takes the place of `horizons`; remove one")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("`bounds` must be the least value and then the greatest; swap them")
        if len(self.targets) > 1 and self.kind_name != "columns":
            raise ValueError("only a time series can have several targets; name one `target`")
        counts = [
            len(each) for each in (self.horizons, self.quantiles) if len(each) == len({*each})
        ]
        if len(self.baselines) / max(len(self.targets), 1) not in (0, 1, *counts):
            raise ValueError(
                "`baseline` must name one column, or one for each of the `horizons` or of the "
                "`quantiles`" + ", for each target in turn" * (len(self.targets) > 1)
            )

    @property
    def targets(self) -> list[Column]:
        return _listed(self.target)

    @property
    def only_target(self) -> Column | None:
        """Of a table."""
        return next(iter(self.targets), None)

    @property
    def baselines(self) -> list[Column]:
        """The columns of existing forecasts, target by target."""
        return _listed(self.baseline)

    @property
    def holdout_share(self) -> float:
        """For a commission, which takes no date."""
        assert not isinstance(self.holdout, datetime)
        return self.holdout

    def instant(self, time: datetime) -> int:
        """In microseconds. A time that states no zone is in the file's."""
        from peer.base import zones  # it loads NumPy

        zoned = time if time.tzinfo else time.replace(tzinfo=zones.named(self.timezone))
        return clock.from_datetime(zoned)


class LiveSettings(BaseModel):
    """The [live] table: how a learner buys new values, period after period."""

    model_config = Data.model_config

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
