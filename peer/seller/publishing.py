"""Making a draw, the one step that spends privacy.

Invariants:
- a listing's reading settings and top rung are pinned by its first draw;
- records that some earlier draw covers, under any name or times, are drawn again only when the
  owner says `spend_again`;
- so is a first draw of data that this home has bought;
- a draw is in the ledger before anything can be served from it;
- a daemon draws new rows only for a listing that was published as `live`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import kinds, ladder
from peer.base import clock, limits
from peer.base.errors import InputError
from peer.data.frames import is_kept
from peer.data.source import Source
from peer.home import draws
from peer.home.draws import StoredBlock
from peer.home.events import Drew, Ticked, WentLive
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.kinds.exposure import Exposure, Growing, Itemised
from peer.kinds.selling import Blocks, Draft
from peer.protocol.scopes import Spans
from peer.seller import controls, live_draws, prices, repeats, resale

_PINNED_KEYS = {
    *Source.model_fields,
    *("columns", "release", "separate", "ahead", "issued"),
    *("target", "target_range", "classes", "schema", "person", "rows_per_person"),
} - {"data"}
_MOVE_NO_TIME = ("missing", "ignore")  # so a series may change them

MakeDraft = Callable[[SellerSettings, float, Blocks, int | None], Draft]


@dataclass(frozen=True)
class Publication:
    """A listing that has been read and is ready to draw. Nothing is spent until `commit`."""

    listing: str
    new_records: int
    epsilon: float  # of this draw
    total_epsilon: float  # of these records, over every draw that covers them
    consent: WentLive | None  # to live draws, if this publication is what gives it
    _notes: dict[str, str] = field(repr=False)
    _repeated: list[str] = field(repr=False)  # the listings that cover some of these records
    _home: Home = field(repr=False)
    _settings: SellerSettings = field(repr=False)
    _draft: Draft = field(repr=False)
    _sketch: NDArray[np.uint64] = field(repr=False)
    _planned_after: int = field(repr=False)
    _ticked_through: int = field(repr=False)
    _watched_through: int = field(repr=False)

    @cached_property
    def exposure(self) -> Exposure | None:
        """What a learner would recover of a series. Measuring it takes a second or so a column."""
        return self._draft.exposure() if isinstance(self._draft, Itemised) else None

    @cached_property
    def summary(self) -> dict[str, str]:
        measured = self.exposure.lines() if self.exposure else {}
        return self._draft.summary() | measured | self._notes

    def commit(self) -> None:
        home, settings = self._home, self._settings
        block = {**self._draft.draw(), repeats.SKETCH: self._sketch} if self.new_records else None
        with home.ledger.transaction():
            if home.ledger.latest(Drew.name) != self._planned_after:
                raise InputError("something else was published meanwhile; publish again")
            ticked = live_draws.times_after(home.ledger, settings.name, self._ticked_through)
            if (
                block is not None
                and len(ticked)
                and (
                    np.isin(ticked, block["times"]).any()
                    or live_draws.has_watched(home.ledger, settings.name, self._watched_through)
                )
            ):
                raise InputError("the daemon drew some of these rows meanwhile; publish again")
            if all(listed.name != settings.name for listed in home.settings.seller):
                home.add_listing(_with_ids(home, settings))
            if block is not None:
                file = str(settings.data)
                drew = Drew(
                    self.new_records, self.epsilon, self.total_epsilon, file, _pinned(settings)
                )
                draws.store(home.ledger, settings.name, block, drew)
            if self._repeated:
                repeats.SpentAgain(self._repeated).record(home.ledger, subject=settings.name)
            if self.consent:
                self.consent.record(home.ledger, subject=settings.name)
        home.ledger.checkpoint()


def prepare(
    home: Home,
    settings: SellerSettings,
    *,
    spend_again: bool = False,
    make_draft: MakeDraft | None = None,
) -> Publication:
    paths = {"data": settings.data, "schema": settings.schema}
    settings = settings.model_copy(update={key: p and p.resolve() for key, p in paths.items()})
    _check_against_file(home, settings)
    home.ledger.verify(attachments=False)  # a lost entry could hide an earlier draw
    planned_after = home.ledger.latest(Drew.name)
    ticked_through = home.ledger.latest(Ticked.name)
    watched_through = home.ledger.latest(live_draws.Watched.name)
    everything = draws.blocks(home.ledger)
    earlier = [block for block in everything if block.entry.subject == settings.name]
    top_rung = settings.top_rung
    withdrawn = controls.withdrawals(home.ledger, settings.name)
    if withdrawn.whole:
        raise InputError(f"{settings.name} was withdrawn; remove its table from peer.toml")
    if earlier:
        check_pinned(settings, earlier[0])
        top_rung = earlier[0].drew.epsilon
        if settings.top_rung > top_rung:
            raise InputError(
                f"{settings.name} was drawn at ε = {ladder.label(top_rung)}, and a higher cap "
                "needs a second draw; restore `epsilon`, or publish under a new name with "
                "--spend-again"
            )
    restored_at = home.restored_at()
    not_before = None if spend_again else restored_at
    drawn = live_draws.Draws(home.ledger, settings.name).blocks()
    if not_before is not None and not drawn:
        raise InputError(
            "this home is a restored copy, and its original may have drawn these records; "
            "if it did not, or you accept a second draw, add --spend-again"
        )
    kind = kinds.named(settings.kind_name)
    if not_before is not None and kind.has_times:
        not_before += _lead(home, settings, earlier)
    draft = (make_draft or kind.draft)(settings, top_rung, drawn, not_before)
    if withdrawn.ranges and isinstance(draft, Growing):
        draft.withhold(Spans.of(withdrawn.ranges))
    prints = draft.fingerprints() if draft.new_records else np.empty(0, np.uint64)
    prints = np.unique(prints, return_counts=True)[0]  # with counts it sorts: 100 times as fast
    given = live_draws.consent(home, settings)
    consent = None
    if settings.live and (given is None or (spend_again and given.not_before is not None)):
        consent = WentLive(str(settings.data), not_before)
    firsts = {block.entry.subject: block for block in reversed(everything)}
    neighbours = repeats.of_same_rows(firsts.values(), settings)
    columns = draft.columns if isinstance(draft, Itemised) else ()
    covering = {b.entry.subject for b in neighbours if repeats.share_a_column(b, columns)}
    sketches = repeats.Sketches(home.ledger)
    covering |= sketches.holders(prints)
    # A stretch of old rows with a few new ones among them may still look as it did.
    if settings.name in covering and isinstance(draft, Growing):
        covering -= {settings.name} - sketches.holders(draft.fingerprints_apart())
    if isinstance(draft, Itemised) and draft.new_records:
        for name in firsts.keys() - covering - {settings.name}:
            if draft.repeats([block for block in everything if block.entry.subject == name]):
                covering.add(name)
    if consent:  # the daemon may have stopped it for being fed what another listing is
        covering |= sketches.holders(sketches.live(settings.name)) - sketches.allowed(settings.name)
    repeated = [
        b for b in everything if b.entry.subject in covering and (draft.new_records or consent)
    ]
    spent, each_row = repeats.spent(repeated), top_rung * repeats.weight(settings.release)
    total = spent + (each_row if repeated else top_rung)
    if not spend_again:
        causes = []
        if repeated:
            causes.append(
                f"these records were already drawn for the listing {repeated[0].entry.subject}; a "
                f"second draw takes their total ε from {spent:.2f} to {total:.2f}"
            )
        if source := not drawn and resale.bought_from(home, draft):
            causes.append(f"a column is what you bought of {source}, whose terms may forbid resale")
        if causes:
            raise InputError(f"{'; also, '.join(causes)}; if you mean that, add --spend-again")
    rows = sum(block.drew.records for block in earlier) + draft.new_records
    rows += live_draws.count(home.ledger, settings.name)
    if kinds.named(settings.kind_name).has_editions:
        rows = draft.new_records or earlier[-1].drew.records
    notes = {
        "Guaranteed price": prices.guaranteed(settings, min(settings.top_rung, top_rung), rows)
    }
    if draft.new_records and (neighbours or not repeated):
        notes["Total on each row"] = _total(everything, neighbours, each_row, settings)
    if repeated:
        notes["Running total"] = (
            f"These records were drawn before. Their total ε goes from {spent:.2f} to "
            f"{total:.2f}, and that is the guarantee that will hold. Any exposure "
            "above is of this draw alone: a learner with both recovers more"
        )
    if restored_at is not None and spend_again:
        notes["Restored"] = (
            f"This home was restored at {clock.iso(restored_at)}. If its original drew any of "
            f"these records, their total ε is that draw's plus {total:.2f}."
        )
    if settings.live:
        notes["Live"] = (
            f"From now on `peer serve` draws each new row at ε = {ladder.label(top_rung)} without "
            "asking, whether it is added to this file or by `peer append`, and streams it to "
            "learners under contract. Set live = false to stop"
        )
    return Publication(
        settings.name,
        draft.new_records,
        top_rung,
        total,
        consent,
        notes,
        sorted({block.entry.subject for block in repeated} - {settings.name}),
        home,
        settings,
        draft,
        repeats.sketch(prints),
        planned_after,
        ticked_through,
        watched_through,
    )


def _total(
    everything: list[StoredBlock], others: list[StoredBlock], own: float, settings: SellerSettings
) -> str:
    names = sorted(first.entry.subject for first in others)
    total = own + repeats.summed(block for block in everything if block.entry.subject in names)
    twice = ", since a value enters two changes" * (settings.release == "changes")
    if not names:
        return f"ε = {total:.2f}{twice}. No other listing reads this file"
    return f"ε = {total:.2f}, over this listing of the file and {', '.join(names)}{twice}"


def _lead(home: Home, settings: SellerSettings, earlier: list[StoredBlock]) -> int:
    """How far past the clock a series' rows may be drawn, as forecasts are."""
    step = int(earlier[0]["step"])
    seen = (int(block["times"].max()) - block.entry.at for block in earlier)
    live = live_draws.longest_lead(home.ledger, settings.name)
    lead = max(settings.ahead * step, live, *seen)
    return lead and lead + step


def check_pinned(settings: SellerSettings, first: StoredBlock) -> None:
    pinned = first.drew.reading
    for key, now in sorted(_pinned(settings).items()):
        # A key that is newer than the draw had, in effect, its default.
        then = pinned[key] if key in pinned else SellerSettings.model_fields[key].default
        if then != now and not (key in _MOVE_NO_TIME and kinds.named(pinned["kind"]).has_times):
            was = "unset" if then in (None, []) else repr(then)
            raise InputError(
                f"`{key}` was {was} when {settings.name} was drawn, and reading the file another "
                "way would draw its records again; restore it, or publish under a new name"
            )


def _with_ids(home: Home, settings: SellerSettings) -> SellerSettings:
    """A peer chooses its own name, so an access list keeps the id that has that name now."""
    lists = {key: home.trust.as_ids(getattr(settings, key)) for key in ("may_measure", "may_buy")}
    return settings.model_copy(update=lists)


def _check_against_file(home: Home, settings: SellerSettings) -> None:
    names = {listed.name for listed in home.settings.seller}
    if len(names | {settings.name}) > limits.MAX_LISTINGS:
        raise InputError(
            f"a home holds at most {limits.MAX_LISTINGS} listings; "
            f"remove one from {home.settings_path}"
        )
    for listed in home.settings.seller:
        # A grown frame is kept as another file. A daemon goes on following the first.
        is_regrown = is_kept(listed.data) and is_kept(settings.data) and not settings.live
        keys = set(SellerSettings.model_fields) - ({"data"} if is_regrown else set())
        if listed.name.casefold() == settings.name.casefold() and (
            _with_ids(home, listed).model_dump(include=keys)
            != _with_ids(home, settings).model_dump(include=keys)
        ):
            raise InputError(
                f"{home.settings_path} already lists {listed.name} with other settings; edit them "
                "there and run `peer publish` with no file, or choose another --name"
            )


def _pinned(settings: SellerSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", include=_PINNED_KEYS) | {"kind": settings.kind_name}
