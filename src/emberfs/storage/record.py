"""A chunk's index entry: its version, and where its blocks are. _reads.pyx parses it too."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emberfs.runtime.checksums import checksum

VERSION = struct.Struct(">QQ")
"""Chain version and counter."""
WRITER = struct.Struct("<QQI")
"""Session, the sequence number of its last write to the chunk, and the epoch of that write."""

# An entry is a checksum of the key and of all that follows; this header; the extents; a checksum
# for each of their blocks; the writers.
_HEADER = struct.Struct("<III16s")  # Epoch, extents, bytes of writers, version.
_EXTENT = struct.Struct("<IIQ")

Run = tuple[int, int]
"""First block and count."""


class Extent(NamedTuple):
    first: int
    """Within the chunk."""
    blocks: int
    place: int
    """The first block on the disk."""
    checksums: bytes

    def part(self, first: int, end: int) -> "Extent":
        skip = first - self.first
        sums = self.checksums[4 * skip : 4 * (end - self.first)]
        return Extent(first, end - first, self.place + skip, sums)


@dataclass(frozen=True, slots=True)
class Record:
    version: bytes = b""
    """Empty if there is no such chunk."""
    epoch: int = 0
    extents: Sequence[Extent] = ()
    writers: bytes = b""
    damaged: bool = False
    """There is an entry, but it fails its checksum, so nothing is known about the chunk."""

    @classmethod
    def decode(cls, key: bytes, entry: bytes | None) -> "Record":
        if entry is None:
            return ABSENT
        body = memoryview(entry)[4:]
        if len(body) < _HEADER.size or entry[:4] != _seal(key, body):
            return DAMAGED
        epoch, count, writer_bytes, version = _HEADER.unpack_from(body)
        at = 4 + _HEADER.size + count * _EXTENT.size
        if at > len(entry):
            return DAMAGED
        extents, end = [], 0
        for first, blocks, place in _EXTENT.iter_unpack(entry[4 + _HEADER.size : at]):
            if first < end or not blocks:
                return DAMAGED
            extents.append(Extent(first, blocks, place, entry[at : at + 4 * blocks]))
            at, end = at + 4 * blocks, first + blocks
        if at + writer_bytes != len(entry):
            return DAMAGED
        return cls(version, epoch, extents, entry[at:])

    def encode(self, key: bytes) -> bytes:
        if self.damaged:
            return b"lost"
        return encode_entry(key, self.version, self.epoch, self.extents, self.writers)

    @property
    def checksums(self) -> bytes:
        return b"".join([extent.checksums for extent in self.extents])

    @property
    def mapped(self) -> list[Run]:
        return join_runs((extent.first, extent.blocks) for extent in self.extents)

    @property
    def digest(self) -> int:
        """The same on every replica that agrees about the chunk."""
        shape = flatten(self.mapped)
        return checksum(
            self.checksums, checksum(struct.pack(f"<I{len(shape)}I", self.epoch, *shape))
        )

    def within(self, runs: Iterable[Run]) -> list[Extent]:
        """The parts of the extents that lie in the runs, which are in order."""
        return divide(self.extents, runs)[0]


ABSENT = Record()
DAMAGED = Record(damaged=True)


def encode_entry(
    key: bytes, version: bytes, epoch: int, extents: Sequence[Extent], writers: bytes
) -> bytes:
    parts, checksums = [_HEADER.pack(epoch, len(extents), len(writers), version)], []
    for first, blocks, place, sums in extents:
        parts.append(_EXTENT.pack(first, blocks, place))
        checksums.append(sums)
    body = b"".join([*parts, *checksums, writers])
    return _seal(key, body) + body


def _seal(key: bytes, body: bytes | memoryview) -> bytes:
    return checksum(body, checksum(key)).to_bytes(4, "little")


def divide(extents: Sequence[Extent], runs: Iterable[Run]) -> tuple[list[Extent], list[Extent]]:
    """The parts inside the runs, and those outside. Both arguments are in order."""
    inside: list[Extent] = []
    outside: list[Extent] = []
    rest = list(reversed(extents))
    for first, count in runs:
        end = first + count
        while rest and rest[-1].first < end:
            extent = rest.pop()
            extent_end = extent.first + extent.blocks
            if extent_end <= first:
                outside.append(extent)
                continue
            if extent.first < first:
                outside.append(extent.part(extent.first, first))
            inside.append(extent.part(max(extent.first, first), min(extent_end, end)))
            if extent_end > end:
                rest.append(extent.part(end, extent_end))
    return inside, outside + rest[::-1]


def join_extents(extents: Iterable[Extent]) -> list[Extent]:
    joined: list[Extent] = []
    for extent in sorted(extents):
        if joined:
            first, blocks, place, sums = joined[-1]
            if (first + blocks, place + blocks) == (extent.first, extent.place):
                joined[-1] = Extent(first, blocks + extent.blocks, place, sums + extent.checksums)
                continue
        joined.append(extent)
    return joined


def join_runs(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for first, count in sorted(runs):
        if joined and sum(joined[-1]) == first:
            joined[-1] = joined[-1][0], joined[-1][1] + count
        else:
            joined.append((first, count))
    return joined


def blocks_of(runs: Iterable[Run]) -> Iterator[int]:
    for first, count in runs:
        yield from range(first, first + count)


def flatten(runs: Iterable[Run]) -> list[int]:
    return [number for run in runs for number in run]


def pairs(numbers: Sequence[int]) -> list[Run]:
    if len(numbers) == 2:
        return [(numbers[0], numbers[1])]
    return list(zip(numbers[::2], numbers[1::2], strict=True))
