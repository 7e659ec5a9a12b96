"""What the schedule needs from each thing that it measures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare.rows import Phase, Row
from benchmarks.usage import Meter

JOBS = 16
# A cold row reads no block twice, and so few that little is found already read ahead.
COLD_SHARE = 4


@dataclass(frozen=True)
class Plan:
    size_bytes: int
    write_bytes: int
    files: int
    seconds: float
    rounds: int
    batch: int


@dataclass(frozen=True)
class Work:
    operations: int
    size_bytes: int
    seconds: float
    cpu_seconds: float  # Of the program that asked for it.


@dataclass(frozen=True)
class Method:
    """One way to do a row's work. Only `run` is measured. `check` reads back what it wrote."""

    name: str
    run: Callable[[], Work]
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None
    check: Callable[[Work], object] = lambda work: None


class Entrant:
    name: str
    data_directories: Sequence[Path] = ()

    def prepare(self, phase: Phase) -> None:
        """Write what the phase reads."""

    def methods(self, row: Row) -> list[Method]:
        """Asked anew in each round. There are none for a row that it takes no part in."""
        raise NotImplementedError

    def meter(self) -> Meter:
        return Meter([], [])

    def abort(self) -> None:
        """Called from another thread, to make a step that hangs fail."""

    def recover(self) -> None:
        """Called after a step has failed."""


def jobs_name(jobs: int) -> str:
    return "1 job" if jobs == 1 else f"{jobs} jobs"
