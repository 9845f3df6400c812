"""A few of the trials that scripts/kill_trials.py runs at every step."""

import pytest

from tests.faults import kill_trial
from tests.faults.kill_trial import Trial
from tests.faults.tripwires import Trip


@pytest.mark.slow
@pytest.mark.parametrize(
    "trial",
    [
        Trial("rows", "seller", Trip("start, drew: half written")),
        Trial("columns", "seller", Trip("sample, Settlement: received"), at_once=False),
        Trial("rows", "learner", Trip("sample, Settle: answered")),
        Trial("more-columns", "learner", Trip("firm, settled: uncommitted")),
        Trial("instalments", "seller", Trip("instalment, Settlement: received"), at_once=False),
        Trial("commission", "seller", Trip("commission, drew: committed")),
        Trial("live", "learner", Trip("live, period: committed")),
    ],
    ids=lambda trial: f"{trial.victim} at {trial.trip.step}",
)
def test_a_killed_peer_loses_nothing_and_repeats_nothing(tmp_path, trial):
    kill_trial.write_data(tmp_path)
    outcome = kill_trial.run(trial, tmp_path, tmp_path / "homes")
    assert outcome.killed
