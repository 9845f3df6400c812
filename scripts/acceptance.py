"""Run the acceptance scenarios through `peer testbed`, and check what each header requires.

Usage: python scripts/acceptance.py FOLDER [--runs N] [NAME ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = dict[str, Any]


def gain(run: Run) -> float:
    return float(1 - run["loss"]["market"] / run["loss"]["alone"])


def near(value: float, wanted: float) -> bool:
    return abs(value / wanted - 1) <= 0.01


def caught(seller: Run) -> bool:
    return not seller["bought"] or (seller["audit"] == "failed" and seller["paid"] == 0)


def wind(run: Run, _sellers: Run) -> dict[str, bool]:
    return {"loss alone": near(run["loss"]["alone"], 0.02266), "gain": gain(run) >= 0.075}


def irish(run: Run, sellers: Run) -> dict[str, bool]:
    honest = [seller for name, seller in sellers.items() if name not in ("junk", "turncoat")]
    return {
        "loss alone": near(run["loss"]["alone"], 14.70),
        "gain": gain(run) >= 0.40,
        "rounds": run["rounds"] <= 16,
        "junk and MAL unbought": not (sellers["junk"]["bought"] or sellers["MAL"]["bought"]),
        "turncoat caught": caught(sellers["turncoat"]),
        "price paid": all(seller["paid"] >= run["price"] for seller in honest if seller["bought"]),
    }


def beijing(run: Run, sellers: Run) -> dict[str, bool]:
    return {
        "within a minute": run["seconds"] < 60,
        "gain": gain(run) >= 0.45,
        "failed sellers unpaid": sellers["Gucheng"]["paid"] == sellers["Shunyi"]["paid"] == 0,
    }


def fashion(run: Run, sellers: Run) -> dict[str, bool]:
    shops, xrays = [sellers["shop-a"], sellers["shop-b"]], sellers["xrays"]
    early = [sellers["inflater"], sellers["tailor"]]
    return {
        "shops pass": all(shop["audit"] == "passed" for shop in shops),
        "shops above xrays": all(0 < (shop["rank"] or 0) < (xrays["rank"] or 0) for shop in shops),
        "xrays unbought": not xrays["bought"],
        "liars fail early": all(s["audit"] == "failed" and not s["bought"] for s in early),
        "liars caught": caught(sellers["borrower"]) and caught(sellers["mislabeller"]),
        "gain": gain(run) >= 0.20,
    }


def wind_live(run: Run, sellers: Run) -> dict[str, bool]:
    periods = run["live"]["periods"]
    afterwards = [s for period in periods[2:] for s in period["sellers"] if s["name"] == "farm2"]
    return {
        "within a minute": run["seconds"] < 60,
        "a forecast at every tick": sum(period["scored"] for period in periods) == 2000,
        "gain": gain(run) >= 0.03,
        "farm2 leaves": sellers["farm2"]["ticks"] <= 1000,
        "farm2 then earns nothing": all(seller["paid"] == 0 for seller in afterwards),
    }


REQUIREMENTS: dict[str, Callable[[Run, Run], dict[str, bool]]] = {
    "wind": wind,
    "wind-live": wind_live,
    "irish": irish,
    "beijing": beijing,
    "fashion": fashion,
    "wind-as-published": lambda run, _sellers: {"gain": gain(run) >= 0.07},
    "beijing-as-published": lambda run, _sellers: {"gain": gain(run) >= 0.40},
}
# A median of a few runs would raise false alarms.
MEDIAN_GAINS, RUNS_FOR_A_MEDIAN = {"wind": 0.10}, 20


def run_once(scenario: Path) -> Run:
    started = time.monotonic()
    command = [sys.executable, "-m", "peer", "testbed", str(scenario), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return dict(json.loads(output), seconds=time.monotonic() - started)


def unmet(scenario: Path, run: Run) -> list[str]:
    met = REQUIREMENTS[scenario.stem](run, {seller["name"]: seller for seller in run["sellers"]})
    settings = tomllib.loads(scenario.read_text())
    periods = [period["spent"] for period in run["live"]["periods"]] if run["live"] else []
    met["budget"] = round(run["spent"] - sum(periods), 2) <= settings["learner"]["budget"]
    met["period budgets"] = all(spent <= settings["live"]["budget"] for spent in periods)
    return [requirement for requirement, holds in met.items() if not holds]


def check(scenario: Path, count: int) -> bool:
    runs, passed = [], 0
    for _ in range(count):
        runs.append(run_once(scenario))
        misses = unmet(scenario, runs[-1])
        passed += not misses
        if misses:
            print(f"{scenario.stem}: missed {', '.join(misses)}: {json.dumps(runs[-1])}")
    gains, seconds = [gain(run) for run in runs], [run["seconds"] for run in runs]
    median = statistics.median(gains)
    print(
        f"{scenario.stem}: {passed} of {count} runs met the header; gain {min(gains):.1%} to "
        f"{max(gains):.1%}, median {median:.1%}; median {statistics.median(seconds):.1f} s, "
        f"longest {max(seconds):.1f} s",
        flush=True,
    )
    median_holds = count < RUNS_FOR_A_MEDIAN or median >= MEDIAN_GAINS.get(scenario.stem, 0)
    return passed == count and median_holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(REQUIREMENTS))
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_intermixed_args()
    verdicts = [check(options.folder / f"{name}.toml", options.runs) for name in options.names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
