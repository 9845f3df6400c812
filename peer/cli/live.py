"""Commands that talk to this peer's running daemon."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from peer.api import Peer
from peer.base import clock
from peer.base.errors import InputError
from peer.cli import options, printing
from peer.data.source import Source
from peer.v1 import live_pb2 as pb

_ROW = {"ignore_unknown_options": True}  # so that a negative value is no option
_time = click.argument("time", type=datetime.fromisoformat)
_cells = click.argument("cells", metavar="VALUE...", nargs=-1, required=True)
_after = click.option(
    "--after", type=datetime.fromisoformat, metavar="TIME", help="Start past this tick (ISO 8601)."
)
_follow = click.option("--follow", "-f", is_flag=True, help="Go on printing as ticks come.")
_as_lines = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")

Record = dict[str, Any]


@click.command(context_settings=_ROW)
@click.argument("listing")
@_time
@_cells
@options.home
@options.as_json
def append(
    listing: str, time: datetime, cells: Sequence[str], home: str | None, as_json: bool
) -> None:
    """Add a row to the live LISTING: a VALUE for each of its columns, or nan for none.

    The daemon noises it once, and streams it. A row no later than the newest is skipped.

    \b
    Example:
      peer append farm "$(date -u +%FT%H:00Z)" 0.42
    """
    with Peer(home) as peer, peer.daemon() as daemon:
        source = next((s for s in peer.home.settings.seller if s.name == listing), None)
        drawn = daemon.append(listing, [_zoned(time, source)], [_numbers(cells)])
    if as_json:
        printing.json_document({"drawn": drawn})
    elif drawn:
        printing.line("Drawn.")
    printing.lacking([] if drawn else ["Skipped: the listing has this time, or a later one."])


@click.command(context_settings=_ROW)
@_time
@_cells
@options.home
@_as_lines
def observe(time: datetime, cells: Sequence[str], home: str | None, as_json: bool) -> None:
    """Add your own row, and print the newest forecasts.

    The VALUEs are the target, each feature, then each baseline. Write nan for one not known yet.

    \b
    Example:
      peer observe "$(date -u +%FT%H:00Z)" 0.37
    """
    with Peer(home) as peer, peer.daemon() as daemon:
        observed = daemon.observe([_zoned(time, peer.home.settings.learner)], [cells])
    _print(_forecasts(observed.latest), as_json)


@click.command()
@_after
@_follow
@click.option("--purchase", metavar="NAME", help="Those that this model recorded, with no daemon.")
@options.home
@_as_lines
def forecast(purchase: str | None, **flags: Any) -> None:
    """Print the newest forecasts, each with its interval and the sellers that it uses."""
    if not purchase:
        _stream(_forecasts, **flags)
        return
    if flags["follow"]:
        raise click.UsageError("--follow is for the daemon's forecasts, so it takes no --purchase.")
    with Peer(flags["home"]) as peer:
        after = flags["after"] and _zoned(flags["after"], peer.home.settings.learner)
        for tick in peer.recorded(purchase, after):
            _print(_forecasts(tick), flags["as_json"])


@click.command()
@_after
@_follow
@options.home
@_as_lines
def values(**flags: Any) -> None:
    """Print the bought values of the newest tick, decoded, for a model of your own."""
    _stream(_values, **flags)


def _stream(
    records: Callable[[pb.Tick], list[Record]],
    after: datetime | None,
    follow: bool,
    home: str | None,
    as_json: bool,
) -> None:
    with Peer(home) as peer, peer.daemon() as daemon:
        start = after and _zoned(after, peer.home.settings.learner)
        for tick in daemon.ticks(start, follow=follow):
            _print(records(tick), as_json)


def _forecasts(tick: pb.Tick) -> list[Record]:
    return [
        {"tick": _iso(tick.time), "time": _iso(found.time)}
        | ({"target": found.target} if found.target else {})
        | {"forecast": found.value}
        | ({} if math.isnan(found.low) else {"low": found.low, "high": found.high})
        | {"alone": found.alone}
        | {f"q{each.level:g}": each.value for each in found.quantiles}
        | {"sellers": list(found.sellers), "backlog": tick.backlog}
        for found in tick.forecasts
    ]


def _values(tick: pb.Tick) -> list[Record]:
    return [
        {"tick": _iso(tick.time), "time": _iso(v.time), "column": v.column, "value": v.value}
        for v in tick.values
    ]


def _print(records: Iterable[Record], as_json: bool) -> None:
    for r in records:
        if as_json:
            click.echo(json.dumps(r))
        elif "column" in r:
            printing.line(f"{r['time']}  {r['column']}  {r['value']:.6g}")
        else:
            quantiles = "".join(f"{key} {r[key]:.6g}  " for key in r if key.startswith("q"))
            interval = f"({r['low']:.6g} to {r['high']:.6g})  " if "low" in r else ""
            target = f"{r['target']}  " if "target" in r else ""
            printing.line(
                f"{r['time']}  {target}{r['forecast']:.6g}  {interval}"
                f"{quantiles}with {', '.join(r['sellers']) or 'no seller'}"
            )


def _iso(micros: int) -> str:
    return clock.to_datetime(micros).isoformat().replace("+00:00", "Z")


def _numbers(cells: Sequence[str]) -> list[float]:
    try:
        return [float(cell) if cell else math.nan for cell in cells]
    except ValueError as error:
        raise InputError(f"{error}; write each value as a number, or nan") from None


def _zoned(time: datetime, source: Source | None) -> datetime:
    """Only where the file's zone is UTC may a time go without an offset, and never be ambiguous."""
    if not time.tzinfo and source and source.timezone != "UTC":
        raise InputError(f"state the offset of {time.isoformat()}, as in 2031-05-04T12:00+02:00")
    return time if time.tzinfo else time.replace(tzinfo=UTC)
