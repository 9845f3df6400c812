"""Commands on deals, their evidence and their payment. No money moves here."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from peer import api, ladder
from peer.api import Peer
from peer.base.errors import UnreachableError
from peer.base.text import counted
from peer.cli import options, printing
from peer.daemon import outputs
from peer.home.accounts import DealRecord, Statement, StatementLine

_MOST_FAULTS, _MOST_NAMES = 3, 20  # in one line
_PARTIES = ("month", "seller", "seller_id", "learner", "learner_id", "currency")
_FORMATS = {"rows": ",", "entries": ",", "price": ",.2f", "amount": ",.2f", "shapley": ".1%"}


def _payment(deal: DealRecord) -> str:
    if deal.paid == deal.amount:
        return "paid" if deal.amount else ""
    parts = [f"{deal.paid:,.2f} paid" * bool(deal.paid), f"due {deal.due}" * bool(deal.due)]
    return ", ".join(filter(None, parts))


def show_deals(deals: Sequence[DealRecord]) -> None:
    printing.table(
        ("Deal", "Date", "With", "Listing", ">ε", ">Price", "State", ">Amount", "Payment"),
        (
            (
                deal.deal[:12],
                deal.time[:10],
                deal.peer,
                deal.listing,
                ladder.label(deal.epsilon),
                f"{deal.price:,.2f}",
                deal.state + ", firm" * deal.firm,
                f"{deal.amount if deal.role == 'seller' else 0 - deal.amount:+,.2f}",
                _payment(deal),
            )
            for deal in deals
        ),
    )


@click.command()
@click.option("--csv", "as_csv", is_flag=True, help="Print the deals as CSV.")
@options.home
@options.as_json
def ledger(as_csv: bool, home: str | None, as_json: bool) -> None:
    """List this peer's deals, and what it owes and is owed. No money moves."""
    with Peer(home) as peer:
        deals = peer.ledger()
    if as_json:
        printing.json_document([asdict(deal) for deal in deals])
    elif as_csv:
        _write_csv([field.name for field in fields(DealRecord)], [asdict(deal) for deal in deals])
    elif not deals:
        printing.line("No deals yet.")
    else:
        show_deals(deals)
        for currency in sorted({deal.currency for deal in deals}):
            left = {"seller": 0.0, "learner": 0.0}
            for deal in (deal for deal in deals if deal.currency == currency):
                is_unsettled = deal.state in ("delivered", "overdue") and deal.ticks is None
                left[deal.role] += deal.price if is_unsettled else deal.amount - deal.paid
            owed, owes = (f"{amount:,.2f} {currency}".strip() for amount in left.values())
            printing.line(f"This peer is owed {owed}, and owes {owes}.")


@click.command()
@click.argument("deal", required=False)
@options.output("the receipt")
@options.home
@click.option("--json", is_flag=True, expose_value=False, help="A receipt is always JSON.")
def receipt(deal: str | None, output: Path | None, home: str | None) -> None:
    """Print the receipt of DEAL, an id from `peer ledger`, or else of the latest deal."""
    with Peer(home) as peer:
        outputs.check(peer.home, output)
        printing.document(peer.receipt(deal), output)


@click.command()
@click.argument("file", required=False, type=options.FILE)
@options.home
@options.as_json
def verify(file: Path | None, home: str | None, as_json: bool) -> None:
    """Verify a receipt or a transcript FILE, with no home or network. With no FILE, the home.

    A valid file proves what the holders of two ids signed. Compare the ids with those on the cards
    that you know, since anyone can choose any name. For a disputed firm contract, it says which
    party the signed messages show to be at fault.
    """
    if file:
        found = asdict(api.verify(file))
    else:
        with Peer(home) as peer:
            found = {"ledger": str(peer.home.ledger.path), "entries": peer.verify()}
    if as_json:
        printing.json_document({"valid": True, **found})
    else:
        printing.line("Valid.")
        if at_fault := found.pop("at_fault", ""):
            printing.line(f"The {at_fault} is at fault: {found.pop('finding')}")
        printing.facts(
            {key.replace("_", " "): _spelt(key, item) for key, item in found.items() if item != ""}
        )


def _spelt(key: str, item: Any) -> str:
    if isinstance(item, bool):
        return "yes" if item else "no"
    if key == "shapley" and not item:
        return "not told"
    return ladder.label(item) if key == "epsilon" else format(item, _FORMATS.get(key, ""))


@click.command()
@click.option(
    "--give-up",
    is_flag=True,
    help="Close every open deal now: stop waiting for approvals and deliveries.",
)
@options.timeout("Give sellers longer for each answer than their purchases did.")
@options.home
@options.as_json
def settle(give_up: bool, timeout: float, home: str | None, as_json: bool) -> None:
    """Compare records with every peer that has an address, then close any open deals.

    The comparison brings the payments that sellers have signed, and gives a restored home the
    deals that it lacks, with their data. `peer buy` closes open deals too.

    It fails if a deal stays open, if a peer that it has dealt with is not reached, or if none is.
    """
    with Peer(home) as peer:
        left = peer.settle(give_up=give_up, timeout=timeout)
    if as_json:
        printing.json_document(
            {"open": left, "compared": left.compared, "unreached": left.unreached}
        )
    else:
        if left.compared:
            printing.line(f"Records were compared with {_some(left.compared)}.")
        if left.unreached:
            printing.line(f"Not reached: {_some(list(left.unreached))}.")
        elif not left.compared:
            printing.line(
                "No trusted peer has an address, so no records were compared. "
                "Each compares them when it runs `peer settle`."
            )
        if not left:
            printing.line("No deal is left to close.")
    faults = [f"that leaves {counted(len(left), 'deal')} open: {why}" for why in left.values()][:1]
    if faults := faults + left.failures[:_MOST_FAULTS]:
        raise UnreachableError("; ".join(faults))


def _some(names: Sequence[str]) -> str:
    others = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {others:,} more" * (others > 0)


@click.command()
@click.argument("peer_name", metavar="PEER")
@options.home
@options.as_json
def clear(peer_name: str, home: str | None, as_json: bool) -> None:
    """Deal with PEER again, despite its disputed or overdue debts or its failed audits.

    The ledger keeps the record of them.
    """
    with Peer(home) as peer:
        card = peer.clear(peer_name)
    if as_json:
        printing.json_document({"name": card.name, "id": card.id})
    else:
        printing.line(f"Nothing so far is held against {card.name}.")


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
        names = [*_PARTIES, *(field.name for field in fields(StatementLine)), "balance"]
        _write_csv(names, [row for each in found for row in _with_balances(each)])
    elif not found:
        printing.line("Nothing was charged, paid or owed.")
    else:
        for each in found:
            _show(each)


def _with_balances(found: Statement) -> Iterator[dict[str, Any]]:
    parties, balance = {key: getattr(found, key) for key in _PARTIES}, found.opening
    yield {**parties, "date": f"{found.month}-01", "entry": "opening", "balance": balance}
    for line in found.lines:
        balance = round(balance + line.amount, 2)
        yield {**parties, **asdict(line), "balance": balance}


def _write_csv(names: list[str], rows: list[dict[str, Any]]) -> None:
    from peer.data.export import write_table

    write_table({name: [row.get(name) for row in rows] for name in names}, None)


def _show(found: Statement) -> None:
    printing.heading(f"{found.month}: {found.learner} in account with {found.seller}")
    rows = [("", "", "owed before", "", "", "", _money(found.opening))]
    for line in found.lines:
        price, bonus, amount = map(_money, (line.price, line.bonus, line.amount))
        due = line.due or ""
        rows.append((line.date, line.deal[:12], _purpose(line), price, bonus, due, amount))
    rows.append(("", "", "owed after", "", "", "", _money(found.closing)))
    headers = "Date", "Deal", "For", ">Price", ">Bonus", "Due", f">Amount {found.currency}"
    printing.table(headers, rows)
    printing.line(f"Charged {_money(found.charged)}, and paid {_money(found.paid)}.")


def _purpose(line: StatementLine) -> str:
    if line.epsilon is None or line.rows is None:
        return f"payment {line.reference}"
    if line.raised_rows is None:
        records = f"{counted(line.rows, 'record')} at"
    elif not line.raised_rows:
        records = f"{counted(line.rows, 'new record')} at"
    else:
        new = line.rows - line.raised_rows
        records = f"{counted(new, 'new record')} and " * bool(new)
        records += f"{counted(line.raised_rows, 'record')} raised to"
    return f"{line.listing}, {records} ε = {ladder.label(line.epsilon)}"


def _money(amount: float | None) -> str:
    return "" if amount is None else f"{amount:,.2f}"
