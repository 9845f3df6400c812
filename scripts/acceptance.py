"""Run the acceptance scenarios through `peer testbed`, and check what each header requires.

Usage: python scripts/acceptance.py FOLDER [--runs N] [NAME ...]

Some headers ask for a median, or for 18 runs of 20. Those are judged only with --runs 20 or more,
since fewer would raise false alarms. So are limits on time, which need an idle machine.
A single run that misses is printed and made once more, since the audits have false alarms too.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from peer import Peer
from peer.kinds.keyed import labels
from peer.learner.labels import table_of

RUNS_FOR_A_MEDIAN = 20


@dataclass
class Run:
    result: dict[str, Any]
    seconds: float
    settings: dict[str, Any]
    folder: Path  # of the scenario
    homes: Path

    @property
    def sellers(self) -> dict[str, Any]:
        return {seller["name"]: seller for seller in self.result["sellers"]}

    @property
    def alone(self) -> float:
        return float(self.result["loss"]["alone"])

    @property
    def gain(self) -> float:
        return float(1 - self.result["loss"]["market"] / self.alone)

    def score(self, metric: str) -> dict[str, float]:
        return dict(self.result["loss"]["scores"][metric])

    def tested(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The predictions for the test file beside the learner's, and that file."""
        test = (self.folder / self.settings["learner"]["data"]).with_name("test.csv")
        with Peer(self.homes / "learner") as learner:
            return pd.DataFrame(learner.predict(test)), pd.read_csv(test)


Figure = Callable[[Run], float]


@dataclass
class Header:
    every_run: Callable[[Run], dict[str, bool]] = lambda _run: {}
    # For each figure: how it is found, and the least and the most that its median may be.
    medians: dict[str, tuple[Figure, float, float]] = field(default_factory=dict)
    mostly: Callable[[Run], bool] | None = None  # in 18 runs of 20
    most_seconds: float = np.inf  # of every run


def median_gain(least: float) -> dict[str, tuple[Figure, float, float]]:
    return {"gain": (lambda run: run.gain, least, 1)}


def caught(seller: dict[str, Any]) -> bool:
    signed = seller["bought"] or seller["sampled"]
    return not signed or (seller["audit"] == "failed" and seller["paid"] == 0)


def irish(run: Run) -> dict[str, bool]:
    sellers = run.sellers
    honest = [seller for name, seller in sellers.items() if name not in ("junk", "turncoat")]
    return {
        "loss alone": run.alone <= 14.85,
        "gain": run.gain >= 0.40,
        "rounds": run.result["rounds"] <= 24,
        "junk and MAL unbought": not any(
            sellers[n]["bought"] or sellers[n]["bonus"] for n in ("junk", "MAL")
        ),
        "turncoat caught": caught(sellers["turncoat"]),
        "price paid": all(s["paid"] >= run.result["price"] for s in honest if s["bought"]),
    }


def beijing(run: Run) -> dict[str, bool]:
    return {
        "gain": run.gain >= 0.45,
        "failed sellers unpaid": run.sellers["Gucheng"]["paid"]
        == run.sellers["Shunyi"]["paid"]
        == 0,
    }


def fashion(run: Run) -> dict[str, bool]:
    sellers, errors = run.sellers, run.score("error")
    shops, xrays = [sellers["shop-a"], sellers["shop-b"]], sellers["xrays"]
    early = [sellers["inflater"], sellers["tailor"]]
    return {
        "shops pass": all(shop["audit"] == "passed" for shop in shops),
        "shops above xrays": all(0 < (shop["rank"] or 0) < (xrays["rank"] or 0) for shop in shops),
        "xrays unbought": not xrays["bought"],
        "liars fail early": all(s["audit"] == "failed" and not s["deal"] for s in early),
        "liars caught": caught(sellers["borrower"]) and caught(sellers["mislabeller"]),
        "error rate": errors["market"] <= 0.8 * errors["alone"],
    }


def wind_live(run: Run) -> dict[str, bool]:
    periods = run.result["live"]["periods"]
    afterwards = [s for period in periods[2:] for s in period["sellers"] if s["name"] == "farm2"]
    return {
        "a forecast at every tick": sum(period["scored"] for period in periods) == 2000,
        "gain": run.gain >= 0.03,
        "farm2 leaves": run.sellers["farm2"]["ticks"] <= 1000,
        "farm2 then earns nothing": all(seller["paid"] == 0 for seller in afterwards),
    }


def daily_means_exposed(run: Run) -> float:
    """What boosted trees recover of a seller's later daily means, given its first 70%."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    name = next(name for name, seller in run.sellers.items() if seller["bought"])
    listing = next(seller for seller in run.settings["seller"] if seller["name"] == name)
    with Peer(run.homes / "learner") as learner:
        export = pd.DataFrame(learner.export()).set_index("time")
    sold = export[next(column for column in export if column.startswith(f"{name}."))]
    true = pd.read_csv(run.folder / listing["data"], index_col="time", parse_dates=True)
    truth = true[listing["columns"][0]].tz_localize(None).reindex(sold.index)
    inputs = [sold.shift(lag) for lag in range(-24, 25)]
    for width in (6, 24, 72):
        inputs += [sold.rolling(width, 1).sum().shift(lead) for lead in (0, -width)]
        inputs.append(sold.abs().rolling(width, 1, center=True).mean())
    x, split = np.column_stack(inputs), int(0.7 * len(sold))
    trees = HistGradientBoostingRegressor(random_state=0).fit(x[:split], truth[:split])
    later = truth[split:].to_frame("true").assign(found=trees.predict(x[split:]))
    days = later.resample("D").mean().dropna()
    return float(1 - np.mean((days["found"] - days["true"]) ** 2) / days["true"].var())


def census_log_loss(run: Run) -> float:
    predicted, test = run.tested()
    labels = test[run.settings["learner"]["label"]]
    chances = sum(predicted[f"probability_{name}"] * (labels == name) for name in labels.unique())
    return float(-np.mean(np.log(chances)))


def wages_squared_error(run: Run) -> float:
    predicted, test = run.tested()
    return float(np.mean((predicted["prediction"] - test[run.settings["learner"]["target"]]) ** 2))


def arrears_lead(run: Run) -> float:
    paid = {name: seller["paid"] for name, seller in run.sellers.items()}
    return float(paid.pop("arrears") - max(paid.values()))


def credit_wide(run: Run) -> dict[str, bool]:
    """The labels' table and the messages in the seller's ledger are what the learner sent."""
    own = run.settings["learner"]
    bank = pd.read_csv(run.folder / own["data"])
    ids = bank[own["id"]].astype(str).tolist()
    with Peer(run.homes / "learner") as learner, Peer(run.homes / "bureau") as seller:
        table = table_of(learner.home, learner.home.deals.all()[0].contract)
        received = b"".join(entry.evidence for entry in seller.home.ledger.entries())
    sent, codes = received + table.SerializeToString(), np.frombuffer(table.codes, np.uint8)
    sides = labels.look_up(table, ids)
    wrong = min(
        np.mean(sides[sides < 2] != (bank[own["label"]] == side)[sides < 2])
        for side in bank[own["label"]].unique()
    )
    return {
        "bought": run.sellers["bureau"]["bought"],
        "no id sent": not any(each.encode() in sent for each in ids[:2_000]),
        # Randomised response at ε shows another side at least once in e^ε + 2.
        "labels noised": wrong > 1 / (np.exp(own["commission"]) + 2)
        and np.sum(codes < 2) > 2 * len(ids),
    }


HEADERS = {
    "wind": Header(
        lambda run: {"loss alone": run.alone <= 0.0204, "gain": run.gain >= 0.075},
        median_gain(0.10),
    ),
    "wind-live": Header(wind_live, most_seconds=60),
    "irish": Header(irish),
    "beijing": Header(beijing, most_seconds=60),
    "fashion": Header(fashion),
    "victoria": Header(
        lambda run: {"loss alone": run.alone <= 0.105},
        mostly=lambda run: run.sellers["weather"]["bought"] and run.gain >= 0.30,
    ),
    "victoria-gate": Header(
        lambda run: {"loss alone": run.alone <= 0.076},
        mostly=lambda run: (
            run.sellers["weather"]["bought"] and run.result["loss"]["market"] <= 0.067
        ),
    ),
    "wind-as-published": Header(lambda run: {"gain": run.gain >= 0.07}),
    "beijing-as-published": Header(lambda run: {"gain": run.gain >= 0.40}),
    "wind-changes": Header(medians=median_gain(0.08) | {"exposed": (daily_means_exposed, -1, 0.5)}),
    "bikes": Header(lambda run: {"loss alone": run.alone <= 7_900}, median_gain(0.12)),
    "census": Header(medians={"test log loss": (census_log_loss, 0, 0.335)}),
    "wages": Header(medians={"test squared error": (wages_squared_error, 0, 0.291)}),
    "credit-wide": Header(credit_wide, median_gain(0.023)),
    "credit": Header(
        medians=median_gain(0.06)
        | {"AUC": (lambda run: run.score("auc")["market"], 0.70, 1)}
        | {"lead of arrears' pay": (arrears_lead, 0.01, np.inf)}
    ),
}


def run_once(scenario: Path, homes: Path) -> Run:
    started = time.monotonic()
    command = [sys.executable, "-m", "peer", "testbed", scenario, "--json", "--keep", homes]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    settings = tomllib.loads(scenario.read_text())
    return Run(result, time.monotonic() - started, settings, scenario.parent, homes)


def unmet(header: Header, run: Run) -> list[str]:
    met, live = header.every_run(run), run.result["live"]
    periods = [period["spent"] for period in live["periods"]] if live else []
    met["budget"] = (
        round(run.result["spent"] - sum(periods), 2) <= run.settings["learner"]["budget"]
    )
    met["period budgets"] = all(spent <= run.settings["live"]["budget"] for spent in periods)
    return [requirement for requirement, holds in met.items() if not holds]


def check(scenario: Path, count: int) -> bool:
    header, runs, passed = HEADERS[scenario.stem], [], 0
    figures: dict[str, list[float]] = {name: [] for name in header.medians}
    for _ in range(count):
        with tempfile.TemporaryDirectory() as homes:
            runs.append(run := run_once(scenario, Path(homes)))
            for name, (figure, *_bounds) in header.medians.items():
                figures[name].append(figure(run))
            misses = unmet(header, run)
        passed += not misses
        if misses:
            print(f"{scenario.stem}: missed {', '.join(misses)}: {json.dumps(run.result)}")
    gains, seconds = [run.gain for run in runs], [run.seconds for run in runs]
    medians = {name: statistics.median(found) for name, found in figures.items()}
    mostly = sum(map(header.mostly, runs)) if header.mostly else count
    print(
        f"{scenario.stem}: {min(passed, mostly)} of {count} runs met the header; gain "
        f"{min(gains):.1%} to {max(gains):.1%}, median {statistics.median(gains):.1%}; "
        + "".join(f"{name} {value:.4g}; " for name, value in medians.items() if name != "gain")
        + f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s",
        flush=True,
    )
    within = all(low <= medians[name] <= high for name, (_, low, high) in header.medians.items())
    within &= max(seconds) < header.most_seconds
    return passed == count and (count < RUNS_FOR_A_MEDIAN or (within and mostly >= 0.9 * count))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(HEADERS))
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_intermixed_args()
    tries = range(2 if options.runs == 1 else 1)
    verdicts = [
        any(check(options.folder / f"{name}.toml", options.runs) for _ in tries)
        for name in options.names
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
