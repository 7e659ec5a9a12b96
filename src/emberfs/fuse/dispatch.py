"""Takes requests from the kernel, runs their handlers, and sees that each gets one reply."""

import asyncio
import errno
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from time import perf_counter
from typing import Any

from emberfs.fuse._libfuse import Request, Session
from emberfs.runtime.tally import Tally
from emberfs.runtime.tasks import Signal

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]
Handler = Callable[..., Work]
"""Replies, or raises OSError. It runs outside any Task, so `asyncio.timeout` does not work in it,
and it is never cancelled."""

REQUESTS_PER_TURN = 32
"""Requests of one turn share frames. The limit lets the cluster's replies in between."""
MAX_WAITING_WRITE_BYTES = 48 << 20
REPEAT_SECONDS = 10.0

_WORTH_LOGGING = frozenset({errno.EIO, errno.ETIMEDOUT, errno.ENOSPC})


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self.ended = asyncio.Event()
        """Set when the kernel has let go of the mount."""
        self.started = asyncio.Event()
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        """By the name of a handler."""
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._suspended: dict[Request, Work] = {}
        self._idle = Signal()
        self._listening = False
        self._refusing = False
        self._stopped = False
        self._waiting_write_bytes = 0
        self._last_complaint = ("", 0.0)

    @property
    def waiting(self) -> int:
        return len(self._suspended)

    def entry(self, handler: Handler) -> Callable[..., None]:
        tally = self.tallies[handler.__name__]

        def begin(request: Request, *arguments: object) -> None:
            if self._refusing:
                request.reply(errno.ENOTCONN)
            else:
                self._advance(request, handler(request, *arguments), tally, perf_counter())

        return begin

    def listen(self) -> None:
        """Takes requests, unless too many writes wait: the kernel queues the rest at no cost."""
        wanted = self._refusing or self._waiting_write_bytes < MAX_WAITING_WRITE_BYTES
        wanted = wanted and not self._stopped
        if wanted != self._listening:
            self._listening = wanted
            if wanted:
                self._loop.add_reader(self._session.fileno(), self._drain)
            else:
                self._loop.remove_reader(self._session.fileno())

    def count_waiting_write(self, change_bytes: int) -> None:
        self._waiting_write_bytes += change_bytes
        if not self._listening:
            self.listen()

    async def finish(self) -> None:
        """Refuses new requests, and waits for those under way."""
        self._refusing = True
        self.listen()
        for request in self._suspended:
            if request.end_wait:
                request.reply(errno.ENOTCONN)
                request.end_wait()
        while self._suspended:
            await self._idle.wait()

    def abandon(self) -> None:
        """Fails the requests under way, and all later ones."""
        self._refusing = True
        self.listen()
        for request in self._suspended:
            request.reply(errno.ENOTCONN)

    def stop(self) -> None:
        self._stopped = True
        self.listen()

    def _drain(self) -> None:
        try:
            mounted = self._session.process(REQUESTS_PER_TURN)
        except OSError as error:
            log.error("cannot read from /dev/fuse: %s", error.strerror)
            mounted = False
        if not mounted:
            self.stop()
            self.ended.set()
        elif self._waiting_write_bytes >= MAX_WAITING_WRITE_BYTES:
            self.listen()
        if self._session.started:
            self.started.set()

    def _advance(
        self, request: Request, work: Work, tally: Tally, began: float, _: object = None
    ) -> None:
        # A Task would cost every request a turn of the loop, and many never have to wait.
        try:
            awaited = work.send(None)
        except StopIteration:
            pass
        except OSError as error:
            request.reply(error.errno or errno.EIO)
            tally.errors[errno.errorcode.get(error.errno or errno.EIO, "EIO")] += 1
            if error.errno in _WORTH_LOGGING:
                self._complain(f"a call failed: {error.strerror}")
        except (Exception, asyncio.CancelledError):
            tally.errors["EIO"] += 1
            if not self._refusing:
                log.exception("a handler failed")
        else:
            self._suspended[request] = work
            if awaited is None:
                self._loop.call_soon(self._advance, request, work, tally, began)
            else:
                awaited._asyncio_future_blocking = False  # Whoever drives a coroutine resets it.
                awaited.add_done_callback(partial(self._advance, request, work, tally, began))
            return
        request.reply(errno.EIO)  # Does nothing unless the handler failed to reply.
        tally.count(began)
        if self._suspended.pop(request, None) and self._refusing:
            self._idle.notify()

    def _complain(self, message: str) -> None:
        """A program sees only the errno, so the cause goes to the log, but not once per block."""
        last, when = self._last_complaint
        if message != last or self._loop.time() > when + REPEAT_SECONDS:
            self._last_complaint = (message, self._loop.time())
            log.warning("%s", message)
