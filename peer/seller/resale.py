"""The guard against selling by accident what this home has bought."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from peer.home.holdings import Holding
from peer.home.home import Home
from peer.kinds.selling import Draft
from peer.protocol.listings import outline


@runtime_checkable
class Named(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...


@runtime_checkable
class Comparable(Protocol):
    def follows(self, holding: Holding) -> bool:
        """Whether a column is one of this holding's as decoded, under any name or unit."""


def bought_from(home: Home, draft: Draft) -> str | None:
    """The listing of another's that one of the draft's columns was bought from, in words."""
    columns = set(draft.columns if isinstance(draft, Named) else ())
    for seller, listing in home.holdings.listed():
        name, holding = home.name_of(seller), home.holdings.of(seller, listing)
        if holding is None:
            continue
        sold = (*outline(holding.listing).names, *holding.listing.keyed_listing.names)
        exported = {f"{own}.{column}" for own in (name, f"{name}/{listing}") for column in sold}
        if columns & exported or (isinstance(draft, Comparable) and draft.follows(holding)):
            return f"{name}'s listing {listing}"
    return None
