"""Making a draw, the one step that spends privacy.

Invariants:
- a listing's reading settings and top rung are pinned by its first draw;
- records that some earlier draw covers, under any name or times, are drawn again only when the
  owner says `spend_again`;
- so is a first draw of data that this home has bought;
- a draw is in the ledger before anything can be served from it;
- a daemon draws new rows only for a listing that was published as `live`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from peer import kinds, ladder
from peer.base import clock, limits
from peer.base.errors import InputError
from peer.data.files import is_kept
from peer.data.source import Source
from peer.home import config, draws
from peer.home.draws import StoredBlock
from peer.home.events import Drew, Ticked, WentLive
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.kinds.selling import Draft, Exposure
from peer.protocol.scopes import Spans
from peer.seller import controls, live_draws, prices, repeats

PRICE_TITLE = "Guaranteed price"  # in a summary
_PINNED_KEYS = {
    *Source.model_fields,
    *("columns", "release", "separate", "ahead", "gate", "issued", "score_for", "events"),
    *("target", "target_range", "classes", "schema", "person", "rows_per_person"),
} - {"data"}
# These move no time and no id, and a file that grows may bring a mark that has to be declared.
_MAY_CHANGE = ("missing", "marks")
_PRICE_KEYS = {"price", "cost"}


def prepare(
    home: Home,
    settings: SellerSettings,
    *,
    spend_again: bool = False,
    draft: Draft | None = None,
    learner: str = "",
) -> "Publication":
    """Read a listing, and refuse it unless every check passes. The last three read its file.

    The testbed's liars give a `draft` of their own. So does a commission, for one `learner`.
    """
    home.ledger.verify(attachments=False)  # a lost entry could hide an earlier draw
    publication = Publication(home, settings, spend_again, draft, learner)
    for check in (
        publication._check_home_has_room,
        publication._check_agrees_with_peer_toml,
        publication._check_not_withdrawn,
        publication._check_reads_as_first_drawn,
        publication._check_cap_not_raised,
        publication._check_no_first_draw_in_a_copy,
        publication._check_no_changes_in_a_copy,
        publication._check_neither_repeat_nor_resale,
        publication._check_price_can_hold,
    ):
        check()
    return publication


class Publication:
    """A listing that has been read and is ready to draw. Nothing is spent until `commit`."""

    def __init__(
        self,
        home: Home,
        settings: SellerSettings,
        spend_again: bool,
        draft: Draft | None,
        learner: str,
    ) -> None:
        ledger = home.ledger
        self.listing, self._learner = draws.subject_of(settings.name, learner), learner
        self._home, self._spend_again = home, spend_again
        self._kind = kinds.named(settings.kind_name)
        self._given_draft = draft
        self._restored_at = home.restored_at()
        # Before anything is read, so that `commit` notices whatever is drawn meanwhile.
        self._planned_after = ledger.latest(Drew.name)
        self._ticked_through = ledger.latest(Ticked.name)
        self._watched_through = ledger.latest(live_draws.Watched.name)
        self._everything = draws.blocks(ledger)
        self._earlier = [block for block in self._everything if block.entry.subject == self.listing]
        self._withdrawn = controls.withdrawals(ledger, settings.name)
        names = {listed.name.casefold(): listed for listed in home.settings.seller}
        self._listed = names.get(settings.name.casefold())
        self._settings = self._completed(settings)
        # Of this draw.
        self.epsilon = self._earlier[0].drew.epsilon if self._earlier else settings.top_rung

    @property
    def new_records(self) -> int:
        return self._draft.new_records

    @property
    def is_early(self) -> bool:
        """Whether this would be a month's second edition of changes."""
        return self._draft.is_early

    @property
    def total_epsilon(self) -> float:
        """Of these records, over every draw that covers them."""
        if self._draft.is_agreed:  # the totals that the other draws state may have counted it
            stated = repeats.spent([*self._repeated, *self._earlier])
            return max(stated, repeats.summed(self._repeated) + self._each_row)
        is_plain = not self._repeated and self._kind.has_times
        return repeats.spent(self._repeated) + (self.epsilon if is_plain else self._each_row)

    @cached_property
    def consent(self) -> WentLive | None:
        """To live draws, if this publication is what gives it."""
        given = live_draws.consent(self._home, self._settings)
        is_due = given is None or (self._spend_again and given.not_before is not None)
        if self._settings.live and is_due:
            return WentLive(str(self._settings.data), self._not_before)
        return None

    @cached_property
    def exposure(self) -> Exposure | None:
        """What a learner would recover of a series. Measuring it takes a second or so a column."""
        return self._draft.exposure()

    @property
    def summary(self) -> dict[str, str]:
        return self.findings | self._terms() | self.spending

    @property
    def shortfall(self) -> str:
        """Why rows go undrawn, until the owner has seen the restore and resumed. Or else empty."""
        if not (self._draft.skipped_records and controls.is_paused(self._home)):
            return ""
        return (
            f"{self._draft.skipped_records:,} rows of {self.listing} are left out, as this home "
            "was restored and may have drawn them before; run `peer resume` to go on without "
            "them, or add --spend-again"
        )

    @property
    def lacks_price(self) -> bool:
        """Whether this is a new listing whose owner has stated neither `price` nor `cost`."""
        return not (self._listed or _PRICE_KEYS & self._settings.model_fields_set)

    @property
    def tariff(self) -> prices.Tariff:
        """As it will be once this is drawn."""
        if self._earlier and (self._kind.has_times or not self.new_records):
            return prices.Tariff.of(self._settings, self._earlier)
        is_series = self._kind.has_times
        rows = prices.rows_in_30_days(self._draft.new_times) if is_series else self.new_records
        return prices.Tariff(self._settings, self._settings.top_rung, rows)

    def scores(self) -> Iterator["Publication"]:
        """The changes of each score that was commissioned. Commit one before you take the next."""
        if self._settings.release == "changes" and not self._learner:
            for learner in draws.commissioned(self._home.ledger, self.listing):
                yield prepare(
                    self._home, self._settings, spend_again=self._spend_again, learner=learner
                )

    def state_price(self, price: float) -> None:
        """Give a price to a listing that lacks one."""
        values = self._settings.model_dump(exclude_unset=True) | {"price": price}
        priced = config.parse(SellerSettings, values, "publish")
        replace(self.tariff, settings=priced).check()
        self._settings = priced

    def commit(self, along: Callable[[], None] = lambda: None) -> None:
        """`along` runs in the draw's transaction."""
        home, ledger, settings = self._home, self._home.ledger, self._settings
        block = None
        if self.new_records:
            block = {**self._draft.draw(), repeats.SKETCH: repeats.sketch(self._prints)}
        others = sorted({block.entry.subject for block in self._repeated} - {self.listing})
        with ledger.transaction():
            self._check_nothing_drawn_meanwhile()
            along()
            if all(listed.name != settings.name for listed in home.settings.seller):
                home.add_listing(_with_ids(home, settings))
            if block is not None:
                file, reading = str(settings.data), _pinned(settings)
                drew = Drew(self.new_records, self.epsilon, self.total_epsilon, file, reading)
                draws.store(ledger, self.listing, block, drew)
            if others:
                repeats.SpentAgain(others).record(ledger, subject=self.listing)
            if self.consent:
                self.consent.record(ledger, subject=self.listing)
        home.mark_draws()
        ledger.checkpoint()

    # The checks

    def _check_home_has_room(self) -> None:
        if len(self._home.settings.seller) + (not self._listed) > limits.MAX_LISTINGS:
            raise InputError(
                f"a home holds at most {limits.MAX_LISTINGS} listings; "
                f"remove one from {self._home.settings_path}"
            )

    def _check_agrees_with_peer_toml(self) -> None:
        if not self._listed or self._learner:
            return
        home, settings = self._home, self._settings
        # A grown frame is kept as another file. A daemon goes on following the first.
        is_regrown = is_kept(self._listed.data) and is_kept(settings.data) and not settings.live
        listed, given = (
            _with_ids(home, each).model_dump(exclude={"data"} if is_regrown else None)
            for each in (self._completed(self._listed), settings)
        )
        if keys := [f"`{key}`" for key in given if given[key] != listed[key]]:
            raise InputError(
                f"{home.settings_path} already lists {self._listed.name} with other settings "
                f"({', '.join(keys)}); edit them there and run `peer publish` with no file, or "
                "choose another --name"
            )

    def _check_not_withdrawn(self) -> None:
        if self._withdrawn.whole:
            raise InputError(f"{self.listing} was withdrawn; remove its table from peer.toml")

    def _check_reads_as_first_drawn(self) -> None:
        if self._earlier:
            check_pinned(self._settings, self._earlier[0])

    def _check_cap_not_raised(self) -> None:
        if self._settings.top_rung > self.epsilon and not self._learner:
            raise InputError(
                f"{self.listing} was drawn at ε = {ladder.label(self.epsilon)}, and a higher cap "
                "needs a second draw; restore `epsilon`, or publish under a new name with "
                "--spend-again"
            )

    def _check_no_first_draw_in_a_copy(self) -> None:
        if self._restored_at is not None and not (self._earlier or self._spend_again):
            raise InputError(
                "this home is a restored copy, and its original may have drawn these records; "
                "if it did not, or you accept a second draw, add --spend-again"
            )

    def _check_no_changes_in_a_copy(self) -> None:
        is_first_since = self._earlier and self._earlier[-1].entry.at < (self._restored_at or 0)
        if is_first_since and self._draft.is_agreed and self.new_records and not self._spend_again:
            raise InputError(
                "this home is a restored copy, and its original may have drawn later changes, "
                "which would count past `events`; if it did not, add --spend-again"
            )

    def _check_neither_repeat_nor_resale(self) -> None:
        """Both at once, since one flag overrides both."""
        repeated, causes = self._repeated, []
        if self._spend_again:
            return
        if self._draft.is_agreed:
            repeated = [
                block for block in repeated if block.entry.subject not in self._agreed_beside()
            ]
        if repeated:
            causes.append(
                f"these records were already drawn for the listing {repeated[0].entry.subject}; a "
                f"second draw takes their total ε from {repeats.spent(repeated):.2f} to "
                f"{self.total_epsilon:.2f}"
            )
        if source := not self._earlier and repeats.bought_from(self._home, self._draft):
            causes.append(f"a column is what you bought of {source}, whose terms may forbid resale")
        if causes:
            raise InputError(f"{'; also, '.join(causes)}; if you mean that, add --spend-again")

    def _check_price_can_hold(self) -> None:
        self.tariff.check()

    def _check_nothing_drawn_meanwhile(self) -> None:
        ledger = self._home.ledger
        if ledger.latest(Drew.name) != self._planned_after:
            raise InputError("something else was published meanwhile; publish again")
        ticked = live_draws.times_after(ledger, self.listing, self._ticked_through)
        if not (self.new_records and len(ticked)):
            return
        has_watched = live_draws.has_watched(ledger, self.listing, self._watched_through)
        if has_watched or np.isin(ticked, self._draft.new_times).any():
            raise InputError("the daemon drew some of these rows meanwhile; publish again")

    # What the checks and the summary read

    def _completed(self, settings: SellerSettings) -> SellerSettings:
        """With whole paths, and with the listed price if none is given: it may have been typed."""
        paths = {"data": settings.data, "schema": settings.schema}
        update: dict[str, Any] = {key: path and path.resolve() for key, path in paths.items()}
        if self._listed and not _PRICE_KEYS & settings.model_fields_set:
            update |= self._listed.model_dump(include=_PRICE_KEYS, exclude_unset=True)
        settings = settings.model_copy(update=update)
        return controls.as_drawn(settings, self._earlier[0]) if self._earlier else settings

    @cached_property
    def _not_before(self) -> int | None:
        """The time before which this home's original may have drawn rows."""
        if self._restored_at is None or self._spend_again:
            return None
        lead = _lead(self._home, self._settings, self._earlier) if self._kind.has_times else 0
        return self._restored_at + lead

    @cached_property
    def _draft(self) -> Draft:
        if self._given_draft is not None:
            return self._given_draft
        drawn = live_draws.Draws(self._home.ledger, self.listing).blocks()
        draft = self._kind.draft(self._settings, self.epsilon, drawn, self._not_before)
        if self._withdrawn.ranges:
            draft.withhold(Spans.of(self._withdrawn.ranges))
        return draft

    @cached_property
    def _prints(self) -> repeats.Prints:
        prints = self._draft.fingerprints() if self.new_records else np.empty(0, np.uint64)
        return np.unique(prints, return_counts=True)[0]  # with counts it sorts: 100 times as fast

    @cached_property
    def _neighbours(self) -> list[StoredBlock]:
        firsts = {block.entry.subject: block for block in reversed(self._everything)}
        return repeats.of_same_rows(firsts.values(), self._settings)

    @cached_property
    def _repeated(self) -> list[StoredBlock]:
        """The draws of every listing that covers some of these records."""
        draft, sketches = self._draft, repeats.Sketches(self._home.ledger)
        if not (draft.new_records or self.consent):
            return []
        # Any other kind tells of whole rows, if only that they are there.
        columns = draft.columns if self._kind.has_times else ()
        covering = {b.entry.subject for b in self._neighbours if repeats.share_a_column(b, columns)}
        covering |= sketches.holders(self._prints)
        # A stretch of old rows with a few new ones among them may still look as it did.
        if self.listing in covering:
            covering -= {self.listing} - sketches.holders(draft.fingerprints_apart())
        if draft.new_records:
            for name in {b.entry.subject for b in self._everything} - covering - {self.listing}:
                if draft.repeats([b for b in self._everything if b.entry.subject == name]):
                    covering.add(name)
        if self.consent:  # the daemon may have stopped it for being fed what another listing is
            fed = sketches.holders(sketches.live(self.listing))
            covering |= fed - sketches.allowed(self.listing)
        if draft.is_agreed:
            covering.discard(self.listing)
        if self._learner:  # its listing drew only the count, which this draw's ε covers
            covering.discard(self._settings.name)
        return [block for block in self._everything if block.entry.subject in covering]

    def _agreed_beside(self) -> set[str]:
        """The listings whose persons the owner has already let this one share."""
        return repeats.Sketches(self._home.ledger).allowed(self.listing)

    @property
    def _each_row(self) -> float:
        return repeats.loss(self.listing, self.epsilon, _pinned(self._settings))

    # The summary

    @cached_property
    def findings(self) -> dict[str, str]:
        return self._draft.summary() | (self.exposure.lines() if self.exposure else {})

    def _terms(self) -> dict[str, str]:
        rows = self.new_records + sum(block.drew.records for block in self._earlier)
        rows += live_draws.count(self._home.ledger, self.listing)
        risk = (
            "nothing of a commission"
            if self._settings.commissions
            else "only a sample"
            if self._settings.require_firm
            else "a whole purchase, unless you set require_firm = true"
        )
        return {
            PRICE_TITLE: self.tariff.summary(rows),
            "Disputes": f"on its own word, a learner can dispute {risk}",
        }

    @property
    def spending(self) -> dict[str, str]:
        lines, total = {}, self.total_epsilon
        if self.new_records and (self._neighbours or not self._repeated) and not self._learner:
            lines["Total on each row"] = self._total_on_each_row()
        if self._repeated and not self._draft.is_agreed:
            lines["Running total"] = (
                "These records were drawn before. Their total ε goes from "
                f"{repeats.spent(self._repeated):.2f} to {total:.2f}, and that is the guarantee "
                "that will hold. Any exposure above is of this draw alone: a learner with both "
                "recovers more"
            )
        if self._restored_at is not None and self._spend_again:
            lines["Restored"] = (
                f"This home was restored at {clock.iso(self._restored_at)}. If its original drew "
                f"any of these records, their total ε is that draw's plus {total:.2f}."
            )
        elif self._restored_at is not None and self._draft.skipped_records:
            lines["Restored"] = (
                f"This home's ledger was found to be a copy at {clock.iso(self._restored_at)}, and "
                "its original may have drawn the skipped rows. --spend-again draws them anyway"
            )
        if self._settings.live:
            lines["Live"] = (
                f"From now on `peer serve` draws each new row at ε = {ladder.label(self.epsilon)} "
                "without asking, whether it is added to this file or by `peer append`, and streams "
                "it to learners under contract. Set live = false to stop"
            )
        return lines

    def _total_on_each_row(self) -> str:
        names = sorted(first.entry.subject for first in self._neighbours)
        others = (block for block in self._everything if block.entry.subject in names)
        total = self._each_row + repeats.summed(others)
        is_differenced = self._settings.release == "changes" and self._kind.has_times
        twice = ", since a value enters two changes" * is_differenced
        if not names:
            return f"ε = {total:.2f}{twice}. No other listing reads this file"
        return f"ε = {total:.2f}, over this listing of the file and {', '.join(names)}{twice}"


def _lead(home: Home, settings: SellerSettings, earlier: list[StoredBlock]) -> int:
    """How far past the clock a series' rows may be drawn, as forecasts are."""
    step = int(earlier[0]["step"])
    seen = (int(block["times"].max()) - block.entry.at for block in earlier)
    live = live_draws.longest_lead(home.ledger, settings.name)
    lead = max(settings.steps_ahead(step) * step, live, *seen)
    return lead and lead + step


def check_pinned(settings: SellerSettings, first: StoredBlock) -> None:
    pinned: dict[str, Any] = {"spelling": settings.spelling} | first.drew.reading
    for key, now in sorted(_pinned(settings).items()):
        # A key that is newer than the draw had, in effect, its default.
        then = pinned[key] if key in pinned else SellerSettings.model_fields[key].default
        is_free = key in _MAY_CHANGE or (key == "ignore" and kinds.named(pinned["kind"]).has_times)
        if then != now and not is_free:
            was = "unset" if then in (None, []) or then is False else repr(then)
            raise InputError(
                f"`{key}` was {was} when {settings.name} was drawn, and reading the file another "
                "way would draw its records again; restore it, or publish under a new name"
            )


def _with_ids(home: Home, settings: SellerSettings) -> SellerSettings:
    """A peer chooses its own name, so an access list keeps the id that has that name now."""
    lists = {key: home.trust.as_ids(getattr(settings, key)) for key in ("may_measure", "may_buy")}
    return settings.model_copy(update=lists)


def _pinned(settings: SellerSettings) -> dict[str, Any]:
    implied = {"kind": settings.kind_name, "commissions": settings.commissions > 0}
    return settings.model_dump(mode="json", include=_PINNED_KEYS) | implied
