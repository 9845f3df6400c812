"""Keyed listings on the seller's side: an edition of a table, and its one draw.

Invariants of editions of changes, which hold only the slots whose content has changed:
- the salt, the size and the cells stay as they were first drawn, so a person stays in one slot;
- every slot is noised in every edition, and shows nobody unless it has an event;
- a slot has at most `events` of those, and is then no longer followed.
"""

import hashlib
import secrets
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import clock, limits, progress
from peer.base.archive import from_arrays, to_arrays
from peer.base.errors import InputError
from peer.base.types import Table
from peer.data.keyed import Keyed, read_keyed
from peer.data.layout import quote
from peer.data.marks import meanings, refuse_undeclared
from peer.data.spelling import category, count_in_upper_case, in_case
from peer.home.settings import SellerSettings
from peer.kinds.keyed import stock, wire
from peer.kinds.selling import Block, Blocks, Draft
from peer.privacy import categories, levels, slots
from peer.privacy.cells import JointCells, find_cells, recoded
from peer.privacy.mechanisms import noisy_counts
from peer.privacy.response import LEVELS, Noise
from peer.privacy.scorecard import Scorecard
from peer.privacy.slots import Codes, Hashes

_NOT_FOR_KEYED = ("label", "target", "target_range", "person", "delay")
_CELLS = "cells"  # in the first block of a listing of changes
_FEWEST_IDS = 500
_USUAL_JOINS = 0.01
_CROWDED = 0.5  # the share of a column's variance that cells keep, under which they hold too many
_TRIAL_ROWS = 2**15
_ON_CASE = 20  # ε times the records: a table whose ids are all in one case keeps that case
_ON_RENAMING = 0.2  # the ε of the noise in the count that stops an edition of changes
_SCORE_INSTEAD = (
    "sell one score that is fitted to them: to a column of your own with `score_for`, or to each "
    "learner's labels with `commissions`"
)


def _this_month() -> str:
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

    The count and any joint cells are settled once, so that the summary says what will be public.
    The table is read from the listing's file unless one is given.
    """

    _CODING = wire.JOINT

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
        if self._is_score:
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
            f"to trusted peers: {'the column names, ' * (not self._is_score)}a noisy count of the "
            f"ids ({self.new_records:,}), by which it is priced, and a noisy outline of 16 cells"
        )
        if self._preview_rung:
            lines["Public"] += ". One id in eight can be looked up free, in the preview"
        lines |= self._changes_summary()
        if changed := sum(map(str.__ne__, self._keys, self._table.keys)):
            lines["Case of ids"] = (
                f"{changed:,} were put in {self._id_case} case. A learner of release 2 finds them "
                "only if its file has them so; `spelling = 2` keeps each as it is"
            )
        lines["Look-ups"] = (
            "no id leaves, but a learner can look up anyone whose id it knows or can guess. "
            "ε covers whether they are in your table, as well as their values"
        )
        return lines | self._cells_summary()

    def fingerprints(self) -> Hashes:
        """The same persons lose privacy again whatever their columns, if only of membership.

        Ids count as they are written, which is how release 2 took them, and in lower case. The last
        hash is small enough to be in every sketch, so that a listing's editions always add up.
        """
        keys = self._table.keys
        lowered = [new for old, new in zip(keys, in_case(keys, "lower"), strict=True) if new != old]
        persons = slots.hashes(b"", [*keys, *lowered])
        return np.append(persons, np.uint64(zlib.crc32(self._name.encode())))

    def draw(self) -> Block:
        salt, coding = secrets.token_bytes(limits.SALT_BYTES), self._CODING
        first = stock.edition_of(self._blocks[-1]).end if self._blocks else 0
        edition = wire.Edition(
            salt=salt.hex(),
            first=first,
            records=self.new_records,
            width=self._width,
            names=self._cells.names(self.columns),
            centres=self._cells.centres,
            shares=self._cells.shares,
            id_case=self._id_case,
            coding=wire.WITH_CHANGES[coding] if self._events else coding,
        )
        block = self._noised(edition, true := self.contents(salt), self._noise)
        if edition.has_changes:
            block |= to_arrays(self._cells, _CELLS) | _followed(true, np.zeros_like(true))
        return block

    def contents(self, salt: bytes) -> Codes:
        """The true slots."""
        hashed = slots.hashes(salt, self._keys)
        return slots.filled(hashed, self._true, self.new_records, self._width)

    def _noised(self, edition: wire.Edition, true: Codes, noise: Noise) -> Table:
        with progress.bar("Drawing noise"):
            drawn = slots.respond(noise, true, self._top_rung)
        codes = {stock.codes_name(r): own for r, own in zip(ladder.LADDER, drawn, strict=False)}
        read = {"columns": np.array(self.columns, str), "digest": self._digest}
        return stock.stored(edition) | codes | read

    def _changes_summary(self) -> dict[str, str]:
        if not self._events:
            return {}
        cap = self._top_rung
        real = slots.true_newcomers(slots.change_noise(self._is_score), cap, _USUAL_JOINS)
        advice = ". So changes need a high ε: raise `epsilon` to 8, or sell whole editions"
        return {
            "Changes": (
                "each later `peer publish` draws only who joined, left or changed their cell, with "
                f"no --spend-again. A person is followed for {self._events} such `events`. That "
                f"bounds their total at ε = {cap * (1 + 2 * self._events):.2f} for ever: this "
                "draw, and twice each event, since when it came is hidden too. Each edition has "
                "the price of a whole table, and a new learner buys them all. A month's first "
                "edition is drawn whatever the table holds, but a further one shows that it has "
                "changed. This home keeps each slot's true cell"
            ),
            "Newcomers": (
                f"if {_USUAL_JOINS:.0%} of a learner's other ids join in an edition, {real:.0%} of "
                f"those that it then takes for newcomers are{advice * (real < 0.5)}"
            ),
        }

    def _guesses(self, cells: Codes) -> dict[str, str]:
        """What a learner can tell of one person, if these are the persons' cells."""
        lines = {}
        for title, rung in (("cap", self._top_rung), ("preview", self._preview_rung)):
            if rung:
                right = slots.guesses(self._noise, cells, self.new_records * self._width, rung)
                membership, cell, blind, count = right
                lines[f"At the {title}, ε = {ladder.label(rung)}"] = (
                    f"a learner tells one of your ids from a stranger's {membership:.0%} of the "
                    f"time (a blind guess gets 50%), and guesses which of {count} cells it is in "
                    f"{cell:.0%} of the time (a blind guess gets {blind:.0%})"
                )
        return lines

    def _cells_summary(self) -> dict[str, str]:
        cells, lines = self._cells, self._guesses(self._true)
        assert isinstance(cells, JointCells)
        if self._text:
            named = [name for name in cells.names(self.columns) if name not in self.columns]
            lines["Public categories"] = (
                f"{', '.join(named)}. They were selected privately: a name that one person alone "
                f"holds gets out with a chance under δ = {categories.LONE_NAME_CHANCE:g}"
            )
        if len(self.columns) > 1 and (kept := self._variance_kept(cells)) < _CROWDED:
            lines["Too many columns"] = (
                f"all {len(self.columns)} share one person's cell, which keeps {kept:.0%} of a "
                "column's variance even before noise. Each further column gives learners less of "
                f"the others. List only the few that matter, or {_SCORE_INSTEAD}"
            )
        return lines

    def _variance_kept(self, found: JointCells) -> float:
        """By the cap's cells, in the mean column. Numbers count by rank, as tails would decide."""
        rows = slice(None, None, 1 + len(self._true) // _TRIAL_ROWS)
        cells = self._at_the_cap(self._true[rows])
        values = recoded(self._table.values[rows], self._text, found.text)
        kept, whole = np.zeros((2, len(self.columns)))
        for source, output in zip(found.sources, found.outputs(values).T, strict=True):
            known = ~np.isnan(output)
            ordered, own = np.sort(output[known]), output[known]
            ranks = (ordered.searchsorted(own) + ordered.searchsorted(own, "right") - len(own)) / 2
            sums, sizes = np.bincount(cells[known], ranks), np.bincount(cells[known]).clip(min=1)
            kept[source] += sums**2 @ (1 / sizes)
            whole[source] += ranks @ ranks
        return float(np.mean(kept / whole.clip(min=1)))

    def _at_the_cap(self, cells: Codes) -> Codes:
        return cells // (LEVELS // slots.cells_at(self._noise, self._top_rung))

    @property
    def _is_score(self) -> bool:
        return self._CODING == wire.SCORE

    @property
    def _noise(self) -> Noise:
        return slots.noise(self.new_records, self._is_score)

    @cached_property
    def _cells(self) -> JointCells | Scorecard:
        epsilon = slots.cell_epsilon(self._noise) - _ON_CASE / self.new_records
        return find_cells(self._table.values, self._text, epsilon, self.new_records)

    @cached_property
    def _true(self) -> Codes:
        return self._cells.assign(self._table.values, self._text)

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


def _followed(reported: Codes, events: Codes) -> Table:
    """What the next edition of changes starts from. It is true, and never leaves the home."""
    return {"reported": reported, "events": events, "month": np.array(_this_month())}


class ChangesDraft(KeyedDraft):
    """It draws if the table differs at all, and in each new month even if it does not.

    So that a monthly edition is there says nothing of the table.
    """

    is_agreed = True

    def __init__(self, settings: SellerSettings, top_rung: float, blocks: Blocks) -> None:
        self._edition, self._cells = stock.edition_of(blocks[0]), from_arrays(blocks[0], _CELLS)
        text = [settings.columns[at] for at in self._cells.text]  # those that were text at first
        reading = settings.model_copy(update={"categorical": text})
        table = read_keyed(reading, settings.columns, text=text)
        super().__init__(settings, top_rung, blocks, table)
        if self.new_records:
            self._check_no_category_renamed(settings)

    def _check_no_category_renamed(self, settings: SellerSettings) -> None:
        """Only a noisy count decides, or a missing edition could tell of one person."""
        declared = {category(meant, settings.spelling) for meant in meanings(settings).values()}
        suspects = [each for each in self._moves_to_unknown() if each[2] not in declared]
        count, at, name = max(suspects, default=(0, 0, ""))
        noisy = noisy_counts(np.array([count]), 2, _ON_RENAMING)[0]
        if name and noisy > categories.threshold(_ON_RENAMING, categories.LONE_NAME_CHANCE):
            known = ", ".join(map(quote, self._cells.text[at]))
            raise InputError(
                f"many persons now have {quote(name)} in column {quote(self.columns[at])}, whose "
                f"categories were first drawn as {known}; each would use up one of their `events` "
                f'to become unknown. If it is one of those, correct the file, or add "{name}=THAT '
                f'ONE" to `marks` in peer.toml. If it is new, add "{name}={name}" to draw it as '
                "unknown, or publish under a new name"
            )

    def _moves_to_unknown(self) -> Iterator[tuple[int, int, str]]:
        """A count, a column and a name, for each category that the cells do not know.

        The count is of its holders who change their cell, less what usual change explains: as many
        as keep theirs, or as hold the rarest known category, which it did not outnumber at first.
        One person is in one slot, and so moves any count by at most 2.
        """
        hashed = slots.hashes(bytes.fromhex(self._edition.salt), self._keys)
        order, reported = np.argsort(hashed), self._blocks[-1]["reported"].ravel()
        own, first = np.unique(slots.slots_of(hashed[order], len(reported)), return_index=True)
        was_there = reported[own] != slots.ABSENT
        rows, moves = order[first][was_there], self._step[0].ravel()[own][was_there] < slots.ABSENT
        for at, known in self._cells.text.items():
            names, places = self._text[at], self._table.values[rows, at]
            places = np.nan_to_num(places, nan=len(names)).astype(np.intp)
            held = Counter(dict(zip(names, np.bincount(places).tolist(), strict=False)))
            rarest = min((held[name] for name in known), default=0)
            for name, moved in zip(names, np.bincount(places[moves]).tolist(), strict=False):
                if known and name not in known:
                    yield moved - min(held[name] - moved, rarest), at, name

    def _repeats(self, last: Block) -> bool:
        return super()._repeats(last) and self.is_early

    @property
    def is_early(self) -> bool:
        return str(self._blocks[-1]["month"]) == _this_month()

    @cached_property
    def new_records(self) -> int:
        return 0 if self._is_drawn else self._edition.records

    def summary(self) -> dict[str, str]:
        if not self.new_records:
            return super().summary()
        shown, _, events = self._step
        return self._table.summary() | {
            "Edition": (
                f"{len(self._blocks) + 1}, of changes: {np.sum(shown < slots.ABSENT):,} joined or "
                f"changed their cell, and {np.sum(shown == slots.LEFT):,} left. Those counts stay "
                "here, as every edition has one size. It is within the total that you agreed to"
            ),
            "No longer followed": (
                f"{np.sum(events >= self._events):,}, who have had their {self._events} `events`. "
                "Learners keep what they last saw of them"
            ),
        }

    def draw(self) -> Block:
        shown, reported, events = self._step
        edition = replace(self._edition, first=len(self._blocks) * self.new_records)
        return self._noised(edition, shown, edition.change_noise) | _followed(reported, events)

    @cached_property
    def _step(self) -> tuple[Codes, Codes, Codes]:
        now, last = self.contents(bytes.fromhex(self._edition.salt)), self._blocks[-1]
        return slots.changes(last["reported"], last["events"], now, self._events)
