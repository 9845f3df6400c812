"""Choosing the code for a task's kind, which is imported only when it is needed."""

from pathlib import Path
from typing import Any, Protocol

from peer.base.types import Table
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Task


class Bought(Protocol):
    """Using what `Training.save` stored."""

    def predict(self, folder: Path, settings: LearnerSettings) -> Table: ...

    def export(self, folder: Path) -> Table: ...


def task(settings: LearnerSettings, seed: int) -> Task[Any, Any]:
    if settings.holds_rows:
        from peer.kinds.rows.task import RowTask

        return RowTask(settings, seed)
    from peer.kinds.columns.task import ColumnTask

    return ColumnTask(settings, seed)


def bought(settings: LearnerSettings) -> Bought:
    if settings.holds_rows:
        from peer.kinds.rows import task as rows

        return rows
    from peer.kinds.columns import task as columns

    return columns
