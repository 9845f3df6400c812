"""The seller's commands."""

import gc
import logging
import signal
import sys
import threading
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from peer import ladder
from peer.api import Peer
from peer.base.errors import InputError, PeerError, explained
from peer.base.text import plain
from peer.cli import logs, options, printing, report
from peer.cli.accounts import show_deals
from peer.home import accounts
from peer.home.settings import SellerSettings
from peer.seller.publishing import PRICE_TITLE, Publication

_USUAL_COLLECTION_THRESHOLD = 2_000


@click.command(cls=options.Grouped)
@click.argument("data", required=False, type=click.Path(path_type=Path))
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--dry-run", is_flag=True, help="Show what would be published, and draw nothing.")
@click.option("--spend-again", is_flag=True, help="Draw records that were drawn before.")
@report.option
@options.home
@options.as_json
@options.keys_of(SellerSettings)
def publish(
    yes: bool,
    dry_run: bool,
    spend_again: bool,
    page: Path | None,
    home: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Noise the data file DATA once, store the result, and list it.

    It first shows how the file was read, what becomes public and what a learner would recover, as
    a draw cannot be taken back. --report plots that beside the true values. It asks for a price
    if none is given, and adds the listing to peer.toml. With no DATA, it publishes the listings
    that are there: a series that has grown gets a draw for its new times alone. One that fails
    holds up no other.

    \b
    Example:
      peer publish farm.csv --columns power --epsilon 4.1 --price 50
    """
    settings = options.given(SellerSettings, flags)
    reports: list[dict[str, Any]] = []
    faults, shown = [], list[Publication]()

    def draw(publication: Publication) -> None:
        if publication.is_early and not settings:  # or a nightly job would sell one each night
            name = publication.listing.partition("/")[0]
            why = f"{name} has this month's edition of changes; --name {name} draws any since"
            click.echo(plain(why), err=True)
            reports.append({"listing": publication.listing, "drawn": 0, "note": why})
            return
        asks_price = publication.lacks_price and not (yes or dry_run or as_json)
        asks_price = asks_price and sys.stdin.isatty()
        if not as_json:
            _show(publication, with_price=not asks_price)
        if page:  # before the question, which it helps to answer
            shown.append(publication)
            report.write(shown, page)
        if asks_price:
            _ask_price(publication)
        if not dry_run:
            _commit(publication, yes=yes, as_json=as_json)
        faults.append(publication.shortfall)
        reports.append(
            {
                "listing": publication.listing,
                "drawn": 0 if dry_run else publication.new_records,
                "epsilon": publication.epsilon,
                "total_epsilon": publication.total_epsilon,
                "summary": publication.summary,
            }
        )

    with Peer(home) as peer:
        listings = [settings] if settings else _listed(peer, spend_again=spend_again)
        for listing in listings:
            try:
                draw(publication := peer.prepare(spend_again=spend_again, **listing))
                for score in publication.scores():
                    draw(score)
            except (PeerError, MemoryError) as error:
                if len(listings) == 1:
                    raise
                name = listing["name"]
                why = explained(error).replace("--spend-again", f"--name {name} --spend-again")
                faults.append(f"{name} was not published: {why}")
                reports.append({"listing": name, "drawn": 0, "error": why})
    if as_json:
        printing.json_document(reports)
    if any(faults):
        raise InputError(". ".join(filter(None, faults)))


def _listed(peer: Peer, *, spend_again: bool) -> list[dict[str, Any]]:
    names = [listing.name for listing in peer.home.settings.seller]
    if not names:
        raise InputError("nothing to publish; name a data file, as `peer publish --help` shows")
    if spend_again and len(names) > 1:
        raise InputError(f"--spend-again is for one listing; add --name, of {', '.join(names)}")
    return [{"name": name} for name in names]


def _commit(publication: Publication, *, yes: bool, as_json: bool) -> None:
    is_news = publication.new_records or publication.consent
    if is_news and not yes:
        printing.confirm("Publish", "nothing was drawn", as_json)
    publication.commit()
    if is_news and not as_json:
        printing.heading(f"Published {publication.listing}. `peer serve` offers it.")


def _show(publication: Publication, *, with_price: bool) -> None:
    if not publication.new_records:
        printing.heading(f"{publication.listing}: no record is left to draw")
    else:
        printing.heading(
            f"{publication.listing}: {publication.new_records:,} records to draw at "
            f"ε = {ladder.label(publication.epsilon)}"
        )
    lines = publication.summary.items()
    printing.facts({title: text for title, text in lines if with_price or title != PRICE_TITLE})


def _ask_price(publication: Publication) -> None:
    tariff = publication.tariff
    question = f"\nYour least price for {tariff.unit} at ε = {ladder.label(tariff.cap)}"
    while publication.lacks_price:
        try:
            publication.state_price(click.prompt(question, type=float))
        except InputError as error:
            printing.line(str(error))
    printing.facts({PRICE_TITLE: publication.summary[PRICE_TITLE]})


@click.command()
@click.option("--json-logs", is_flag=True, help="Log one JSON object a line.")
@options.home
def serve(json_logs: bool, home: str | None) -> None:
    """Serve this peer's listings to the peers that it trusts, until Ctrl-C or SIGTERM.

    Changes to peer.toml, new listings and new cards take effect without a restart. With a [live]
    table in peer.toml, it also runs the learner's live market.
    """
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    logs.start(verbose=True, as_json=json_logs)
    log = logging.getLogger("peer")
    with Peer(home) as peer, peer.serve() as port:
        # A refused request may be garbage in a cycle, so a daemon collects as often as is usual.
        gc.freeze()
        gc.set_threshold(_USUAL_COLLECTION_THRESHOLD)
        log.info("%s is serving on port %d", peer.home.settings.name, port)
        stop.wait()
    log.info("stopped")


@click.command()
@click.argument("deal", required=False)
@click.option("--reject", is_flag=True, help="Refuse the contract instead.")
@options.home
@options.as_json
def approve(deal: str | None, reject: bool, home: str | None, as_json: bool) -> None:
    """Approve the contract DEAL. With no DEAL, list the contracts that wait.

    Commissions wait, and so do contracts whose listing has approval = true. A commission is shown
    with the total ε that it brings each person to, and approving it draws its score. The learner
    then repeats its `peer buy`.
    """
    totals: dict[str, float] = {}
    with Peer(home) as peer:
        if not deal:
            deals = peer.waiting()
            totals = _totals(peer, [each.deal for each in deals])
        elif commission := None if reject else peer.commission(deal):
            if not as_json:
                printing.facts(commission.summary)
                if sys.stdin.isatty():
                    printing.confirm("Approve", "nothing was drawn", as_json)
            deals = [accounts.record(peer.home, commission.commit())]
            totals = {deals[0].deal: commission.total_epsilon}
        else:
            deals = [peer.approve(deal, reject=reject)]
    if as_json:
        shown = [asdict(each) | {"total_epsilon": totals.get(each.deal)} for each in deals]
        printing.json_document(shown)
    elif deal:
        printing.line(f"{'Rejected' if reject else 'Approved'} the contract of {deals[0].peer}.")
    elif deals:
        show_deals(deals)
        for name, total in totals.items():
            printing.line(f"{name[:12]} is a commission, and takes each person to ε = {total:.2f}.")
    else:
        printing.line("No contract waits.")


def _totals(peer: Peer, deals: list[str]) -> dict[str, float]:
    totals = {}
    for deal in deals:
        try:
            if commission := peer.commission(deal):
                totals[deal] = commission.total_epsilon
        except InputError as error:
            click.echo(plain(f"{deal[:12]} cannot be approved as it is: {error}"), err=True)
    return totals


@click.command()
@click.argument("listing")
@click.option("--from", "start", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601.")
@click.option("--before", "end", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@options.home
@options.as_json
def withdraw(
    listing: str,
    start: datetime | None,
    end: datetime | None,
    yes: bool,
    home: str | None,
    as_json: bool,
) -> None:
    """Stop all future release of LISTING, or of a range of its times, and list who has it.

    A time with no zone is in the listing's. Deals that are not yet delivered lapse.
    """
    with Peer(home) as peer:
        if not yes:
            printing.confirm("Withdraw", "nothing was withdrawn", as_json)
        holders = peer.withdraw(listing, start, end)
    if as_json:
        printing.json_document([asdict(holder) for holder in holders])
    elif holders:
        printing.line("Withdrawn. These peers may already have some of it:")
        rows = ((h.peer, h.peer_id, ladder.label(h.epsilon), h.got[:12]) for h in holders)
        printing.table(("Peer", "Id", ">ε", "Preview or deal"), rows)
    else:
        printing.line(
            "Withdrawn. No preview or delivery left, but trusted peers may have seen its listing."
        )
