"""Bringing what an earlier release stored up to date, once, when its home is opened.

Invariants:
- a step leaves what is up to date alone, so it may be cut off at any point and run again;
- one process upgrades a home at a time, and the others wait for it;
- the ledger records each finished step, so an old backup is upgraded when it is restored;
- a home that cannot be upgraded is never written to, and one that was is closed to older releases;
- a step loads the rest of the package only if the home has something for it.

Ledger entries never change, so those of an earlier version are translated as they are read.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from peer.base.errors import UnwritableError
from peer.base.files import waiting_for
from peer.home.events import Event
from peer.home.home import LIVE_FILE, RUNS_FOLDER, Home
from peer.protocol.states import State

log = logging.getLogger("peer")


class Upgraded(Event, name="upgraded"):
    steps: list[str]


def _seals(home: Home) -> bool:
    """Release 1 sealed nothing, so every check would read its whole ledger."""
    home.ledger.seal()
    return True


def _deliveries(home: Home) -> bool:
    held = home.holdings.deals()
    lacking = [
        deal
        for deal in home.deals.all("learner")
        if deal.state is State.SETTLED and deal.purchase and not (deal.is_live or deal.id in held)
    ]
    if not lacking:
        return True
    from peer.upgrade import release1

    return release1.hold_deliveries(home, lacking)


def _models(home: Home) -> bool:
    found = (
        path
        for name in ("columns.npz", "rows.npz")
        for path in (home.path / RUNS_FOLDER).glob(f"*/model/{name}")
        if not path.with_name("model.npz").exists()
    )
    if not (old := [path for path in found if not _has_outline(path)]):
        return True
    from peer.upgrade import release1

    return release1.rewrite_models(old)


def _has_outline(model: Path) -> bool:
    """Release 2's models have one, and are read as they are."""
    import zipfile

    try:
        with zipfile.ZipFile(model) as archive:
            return "model.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def _live(home: Home) -> bool:
    if (home.path / LIVE_FILE).exists():
        from peer.upgrade import live

        live.upgrade(home)
    return True


# In order, by the names that the ledger stores. Each says if it has finished, or must run again.
_STEPS: dict[str, Callable[[Home], bool]] = {
    "seals": _seals,
    "deliveries": _deliveries,
    "models": _models,
    "live": _live,
}


def run(home: Home) -> None:
    ledger = home.ledger
    # A new home holds one entry, and `peer init` must not fail once it has made one.
    if ledger.is_current and (not _due(home) or ledger.count() == 1):
        return
    try:
        with waiting_for(home.path / "upgrade.lock"):
            # Each new entry signs the chain anew, which must not vouch for a tampered one.
            ledger.verify(attachments=False)
            ledger.claim()
            if finished := [name for name in _due(home) if _STEPS[name](home)]:
                Upgraded(finished).record(ledger)
    except UnwritableError as error:
        log.warning("the home is only read, as it stands, since it cannot be upgraded: %s", error)
        ledger.only_read(error)


def _due(home: Home) -> list[str]:
    finished = {name for event in Upgraded.read(home.ledger) for name in event.steps}
    return [name for name in _STEPS if name not in finished]
