"""Which of a client's files may not be durable."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from emberfs.client.api.arguments import Name

MAX_FAILED = 4096
"""Beyond that, the oldest failures are forgotten."""


class Unsaved:
    def __init__(self) -> None:
        self._open: Counter[Name] = Counter()
        self._failed: dict[Name, None] = {}

    def names(self) -> list[Name]:
        return list(dict.fromkeys([*self._open, *self._failed]))

    def opened(self, name: Name, *, emptied: bool) -> None:
        self._open[name] += 1
        if emptied:
            self._failed.pop(name, None)

    def closed(self, name: Name) -> None:
        self._open[name] -= 1
        if self._open[name] <= 0:
            del self._open[name]

    @contextmanager
    def watching(self, name: Name) -> Iterator[None]:
        """Around a close. One that the garbage collector makes has nobody to tell of a failure."""
        try:
            yield
        except BaseException:
            self._failed[name] = None
            if len(self._failed) > MAX_FAILED:
                del self._failed[next(iter(self._failed))]
            raise
