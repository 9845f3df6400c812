"""Turning TOML files and flags into settings, with each mistake named in one line."""

import difflib
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from peer.base.errors import InputError

Model = TypeVar("Model", bound=BaseModel)
_PATH_KEYS = ("data", "schema", "shows")


def read_toml(path: Path) -> dict[str, Any]:
    """The file's tables, with the paths in them made relative to the file's folder."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}; correct it") from None
    for value in document.values():
        for table in value if isinstance(value, list) else [value]:
            for key in _PATH_KEYS:
                if isinstance(table, dict) and isinstance(table.get(key), str):
                    table[key] = _resolve(path, key, table[key])
    return document


def _resolve(file: Path, key: str, written: str) -> Path:
    try:
        return (file.parent / Path(written).expanduser()).resolve()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{file}: `{key}` is not a usable path ({error}); correct it") from None


def load(model: type[Model], path: Path) -> Model:
    return parse(model, read_toml(path), str(path))


def parse(model: type[Model], values: Mapping[str, Any], origin: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place, key, table = _locate(model, first["loc"])
    where = f"{origin}{place}"
    if first["type"] == "extra_forbidden":
        near = difflib.get_close_matches(key, list(table.model_fields), n=1)
        remedy = f"did you mean `{near[0]}`?" if near else f"use {', '.join(table.model_fields)}"
        raise InputError(f"{where}: unknown key `{key}`; {remedy}")
    if first["type"] == "missing":
        meaning = table.model_fields[key].description or "It is required."
        raise InputError(f"{where}: `{key}` is missing; set it. {meaning}")
    problem = first["msg"].removeprefix("Value error, ")
    problem = problem[0].lower() + problem[1:]
    if not key:
        raise InputError(f"{where}: {problem}")
    raise InputError(f"{where}: `{key}` cannot be {first['input']!r:.80}: {problem}")


def _locate(
    model: type[BaseModel], location: tuple[int | str, ...]
) -> tuple[str, str, type[BaseModel]]:
    """Follow an error's location down the tables: its place, its key if any, and its table."""
    if not location:
        return "", "", model
    key, *rest = location
    field = model.model_fields.get(str(key))
    inner = _table_model(field.annotation) if field else None
    if inner is None:
        return "", str(key), model
    place = f", [{key}]"
    if rest and isinstance(rest[0], int):
        place, rest = f", [[{key}]] number {rest[0] + 1}", rest[1:]
    deeper, inner_key, table = _locate(inner, tuple(rest))
    return place + deeper, inner_key, table


def _table_model(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *typing.get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)
