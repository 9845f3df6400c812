"""The command that drafts a schema for a mixed table."""

from pathlib import Path
from typing import Any

import click

from peer.base.errors import InputError
from peer.base.files import write_private
from peer.cli import options
from peer.data.mixed import open_mixed
from peer.data.source import Source
from peer.home import config
from peer.kinds.rows.basis import drafted
from peer.kinds.rows.public import as_toml
from peer.privacy.discovery import KNOTS


@click.command("schema")
@click.argument("data", type=options.FILE)
@options.output("the schema")
@click.option("--target", metavar="COLUMN", help="The numeric column to predict, to leave out.")
@options.keys_of(Source)
def command(data: Path, output: Path | None, target: str | None, **flags: Any) -> None:
    """Draft a table's knots and categories from a public or made-up sample.

    The schema holds true values of DATA, with no noise, and every trusted peer will see it. Never
    draft it from the rows that you sell.
    """
    source = config.parse(Source, {"data": data, **options.given(Source, flags)}, "schema")
    if output and output.exists():
        raise InputError(f"{output} exists; remove it, or name another file")
    mixed = open_mixed(source, target, surely=True)
    if mixed is None:
        raise InputError(f"{data} is not a table with feature columns; embeddings need no schema")
    text = as_toml(drafted({name: mixed.for_peers(name) for name in mixed.columns}, KNOTS, least=1))
    if output:
        write_private(output, text.encode())
    else:
        click.echo(text, nl=False)
