"""Work that often needs no waiting, and then no task either. Python 3.11 has no eager tasks."""

from collections.abc import Coroutine, Generator
from typing import Any


def begin(work: Coroutine[Any, Any, None]) -> Coroutine[Any, Any, None] | None:
    """Runs `work` up to its first wait. Returns the rest, for a task, unless it has ended.

    Up to there it has no current task, and so cannot use asyncio.timeout.
    """
    try:
        awaited = work.send(None)
    except StopIteration:
        return None
    return _Rest(work, awaited)


class _Rest(Coroutine[Any, Any, None]):
    """Not an `async def`, which would never hear of a cancellation before its first step."""

    __slots__ = ("_awaited", "_work")

    def __init__(self, work: Coroutine[Any, Any, None], awaited: Any) -> None:
        self._work = work
        self._awaited = awaited
        if awaited is not None:
            awaited._asyncio_future_blocking = False  # As a task would have done by now.

    def send(self, value: None) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is None or awaited.done():
            return self._work.send(value)
        awaited._asyncio_future_blocking = True
        return awaited

    def throw(self, *error: Any) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            awaited.cancel()
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __getattr__(self, name: str) -> Any:
        """For those who inspect a task's coroutine."""
        return getattr(self._work, name)

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("the rest of eager work is for a task to run")
