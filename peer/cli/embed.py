"""The command that makes an embedding file."""

from dataclasses import asdict
from pathlib import Path

import click

from peer.cli import options, printing
from peer.data.embed import IMAGE_MODEL, TEXT_MODEL, embed
from peer.data.layout import listed
from peer.data.source import Source


@click.command("embed")
@click.argument("data", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", type=options.FILE, help="The .npz file to write. Default: DATA's name, here."
)
@click.option(
    "--model",
    metavar="NAME",
    help=f"A Hugging Face name or a folder. Default: {IMAGE_MODEL} or {TEXT_MODEL}.",
)
@click.option("--prompt", metavar="TEXT", help="What goes before each text. Default: the model's.")
@click.option(
    "--bits",
    type=click.IntRange(8, 16),
    help="The depth of images stored in 16 bits. Default: inferred.",
)
@click.option("--column", metavar="COLUMN", help="A table's column of texts. Default: text.")
@click.option("--label", metavar="COLUMN", help="A table's column of class labels.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="Default: utf-8.")
@click.option("--delimiter", metavar="CHAR", help="The character between a table's cells.")
@click.option("--header", type=click.IntRange(0), metavar="LINE", help="A table's header; 0: none.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@options.as_json
def command(
    output: Path | None,
    model: str | None,
    column: str | None,
    prompt: str | None,
    bits: int | None,
    as_json: bool,
    **reading: object,
) -> None:
    """Turn images or texts into an embedding file.

    DATA is a folder of images, whose sub-folders are the classes; a .txt file with one text on
    each line; or a table. Peers can trade rows only if they embed them with the same model.
    """
    if reading["delimiter"] is not None and len(str(reading["delimiter"])) != 1:
        raise click.UsageError("--delimiter is one character.")
    source = Source.model_validate(reading)
    if output is None:
        output = Path(f"{source.data.resolve().stem}.npz")
        if output.exists():
            raise click.UsageError(f"{output} exists; to replace it, name it in --output.")
    made = embed(source, output, column=column, model=model, prompt=prompt, bits=bits)
    if as_json:
        printing.json_document(asdict(made) | {"path": str(made.path)})
        return
    facts = {
        "Wrote": made.path,
        "Rows": f"{made.rows:,}, of {made.dimension:,} features each",
        "Classes": listed(made.classes) or "none: these rows can be measured but not sold",
        "Model": made.model,
        "Space": made.space,
    }
    if made.prompt:
        facts["Prompt"] = repr(made.prompt)
    if made.skipped:
        facts["Files that are not images"] = f"{made.skipped:,}, left out"
    printing.facts(facts)
