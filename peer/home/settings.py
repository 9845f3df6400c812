"""What a user can set: in a peer's `peer.toml`, in a scenario, as flags, or from Python."""

from collections import Counter
from collections.abc import Sequence
from numbers import Real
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

from peer import ladder
from peer.base import limits, money, text
from peer.data.source import Column, Source

Kind = Literal["columns", "rows"]
_ARRAY_SUFFIXES = (".npz", ".npy")


def _spelt_rung(value: object) -> object:
    """Let "ln 10" stand for its rung, since 2.3 would round down to the rung below."""
    spelt = {ladder.label(rung).replace(" ", ""): rung for rung in ladder.LADDER}
    return spelt.get(value.replace(" ", ""), value) if isinstance(value, str) else value


def _name(value: str) -> str:
    if not text.is_name(value):
        raise ValueError(f"a name must be {text.NAME_RULE}")
    return value


def _address(value: str) -> str:
    if value and not text.is_address(value):
        raise ValueError("an address must be host:port, such as example.org:7401")
    return value


def _digest(value: str) -> str:
    if len(value) < limits.TERMS_DIGEST_CHARS:
        raise ValueError(
            f"give all {limits.TERMS_DIGEST_CHARS} characters that `peer survey` shows"
        )
    return value.lower()


def _class_names(values: object) -> object:
    if not isinstance(values, list | tuple) or not values:
        return values
    from peer.data.rows import labels  # it loads NumPy, which most commands do without

    if not all(isinstance(value, str | Real) for value in values):
        raise ValueError("a class name must be text or a number")
    names = labels.declared(values)
    if max(map(len, names)) > limits.MAX_TEXT_CHARS:
        raise ValueError(f"a class name is over {limits.MAX_TEXT_CHARS:,} characters; shorten it")
    return names


def distinct_names(listings: Sequence["SellerSettings"]) -> None:
    names = Counter(listing.name.casefold() for listing in listings)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"two [[seller]] tables are named {repeated[0]}; rename one")


Name = Annotated[str, AfterValidator(_name)]
Address = Annotated[str, AfterValidator(_address)]
Epsilon = Annotated[float, BeforeValidator(_spelt_rung), Field(ge=ladder.LADDER[0])]
Money = Annotated[float, Field(ge=0, le=money.to_major(limits.MAX_MONEY_MINOR))]


class _Data(Source):
    kind: Kind | None = Field(
        default=None, description="columns or rows. Arrays and tables with a label are rows."
    )
    target: Column | None = Field(default=None, description="The numeric column to predict.")

    @property
    def holds_rows(self) -> bool:
        if self.kind:
            return self.kind == "rows"
        return self.label is not None or self.data.suffix.lower() in _ARRAY_SUFFIXES


class SellerSettings(_Data):
    """One listing: what is for sale, and on which terms."""

    name: Name = Field(description="The listing's name.")
    columns: list[Column] = Field(
        default=[], description="The columns for sale. No other is read into the listing."
    )
    delay: NonNegativeInt = Field(
        default=0,
        le=1_000_000,
        description="Columns: the steps that pass before a new value is published.",
    )
    live: bool = Field(
        default=False, description="Columns: `peer serve` draws and streams each new row, unasked."
    )
    target_range: tuple[float, float] | None = Field(
        default=None, description="Rows: public bounds of the target. Default: found privately."
    )
    classes: Annotated[list[str], BeforeValidator(_class_names)] = Field(
        default=[],
        max_length=limits.MAX_CLASSES - 1,  # the last is for the rows of all others
        description="Rows: the class names that are public. Default: selected privately.",
    )
    person: Column | None = Field(
        default=None,
        description="Rows: the column that says whose row it is. ε is then per person.",
    )
    rows_per_person: PositiveInt = Field(
        default=1, le=100, description="Rows: the most rows that one person contributes."
    )
    scheduler: str | None = Field(
        default=None, description="Rows: the Dask scheduler whose workers index a folder of shards."
    )
    epsilon: Epsilon = Field(description="The cap: the most privacy that a record may lose.")
    preview_epsilon: Epsilon | None = Field(
        default=None, description="The privacy of free measurements. Default: ln 10, or the cap."
    )
    cost: Money = Field(default=1, description="Money per 1,000 rows per unit of ε.")
    leakage: Money = Field(
        default=0, description="As cost, times ln(1 + the sellers that a learner contracts)."
    )
    min_price: Money = Field(default=0, description="The least price that is accepted.")
    gamma: float = Field(default=1, gt=0, description="The weight of the price.")
    psi: float = Field(default=1, ge=0, description="The weight of the cost.")
    may_measure: list[str] | None = Field(
        default=None, description="The peers that may see it, by name or id. Default: all trusted."
    )
    may_buy: list[str] | None = Field(
        default=None, description="Those of them that may buy it. Default: all of them."
    )
    approval: bool = Field(default=False, description="Each contract waits for `peer approve`.")
    terms: str = Field(
        default="", max_length=limits.MAX_TERMS_CHARS, description="Terms of use that buyers sign."
    )

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if not self.holds_rows and not self.columns:
            raise ValueError('name the `columns` for sale, or set kind = "rows"')
        if self.holds_rows and self.live:
            raise ValueError("only a listing of columns can be `live`; remove that key")
        if self.classes and not self.holds_rows:
            raise ValueError("`classes` is for a listing of rows with a `label`; remove it")
        if self.scheduler and not self.holds_rows:
            raise ValueError("`scheduler` is for a folder of Parquet shards of rows; remove it")
        if self.preview_rung > self.top_rung:
            raise ValueError("`preview_epsilon` is above the cap `epsilon`; lower it")
        return self

    @property
    def top_rung(self) -> float:
        return ladder.round_down(self.epsilon)

    @property
    def preview_rung(self) -> float:
        return ladder.round_down(self.preview_epsilon or min(ladder.LN10, self.epsilon))


class LearnerSettings(_Data):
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
    value: Money | None = Field(default=None, description="What removing all the loss is worth.")
    budget: Money | None = Field(default=None, description="The most that the learner pays.")
    epsilon: Epsilon | None = Field(
        default=None, description="Fix the asked ε, rounded down to a rung. Default: negotiated."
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
        if not self.holds_rows and self.target is None:
            raise ValueError("name the `target` column to predict")
        return self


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
    if learner is None or learner.holds_rows:
        raise ValueError("[live] needs a [learner] table with a time series; add one")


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
