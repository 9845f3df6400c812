"""Real peers of the last release trade with this checkout's, each as the seller and the learner.

Usage: python scripts/check_releases.py [COMMIT]

Every step is a command, under each side's own defaults. This checkout then opens the earlier
learner's home, whose models must predict as they did.
"""

import csv
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

LAST_RELEASE = "6b6649b"
CHECKOUT = Path(__file__).resolve().parents[1]
# For each kind of listing: what the seller publishes, and what the learner buys.
TRADES = {
    "series": ("a3.csv --columns x3", "a1.csv --target y --features x1"),
    "table": ("east-bank.csv --label defaulted", "small-bank.csv --label defaulted"),
    "embedding": ("north.npz --classes 0,1,2,3,4,5,6,7,8,9", "learner.npz"),
    "keyed": (
        "helpdesk.csv --id customer --columns calls",
        "shop.csv --id customer --label left --features age",
    ),
}


class Side:
    def __init__(self, code: Path, home: Path) -> None:
        self.home = home
        self.options = {"cwd": home.parent, "env": os.environ | {"PYTHONPATH": str(code)}}

    def line(self, words: str) -> list[str]:
        return [sys.executable, "-m", "peer", "--home", str(self.home), *words.split()]

    def __call__(self, words: str) -> str:
        done = subprocess.run(self.line(words), capture_output=True, text=True, **self.options)
        require(not done.returncode, f"{self.home.name}: peer {words}: {done.stderr}")
        return done.stdout

    def serve(self, stack: ExitStack) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **self.options}
        stack.callback(stack.enter_context(subprocess.Popen(self.line("serve"), **quiet)).kill)
        deadline = time.monotonic() + 60
        while subprocess.run(self.line("health"), **quiet).returncode:
            require(time.monotonic() < deadline, f"{self.home.name} does not serve")

    def amounts(self) -> dict[str, tuple[str, float]]:
        deals = json.loads(self("ledger --json"))
        return {d["deal"]: (d["state"], d["amount"]) for d in deals if d["state"] != "lapsed"}

    def predictions(self, purchase: str) -> np.ndarray:
        rows = list(csv.DictReader(io.StringIO(self(f"predict --purchase {purchase}"))))
        names = [name for name in rows[0] if name.startswith(("forecast", "probability"))]
        return np.array([[float(row[name] or "nan") for name in names] for row in rows])


def require(fact: object, otherwise: object) -> None:
    if not fact:
        raise SystemExit(f"FAILED: {otherwise}")


def introduce(seller: Side, learner: Side) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    seller(f"init --name seller --address 127.0.0.1:{port}")
    learner("init --name learner")
    for one, other in ((seller, learner), (learner, seller)):
        one("card -o own.card")
        other("trust own.card")


def pass_over(seller: Side, learner: Side) -> None:
    """The earlier learner must take none of the newer listings for one that it can read."""
    introduce(seller, learner)
    rows = np.random.default_rng(0).integers(9, size=(2_000, 2)).tolist()
    with ExitStack() as stack:
        seller.serve(stack)
        for at, terms in enumerate(("--score-for y", "--commissions 1", "--release changes")):
            lines = (f"{at}-{number},{x},{y}\n" for number, (x, y) in enumerate(rows))
            (seller.home.parent / f"{at}.csv").write_text("id,x,y\n" + "".join(lines))
            seller(f"publish {at}.csv --id id --columns x --epsilon 8 --price 1 --yes {terms}")
        asking = learner.line("survey 0.csv --id id --target y")
        done = subprocess.run(asking, capture_output=True, text=True, **learner.options)
    require(done.returncode and "does not know; upgrade" in " ".join(done.stderr.split()), done)
    print("It passes over scores and changes")


def trade(seller: Side, learner: Side) -> list[str]:
    introduce(seller, learner)
    purchases = []
    with ExitStack() as stack:
        seller.serve(stack)
        for name, (listing, task) in TRADES.items():
            seller(f"publish {listing} --name {name} --epsilon 8 --cost 0.1 --yes")
            terms = f"--value 20000 --budget 900 --bonus 0.5 --must-buy seller/{name} --json"
            result = json.loads(learner(f"buy {task} {terms}"))
            gain = 1 - result["loss"]["market"] / result["loss"]["alone"]
            print(f"  {name}: {gain:.0%} of the loss, for {result['spent']:.2f}", flush=True)
            require(gain > 0.05 and any(s["bought"] for s in result["sellers"]), result["sellers"])
            purchases.append(result["purchase"])
            learner("receipt -o receipt.json")
            seller("verify receipt.json")
        deal = list(seller.amounts())[-1]
        seller(f"paid {deal} --reference 1")
        learner("settle")
    require(seller.amounts() == learner.amounts(), "the ledgers differ")
    return purchases


def main() -> None:
    commit = sys.argv[1] if len(sys.argv) > 1 else LAST_RELEASE
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "archive", commit, "peer"], cwd=CHECKOUT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tree:
            tree.extractall(earlier := folder / "earlier", filter="data")
        Side(CHECKOUT, folder / "none")("demo --files .")
        print(f"A seller of {commit}")
        trade(Side(earlier, folder / "old-seller"), Side(CHECKOUT, folder / "new-learner"))
        print(f"A learner of {commit}")
        learner = Side(earlier, folder / "old-learner")
        purchases = trade(Side(CHECKOUT, folder / "new-seller"), learner)
        pass_over(Side(CHECKOUT, folder / "scorer"), Side(earlier, folder / "old-surveyor"))
        before = [learner.predictions(purchase) for purchase in purchases]
        learner(f"audit -o pack.zip --purchase {purchases[0]}")
        upgraded = Side(CHECKOUT, learner.home)
        for purchase, was in zip(purchases, before, strict=True):
            now = upgraded.predictions(purchase)
            require(np.allclose(now, was, equal_nan=True), f"{purchase} predicts otherwise")
        audit = subprocess.run(
            upgraded.line("audit pack.zip a1.csv --json"), capture_output=True, **upgraded.options
        )
        require(all(found["holds"] for found in json.loads(audit.stdout)), audit.stdout)
        print("Its home predicts as before, and its audit accuses nobody")


if __name__ == "__main__":
    main()
