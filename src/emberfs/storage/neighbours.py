"""Counts the disks that run in one directory of one file system, as a local cluster's do."""

import fcntl
import os
import secrets
import struct
import time
from contextlib import suppress
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")  # Type, whence, start, length, pid.
_FIRST_BYTE = 1 << 61
_END_BYTE = 1 << 62
_RECOUNT_SECONDS = 1.0


class Neighbours:
    """Each holds a read lock on a byte of their parent, which ends with its process."""

    def __init__(self, directory: Path) -> None:
        self._parent: int | None = None
        self._count = 0
        self._counted_at = float("-inf")
        directory = directory.resolve()
        with suppress(OSError):
            if directory.stat().st_dev == directory.parent.stat().st_dev:
                self._parent = os.open(directory.parent, os.O_RDONLY | os.O_DIRECTORY)
                byte = _FIRST_BYTE + secrets.randbelow(_END_BYTE - _FIRST_BYTE)
                lock = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0)
                fcntl.fcntl(self._parent, fcntl.F_OFD_SETLK, lock)

    def count(self) -> int:
        """The others."""
        if self._parent is not None and time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = time.monotonic()
            with suppress(OSError):
                self._count = _count_locks(self._parent, _FIRST_BYTE, _END_BYTE)
        return self._count

    def close(self) -> None:
        if self._parent is not None:
            os.close(self._parent)


def _count_locks(descriptor: int, begin: int, end: int) -> int:
    """The kernel names any one lock in a range, so both sides of it are asked about in turn."""
    if begin == end:
        return 0
    probe = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, begin, end - begin, 0)
    kind, _, byte, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, probe))
    if kind == fcntl.F_UNLCK or length != 1:
        return 0
    return 1 + _count_locks(descriptor, begin, byte) + _count_locks(descriptor, byte + 1, end)
