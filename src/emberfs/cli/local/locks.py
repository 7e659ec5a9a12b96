"""Who runs a local cluster. The kernel keeps the answer, so no crash leaves a stale one.

The supervisor and every service share an flock on the directory, which is free once all of them
have exited. The supervisor alone holds a record lock on a file in it, which gives away its pid.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SUPERVISOR = "supervisor.lock"
_FLOCK = struct.Struct("hhqqi0q")  # struct flock: type, whence, start, length, pid


@contextmanager
def lock_directory(directory: Path, wait_seconds: float) -> Iterator[int | None]:
    """The descriptor that holds the lock, or None if others kept it."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + wait_seconds
        while not (locked := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.02)
        yield descriptor if locked else None
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def still_at(directory: Path, lock: int) -> bool:
    """Whether the path still leads to the directory that was locked."""
    try:
        return os.path.samestat(os.fstat(lock), directory.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # A passing fault of the file system is no reason to stop a cluster.


def become_supervisor(directory: Path, held: ExitStack) -> None:
    """Needs the directory's lock."""
    descriptor = os.open(directory / _SUPERVISOR, os.O_RDWR | os.O_CREAT, 0o600)
    held.callback(os.close, descriptor)
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def supervisor_pid(directory: Path) -> int | None:
    """None if there is no supervisor; 0 if it is in another pid namespace.

    Not for the supervisor itself, which would lose its lock by closing the file.
    """
    try:
        file = (directory / _SUPERVISOR).open("rb")
    except FileNotFoundError:
        return None
    with file:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)
