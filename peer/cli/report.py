"""`peer report`, and the --report option of the commands that run a market."""

from pathlib import Path
from typing import Any

import click

from peer.api import Peer
from peer.base.text import plain
from peer.cli import options, printing


def _checked(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Before the command runs, as it may spend money."""
    if path:
        from peer.report import page

        page.check_destination(path)
    return path


option = click.option(
    "--report",
    "page",
    type=options.FILE,
    metavar="FILE.html",
    callback=_checked,
    help="Also write a page that explains the result.",
)


def write(subject: Any, path: Path | None) -> None:
    """The page of a result, a backtest or a list of publications, if --report was given."""
    if path:
        from peer.report import page

        page.write(subject, path)
        click.echo(f"Wrote {plain(str(path))}.", err=True)


@click.command()
@click.argument("folder", metavar="[HOME]", required=False)
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    metavar="FILE.html",
    default="peer-report.html",
    show_default=True,
    callback=_checked,
    help="Write the page to this file.",
)
@options.purchase
@options.home
@options.as_json
def report(
    folder: str | None, output: Path, purchase: str | None, home: str | None, as_json: bool
) -> None:
    """Write one self-contained web page about the peer in HOME.

    For a learner it explains a purchase. For a seller it shows what was released, to whom, the
    privacy guarantee that holds in total, and what is owed.
    """
    from peer.report import page

    with Peer(folder or home) as peer:
        page.write_home(peer, output, purchase)
    if as_json:
        printing.json_document({"report": str(output)})
    else:
        printing.line(f"Wrote {output}.")
