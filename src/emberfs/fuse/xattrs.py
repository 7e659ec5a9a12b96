"""Extended attributes."""

import errno

from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of
from emberfs.fuse.dispatch import Work
from emberfs.proto.meta_pb2 import Location
from emberfs.xattr import PREFIX


class Xattrs:
    """Other namespaces are refused here. The kernel asks for `security.capability` at each write,
    and `ls -l` for each file's ACL and label.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._core = context.core

    def getxattr(self, request: Request, inode_id: int, name: bytes, size: int) -> Work | None:
        if name.startswith(PREFIX):
            return self._get(request, inode_id, name, size)
        request.reply(errno.EOPNOTSUPP)
        return None

    async def _get(self, request: Request, inode_id: int, name: bytes, size: int) -> None:
        value = await self._core.get_xattr(caller_of(request), Location(base=inode_id), name)
        _reply(request, value, size)

    async def listxattr(self, request: Request, inode_id: int, size: int) -> None:
        if self._just_seen_without(request, inode_id):
            _reply(request, b"", size)
            return
        names = await self._core.list_xattrs(caller_of(request), Location(base=inode_id))
        _reply(request, b"".join(name + b"\0" for name in names), size)

    async def setxattr(
        self, request: Request, inode_id: int, name: bytes, value: bytes | None, flags: int
    ) -> None:
        if not name.startswith(PREFIX):
            request.reply(errno.EOPNOTSUPP)
            return
        await self._core.set_xattr(caller_of(request), Location(base=inode_id), name, value, flags)
        request.reply()

    async def removexattr(self, request: Request, inode_id: int, name: bytes) -> None:
        await self.setxattr(request, inode_id, name, None, 0)

    def _just_seen_without(self, request: Request, inode_id: int) -> bool:
        """Whether the LOOKUP of this very system call found none.

        A cached name, an open file or a directory can be reached without one.
        """
        context = self._context
        if context.name_seconds or context.pages.is_open(inode_id):
            return False
        seen = context.sightings.take(request.pid, inode_id)
        return bool(seen and not seen.inode.xattr_bytes)


def _reply(request: Request, data: bytes, size: int) -> None:
    if not size:
        request.reply_xattr_size(len(data))
    elif len(data) > size:
        request.reply(errno.ERANGE)
    else:
        request.reply_data(data)
