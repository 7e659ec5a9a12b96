"""Between the kernel's terms and meta's."""

import errno
import os
from functools import lru_cache

from emberfs.client.core import allocated_bytes
from emberfs.fuse._libfuse import Request, Stat
from emberfs.proto.meta_pb2 import Caller, Inode

IO_BLOCK_BYTES = 128 << 10
"""st_blksize, by which programs size their buffers: smaller costs calls, larger wastes reads."""


def caller_of(request: Request) -> Caller:
    return _checked_caller(request.uid, request.gid)


@lru_cache(maxsize=1024)
def _checked_caller(uid: int, gid: int) -> Caller:
    return Caller(uid=uid, gid=gid, checked=True)


def stat_of(inode: Inode) -> Stat:
    atime, mtime, ctime = inode.atime, inode.mtime, inode.ctime
    return Stat(
        inode.id,
        inode.mode,
        inode.links,
        inode.uid,
        inode.gid,
        inode.device,
        inode.size,
        IO_BLOCK_BYTES,
        atime.seconds,
        atime.nanoseconds,
        mtime.seconds,
        mtime.nanoseconds,
        ctime.seconds,
        ctime.nanoseconds,
        allocated_bytes(inode),
    )


def stale() -> OSError:
    """For an inode that is gone: the kernel then walks the path again, once."""
    return OSError(errno.ESTALE, os.strerror(errno.ESTALE))
