"""The entry point: finds a command, runs it, and turns an expected failure into one line."""

import atexit
import gc
import logging
import os
import signal
import sys
from importlib import import_module

import click

from peer.base import process, progress
from peer.base.errors import PeerError, explained
from peer.base.text import plain
from peer.cli import logs

# Each command's module, function and summary. Listing them here lets --help import none of them.
_SECTIONS = {
    "Try it": {
        "demo": ("markets", "demo", "Run some small markets on this machine, and explain them."),
        "testbed": ("markets", "testbed", "Run a scenario, with one process for each peer."),
    },
    "Set up": {
        "init": ("identity", "init", "Make a peer: its keys, settings and ledger."),
        "card": ("identity", "card", "Print the card that others need to trust this peer."),
        "trust": ("identity", "trust", "Trust other peers' cards, or list those trusted."),
        "untrust": ("identity", "untrust", "Stop trusting a peer."),
        "roster": ("identity", "roster", "Sign a market's list of members, or list those held."),
        "join": ("identity", "join", "Trust a roster's members."),
        "leave": ("identity", "leave", "Stop following a roster."),
    },
    "Sell": {
        "publish": ("selling", "publish", "Noise a data file once, and list it."),
        "serve": ("selling", "serve", "Run the daemon."),
        "approve": ("selling", "approve", "Approve or reject a contract, or list those waiting."),
        "withdraw": ("selling", "withdraw", "Stop releasing a listing, or a range of its times."),
    },
    "Buy": {
        "browse": ("identity", "browse", "Show what the sellers list. It needs no data."),
        "survey": ("buying", "survey", "Measure, audit and rank the sellers, for free."),
        "buy": ("buying", "buy", "Negotiate, buy, train and pay."),
        "holdings": ("buying", "holdings", "List the data that you have paid for."),
        "fit": ("buying", "fit", "Train a model on what you hold, offline and for nothing."),
        "backtest": (
            "buying",
            "backtest",
            "Forecast the past from rolling origins, with and without.",
        ),
        "predict": ("buying", "predict", "Predict with a bought model."),
        "update": ("buying", "update", "Fetch a model's new rows, and write the coming forecasts."),
        "export": ("buying", "export", "Write out the bought data, for your own models."),
        "schema": ("schema", "command", "Draft a table's knots and categories from a sample."),
        "embed": ("embed", "command", "Turn images or texts into an embedding file."),
    },
    "Go live": {
        "append": ("live", "append", "Give the daemon new rows of a live listing."),
        "observe": ("live", "observe", "Give the daemon new observations of your own."),
        "forecast": ("live", "forecast", "Print or follow the forecasts that were made."),
        "values": ("live", "values", "Print or follow the bought live values, decoded."),
        "status": ("status", "status", "Show peers, blocks, contracts, loss and spending."),
    },
    "Keep accounts": {
        "report": ("report", "report", "Write a page that explains this peer's deals."),
        "ledger": ("accounts", "ledger", "List this peer's deals."),
        "receipt": ("accounts", "receipt", "Write a deal's receipt."),
        "verify": ("accounts", "verify", "Verify a receipt, a transcript or the home, offline."),
        "audit": ("audit", "audit", "Recompute the gain that a bonus was paid on."),
        "settle": ("accounts", "settle", "Compare records with others, and close open deals."),
        "paid": ("accounts", "paid", "Sign that a deal's money has come."),
        "statement": ("accounts", "statement", "Print the account with each peer, by month."),
        "clear": ("accounts", "clear", "Forgive a peer's debts or failed audits."),
    },
    "Keep running": {
        "health": ("upkeep", "health", "Check that the daemon is ready, or only that it is alive."),
        "backup": ("upkeep", "backup", "Copy this peer's home to a file, while it runs."),
        "restore": ("upkeep", "restore", "Bring a backup back."),
        "resume": (
            "upkeep",
            "resume",
            "Check what a restored home may have lost, and let it serve.",
        ),
        "prune": ("upkeep", "prune", "Delete old models and transcripts that nothing needs."),
        "renew": ("upkeep", "renew", "Replace the TLS certificate, keeping the identity."),
    },
    "Write a client": {
        "protos": ("interop", "protos", "Write out the protocol's .proto files."),
        "conformance": ("interop", "conformance", "Try a seller against the protocol's rules."),
    },
}
_COMMANDS = {name: row for section in _SECTIONS.values() for name, row in section.items()}
_LARGE_MATRICES = ("publish", "embed")
_OBJECTS_BETWEEN_COLLECTIONS = 300_000


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if cmd_name not in _LARGE_MATRICES:
            # On a busy machine, BLAS threads that wait for each other make small products ten
            # times slower. NumPy reads this when it is first imported.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if cmd_name == "serve":
            # Arrow's own pool holds 15 MB more. The system's fragments on a wide table.
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        module, function, _summary = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"peer.cli.{module}"), function)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:11}", row[2]) for name, row in section.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--home", metavar="DIR", help="The peer's folder. Default: $PEER_HOME, ~/.peermarket."
)
@logs.verbose
@click.version_option(package_name="peermarket")
def cli(home: str | None) -> None:
    """A data market with no broker."""
    progress.shown.set(sys.stderr.isatty())
    if home:
        os.environ["PEER_HOME"] = home


def main() -> None:
    # Imports make no garbage, and searching them for it takes a seventh of a short command.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    process.share_one_heap()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # it would read every package
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, process.interrupt)
    try:
        sys.exit(cli.main(prog_name="peer", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "peer"
        message = " ".join(error.format_message().split())
        if "extra argument" in message:
            message += ". A list is written with commas, as A,B."
        _fail(f"{message} See `{command} --help`.", 2)
    except Exception as error:
        if isinstance(error, click.Abort) or process.interrupted.is_set():
            _fail("stopped", 130)
        is_expected = isinstance(error, PeerError | OSError | MemoryError)
        if is_expected and (_logs_json() or "--verbose" not in sys.argv):
            _fail(explained(error), 1)
        if not _logs_json():
            raise
        _fail("it failed", 1, error)


def _logs_json() -> bool:
    return "--json-logs" in sys.argv


def _fail(message: str, status: int, cause: Exception | None = None) -> None:
    if _logs_json():
        logs.start(verbose=False, as_json=True)
        logging.getLogger("peer").error("%s", message, exc_info=cause)
    else:
        click.echo(f"error: {plain(message)}", err=True)
    sys.exit(status)
