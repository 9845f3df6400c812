"""Commands that make a peer and say whom it trusts."""

from collections.abc import Sequence
from pathlib import Path

import click

from peer.api import Peer
from peer.cli import options, printing
from peer.daemon import outputs
from peer.protocol.cards import Card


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
        own = peer.card()
    if output:
        output.write_text(own.to_json())
    else:
        click.echo(own.to_json(), nl=False)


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
    _report("Trusting", trusted, as_json)
    if not trusted and not as_json:
        printing.line("That is this peer's own card." if cards else "No peer is trusted yet.")


@click.command()
@click.argument("peer_name", metavar="PEER")
@options.home
@options.as_json
def untrust(peer_name: str, home: str | None, as_json: bool) -> None:
    """Stop trusting a peer, by name or id. It is refused from now on, whatever any roster says."""
    with Peer(home) as peer:
        _report("No longer trusting", [peer.untrust(peer_name)], as_json)
