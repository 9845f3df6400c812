"""Choosing the code for a task's kind, which is imported only when it is needed."""

from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from peer.learner.task import Task
from peer.settings import LearnerSettings

Table = dict[str, NDArray[Any]]


class Bought(Protocol):
    """Using what `Training.save` stored."""

    def predict(self, folder: Path, settings: LearnerSettings) -> Table: ...

    def export(self, folder: Path) -> Table: ...


def task(settings: LearnerSettings, seed: int) -> Task[Any, Any]:
    if settings.holds_rows:
        from peer.learner.rows import RowTask

        return RowTask(settings, seed)
    from peer.learner.columns import ColumnTask

    return ColumnTask(settings, seed)


def bought(settings: LearnerSettings) -> Bought:
    if settings.holds_rows:
        from peer.learner import rows

        return rows
    from peer.learner import columns

    return columns
