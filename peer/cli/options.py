"""Options that commands share. Each key of a settings table is also a flag."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from peer.base import limits

if TYPE_CHECKING:  # a command with no settings for flags should not wait for pydantic
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(path_type=Path, dir_okay=False)
home = click.option(
    "--home", metavar="DIR", help="The peer's folder. Default: $PEER_HOME, ~/.peermarket."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
purchase = click.option(
    "--purchase", metavar="NAME", help="A model's name, or a purchase's id. Default: the latest."
)


# Help shows these first. Each other key is under its heading, or else under the last.
_COMMON = "name target label features columns id gate quantiles value budget epsilon price"
_HEADINGS = {
    "Series": "own_lags lags horizons known_ahead bounds start end separate delay ahead "
    "issued live longest_period",
    "Tables": "kind person per_row rows_per_person classes schema target_range scheduler "
    "score_for commission commissions release events",
    "The model": "model metric baseline holdout",
    "The papers' mechanisms": "mechanism directions max_rounds cost leakage gamma psi",
    "Reading the file": "",
    "Terms": "",
}


class Grouped(click.Command):
    """A command with a flag for each key of a settings table, which are too many for one list."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from peer.data.source import Source

        headings = dict.fromkeys(Source.model_fields, "Reading the file")
        headings |= {key: title for title, keys in _HEADINGS.items() for key in keys.split()}
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Options", *_HEADINGS)}
        for option in self.get_params(ctx):
            is_common = not isinstance(option, _KeyFlag) or option.name in _COMMON.split()
            if record := option.get_help_record(ctx):
                title = "Options" if is_common else headings.get(option.name or "", "Terms")
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


class _KeyFlag(click.Option):
    """The flag of a settings key."""


def output(what: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=FILE, help=f"Write {what} to this file.")


def timeout(meaning: str) -> Callable[[Command], Command]:
    """In seconds. Left out, it is 0, which stands for the command's default."""

    def checked(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        if not 0 <= seconds <= limits.MAX_TIMEOUT_SECONDS:
            raise click.BadParameter(f"give from 0 to {limits.MAX_TIMEOUT_SECONDS:,} seconds.")
        return seconds

    return click.option("--timeout", default=0.0, callback=checked, metavar="SECONDS", help=meaning)


def _types(annotation: Any) -> Iterator[Any]:
    """Every type that an annotation mentions, containers included."""
    yield typing.get_origin(annotation) or annotation
    for inner in typing.get_args(annotation):
        yield from _types(inner)


def keys_of(model: type[BaseModel], *keys: str) -> Callable[[Command], Command]:
    """One flag for each of these keys, or for all but `data`, which is an argument."""

    def decorate(command: Command) -> Command:
        for key in reversed(keys or model.model_fields):
            if key != "data":
                command = _flag(key, model.model_fields[key])(command)
        return command

    return decorate


def _flag(key: str, field: FieldInfo) -> Callable[[Command], Command]:
    types = list(_types(field.annotation))
    name, meaning = f"--{key.replace('_', '-')}", field.description
    if bool in types:
        if field.default is True:
            name, meaning = f"{name}/--no-{name[2:]}", f"{meaning} Default: on."
        return click.option(name, cls=_KeyFlag, is_flag=True, default=None, help=meaning)
    if not field.is_required() and field.default not in (None, [], ""):
        meaning = f"{meaning} Default: {str(field.default).strip('[]')}."
    if list in types or tuple in types:
        return click.option(name, cls=_KeyFlag, multiple=True, metavar="A,B", help=meaning)
    return click.option(name, cls=_KeyFlag, metavar="VALUE", help=meaning)


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were used, as settings. Digits stand for a number wherever one may go."""
    values = {}
    for name, flag in flags.items():
        if flag is None or flag == ():
            continue
        annotation = model.model_fields[name].annotation
        types = list(_types(annotation))

        def typed(text: Any, numbers: bool = int in types) -> Any:
            return int(text) if numbers and isinstance(text, str) and text.isdecimal() else text

        if isinstance(flag, tuple):
            items = [typed(item.strip()) for text in flag for item in text.split(",") if item]
            # A key such as `time` takes one value or a list, and must be spelt one way when pinned.
            single = len(items) == 1 and types[0] is not list and str in typing.get_args(annotation)
            values[name] = items[0] if single else items
        else:
            values[name] = typed(flag)
    return values
