"""Read-ahead for sequential streams, within one budget for the whole client."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from emberfs.net.rpc import Buffer
from emberfs.runtime.buffers import empty_bytes
from emberfs.runtime.tasks import Signal, Tasks

SEGMENT_BYTES = 1 << 20
MAX_WINDOW_BYTES = 8 << 20
MAX_STREAMS = 16
MIN_RUN_BYTES = 64 << 10
"""How far a stream must have come before it is believed."""
IDLE_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class _Segment:
    home: "dict[int, _Segment]"
    index: int
    length: int
    data: bytes | None = None
    fetching: bool = True
    unread_bytes: int = 0
    touched_at: float = 0.0


@dataclass(slots=True, eq=False)
class _Stream:
    position: int
    run_bytes: int = 0
    fetched_below: int = 0


class SegmentPool:
    """Counts the segments of all files, least recently used first."""

    def __init__(self, limit_bytes: int, now: Callable[[], float]) -> None:
        self._limit = limit_bytes // SEGMENT_BYTES
        self._now = now
        self._segments: dict[_Segment, None] = {}

    def make_room(self) -> bool:
        """Takes only from idle streams: busy ones that evict each other fetch everything twice."""
        if len(self._segments) >= self._limit:
            oldest = next(iter(self._segments), None)
            if oldest and self._now() - oldest.touched_at > IDLE_SECONDS:
                self.drop(oldest)
        return len(self._segments) < self._limit

    def touch(self, segment: _Segment) -> None:
        segment.touched_at = self._now()
        self._segments.pop(segment, None)
        self._segments[segment] = None

    def drop(self, segment: _Segment) -> None:
        if segment.home.get(segment.index) is segment:
            del segment.home[segment.index]
        if not segment.fetching:
            self._segments.pop(segment, None)


class ReadAhead:
    """One file's streams. `fetch(offset, out)` fills `out` and returns the number of bytes."""

    def __init__(
        self, pool: SegmentPool, tasks: Tasks, fetch: Callable[[int, memoryview], Awaitable[int]]
    ) -> None:
        self._pool = pool
        self._tasks = tasks
        self._fetch = fetch
        self._segments: dict[int, _Segment] = {}
        self._streams: list[_Stream] = []
        self._arrived = Signal()

    def forget(self) -> None:
        """What has been fetched, or is being fetched, may be out of date."""
        for segment in list(self._segments.values()):
            self._pool.drop(segment)
        self._streams.clear()

    def notice(self, offset: int, length: int, file_bytes: int) -> None:
        """Fetches ahead if this read continues a stream."""
        end = offset + length
        for stream in self._streams:
            # The kernel issues a stream's reads in parallel, so they arrive a little out of order.
            slack = min(2 * length, SEGMENT_BYTES) if length >= MIN_RUN_BYTES else 0
            if abs(offset - stream.position) <= slack:
                break
        else:
            self._streams.insert(0, _Stream(end, length))
            del self._streams[MAX_STREAMS:]
            return
        if stream is not self._streams[0]:
            self._streams.remove(stream)
            self._streams.insert(0, stream)
        stream.run_bytes += max(end - stream.position, 0)
        stream.position = max(stream.position, end)
        horizon = min(stream.position + min(2 * stream.run_bytes, MAX_WINDOW_BYTES), file_bytes)
        if stream.run_bytes < MIN_RUN_BYTES or horizon <= stream.position:
            return
        first = max(stream.position // SEGMENT_BYTES, stream.fetched_below)
        for index in range(first, -(-horizon // SEGMENT_BYTES)):
            if index not in self._segments:
                if not self._pool.make_room():
                    return
                start = index * SEGMENT_BYTES
                segment = _Segment(self._segments, index, min(SEGMENT_BYTES, file_bytes - start))
                segment.unread_bytes = start + segment.length - max(start, offset)
                self._segments[index] = segment
                self._pool.touch(segment)
                self._tasks.spawn(self._fill(segment))
            stream.fetched_below = index + 1

    def covers(self, offset: int) -> bool:
        return offset // SEGMENT_BYTES in self._segments

    async def take(self, offset: int, length: int) -> Buffer | None:
        """Up to `length` bytes from the segment at `offset`; None if it must be read directly."""
        index, within = divmod(offset, SEGMENT_BYTES)
        segment = self._segments.get(index)
        if segment is None:
            return None
        while segment.fetching:
            await self._arrived.wait()
        data = segment.data
        if data is None or within >= len(data) or self._segments.get(index) is not segment:
            return None
        length = min(length, len(data) - within)
        segment.unread_bytes -= length
        if segment.unread_bytes > 0:
            self._pool.touch(segment)
        else:
            self._pool.drop(segment)
        return data if length == len(data) else memoryview(data)[within : within + length]

    async def _fill(self, segment: _Segment) -> None:
        try:
            if self._segments.get(segment.index) is segment:
                data, view = empty_bytes(segment.length)
                if await self._fetch(segment.index * SEGMENT_BYTES, view) == segment.length:
                    segment.data = data
        except OSError:
            pass  # Whoever wants these bytes reads them directly, and gets the error then.
        finally:
            segment.fetching = False
            if segment.data is None or self._segments.get(segment.index) is not segment:
                self._pool.drop(segment)
            self._arrived.notify()
