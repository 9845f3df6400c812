"""How a row of a mixed table becomes a vector of unit length.

Each column has a run of slots, over which a cell spreads a weight of 1: a category on its own slot,
a number on its two nearest knots, and anything else on the last. The second moments of such
vectors are all the table's two-way tables.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats

EMPTY = ""  # the category of an empty cell
MOST_CHARS = 200  # in the name of a column or a category
MOST_FIELDS = 127  # each then has four slots in a vector that one query can cover
_FARTHEST_KNOT = 1e30


@dataclass(frozen=True)
class Values:
    """A column's cells. Each distinct one is kept as text, and as a number if it is one."""

    texts: NDArray[np.object_]
    numbers: Floats  # NaN where the text is no number
    which: NDArray[np.intp]  # for each row, its place in both
    likeness: Callable[[str], str] = str  # the same for every peer's name for a category

    @property
    def row_numbers(self) -> Floats:
        return self.numbers[self.which]

    @property
    def are_words(self) -> NDArray[np.bool_]:
        """Which texts are neither a number nor a mark for none."""
        is_word = np.isnan(self.numbers)
        is_word[is_word] = [self.likeness(text) != EMPTY for text in self.texts[is_word]]
        return is_word

    @property
    def words(self) -> int:
        """How many rows hold one."""
        return int(np.count_nonzero(self.are_words[self.which]))

    def places(self, categories: tuple[str, ...]) -> list[int]:
        """Of each text among categories: its own, or else the only one like it, or else -1."""
        exact = {name: at for at, name in enumerate(categories)}
        alike = {self.likeness(name): at for at, name in enumerate(categories)}
        counts = Counter(map(self.likeness, categories))
        only = {name: at for name, at in alike.items() if counts[name] == 1}
        return [exact.get(text, only.get(self.likeness(text), -1)) for text in self.texts]

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> "Values":
        used, which = np.unique(self.which[rows], return_inverse=True)
        return replace(self, texts=self.texts[used], numbers=self.numbers[used], which=which)

    def hashes(self, key: str = "") -> NDArray[np.uint64]:
        cells = (hashlib.blake2b(f"{key}\n{text}".encode(), digest_size=8) for text in self.texts)
        return np.frombuffer(b"".join(cell.digest() for cell in cells), "<u8")[self.which]


Columns = Mapping[str, Values]


@archived("Field")
@dataclass(frozen=True)
class Field:
    """One column's slots: rising knots or else categories, and then one for all other cells."""

    name: str
    knots: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def slots(self) -> int:
        return len(self.knots) + len(self.categories) + 1

    @property
    def fault(self) -> str | None:
        if self.knots and self.categories:
            return "has both knots and categories"
        ends = (-_FARTHEST_KNOT, *self.knots, _FARTHEST_KNOT)
        if not all(low < high for low, high in pairwise(ends)):
            return f"has knots that do not rise, or lie beyond ±{_FARTHEST_KNOT:g}"
        if len(set(self.categories)) < len(self.categories):
            return "has one category twice"
        if max(map(len, (self.name, *self.categories))) > MOST_CHARS:
            return f"has a name of over {MOST_CHARS} characters"
        return None

    def weights(self, values: Values) -> Floats:
        weights = np.zeros((len(values.texts), self.slots))
        if self.knots:
            known = ~np.isnan(values.numbers)
            for at, peak in enumerate(np.eye(len(self.knots))):
                weights[known, at] = np.interp(values.numbers[known], self.knots, peak)
            weights[~known, -1] = 1
        else:
            weights[np.arange(len(weights)), values.places(self.categories)] = 1
        return weights[values.which]


@archived("Schema")
@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]

    @property
    def dimension(self) -> int:
        return sum(field.slots for field in self.fields) + 1

    @property
    def scale(self) -> float:
        """What a weight of 1 becomes in a vector."""
        return 1 / math.sqrt(len(self.fields))

    def runs(self) -> list[slice]:
        """Each field's slots."""
        ends = accumulate((field.slots for field in self.fields), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def slot_names(self) -> list[str]:
        names = [
            f"{field.name}={slot}"
            for field in self.fields
            for slot in (*field.knots, *field.categories, "(other)")
        ]
        return [*names, "(length)"]

    def encode(self, columns: Columns) -> Floats:
        """A number between two knots leaves its row short, which a last slot makes up."""
        rows = self.scale * np.hstack([field.weights(columns[field.name]) for field in self.fields])
        return np.column_stack([rows, np.sqrt(np.maximum(1 - np.vecdot(rows, rows), 0))])
