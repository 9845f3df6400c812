"""Running a scenario's market. The learner is this process, and each seller another."""

import tempfile
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import Any

from peer.api import Peer
from peer.base.errors import AwaitingApprovalError, InputError
from peer.learner.results import Result
from peer.testbed.forker import Forker
from peer.testbed.processes import ANY_PORT, sellers_running
from peer.testbed.scenario import LEARNER_NAME, Scenario


def _load_models() -> None:
    """This takes the learner a second, which it has to spare while the sellers publish."""
    import_module("sklearn.ensemble")


def _buy(learner: Peer, sellers: list[Path]) -> Result:
    """As their operators, approve whatever waits at the sellers."""
    while True:
        try:
            return learner.buy()
        except AwaitingApprovalError:
            for home in sellers:
                with Peer(home) as seller:
                    for deal in seller.waiting():
                        seller.approve(deal.deal)


def run(scenario: Scenario, keep: Path | None = None) -> Result:
    """Run the market. With `keep`, each peer's home stays in `keep/<name>`."""
    with ExitStack() as stack:
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peer-")))
        for name in (LEARNER_NAME, *(seller.name for seller in scenario.seller)):
            if (folder / name).exists():
                raise InputError(f"{folder / name} already exists; keep the homes in a new folder")
        forker = stack.enter_context(closing(Forker()))
        # Imported only now, while the forker imports the sellers' code.
        from peer.learner import negotiation

        negotiation.demand_of(scenario.learner)
        folder, replay = folder.resolve(), None
        settings: dict[str, Any] = {"name": LEARNER_NAME}
        if scenario.live:
            from peer.testbed.live import Replay

            settings |= {
                "listen": ANY_PORT,
                "live": scenario.live.model_dump(exclude={"ticks"}, exclude_none=True),
            }
            replay = Replay(scenario, folder)
            scenario = replay.scenario
        task = scenario.learner.model_dump(mode="json", exclude_defaults=True)
        learner = stack.enter_context(Peer.init(folder / LEARNER_NAME, **settings, learner=task))
        running = sellers_running(forker, scenario.seller, learner.card(), folder, _load_models)
        sellers = stack.enter_context(running)
        learner.trust(*(seller.card for seller in sellers.values()))
        bought = _buy(learner, [folder / seller.name for seller in scenario.seller])
        return replay.run(learner, sellers) if replay else bought
