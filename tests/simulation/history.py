"""What clients asked for and saw, as plain records that pickle. It knows no simulator.

File data is written in cells. Each names its write's tag and its own place, so a read tells exactly
which write every cell came from. Offsets, lengths and sizes are in bytes, and whole cells.

Add an event before its call begins, and `finish` it once the call has succeeded; for a write or a
punch that is when fsync or close returns. One that is never finished may take effect at any later
time, or never. All times come from one clock.
"""

import math
import struct
from dataclasses import dataclass, field

HOLE = 0
GARBAGE = -1
"""A cell that is neither zeros nor what any write would have put at that place."""

_STAMP = struct.Struct("<QQ")


@dataclass(slots=True, eq=False, kw_only=True)
class Event:
    who: str = ""
    start: float
    end: float = math.inf
    """Without `certain`, the time after which it can no longer take effect."""
    certain: bool = False

    def finish(self, now):
        self.end, self.certain = now, True


@dataclass(slots=True, eq=False)
class Write(Event):
    file: int
    offset: int
    length: int
    tag: int
    """Above 0, and unique in the history."""
    followed_by: tuple[int, ...] = ()
    """Tags of the writes that the same handle issued after it, before they were synced together."""


@dataclass(slots=True, eq=False)
class Punch(Event):
    file: int
    offset: int
    length: int


@dataclass(slots=True, eq=False)
class Truncate(Event):
    file: int
    size: int


@dataclass(slots=True, eq=False)
class Read(Event):
    file: int
    offset: int
    tags: tuple[int, ...] = ()
    """From `History.tags_in`. A short read says nothing about the size."""


@dataclass(slots=True, eq=False)
class Size(Event):
    """From an open or a stat."""

    file: int
    size: int = 0


@dataclass(slots=True, eq=False)
class NameCall(Event):
    """A call within one directory, which starts empty and holds only files.

    | kind | result, unless it is "ENOENT" or "EEXIST" |
    |---|---|
    | create (exclusive), stat | the inode's id |
    | remove; rename, rename_no_replace, exchange and link, from `name` to `other` | None |
    | list | a tuple of (name, id), by name |
    """

    directory: str
    kind: str
    name: str = ""
    other: str = ""
    result: object = None


@dataclass(slots=True)
class History:
    cell_bytes: int = 1024
    """A multiple of 16 that divides every chunk size."""
    chunk_bytes: dict[int, int] = field(default_factory=dict)
    """Of each file. Files start empty."""
    logs: set[int] = field(default_factory=set)
    """Files that one writer only ever appends to, so that a hole means a length ahead of data."""
    events: list[Event] = field(default_factory=list)

    def add(self, event):
        self.events.append(event)
        return event

    def data_of(self, write):
        first, count = write.offset // self.cell_bytes, write.length // self.cell_bytes
        return b"".join([self._cell(write.tag, number) for number in range(first, first + count)])

    def tags_in(self, data, offset):
        data, size = bytes(data), self.cell_bytes
        tags = []
        for at in range(0, len(data), size):
            cell = data[at : at + size]
            tag = int.from_bytes(cell[:8], "little")
            tags.append(tag if cell == self._cell(tag, (offset + at) // size) else GARBAGE)
        return tuple(tags)

    def _cell(self, tag, number):
        return _STAMP.pack(tag, number if tag else 0) * (self.cell_bytes // _STAMP.size)
