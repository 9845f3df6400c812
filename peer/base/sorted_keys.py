"""Sets of keys as rising arrays. NumPy's own set functions hash or copy millions several times."""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Keys, Places


def rise(keys: Keys) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def united(parts: Sequence[Keys]) -> Keys:
    """Each key of the parts once, rising. It is quickest if each part rises."""
    keys = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])
    if rise(keys):
        return keys
    keys = keys.copy() if len(parts) == 1 else keys
    keys.sort(kind="stable")
    is_new = np.append(True, keys[1:] != keys[:-1])
    return keys if is_new.all() else keys[is_new]


def places(known: Keys, keys: Keys) -> Places | slice:
    """Where these keys stand among the `known`, which rise and include them."""
    start = int(known.searchsorted(keys[0])) if len(keys) else 0
    together = slice(start, start + len(keys))
    return together if np.array_equal(known[together], keys) else known.searchsorted(keys)


def shared(known: Keys, keys: Keys) -> Places:
    """The places among the `known`, which rise, of those of these keys that are there."""
    found = known.searchsorted(keys)
    within = found < len(known)
    return np.compress(known[found[within]] == keys[within], found[within])
