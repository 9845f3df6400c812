"""The settings that say where a data file is and how to read it."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

# A column's name, or its position from 1.
Column = str | int


class Source(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    data: Path = Field(description="The data file.")
    time: Column | list[Column] = Field(
        default="time", description="The time column, or its parts; by name or position from 1."
    )
    time_format: str | None = Field(
        default=None, description="The strptime format of times. Inferred by default."
    )
    timezone: str = Field(default="UTC", description="The zone of times that state none.")
    label: Column | None = Field(
        default=None, description="Rows: the column of a table that holds class labels."
    )
    space: str | None = Field(
        default=None, description="Rows: the name of the embedding space, if the file has none."
    )
