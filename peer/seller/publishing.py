"""Making a draw, the one step that spends privacy.

Invariants:
- a listing's reading settings and top rung are pinned by its first draw;
- records that some earlier draw covers, under any name or times, are drawn again only when the
  owner says `spend_again`;
- a draw is in the ledger before anything can be served from it;
- a daemon draws new rows only for a listing that was published as `live`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import kinds, ladder
from peer.base import clock, limits
from peer.base.errors import InputError
from peer.data.source import Source
from peer.home import draws
from peer.home.draws import StoredBlock
from peer.home.events import Drew, Ticked, WentLive
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.kinds.selling import Blocks, Draft
from peer.seller import controls, live_draws

_LISTING_KEYS = (
    "columns",
    "target",
    "target_range",
    "classes",
    "schema",
    "ahead",
    "issued",
    "person",
    "rows_per_person",
)
_PINNED_KEYS = {*Source.model_fields, *_LISTING_KEYS} - {"data"}
_SKETCH = "sketch"
# Enough fingerprints to know a short extract by, and too few to rebuild a long series from.
_SKETCH_LEAST, _SKETCH_ONE_IN = 1_024, 8

MakeDraft = Callable[[SellerSettings, float, Blocks, int | None], Draft]


@dataclass(frozen=True)
class Publication:
    """A listing that has been read and is ready to draw. Nothing is spent until `commit`."""

    listing: str
    new_records: int
    epsilon: float  # of this draw
    total_epsilon: float  # of these records, over every draw that covers them
    summary: dict[str, str]
    consent: WentLive | None  # to live draws, if this publication is what gives it
    _home: Home = field(repr=False)
    _settings: SellerSettings = field(repr=False)
    _draft: Draft = field(repr=False)
    _sketch: NDArray[np.uint64] = field(repr=False)
    _planned_after: int = field(repr=False)
    _ticked_through: int = field(repr=False)

    def commit(self) -> None:
        home, settings = self._home, self._settings
        block = {**self._draft.draw(), _SKETCH: self._sketch} if self.new_records else None
        with home.ledger.transaction():
            if home.ledger.latest(Drew.name) != self._planned_after:
                raise InputError("something else was published meanwhile; publish again")
            ticked = live_draws.times_after(home.ledger, settings.name, self._ticked_through)
            if block is not None and len(ticked) and np.isin(ticked, block["times"]).any():
                raise InputError("the daemon drew some of these rows meanwhile; publish again")
            if all(listed.name != settings.name for listed in home.settings.seller):
                home.add_listing(settings)
            if block is not None:
                file = str(settings.data)
                drew = Drew(
                    self.new_records, self.epsilon, self.total_epsilon, file, _pinned(settings)
                )
                draws.store(home.ledger, settings.name, block, drew)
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
    everything = draws.blocks(home.ledger)
    earlier = [block for block in everything if block.entry.subject == settings.name]
    top_rung = settings.top_rung
    if controls.withdrawals(home.ledger, settings.name).whole:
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
    make_draft = make_draft or kinds.named(settings.kind_name).draft
    draft = make_draft(settings, top_rung, drawn, not_before)
    prints = draft.fingerprints() if draft.new_records else np.empty(0, np.uint64)
    prints = np.unique(prints, return_counts=True)[0]  # with counts it sorts: 100 times as fast
    given = live_draws.consent(home, settings)
    consent = None
    if settings.live and (given is None or (spend_again and given.not_before is not None)):
        consent = WentLive(str(settings.data), not_before)
    drawn_live = {
        listing
        for listing in {block.entry.subject for block in everything}
        if _any_among(live_draws.sketch(home.ledger, listing), prints)
    }
    repeats = [
        block
        for block in (everything if draft.new_records or consent else ())
        if block.entry.subject in drawn_live or _covers(block, settings, prints)
    ]
    spent = _spent(repeats)
    if repeats and not spend_again:
        raise InputError(
            f"these records were already drawn for the listing {repeats[0].entry.subject}; a "
            f"second draw takes their total ε from {spent:.2f} to {spent + top_rung:.2f}; "
            "if you mean that, add --spend-again"
        )
    summary = draft.summary()
    if repeats:
        summary["Running total"] = (
            f"These records were drawn before. Their total ε goes from {spent:.2f} to "
            f"{spent + top_rung:.2f}, and that is the guarantee that will hold."
        )
    if restored_at is not None and spend_again:
        summary["Restored"] = (
            f"This home was restored at {clock.iso(restored_at)}. If its original drew any of "
            f"these records, their total ε is that draw's plus {spent + top_rung:.2f}."
        )
    if settings.live:
        summary["Live"] = (
            f"From now on `peer serve` draws each new row at ε = {ladder.label(top_rung)} without "
            "asking, whether it is added to this file or by `peer append`, and streams it to "
            "learners under contract. Set live = false to stop"
        )
    return Publication(
        settings.name,
        draft.new_records,
        top_rung,
        spent + top_rung,
        summary,
        consent,
        home,
        settings,
        draft,
        prints[: max(_SKETCH_LEAST, len(prints) // _SKETCH_ONE_IN)],
        planned_after,
        ticked_through,
    )


def check_pinned(settings: SellerSettings, first: StoredBlock) -> None:
    pinned = first.drew.reading
    for key, now in sorted(_pinned(settings).items()):
        # A key that is newer than the draw had, in effect, its default.
        then = pinned[key] if key in pinned else SellerSettings.model_fields[key].default
        if then != now:
            was = "unset" if then in (None, []) else repr(then)
            raise InputError(
                f"`{key}` was {was} when {settings.name} was drawn, and reading the file another "
                "way would draw its records again; restore it, or publish under a new name"
            )


def _check_against_file(home: Home, settings: SellerSettings) -> None:
    names = {listed.name for listed in home.settings.seller}
    if len(names | {settings.name}) > limits.MAX_LISTINGS:
        raise InputError(
            f"a home holds at most {limits.MAX_LISTINGS} listings; "
            f"remove one from {home.settings_path}"
        )
    for listed in home.settings.seller:
        if listed.name.casefold() == settings.name.casefold() and (
            listed.model_dump() != settings.model_dump(include=set(SellerSettings.model_fields))
        ):
            raise InputError(
                f"{home.settings_path} already lists {listed.name} with other settings; edit them "
                "there and run `peer publish` with no file, or choose another --name"
            )


def _pinned(settings: SellerSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", include=_PINNED_KEYS) | {"kind": settings.kind_name}


def _covers(block: StoredBlock, settings: SellerSettings, prints: NDArray[np.uint64]) -> bool:
    """Whether an earlier draw holds some of these records: by content, or else by their place."""
    if _any_among(block[_SKETCH], prints):
        return True
    if block.entry.subject == settings.name or block.drew.file != str(settings.data):
        return False
    drawn = {str(column).casefold() for column in block.drew.reading["columns"]}
    wanted = {str(column).casefold() for column in settings.columns}
    return not drawn or not wanted or bool(drawn & wanted)


def _any_among(sketch: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> bool:
    return bool((ordered.searchsorted(sketch) != ordered.searchsorted(sketch, "right")).any())


def _spent(repeats: list[StoredBlock]) -> float:
    """A bound on the ε spent on any one record. A listing's first draws cover distinct records."""
    by_listing = sum({block.entry.subject: block.drew.epsilon for block in repeats}.values())
    return max([by_listing, *(block.drew.total_epsilon for block in repeats)])
