"""Commands that keep a peer running for years."""

from pathlib import Path

import click

from peer.api import Peer
from peer.cli import options, printing


@click.command()
@click.argument("file", type=options.FILE)
@options.home
def backup(file: Path, home: str | None) -> None:
    """Write the keys, settings, ledger, draws, purchases and live state to FILE.

    The daemon may be running. The file holds this peer's secret keys.
    """
    with Peer(home) as peer:
        peer.backup(file)
    printing.line(f"Wrote {file}. It holds secret keys, so keep it safe.")


@click.command()
@click.argument("file", type=options.FILE)
@options.home
def restore(file: Path, home: str | None) -> None:
    """Bring back the backup FILE, into an empty home.

    The lost home may have drawn records since the backup, so the restored one draws none from
    before now unless `peer publish --spend-again` says so.
    """
    with Peer.restore(file, home) as peer:
        printing.line(f"Restored {peer.home.settings.name} in {peer.home.path}.")
        sells = bool(peer.home.settings.seller)
    printing.line("Run `peer settle` to take the deals since the backup from the other peers.")
    printing.line("Repeat any `peer untrust` or `peer withdraw` that came after the backup.")
    if sells:
        printing.line("It serves no listing until you then run `peer resume`.")


@click.command()
@options.home
def renew(home: str | None) -> None:
    """Replace the TLS key and certificate. The peer's id, ledger and receipts stay the same."""
    with Peer(home) as peer:
        card = peer.renew()
        missed = peer.spread()
    printing.line(f"The new certificate lasts until {card.certificate.not_valid_after_utc:%F}.")
    printing.line("A running daemon uses it at once, and every peer that answered has taken it.")
    if missed:
        printing.line(f"Not reached: {', '.join(missed)}.")
        printing.line("One that shares no roster with you must `peer trust` your new `peer card`.")


@click.command()
@options.home
def health(home: str | None) -> None:
    """Exit 0 if this peer's daemon answers a signed call, as a probe needs."""
    with Peer(home) as peer:
        peer.health()
    printing.line("Serving.")


@click.command()
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.home
@options.as_json
def resume(yes: bool, home: str | None, as_json: bool) -> None:
    """Show the trust and withdrawals that a backup knew of, and let the restored home serve.

    Whatever you did after the backup is lost. First repeat each later `peer untrust` and
    `peer withdraw`, and each later edit of peer.toml.
    """
    from peer.seller import controls  # it loads NumPy, which `peer health` can do without

    with Peer(home) as peer:
        known = controls.known_at_backup(peer.home)
        if as_json:
            printing.json_document(known)
        elif known:
            printing.facts(known)
        else:
            printing.line("This home is not paused.")
        if known:
            if not yes:
                printing.confirm("Serve on these terms", "the home stays paused", as_json)
            peer.resume()
