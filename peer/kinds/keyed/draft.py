"""Keyed listings on the seller's side: an edition of a table, and its one draw."""

import hashlib
import secrets
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import clock, limits, progress
from peer.base.errors import InputError
from peer.base.types import Floats, Table
from peer.data.keyed import Keyed, read_keyed
from peer.data.marks import refuse_undeclared
from peer.data.spelling import count_in_upper_case, in_case
from peer.home.settings import SellerSettings
from peer.kinds.keyed import stock, wire
from peer.kinds.selling import Block, Blocks, Draft
from peer.privacy import categories, levels, slots
from peer.privacy.cells import JointCells, find_cells, recoded
from peer.privacy.mechanisms import noisy_counts
from peer.privacy.response import LEVELS, Noise
from peer.privacy.slots import Codes, Hashes

_NOT_FOR_KEYED = ("label", "target", "target_range", "person", "delay")
CELLS = "cells"  # in a block: the start of the names of the arrays that say what each cell holds
_FEWEST_IDS = 500
_USUAL_JOINS = 0.01
_CROWDED = 0.5  # the share of a column's variance that cells keep, under which they hold too many
_TRIAL_ROWS = 2**15
_ON_CASE = 20  # ε times the records: a table whose ids are all in one case keeps that case
_SCORE_INSTEAD = (
    "sell one score that is fitted to them: to a column of your own with `score_for`, or to each "
    "learner's labels with `commissions`"
)


def this_month() -> str:
    return clock.iso(clock.now())[:7]


def _check_columns(table: Keyed) -> None:
    if len(set(table.names)) < len(table.names):
        raise InputError("two of the columns for sale have one name; rename one in the file")
    # Whether a column is text is public, and in a nearly empty one a single cell would decide it.
    for name, count in zip(table.names, (~np.isnan(table.values)).sum(axis=0), strict=True):
        if count < levels.FEWEST_VALUES:
            raise InputError(
                f"column {name!r} has {count:,} values, too few to find its cells in private; "
                f"publish it once it has {levels.FEWEST_VALUES}"
            )


class KeyedDraft(Draft):
    """A table that differs from the last edition's is drawn whole, as a new edition.

    The count and the cells are settled once, so that the summary and the draw agree. The table is
    read from the listing's file unless one is given.
    """

    _IS_SCORE = False

    def __init__(
        self, settings: SellerSettings, top_rung: float, blocks: Blocks, table: Keyed | None = None
    ) -> None:
        for key in _NOT_FOR_KEYED:
            if getattr(settings, key) not in (None, SellerSettings.model_fields[key].default):
                raise InputError(
                    f'`{key}` is not for columns sold by `id`; remove it, or set kind = "rows"'
                )
        self._table = table = table or self._read(settings)
        _check_columns(table)
        self._name, self._blocks, self._top_rung = settings.name, blocks, top_rung
        self._events = settings.events if settings.release == "changes" else 0
        self._preview_rung = 0 if blocks else min(settings.preview_rung, top_rung)
        self._text = {table.names.index(name): own for name, own in table.categories.items()}
        # Changes do not read a score's outcome again.
        self._compared = len(settings.columns if self._events else table.names)
        self._folds_case = settings.spelling > 2
        self._is_drawn = bool(blocks) and self._repeats(blocks[-1])
        self._width = int(blocks[0]["width"]) if blocks else slots.width_for(self.new_records)
        if not self._is_drawn:
            refuse_undeclared(table.undeclared)
            self._check_size()

    def _read(self, settings: SellerSettings) -> Keyed:
        if len(settings.columns) > limits.MAX_COLUMNS:
            raise InputError(
                f"a listing holds at most {limits.MAX_COLUMNS} columns; name fewer, or "
                + _SCORE_INSTEAD
            )
        return read_keyed(settings, settings.columns, text=settings.columns)

    @property
    def columns(self) -> tuple[str, ...]:
        return self._table.names

    @cached_property
    def new_records(self) -> int:
        """A noisy count, which is drawn once."""
        return 0 if self._is_drawn else slots.noisy_records(len(self._table.keys))

    @cached_property
    def _id_case(self) -> str:
        """That of most ids, which is how release 2 looks them up. It is listed, so it is noised."""
        if self._blocks:
            return stock.edition_of(self._blocks[0]).id_case
        if not self._folds_case:
            return ""
        if self._IS_SCORE:
            return "lower"
        upper = np.array([count_in_upper_case(self._table.keys)])
        upper = noisy_counts(upper, 1, _ON_CASE / self.new_records)
        return "upper" if upper[0] > self.new_records / 2 else "lower"

    @cached_property
    def _keys(self) -> Sequence[str]:
        return in_case(self._table.keys, self._id_case)

    def _repeats(self, last: Block) -> bool:
        return np.array_equal(last["digest"], self._digest)

    def _check_size(self) -> None:
        """Only the noisy count decides, or a refusal would tell of the true one."""
        needed = max(_FEWEST_IDS, levels.FEWEST_VALUES * len(self.columns))
        if self.new_records < needed:
            raise InputError(
                f"{len(self._table.keys):,} ids are too few to find their cells in private; "
                f"publish once there are well over {needed:,}, or with fewer columns"
            )
        if self.new_records > (most := wire.MOST_SLOTS // self._width):
            raise InputError(
                f"this listing holds about {most:,} ids at most; publish more under another name"
            )

    def summary(self) -> dict[str, str]:
        lines = self._table.summary()
        if not self.new_records:
            return lines | {
                "Already drawn": f"as edition {len(self._blocks)}, which stays as it is"
            }
        if self._blocks:
            lines["Edition"] = (
                f"{len(self._blocks) + 1}. The table has changed, so all of it is drawn again and "
                "sold anew. Learners see that it has changed, and can combine the editions that "
                "they buy. Only the first had a free preview, so they judge this one by a paid "
                "sample. The guesses below are from this one alone"
            )
        lines["Public"] = (
            f"to trusted peers: {'the column names, ' * (not self._IS_SCORE)}a noisy count of the "
            f"ids ({self.new_records:,}), by which it is priced, and a noisy outline of 16 cells"
        )
        if self._preview_rung:
            lines["Public"] += ". One id in eight can be looked up free, in the preview"
        lines |= self._coding_summary() | (self._changes_summary() if self._events else {})
        if changed := sum(map(str.__ne__, self._keys, self._table.keys)):
            lines["Case of ids"] = (
                f"{changed:,} were put in {self._id_case} case. A learner of release 2 finds them "
                "only if its file has them so; `spelling = 2` keeps each as it is"
            )
        lines["Look-ups"] = (
            "no id leaves, but a learner can look up anyone whose id it knows or can guess. "
            "ε covers whether they are in your table, as well as their values"
        )
        for title, rung in (("cap", self._top_rung), ("preview", self._preview_rung)):
            if rung:
                lines[f"At the {title}, ε = {ladder.label(rung)}"] = self._meaning(rung)
        return lines

    def fingerprints(self) -> Hashes:
        """The same persons lose privacy again whatever their columns, if only of membership.

        The last is small enough to be in every sketch, so that a listing's editions always add up.
        """
        return np.append(self._prints, np.uint64(zlib.crc32(self._name.encode())))

    def draw(self) -> Block:
        with progress.bar("Drawing noise"):
            salt = secrets.token_bytes(limits.SALT_BYTES)
            true = self.contents(salt)
            drawn = slots.respond(self._noise, true, self._top_rung)
        first = stock.edition_of(self._blocks[-1]).end if self._blocks else 0
        outline = *self._outline, self._id_case, self._coding
        edition = wire.Edition(salt.hex(), first, self.new_records, self._width, *outline)
        block = self._block(edition, drawn)
        if edition.has_changes:
            block |= self._stored_cells | self._followed(true, np.zeros_like(true))
        return block

    def _block(self, edition: wire.Edition, drawn: list[Codes]) -> Table:
        codes = {stock.codes_name(r): own for r, own in zip(ladder.LADDER, drawn, strict=False)}
        read = {"columns": np.array(self.columns, str), "digest": self._digest}
        return stock.stored(edition) | codes | read

    def _followed(self, reported: Codes, events: Codes) -> Table:
        """What the next edition of changes starts from. It is true, and never leaves the home."""
        return {"reported": reported, "events": events, "month": np.array(this_month())}

    @property
    def _stored_cells(self) -> Table:
        return {CELLS + name: array for name, array in self._cells.arrays().items()}

    def _changes_summary(self) -> dict[str, str]:
        cap, channels = self._top_rung, slots.change_noise(self._IS_SCORE)
        real = slots.true_newcomers(channels, cap, _USUAL_JOINS)
        advice = ". So changes need a high ε: raise `epsilon` to 8, or sell whole editions"
        return {
            "Changes": (
                "each later `peer publish` draws only who joined, left or changed their cell, with "
                f"no --spend-again. A person is followed for {self._events} such `events`. That "
                f"bounds their total at ε = {cap * (1 + 2 * self._events):.2f} for ever: this "
                "draw, and twice each event, since when it came is hidden too. Each edition has "
                "the price of a whole table, and a new learner buys them all. This home keeps "
                "each slot's true cell"
            ),
            "Newcomers": (
                f"if {_USUAL_JOINS:.0%} of a learner's other ids join in an edition, {real:.0%} of "
                f"those that it then takes for newcomers are{advice * (real < 0.5)}"
            ),
        }

    def contents(self, salt: bytes) -> Codes:
        """The true slots."""
        hashed = slots.hashes(salt, self._keys)
        return slots.filled(hashed, self._true, self.new_records, self._width)

    def _meaning(self, rung: float) -> str:
        membership, cell, blind, cells = slots.guesses(
            self._noise, self._cells_to_guess(), self.new_records * self._width, rung
        )
        return (
            f"a learner tells one of your ids from a stranger's {membership:.0%} of the time (a "
            f"blind guess gets 50%), and guesses which of {cells} cells it is in {cell:.0%} of the "
            f"time (a blind guess gets {blind:.0%})"
        )

    def _cells_to_guess(self) -> Codes:
        return self._true

    def _coding_summary(self) -> dict[str, str]:
        lines = {}
        if self._text:
            named = [name for name in self._cells.names(self.columns) if name not in self.columns]
            lines["Public categories"] = (
                f"{', '.join(named)}. They were selected privately: a name that one person alone "
                f"holds gets out with a chance under δ = {categories.LONE_NAME_CHANCE:g}"
            )
        if len(self.columns) > 1 and (kept := self._variance_kept()) < _CROWDED:
            lines["Too many columns"] = (
                f"all {len(self.columns)} share one person's cell, which keeps {kept:.0%} of a "
                "column's variance even before noise. Each further column gives learners less of "
                f"the others. List only the few that matter, or {_SCORE_INSTEAD}"
            )
        return lines

    def _variance_kept(self) -> float:
        """By the cap's cells, in the mean column. Numbers count by rank, as tails would decide."""
        rows = slice(None, None, 1 + len(self._true) // _TRIAL_ROWS)
        cells = self._true[rows] // (LEVELS // slots.cells_at(self._noise, self._top_rung))
        values = recoded(self._table.values[rows], self._text, self._cells.text)
        kept, whole = np.zeros((2, len(self.columns)))
        for source, output in zip(self._cells.sources, self._cells.outputs(values).T, strict=True):
            known = ~np.isnan(output)
            ordered, own = np.sort(output[known]), output[known]
            ranks = (ordered.searchsorted(own) + ordered.searchsorted(own, "right") - len(own)) / 2
            sums, sizes = np.bincount(cells[known], ranks), np.bincount(cells[known]).clip(min=1)
            kept[source] += sums**2 @ (1 / sizes)
            whole[source] += ranks @ ranks
        return float(np.mean(kept / whole.clip(min=1)))

    @property
    def _coding(self) -> str:
        coding = wire.SCORE if self._IS_SCORE else wire.JOINT
        return wire.WITH_CHANGES[coding] if self._events else coding

    @property
    def _noise(self) -> Noise:
        return slots.noise(self.new_records, self._IS_SCORE)

    @property
    def _outline(self) -> tuple[tuple[str, ...], Floats, Floats]:
        return self._cells.names(self.columns), self._cells.centres, self._cells.shares

    @cached_property
    def _cells(self) -> JointCells:
        epsilon = slots.cell_epsilon(self._noise) - _ON_CASE / self.new_records
        return find_cells(self._table.values, self._text, epsilon, self.new_records)

    @cached_property
    def _true(self) -> Codes:
        return self._cells.assign(recoded(self._table.values, self._text, self._cells.text))

    @property
    def _prints(self) -> Hashes:
        """As the ids are written, which is how release 2 took them, and in lower case."""
        keys = self._table.keys
        lowered = [new for old, new in zip(keys, in_case(keys, "lower"), strict=True) if new != old]
        return slots.hashes(b"", [*keys, *lowered])

    @cached_property
    def _digest(self) -> Codes:
        """Of the true table, in any order of its rows. Like a sketch, it never leaves the home."""
        prints = slots.hashes(b"", self._keys)
        order = np.argsort(prints)
        text = sorted(each for each in self._text.items() if each[0] < self._compared)
        digest = hashlib.sha256(repr(text).encode())
        digest.update(prints[order].tobytes())
        for column in self._table.values.T[: self._compared]:
            digest.update(np.where(np.isnan(column), np.inf, column + 0.0)[order].tobytes())
        return np.frombuffer(digest.digest(), np.uint8)
