"""The log, on standard error: lines for people, or JSON for a collector."""

import json
import logging

import click

from peer.base import clock
from peer.base.text import plain


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time, message = clock.iso(int(record.created * 1e6)), plain(record.getMessage())
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            level = record.levelname.lower()
            return json.dumps({"time": time, "level": level, "message": message, **trace})
        lines = [f"  {plain(line)}" for text in trace.values() for line in text.splitlines()]
        return "\n".join([f"{time} {message}", *lines])


def start(*, verbose: bool, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=as_json))
    logger = logging.getLogger("peer")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def _be_verbose(context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    context.meta["verbose"] = is_given or context.meta.get("verbose", False)
    start(verbose=context.meta["verbose"])


# It may come before the command's name or, where the command has more to say, after it.
verbose = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_be_verbose,
    help="Tell each step and figure, and show tracebacks.",
)
