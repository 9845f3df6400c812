"""Progress bars for long work. They stay silent until the command line turns them on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A context variable, so that a worker thread or a nested step never draws a second bar.
shown = ContextVar("progress_shown", default=False)
# Told of each step in place of a bar: its description, how much is done, and its total or 0.
watcher: ContextVar[Callable[[str, float, float], None] | None] = ContextVar(
    "watcher", default=None
)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar on standard error. With no total, the bar pulses."""
    if tell := watcher.get():
        amounts: list[float] = []

        def advance(amount: float) -> None:
            amounts.append(amount)
            tell(description, sum(amounts), total or 0)

        advance(0)
        yield advance
        return
    if not shown.get():
        yield lambda _amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    token = shown.set(False)
    try:
        with Progress(console=Console(stderr=True), transient=True) as display:
            task = display.add_task(escape(description), total=total)
            yield lambda amount: display.advance(task, amount)
    finally:
        shown.reset(token)
