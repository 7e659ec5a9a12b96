"""A disk's latest commits, each made durable by one write, until its index has them."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from emberfs.chunk import BLOCK_BYTES, whole_blocks
from emberfs.net.rpc import Buffer
from emberfs.runtime.checksums import checksum
from emberfs.storage.disk import Entries, Pieces

JOURNAL_BYTES = 4 << 20
ROUND_BYTES = 8

# A record starts at a block. It has the round, a checksum of all that follows, this header, the
# entries, and the pieces.
_SEAL = struct.Struct(f"<{ROUND_BYTES}sI")
_HEADER = struct.Struct(
    "<III?"
)  # Bytes after the seal, entries, pieces; whether it follows a sync.
_ENTRY = struct.Struct("<Ii")  # Bytes of the key, and of the value or -1.
_PIECE = struct.Struct("<QI")  # First block, and bytes.


class DamagedJournalError(Exception):
    """Commits that were acknowledged are missing."""


class Commit(NamedTuple):
    entries: Entries
    pieces: Pieces
    synced: bool
    """The data files were synced just before, so the pieces of earlier commits are in place."""


class Journal:
    """It is written from its start in rounds. Each has a random name, which the index holds, so
    neither an earlier round nor a file's data can pass for a record of this one."""

    def __init__(self, path: Path, round_name: bytes) -> None:
        self.used_bytes = 0
        self._round = round_name
        if round_name and (not path.exists() or path.stat().st_size < JOURNAL_BYTES):
            raise DamagedJournalError
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DSYNC, 0o600)
        is_new = os.fstat(self._file).st_size < JOURNAL_BYTES
        os.posix_fallocate(self._file, 0, JOURNAL_BYTES)
        if is_new:
            # The first write to a block that is only allocated must sync its extent as well.
            os.pwrite(self._file, bytes(JOURNAL_BYTES), 0)
        os.fsync(self._file)  # A process that died may have left a record in the page cache only.

    def recover(self) -> Iterator[Commit]:
        """Only the last record can be torn, and then it was never acknowledged."""
        if not self._round:
            return
        stored = memoryview(os.pread(self._file, JOURNAL_BYTES, 0))
        while body := self._body(stored[self.used_bytes :]):
            self.used_bytes += whole_blocks(_SEAL.size + len(body))
            yield _decode(body)
        if any(self._body(stored[at:]) for at in range(self.used_bytes, len(stored), BLOCK_BYTES)):
            raise DamagedJournalError

    def _body(self, stored: memoryview) -> memoryview | None:
        if not stored or stored[:ROUND_BYTES] != self._round:
            return None
        body = stored[_SEAL.size :][: _HEADER.unpack_from(stored, _SEAL.size)[0]]
        return body if checksum(body) == _SEAL.unpack_from(stored)[1] else None

    def append(self, commit: Commit) -> bool:
        """Durable on return. False, with nothing written, if this round has no room for it."""
        body = _encode(commit)
        size = whole_blocks(_SEAL.size + len(body))
        if not self._round or self.used_bytes + size > JOURNAL_BYTES:
            return False
        record = (_SEAL.pack(self._round, checksum(body)) + body).ljust(size, b"\0")
        if os.pwrite(self._file, record, self.used_bytes) != size:
            raise OSError("the journal cannot be written")
        self.used_bytes += size
        return True

    def begin(self, round_name: bytes) -> None:
        """Once the index durably holds this name, and all of the last round."""
        self._round, self.used_bytes = round_name, 0

    def close(self) -> None:
        os.close(self._file)


def _encode(commit: Commit) -> bytes:
    parts: list[Buffer] = []
    for key, value in commit.entries.items():
        parts += _ENTRY.pack(len(key), -1 if value is None else len(value)), key, value or b""
    for place, buffers in commit.pieces:
        parts += _PIECE.pack(place, sum(map(len, buffers))), *buffers
    size = _HEADER.size + sum(map(len, parts))
    header = _HEADER.pack(size, len(commit.entries), len(commit.pieces), commit.synced)
    return b"".join([header, *parts])


def _decode(body: memoryview) -> Commit:
    at = 0

    def take(size: int) -> memoryview:
        nonlocal at
        at += size
        return body[at - size : at]

    _, entry_count, piece_count, synced = _HEADER.unpack(take(_HEADER.size))
    entries, pieces = {}, []
    for _ in range(entry_count):
        key_bytes, value_bytes = _ENTRY.unpack(take(_ENTRY.size))
        key = bytes(take(key_bytes))
        entries[key] = None if value_bytes < 0 else bytes(take(value_bytes))
    for _ in range(piece_count):
        place, size = _PIECE.unpack(take(_PIECE.size))
        pieces.append((place, [take(size)]))
    return Commit(entries, pieces, synced)
