"""Kill the learner or the seller with SIGKILL at every step of a deal, and check the promises.

    python scripts/kill_trials.py [--trials 240] [--seed 0] [--only NUMBER]

A run with no kill first finds the steps, for both sides and both kinds of listing. Trials take
those in a seeded order. Once each has had a turn, death comes up to 3 ms after the step.
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from peer.base.errors import PeerError
from tests.faults import kill_trial
from tests.faults.kill_trial import BrokenPromiseError, Trial
from tests.faults.tripwires import Trip

LONGEST_DELAY_SECONDS = 0.003


def plan(folder: Path, count: int, rng: random.Random) -> Iterator[Trial]:
    steps = [
        (kind, role, step, times)
        for kind in ("columns", "rows")
        for role, passed in kill_trial.run(Trial(kind), folder, folder / kind).steps.items()
        for step, times in sorted(passed.items())
    ]
    print(f"{len(steps)} steps", flush=True)
    rng.shuffle(steps)
    for number, (kind, role, step, times) in enumerate(islice(cycle(steps), count)):
        delay = rng.uniform(0, LONGEST_DELAY_SECONDS) if number >= len(steps) else 0
        # Noise decides how many rounds and deals there are, so a late occurrence may not come.
        occurrence = 1 + int(rng.random() * min(times, 2))
        yield Trial(kind, role, Trip(step, occurrence, delay), at_once=rng.random() < 0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, help="run this one trial")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="kill-trials-"))
    kill_trial.write_data(folder)
    tally: Counter[str] = Counter()
    for number, trial in enumerate(plan(folder, options.trials, random.Random(options.seed))):
        if options.only not in (None, number):
            continue
        homes = folder / str(number)
        try:
            outcome = kill_trial.run(trial, folder, homes)
        except (BrokenPromiseError, PeerError) as error:
            tally["broken"] += 1
            print(f"{number} {trial}: BROKEN: {error}; the homes are in {homes}", flush=True)
            continue
        tally[f"{trial.victim} killed" if outcome.killed else "step not reached"] += 1
        tally.update(f"deals {state}" for state in outcome.states)
        print(f"{number} {trial}: {'killed' * outcome.killed} {outcome.states}", flush=True)
        shutil.rmtree(homes)
    print(dict(sorted(tally.items())))
    if not tally["broken"]:
        shutil.rmtree(folder)
    return bool(tally["broken"])


if __name__ == "__main__":
    sys.exit(main())
