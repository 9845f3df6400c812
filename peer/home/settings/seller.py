"""A [[seller]] table."""

from collections import Counter
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from peer import ladder
from peer.base import limits
from peer.data.source import Column
from peer.home.settings.common import Data, Epsilon, EpsilonOrOff, Money, Name, Needs, OnlyFor

_NEEDED: Needs = {
    "columns": {
        "columns": "name the `columns` of a series, or the `label` of a table; for a table with "
        'a numeric `target`, also set kind = "rows"'
    },
    "keyed": {"id": "name the `id` column", "columns": "name the `columns` for sale"},
}
_ONLY_FOR: OnlyFor = {
    ("columns",): ("live", "separate", "ahead", "issued", "gate"),
    ("keyed",): ("score_for", "commissions"),
    ("rows",): ("scheduler", "classes", "per_row", "schema"),
}


def _class_names(values: object) -> object:
    if not isinstance(values, list | tuple) or not values:
        return values
    from peer.data import spelling  # it loads NumPy, which most commands do without

    if not all(isinstance(value, str | Real) for value in values):
        raise ValueError("a class name must be text or a number")
    names = spelling.declared(values)
    if max(map(len, names)) > limits.MAX_TEXT_CHARS:
        raise ValueError(f"a class name is over {limits.MAX_TEXT_CHARS:,} characters; shorten it")
    return names


class SellerSettings(Data):
    """One listing: what is for sale, and on which terms."""

    name: Name = Field(description="The listing's name.")
    description: str = Field(
        default="",
        max_length=limits.MAX_TEXT_CHARS,
        description="Plain text about the data, which `peer browse` shows.",
    )
    columns: list[Column] = Field(
        default=[], description="The columns for sale. No other is read into the listing."
    )
    release: Literal["values", "changes"] = Field(
        default="values", description="Columns or keyed: sell the values, or their changes."
    )
    events: int = Field(
        default=2, ge=1, le=100, description="Keyed changes: how many of a person's are followed."
    )
    separate: bool = Field(
        default=False,
        description="Columns: give each its own levels and share of ε, not joint cells.",
    )
    delay: NonNegativeInt = Field(
        default=0,
        le=1_000_000,
        description="Columns: the steps that pass before a new value is published.",
    )
    ahead: NonNegativeInt = Field(
        default=0,
        le=1_000_000,
        description="Columns: each value is published this many steps before its time.",
    )
    issued: Column | None = Field(
        default=None, description="Columns: the column of issue times, in a file of forecasts."
    )
    live: bool = Field(
        default=False, description="Columns: `peer serve` draws and streams each new row, unasked."
    )
    score_for: Column | None = Field(
        default=None, description="Keyed: sell one score of the columns, fitted to this column."
    )
    commissions: NonNegativeInt = Field(
        default=0, description="Keyed: how many learners may have a score fitted to their labels."
    )
    target_range: tuple[float, float] | None = Field(
        default=None, description="Rows: public bounds of the target. Default: found privately."
    )
    classes: Annotated[list[str], BeforeValidator(_class_names)] = Field(
        default=[],
        max_length=limits.MAX_CLASSES - 1,  # the last is for the rows of all others
        description="Rows: the class names that are public. Default: selected privately.",
    )
    schema: Path | None = Field(  # type: ignore[assignment]
        default=None,
        description="Rows: a file of declared knots and categories. Default: found privately.",
    )
    person: Column | None = Field(
        default=None,
        description="Rows: the column that says whose row it is. ε is then per person.",
    )
    per_row: bool = Field(
        default=False, description="Rows: accept ε for each row, though rows repeat an id column."
    )
    rows_per_person: PositiveInt = Field(
        default=1, le=100, description="Rows: the most rows that one person contributes."
    )
    scheduler: str | None = Field(
        default=None, description="Rows: the Dask scheduler whose workers index a folder of shards."
    )
    epsilon: Epsilon = Field(
        description="The cap: the most privacy that a record may lose, from 0.5 (most private) to "
        "8. --dry-run shows what each gives away."
    )
    preview_epsilon: EpsilonOrOff | None = Field(
        default=None,
        description="The ε of the free preview; 0 for none. Default: ln 10, or the cap.",
    )
    price: Money | None = Field(
        default=None,
        description="The least price, at the cap, of 30 days of a series or of a whole table.",
    )
    cost: Money = Field(
        default=1, description="In place of `price`: money per 1,000 rows per unit of ε."
    )
    leakage: Money = Field(
        default=0, description="As cost, times ln(1 + the sellers that a learner contracts)."
    )
    longest_period: float = Field(
        default=31,
        ge=0,
        le=limits.MAX_PERIOD_DAYS,
        description="Columns: the days of coming rows that one contract may cover, or 0 for none.",
    )
    min_price: Money = Field(default=0, description="The least price that is accepted.")
    min_bonus: float = Field(
        default=0, ge=0, le=1, description="The least bonus rate that is accepted."
    )
    require_firm: bool = Field(
        default=True, description="Sell beyond a sample only under a firm contract."
    )
    gamma: float = Field(default=1, gt=0, description="The weight of the price.")
    psi: float = Field(default=1, ge=0, description="The weight of the cost.")
    may_measure: list[str] | None = Field(
        default=None, description="The peers that may see it, by name or id. Default: `may_buy`."
    )
    may_buy: list[str] | None = Field(
        default=None, description="The peers that may buy it. Default: all that may see it."
    )
    approval: bool = Field(default=False, description="Each contract waits for `peer approve`.")
    terms: str = Field(
        default="", max_length=limits.MAX_TERMS_CHARS, description="The terms that a learner signs."
    )

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        self._check_keys(_NEEDED, _ONLY_FOR)
        if self.release == "changes" and self.kind_name == "rows":
            raise ValueError("only a series or a keyed table has changes; remove `release`")
        has_events = self.release == "changes" and self.kind_name == "keyed"
        if "events" in self.model_fields_set and not has_events:
            raise ValueError('`events` is only for a keyed table with release = "changes"')
        if self.score_for in self.columns:
            raise ValueError("`score_for` is among the `columns`; name it only once")
        if self.commissions and self.score_for is not None:
            raise ValueError("a score is either for `score_for` or on `commissions`; remove one")
        if sum(map(bool, (self.ahead, self.delay, self.gate))) > 1:
            raise ValueError(
                "a value is published `ahead`, with a `delay` or at a `gate`; keep one"
            )
        if self.price is not None and "cost" in self.model_fields_set:
            raise ValueError("`price` sets `cost`, so give only one; remove `cost`")
        if self.price is not None and not self.psi:
            raise ValueError("with `psi` = 0 no cost counts, so `price` cannot hold; remove one")
        if self.preview_rung > self.top_rung:
            raise ValueError("`preview_epsilon` is above the cap `epsilon`; lower it")
        return self

    @property
    def is_score(self) -> bool:
        return self.score_for is not None or self.commissions > 0

    def steps_ahead(self, step: int) -> int:
        """The most by which a row is published before its time."""
        return -(-gate.leads[1] // step) if (gate := self.daily_gate) else self.ahead

    @property
    def top_rung(self) -> float:
        return ladder.round_down(self.epsilon)

    @property
    def preview_rung(self) -> float:
        """0 if there is no preview."""
        if self.preview_epsilon == 0:
            return 0.0
        return ladder.round_down(self.preview_epsilon or min(ladder.LN10, self.epsilon))


def distinct_names(listings: Sequence["SellerSettings"]) -> None:
    names = Counter(listing.name.casefold() for listing in listings)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"two [[seller]] tables are named {repeated[0]}; rename one")
