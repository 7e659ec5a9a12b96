"""How far a copy has come, shown only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(slots=True)
class Tally:
    found_files: int = 0
    found_bytes: int = 0
    copied_files: int = 0
    copied_bytes: int = 0


@contextmanager
def showing(tally: Tally) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return

    from rich import progress
    from rich.console import Console, RenderableType
    from rich.live import Live

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeElapsedColumn(),
        console=console,
    )
    task = bar.add_task("")

    def render() -> RenderableType:
        files = f"{tally.copied_files:,}/{tally.found_files:,} files"
        # One more than there is, or the bar would stop its clock whenever it catches up.
        total = max(tally.found_bytes, tally.copied_bytes + 1)
        bar.update(task, description=files, completed=tally.copied_bytes, total=total)
        return bar.get_renderable()

    with Live(console=console, get_renderable=render, refresh_per_second=4):
        yield
