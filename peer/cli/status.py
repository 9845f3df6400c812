"""The command that shows a peer at a glance."""

from dataclasses import replace

import click
from pydantic_core import to_jsonable_python

from peer import ladder
from peer.api import Peer
from peer.base.text import counted
from peer.cli import options, printing
from peer.cli.accounts import show_deals
from peer.daemon.status import Status

# The page and the JSON have every period.
_MONTHS, _SELLERS_MONTHS = 13, 4


@click.command()
@options.home
@options.as_json
def status(home: str | None, as_json: bool) -> None:
    """Show this peer's daemon, peers, listings, debts and loss, and what blocks any trade.

    The exit status is 3 if anything does, or soon will.
    """
    with Peer(home) as peer:
        found = peer.status()
    if as_json:
        printing.json_document(to_jsonable_python(found))
    else:
        for show in (_show_totals, _show_peers, _show_trade, _show_periods):
            show(found)
    printing.lacking(f"Blocked: {block.cause}" for block in found.blocks)


def _show_totals(found: Status) -> None:
    daemon = {True: "answers", False: "does not answer", None: "none: this peer has no address"}
    facts = {
        "Peer": found.name,
        "Daemon": daemon[found.is_serving],
        "Earned": f"{found.earned:,.2f} {found.currency}",
        "Spent": f"{found.spent:,.2f} {found.currency}",
    }
    if (loss := found.loss) and (found.live or not found.subscriptions):
        facts["Loss"] = f"{loss.market:.4g} against {loss.alone:.4g} alone: {loss.gain:.1%} removed"
    for each in found.subscriptions:
        facts[f"Model {each.model}"] = each.headline
    if found.live and found.live.coverage is not None:
        facts["Live"] = (
            f"{counted(found.live.ticks, 'tick')}; intervals held {found.live.coverage:.1%}"
        )
    if period := found.period:
        ticks = ", ".join(f"{seller.name} {seller.ticks:,}" for seller in period.sellers)
        facts[f"Period {period.number}"] = (
            f"{counted(period.ticks, 'tick')} so far, until {period.end}; "
            f"{period.spent:,.2f} of {period.budget:,.2f} is due; on time: {ticks or 'no seller'}"
        )
    for r in found.rosters:
        facts[f"Roster {r.name}" + f" of {r.signer}" * (len(found.rosters) > 1)] = (
            f"version {r.version}, signed by {r.signer}: {r.members} members, until {r.expires}"
        )
    printing.facts(facts)


def _show_peers(found: Status) -> None:
    if found.blocks:
        printing.heading("Blocks")
        for block in found.blocks:
            printing.facts({"Cause": block.cause, "Remedy": block.remedy})
    if found.peers:
        printing.heading("Peers")
        answers = {True: "yes", False: "no", None: "has no address"}
        printing.table(
            ("Peer", "Answers", ">Owed to it", ">Owed by it"),
            (
                (p.name, answers[p.answers], f"{p.owed_to_it:,.2f}", f"{p.owed_by_it:,.2f}")
                for p in found.peers
            ),
        )
        for fault in filter(None, (peer.fault for peer in found.peers)):
            printing.paragraph(fault)


def _show_trade(found: Status) -> None:
    if found.listings:
        printing.heading("Listings")
        printing.table(
            ("Listing", ">Rows", ">Cap ε", ">Price", "For", "Live", "Newest row"),
            (
                (
                    x.name,
                    f"{x.rows:,}",
                    ladder.label(x.epsilon),
                    f"{x.price:,.2f}",
                    x.unit,
                    "yes" if x.live else "no",
                    x.newest or "",
                )
                for x in found.listings
            ),
        )
    if found.offers:
        printing.heading("Offers, with the best as prices at the cap")
        printing.table(
            (
                "From",
                "Listing",
                ">Received",
                ">Declined",
                ">Best declined",
                ">Best accepted",
                "For",
            ),
            (
                (
                    *(x.peer, x.listing, f"{x.received:,}", f"{x.declined:,}"),
                    *(
                        "" if price is None else f"{price:,.2f}"
                        for price in (x.best_declined_price, x.best_accepted_price)
                    ),
                    x.unit,
                )
                for x in found.offers
            ),
        )
    if found.overdue:
        printing.heading("Past their due date")
        show_deals(found.overdue)
    if found.contracts:
        printing.heading("Open contracts")
        show_deals(found.contracts)


def _show_periods(found: Status) -> None:
    if not (found.live or found.subscriptions):
        return
    from peer.cli import narration  # it loads NumPy
    from peer.report import buying

    narration.exhibit(buying.periods(found.live.periods if found.live else []))
    for each in found.subscriptions:
        months, _ = buying.months(replace(each, periods=each.periods[-_MONTHS:]))
        _, sellers = buying.months(replace(each, periods=each.periods[-_SELLERS_MONTHS:]))
        narration.exhibit(months)
        narration.exhibit(sellers)
        for sentence in each.advice:
            printing.paragraph(sentence)
