"""The command that lets a restored home serve again."""

import click

from peer.api import Peer
from peer.cli import options, printing
from peer.seller import controls


@click.command()
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.home
@options.as_json
def resume(yes: bool, home: str | None, as_json: bool) -> None:
    """Show the trust and withdrawals that a backup knew of, and let the restored home serve.

    Whatever you did after the backup is lost. First repeat each later `peer untrust` and
    `peer withdraw`, and each later edit of peer.toml.
    """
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
