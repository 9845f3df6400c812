"""The guard against selling by accident what this home has bought."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from peer.base.errors import InputError
from peer.home.holdings import Holding
from peer.home.home import Home
from peer.kinds.selling import Draft


@runtime_checkable
class Named(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...


@runtime_checkable
class Comparable(Protocol):
    def follows(self, holding: Holding) -> bool:
        """Whether a column is one of this holding's as decoded, under any name or unit."""


def refuse_bought(home: Home, draft: Draft) -> None:
    for seller, listing in home.holdings.listed():
        name = home.name_of(seller)
        as_exported = f"{name}.", f"{name}/{listing}."
        is_bought = isinstance(draft, Named) and any(
            column.startswith(as_exported) for column in draft.columns
        )
        if not is_bought and isinstance(draft, Comparable):
            holding = home.holdings.of(seller, listing)
            is_bought = holding is not None and draft.follows(holding)
        if is_bought:
            raise InputError(
                f"a column is what you bought of {name}'s listing {listing}; leave it out, or if "
                "its terms of use let you sell it on, add --spend-again"
            )
