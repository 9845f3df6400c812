"""Commands for those who write a peer in another language."""

import shutil
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peer.base import limits, money
from peer.base.text import counted
from peer.cli import options, printing

if TYPE_CHECKING:
    from peer.conformance.run import RuleResult

# In a checkout, this holds a link to protos/peer, which a wheel's build follows.
_PROTOS = Path(__file__).parents[1] / "protos"
_TIMEOUT_SECONDS = 30


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
@options.as_json
def protos(folder: Path, as_json: bool) -> None:
    """Write the protocol's .proto files into FOLDER/peer/v1. FOLDER is then the include path."""
    target = folder / "peer" / "v1"
    target.mkdir(parents=True, exist_ok=True)
    sources = sorted((_PROTOS / "peer" / "v1").glob("*.proto"))
    written = [str(shutil.copyfile(source, target / source.name)) for source in sources]
    if as_json:
        printing.json_document(written)
    else:
        printing.line(f"Wrote {len(written)} files to {target}")


def _show(finding: "RuleResult") -> None:
    mark = {"passed": "pass", "failed": "FAIL", "skipped": "skip"}[finding.verdict]
    detail = finding.detail and f" ({finding.detail})"
    printing.line(f"{mark}  {finding.rule:18} {finding.statement}{detail}")


@click.command()
@click.argument("card", type=options.FILE)
@click.option("--listing", metavar="NAME", help="The listing to try. Default: the first for sale.")
@click.option(
    "--price",
    type=float,
    default=1.0,
    metavar="MONEY",
    help="What the one paid deal pays. Default: 1.",
)
@click.option(
    "--accept-terms", multiple=True, metavar="DIGEST", help="Terms of use that you accept."
)
@options.timeout(f"What the seller has for each answer. Default: {_TIMEOUT_SECONDS}.")
@options.home
@options.as_json
def conformance(
    card: Path,
    listing: str | None,
    price: float,
    accept_terms: tuple[str, ...],
    timeout: float,
    home: str | None,
    as_json: bool,
) -> None:
    """Try the seller on CARD, which must trust you, against the protocol's rules.

    It sends wrong requests on purpose, and makes up to four small deals, of which one costs
    --price and the others nothing. They go in your ledger. The exit status is 1 if a rule fails.
    """
    from peer.api import Peer, read_card
    from peer.conformance import run
    from peer.conformance.trial import TrialOptions

    if not 0 <= price <= money.to_major(limits.MAX_MONEY_MINOR):
        raise click.UsageError("--price must be 0 or more.")
    seller, chosen = read_card(card), TrialOptions(money.to_minor(price), listing, accept_terms)
    with Peer(home) as peer:
        click.echo(run.cost(chosen), err=as_json)
        show = (lambda _: None) if as_json else _show
        report = run.run(peer.home, seller, chosen, timeout or _TIMEOUT_SECONDS, show)
    counts = Counter(finding.verdict for finding in report.findings)
    totals = {verdict: counts[verdict] for verdict in ("passed", "failed", "skipped")}
    if as_json:
        printing.json_document({"seller": seller.name, "id": seller.id, **totals, **asdict(report)})
    else:
        if report.unsigned_terms:
            for line in ("Its terms of use:", *report.unsigned_terms.splitlines()):
                printing.line(f"| {line}")
        tally = ", ".join(f"{count} {verdict}" for verdict, count in totals.items())
        printing.line(f"{tally}. You owe {seller.name} {report.paid:,.2f}.")
        if report.open_deals:
            printing.line(
                f"That leaves {counted(len(report.open_deals), 'deal')} open; "
                "`peer trust` the card, and run `peer settle`."
            )
    if counts["failed"] or report.open_deals:
        sys.exit(1 if counts["failed"] else 3)
