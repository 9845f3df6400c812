"""Running a scenario's market. The learner is this process, and each seller another."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from peer.api import Peer
from peer.errors import InputError
from peer.learner.bargaining import demand_of
from peer.learner.results import Result
from peer.testbed.processes import sellers_running
from peer.testbed.scenario import LEARNER_NAME, Scenario


def run(scenario: Scenario, keep: Path | None = None) -> Result:
    """Run the market. With `keep`, each peer's home stays in `keep/<name>`."""
    demand_of(scenario.learner)
    with ExitStack() as stack:
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peer-")))
        for name in (LEARNER_NAME, *(seller.name for seller in scenario.seller)):
            if (folder / name).exists():
                raise InputError(f"{folder / name} already exists; keep the homes in a new folder")
        task = scenario.learner.model_dump(mode="json", exclude_defaults=True)
        learner = stack.enter_context(
            Peer.init(folder / LEARNER_NAME, name=LEARNER_NAME, learner=task)
        )
        running = sellers_running(scenario.seller, learner.card(), folder.resolve())
        learner.trust(*stack.enter_context(running))
        return learner.buy()
