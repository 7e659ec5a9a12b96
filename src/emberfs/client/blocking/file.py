"""An open binary file that blocks."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable
from copy import copy
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from emberfs.client.api import file as aio
from emberfs.client.api.arguments import Name
from emberfs.client.blocking import ending
from emberfs.client.blocking.loop import can_wait, run, run_later
from emberfs.client.blocking.stream import Stream

if TYPE_CHECKING:
    from emberfs.client.blocking.client import Client

T = TypeVar("T")
P = ParamSpec("P")

_being_written: set[aio.File] = set()
"""In a cycle, finalizers run in any order. These must not close before their buffers are sent."""


def _after_writes(
    method: Callable[Concatenate[aio.File, P], Coroutine[Any, Any, T]], *, changes: bool = False
) -> Callable[Concatenate["File", P], T]:
    """A call that ignores the position, so threads need not take turns at it."""

    @wraps(method)
    def call(self: "File", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if changes or self._accepts_writes:
            with self._lock:
                self._discard_buffers() if changes else self._send()
        return run(method(self._aio, *args, **kwargs))

    return call


class File(Stream):
    """A binary file from `Client.open`. Threads may share it; `close` is durable."""

    def __init__(self, client: "Client", file: aio.File, buffer_bytes: int) -> None:
        super().__init__(file, buffer_bytes)
        self._client = client
        ending.files.add(self)
        if file.writable():
            _being_written.add(file)

    @property
    def name(self) -> Name:
        return self._aio.name

    @property
    def mode(self) -> str:
        return self._aio.mode

    @property
    def closed(self) -> bool:
        return self._aio.closed

    pread = _after_writes(aio.File.pread)
    preadinto = _after_writes(aio.File.preadinto)
    read_ranges = _after_writes(aio.File.read_ranges)
    readinto_ranges = _after_writes(aio.File.readinto_ranges)
    stat = _after_writes(aio.File.stat)
    _sync = _after_writes(aio.File.fsync)
    pwrite = _after_writes(aio.File.pwrite, changes=True)
    allocate = _after_writes(aio.File.allocate, changes=True)
    punch = _after_writes(aio.File.punch, changes=True)

    def fsync(self) -> None:
        """Makes the writes so far durable, and visible to whoever then opens the file."""
        with self._vouching():
            self._sync()

    def flock(self, operation: int, *, timeout: float | None = None) -> None:
        """As fcntl.flock, across all clients and mounts. A wait may be given a `timeout`."""
        self.flush()
        self._run_locking(self._aio.flock(operation, timeout=timeout))

    def lockf(
        self,
        cmd: int,
        len: int = 0,
        start: int = 0,
        whence: int = os.SEEK_SET,
        *,
        timeout: float | None = None,
    ) -> None:
        """As fcntl.lockf, but the lock belongs to this open file and not to the process."""
        self.flush()
        start = run(self._aio._locate(self.tell(), start, whence))
        self._run_locking(self._aio._lock_range(cmd, len, start, timeout))

    def _run_locking(self, locking: Coroutine[Any, Any, None]) -> None:
        run(locking)
        with self._lock:
            self._discard_buffers()  # They may be from before the last holder's writes.

    def truncate(self, size: int | None = None, /) -> int:
        with self._lock:
            self._discard_buffers()
            return run(self._aio.truncate(self.tell() if size is None else size))

    def close(self) -> None:
        """Durable, as `fsync`. The file is closed even if this raises."""
        with self._lock, self._aio._connection.unsaved.watching(self.name), self._vouching():
            if self.closed:
                return
            try:
                self._send()
            finally:
                self._move(0)
                self._accepts_writes = False
                _being_written.discard(self._aio)
                if self._aio._connection.uses(self._aio._core):
                    run(self._aio.close(), see_through=True)
                else:
                    self._aio.closed = True

    def __repr__(self) -> str:
        return f"<emberfs.File name={self.name!r} mode={self.mode!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self._client, copy(self._aio), self._buffer_bytes), self.tell()

    def __setstate__(self, position: int) -> None:
        self._move(position)

    def __del__(self) -> None:
        if self.closed or not self._accepts_writes:
            return  # The file within lets go of its handle by itself.
        if can_wait():
            self._close_reporting()
        elif not sys.is_finalizing():
            # The collector took them out, and the process may end first.
            ending.files.add(self)
            ending.clients.add(self._client)
            run_later(self._close_aside)
        else:
            ending.report(OSError(f"{os.fsdecode(self.name)!r} was opened too late to be closed"))

    async def _close_aside(self) -> None:
        threading.Thread(target=self._close_reporting, daemon=False).start()

    def _close_reporting(self) -> None:
        try:
            self.close()
        except OSError as error:
            ending.report(error)

    def _stop_writing(self) -> None:
        """The step before `close_together`."""
        with self._lock, self._vouching():
            try:
                if not self.closed:
                    self._discard_buffers()
            finally:
                self._accepts_writes = False

    def _keep_from_other_threads(self) -> None:
        if not self._accepts_writes:
            self._lock = threading.RLock()  # A read under way is not worth waiting for.
        self._lock.acquire()

    def _before_exit(self) -> None:
        if self._accepts_writes:
            with self._lock:
                self._send()

    def _at_exit(self) -> None:
        if self._accepts_writes:
            self._stop_writing()


def close_together(files: Iterable[File]) -> list[BaseException]:
    """So that they share their syncs, and in an outage their timeout. Returns the failures."""
    ours = []
    for file in files:
        _being_written.discard(file._aio)
        if file._aio._connection.uses(file._aio._core):
            ours.append(file._aio)
        else:
            file._aio.closed = True

    async def close() -> list[BaseException]:
        outcomes = await asyncio.gather(*(file.close() for file in ours), return_exceptions=True)
        return [outcome for outcome in outcomes if outcome]

    return run(close(), see_through=True) if ours else []


def _after_fork() -> None:
    for file in ending.members(ending.files):
        if isinstance(file, File):
            file._after_fork()


os.register_at_fork(after_in_child=_after_fork)
