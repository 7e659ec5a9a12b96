"""Looking up, making, removing and moving names."""

import errno
import stat
from functools import partial

from emberfs.client.lookups import Outcome, Sighting
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of, stat_of
from emberfs.proto.meta_pb2 import Inode, Location, Make, Remove

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2


class Names:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._core = context.core
        self._views = context.views

    def lookup(self, request: Request, parent: int, name: bytes) -> None:
        found = partial(self._found, request, parent, name)
        self._core.lookups.find(request.uid, request.gid, parent, name, found)

    def _found(self, request: Request, parent: int, name: bytes, found: Outcome) -> None:
        context = self._context
        if found is None:
            request.reply_entry(None, context.name_seconds, 0)
        elif isinstance(found, OSError):
            context.dispatcher.fail(request, found)
        elif stat.S_ISDIR((inode := found.inode).mode):
            self._reply_directory(request, parent, name, inode)
            context.sightings.forget(request.pid)
        elif context.pages.is_open(inode.id):
            context.dispatcher.run(request, self._found_open(request, parent, name, found))
        else:
            inode = context.pages.newest(self._core.current(inode))
            self._reply_file(request, parent, name, inode)
            context.sightings.note(request.pid, found)

    async def _found_open(
        self, request: Request, parent: int, name: bytes, found: Sighting
    ) -> None:
        await self._reply(request, parent, name, self._core.current(found.inode))
        self._context.sightings.note(request.pid, found)

    async def mknod(
        self, request: Request, parent: int, name: bytes, mode: int, device: int
    ) -> None:
        await self._make(request, parent, name, Make(mode=mode, device=device))

    async def mkdir(self, request: Request, parent: int, name: bytes, mode: int) -> None:
        await self._make(request, parent, name, Make(mode=stat.S_IFDIR | stat.S_IMODE(mode)))

    async def symlink(self, request: Request, parent: int, name: bytes, target: bytes) -> None:
        await self._make(request, parent, name, Make(mode=stat.S_IFLNK | 0o777, target=target))

    async def link(self, request: Request, inode_id: int, parent: int, name: bytes) -> None:
        source, at = Location(base=inode_id), Location(base=parent, path=name)
        inode = await self._core.link(caller_of(request), source, at)
        await self._reply(request, parent, name, inode)

    async def unlink(self, request: Request, parent: int, name: bytes) -> None:
        await self._core.remove(caller_of(request), Location(base=parent, path=name), Remove.FILE)
        request.reply()

    async def rmdir(self, request: Request, parent: int, name: bytes) -> None:
        at = Location(base=parent, path=name)
        await self._core.remove(caller_of(request), at, Remove.EMPTY_DIRECTORY)
        request.reply()

    async def rename(
        self, request: Request, parent: int, name: bytes, to_parent: int, to_name: bytes, flags: int
    ) -> None:
        if flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE):
            request.reply(errno.EINVAL)
            return
        exchange = bool(flags & RENAME_EXCHANGE)
        await self._core.rename(
            caller_of(request),
            Location(base=parent, path=name),
            Location(base=to_parent, path=to_name),
            no_replace=bool(flags & RENAME_NOREPLACE),
            exchange=exchange,
        )
        source, target = (parent, request.view), (to_parent, request.target_view)
        self._views.renamed((source, name), (target, to_name), exchange=exchange)
        request.reply()

    async def _make(self, request: Request, parent: int, name: bytes, make: Make) -> None:
        at = Location(base=parent, path=name)
        inode = await self._core.make(caller_of(request), at, make)
        await self._reply(request, parent, name, inode)

    async def _reply(self, request: Request, parent: int, name: bytes, inode: Inode) -> None:
        if stat.S_ISDIR(inode.mode):
            self._reply_directory(request, parent, name, inode)
        else:
            self._reply_file(request, parent, name, await self._context.pages.prepare(inode))

    def _reply_file(self, request: Request, parent: int, name: bytes, inode: Inode) -> None:
        context = self._context
        request.reply_entry(stat_of(inode), context.name_seconds, context.stat_seconds)
        context.fifos.note(inode)
        self._views.vacated(((parent, request.view), name))

    def _reply_directory(self, request: Request, parent: int, name: bytes, inode: Inode) -> None:
        found = stat_of(inode)
        found.view = self._views.found(inode.id, ((parent, request.view), name))
        request.reply_entry(found, self._context.name_seconds, self._context.stat_seconds)
