"""Read-ahead for sequential streams, within one budget for the whole client."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from emberfs.net.rpc import Buffer
from emberfs.runtime.buffers import allocate
from emberfs.runtime.tasks import Signal, Tasks

SEGMENT_BYTES = 1 << 20
MAX_WINDOW_BYTES = 8 << 20
MAX_STREAMS = 64
"""For each file. Every read that continues none begins one."""
LARGE_READ_BYTES = 64 << 10
TRIAL_READS = 32
TRIAL_BYTES = 3 << 20
"""A stream is believed after that many reads or bytes. The kernel cuts one sample, or the
surroundings of one page fault, into several reads, and those must not pass for a stream."""
OPENING_TRIAL_BYTES = 64 << 10
"""Enough for a stream that began with the file."""
PASSED_SEGMENTS = 4
"""How far behind its stream a read may still arrive."""
IDLE_SECONDS = 2.0
IDLE_TURNOVERS = 2
"""A stream has also ended once the others have read this many times the budget without it."""


@dataclass(slots=True, eq=False)
class _Segment:
    home: "dict[int, _Segment]"
    owner: "_Stream"
    index: int
    length: int
    unread_bytes: int
    data: memoryview | None = None
    fetching: bool = True
    waiters: int = 0


@dataclass(slots=True, eq=False)
class _Stream:
    start: int
    position: int
    reads: int = 1
    fetched_below: int = 0
    moved_at: float = 0.0
    moved_at_bytes: int = 0


class SegmentPool:
    """Shares one budget evenly among the streams of all files."""

    def __init__(self, limit_bytes: int, now: Callable[[], float]) -> None:
        self._limit = limit_bytes // SEGMENT_BYTES
        self._now = now
        self._held: dict[_Stream, dict[_Segment, None]] = {}
        """The stream that has stood still for longest comes first."""
        self._count = 0
        self._streamed_bytes = 0

    def share_bytes(self) -> int:
        """Leaves room for one more stream, which counts only once it holds something."""
        return max(self._limit // (len(self._held) + 1), 1) * SEGMENT_BYTES

    def moved(self, stream: _Stream, length: int) -> None:
        self._streamed_bytes += length
        stream.moved_at, stream.moved_at_bytes = self._now(), self._streamed_bytes
        if segments := self._held.pop(stream, None):
            self._held[stream] = segments
            # Bytes that the reader skipped, or had already, would keep their segment for ever.
            oldest = next(iter(segments))
            if (
                oldest.index < stream.position // SEGMENT_BYTES - PASSED_SEGMENTS
                and not oldest.waiters
            ):
                self.drop(oldest)

    def make_room(self) -> bool:
        """Takes only from idle streams: busy ones that evict each other fetch everything twice."""
        stream = next(iter(self._held), None)
        if (
            stream
            and 2 * self._count >= self._limit
            and (
                self._streamed_bytes - stream.moved_at_bytes
                > IDLE_TURNOVERS * self._limit * SEGMENT_BYTES
                or self._now() - stream.moved_at > IDLE_SECONDS
            )
        ):
            # It may only be waiting for a slow cluster.
            for segment in [each for each in self._held[stream] if not each.fetching]:
                if not segment.waiters:
                    self.drop(segment)
        return self._count < self._limit

    def add(self, segment: _Segment) -> None:
        segment.home[segment.index] = segment
        self._held.setdefault(segment.owner, {})[segment] = None
        self._count += 1

    def drop(self, segment: _Segment) -> None:
        """One that is being fetched counts until it has arrived, and is dropped again."""
        if segment.home.get(segment.index) is segment:
            del segment.home[segment.index]
        held = self._held.get(segment.owner, {})
        if not segment.fetching and segment in held:
            del held[segment]
            self._count -= 1
            if not held:
                del self._held[segment.owner]


class ReadAhead:
    """One file's streams. `fetch(offset, out)` fills `out` and returns the number of bytes."""

    def __init__(
        self, pool: SegmentPool, tasks: Tasks, fetch: Callable[[int, memoryview], Awaitable[int]]
    ) -> None:
        self._pool = pool
        self._tasks = tasks
        self._fetch = fetch
        self._segments: dict[int, _Segment] = {}
        self._streams: dict[int, _Stream] = {}
        """By position, least recently used first."""
        self._arrived = Signal()

    def forget(self) -> None:
        """What has been fetched, or is being fetched, may be out of date."""
        for segment in list(self._segments.values()):
            self._pool.drop(segment)
        self._streams.clear()

    def notice(self, offset: int, length: int, file_bytes: int, *, served: bool = False) -> None:
        """Fetches ahead if this read continues a stream. One that is `served` will not `take`."""
        streams, end = self._streams, offset + length
        stream = streams.pop(offset, None)
        if stream is None and length >= LARGE_READ_BYTES:
            # The kernel issues a stream's reads in parallel, so they arrive a little out of order.
            slack = min(2 * length, SEGMENT_BYTES)
            low, high = offset - slack, offset + slack
            for position in streams:
                if low <= position <= high:
                    stream = streams.pop(position)
                    break
        if stream is None:
            streams[end] = _Stream(offset, end)
            if len(streams) > MAX_STREAMS:
                del streams[next(iter(streams))]
            return
        stream.reads += 1
        stream.position = max(stream.position, end)
        streams[stream.position] = stream
        run_bytes = stream.position - stream.start
        if run_bytes >= (TRIAL_BYTES if stream.start else OPENING_TRIAL_BYTES) or (
            stream.reads >= TRIAL_READS and run_bytes >= OPENING_TRIAL_BYTES
        ):
            self._pool.moved(stream, length)
            # No more than has been read, which bounds the waste when the stream ends.
            window = min(run_bytes, MAX_WINDOW_BYTES, self._pool.share_bytes())
            horizon = min(stream.position + window, file_bytes)
            self._extend(stream, end if served else offset, horizon, file_bytes)

    def _extend(self, stream: _Stream, offset: int, horizon: int, file_bytes: int) -> None:
        if horizon <= stream.position:
            return
        first = max(stream.position // SEGMENT_BYTES, stream.fetched_below)
        for index in range(first, -(-horizon // SEGMENT_BYTES)):
            if index not in self._segments:
                if not self._pool.make_room():
                    return
                start = index * SEGMENT_BYTES
                end = min(start + SEGMENT_BYTES, file_bytes)
                segment = _Segment(
                    self._segments, stream, index, end - start, end - max(start, offset)
                )
                self._pool.add(segment)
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
        segment.waiters += 1
        try:
            while segment.fetching:
                await self._arrived.wait()
        finally:
            segment.waiters -= 1
        data = segment.data
        if data is None or within >= len(data) or self._segments.get(index) is not segment:
            return None
        length = min(length, len(data) - within)
        segment.unread_bytes -= length
        if segment.unread_bytes <= 0:
            self._pool.drop(segment)
        return data[within : within + length]

    async def _fill(self, segment: _Segment) -> None:
        try:
            if self._segments.get(segment.index) is segment:
                data = allocate(segment.length)
                if await self._fetch(segment.index * SEGMENT_BYTES, data) == segment.length:
                    segment.data = data
        except OSError:
            pass  # Whoever wants these bytes reads them directly, and gets the error then.
        finally:
            segment.fetching = False
            if segment.data is None or self._segments.get(segment.index) is not segment:
                self._pool.drop(segment)
            self._arrived.notify()
