"""Kill the learner or the seller with SIGKILL at every step of a market, and check the promises.

    python -m scripts.kill_trials [STORY...] [--trials NUMBER] [--seed 0] [--step TEXT] [--jobs 1]

A run of each story with no kill first finds the steps of both sides. Trials take those in a seeded
order, in which each step has a turn in one story before any has a second. By default there is one
pass over them all. In further passes, death comes up to 3 ms after the step.
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, count, cycle, islice
from pathlib import Path

from peer.base.errors import PeerError
from tests.faults import kill_trial
from tests.faults.kill_trial import STORIES, Trial
from tests.faults.promises import BrokenPromiseError
from tests.faults.tripwires import Trip

LONGEST_DELAY_SECONDS = 0.003


def one_pass(folder: Path, stories: list[str], text: str, rng: random.Random) -> list[Trial]:
    trials = [
        # Noise decides how many rounds and deals there are, so a late occurrence may not come.
        Trial(story, role, Trip(step, rng.randint(1, -(-times // 2))), at_once=rng.random() < 0.5)
        for story in stories
        for role, passed in kill_trial.run(Trial(story), folder, folder / story).steps.items()
        for step, times in sorted(passed.items())
        if text in step
    ]
    rng.shuffle(trials)
    turns: Counter[tuple[str, str]] = Counter()

    def turn(trial: Trial) -> int:
        turns[trial.victim, trial.trip.step] += 1
        return turns[trial.victim, trial.trip.step]

    trials.sort(key=turn)
    print(f"{len(turns)} steps, and {len(trials)} trials in a pass", flush=True)
    return trials


def passes(trials: list[Trial], rng: random.Random) -> Iterator[Trial]:
    yield from trials
    for trial in cycle(trials):
        yield replace(trial, trip=replace(trial.trip, delay=rng.uniform(0, LONGEST_DELAY_SECONDS)))


def play(folder: Path, number: int, trial: Trial) -> list[str]:
    """What to count in the tally."""
    homes = folder / str(number)
    try:
        outcome = kill_trial.run(trial, folder, homes)
    except (BrokenPromiseError, PeerError) as error:
        print(f"{number} {trial}: BROKEN: {error}; the homes are in {homes}", flush=True)
        return ["broken"]
    print(f"{number} {trial}: {'killed' * outcome.killed} {outcome.deals}", flush=True)
    shutil.rmtree(homes)
    return [f"{trial.victim} killed" if outcome.killed else "step not reached", *outcome.deals]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stories", nargs="*", metavar="STORY", help=", ".join(STORIES))
    parser.add_argument("--trials", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="the trials to run at once")
    parser.add_argument("--step", default="", help="only the steps whose names hold this text")
    options = parser.parse_args()
    if unknown := set(options.stories) - set(STORIES):
        parser.error(f"there is no story {min(unknown)}; choose from {', '.join(STORIES)}")
    folder, rng = Path(tempfile.mkdtemp(prefix="kill-trials-")), random.Random(options.seed)
    kill_trial.write_data(folder)
    trials = one_pass(folder, options.stories or list(STORIES), options.step, rng)
    chosen = islice(passes(trials, rng), options.trials or len(trials))
    with ThreadPoolExecutor(options.jobs) as pool:
        tally = Counter(chain.from_iterable(pool.map(partial(play, folder), count(), chosen)))
    print(dict(sorted(tally.items())))
    if not tally["broken"]:
        shutil.rmtree(folder)
    return bool(tally["broken"])


if __name__ == "__main__":
    sys.exit(main())
