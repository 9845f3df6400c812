"""Sellers of columns by id that misbehave, for the testbed alone."""

from dataclasses import replace

import numpy as np

from peer.data.keyed import read_keyed
from peer.home.settings import SellerSettings
from peer.kinds.keyed.draft import KeyedDraft
from peer.kinds.keyed.wire import preview_records
from peer.kinds.selling import Draft, Stock
from peer.privacy.slots import ABSENT, Codes

_PADDING = 3


class _Switching(KeyedDraft):
    """Beyond the preview it still has the right ids, but each with another's cell."""

    def contents(self, salt: bytes) -> Codes:
        true = super().contents(salt)
        hidden = true[preview_records(len(true)) :]
        hidden[hidden != ABSENT] = np.random.default_rng().permutation(hidden[hidden != ABSENT])
        return true


def draft(behaviour: str, settings: SellerSettings) -> Draft:
    """With "noise", values are shuffled between ids. With "inflate", the count is padded."""
    table = read_keyed(settings, settings.columns, text=settings.columns)
    if behaviour == "noise":
        table = replace(table, values=np.random.default_rng().permutation(table.values))
    drafting = _Switching if behaviour == "switch" else KeyedDraft
    drafted = drafting(settings, settings.top_rung, [], table)
    drafted.new_records *= _PADDING if behaviour == "inflate" else 1
    return drafted


def stock(_behaviour: str, honest: Stock, _shown: Stock | None = None) -> Stock:
    """Each lie is in the draw."""
    return honest
