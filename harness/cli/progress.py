"""A progress bar on stderr, drawn only on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from harness.text.escapes import for_terminal


class Update(Protocol):
    def __call__(self, done: int, total: int | None, activity: str = "", /) -> None:
        """``total`` is None while it is unknown."""


@contextmanager
def progress_bar(label: str, unit: str) -> Iterator[Update]:
    """Give a function that moves the bar. The bar is erased at the end."""
    if not sys.stderr.isatty():
        yield lambda done, total, activity="": None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        unit,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # drawing takes a core from the work
    ) as bar:
        task = bar.add_task(for_terminal(label), total=None)
        yield lambda done, total, activity="": bar.update(
            task, completed=done, total=total, description=for_terminal(activity or label)
        )
