"""The account of a result, on the terminal."""

import textwrap

import click

from peer.cli import printing
from peer.learner.results import Result
from peer.report import buying
from peer.report.buying import BuyingSummary, Exhibit

_SIMILAR = 0.5
_PAIRS_SHOWN = 5


def show(result: Result, *, as_json: bool, in_full: bool = False) -> None:
    """Unless it is `in_full`, or --verbose was given: what was read and bought, and the bill."""
    if as_json:
        click.echo(result.model_dump_json(indent=2))
        return
    summary = BuyingSummary(result)
    if result.reading:
        printing.heading("Your data")
        printing.facts(result.reading)
    if result.stage != "fit":
        exhibit(summary.sellers)
        exhibit(summary.leads)
    if result.stage == "survey":
        _terms(result)
    if in_full or click.get_current_context().meta.get("verbose"):
        _likeness(result)
        for each in (summary.measures, summary.checks, summary.rounds):
            exhibit(each)
    exhibit(summary.pay)
    exhibit(summary.reasons)
    if result.live:
        exhibit(buying.periods(result.live.periods))
    if result.loss and len(result.loss.scores) > 1:
        exhibit(buying.scores(result.loss))
    if result.loss and result.loss.targets:
        exhibit(buying.targets(result.loss))
    printing.line()
    printing.paragraph(result.headline)


def exhibit(shown: Exhibit) -> None:
    if shown.rows:
        printing.heading(shown.title)
        printing.paragraph(shown.note)
        printing.table(shown.headers, shown.rows)


def _terms(result: Result) -> None:
    for seller in result.sellers:
        if seller.terms:
            printing.heading(f"Terms of use of {seller.name}")
            for line in seller.terms.splitlines():
                for part in textwrap.wrap(line) or [""]:
                    printing.line(f"| {part}")


def _likeness(result: Result) -> None:
    names, matrix = result.similarity.names, result.similarity.matrix
    pairs = [(matrix[i][j], names[j], names[i]) for i in range(len(names)) for j in range(i)]
    alike = [pair for pair in sorted(pairs, reverse=True)[:_PAIRS_SHOWN] if pair[0] >= _SIMILAR]
    if alike:
        listed = "; ".join(f"{first} and {second} ({value:.2f})" for value, first, second in alike)
        printing.paragraph(f"Most alike, so each adds less beside the other: {listed}.")
