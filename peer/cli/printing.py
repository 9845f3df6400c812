"""Printing. Everything passes through `plain`, so that no peer's text can steer the terminal."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peer.base.errors import InputError
from peer.base.files import writing
from peer.base.text import plain

if TYPE_CHECKING:
    from rich.console import RenderableType

_WIDTH_OFF_TERMINAL = 100


def _print(content: "RenderableType", style: str | None = None) -> None:
    from rich.console import Console

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_OFF_TERMINAL
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as drawn:
        console.print(content, style=style)
    click.echo("\n".join(row.rstrip() for row in drawn.get().splitlines()))


def line(text: str = "") -> None:
    click.echo(plain(text))


def paragraph(text: str) -> None:
    _print(plain(text))


def heading(text: str) -> None:
    _print(f"\n{plain(text)}", style="bold")


def json_document(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def document(content: str, output: Path | None) -> None:
    """A card, roster or receipt, as it is: to a file, or else printed."""
    if output:
        with writing(output):
            output.write_text(content, encoding="utf-8")
    else:
        click.echo(content, nl=False)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A header that starts with > is of a column of numbers, set to the right."""
    from rich import box
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        numeric = header.startswith(">")
        grid.add_column(
            header.removeprefix(">"),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*map(plain, row))
    _print(grid)


def facts(items: Mapping[str, object]) -> None:
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", overflow="fold")
    grid.add_column(overflow="fold")
    for name, value in items.items():
        grid.add_row(plain(name), plain(str(value)))
    _print(grid)


def confirm(action: str, otherwise: str, as_json: bool) -> None:
    if as_json or not sys.stdin.isatty():
        raise InputError(f"{otherwise}: it cannot be taken back, so confirm it with --yes")
    if not click.confirm(f"\nThis cannot be taken back. {action}?"):
        raise InputError(otherwise)


def lacking(missing: Iterable[str]) -> None:
    """End a command whose answer stands, with status 3 if it did less than it was asked."""
    if lines := list(missing):
        click.echo("\n".join(map(plain, lines)), err=True)
        raise SystemExit(3)
