"""What the calls return: the types of `os`, or types shaped like them."""

import errno
import os
import posixpath
import stat
from dataclasses import dataclass
from typing import AnyStr, Generic

from emberfs.client.core import Space, allocated_bytes
from emberfs.proto.meta_pb2 import Entry, Inode

IO_BLOCK_BYTES = 1 << 20
SPACE_BLOCK_BYTES = 4096
MAX_NAME_BYTES = 255
NANOSECONDS = 10**9


@dataclass(frozen=True, slots=True)
class Layout:
    """How a file is stored; for a directory, how its new files will be."""

    chunk_bytes: int
    stripe: int
    replicas: int


def stat_result(inode: Inode) -> os.stat_result:
    size = inode.size
    atime, mtime, ctime = inode.atime, inode.mtime, inode.ctime
    seconds = a, m, c = atime.seconds, mtime.seconds, ctime.seconds
    a_ns, m_ns, c_ns = atime.nanoseconds, mtime.nanoseconds, ctime.nanoseconds
    return os.stat_result(
        (
            *(inode.mode, inode.id, 0, inode.links, inode.uid, inode.gid, size),
            *seconds,
            *(a + a_ns * 1e-9, m + m_ns * 1e-9, c + c_ns * 1e-9),
            *(a * NANOSECONDS + a_ns, m * NANOSECONDS + m_ns, c * NANOSECONDS + c_ns),
            *(IO_BLOCK_BYTES, allocated_bytes(inode) // 512, inode.device),
        )
    )


def statvfs_result(space: Space) -> os.statvfs_result:
    block = SPACE_BLOCK_BYTES
    total, free = space.total_bytes // block, space.free_bytes // block
    unused = max(total - space.used_bytes // block, free)
    return os.statvfs_result((block, block, total, unused, free, 0, 0, 0, 0, MAX_NAME_BYTES, 0))


class DirEntry(Generic[AnyStr]):
    """As os.DirEntry. It holds what the listing saw, so none of its methods makes a call."""

    __slots__ = ("_directory", "_entry", "_target", "name")

    def __init__(
        self, directory: AnyStr, entry: Entry, target: Inode | OSError | None = None
    ) -> None:
        """`target` is where a symbolic link leads."""
        self.name: AnyStr = entry.name if isinstance(directory, bytes) else os.fsdecode(entry.name)
        self._directory: AnyStr = directory
        self._entry = entry
        self._target = target

    @property
    def path(self) -> AnyStr:
        return posixpath.join(self._directory, self.name)

    def __fspath__(self) -> AnyStr:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self._entry.id

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._type(follow_symlinks) == stat.S_IFDIR

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._type(follow_symlinks) == stat.S_IFREG

    def is_symlink(self) -> bool:
        return self._entry.type == stat.S_IFLNK

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        found = self._target if follow_symlinks and self._target else self._entry.inode
        if isinstance(found, OSError):
            raise OSError(found.errno, found.strerror, self.path)
        if not found.id:  # The directory may be read, but not searched.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), self.path)
        return stat_result(found)

    def _type(self, follow: bool) -> int:
        if follow and isinstance(self._target, Inode):
            return stat.S_IFMT(self._target.mode)
        return self._entry.type
