"""Writing the page. Templates escape all text, and the page's own policy forbids any fetch."""

import os
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from peer.api import Peer
from peer.base import clock, progress
from peer.base.errors import InputError
from peer.base.files import write_private, writing
from peer.base.text import counted
from peer.home import accounts
from peer.learner import history
from peer.learner.results import Result
from peer.live import totals
from peer.models.loss import Backtest
from peer.report import buying, buying_charts, live_charts, selling, selling_charts, wording
from peer.report.buying import BuyingSummary
from peer.seller.publishing import Publication

File = str | os.PathLike[str]


def write(subject: Result | Backtest | Sequence[Publication], path: File) -> None:
    """Write the page of a survey, a purchase, a backtest, or listings about to be published."""
    if isinstance(subject, Result):
        _write(Path(path), summary=BuyingSummary(subject))
    elif isinstance(subject, Backtest):
        _write(Path(path), backtest=subject)
    else:
        _write(Path(path), "exposure.html", publications=subject)


write_result = write_backtest = write


def write_home(peer: Peer, path: File, purchase: str | None = None) -> None:
    """Write the page of a peer's deals in both roles, and of a purchase, by default the last."""
    home = peer.home
    with progress.bar("Verifying the ledger"):
        home.ledger.verify(attachments=False)  # a lost entry would understate what was released
    has_result = purchase or history.finished(home) or history.last_period(home)
    account, deals = selling.SellingSummary(home), accounts.records(home)
    summary = BuyingSummary(peer.result(purchase)) if has_result else None
    if not (summary or deals or account.listings):
        raise InputError(
            f"{home.path} has published and bought nothing yet; run `peer publish` or `peer buy`. "
            "For a survey's page, run `peer survey --report FILE.html`"
        )
    _write(
        Path(path),
        summary=summary,
        account=account if account.listings else None,
        card=peer.card(),
        subscriptions=totals.subscriptions(home, *totals.periods(home)),
        bought=[deal for deal in deals if deal.role == "learner"],
        sold=[deal for deal in deals if deal.role == "seller"],
    )


def check_destination(path: Path) -> None:
    # The suffix keeps `peer buy --report data.csv` from writing over the data.
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is not the name of a web page; end it with .html")
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file; name another for the report")
        tempfile.TemporaryFile(dir=next(at for at in path.parents if at.exists())).close()


def _write(path: Path, template: str = "page.html", **shown: Any) -> None:
    check_destination(path)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("peer.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    spellings = ("money", "percent", "number", "epsilon", "time", "listed", "interval")
    templates.filters |= {name: getattr(wording, name) for name in spellings} | {"count": counted}
    absent: dict[str, Any] = {
        "summary": None,
        "backtest": None,
        "account": None,
        "card": None,
        "subscriptions": [],
        "bought": [],
        "sold": [],
    }
    with progress.bar("Drawing the report"):
        page = templates.get_template(template).render(
            absent | shown,
            buying=buying,
            buying_charts=buying_charts,
            live_charts=live_charts,
            selling_charts=selling_charts,
            now=clock.now(),
            version=version("peermarket"),
        )
    write_private(path, page.encode())  # a learner's page holds its value and its budget


def _visible(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value)) if is_text else value
