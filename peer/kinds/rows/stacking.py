"""The learner's own model, mixed with one linear score from its rows and the bought moments.

The own rows give such a score too, so the model alone is a mix as well, and no seller is paid for
what mixing brings by itself.

Few rows cannot tell which ridge, temperature or trust in bought rows is best, so none is picked:
each fit is weighted by how likely it makes the left-out labels. Only the rows that the caller names
have a say, which lets the others score the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from peer.base.archive import archived
from peer.base.types import Floats
from peer.kinds.rows.linear import Fit, Linear, OwnRows, SourceMoments, fits
from peer.models import tuning
from peer.models.model import Design, Model
from peer.models.objectives import Objective
from peer.models.quantiles import ErrorQuantiles

Rows = NDArray[np.intp]
Sources = tuple[str, ...]

_RIDGES = (1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 300.0, 1e5)
_SHARPNESSES = 2.0 ** np.arange(-6, 6.5, 0.5)  # the inverses of temperatures
_WARY_TRUST, _WHOLE_TRUST = 0.1, 1e6
# Logarithms of the odds that are assumed before any label is seen.
_RIDGE_ODDS = -0.3 * np.log10(_RIDGES) ** 2
_SHARPNESS_ODDS = -0.25 * np.log(_SHARPNESSES) ** 2
_WARY_ODDS = _ALONE_ODDS = -1.5
_DROPPING_ODDS = -2.5
_MOST_VOTERS = 4_000  # rows that weigh the fits. Each has a loss for every ridge and sharpness
_UNSEEN_ROWS = 0.25
_WIDEST_ODDS = 80  # any wider, and exp would crawl through subnormal numbers
_FOLDS, _FOLDS_OF_MANY, _MANY_ROWS = 10, 4, 5_000
AMPLE_ROWS = 10_000  # so many tune a model as well as more would
_SHAPING_ROWS = 400
_WEIGHTS = np.linspace(0, 1, 11)


class _Path(NamedTuple):
    fits: list[Fit]
    losses: Floats  # by ridge, sharpness and voter


class LinearScores:
    """The fits of any set of `samples`, each made once."""

    def __init__(self, own: OwnRows, samples: Mapping[str, SourceMoments]) -> None:
        self._own, self._samples, self.sellers = own, samples, tuple(samples)
        self._paths: dict[tuple[Sources, float], _Path] = {}
        self._voters = np.random.default_rng(0).permutation(own.judges)[:_MOST_VOTERS]
        self._sharpnesses = _SHARPNESSES if own.classes else np.ones(1)
        self._priors, self._left_out_priors = np.zeros(1), np.zeros((len(own.y), 1))
        if own.classes:
            self._priors = np.log(own.counts + 1)
            self._left_out_priors = np.log(own.counts + 1 - np.eye(len(own.counts))[own.y])

    def trusted(self, members: Sources, rows: Rows) -> Sources:
        """The members less those that clearly do harm."""

        def evidence(some: Sources) -> float:
            return float(logsumexp(self._odds(self._path(some, 1.0), rows)))

        for seller in members:
            rest = tuple(name for name in members if name != seller)
            if rest and evidence(rest) + _DROPPING_ODDS > evidence(members):
                members = rest
        return members

    def blend(self, members: Sources, rows: Rows) -> Fit:
        """For classes, its outputs are log-odds."""
        choices: list[tuple[Sources, float, float]] = [((), 1.0, _ALONE_ODDS)]
        if members:
            choices += [(members, 1.0, 0.0), (members, _WARY_TRUST, _WARY_ODDS)]
        paths = [self._path(used, trust) for used, trust, _ in choices]
        odds = [self._odds(p, rows) + choice[2] for p, choice in zip(paths, choices, strict=True)]
        shares = (softmax(odds) @ self._sharpnesses).ravel()
        parts = [fit for path in paths for fit in path.fits]
        weighted = [pair for pair in zip(shares, parts, strict=True) if pair[0] > 1e-9]
        weights = sum(share * fit.model.weights for share, fit in weighted)
        intercepts = sum(share * fit.model.intercepts for share, fit in weighted)
        left_out = sum(share * fit.left_out for share, fit in weighted)
        return Fit(
            Linear(np.asarray(weights), intercepts + self._priors), left_out + self._left_out_priors
        )

    def bought_only(self, member: str) -> Linear:
        """One seller's score. The own labels choose only its ridge."""
        path = self._path((member,), _WHOLE_TRUST)
        return path.fits[int(self._odds(path, self._own.judges).max(axis=1).argmax())].model

    def _odds(self, path: _Path, rows: Rows) -> Floats:
        votes = np.isin(self._voters, rows)
        odds = _RIDGE_ODDS[:, None] + (_SHARPNESS_ODDS if self._own.classes else 0)
        return np.asarray(odds + _likelihood(self._own, path.losses @ votes, int(votes.sum())))

    def _path(self, members: Sources, trust: float) -> _Path:
        if (members, trust) not in self._paths:
            own, voters = self._own, self._voters
            found = fits(own, [self._samples[name] for name in members], trust, _RIDGES)
            priors = np.asfortranarray(self._left_out_priors[voters])  # for quick sums over classes
            losses = [
                [row_losses(own, s * scores + priors, voters) for s in self._sharpnesses]
                for scores in (np.asfortranarray(fit.left_out[voters]) for fit in found)
            ]
            self._paths[members, trust] = _Path(found, np.array(losses))
        return self._paths[members, trust]


def row_losses(own: OwnRows, scores: Floats, rows: Rows) -> Floats:
    """The log loss or squared error of each of these rows, from its scores."""
    y = own.y[rows]
    if not own.classes:
        return np.asarray((scores[:, 0] - y) ** 2)
    return np.asarray(-np.log(chances(scores, len(own.y))[np.arange(len(y)), y]))


def _likelihood(own: OwnRows, totals: Floats, rows: int) -> Floats:
    """The logarithm, from sums of losses over so many rows. Errors are taken as Gaussian."""
    whole = -totals if own.classes else -rows / 2 * np.log(totals + 1e-300)
    return whole / own.design_effect


def chances(log_odds: Floats, rows: float) -> Floats:
    """Probabilities, none nearer to 0 than so many rows can vouch for."""
    odds = np.exp(np.maximum(log_odds - log_odds.max(axis=1, keepdims=True), -_WIDEST_ODDS))
    doubt = _UNSEEN_ROWS / rows
    return np.asarray(
        odds * ((1 - doubt) / odds.sum(axis=1, keepdims=True)) + doubt / odds.shape[1]
    )


class RowInputs(NamedTuple):
    features: Floats  # what the own model reads
    rows: Floats  # in the space of the linear score


@archived("Stack")
@dataclass(frozen=True)
class Stack:
    """Classes are mixed in log-odds. Quantiles are the own model's `spread` about the mix."""

    linear: Linear
    own: Model | None = None  # release 1 stored the linear score alone
    weight: float = 1  # of the linear score
    narrowing: float = 1  # of the own model's quantiles
    rows: float = np.inf  # that it was fitted to

    def outputs(self, inputs: RowInputs) -> Floats:
        """As `Objective` lays them out."""
        score = self.linear.outputs(inputs.rows)
        own = _score(self.own, inputs.features) if self.own else score
        return self.mixed(own, score, inputs.features)

    def mixed(self, own: Floats, score: Floats, features: Floats) -> Floats:
        mix = own + self.weight * (score - own)
        if self.own.objective.classes if self.own else score.shape[1] > 1:
            return chances(mix, self.rows)
        if self.own and self.own.spread:
            mix = mix + self.narrowing * (self.own.around(features, mix[:, 0]) - mix)
        return np.maximum(mix, self.own.floor) if self.own else mix


def _score(model: Model, features: Floats) -> Floats:
    if model.objective.classes:
        return np.log(model.predict(features))
    return model.point(features)[:, None]


class Stacker:
    """The own model, and each row's score under it from the other rows. It needs two rows."""

    def __init__(
        self, features: Floats, own: OwnRows, family: str, objective: Objective, design: Design
    ) -> None:
        self.own, self._features, y = own, features, own.y
        tuned = tuning.tune(family, objective, features, y, design)
        self.recipe, self._model = tuned.recipe, tuned.recipe.fit(features, y)
        self.folds = tuning.folds(y, _FOLDS if len(y) < _MANY_ROWS else _FOLDS_OF_MANY, design)
        self._unseen = np.log(tuned.unseen) if objective.classes else tuned.unseen
        # Tuning's fewer folds understate the own model, which only ample rows make up for.
        for fold in self.folds if len(y) < AMPLE_ROWS else ():
            model = self.recipe.fit(np.delete(features, fold, axis=0), np.delete(y, fold))
            self._unseen[fold] = _score(model, features[fold])

    def fit(self, scores: LinearScores, members: Sources, *, screen: bool = True) -> Stack:
        """With `screen`, members that clearly do harm are left out."""
        return self._chosen(scores, members, self.own.judges, screen)[0]

    def cross_fitted(
        self, scores: LinearScores, members: Sources, *, screen: bool = True
    ) -> Floats:
        """Each judge's outputs, from models fitted without it and choices made without its fold."""
        parts = []
        for fold in self.folds:
            others = np.setdiff1d(self.own.judges, fold)
            stack, left_out = self._chosen(scores, members, others, screen)
            parts.append(stack.mixed(self._unseen[fold], left_out[fold], self._features[fold]))
        return np.concatenate(parts)[np.argsort(np.concatenate(self.folds))[self.own.judges]]

    def gain(self, scores: LinearScores) -> float:
        """The share of the cross-fitted loss that all the samples remove."""
        y, objective = self.own.y[self.own.judges], self.recipe.objective
        alone, market = (
            objective.losses(y, self.cross_fitted(scores, members)).sum()
            for members in ((), scores.sellers)
        )
        return float(1 - market / alone) if alone else 0

    def _chosen(
        self, scores: LinearScores, members: Sources, rows: Rows, screen: bool
    ) -> tuple[Stack, Floats]:
        blend = scores.blend(scores.trusted(members, rows) if screen else members, rows)
        unseen, change = self._unseen[rows], (blend.left_out - self._unseen)[rows]
        totals = [row_losses(self.own, unseen + weight * change, rows).sum() for weight in _WEIGHTS]
        weight = float(softmax(_likelihood(self.own, np.array(totals), len(rows))) @ _WEIGHTS)
        stack = Stack(blend.model, self._model, weight, rows=len(self.own.y))
        if self._model.spread and len(rows):
            stack = self._with_spread(stack, (unseen + weight * change)[:, 0], rows)
        return stack, blend.left_out

    def _with_spread(self, stack: Stack, mixed: Floats, rows: Rows) -> Stack:
        """With quantiles for the mix, whose left-out forecasts of these rows are given.

        Few rows leave the own model errors that are mostly its own, and of another shape than the
        mix's. With more, that shape will do, and learning it again would grow trees for each fold.
        """
        y = self.own.y[rows]
        if len(self.own.y) < _SHAPING_ROWS:
            spread = ErrorQuantiles.fit(self._features[rows], mixed, y, self.recipe.objective)
            return replace(stack, own=replace(self._model, spread=spread))
        before, after = (np.abs(y - each).sum() for each in (self._unseen[rows, 0], mixed))
        return replace(stack, narrowing=float(after / before) if before else 1)
