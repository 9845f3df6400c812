"""The settings that say where a data file is and how to read it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

# A column's name, or its position from 1.
Column = str | int
# The keys in which a file to predict for may differ from the one that a model was trained on.
FILE_FORM = (
    *("where", "time_format", "ambiguous_times", "repeats", "encoding", "delimiter", "decimal"),
    *("missing", "marks", "header", "sheet"),
)


class Source(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    data: Path = Field(description="The data file.")
    time: Column | list[Column] = Field(
        default="time", description="The time column, or its parts; by name or position from 1."
    )
    id: Column | None = Field(
        default=None, description="The column that says whose row it is, in place of `time`."
    )
    where: str | list[str] | None = Field(
        default=None, description="Read only the rows of a long table with column=value."
    )
    time_format: str | None = Field(
        default=None,
        description="A strptime format, or unix, unix_ms, unix_ns or excel. Default: inferred.",
    )
    period_minutes: int | None = Field(
        default=None,
        ge=1,
        le=1_440,
        description="The length of a period, if the last part of `time` counts each day's from 1.",
    )
    timezone: str = Field(default="UTC", description="The zone of times that state none.")
    ambiguous_times: Literal["earlier", "later"] | None = Field(
        default=None, description="Which instant a local time means when clocks go back."
    )
    repeats: Literal["first", "last", "mean", "update"] | None = Field(
        default=None, description="What to keep of rows with the same time. Default: refuse them."
    )
    label: Column | None = Field(
        default=None, description="Rows: the column of a table that holds class labels."
    )
    space: str | None = Field(
        default=None, description="Rows: the name of the embedding space, if the file has none."
    )
    vector: list[Column] = Field(
        default=[], description="Rows: a table's feature columns. Default: all but ids and labels."
    )
    ignore: list[Column] = Field(
        default=[], description="A table's columns that are not features, and part no series."
    )
    categorical: list[Column] = Field(
        default=[], description="Columns of categories that look like numbers, such as postcodes."
    )
    encoding: str = Field(default="utf-8", description="The encoding of a text file.")
    delimiter: str | None = Field(
        default=None, min_length=1, max_length=1, description="The character between cells."
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark. Default: inferred."
    )
    missing: list[str] = Field(
        default=[], description="More spellings of an empty cell, such as -999."
    )
    marks: list[str] = Field(
        default=[], description="What each mark such as a dash stands for, as -=0 or nil=0."
    )
    header: int | None = Field(
        default=None, ge=0, description="The line of the column names; 0 if there is none."
    )
    sheet: str | None = Field(default=None, description="The sheet of a workbook.")
    spelling: int = Field(
        default=3, ge=2, le=3, description="The release whose rules spell ids and categories."
    )

    @field_validator("marks")
    @classmethod
    def _have_meanings(cls, marks: list[str]) -> list[str]:
        for text in marks:
            if "=" not in text:
                raise ValueError(f'{text!r} lacks its meaning; write a mark as "-=0"')
        return marks
