"""Finding 16 nested cells for rows of numbers and categories, and what each cell stands for.

The rows are read three times, with integer noise: for each column's levels or categories, for how
the columns' halves go together, and for the cells' counts and means. The cells themselves are
found by bisecting 2-means on made-up rows that follow the first two results.

Each reading pays for one row that is replaced, added or removed, its gaps included. No step can
fail. Cell i of 16 lies within cell i // 2 of 8, and so on, as the ladder needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats
from peer.privacy import categories, levels
from peer.privacy.mechanisms import noisy_counts
from peer.privacy.response import LEVELS

# By the place of each column of text, its categories. Its values are places among them.
Text = Mapping[int, Sequence[str]]
Codes = NDArray[np.uint8]

MOST_OUTPUTS = 32
OTHER = "(other)"
_MOST_CATEGORIES = 8
_GAP = LEVELS  # the level of an empty cell
_MADE_UP_ROWS = 4_096
_GRID = 64  # steps in a standard deviation, when means are counted in integers
_CATEGORY_SCALE = 0.7  # so that an even split in two weighs as much as a number does
_FARTHEST = 3  # standard deviations, or a heavy tail would take all of a column's cells
# Levels are of no use until they are found at all, so a short table spends most on them: this much
# ε times rows for each column, within these shares of the whole.
_ON_A_COLUMN, _ON_COLUMNS = 400, (0.45, 0.9)
_ON_PAIRS = 0.35  # of the rest
_MEAN_REACH = 0.5  # standard deviations for each output, by which a row may move its cell's sums
_COUNT_ERROR = 0.5, 0.01  # of a cell's count among the made-up rows, and of all the rows besides
_GUESS_ERROR = 0.3  # of a cell's mean among the made-up rows, in standard deviations

# Split 0 parts all rows, and the sides of split s are parted by splits 2s + 1 and 2s + 2.
_SPLITS = LEVELS - 1
_ROUNDS = 10  # of 2-means

_SEPARATE_ARRAYS = ("cuts", "centres", "shares", "bounds")


@archived("JointCells")
@dataclass(frozen=True, eq=False)
class JointCells:
    """All of it is private already. An output is a number's column, or one category's 0 and 1."""

    text: Text  # the public categories, commonest first
    cuts: Floats  # [column, 15]
    bounds: Floats  # [column, 2]: of nearly all of its values
    leans: Floats  # [split, column, level or gap]: a row takes a split's upper side if they sum > 0
    centres: Floats  # [output, cell], in the output's own unit
    shares: Floats  # [cell]

    @property
    def sources(self) -> list[int]:
        """Each output's column."""
        return [column for column, _ in self._outputs()]

    def names(self, columns: Sequence[str]) -> tuple[str, ...]:
        """The outputs' names, given the columns'."""
        names: list[str] = []
        for column, category in self._outputs():
            name = columns[column] if category is None else f"{columns[column]}={category}"
            while name in names or (category is not None and name in columns):
                name += "'"
            names.append(name)
        return tuple(names)

    def assign(self, values: Floats, text: Text | None = None) -> Codes:
        """Each row's cell. Its text is places among `text`, or else among the public categories."""
        values = recoded(values, text, self.text) if text else values
        return _cells_of(self.leans, _levels_of(values, self.cuts))

    def outputs(self, values: Floats) -> Floats:
        """The true values [row, output] that `centres` stands in for."""
        true, places = values[:, self.sources], np.array(self.sources)
        for column in self.text:
            own = np.flatnonzero(places == column)
            true[:, own] = np.where(np.isnan(true[:, own]), np.nan, true[:, own] == own - own[0])
        return true

    def arrays(self) -> dict[str, NDArray[Any]]:
        """For storing, with no pickle."""
        named = {f"categories_{at}": np.array(names, str) for at, names in self.text.items()}
        return named | {name: getattr(self, name) for name in _STORED}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        keys = {at: f"categories_{at}" for at in range(len(arrays["cuts"]))}
        text = {at: tuple(arrays[key].tolist()) for at, key in keys.items() if key in arrays}
        return cls(text, *(arrays[name] for name in _STORED))

    def _outputs(self) -> list[tuple[int, str | None]]:
        return [
            (column, category)
            for column in range(len(self.cuts))
            for category in ((self.text[column] or [OTHER]) if column in self.text else [None])
        ]


_STORED = ("cuts", "bounds", "leans", "centres", "shares")


def recoded(values: Floats, text: Text, public: Text) -> Floats:
    """Values whose text is places among `text`, with it as places among the public categories."""
    values = values.copy()
    for column, names in public.items():
        values[:, column] = categories.recoded(values[:, column], text[column], names)
    return values


def find_cells(
    values: Floats, text: Text, epsilon: float, rows: int, *, is_public: bool = False
) -> JointCells:
    """(ε, δ)-DP, where δ is 0 unless categories are selected. `rows` is public, and may be rough.

    With `is_public`, the categories in `text` are all kept, and any later place is another's.
    """
    rows, columns = max(rows, 2), values.shape[1]
    on_columns = epsilon * float(np.clip(_ON_A_COLUMN * columns / (rows * epsilon), *_ON_COLUMNS))
    on_pairs = (epsilon - on_columns) * (_ON_PAIRS if columns > 1 else 0)
    on_means = epsilon - on_columns - on_pairs
    margins = [
        _categories(values[:, at], text, at, columns, on_columns / columns, rows, is_public)
        if at in text
        else _numbers(values[:, at], on_columns / columns, rows)
        for at in range(columns)
    ]
    public = {at: margins[at].names for at in text}
    cuts = np.array([margin.cuts for margin in margins])
    true = _levels_of(values if is_public else recoded(values, text, public), cuts)
    shares = np.array([margin.shares for margin in margins])
    made_up = _made_up(shares, noisy_links(true, shares, on_pairs, rows))
    if columns == len(text) == 1:
        leans = _dealt(shares[0], len(public[0]))
    else:
        leans = _bisect([margin.features for margin in margins], made_up)
    scores = [margin.scores for margin in margins]
    means, masses = noisy_means(scores, leans, true, made_up, on_means, rows)
    centre = np.concatenate([margin.centre for margin in margins])[:, None]
    scale = np.concatenate([margin.scale for margin in margins])[:, None]
    bounds = np.array([margin.bounds for margin in margins])
    return JointCells(public, cuts, bounds, leans, centre + scale * means.T, masses)


@dataclass(frozen=True)
class _Margin:
    """One column by itself. The last row of a table by level is a gap's, and is 0."""

    cuts: Floats
    shares: Floats
    scores: Floats  # [level, output]: an output is `centre + scale * score`
    centre: Floats
    scale: Floats
    features: Floats  # [level, feature]: the space in which rows are alike
    bounds: tuple[float, float] = (-np.inf, np.inf)
    names: tuple[str, ...] = ()


def _numbers(values: Floats, epsilon: float, rows: int) -> _Margin:
    found = levels.find_levels(values, epsilon, rows)
    reach = np.ptp(found.centres) or 1.0  # dividing by it keeps squares finite
    scores, centre, scale = _standard(found.centres / reach, found.shares)
    features = scores.clip(-_FARTHEST, _FARTHEST)
    in_units = np.array([centre * reach]), np.array([scale * reach])
    return _Margin(found.cuts, found.shares, scores, *in_units, features, found.bounds)


def _standard(values: Floats, shares: Floats) -> tuple[Floats, float, float]:
    centre = float(shares @ values)
    scale = float(np.sqrt(shares @ (values - centre) ** 2)) or 1.0
    return np.r_[(values - centre) / scale, 0][:, None], centre, scale


def _categories(
    places: Floats, text: Text, at: int, columns: int, epsilon: float, rows: int, is_public: bool
) -> _Margin:
    if is_public:
        names, counts = tuple(text[at]), categories.count(places, len(text[at]), epsilon)
    else:
        most = min(_MOST_CATEGORIES, (MOST_OUTPUTS - columns + len(text)) // len(text))
        most = LEVELS - 1 if columns == 1 else most
        chance = categories.LONE_NAME_CHANCE / len(text)
        names, counts = categories.select(places, text[at], epsilon, chance, most)
    shares = np.zeros(LEVELS)
    shares[: len(names) + 1] = np.maximum(np.r_[counts, rows - counts.sum()], 1 / epsilon)
    shares /= shares.sum()
    each = np.vstack([np.eye(LEVELS) - shares, np.zeros(LEVELS)]) / _CATEGORY_SCALE
    outputs = max(len(names), 1)
    scale = np.full(outputs, _CATEGORY_SCALE)
    cuts, features = np.linspace(0.5, LEVELS - 1.5, LEVELS - 1), each[:, : len(names) + 1]
    return _Margin(cuts, shares, each[:, :outputs], shares[:outputs], scale, features, names=names)


def _levels_of(values: Floats, cuts: Floats) -> Codes:
    return np.minimum(np.column_stack(list(map(levels.quantise, values.T, cuts))), _GAP)


def noisy_links(true: Codes, shares: Floats, epsilon: float, rows: int) -> Floats:
    """The correlations of Gaussian variables whose halves go together as the columns' do."""
    columns = len(shares)
    if columns == 1:
        return np.ones((1, 1))
    middle = np.abs(np.cumsum(shares, axis=1) - 0.5).argmin(axis=1)
    sides = np.where(np.arange(LEVELS) > middle[:, None], 1, -1)
    signs = np.where(true == _GAP, 0.0, np.where(true > middle, 1.0, -1.0))
    pairs = np.triu_indices(columns, 1)
    sensitivity = 2 * len(pairs[0])
    products = noisy_counts((signs.T @ signs)[pairs].astype(np.int64), sensitivity, epsilon) / rows
    means = (shares * sides).sum(axis=1)
    spread = np.outer(*[np.sqrt(np.maximum(1 - means**2, 1e-3))] * 2)[pairs]
    found = (products - np.outer(means, means)[pairs]) / spread
    links = np.zeros((columns, columns))
    links[pairs] = np.sin(np.pi / 2 * np.clip(found, -1, 1))
    return links + links.T + np.eye(columns)


def _made_up(shares: Floats, links: Floats) -> Codes:
    """Levels [row, column] with these shares and links. They come of private results alone."""
    variances, axes = np.linalg.eigh(links)
    normal = np.random.default_rng(0).normal(size=(_MADE_UP_ROWS, len(links)))
    ranks = (normal * np.sqrt(variances.clip(min=0.02)) @ axes.T).argsort(axis=0).argsort(axis=0)
    below = np.cumsum(shares, axis=1)[:, :-1] * _MADE_UP_ROWS
    return np.column_stack(list(map(np.searchsorted, below, ranks.T + 0.5))).astype(np.uint8)


def noisy_means(
    scores: Sequence[Floats], leans: Floats, true: Codes, made_up: Codes, epsilon: float, rows: int
) -> tuple[Floats, Floats]:
    """Mean scores [cell, output] and shares: the made-up rows', corrected by the true rows'."""
    guessed_cells, guessed = _cells_of(leans, made_up), _features(scores, made_up)
    sizes = np.bincount(guessed_cells, minlength=LEVELS)
    guess = _sums(guessed_cells, guessed) / np.maximum(sizes, 1)[:, None]
    # Only how far a row is from its cell's guess is summed, so that a tight bound cuts little.
    bound = int(_GRID * _MEAN_REACH * guess.shape[1])
    cells = _cells_of(leans, true)
    sums = np.zeros(guess.shape, np.int64)
    for part in np.array_split(np.arange(len(true)), 1 + len(true) // 2**17):
        apart = np.rint(_GRID * (_features(scores, true[part]) - guess[cells[part]]))
        filled = np.repeat(true[part] != _GAP, [table.shape[1] for table in scores], axis=1)
        steps = (apart * filled).clip(-bound, bound).astype(np.int64)
        lengths = np.maximum(np.abs(steps).sum(axis=1, keepdims=True), bound)
        sums += _sums(cells[part], np.sign(steps) * (np.abs(steps) * bound // lengths)).astype(int)
    on_counts = epsilon / 4
    on_sums = epsilon - on_counts
    counts = noisy_counts(np.bincount(cells, minlength=LEVELS), 2, on_counts)
    sums = noisy_counts(sums, 2 * bound, on_sums)

    # Counts and means are both shrunk towards the made-up rows', or a short table's would be noise.
    expected = (sizes + 1) / (sizes + 1).sum() * rows
    doubt = (_COUNT_ERROR[0] * expected + _COUNT_ERROR[1] * rows) ** 2
    found = expected + (counts - expected) * doubt / (doubt + 2 * (2 / on_counts) ** 2)
    found = np.maximum(found, np.minimum(expected / 4, 1 / on_counts))[:, None]
    errors = 2 * (2 * bound / _GRID / on_sums / found) ** 2
    means = guess + sums / _GRID / found * _GUESS_ERROR**2 / (_GUESS_ERROR**2 + errors)
    ends = np.hstack([[table.min(axis=0), table.max(axis=0)] for table in scores])
    return means.clip(*ends), found[:, 0] / found.sum()


def _sums(cells: Codes, values: NDArray[Any]) -> Floats:
    return np.column_stack([np.bincount(cells, column, LEVELS) for column in values.T])


def _features(tables: Sequence[Floats], rows: Codes) -> Floats:
    """Each column's levels looked up in its table [level, feature], side by side."""
    return np.hstack([table[column] for table, column in zip(tables, rows.T, strict=True)])


def _bisect(tables: Sequence[Floats], rows: Codes) -> Floats:
    """Leans [split, column, level]: a row takes a split's upper side if its own sum to over 0."""
    points, at = _features(tables, rows), np.zeros(len(rows), np.intp)
    starts = np.cumsum([table.shape[1] for table in tables])[:-1]
    leans = np.zeros((_SPLITS, len(tables), len(tables[0])))
    for number in range(_SPLITS):
        here = at == number
        normal, offset = _plane(points[here])
        leans[number] = list(map(np.matmul, tables, np.split(normal, starts)))
        leans[number, 0] -= offset
        at[here] = 2 * number + 1 + (points[here] @ normal > offset)
    return leans


def _dealt(shares: Floats, named: int) -> Floats:
    """Leans that give each category of a lone column its own cell, with even halves on the way.

    Categories are all equally far apart, so 2-means would part only one at each split.
    """
    leans = np.zeros((_SPLITS, 1, LEVELS + 1))
    groups = [np.argsort(-shares[: named + 1], kind="stable").tolist()]
    for lean in leans[:, 0]:
        group = groups.pop(0)
        sides: tuple[list[int], list[int]] = [], []
        for level in group:
            with_room = (side for side in sides if 2 * len(side) < len(group))
            min(with_room, key=lambda side: shares[side].sum()).append(level)
        lean[sides[1]] = 1
        lean[_GAP] = lean[named]  # among all others
        groups += sides
    return leans


def _cells_of(leans: Floats, rows: Codes) -> Codes:
    at = np.zeros(len(rows), np.intp)
    for _ in range(_SPLITS.bit_length()):
        at = 2 * at + 1 + (sum(leans[at, column, own] for column, own in enumerate(rows.T)) > 0)
    return (at - _SPLITS).astype(np.uint8)


def _plane(points: Floats) -> tuple[Floats, float]:
    """Between two means, starting from the longest axis. Points that are all alike stay below."""
    normal, offset = np.zeros(points.shape[1]), 0.0
    if len(points) and np.ptp(points, axis=0).any():
        centred = points - points.mean(axis=0)
        upper = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1] > 0
        for _ in range(_ROUNDS):
            if upper.all() or not upper.any():
                break
            high, low = points[upper].mean(axis=0), points[~upper].mean(axis=0)
            normal, offset = high - low, float((high - low) @ (high + low) / 2)
            upper = points @ normal > offset
    return normal, offset


@dataclass(frozen=True, eq=False)
class SeparateLevels:
    """Levels for each column by itself, in the form of joint cells. It is private already."""

    cuts: Floats
    centres: Floats
    shares: Floats
    bounds: Floats
    text: Text = field(default_factory=dict)  # there is none

    @property
    def sources(self) -> list[int]:
        return list(range(len(self.cuts)))

    def names(self, columns: Sequence[str]) -> tuple[str, ...]:
        return tuple(columns)

    def assign(self, values: Floats) -> Codes:
        return np.column_stack(list(map(levels.quantise, values.T, self.cuts)))

    def outputs(self, values: Floats) -> Floats:
        return values

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in _SEPARATE_ARRAYS}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        cuts = arrays["cuts"]  # "levels/1" stores no bounds, and reads none
        return cls(
            cuts, arrays["centres"], arrays["shares"], arrays.get("bounds", cuts[:, [0, -1]])
        )


def find_separate(values: Floats, epsilon: float) -> SeparateLevels:
    """ε-DP for a replaced row. Which of its cells are empty is public."""
    each = epsilon / values.shape[1]
    found = [levels.find_levels(c, each, int(np.sum(~np.isnan(c)))) for c in values.T]
    return SeparateLevels.of(
        {key: np.array([getattr(f, key) for f in found]) for key in _SEPARATE_ARRAYS}
    )
