"""Boosted trees. scikit-learn grows them, and they are kept and evaluated as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats

MOST_ROUNDS = 300
_LEAVES = 16  # one bit each
_ALL = np.uint16(2**_LEAVES - 1)
_RATE = 0.1
# Growing stops once so many rounds have taken less than this off the watched rows' loss.
_PATIENCE, _LEAST_PROGRESS = 12, 1e-4
_INPUT_SHARE, _FEWEST_INPUTS = 0.5, 4  # that each split may choose from
_ROWS_AT_ONCE = 2048
_ROWS_TO_RANK = 2_000  # with fewer, an order of categories by their targets is fitted to noise


@archived("Forest")
@dataclass(frozen=True)
class Forest:
    """Each split that a row fails rules out the leaves on its left. The first that is left is its.

    So a row's leaf in every tree comes from one look-up for each input, with no walk.
    """

    start: Floats  # [output]
    leaves: Floats  # [round, output, leaf]
    # For each split:
    tree: NDArray[np.int32]
    column: NDArray[np.int32]
    threshold: Floats  # a value up to this goes left
    missing_left: NDArray[np.bool_]
    left: NDArray[np.uint16]  # the leaves on that side

    @classmethod
    def grow(
        cls,
        x: Floats,
        y: NDArray[Any],
        loss: str,
        rounds: int,
        watched: tuple[Floats, NDArray[Any]] | None = None,
    ) -> Self:
        """Stop early once the `watched` rows no longer gain. `loss` is scikit-learn's name."""
        from sklearn import ensemble

        classifies = loss == "log_loss"
        family = "HistGradientBoosting" + ("Classifier" if classifies else "Regressor")
        booster = getattr(ensemble, family)(
            loss=loss,
            max_iter=rounds,
            learning_rate=_RATE,
            max_leaf_nodes=_LEAVES,
            min_samples_leaf=int(np.clip(len(y) // 20, 2, 40)),
            l2_regularization=1.0 if classifies else 0.0,
            max_bins=127,
            max_features=float(np.clip(_FEWEST_INPUTS / x.shape[1], _INPUT_SHARE, 1)),
            early_stopping=watched is not None,
            n_iter_no_change=_PATIENCE,
            tol=_LEAST_PROGRESS,
            random_state=0,
        )
        empty = np.isnan(x).all(axis=0)  # scikit-learn cannot bin such a column
        watch = {"X_val": np.where(empty, 0, watched[0]), "y_val": watched[1]} if watched else {}
        # Its threads spin against each other on tables this small.
        with _threads().limit(limits=1, user_api="openmp"):
            booster.fit(np.where(empty, 0, x), y, **watch)
        trees = [tree.nodes for each in booster._predictors for tree in each]
        leaves, splits = np.zeros((len(trees), _LEAVES)), []
        for number, nodes in enumerate(trees):
            # Nodes are listed depth first, so a subtree's leaves are consecutive.
            is_leaf = nodes["is_leaf"].astype(bool)
            before = np.cumsum(is_leaf) - is_leaf
            leaves[number, : is_leaf.sum()] = nodes["value"][is_leaf]
            inner = nodes[~is_leaf]
            splits.append((inner, (1 << before[inner["right"]]) - (1 << before[inner["left"]])))
        inner, left = map(np.concatenate, zip(*splits, strict=True))
        start = booster._baseline_prediction.ravel().astype(np.float64)
        return cls(
            start,
            leaves.reshape(-1, len(start), _LEAVES),
            np.repeat(np.arange(len(trees), dtype=np.int32), [len(nodes) for nodes, _ in splits]),
            inner["feature_idx"].astype(np.int32),
            inner["num_threshold"].copy(),
            inner["missing_go_to_left"].astype(bool),
            left.astype(np.uint16),
        )

    @classmethod
    def grow_ranked(
        cls,
        x: Floats,
        y: NDArray[Any],
        loss: str,
        rounds: int,
        watched: tuple[Floats, NDArray[Any]] | None,
        origins: NDArray[np.intp],
    ) -> Self:
        """As `grow`, where inputs with the same of the rising `origins` are one-hot categories.

        Trees grow several times as fast on one input, the categories' rank by mean target.
        """
        _, starts, origins, sizes = np.unique_all(origins)
        is_flag = sizes[origins] > 1
        if len(y) < _ROWS_TO_RANK or not is_flag.any():
            return cls.grow(x, y, loss, rounds, watched)
        means = np.where(is_flag, (y @ x + y.mean()) / (np.abs(x).sum(axis=0) + 1), 0)
        ranks = 1 + np.argsort(np.lexsort((means, origins))) - starts[origins]

        def ranked(x: Floats) -> Floats:
            return np.add.reduceat(x * ranks, starts, axis=1)

        watched = (ranked(watched[0]), watched[1]) if watched else None
        grown = cls.grow(ranked(x), y, loss, rounds, watched)
        # A row fails a split on the rank if it is of any category above it: one split for each.
        fails = ~is_flag | (ranks > grown.threshold[:, None])
        split, column = np.nonzero((grown.column[:, None] == origins) & fails)
        return replace(
            grown,
            tree=grown.tree[split],
            column=column.astype(np.int32),
            threshold=np.where(is_flag[column], 0.5, grown.threshold[split]),
            missing_left=grown.missing_left[split],
            left=grown.left[split],
        )

    @classmethod
    def mean(cls, forests: Sequence["Forest"]) -> Self:
        """One forest that predicts the mean of these."""
        before = np.cumsum([0, *(each.leaves.size // _LEAVES for each in forests)])
        trees = [each.tree + np.int32(at) for each, at in zip(forests, before, strict=False)]
        return cls(
            np.mean([each.start for each in forests], axis=0),
            np.concatenate([each.leaves for each in forests]) / len(forests),
            np.concatenate(trees),
            *(np.concatenate([getattr(f, key.name) for f in forests]) for key in fields(cls)[3:]),
        )

    def first(self, rounds: int) -> "Forest":
        kept = self.tree < rounds * len(self.start)
        splits = {field.name: getattr(self, field.name)[kept] for field in fields(self)[2:]}
        return Forest(self.start, self.leaves[:rounds], **splits)

    def predict(self, x: Floats) -> Floats:
        """Raw scores [row, output]."""
        parts = np.array_split(x, 1 + len(x) // _ROWS_AT_ONCE)
        return np.asarray(self.start + np.vstack([self.steps(part).sum(axis=1) for part in parts]))

    def steps(self, x: Floats) -> Floats:
        """What each round adds [row, round, output]."""
        rounds, outputs, _ = self.leaves.shape
        open_leaves = np.full((len(x), rounds * outputs), _ALL)
        for column, cuts, masks in self._tables:
            open_leaves &= masks.take(cuts.searchsorted(x[:, column]), axis=0)
        first = np.bitwise_count(~open_leaves & (open_leaves - np.uint16(1)))
        places = first + np.arange(0, self.leaves.size, _LEAVES)
        return np.asarray(self.leaves.take(places)).reshape(len(x), rounds, outputs)

    @cached_property
    def _tables(self) -> list[tuple[int, Floats, NDArray[np.uint16]]]:
        """For each input, the leaves [interval, tree] that stay open. NaN sorts past infinity."""
        tables = []
        for column in np.unique(self.column).tolist():
            here = self.column == column
            cuts = np.unique(np.append(self.threshold[here], np.inf))
            masks = np.full((len(cuts) + 1, self.leaves.size // _LEAVES), _ALL)
            beyond = np.searchsorted(cuts, self.threshold[here]) + 1
            np.bitwise_and.at(masks, (beyond, self.tree[here]), ~self.left[here])
            masks = np.bitwise_and.accumulate(masks, axis=0)
            masks[-1], right = _ALL, here & ~self.missing_left
            np.bitwise_and.at(masks[-1], self.tree[right], ~self.left[right])
            tables.append((column, cuts, masks))
        return tables


@cache
def _threads() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
