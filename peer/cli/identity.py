"""Commands that make a peer, say whom it trusts, and show what those list."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peer import api, ladder
from peer.api import Peer
from peer.base import clock, limits
from peer.base.errors import InputError
from peer.base.text import counted, plain
from peer.cli import options, printing
from peer.daemon import outputs
from peer.home import membership
from peer.protocol.cards import Card
from peer.protocol.rosters import Roster

if TYPE_CHECKING:
    from peer.learner.survey import ListingRecord


def _report(verb: str, cards: Sequence[Card], as_json: bool) -> None:
    if as_json:
        printing.json_document([card.summary() for card in cards])
        return
    for card in cards:
        printing.line(f"{verb} {card.name} (id {card.id}){card.address and ' at '}{card.address}")


@click.command()
@click.option("--name", help="The name that other peers see.")
@click.option("--address", metavar="HOST:PORT", help="Where other peers dial. Sellers need one.")
@click.option("--listen", metavar="HOST:PORT", help="Where to bind, if not the address.")
@click.option("--currency", metavar="CODE", help="Such as EUR. Two peers' must match to trade.")
@click.option("--proxy", metavar="URL", help="An HTTP proxy for calls to other peers.")
@options.home
@options.as_json
def init(home: str | None, as_json: bool, **settings: str | None) -> None:
    """Make a peer: its keys, its peer.toml and its ledger.

    With no settings, it uses the peer.toml that is already in the home.
    """
    with Peer.init(home, **{key: value for key, value in settings.items() if value}) as peer:
        own = peer.card()
        if as_json:
            printing.json_document({**own.summary(), "home": str(peer.home.path)})
            return
        printing.line(f"Made {own.name} (id {own.id}) in {peer.home.path}")
        printing.line("Next: give `peer card` to the other side, and `peer trust` theirs.")


@click.command()
@options.output("the card")
@options.home
@click.option("--json", is_flag=True, expose_value=False, help="A card is always JSON.")
def card(output: Path | None, home: str | None) -> None:
    """Print this peer's signed card. It holds no secret."""
    with Peer(home) as peer:
        outputs.check(peer.home, output)
        printing.document(peer.card().to_json(), output)


@click.command()
@click.argument("cards", nargs=-1, type=options.FILE)
@options.home
@options.as_json
def trust(cards: tuple[Path, ...], home: str | None, as_json: bool) -> None:
    """Trust the peers on these card files. With none, list those trusted.

    Compare each id with its owner over a channel that you trust. A running daemon follows at once.
    """
    with Peer(home) as peer:
        trusted = peer.trust(*cards) if cards else peer.trusted()
        lapses = peer.home.trust.lapses()
    _report("Trusting", trusted, as_json)
    for lapse in lapses:
        click.echo(f"warning: {plain(lapse)}", err=True)
    if not (trusted or lapses or as_json):
        printing.line("That is this peer's own card." if cards else "No peer is trusted yet.")


@click.command()
@click.argument("peer_name", metavar="PEER")
@options.home
@options.as_json
def untrust(peer_name: str, home: str | None, as_json: bool) -> None:
    """Stop trusting a peer, by name or id. It is refused from now on, whatever any roster says."""
    with Peer(home) as peer:
        _report("No longer trusting", [peer.untrust(peer_name)], as_json)


@click.command()
@click.argument("cards", nargs=-1, type=options.FILE)
@click.option("--name", default="market", help="The roster's name. Default: market.")
@click.option("--days", type=float, default=90, help="How long it lasts. Default: 90.")
@click.option("--keep", is_flag=True, help="Keep the last version's members, and add CARDS.")
@click.option("--remove", multiple=True, metavar="PEER", help="As --keep, less this member.")
@options.output("the roster")
@options.home
@options.as_json
def roster(
    cards: tuple[Path, ...],
    name: str,
    days: float,
    keep: bool,
    remove: tuple[str, ...],
    output: Path | None,
    home: str | None,
    as_json: bool,
) -> None:
    """Sign the next version of a roster, whose members are on CARDS, and send it to them.

    A new member needs the file, for `peer join`. This peer is a member only if its own card is
    among them. With no CARDS and no option, it lists the rosters that this peer holds.

    \b
    Examples:
      peer roster cards/*.card -o market.roster
      peer roster --keep new.card --remove old -o market.roster
    """
    with Peer(home) as peer:
        if not (cards or keep or remove):
            if output:
                raise InputError("name the members' cards, or pass --keep")
            _list(peer, as_json)
            return
        if output is None:
            raise InputError("pass -o FILE, since a new member joins by the roster's file")
        outputs.check(peer.home, output)
        if output.exists() and any(card.exists() and card.samefile(output) for card in cards):
            raise InputError(f"{output} is a member's card; write to another file")
        earlier = {member for held in peer.home.trust.rosters() for member in held.members}
        signed = peer.roster(*cards, name=name, days=days, keep=keep, remove=remove)
        printing.document(signed.to_json(), output)
        missed = peer.spread() if signed.version > 1 else {}
    if as_json:
        printing.json_document({**signed.summary(), "not_reached": missed})
    else:
        _show(signed)
        printing.line(f"Wrote {output}. Each new member runs `peer join` on it.")
    # A member with no address asks for itself, and a new one joins by the file.
    due = (card for card in signed.members if card.address and card.id in earlier)
    names = ", ".join(card.name for card in due if card.name in missed)
    printing.lacking([f"Not reached, so left to hear from another member: {names}."] * bool(names))


def _list(peer: Peer, as_json: bool) -> None:
    held = peer.rosters()
    if as_json:
        printing.json_document([asdict(each) for each in held])
    elif not held:
        printing.line("This peer holds no roster.")
    else:
        printing.table(
            ("Roster", ">Version", "Signer", "Expires", ">Members", "This peer is one"),
            (
                (r.name, str(r.version), r.signer, r.expires, str(r.members), _yes(r.is_member))
                for r in held
            ),
        )


def _show(shown: Roster) -> None:
    printing.facts(
        {
            "Roster": f"{shown.name}, version {shown.version}",
            "Signed by": f"{shown.signer.name} (id {shown.signer.id})",
            "Expires": clock.iso(shown.expires_at),
        }
    )
    printing.table(("Member", "Id", "Address"), ((c.name, c.id, c.address) for c in shown.members))


@click.command()
@click.argument("file", type=options.FILE)
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@options.home
@options.as_json
def join(file: Path, yes: bool, home: str | None, as_json: bool) -> None:
    """Trust the members of the roster FILE, and of its later versions.

    Compare the signer's id with its owner over a channel that you trust. A running daemon follows
    at once.
    """
    given = api.read_roster(file)
    with Peer(home) as peer:
        membership.check_joinable(peer.home, given)
        if not as_json:
            _show(given)
        if not yes:
            if as_json or not sys.stdin.isatty():
                raise InputError(
                    "nothing was joined: check the signer's id, and confirm with --yes"
                )
            question = f"\nTrust these, and whomever {given.signer.name} adds later?"
            if not click.confirm(question):
                raise InputError("nothing was joined")
        peer.join(given)
        trusted = len(peer.trusted())
    if as_json:
        printing.json_document(given.summary())
    else:
        printing.line(
            f"Joined {given.name}. This peer now trusts {counted(trusted, 'other peer')}."
        )


@click.command()
@click.argument("name", metavar="ROSTER")
@options.home
@options.as_json
def leave(name: str, home: str | None, as_json: bool) -> None:
    """Stop following a roster, and trusting its members. Those that you trusted yourself stay."""
    with Peer(home) as peer:
        left = peer.leave(name)
    if as_json:
        printing.json_document(asdict(left))
    else:
        printing.line(f"Left {left.name}.")


@click.command()
@click.argument("sellers", metavar="[SELLER]...", nargs=-1)
@options.timeout(f"How long each seller may take. Default: {limits.TIMEOUT_SECONDS}.")
@options.home
@options.as_json
def browse(sellers: tuple[str, ...], timeout: float, home: str | None, as_json: bool) -> None:
    """Show every listing that this peer can reach. It needs no data, and draws no preview."""
    with Peer(home) as peer:
        found = peer.browse(*sellers, timeout=timeout)
    if as_json:
        printing.json_document(asdict(found))
    for listing in () if as_json else found.listings:
        printing.heading(f"{listing.seller}/{listing.listing}")
        printing.facts({name: text for name, text in _facts(listing).items() if text})
    if not (found.listings or as_json):
        printing.line("No peer that answered lists anything.")
    printing.lacking(f"Not reached: {name}: {why}" for name, why in found.unreachable.items())


def _facts(listing: "ListingRecord") -> dict[str, str]:
    vectors = f"{listing.dimension} numbers{listing.space and ', in the space '}{listing.space}"
    preview = listing.preview_epsilon
    sale = [
        "for sale" if listing.for_sale else "not for sale to you",
        *([f"in {listing.currency}"] if listing.currency else []),
        *([f"due in {listing.due_days} days"] if listing.due_days else []),
        *([f"a bonus of at least {listing.min_bonus:.0%}"] if listing.min_bonus else []),
        *(["firm beyond a sample"] if listing.require_firm else []),
        *(["each contract needs approval"] if listing.needs_approval else []),
    ]
    return {
        "About": " ".join(listing.description.split()),
        "Kind": listing.kind or "one that needs a newer peermarket",
        "Records": f"{listing.rows:,}",
        "Columns": ", ".join(listing.columns),
        "Vectors": vectors if listing.dimension else "",
        "Classes": ", ".join(listing.classes),
        "Span": f"{listing.first} to {listing.last}" if listing.first else "",
        "Step": listing.step or "",
        "Ahead": str(listing.lead or ""),
        "Live": "yes" if listing.live else "",
        "Preview": f"free, at ε = {ladder.label(preview)}" if preview else "none",
        "Sale": ", ".join(sale),
        "Terms": " ".join(listing.terms.split()),
        "To sign": listing.terms and f"--accept-terms {listing.terms_digest}",
    }


def _yes(fact: bool) -> str:
    return "yes" if fact else "no"
