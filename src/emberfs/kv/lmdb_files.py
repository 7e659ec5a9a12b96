"""What LMDB leaves to its user, for the embedded engine and for a disk's index alike."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

HEADROOM_BYTES = 2 << 20

_WALK = """
import lmdb, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False).begin(buffers=True) as txn:
    for key, value in txn.cursor():
        value[-1:].tobytes()
"""
_CRASHES = (-signal.SIGABRT, -signal.SIGBUS, -signal.SIGSEGV)


class Headroom:
    """Keeps a file longer than its contents.

    Even a delete needs new pages first, and something else may have filled the file system by then.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._page_bytes = os.sysconf("SC_PAGE_SIZE")
        self._size_bytes = 0

    def keep(self, last_page: int) -> None:
        """Under the write lock: where the file system cannot allocate, libc writes zeros."""
        wanted_bytes = (last_page + 1) * self._page_bytes + HEADROOM_BYTES
        if self._size_bytes < wanted_bytes:
            with suppress(OSError), self._path.open("r+b", buffering=0) as file:
                size_bytes = file.seek(0, os.SEEK_END)
                if size_bytes < wanted_bytes:
                    more_bytes = wanted_bytes + HEADROOM_BYTES - size_bytes
                    os.posix_fallocate(file.fileno(), size_bytes, more_bytes)
                    size_bytes += more_bytes
                self._size_bytes = size_bytes


def crashes_its_reader(path: Path) -> bool:
    """LMDB trusts its pages, so a damaged one can kill a process before it can say why.

    For a file that nobody has open.
    """
    walk = subprocess.run([sys.executable, "-P", "-c", _WALK, path], capture_output=True)
    return walk.returncode in _CRASHES


def sync_names(directory: Path) -> None:
    """Makes durable the names in a directory, and those that lead to it."""
    directory = directory.resolve()
    for each in (directory, *directory.parents):
        # One that we may not read is not one that we made.
        with suppress(PermissionError):
            descriptor = os.open(each, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if each.is_mount():
            return
