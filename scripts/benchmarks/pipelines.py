"""A table in a buyer's pipeline, beside LightGBM: a purchase with many own rows, and one raw row.

All figures are processor time in one process. LightGBM has one thread, at which it spends least.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from peer import Peer
from scripts.benchmarks.actors.orders import wait_for
from scripts.benchmarks.harness import introduce, port_of, serving
from scripts.benchmarks.table import Row, alternating, duration, figure

OWN_ROWS, SOLD_ROWS, FEW_ROWS = 20_000, 6_000, 2_000
SELLERS = 3
NUMBERS = [f"amount_{letter}" for letter in "abcdef"]
TEXTS = [f"kind_{letter}" for letter in "abcdef"]
TERMS = {"label": "default", "value": 1e6, "budget": 1e5}
_CALLS = 20


def applicants(count: int, seed: int) -> pd.DataFrame:
    """Numbers with gaps, and text of 3 to 28 categories. Only a keyed seller shows `debt`."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(len(NUMBERS), count))
    kinds = [rng.integers(3 + 5 * at, size=count) for at in range(len(TEXTS))]
    debt = rng.normal(size=count)
    signal = debt + np.sin(2 * numbers[0]) + numbers[1] * numbers[2] + numbers[3]
    signal += sum(np.cos(3 * kind) for kind in kinds) / 2
    numbers[rng.random(numbers.shape) < 0.03] = np.nan
    return pd.DataFrame(
        {
            "id": [f"C{seed}-{at}" for at in range(count)],
            **dict(zip(NUMBERS, (100 * np.exp(numbers)).round(), strict=True)),
            **{
                name: np.char.add("type ", k.astype(str))
                for name, k in zip(TEXTS, kinds, strict=True)
            },
            "debt": debt.round(3),
            "default": np.where(signal - 1 > rng.logistic(size=count), "yes", "no"),
        }
    )


def lightgbm() -> Pipeline:
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer((codes, TEXTS), ("passthrough", NUMBERS))
    return make_pipeline(columns, LGBMClassifier(verbose=-1, n_jobs=1))


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    start = time.process_time()
    for _ in range(calls):
        work()
    return (time.process_time() - start) / calls


def beside(work: str, found: float, peer: str, bar: float, most: int) -> Row:
    result, target = f"{figure(found / bar)}× as long", f"within {most}×"
    return Row(
        work, duration(found), f"{peer}: {duration(bar)}", result, target, found <= most * bar
    )


def one_row(learner: Peer, bought: str, own: pd.DataFrame) -> Iterator[Row]:
    pipeline, row = lightgbm().fit(own, own["default"]), own[:1].drop(columns="default")
    model, features = learner.model(), learner.features()
    for name, call in (("model()", model.predict_proba), ("features()", features.transform)):
        ours, theirs = alternating(
            lambda call=call: seconds(lambda: call(row), _CALLS),
            lambda: seconds(lambda: pipeline.predict_proba(row), _CALLS),
        )
        work = f"One raw row through `Peer.{name}`, having bought {bought}"
        yield beside(work, ours, "a LightGBM pipeline", theirs, 2)


def written(frame: pd.DataFrame, path: Path) -> Path:
    frame.to_csv(path, index=False)
    return path


def buying_rows(folder: Path) -> Iterator[Row]:
    learner, sellers = introduce(folder, SELLERS)
    columns = [*NUMBERS, *TEXTS, "default"]
    path = written(applicants(OWN_ROWS, 0)[columns], folder / "own.csv")
    names = [f"seller{at}" for at in range(SELLERS)]

    def buy() -> None:
        # So many own rows are enough, and nothing would be bought unless it had to be.
        result = learner.buy(data=path, must_buy=names, **TERMS)
        assert all(seller.bought for seller in result.sellers)

    def validate() -> None:
        own = pd.read_csv(path)
        cross_val_score(lightgbm(), own, own["default"], cv=5, scoring="neg_log_loss")

    with ExitStack() as stack:
        for seed, seller in enumerate(sellers, 1):
            sold = written(applicants(SOLD_ROWS, seed)[columns], folder / f"{seed}.csv")
            seller.publish(data=sold, name="rows", label="default", epsilon=4.1, cost=0.01)
            stack.enter_context(serving(seller))
            wait_for(port_of(seller))
        work = f"Buying rows from {SELLERS} sellers, with {OWN_ROWS:,} of one's own"
        # A second purchase would find everything held, so there is only one.
        yield beside(work, seconds(buy), "5 folds of LightGBM", seconds(validate, 3), 8)
    yield from one_row(learner, "rows", pd.read_csv(path))


def buying_by_id(folder: Path) -> Iterator[Row]:
    learner, (seller,) = introduce(folder, 1)
    everyone = applicants(SOLD_ROWS, 0)
    sold = written(everyone, folder / "sold.csv")
    seller.publish(data=sold, name="debt", id="id", columns=["debt"], epsilon=4.1, cost=0.01)
    own = everyone[:FEW_ROWS].drop(columns="debt")
    with serving(seller):
        wait_for(port_of(seller))
        path = written(own, folder / "own.csv")
        result = learner.buy(data=path, id="id", features=[*NUMBERS, *TEXTS], **TERMS)
    assert result.sellers[0].bought
    yield from one_row(learner, "columns by id", own)


def rows(folder: Path) -> Iterator[Row]:
    yield from buying_rows(folder / "rows")
    yield from buying_by_id(folder / "keyed")
