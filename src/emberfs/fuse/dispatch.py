"""Takes requests from the kernel, runs their handlers, and sees that each gets one reply."""

import asyncio
import errno
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from emberfs.fuse._libfuse import Entry, Request, Session
from emberfs.runtime.polling import SMALL_BYTES
from emberfs.runtime.tally import BOUNDS_SECONDS, Tally

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]
"""Replies, or raises OSError. It runs outside any Task, so `asyncio.timeout` does not work in it,
and it is never cancelled."""
Handler = Callable[..., Work | None]
"""Returns the work that is left. Or it replies, or raises OSError, or has a callback reply."""

REQUESTS_PER_TURN = 32
"""Requests of one turn share frames. The limit lets the cluster's replies in between."""
MAX_WAITING_WRITE_BYTES = 48 << 20
REPEAT_SECONDS = 10.0
_FINISH_POLL_SECONDS = 0.01

_WORTH_LOGGING = frozenset({errno.EIO, errno.ETIMEDOUT, errno.ENOSPC})


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self.ended = asyncio.Event()
        """Set when the kernel has let go of the mount."""
        self.started = asyncio.Event()
        self.on_small_request: Callable[[], None] = lambda: None
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._entries: dict[str, Entry] = {}
        self._moving: list[Entry] = []
        self._errors: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._suspended: dict[Request, Work] = {}
        self._listening = False
        self._stopped = False
        self._waiting_write_bytes = 0
        self._moved_bytes = 0
        self._last_complaint = ("", 0.0)

    @property
    def waiting(self) -> int:
        return len(self._session.unanswered())

    @property
    def tallies(self) -> dict[str, Tally]:
        """By operation."""
        tallies = {
            operation: Tally(False, entry.buckets, entry.seconds, errors=self._errors[operation])
            for operation, entry in self._entries.items()
        }
        tallies["read"].moves_bytes = tallies["write"].moves_bytes = True
        tallies["read"].sent_bytes = self._entries["read"].moved_bytes
        tallies["write"].received_bytes = self._entries["write"].moved_bytes
        return tallies

    def entries(self, handlers: dict[str, Handler]) -> dict[str, Entry]:
        """What the session is to be mounted with."""
        for operation, handler in handlers.items():
            self._entries[operation] = Entry(handler, self.run, self.fail, BOUNDS_SECONDS)
        self._moving = [self._entries[each] for each in ("read", "write") if each in handlers]
        return self._entries

    def listen(self) -> None:
        """Takes requests, unless too many writes wait: the kernel queues the rest at no cost."""
        wanted = self._session.refusing or self._waiting_write_bytes < MAX_WAITING_WRITE_BYTES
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
        self._session.refusing = True
        self.listen()
        for request in self._suspended:
            if request.end_wait:
                request.reply(errno.ENOTCONN)
                request.end_wait()
        while self._suspended or self._session.unanswered():
            await asyncio.sleep(_FINISH_POLL_SECONDS)

    def abandon(self) -> None:
        """Fails the requests under way, and all later ones."""
        self._session.refusing = True
        self.listen()
        for request in self._session.unanswered():
            request.reply(errno.ENOTCONN)

    def stop(self) -> None:
        self._stopped = True
        self.listen()

    def run(self, request: Request, work: Work, _: object = None) -> None:
        """Takes `work` to its end, a step at a time."""
        # A Task would cost every request a turn of the loop, and many never have to wait.
        try:
            awaited = work.send(None)
        except StopIteration:
            request.reply(errno.EIO)  # Does nothing unless the handler failed to reply.
        except (Exception, asyncio.CancelledError) as error:
            self.fail(request, error)
        else:
            self._suspended[request] = work
            if awaited is None:
                self._loop.call_soon(self.run, request, work)
            else:
                awaited._asyncio_future_blocking = False  # Whoever drives a coroutine resets it.
                awaited.add_done_callback(partial(self.run, request, work))
            return
        self._suspended.pop(request, None)

    def fail(self, request: Request, error: BaseException) -> None:
        number = errno.EIO
        if isinstance(error, OSError):
            number = error.errno or number
            if error.errno in _WORTH_LOGGING:
                self._complain(f"a call failed: {error.strerror}")
        elif not self._session.refusing:
            log.error("a handler failed", exc_info=error)
        request.reply(number)
        self._errors[request.operation][errno.errorcode.get(number, "EIO")] += 1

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
        if not self.started.is_set() and self._session.started:
            self.started.set()
        moved_bytes = sum([entry.moved_bytes for entry in self._moving])
        if moved_bytes - self._moved_bytes <= SMALL_BYTES:
            self.on_small_request()
        self._moved_bytes = moved_bytes

    def _complain(self, message: str) -> None:
        """A program sees only the errno, so the cause goes to the log, but not once per block."""
        last, when = self._last_complaint
        if message != last or self._loop.time() > when + REPEAT_SECONDS:
            self._last_complaint = (message, self._loop.time())
            log.warning("%s", message)
