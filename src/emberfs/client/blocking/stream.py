"""The position and the buffers of a blocking file, which spare small calls a change of thread."""

import errno
import io
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from emberfs.client.api import file as aio
from emberfs.client.api.arguments import Data, bytes_of, writable_bytes_of
from emberfs.client.api.file import inherited_writer, limit_of
from emberfs.client.blocking.loop import run

FIRST_READ_BYTES = 8 << 10
BUFFER_BYTES = 1 << 20
DIRECT_BYTES = 256 << 10
"""From this size on, a change of thread costs less than a further copy."""


class Stream(io.BufferedIOBase):
    """Not an io.BufferedReader, whose lock stays taken in a child that is forked during a read.

    At most one of `_window` (read ahead) and `_pending` (written) holds data, from `_start` on.

    A signal's handler may raise, or write here too, at any call or return. So written bytes and
    their position move on together, in statements that make no call.
    """

    def __init__(self, file: aio.File, buffer_bytes: int) -> None:
        self._aio = file
        self._buffer_bytes = buffer_bytes
        self._lock = threading.RLock()
        self._start = file.tell()
        self._window = io.BytesIO()
        self._window_bytes = 0
        self._fetched_bytes = 0
        self._pending = bytearray()
        self._pending_bytes = 0
        self._outbox: deque[tuple[int, bytearray]] = deque()
        self._dropped: tuple[int | None, str | None] | None = None
        """The errno and text of a failure that cost bytes which `write` had taken."""
        self._accepts_writes = file.writable()

    def readable(self) -> bool:
        self._aio._require()
        return self._aio.readable()

    def writable(self) -> bool:
        self._aio._require()
        return self._aio.writable()

    def seekable(self) -> bool:
        self._aio._require()
        return True

    def tell(self) -> int:
        with self._lock:
            self._aio._require()
            return self._start + self._window.tell() + self._pending_bytes

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with self._lock:
            self._send()
            if whence in (os.SEEK_SET, os.SEEK_CUR):
                position = self._aio._moved(self.tell(), offset, whence)
            else:
                position = run(self._aio._locate(self.tell(), offset, whence))
                self._move(position)
            if 0 <= position - self._start <= self._window_bytes:
                self._window.seek(position - self._start)
            else:
                self._move(position)
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        limit = limit_of(size)
        with self._lock:
            held = self._window_bytes - self._window.tell()
            if 0 < limit <= held:
                return self._window.read(limit)
            if limit < min(self._next_window_bytes(), DIRECT_BYTES):
                self._slide(limit)
                return self._window.read(limit)
            self._send()
            position = self.tell()
            data = run(self._aio._read_at(position, limit))
            self._move(position + len(data), len(data))
            return data

    def read1(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            if self._window.tell() == self._window_bytes:
                if not self._buffer_bytes:
                    return self.read(min(limit_of(size), BUFFER_BYTES))
                self._slide(1)
            return self._window.read(limit_of(size))

    def peek(self, size: int = 0, /) -> bytes:
        with self._lock:
            size = min(max(size, 1), BUFFER_BYTES)
            if self._window_bytes - self._window.tell() < size:
                self._slide(size)
            within = self._window.tell()
            return self._window.getvalue()[within : within + max(size, FIRST_READ_BYTES)]

    def readinto(self, out: Data, /) -> int:
        with writable_bytes_of(out) as view, self._lock:
            if len(view) < min(self._next_window_bytes(), DIRECT_BYTES):
                data = self.read(len(view))
                view[: len(data)] = data
                return len(data)
            self._send()
            position = self.tell()
            count = run(self._aio._readinto_at(position, view[:]))
            self._move(position + count, count)
            return count

    def readline(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            line = self._window.readline(size)
            if line[-1:] == b"\n":
                return line
            limit = limit_of(size)
            while len(line) < limit and line[-1:] != b"\n":
                # From the line's start, so that a failure leaves the position there.
                self._window.seek(-len(line), os.SEEK_CUR)
                self._slide(max(2 * len(line), FIRST_READ_BYTES))
                seen, line = len(line), self._window.readline(size)
                if len(line) <= seen:
                    break
            return line

    def __next__(self) -> bytes:
        with self._lock:
            line = self._window.readline()
            if line[-1:] == b"\n":
                return line
            self._window.seek(-len(line), os.SEEK_CUR)
            if line := self.readline():
                return line
        raise StopIteration

    def write(self, data: Data, /) -> int:
        view = data if type(data) is bytes else bytes_of(data)
        size = len(view)
        with self._lock:
            if not self._accepts_writes:
                self._aio._require(write=True)
                raise OSError(errno.EBADF, inherited_writer().strerror, self._aio.name)
            if self._window_bytes:
                self._move(self.tell())
            if size < DIRECT_BYTES:
                self._pending += view
                self._pending_bytes += size
                if self._pending_bytes >= self._buffer_bytes:
                    self._send()
            else:
                self._send()
                self._write_directly(memoryview(view), size)
            return size

    def flush(self) -> None:
        """This client sees the writes at once, and others within moments. See `fsync`."""
        with self._lock:
            self._aio._require()
            self._send()

    def _send(self) -> None:
        empty = bytearray()
        if self._pending:
            self._outbox += [(self._start, self._pending)]
            self._start += self._pending_bytes
            self._pending, self._pending_bytes = empty, 0
        # `write` has said that it took these bytes, so Ctrl-C must not drop them.
        if self._outbox and (end := run(self._empty_outbox(), see_through=True)):
            self._wrote_up_to(end)

    async def _empty_outbox(self) -> int:
        """On the client's thread, where no signal is handled."""
        end = 0
        while self._outbox:
            start, data = self._outbox.popleft()
            try:
                end = await self._aio._write_at(start, memoryview(data), owned=True)
            except OSError as error:
                self._dropped = error.errno, error.strerror
                raise
        return end

    @contextmanager
    def _vouching(self) -> Iterator[None]:
        """Around a sync, which must fail if bytes never got as far as the file within."""
        try:
            yield
        except OSError:
            self._dropped = None
            raise
        dropped, self._dropped = self._dropped, None
        if dropped:
            raise OSError(*dropped, self._aio.name)

    def _write_directly(self, view: memoryview, size: int) -> None:
        start = self._start
        try:
            self._start += size
            self._wrote_up_to(run(self._aio._write_at(start, view)))
        except BaseException:
            if self._start == start + size:
                self._start = start
            raise

    def _wrote_up_to(self, end: int) -> None:
        if self._aio._access.appends:
            self._start = end

    def _discard_buffers(self) -> None:
        """Before a call that changes the file, or must see it as it is now."""
        self._send()
        self._move(self.tell())

    def _move(self, position: int, fetched_bytes: int = 0) -> None:
        self._start, self._window, self._window_bytes = position, io.BytesIO(), 0
        self._fetched_bytes = fetched_bytes

    def _next_window_bytes(self) -> int:
        """Doubles while reads follow one another, so that a lone one fetches little."""
        return min(max(2 * self._fetched_bytes, FIRST_READ_BYTES), self._buffer_bytes)

    def _slide(self, least_bytes: int) -> None:
        """Makes the window begin at the position, with so many bytes unless the file ends."""
        self._send()
        position, kept = self.tell(), self._window.getvalue()[self._window.tell() :]
        length = max(least_bytes - len(kept), self._next_window_bytes())
        data = kept + run(self._aio._read_at(position + len(kept), length))
        self._start, self._window, self._window_bytes = position, io.BytesIO(data), len(data)
        self._fetched_bytes = len(data)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._accepts_writes, self._dropped = False, None
        # The parent will write them.
        self._pending, self._pending_bytes, self._outbox = bytearray(), 0, deque()
