"""Choosing a model within a family, by validation on the rows that it is given and no others.

A family is "linear", "trees", "auto", or the text of a user's estimator. `auto` is a linear model,
with trees where they validate better. No choice depends on chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from peer.base.types import Floats
from peer.models.linear import Indices, Logistic, Mask, choose_penalty
from peer.models.model import Design, Model, Recipe, class_probabilities
from peer.models.objectives import Objective, Targets
from peer.models.quantiles import ErrorQuantiles
from peer.models.trees import MOST_ROUNDS

FAMILIES = ("auto", "linear", "trees")

_LINEAR_FOLDS = 5
_FOLDS = 3
_TURNS = 4  # each fold of a series has so many stretches, so that no season is wholly unseen
# `auto` tries trees from this many rows, and this many for each input and class.
_ROWS_FOR_TREES = 100
_ROWS_PER_INPUT = 2
_MOST_VALIDATED_ROWS = 2**14  # in a fold
_MOST_SPREAD_ROWS = 2**15
_TRENDING_SHARE = 0.2  # of the latest quarter of a column, outside the range of the rest


@dataclass(frozen=True)
class Tuned:
    recipe: Recipe
    unseen: Floats  # [row, output]: each row as predicted from the other folds, with no quantiles


def fit(
    family: str, objective: Objective, x: Floats, y: Targets, design: Design | None = None
) -> Model:
    return tune(family, objective, x, y, design).recipe.fit(x, y)


def tune(
    family: str, objective: Objective, x: Floats, y: Targets, design: Design | None = None
) -> Tuned:
    """It takes at least two rows. The recipe can be fitted to these rows, or to more."""
    recipe = Recipe(objective, design or Design())
    parts = folds(y, _FOLDS, recipe.design, _TURNS)
    if family not in FAMILIES and x.shape[1]:
        found = _validated(replace(recipe, estimator=family), x, y, parts)
    elif family == "trees" and x.shape[1]:
        found = _with_trees(recipe, x, y, parts)
    else:
        found = _logistic(recipe, x, y) if objective.classes else _ridge(recipe, x, y, parts)
        needed = _ROWS_PER_INPUT * x.shape[1] * max(objective.classes - 1, 1)
        if family == "auto" and x.shape[1] and len(y) >= max(_ROWS_FOR_TREES, needed):
            if objective.classes:
                trees = _with_trees(recipe, x, y, parts)
                both = replace(found.recipe, rounds=trees.recipe.rounds)
                found = _best(y, found, Tuned(both, (found.unseen + trees.unseen) / 2), trees)
            else:
                trending = _trending(x, y, recipe.design) if recipe.design.ordered else None
                correcting = replace(found.recipe, trending=trending)
                found = _best(y, found, _with_trees(correcting, x, y, parts))
    if recipe.design.anchor is not None:
        found = _best(y, Tuned(recipe, _plain(recipe.fit(x, y), x)), found)
    return with_spread(found, x, y)


def with_spread(tuned: Tuned, x: Floats, y: Targets) -> Tuned:
    """Learn the errors' quantiles, where the objective needs them."""
    objective = tuned.recipe.objective
    if objective.classes or (objective.is_quadratic and not objective.quantiles):
        return tuned
    latest, design = slice(-_MOST_SPREAD_ROWS, None), tuned.recipe.design
    spread = ErrorQuantiles.fit(
        x[latest], tuned.unseen[latest, 0], y[latest], objective, design.band, design.volatility
    )
    return replace(tuned, recipe=replace(tuned.recipe, spread=spread))


def folds(y: Targets, count: int, design: Design, turns: int = 1) -> list[Indices]:
    """Stretches of a series, since neighbours would leak. Persons are dealt out by target."""
    if design.ordered:
        count = min(count, len(y))
        stretches = np.array_split(np.arange(len(y)), count * turns)
        return [np.concatenate(stretches[start::count]) for start in range(count)]
    persons, means = by_person(y, design.persons)
    order = np.random.default_rng(0).permutation(len(means))
    turn = np.argsort(order[np.argsort(means[order], kind="stable")])[persons] % count
    return [np.flatnonzero(turn == start) for start in range(min(count, len(means)))]


def by_person(y: Targets, persons: Indices | None) -> tuple[Indices, Floats]:
    """Each row's person, numbered from 0 in the same order, and each person's mean target."""
    persons = np.arange(len(y)) if persons is None else np.unique(persons, return_inverse=True)[1]
    return persons, np.bincount(persons, y) / np.bincount(persons)


def choice_loss(objective: Objective, y: Targets, outputs: Floats) -> float:
    return float(objective.smooth.losses(y, outputs).mean())


def _trending(x: Floats, y: Targets, design: Design) -> Mask:
    """Which of [inputs, target] keep leaving their range.

    Trees would take such a column for a clock. That validates well between the rows that they have
    seen, and then holds the last correction for ever.
    """
    shares = []
    for columns in (x, y[:, None]):
        early, late = np.split(columns, [len(y) * 3 // 4])
        shares.append(
            ((late < np.fmin.reduce(early)) | (late > np.fmax.reduce(early))).mean(axis=0)
        )
    trending = np.concatenate(shares) > _TRENDING_SHARE
    if design.volatility is not None:  # it moves so slowly that it is a clock too
        trending[design.volatility] = True
    return trending


def _best(y: Targets, *candidates: Tuned) -> Tuned:
    return min(candidates, key=lambda each: choice_loss(each.recipe.objective, y, each.unseen))


def _plain(model: Model, x: Floats) -> Floats:
    return model.predict(x) if model.objective.classes else model.point(x)[:, None]


def _validated(recipe: Recipe, x: Floats, y: Targets, parts: Sequence[Indices]) -> Tuned:
    models = [recipe.fit(np.delete(x, rows, axis=0), np.delete(y, rows)) for rows in parts]
    return _gathered(recipe, models, x, parts)


def _gathered(
    recipe: Recipe, models: Sequence[Model], x: Floats, parts: Sequence[Indices]
) -> Tuned:
    unseen = np.empty((len(x), max(recipe.objective.classes, 1)))
    for model, rows in zip(models, parts, strict=True):
        unseen[rows] = _plain(model, x[rows])
    return Tuned(recipe, unseen)


def _ridge(recipe: Recipe, x: Floats, y: Targets, parts: Sequence[Indices]) -> Tuned:
    design = recipe.design
    tiers = np.zeros(x.shape[1], np.intp) if design.tiers is None else design.tiers
    left = y if design.anchor is None else y - x[:, design.anchor]
    penalty = choose_penalty(x, left, tiers, folds(y, _LINEAR_FOLDS, design))
    if design.volatility is not None:
        penalty[design.volatility] = np.inf
    return _validated(replace(recipe, penalty=penalty), x, y, parts)


def _logistic(recipe: Recipe, x: Floats, y: Targets) -> Tuned:
    """Weaken the penalty until two steps in a row have made it worse."""
    classes, labels = recipe.objective.classes, y.astype(np.intp)
    parts = folds(y, _LINEAR_FOLDS, recipe.design)
    paths = [
        Logistic.path(np.delete(x, rows, axis=0), np.delete(labels, rows), classes)
        for rows in parts
    ]
    blank = recipe.fit(x, y)
    tried: list[Tuned] = []
    for fits in zip(*paths, strict=True):
        models = [replace(blank, logistic=logistic) for _, logistic in fits]
        tried.append(_gathered(replace(recipe, strength=fits[0][0]), models, x, parts))
        if all(_best(y, *tried) is not each for each in tried[-2:]):
            break
    return _best(y, *tried)


def _with_trees(recipe: Recipe, x: Floats, y: Targets, parts: Sequence[Indices]) -> Tuned:
    """Add the number of rounds that is best, with each fold counting alike."""
    models, curves = [], np.zeros((len(parts), MOST_ROUNDS))
    for rows, curve in zip(parts, curves, strict=True):
        some = rows[:: 1 + len(rows) // _MOST_VALIDATED_ROWS]
        rest = np.delete(x, rows, axis=0), np.delete(y, rows)
        models.append(replace(recipe, rounds=MOST_ROUNDS).fit(*rest, (x[some], y[some])))
        del rest
        losses = _by_round(models[-1], x[some], y[some])
        curve += np.log(np.pad(losses, (0, MOST_ROUNDS - len(losses)), "edge") + 1e-300)
    rounds = int(curves.sum(axis=0).argmin()) + 1
    for place, model in enumerate(models):
        if model.forest:
            models[place] = replace(model, forest=model.forest.first(rounds))
    return _gathered(replace(recipe, rounds=rounds), models, x, parts)


def _by_round(model: Model, x: Floats, y: Targets) -> list[float]:
    if not model.forest:
        return [0.0]
    if model.present is None:
        linear = model.linear(x)
        stages = model.forest.steps(model.tree_inputs(x, linear))
        np.cumsum(stages, axis=1, out=stages)
        stages += (linear[:, None] + model.forest.start)[:, None]
        return [choice_loss(model.objective, y, stage) for stage in stages.swapaxes(0, 1)]
    known = np.isin(y, model.present)
    if not known.any():
        return [0.0]
    stages = model.forest.start + model.forest.steps(x[known]).cumsum(axis=1)
    labels = np.searchsorted(model.present, y[known])
    return [
        choice_loss(model.objective, labels, class_probabilities(s)) for s in stages.swapaxes(0, 1)
    ]
