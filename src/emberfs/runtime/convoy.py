"""When small calls leave, so that busy callers share requests and a lone one never waits."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
Work = Coroutine[Any, Any, None]

ENOUGH_CALLS = 8
"""A request costs both sides about as much as this many of the calls in it."""
HOLD_SECONDS = 0.001


class Convoy(Generic[K, T]):
    """Requests leave at the end of the loop's turn, unless the last ones are still unanswered.

    Then they wait for that answer, for as many calls as those had, or for HOLD_SECONDS or two.
    Callers that are woken together would otherwise come back one by one, each with its own request.
    """

    def __init__(self, send: Callable[[K, T], Work]) -> None:
        """`send` runs outside any Task, and is closed where a task would be cancelled."""
        self.filling: dict[K, T] = {}
        """The requests that have not left. Callers add to it, and then call `joined`."""
        self._send = send
        self._full: list[tuple[K, T]] = []
        self._running: dict[Work, None] = {}
        self._calls = 0
        self._leaving = False
        self._ahead: Work | None = None
        self._ahead_calls = 0
        self._timing = False

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Asking asyncio costs a system call each time."""
        return asyncio.get_running_loop()

    def joined(self, key: K, full: bool) -> None:
        """A call has been put into that request."""
        self._calls += 1
        if full:
            self._full.append((key, self.filling.pop(key)))
        if self._leaving:
            return
        if full or self._ahead is None or self._calls >= self._ahead_calls:
            self._leaving = True
            self._loop.call_soon(self._leave)
        elif not self._timing:
            self._timing = True
            self._loop.call_later(HOLD_SECONDS, self._ring, self._ahead)

    def close(self) -> None:
        """Every request's `send` begins, so that it can answer its calls as it is closed."""
        self._leave()
        running, self._running, self._ahead = self._running, {}, None
        for work in running:
            work.close()

    def _ring(self, awaited: Work) -> None:
        """A timer costs more than a call, so one is never cancelled, and serves later waits too."""
        if self._calls and self._ahead and self._ahead is not awaited:
            self._loop.call_later(HOLD_SECONDS, self._ring, self._ahead)
            return
        self._timing = False
        self._leave()

    def _leave(self) -> None:
        self._leaving = False
        if not self._calls:
            return
        requests = [*self._full, *self.filling.items()]
        self._full.clear()
        self.filling.clear()
        self._calls, self._ahead_calls = 0, min(self._calls, ENOUGH_CALLS)
        for key, request in requests:
            self._ahead = work = self._send(key, request)
            self._running[work] = None
            self._step(work)

    def _step(self, work: Work, _: object = None) -> None:
        if work not in self._running:
            return
        try:
            awaited = work.send(None)
        except StopIteration:
            pass
        except (Exception, asyncio.CancelledError) as error:
            self._loop.call_exception_handler({"message": "a request failed", "exception": error})
        else:
            if awaited is None:
                self._loop.call_soon(self._step, work)
            else:
                awaited._asyncio_future_blocking = False  # Whoever drives a coroutine resets it.
                awaited.add_done_callback(partial(self._step, work))
            return
        del self._running[work]
        if self._ahead is work:
            self._ahead = None
            if self._calls and not self._leaving:
                self._leaving = True
                self._loop.call_soon(self._leave)
