"""What the tables of settings share."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from pydantic import AfterValidator, BeforeValidator, Field

from peer import ladder
from peer.base import limits, money, text
from peer.base.errors import InputError
from peer.data.source import Column, Source

if TYPE_CHECKING:
    from peer.base.calendar import Calendar, Gate

KindName = Literal["columns", "rows", "keyed"]
# For each kind, the keys that it cannot do without, each with what to say if it is missing.
Needs = Mapping[KindName, Mapping[str, str]]
# For some kinds, the keys that no other kind may have.
OnlyFor = Mapping[tuple[KindName, ...], tuple[str, ...]]
_ARRAY_SUFFIXES = (".npz", ".npy")


def _spelt_rung(value: object) -> object:
    """Let "ln 10" stand for its rung, since 2.3 would round down to the rung below."""
    spelt = {ladder.label(rung).replace(" ", ""): rung for rung in ladder.LADDER}
    return spelt.get(value.replace(" ", ""), value) if isinstance(value, str) else value


def _rung_or_zero(value: float) -> float:
    if value and value < ladder.LADDER[0]:
        raise ValueError(f"it must be 0, or at least {ladder.LADDER[0]}")
    return value


def _name(value: str) -> str:
    if not text.is_name(value := text.as_name(value)):
        raise ValueError(f"a name must be {text.NAME_RULE}")
    return value


def _address(value: str) -> str:
    if value and not text.is_address(value):
        raise ValueError("an address must be host:port, such as example.org:7401")
    return value


Name = Annotated[str, AfterValidator(_name)]
Address = Annotated[str, AfterValidator(_address)]
Epsilon = Annotated[float, BeforeValidator(_spelt_rung), Field(ge=ladder.LADDER[0])]
EpsilonOrOff = Annotated[float, BeforeValidator(_spelt_rung), AfterValidator(_rung_or_zero)]
Money = Annotated[float, Field(ge=0, le=money.to_major(limits.MAX_MONEY_MINOR))]


def _time_of_day(value: object) -> str:
    """TOML reads 09:00:00, with no quotes, as a time."""
    if not (match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(:00)?", str(value))):
        raise ValueError('give a time of day, such as "09:00"')
    return f"{match[1]:0>2}:{match[2]}"


TimeOfDay = Annotated[str, BeforeValidator(_time_of_day)]


class _Absent:
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError


class _FreeNames:
    """Hides a deprecated method of pydantic's, so that a key may have its name."""

    schema = _Absent()


class Data(_FreeNames, Source):
    kind: KindName | None = Field(
        default=None,
        description="columns, rows or keyed. A table with an id is keyed. Other tables with a "
        "label, and arrays, are rows.",
    )
    target: Column | None = Field(default=None, description="The numeric column to predict.")
    gate: TimeOfDay | None = Field(
        default=None,
        description="Columns: when all of the next day is issued, on the clock of `timezone`.",
    )

    @property
    def daily_gate(self) -> "Gate | None":
        if not self.gate:
            return None
        from peer.base.calendar import Gate  # it loads NumPy

        return Gate(self.gate, self.timezone)

    def check_gate(self, calendar: "Calendar") -> None:
        if self.gate and calendar.step > 86_400 * limits.MICROS_PER_SECOND:
            raise InputError(
                f"a `gate` is for the steps of the next day, but {self.data} has a step of "
                f"{calendar}; remove it"
            )

    @property
    def kind_name(self) -> KindName:
        """`kind`, or else what the other keys imply."""
        is_rows = self.label is not None or self.data.suffix.lower() in _ARRAY_SUFFIXES
        implied: KindName = "keyed" if self.id is not None else "rows" if is_rows else "columns"
        return self.kind or implied

    def _check_keys(self, needed: Needs, only_for: OnlyFor) -> None:
        """Refuse the lack of a key that this kind needs, and a key that is another kind's."""
        for key, complaint in needed.get(self.kind_name, {}).items():
            if getattr(self, key) in (None, []):
                raise ValueError(complaint)
        for kinds, keys in only_for.items():
            given = [key for key in keys if getattr(self, key)]
            if given and self.kind_name not in kinds:
                raise ValueError(f"`{given[0]}` is only for {' or '.join(kinds)}; remove that key")
