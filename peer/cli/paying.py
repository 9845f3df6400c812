"""Commands that close accounts. No money moves here."""

from dataclasses import asdict, fields
from datetime import datetime

import click

from peer import ladder
from peer.api import Peer
from peer.cli import options, printing
from peer.home.accounts import Line, Statement

_PARTIES = ("month", "seller", "seller_id", "learner", "learner_id", "currency")


@click.command()
@click.argument("deals", metavar="DEAL...", nargs=-1, required=True)
@click.option("--reference", required=True, help="The bank's or the invoice's reference.")
@click.option("--amount", type=float, help="A part of one deal. A negative one undoes a mistake.")
@click.option(
    "--date", "day", type=click.DateTime(["%Y-%m-%d"]), help="When it came. Default: today."
)
@options.home
@options.as_json
def paid(
    deals: tuple[str, ...],
    reference: str,
    amount: float | None,
    day: datetime | None,
    home: str | None,
    as_json: bool,
) -> None:
    """Sign, as the seller, that the money for each DEAL has come.

    A learner that runs a daemon hears at once, and any other at its next `peer settle`.
    """
    with Peer(home) as peer:
        records = peer.paid(*deals, reference=reference, amount=amount, day=day and day.date())
    if as_json:
        printing.json_document([asdict(record) for record in records])
        return
    for deal in records:
        total = f"{deal.amount:,.2f} {deal.currency}".strip()
        printing.line(
            f"{deal.peer} has paid {deal.paid:,.2f} of {total} for deal {deal.deal[:12]}."
        )


@click.command()
@click.argument("peer_name", metavar="[PEER]", required=False)
@click.option("--month", metavar="YYYY-MM", help="Default: each month that has an entry.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the lines as CSV, with balances.")
@options.home
@options.as_json
def statement(
    peer_name: str | None, month: str | None, as_csv: bool, home: str | None, as_json: bool
) -> None:
    """Print the charges, payments and balance with each peer, or with PEER, by month (UTC).

    It reads the ledger alone. `peer settle` first fetches the payments that sellers have signed.
    """
    with Peer(home) as peer:
        found = peer.statements(peer_name, month)
    if as_json:
        printing.json_document([asdict(each) for each in found])
    elif as_csv:
        _write_csv(found)
    elif not found:
        printing.line("Nothing was charged, paid or owed.")
    else:
        for each in found:
            _show(each)


def _write_csv(found: list[Statement]) -> None:
    from peer.data.export import write_table

    rows = []
    for each in found:
        parties, balance = {key: getattr(each, key) for key in _PARTIES}, each.opening
        rows.append({**parties, "date": f"{each.month}-01", "entry": "opening", "balance": balance})
        for line in each.lines:
            balance = round(balance + line.amount, 2)
            rows.append({**parties, **asdict(line), "balance": balance})
    names = [*_PARTIES, *(field.name for field in fields(Line)), "balance"]
    write_table({name: [row.get(name) for row in rows] for name in names}, None)


def _show(found: Statement) -> None:
    printing.heading(f"{found.month}: {found.learner} in account with {found.seller}")
    printing.table(
        ("Date", "Deal", "For", ">Price", ">Bonus", "Due", f">Amount {found.currency}"),
        [
            ("", "", "owed before", "", "", "", _money(found.opening)),
            *(
                (
                    line.date,
                    line.deal[:12],
                    _purpose(line),
                    _money(line.price),
                    _money(line.bonus),
                    line.due or "",
                    _money(line.amount),
                )
                for line in found.lines
            ),
            ("", "", "owed after", "", "", "", _money(found.closing)),
        ],
    )
    printing.line(f"Charged {_money(found.charged)}, and paid {_money(found.paid)}.")


def _purpose(line: Line) -> str:
    if line.epsilon is None:
        return f"payment {line.reference}"
    return f"{line.listing}, {line.rows:,} records at ε = {ladder.label(line.epsilon)}"


def _money(amount: float | None) -> str:
    return "" if amount is None else f"{amount:,.2f}"
