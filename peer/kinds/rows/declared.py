"""A schema file: the knots and categories that a seller declares to be public."""

import tomllib
from pathlib import Path

import tomli_w
from pydantic import BaseModel, ConfigDict, FiniteFloat, StrictStr, ValidationError

from peer.base.errors import InputError
from peer.data.layout import fold, quote
from peer.data.mixed import public_name
from peer.privacy.schema import Field, Schema

_HEADER = """\
# Every trusted peer will see these knots and categories. A number is spread over its two nearest
# knots. The category "" is an empty cell, and all that are not listed share one more.

"""


class _Column(BaseModel):
    model_config = ConfigDict(extra="forbid")

    knots: list[FiniteFloat] = []
    categories: list[StrictStr | bool | int | float] = []


def read_schema(path: Path) -> dict[str, Field]:
    try:
        tables = tomllib.loads(path.read_text("utf-8"))
    except OSError as error:
        raise InputError(f"cannot read the schema {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML ({error}); draft one with `peer schema`") from None
    fields: dict[str, Field] = {}
    for name, table in tables.items():
        try:
            column = _Column.model_validate(table)
        except ValidationError:
            column = _Column()
        categories = tuple(sorted(set(map(public_name, column.categories))))
        field = Field(fold(name), tuple(column.knots), categories)
        fault = field.fault or ("is declared twice" if field.name in fields else None)
        if fault or field.slots == 1:
            problem = fault or "needs `knots`, a list of numbers, or else a list of `categories`"
            raise InputError(f"{path}: the column {quote(name)} {problem}; correct it")
        fields[field.name] = field
    return fields


def as_toml(schema: Schema) -> str:
    tables = {
        field.name: {"knots": field.knots} if field.knots else {"categories": field.categories}
        for field in schema.fields
        if field.slots > 1
    }
    return _HEADER + tomli_w.dumps(tables)
