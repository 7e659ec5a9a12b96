"""Opening and closing files."""

import itertools
import os
import stat
from contextlib import suppress
from dataclasses import dataclass

from emberfs.client.handle import Handle
from emberfs.client.record import version_of
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.convert import caller_of, stale, stat_of
from emberfs.fuse.pages import OpenFile, Version
from emberfs.proto.meta_pb2 import Caller, Location, SetAttributes

CREATE_ATTEMPTS = 16
_ACCESS = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK}


@dataclass(slots=True, eq=False)
class FileHandle:
    number: int
    client: Handle
    file: OpenFile
    direct: bool
    """Its reads and writes bypass the page cache."""
    dropping: Version | None
    """The version for which its open has the kernel drop older pages, until that is known done."""
    wrote: bool = False


class Handles:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._core = context.core
        self._pages = context.pages
        self._numbers = itertools.count(1)
        self._open: dict[int, FileHandle] = {}

    def __getitem__(self, number: int) -> FileHandle:
        return self._open[number]

    async def open(self, request: Request, inode_id: int, flags: int) -> None:
        sighting = self._context.sightings.take(request.pid, inode_id)
        if self._pages.is_open(inode_id):
            sighting = None  # An open by way of /proc/self/fd has no LOOKUP of its own.
        client = None
        if sighting and not flags & (os.O_ACCMODE | os.O_TRUNC):
            client = self._core.adopt(caller_of(request), sighting)
        if client is None:
            try:
                client = await self._open_inode(request, inode_id, flags)
            except FileNotFoundError:
                raise stale() from None
        # Another thread's LOOKUP may have told the kernel of more than this handle knows.
        known = client.shared.record.inode
        if (newest := self._pages.newest(known)) is not known:
            self._core.current(newest)
        unlinked = not (sighting or client.inode.links or self._pages.is_open(inode_id))
        handle = self._register(client, flags)
        taken = False
        try:
            if unlinked and self._context.name_seconds:
                raise stale()  # A cached name led here, and may by now lead elsewhere.
            if flags & os.O_TRUNC:
                await self._truncated(request, handle)
            if handle.dropping and not sighting:
                await self._pages.expire_attributes(inode_id)
            taken = request.reply_open(handle.number, handle.direct, not handle.dropping)
        finally:
            if not taken:
                await self._close(handle)

    async def create(
        self, request: Request, parent: int, name: bytes, mode: int, flags: int
    ) -> None:
        client = await self._create(request, Location(base=parent, path=name), mode, flags)
        handle = self._register(client, flags)
        context, taken = self._context, False
        try:
            inode = client.inode
            if not client.created:
                if flags & os.O_TRUNC:
                    await self._truncated(request, handle)
                inode = await self._pages.prepare(client.inode)
            taken = request.reply_create(
                stat_of(inode),
                context.name_seconds,
                context.stat_seconds,
                handle.number,
                handle.direct,
                not handle.dropping,
            )
        finally:
            if not taken:
                await self._close(handle)

    async def release(self, request: Request, number: int, flock_owner: int | None) -> None:
        """Syncs once more, since a mapping is written back after the last FLUSH."""
        await self._close(self._open[number])
        request.reply()

    async def drop_privileges(self, request: Request, client: Handle) -> None:
        """Clears setuid and setgid, for the changes of data at which the kernel does not."""
        mode = client.shared.record.inode.mode
        # Without group execution, the setgid bit grants nothing.
        bits = mode & (stat.S_ISUID | (stat.S_ISGID if mode & stat.S_IXGRP else 0))
        if bits and request.uid:
            change = SetAttributes(mode=stat.S_IMODE(mode) & ~bits)
            await self._core.set_attributes(caller_of(request), Location(base=client.id), change)
            await self._pages.expire_attributes(client.id)

    async def _open_inode(self, request: Request, inode_id: int, flags: int) -> Handle:
        flags &= os.O_ACCMODE | os.O_TRUNC
        return await self._core.open(caller_of(request), Location(base=inode_id), flags)

    async def _create(self, request: Request, at: Location, mode: int, flags: int) -> Handle:
        """The kernel saw no such name, but another client may have made it since."""
        create = flags & os.O_ACCMODE | os.O_CREAT | os.O_EXCL
        access = _ACCESS.get(flags & os.O_ACCMODE, os.R_OK | os.W_OK)
        access |= os.W_OK if flags & os.O_TRUNC else 0
        for _ in range(CREATE_ATTEMPTS):
            try:
                return await self._core.open(caller_of(request), at, create, stat.S_IMODE(mode))
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
            # The kernel checks no permission on a file that it believes it is creating.
            unchecked = Caller(uid=request.uid, gid=request.gid, groups=request.groups())
            with suppress(FileNotFoundError):
                found = await self._core.stat(unchecked, at, access=access)
                if not stat.S_ISREG(found.mode):
                    break
                return await self._open_inode(request, found.id, flags)
        raise stale()

    async def _truncated(self, request: Request, handle: FileHandle) -> None:
        self._pages.truncated(handle.client.inode)
        await self.drop_privileges(request, handle.client)

    def _register(self, client: Handle, flags: int) -> FileHandle:
        inode = client.inode
        # The kernel would append at its own idea of the size, which may be stale.
        direct = client.writable and bool(flags & os.O_APPEND)
        file = self._pages.opened(inode, cached=not direct, writable=client.writable)
        version = version_of(inode)
        dropping = None if self._pages.may_keep(inode.id, version) else version
        handle = FileHandle(next(self._numbers), client, file, direct, dropping)
        self._open[handle.number] = handle
        return handle

    async def _close(self, handle: FileHandle) -> None:
        client = handle.client
        del self._open[handle.number]
        try:
            await client.close()
        finally:
            self._pages.closed(handle.file, cached=not handle.direct, writable=client.writable)
            if handle.wrote:
                # If a write failed, pages hold bytes that no version of the file does.
                self._pages.distrust(client.id)
                self._pages.newest(client.shared.record.inode)
