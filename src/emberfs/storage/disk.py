"""What the chunk engine needs of a disk: an array of blocks, and an ordered index."""

import struct
from collections.abc import Mapping, Sequence
from typing import Protocol

from emberfs.net.rpc import Buffer, FilePart

FILE_BLOCKS = 1 << 28
"""Of each data file, 1 TiB. Its last block stays unused, so no run of blocks spans two files."""

SEGMENT = struct.Struct("<QII")
"""One piece of a read: first block on the disk, first block in the buffer, and the count."""


Entries = Mapping[bytes, bytes | None]
"""Of the index; None deletes."""
Pieces = Sequence[tuple[int, Sequence[Buffer]]]
"""Each is a block, and the buffers that go there: whole blocks in all."""


class DiskFullError(Exception):
    """Nothing that the index names was changed. Any other failure to write is an OSError."""


class Disk(Protocol):
    @property
    def capacity_blocks(self) -> int: ...

    def spare_blocks(self) -> int:
        """This disk's share of the free space underneath, which others may be filling too."""

    def check(self) -> None:
        """Raises SetupError if it can no longer count as a replica."""

    def reaches(self, block: int) -> bool:
        """False if the block's file ends before it."""

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """From one snapshot of the index. It may show a commit that has not returned yet.

        If the index is broken, this and `scan` raise an RpcError that sends the caller elsewhere.
        """

    def scan(self, begin: bytes, end: bytes, limit: int) -> list[tuple[bytes, bytes]]: ...

    async def commit(self, entries: Entries, pieces: Pieces = ()) -> None:
        """Writes the pieces, then changes the index atomically. One call at a time.

        All is durable on return, and no crash leaves the entries without the pieces.
        """

    async def discard(self, runs: Sequence[tuple[int, int]]) -> None:
        """Gives the space under these blocks back; what they read as afterwards is undefined."""

    def lend(self, place: int, blocks: int) -> FilePart | None:
        """Where these blocks can be sent from without waiting, if they can."""

    def read_cached(self, segments: bytes, buffer: memoryview) -> bytes:
        """Reads segments up to the first that needs waiting, and returns the rest."""

    async def read(self, segments: bytes, buffer: memoryview, *, uncached: bool = False) -> None:
        """What cannot be read is left as zeros, for the checksums to catch."""
