"""The learner's commands."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from peer import kinds, ladder
from peer.api import Peer
from peer.base.errors import ColumnWarning, InputError
from peer.base.text import plain
from peer.base.types import Table
from peer.cli import logs, narration, options, printing, report
from peer.daemon import outputs
from peer.data.export import write_table
from peer.data.files import replacing
from peer.data.source import FILE_FORM, Source
from peer.home.settings import LearnerSettings, LiveSettings
from peer.learner.results import Result
from peer.report import buying

_data = click.argument("data", required=False, type=options.FILE)
_reading = options.keys_of(Source, *FILE_FORM)


def _task_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (options.keys_of(LearnerSettings), options.as_json, options.home, report.option):
        command = option(command)
    return logs.verbose(command)


@click.command(cls=options.Grouped)
@_data
@_task_options
def survey(page: Path | None, home: str | None, as_json: bool, **flags: Any) -> None:
    """Measure, audit and rank the trusted sellers against your file DATA. It costs nothing.

    Flags override the [learner] table of peer.toml.

    \b
    Example:
      peer survey farm.csv --target power --own-lags 1,2 --lags 1,2
    """
    with Peer(home) as peer:
        result = peer.survey(**options.given(LearnerSettings, flags))
    narration.show(result, as_json=as_json)
    report.write(result, page)
    printing.lacking(_unreached(result))


def _unreached(result: Result) -> list[str]:
    return [f"{s.name} was left out: {s.note}" for s in result.sellers if s.audit == "unreachable"]


@click.command(cls=options.Grouped)
@_data
@click.option("--dry-run", is_flag=True, help="Negotiate and show the deal, but sign no contract.")
@click.option(
    "--again",
    is_flag=True,
    help="Run the market anew, though this same command has. Only what is new is paid for.",
)
@_task_options
def buy(
    dry_run: bool, again: bool, page: Path | None, home: str | None, as_json: bool, **flags: Any
) -> None:
    """Buy what helps to predict the target in your file DATA, train on it, and pay.

    Flags override the [learner] table of peer.toml. Records that you hold are never paid for again.
    If a purchase was cut short, the same command finishes it. If it was finished and DATA has not
    changed, the same command shows it.

    \b
    Example:
      peer buy farm.csv --target power --lags 1,2 --value 10000 --budget 500
    """
    with Peer(home) as peer:
        given, task = options.given(LearnerSettings, flags), peer.home.settings.learner
        if not dry_run:
            _ask_about_labels(peer.labels(**given), as_json)
        result = peer.buy(dry_run=dry_run, again=again, **given)
    narration.show(result, as_json=as_json)
    report.write(result, page)
    # Going on without a seller is the market's own job, unless the sellers were named.
    missing = _unreached(result) if given.get("sellers") or (task and task.sellers) else []
    if result.reserved:
        missing.append(f"Data for {result.reserved:,.2f} has not come; `peer settle` fetches it.")
    printing.lacking(missing)


def _ask_about_labels(lines: dict[str, str], as_json: bool) -> None:
    """With nobody to ask, setting `commission` is the consent."""
    if as_json:
        for title, text in lines.items():
            click.echo(plain(f"{title}: {text}"), err=True)
    elif lines:
        printing.heading("If a score is commissioned")
        printing.facts(lines)
        if sys.stdin.isatty():
            printing.confirm("Let your labels go", "nothing was bought", as_json)


@click.command(cls=options.Grouped)
@_data
@_task_options
def fit(page: Path | None, home: str | None, as_json: bool, **flags: Any) -> None:
    """Train and score a model for your file DATA on what you hold, offline and for nothing.

    Any target and settings will do. `peer predict` then uses this model.

    \b
    Example:
      peer fit farm.csv --target power --own-lags 1,2 --lags 1,2,3
    """
    with Peer(home) as peer:
        result = peer.fit(**options.given(LearnerSettings, flags))
    narration.show(result, as_json=as_json)
    report.write(result, page)


@click.command(cls=options.Grouped)
@_data
@click.option("--origins", type=int, default=5, show_default=True, help="How often to refit.")
@options.output("each forecast, as CSV or Parquet,")
@_task_options
def backtest(
    origins: int,
    output: Path | None,
    page: Path | None,
    home: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Forecast the held-out times of DATA from rolling origins, alone and with what you hold.

    It is offline, and costs nothing. --holdout takes a share of the rows, or a date.

    \b
    Example:
      peer backtest farm.csv --target power --own-lags 1,2 --holdout 2024-07-01 -o forecasts.csv
    """
    with Peer(home) as peer:
        outputs.check(peer.home, output, flags["data"])
        tested = peer.backtest(origins=origins, **options.given(LearnerSettings, flags))
    if output:
        write_table(tested.forecasts, output)
    if as_json:
        folds = [origin.model_dump(mode="json") for origin in tested.origins]
        printing.json_document({"loss": tested.loss.model_dump(mode="json"), "origins": folds})
    else:
        narration.exhibit(buying.origins(tested.origins))
        printing.paragraph(repr(tested))
    report.write(tested, page)


@click.command()
@options.home
@options.as_json
def holdings(home: str | None, as_json: bool) -> None:
    """List the data that you have paid for. `peer buy` and `peer fit` reuse it for nothing."""
    with Peer(home) as peer:
        held = peer.holdings()
    if as_json:
        printing.json_document([asdict(record) for record in held])
    elif not held:
        printing.line("Nothing is held yet.")
    else:
        printing.table(
            ("Seller", "Listing", ">ε", ">Rows", "First", "Last", ">Amount"),
            (
                (
                    r.seller,
                    r.listing,
                    ladder.label(r.epsilon),
                    f"{r.rows:,}",
                    r.first or "",
                    r.last or "",
                    f"{r.paid:,.2f}",
                )
                for r in held
            ),
        )


@click.command(cls=options.Grouped)
@_data
@options.purchase
@options.output("CSV or Parquet")
@options.home
@options.as_json
@_reading
def predict(
    data: Path | None,
    purchase: str | None,
    output: Path | None,
    home: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Predict with a bought model, for DATA or else the file that it was trained on."""
    with Peer(home) as peer:
        outputs.check(peer.home, output, data)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", ColumnWarning)
            table = peer.predict(data, purchase=purchase, **options.given(Source, flags))
    _write(table, output, as_json)
    printing.lacking(str(each.message) for each in warned if each.category is ColumnWarning)


@click.command(cls=options.Grouped)
@_data
@options.purchase
@click.option(
    "--budget",
    metavar="VALUE",
    help="The most to pay for a period. Default: the purchase's budget, pro rata.",
)
@click.option(
    "--without", multiple=True, metavar="A,B", help="Sellers to sign no further period with."
)
@options.output("CSV or Parquet")
@options.home
@options.as_json
@logs.verbose
@_reading
def update(
    data: Path | None,
    purchase: str | None,
    output: Path | None,
    home: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Fetch a model's new rows, and write the forecasts whose outcomes are not yet known.

    It reads DATA, or else the file that the model was trained on, and needs no daemon. The exit
    status is 3 if the forecasts were written but lack a seller's rows.

    \b
    Example:
      peer update --purchase load -o tomorrow.csv
    """
    reading = options.given(Source, {key: flags.pop(key) for key in FILE_FORM})
    with Peer(home) as peer:
        outputs.check(peer.home, output, data)
        made = peer.update(data, purchase=purchase, **options.given(LiveSettings, flags), **reading)
    _write(made, output, as_json)
    if as_json and output:
        printing.json_document({"gaps": list(map(asdict, made.gaps)), "notes": made.notes})
    for line in made.notes:
        click.echo(plain(line), err=True)
    printing.lacking(map(str, made.gaps))


@click.command()
@options.purchase
@options.output("CSV or Parquet (for rows, .npz)")
@options.home
@options.as_json
def export(purchase: str | None, output: Path | None, home: str | None, as_json: bool) -> None:
    """Write out what you hold: decoded columns on your own times, or labelled moments."""
    with Peer(home) as peer:
        outputs.check(peer.home, output)
        bought, kind = peer.export(purchase), peer.result(purchase).kind
    if kinds.named(kind).exports_table or (as_json and not output):
        _write(bought, output, as_json)
    elif output and output.suffix == ".npz":
        with replacing(output) as file:
            np.savez(file, allow_pickle=False, **bought)
    else:
        raise InputError("moments are matrices, not a table; pass --output FILE.npz")


def _write(table: Table, output: Path | None, as_json: bool) -> None:
    if output or not as_json:
        write_table(table, output)
        return
    printing.json_document({name: _listed(values) for name, values in table.items()})


def _listed(values: NDArray[Any]) -> Any:
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, timezone="UTC").tolist()
    if values.dtype.kind == "f":
        return np.where(np.isfinite(values), values, np.array(None)).tolist()
    return values.tolist()
