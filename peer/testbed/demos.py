"""The demo's markets, whose data is made on the spot."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from peer.data.export import write_table

_HOURS = 10_000
_COEFFICIENTS = (0.4, -0.3, -0.6, 0.2)
_INTERCEPT, _NOISE_VARIANCE, _SIMILARITY = 0.2, 0.3, 0.5


@dataclass(frozen=True)
class Demo:
    title: str
    story: str
    write: Callable[[Path], Path]  # writes its data into a folder, and returns its scenario


def _write_scenario(path: Path, learner: dict[str, Any], sellers: list[dict[str, Any]]) -> Path:
    # With a bonus, so that pay by Shapley value is seen at work.
    tables = [f"[learner]\n{tomli_w.dumps(learner | {'bonus': 0.5})}"]
    tables += [f"[[seller]]\n{tomli_w.dumps(seller)}" for seller in sellers]
    path.write_text("\n".join(tables))
    return path


def _write_columns(folder: Path) -> Path:
    """The four agents of Pandey, Pinson and Popovski's section IV."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_HOURS, len(_COEFFICIENTS)))
    x[:, 2] = _SIMILARITY * x[:, 1] + np.sqrt(1 - _SIMILARITY**2) * x[:, 2]
    y = _INTERCEPT + x @ _COEFFICIENTS + rng.normal(0, np.sqrt(_NOISE_VARIANCE), _HOURS)
    time = np.datetime64("2025-01-01T00") + np.arange(_HOURS)
    write_table({"time": time, "y": y.round(4), "x1": x[:, 0].round(4)}, folder / "a1.csv")
    for agent in (2, 3, 4):
        table = {"time": time, f"x{agent}": x[:, agent - 1].round(4)}
        write_table(table, folder / f"a{agent}.csv")
    return _write_scenario(
        folder / "columns.toml",
        {"data": "a1.csv", "target": "y", "features": ["x1"], "value": 5000, "budget": 2000},
        [
            {"name": f"a{agent}", "data": f"a{agent}.csv", "columns": [f"x{agent}"], **terms}
            for agent, terms in (
                (2, {"epsilon": 5.0, "cost": 1.0, "leakage": 0.2}),
                (3, {"epsilon": 6.0, "cost": 1.5, "leakage": 0.2}),
                (4, {"epsilon": 4.1, "cost": 0.5, "leakage": 0.2}),
            )
        ],
    )


def _write_rows(folder: Path) -> Path:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    parts = dict(zip(("learner", "north", "south"), np.split(order, [300, 1050]), strict=True))
    parts["liar"], parts["learner"] = parts["north"], parts["learner"][:80]
    for name, rows in parts.items():
        np.savez(folder / f"{name}.npz", X=digits.data[rows], y=digits.target[rows])
    terms = {"classes": list(range(10)), "epsilon": 8.0, "preview_epsilon": 3.0, "cost": 2.0}
    return _write_scenario(
        folder / "rows.toml",
        {"data": "learner.npz", "value": 2000, "budget": 500},
        [
            {"name": "north", "data": "north.npz", **terms},
            {"name": "south", "data": "south.npz", **terms},
            {"name": "liar", "data": "liar.npz", **terms, "behaviour": "tailor"},
        ],
    )


def _borrowers(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """Made-up borrowers. Their risk has more causes than a few hundred rows can tell apart."""
    jobs = "baker clerk cook driver farmer joiner miner nurse porter student teacher trader"
    purposes = "boat car debts farm holiday house repairs shop study wedding"
    categories = {
        "job": jobs.split(),
        "purpose": purposes.split(),
        "district": [f"district {letter}" for letter in "ABCDEFGHIJKLMNOP"],
        "branch": [f"branch {letter}" for letter in "ABCDEFGHIJKL"],
    }
    age, income = rng.integers(18, 80, rows), rng.lognormal(10.3, 0.5, rows).round(-2)
    risk = np.cos(age / 12) - 1.5 * np.log(income / 30_000) - 0.5
    table = {"age": age, "income": np.where(rng.random(rows) < 0.1, np.nan, income)}
    for column, names in categories.items():
        which = rng.integers(len(names), size=rows)
        table[column], risk = np.array(names)[which], risk + 1.8 * np.sin(2 * which)
    return table | {"defaulted": np.where(risk > rng.logistic(size=rows), "yes", "no")}


def _write_table(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for name, rows in (
        ("small-bank", 200),
        ("east-bank", 6_000),
        ("west-bank", 6_000),
        ("applicants", 500),
    ):
        write_table(_borrowers(rng, rows), folder / f"{name}.csv")
    terms = {"label": "defaulted", "epsilon": 4.1, "cost": 0.5}
    return _write_scenario(
        folder / "table.toml",
        {"data": "small-bank.csv", "label": "defaulted", "value": 20_000, "budget": 1_000},
        [{"name": name, "data": f"{name}-bank.csv", **terms} for name in ("east", "west")],
    )


def _write_ids(folder: Path) -> Path:
    rng, count = np.random.default_rng(0), 20_000
    age, calls = rng.integers(18, 80, count), rng.poisson(2, count)
    plan = rng.choice(["prepaid", "monthly", "yearly"], count)
    risk = (50 - age) / 25 + 1.2 * (calls - 3) + 2.5 * (plan == "prepaid") - 0.5
    left = np.where(risk > rng.logistic(size=count), "yes", "no")
    files = {
        "shop": {"age": age, "left": left},
        "helpdesk": {"calls": calls},
        "telco": {"plan": plan},
    }
    ids = np.array([f"C{at:05}" for at in range(count)])
    for name, columns in files.items():
        known = rng.random(count) < 0.85
        table = {key: values[known] for key, values in {"customer": ids, **columns}.items()}
        write_table(table, folder / f"{name}.csv")
    task = {"label": "left", "features": ["age"], "value": 20_000, "budget": 1_000}
    terms = {"id": "customer", "epsilon": 4.1, "cost": 0.5}
    return _write_scenario(
        folder / "ids.toml",
        {"data": "shop.csv", "id": "customer", **task},
        [
            {"name": name, "data": f"{name}.csv", "columns": list(files[name]), **terms}
            for name in ("helpdesk", "telco")
        ],
    )


DEMOS = {
    "columns": Demo(
        "A market for columns",
        "The learner, a1, predicts y = 0.2 + 0.4 x1 − 0.3 x2 − 0.6 x3 + 0.2 x4 + noise, but holds "
        "only x1. Sellers a2, a3 and a4 each hold one other column, and each has a secret cost of "
        "giving up privacy. Every peer is a process of its own, and no true value leaves one.",
        _write_columns,
    ),
    "rows": Demo(
        "A market for rows",
        "A learner has 80 labelled images of digits. North and south hold about 750 "
        "each, and sell only noised sums of them. A third seller bends its answers to flatter "
        "each query.",
        _write_rows,
    ),
    "table": Demo(
        "A market for a table",
        "A small bank has 200 made-up borrowers, with numbers, text and gaps, and wants to predict "
        "who will default. East and west have 6,000 each. Nobody prepares anything, and the "
        "sellers sell only noised counts.",
        _write_table,
    ),
    "ids": Demo(
        "A market for columns by id",
        "A shop wants to predict which of its made-up customers will leave. A helpdesk and a telco "
        "each know something of most of them. No id leaves the shop, and each seller's noise "
        "covers who its customers are.",
        _write_ids,
    ),
}
