"""Long computations that share an event loop: they pause by counting work, not by a clock."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Work: TypeAlias = Generator[None, None, T]

_SLICE_MICROSECONDS = 3000


def finish(work: Work[T]) -> T:
    """Run `work` to its end without a pause."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


class Pace:
    def __init__(self) -> None:
        self._spent_microseconds = 0

    def spend(self, microseconds: int) -> Work[None]:
        """Account for work by a rough estimate of its cost, and pause once a slice is used up."""
        self._spent_microseconds += microseconds
        if self._spent_microseconds >= _SLICE_MICROSECONDS:
            self._spent_microseconds = 0
            yield
