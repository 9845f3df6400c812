"""The command by which a learner's figures are recomputed."""

from dataclasses import asdict
from pathlib import Path

import click

from peer import api
from peer.api import Peer
from peer.base.errors import InputError, VerificationError
from peer.base.text import counted
from peer.cli import options, printing


@click.command()
@click.argument("pack", required=False, type=options.FILE)
@click.argument("data", required=False, type=options.FILE)
@options.output("the pack")
@options.purchase
@click.option("--model", metavar="MODULE:FACTORY", help="Allow the pack to import this estimator.")
@options.home
@options.as_json
def audit(
    pack: Path | None,
    data: Path | None,
    output: Path | None,
    purchase: str | None,
    model: str | None,
    home: str | None,
    as_json: bool,
) -> None:
    """Recompute the gain that a purchase's bonus was paid on, from a PACK and the learner's DATA.

    The learner writes the pack, and gives it to the auditor with the file that it bought for. The
    auditor needs no home.

    \b
    Examples:
      peer audit -o purchase.zip
      peer audit purchase.zip farm.csv
    """
    if output and not pack:
        with Peer(home) as peer:
            pledged = peer.audit_pack(output, purchase=purchase)
        printing.line(f"Wrote {output}. Give it only to your auditor, with {pledged}.")
        return
    if not (pack and data) or output:
        raise InputError("give PACK and DATA to audit a purchase, or -o alone to write its pack")
    findings = api.audit(pack, data, model=model)
    if as_json:
        printing.json_document([asdict(finding) for finding in findings])
    else:
        printing.table(
            ("Of", "Check", "Holds", ""),
            (
                (f.subject, f.check, ("yes" if f.holds else "NO") * f.judged, f.detail)
                for f in findings
            ),
        )
    if failed := sum(not finding.holds for finding in findings):
        raise VerificationError(f"the pack fails {counted(failed, 'check')}")
    if unjudged := sum(not finding.judged for finding in findings):
        raise InputError(
            f"{counted(unjudged, 'figure')} came out otherwise, as they may under another release, "
            "which is no sign of cheating; to judge them, audit with the release that is named"
        )
