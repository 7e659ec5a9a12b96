"""Hold servers' files in the page cache, or drop them from it.

Reading them once is not enough: some virtual machines give up idle pages within seconds, and some
servers drop their own. Python's mmap has no mlock, and keeps a descriptor for each mapping.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from emberfs.errors import SetupError

_SPARE_BYTES = 1 << 30

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mlock.argtypes = _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class WarmFiles:
    def __init__(self) -> None:
        self._mappings: list[tuple[int, int]] = []

    def hold(self, directories: Iterable[Path]) -> int:
        """Lock what the files under these hold now, until `release`. Returns the bytes."""
        held_bytes = 0
        for path in _files(directories):
            with suppress(FileNotFoundError):
                held_bytes += self.hold_file(path)
        return held_bytes

    def release(self) -> None:
        while self._mappings:
            _libc.munmap(*self._mappings.pop())

    def hold_file(self, path: Path) -> int:
        held_bytes = 0
        with path.open("rb", buffering=0) as file:
            for start, end in list(_data_ranges(file.fileno())):
                start -= start % mmap.PAGESIZE
                size = end - start
                address = _libc.mmap(
                    None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start
                )
                if address != -1:
                    self._mappings.append((address, size))
                if address == -1 or _libc.mlock(address, size):
                    raise SetupError(
                        f"cannot lock {path} in memory: {os.strerror(ctypes.get_errno())}; "
                        "run as root, or pass a smaller --size"
                    )
                # In a virtual machine, the first use of a page that the disk filled faults on the
                # host, which makes one pass several times slower than the next.
                for offset in range(start, end, 1 << 20):
                    os.pread(file.fileno(), min(end - offset, 1 << 20), offset)
                held_bytes += size
        return held_bytes


def evict(directories: Iterable[Path]) -> None:
    """Drop the files under these from memory, but for pages that are unsynced or mapped."""
    for path in _files(directories):
        with suppress(FileNotFoundError):
            evict_file(path)


def evict_file(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def require_memory(size_bytes: int) -> None:
    """Locking more than there is would end in the kernel killing something."""
    available_bytes = proc_bytes(Path("/proc/meminfo"), "MemAvailable")
    if size_bytes + _SPARE_BYTES > available_bytes:
        raise SetupError(
            f"keeping the servers' data warm takes {(size_bytes + _SPARE_BYTES) >> 20:,} MiB but "
            f"{available_bytes >> 20:,} are available; pass a smaller --size"
        )


def proc_bytes(path: Path, field: str) -> int:
    """A field of /proc/meminfo or /proc/PID/status."""
    fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _files(directories: Iterable[Path]) -> Iterator[Path]:
    """Servers delete in the background, so any of these may be gone."""
    seen = set()  # GlusterFS gives each file two names.
    for directory in directories:
        for folder, _, names in os.walk(directory):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    if path.is_file() and (inode := path.stat().st_ino) not in seen:
                        seen.add(inode)
                        yield path


def _data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """A sparse disk's holes would take memory too."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        yield start, end
