"""Commands that keep a peer running for years."""

from pathlib import Path

import click

from peer.api import Peer
from peer.base import process
from peer.base.text import counted
from peer.cli import options, printing


@click.command()
@click.argument("file", type=options.FILE)
@options.home
def backup(file: Path, home: str | None) -> None:
    """Write the keys, settings, ledger, draws, purchases and live state to FILE.

    The daemon may be running. The file holds this peer's secret keys.
    """
    process.clean_up_on_signals()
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
    process.clean_up_on_signals()
    with Peer.restore(file, home) as peer:
        printing.line(f"Restored {peer.home.settings.name} in {peer.home.path}.")
        sells = bool(peer.home.settings.seller)
    printing.line("Run `peer settle` to take the deals since the backup from the other peers.")
    printing.line("Repeat any `peer untrust` or `peer withdraw` that came after the backup.")
    if sells:
        printing.line("It serves no listing until you then run `peer resume`.")


@click.command()
@click.option("--days", type=float, default=30, help="Keep all that is newer. Default: 30.")
@click.option("--dry-run", is_flag=True, help="List what would go, and delete nothing.")
@options.home
@options.as_json
def prune(days: float, dry_run: bool, home: str | None, as_json: bool) -> None:
    """Delete the old models, transcripts and copies of frames that nothing needs.

    Receipts and holdings always stay. So do the files of the latest purchase, and of any that has
    a name, a subscription, a failed audit, or a deal that is open or disputed. So does the data
    that an audit of a bonus would need.
    """
    with Peer(home) as peer:
        sizes = peer.prune(days=days, dry_run=dry_run)
    if as_json:
        printing.json_document([{"path": str(path), "bytes": sizes[path]} for path in sizes])
        return
    for path in sizes:
        printing.line(str(path))
    verb, total = "Would delete" if dry_run else "Deleted", sum(sizes.values()) / 1e6
    printing.line(f"{verb} {counted(len(sizes), 'item')}, of {total:,.1f} MB.")


@click.command()
@options.home
def renew(home: str | None) -> None:
    """Replace the TLS key and certificate. The peer's id, ledger and receipts stay the same."""
    with Peer(home) as peer:
        card = peer.renew()
        missed = peer.spread()
        asking = {peer.home.name_of(p) for r in peer.home.trust.rosters() for p in r.parties}
    printing.line(f"The new certificate lasts until {card.certificate.not_valid_after_utc:%F}.")
    printing.line("A running daemon uses it at once, and every peer that answered has taken it.")
    if missed:
        printing.line(f"Not reached: {', '.join(missed)}.")
    printing.lacking(
        f"{name} shares no roster with you, so it must `peer trust` your new `peer card`."
        for name in missed
        if name not in asking
    )


@click.command()
@click.option("--alive", is_flag=True, help="Ask only whether the daemon answers.")
@options.home
def health(alive: bool, home: str | None) -> None:
    """Exit 0 if this peer's daemon is ready: it answers, and can serve all that it should.

    A restart helps only a daemon that is not even alive.
    """
    with Peer(home) as peer:
        peer.health(alive=alive)
    printing.line("Alive." if alive else "Serving.")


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
