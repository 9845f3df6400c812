"""The learner's own model, mixed with one linear score from its rows and the bought moments.

The own rows give such a score too, so the model alone is a mix as well, and no seller is paid for
what mixing brings by itself.

Few rows cannot tell which ridge, temperature or trust in bought rows is best, so none is picked:
each fit is weighted by how likely it makes the left-out labels. Only the rows that the caller names
have a say, which lets the others score the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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

Rows = NDArray[np.intp]
Sources = tuple[int, ...]

_RIDGES = (1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 300.0, 1e5)
_USUAL_RIDGE = 1.0
_SHARPNESSES = 2.0 ** np.arange(-6, 6.5, 0.5)  # the inverses of temperatures
_WARY_TRUST, _WHOLE_TRUST = 0.1, 1e6
# Logarithms of the odds that are assumed before any label is seen.
_RIDGE_ODDS = -0.3 * np.log10(np.divide(_RIDGES, _USUAL_RIDGE)) ** 2
_SHARPNESS_ODDS = -0.25 * np.log(_SHARPNESSES) ** 2
_WARY_ODDS = _ALONE_ODDS = -1.5
_DROPPING_ODDS = -2.5
_UNSEEN_ROWS = 0.25
_WIDEST_ODDS = 80  # any wider, and exp would crawl through subnormal numbers
_FOLDS, _FOLDS_OF_MANY, _MANY_ROWS = 10, 4, 5_000
_AMPLE_ROWS = 10_000
_WEIGHTS = np.linspace(0, 1, 11)


@dataclass(frozen=True)
class _Path:
    fits: list[Fit]
    losses: Floats  # by ridge, sharpness and row


class LinearScores:
    """The fits of any set of `samples`, each made once."""

    def __init__(self, own: OwnRows, samples: Sequence[SourceMoments]) -> None:
        self._own, self._samples = own, samples
        self._paths: dict[tuple[Sources, float], _Path] = {}
        self._sharpnesses = _SHARPNESSES if own.classes else np.ones(1)
        self._priors = self._left_out_priors = np.zeros(1)
        if own.classes:
            self._priors = np.log(own.counts + 1)
            self._left_out_priors = np.log(own.counts + 1 - np.eye(len(own.counts))[own.y])

    def trusted(self, members: Sources, rows: Rows) -> Sources:
        """The members less those that clearly do harm."""
        for seller in members:
            rest = tuple(at for at in members if at != seller)
            if rest and self._evidence(rest, rows) + _DROPPING_ODDS > self._evidence(members, rows):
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

    def bought_only(self, member: int) -> Linear:
        """One seller's score. The own labels choose only its ridge."""
        path = self._path((member,), _WHOLE_TRUST)
        return path.fits[int(self._odds(path, self._own.judges).max(axis=1).argmax())].model

    def _evidence(self, members: Sources, rows: Rows) -> float:
        return float(logsumexp(self._odds(self._path(members, 1.0), rows)))

    def _odds(self, path: _Path, rows: Rows) -> Floats:
        odds = _RIDGE_ODDS[:, None] + (_SHARPNESS_ODDS if self._own.classes else 0)
        return np.asarray(odds + self.likelihood(path.losses[..., rows].sum(axis=-1), len(rows)))

    def likelihood(self, totals: Floats, rows: int) -> Floats:
        """The logarithm, from sums of `losses` over so many rows. Errors are taken as Gaussian."""
        whole = -totals if self._own.classes else -rows / 2 * np.log(totals + 1e-300)
        return whole / self._own.design_effect

    def losses(self, outputs: Floats) -> Floats:
        """Each row's log loss or squared error."""
        y = self._own.y
        if not self._own.classes:
            return np.asarray((outputs[:, 0] - y) ** 2)
        return np.asarray(-np.log(chances(outputs, len(y))[np.arange(len(y)), y]))

    def _path(self, members: Sources, trust: float) -> _Path:
        if (members, trust) not in self._paths:
            found = fits(self._own, [self._samples[at] for at in members], trust, _RIDGES)
            priors = np.asfortranarray(self._left_out_priors)  # so sums over classes are quick
            losses = [
                [self.losses(s * scores + priors) for s in self._sharpnesses]
                for scores in (np.asfortranarray(fit.left_out) for fit in found)
            ]
            self._paths[members, trust] = _Path(found, np.array(losses))
        return self._paths[members, trust]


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
    """Classes are mixed in log-odds. Quantiles keep the own model's shape, about the new point."""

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
        for fold in self.folds if len(y) < _AMPLE_ROWS else ():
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

    def _chosen(
        self, scores: LinearScores, members: Sources, rows: Rows, screen: bool
    ) -> tuple[Stack, Floats]:
        blend = scores.blend(scores.trusted(members, rows) if screen else members, rows)
        change = blend.left_out - self._unseen
        totals = [scores.losses(self._unseen + weight * change)[rows].sum() for weight in _WEIGHTS]
        weight = float(softmax(scores.likelihood(np.array(totals), len(rows))) @ _WEIGHTS)
        narrowing = 1.0
        if self._model.spread:
            errors = (self.own.y - self._unseen[:, 0])[rows]
            if before := np.abs(errors).sum():
                narrowing = float(np.abs(errors - weight * change[rows, 0]).sum() / before)
        return Stack(blend.model, self._model, weight, narrowing, len(self.own.y)), blend.left_out
