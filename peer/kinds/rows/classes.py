"""The classes of a row listing that get a public name: declared, or else selected privately."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.errors import InputError
from peer.home.settings import SellerSettings
from peer.kinds.rows.wire import UNLABELLED
from peer.privacy.classes import select, sure_count

if TYPE_CHECKING:
    from peer.data.rows import RowFile


class PublicClasses:
    """The names are settled here, once, so that the summary and the draw agree."""

    def __init__(
        self, settings: SellerSettings, file: "RowFile", filled: NDArray[np.int64] | None
    ) -> None:
        if file.classes is None or file.y is None:
            raise InputError("`classes` needs a column of classes; name it in `label`")
        self._declared, self._found = bool(settings.classes), file.classes
        slots = settings.rows_per_person
        self._advice = (
            f"A name is selected only if enough {'rows' if filled is None else 'persons'} hold "
            f"it, and {sure_count(slots):,} are nearly always enough. If the names are no secret, "
            "declare them in `classes`"
        )
        self._names = tuple(settings.classes) or tuple(
            file.classes[at] for at in select(file.y, filled, slots, limits.MAX_CLASSES - 1)
        )
        if not self._names:
            raise InputError(f"no class of {settings.data} is large enough to name. {self._advice}")
        place = {name: at for at, name in enumerate(self._names)}
        self._dropped = [name for name in file.classes if name not in place]
        if len(self._dropped) == len(file.classes):
            raise InputError(
                f"no row of {settings.data} has a label in `classes`; spell them as the file "
                f"does, such as {file.classes[0]!r}"
            )
        # The last class is there even if it is empty, or it would tell that a rare class exists.
        self.listed = (*self._names, UNLABELLED)
        self.y = np.array([place.get(name, len(place)) for name in file.classes])[file.y]

    def summary(self) -> dict[str, str]:
        from peer.data.layout import listed

        how = "declared" if self._declared else "selected privately, within the ε below"
        lines = {"Public class names": f"{in_full(self._names)} ({how})"}
        if self._dropped:
            rows = np.count_nonzero(self.y == len(self._names))
            advice = "To sell their labels, add them to `classes`"
            lines["Without a label"] = (
                f"{rows:,} of the rows, whose class names stay private: {listed(self._dropped)}. "
                + (advice if self._declared else self._advice)
            )
        if empty := [name for name in self._names if name not in self._found]:
            lines["Declared, but in no row"] = listed(empty)
        return lines


def in_full(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name) for name in names if name != UNLABELLED) or "none"
