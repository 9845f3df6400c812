"""The space in which a learner's mixed table meets every seller's, whatever their schemas.

A linear model in it is a sum of one curve or table for each column. The coordinates are scaled so
that a plain ridge prefers straight, smooth curves.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.kinds.rows.linear import SourceMoments, as_sample
from peer.kinds.rows.released import DeliveredMoments
from peer.privacy.discovery import MOST_CATEGORIES
from peer.privacy.schema import EMPTY, Columns, Field, Schema, Values

_KNOTS = 9
_ENDS = 0.01
# The sizes expected of a slope over one standard deviation and of a curve's bends, beside that of a
# category's effect.
_SLOPE, _BENDS = 0.4, 2.0
_SLOT_ROWS = 2.0  # what a slot's knot or name says of it counts as so many rows
_IMPUTING_RIDGE = 10.0


def drafted(columns: Columns, knots: int = _KNOTS, least: int = 2) -> Schema:
    """Knots, and categories with `least` rows, taken from the rows with no privacy."""
    return Schema(tuple(_drafted(*column, knots, least) for column in columns.items()))


def _drafted(name: str, values: Values, knots: int, least: int) -> Field:
    counts = np.bincount(values.which, minlength=len(values.texts))
    numbers = values.row_numbers[~np.isnan(values.row_numbers)]
    if len(numbers) <= values.words:
        common = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
        return Field(name, categories=tuple(sorted(values.texts[common[counts[common] >= least]])))
    # However common one value is, such as 0, the others keep their share of the knots.
    distinct, repeats = np.unique(numbers, return_counts=True)
    cap = max((repeats.sum() - repeats.max()) / 3, 1)
    places = np.linspace(_ENDS, 1 - _ENDS, knots)
    chosen = np.quantile(distinct, places, weights=np.minimum(repeats, cap), method="inverted_cdf")
    return Field(name, knots=tuple(np.unique(chosen).tolist()))


@dataclass(frozen=True)
class Translation:
    """Takes a seller's row x to the learner's space, as `matrix @ kept @ x + intercept`."""

    kept: Floats  # orthonormal rows, along which the seller's noise is still even
    matrix: Floats
    intercept: Floats
    own: Floats  # the learner's rows as the seller would have encoded them, along `kept`

    def covariance(self, along_kept: Floats) -> Floats:
        return self.matrix @ along_kept @ self.matrix.T

    def sample(self, bought: DeliveredMoments, classes: Sequence[str]) -> SourceMoments:
        theirs = as_sample(bought.along(self.kept), classes)
        # What the variance of an entry's noise is multiplied by, on average.
        gain = float(np.sum(self.matrix**2)) / len(self.matrix)
        return replace(
            theirs,
            covariance=self.covariance(theirs.covariance),
            moments=theirs.moments @ self.matrix.T + (self.intercept if classes else 0),
            noise=theirs.noise * gain,
            covariance_noise=theirs.covariance_noise * gain**2,
        )


@archived("Basis")
@dataclass(frozen=True)
class Basis:
    schema: Schema

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.schema.fields]

    def features(self, columns: Columns) -> Floats:
        """For the learner's own model: numbers as they are, and a column for each category."""
        parts = []
        for field in self.schema.fields:
            values = columns[field.name]
            parts.append(values.row_numbers if field.knots else field.weights(values))
        return np.column_stack(parts)

    def readable(self, columns: Columns) -> Floats:
        """The cells as a `Profile` takes them."""
        parts = []
        for field in self.schema.fields:
            values = columns[field.name]
            found = np.where(values.are_words, np.inf, values.numbers)
            if not field.knots:
                is_known = np.array(values.places(field.categories)) >= 0
                found = np.where(is_known & (values.texts != EMPTY), 0, np.nan)
            parts.append(found[values.which])
        return np.column_stack(parts)

    def by_slot(self, weights: Floats) -> Floats:
        """Weights [output, coordinate] as the effect of each knot and category."""
        runs = zip(self.schema.runs(), self._shapes, strict=True)
        return np.hstack([weights[:, run] @ shape.T for run, shape in runs])

    def rows(self, columns: Columns) -> Floats:
        return np.hstack([self._part(at, columns[name]) for at, name in enumerate(self.names)])

    def translation(self, theirs: Schema, own: Columns) -> Translation:
        """What a seller's vector says of a row in this space, judged on the learner's own rows.

        The seller's further columns are dropped. Those that it lacks are predicted from the rest.
        """
        fields = {field.name: field for field in theirs.fields}
        runs = dict(zip(fields, theirs.runs(), strict=True))
        shared = [name for name in self.names if name in fields]
        # A column's weights add up to 1, so what changes their sum is noise.
        contrasts = {name: _contrasts(runs[name], theirs.dimension) for name in shared}
        kept = np.vstack([*contrasts.values()])
        seen = np.hstack(
            [fields[name].weights(own[name]) @ contrasts[name][:, runs[name]].T for name in shared]
        )
        parts, intercepts = [], []
        for at, name in enumerate(self.names):
            wanted = self._part(at, own[name])
            if name in fields:
                meanings = self._meanings(at, fields[name], own[name], wanted)
                parts.append(kept[:, runs[name]] @ meanings)
                intercepts.append(meanings.mean(axis=0))
            else:
                parts.append(_ridge(seen - seen.mean(axis=0), wanted))
                intercepts.append(wanted.mean(axis=0) - seen.mean(axis=0) @ parts[-1])
        matrix = np.hstack(parts).T / theirs.scale
        return Translation(kept, matrix, np.concatenate(intercepts), theirs.scale * seen)

    def _meanings(self, at: int, theirs: Field, own: Values, wanted: Floats) -> Floats:
        """The point in this space for each of a seller's slots of one column."""
        texts = np.array([*map(str, theirs.knots), *theirs.categories, EMPTY], object)
        known = dict(zip(own.texts, own.numbers, strict=True))  # its "true" is our 1
        others = (known.get(own.likeness(text), np.nan) for text in texts[len(theirs.knots) :])
        numbers, seen = np.array([*theirs.knots, *others]), theirs.weights(own)
        named = self._part(at, Values(texts, numbers, np.arange(len(texts)), own.likeness))
        if not self.schema.fields[at].knots and not theirs.knots:
            named[-1] = np.eye(named.shape[1])[-1]
        return named + _ridge(seen, wanted - seen @ named, _SLOT_ROWS)

    def _part(self, at: int, values: Values) -> Floats:
        return self.schema.fields[at].weights(values) @ self._shapes[at]

    @cached_property
    def _shapes(self) -> list[Floats]:
        return [_shape(field) for field in self.schema.fields]


def _shape(field: Field) -> Floats:
    """A root of the covariance that is expected of the effects of a field's slots."""
    shape, count = np.eye(field.slots), len(field.knots)
    if count:
        knots = np.array(field.knots) / (np.abs(field.knots).max() or 1)
        line = (knots - knots.mean()) / (knots.std() or 1)
        steps = np.tri(count, count - 1, -1) / np.sqrt(max(count - 1, 1))
        shape[:count, :count] = np.column_stack([_SLOPE * line, _BENDS * (steps - steps.mean(0))])
    return shape


def _contrasts(run: slice, dimension: int) -> Floats:
    """Orthonormal rows that span the changes within `run` that keep its sum."""
    size = run.stop - run.start
    rows = np.zeros((size - 1, dimension))
    rows[:, run] = np.linalg.qr(np.ones((size, 1)), mode="complete")[0][:, 1:].T
    return rows


def _ridge(x: Floats, y: Floats, ridge: float = _IMPUTING_RIDGE) -> Floats:
    return np.asarray(np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y), np.float64)
