"""Commands that run a whole market on this machine."""

import json
import tempfile
from pathlib import Path

import click

from peer.base import process
from peer.cli import narration, options, printing, report
from peer.home import config
from peer.testbed.demos import DEMOS
from peer.testbed.run import run
from peer.testbed.scenario import Scenario

_FOLDER = click.Path(path_type=Path, file_okay=False)


@click.command()
@click.argument("scenario", type=options.FILE)
@click.option("--keep", type=_FOLDER, metavar="DIR", help="Keep each peer's home in DIR/<name>.")
@report.option
@options.as_json
def testbed(scenario: Path, keep: Path | None, page: Path | None, as_json: bool) -> None:
    """Run the market in the TOML file SCENARIO, with one process for each peer, on loopback."""
    process.clean_up_on_signals()
    result = run(config.load(Scenario, scenario), keep)
    narration.show(result, as_json=as_json, in_full=True)
    report.write(result, page)


@click.command()
@click.argument("only", required=False, type=click.Choice(list(DEMOS)))
@click.option("--files", type=_FOLDER, metavar="DIR", help="Only write the data and scenarios.")
@options.as_json
def demo(only: str | None, files: Path | None, as_json: bool) -> None:
    """Run markets for a series, images, a table and columns by id, as real processes."""
    process.clean_up_on_signals()
    results = {}
    for name in [only] if only else DEMOS:
        if files:
            files.mkdir(parents=True, exist_ok=True)
            printing.line(f"Wrote {DEMOS[name].write(files)} and its data.")
            continue
        if not as_json:
            printing.heading(f"== {DEMOS[name].title} ==")
            printing.paragraph(DEMOS[name].story)
        with tempfile.TemporaryDirectory(prefix="peer-demo-") as folder:
            result = run(config.load(Scenario, DEMOS[name].write(Path(folder))))
        results[name] = json.loads(result.model_dump_json())
        if not as_json:
            narration.show(result, as_json=False, in_full=True)
    if as_json and results:
        printing.json_document(results)
