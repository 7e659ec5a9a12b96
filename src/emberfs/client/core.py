"""The client at the level of inodes, which the file API, the mount and the simulator share."""

import asyncio
import copy
import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from emberfs.chains.chunks import Chunks
from emberfs.chains.managers import Managers
from emberfs.chains.router import Router
from emberfs.chunk import BLOCK_BYTES, whole_blocks
from emberfs.client.batcher import Batcher
from emberfs.client.budget import WriteBudget
from emberfs.client.context import Context
from emberfs.client.failures import failure, os_error
from emberfs.client.grants import GrantingChannels
from emberfs.client.handle import Handle
from emberfs.client.lock_waits import LockWaits
from emberfs.client.locks import Locks
from emberfs.client.lookups import Lookups, Sighting
from emberfs.client.meta_servers import MetaServers
from emberfs.client.open_inode import OpenInode, OpenInodes
from emberfs.client.probe import probe
from emberfs.client.read_ahead import SegmentPool
from emberfs.client.session import Session, Sessions
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.net.rpc import Channels
from emberfs.net.tokens import is_users
from emberfs.proto import meta_pb2 as meta
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.manager_pb2 import Status
from emberfs.proto.meta_pb2 import Caller, Inode, Location, Operation, Result
from emberfs.proto.methods import GET_SPACE, GET_STATUS, Method, ReplyT
from emberfs.proto.operations import mutates
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks, all_of

WRITE_BUDGET_BYTES = 64 << 20
READ_AHEAD_BUDGET_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Space:
    """In bytes of file data, that is, after replication."""

    total_bytes: int
    used_bytes: int
    free_bytes: int


class Core:
    """Belongs to one event loop, and starts no thread.

    Calls take meta.proto's own messages: Location(base=ID) names an inode, and
    Location(base=ID, path=NAME) an entry. They retry for `timeout_seconds`, then raise OSError, as
    they do for every other failure. Any of them may be cancelled; a mutation may then still take
    effect. Returned inodes include the length that this client has written but not yet published,
    and must not be changed. `name` labels the session for people, as in "host:pid".
    """

    def __init__(
        self,
        runtime: Runtime,
        addresses: Sequence[str],
        token: str,
        timeout_seconds: float,
        *,
        name: str = "",
        write_budget_bytes: int = WRITE_BUDGET_BYTES,
        read_ahead_budget_bytes: int = READ_AHEAD_BUDGET_BYTES,
    ) -> None:
        self._runtime = runtime
        self._addresses = tuple(addresses)
        self.frames = FrameChannels(runtime, token)
        self.grants = GrantingChannels(runtime, self.frames) if is_users(token) else None
        self._channels: Channels = self.grants or self.frames
        self._managers = Managers(runtime, self._channels, self._addresses)
        self._router = Router(runtime, self._managers)
        tasks = Tasks()
        servers = MetaServers(runtime, self._channels, self._router, tasks)
        self.sessions = Sessions(runtime, servers, tasks, name, timeout_seconds)
        self.lookups = Lookups(runtime.clock, servers, self.sessions, timeout_seconds)
        batcher = Batcher(runtime, servers, tasks, timeout_seconds)
        waits = LockWaits(runtime.clock, servers, tasks, timeout_seconds)
        self.context = Context(
            runtime.clock,
            tasks,
            batcher,
            Chunks(runtime, self._channels, self._router, timeout_seconds=timeout_seconds),
            WriteBudget(write_budget_bytes),
            SegmentPool(read_ahead_budget_bytes, runtime.clock.monotonic),
            Locks(batcher, tasks, waits, timeout_seconds),
            timeout_seconds,
        )
        self.inodes = OpenInodes(self.context)
        if self.grants:
            self.grants.renew_through(servers, self.sessions, self.inodes.ids)

    async def connect(self) -> None:
        """Optional. Fails soon if the cluster is not running or refuses the token.

        Those two errors are SetupErrors as well as OSErrors, and their text is one line.
        """
        await probe(self._runtime, self._channels, self._addresses, self.context.timeout_seconds)

    async def close(self) -> None:
        """Syncs the files that are still open, and ends the session. Raises if data was lost."""
        if self.context.batcher.closed:
            return
        try:
            errors = await all_of(*(_sync(shared) for shared in self.inodes.written()))
            await self.sessions.close()
        finally:
            self.context.batcher.closed = True
            for shared in self.inodes.written():
                shared.pipeline.stop()
            await self.context.chunks.close()
            self.lookups.close()
            await self._channels.close()
            # Frames that were queued in this turn must start, to fail their waiters as they end.
            await asyncio.sleep(0)
            await self.context.tasks.close()
            await self._router.close()
        for error in errors:
            if error:
                raise error

    async def execute(self, caller: Caller, operation: Operation) -> Result:
        """Any operation but Open, Publish, Widen, SetAttributes and those on locks."""
        session = await self.sessions.current() if mutates(operation) else None
        result = await self.context.batcher.submit(session, caller, operation)
        self._correct(result.inode)
        for entry in result.entries:
            self._correct(entry.inode)
        return result

    async def stat(
        self, caller: Caller, at: Location, *, follow: bool = False, access: int = 0
    ) -> Inode:
        operation = Operation(at=at, stat=meta.Stat(follow=follow, access=access))
        return self.current((await self.context.batcher.submit(None, caller, operation)).inode)

    def current(self, inode: Inode) -> Inode:
        """`inode` (a Sighting's, say) with whatever this client's open handles know better."""
        shared = self.inodes.find(self.sessions.latest, inode.id)
        return shared.corrected(inode) if shared else inode

    def adopt(self, caller: Caller, sighting: Sighting) -> Handle | None:
        """Opens a regular file for reading, with no permission check. None means: use `open`."""
        session, inode = sighting.session, sighting.inode
        if not (session and session.valid and stat.S_ISREG(inode.mode)) or inode.loss:
            return None
        if self.grants:
            return None  # Only `open` earns the right to read.
        if session.reported_round > sighting.round:
            return None  # We have told the collector since that we do not hold it.
        return self._handle(session, caller, inode, os.O_RDONLY)

    async def open(self, caller: Caller, at: Location, flags: int, mode: int = 0o666) -> Handle:
        """Opens a regular file. `mode` has the umask applied.

        Of `flags`, the access mode, O_CREAT, O_EXCL, O_TRUNC and O_NOFOLLOW count.
        """
        access = flags & os.O_ACCMODE
        # Our own earlier writes must land before the cut, and only the reply names the file.
        truncate_later = bool(flags & os.O_TRUNC) and self.inodes.unsynced()
        request = meta.Open(
            read=access != os.O_WRONLY,
            write=access != os.O_RDONLY or bool(flags & os.O_TRUNC),
            truncate_later=truncate_later,
            create=bool(flags & os.O_CREAT),
            exclusive=bool(flags & os.O_EXCL),
            truncate=bool(flags & os.O_TRUNC) and not truncate_later,
            no_follow=bool(flags & os.O_NOFOLLOW),
            mode=mode,
        )
        session = await self.sessions.current()
        with session.pinned():
            operation = Operation(at=at, open=request)
            result = await self.context.batcher.submit(session, caller, operation)
            require_regular(result.inode)
            handle = self._handle(session, caller, result.inode, flags)
        handle.created = result.created
        if truncate_later and not result.created:
            change = meta.SetAttributes(size=0, opened=True, mtime_now=True)
            try:
                await handle.shared.set_attributes(caller, change)
            except (OSError, asyncio.CancelledError):
                with suppress(OSError):
                    await handle.close()
                raise
        return handle

    async def reopen(self, caller: Caller, inode_id: int) -> Handle:
        """Opens for reading a file that was open before, elsewhere. ESTALE if it is gone."""
        shared = await self._reacquire(caller, inode_id)
        return Handle(self.context, self.inodes, self._reacquire, shared, caller, os.O_RDONLY)

    async def set_attributes(
        self, caller: Caller, at: Location, change: meta.SetAttributes
    ) -> Inode:
        """chmod, chown, utimens and truncate, after this client's writes to the file so far."""
        session = await self.sessions.current()
        inode_id = 0 if at.path else at.base
        if at.path and self.inodes.unsynced():
            inode_id = (await self.stat(caller, at, follow=change.follow)).id
        if shared := self.inodes.find(session, inode_id):
            return await shared.set_attributes(caller, change)
        operation = Operation(at=at, set_attributes=change)
        return self.current((await self.context.batcher.submit(session, caller, operation)).inode)

    async def make(self, caller: Caller, at: Location, make: meta.Make) -> Inode:
        return (await self.execute(caller, Operation(at=at, make=make))).inode

    async def link(
        self, caller: Caller, source: Location, at: Location, *, follow: bool = False
    ) -> Inode:
        link = meta.Link(source=source, follow=follow)
        return (await self.execute(caller, Operation(at=at, link=link))).inode

    async def remove(self, caller: Caller, at: Location, kind: meta.Remove.Kind) -> None:
        await self.execute(caller, Operation(at=at, remove=meta.Remove(kind=kind)))

    async def rename(
        self,
        caller: Caller,
        at: Location,
        to: Location,
        *,
        no_replace: bool = False,
        exchange: bool = False,
    ) -> None:
        rename = meta.Rename(to=to, no_replace=no_replace, exchange=exchange)
        await self.execute(caller, Operation(at=at, rename=rename))

    async def list(
        self,
        caller: Caller,
        at: Location,
        *,
        after: bytes = b"",
        limit: int = 1024,
        with_inodes: bool = False,
    ) -> Result:
        """One page: `entries`, and `more` if another follows after the last one's name."""
        page = meta.List(after=after, limit=limit, with_inodes=with_inodes)
        return await self.execute(caller, Operation(at=at, list=page))

    async def get_xattr(
        self, caller: Caller, at: Location, name: bytes, *, follow: bool = False
    ) -> bytes:
        request = meta.GetXattr(name=name, follow=follow)
        return (await self.execute(caller, Operation(at=at, get_xattr=request))).value

    async def list_xattrs(
        self, caller: Caller, at: Location, *, follow: bool = False
    ) -> Sequence[bytes]:
        request = meta.ListXattrs(follow=follow)
        return (await self.execute(caller, Operation(at=at, list_xattrs=request))).names

    async def set_xattr(
        self,
        caller: Caller,
        at: Location,
        name: bytes,
        value: bytes | None,
        flags: int = 0,
        *,
        follow: bool = False,
    ) -> None:
        """A value of None removes it. `flags` are XATTR_CREATE and XATTR_REPLACE."""
        if flags & ~(os.XATTR_CREATE | os.XATTR_REPLACE):
            raise failure(errno.EINVAL)
        request = meta.SetXattr(
            name=name,
            value=value,
            create=bool(flags & os.XATTR_CREATE),
            replace=bool(flags & os.XATTR_REPLACE),
            follow=follow,
        )
        await self.execute(caller, Operation(at=at, set_xattr=request))

    async def count_inodes(self, caller: Caller) -> int:
        """Those in use. There is no limit to them."""
        return (await self.execute(caller, Operation(count_inodes=Empty()))).inodes

    async def status(self) -> Status:
        return await self._ask_manager(GET_STATUS)

    async def space(self) -> Space:
        """statfs, for files with the cluster's default number of replicas."""
        space = await self._ask_manager(GET_SPACE)
        return Space(space.total_bytes, space.used_bytes, space.free_bytes)

    async def _ask_manager(self, method: Method[Empty, ReplyT]) -> ReplyT:
        try:
            return await self._managers.call(
                method, Empty(), timeout_seconds=self.context.timeout_seconds
            )
        except RpcError as error:
            raise os_error(error) from None

    def _correct(self, inode: Inode) -> None:
        if shared := self.inodes.find(self.sessions.latest, inode.id):
            # The record keeps what it is shown, and must not take our length for a published one.
            inode.CopyFrom(shared.corrected(copy.copy(inode)))

    def _handle(self, session: Session, caller: Caller, inode: Inode, flags: int) -> Handle:
        write = flags & os.O_ACCMODE != os.O_RDONLY
        shared = self.inodes.acquire(session, caller, inode, write=write)
        return Handle(self.context, self.inodes, self._reacquire, shared, caller, flags)

    async def _reacquire(self, caller: Caller, inode_id: int) -> OpenInode:
        session = await self.sessions.current()
        operation = Operation(at=Location(base=inode_id), open=meta.Open())
        with session.pinned():
            try:
                result = await self.context.batcher.submit(session, caller, operation)
            except FileNotFoundError:
                raise failure(errno.ESTALE, "the file was removed, and its data is gone") from None
            return self.inodes.acquire(session, caller, result.inode, write=False)


def allocated_bytes(inode: Inode) -> int:
    """For st_blocks. Never 0 for a file that has a length: tar would take it for one hole."""
    size = whole_blocks(inode.size)
    return min(max(inode.stored_bytes, BLOCK_BYTES), size) if stat.S_ISREG(inode.mode) else size


def require_regular(inode: Inode) -> None:
    if not stat.S_ISREG(inode.mode):
        raise failure(errno.EISDIR if stat.S_ISDIR(inode.mode) else errno.ENXIO)


async def _sync(shared: OpenInode) -> OSError | None:
    failures = shared.pipeline.failures
    try:
        await shared.sync()
    except OSError as error:
        return error
    if shared.pipeline.failures != failures or shared.loss_unreported:
        return failure(errno.EIO, "a file that was left open could not be written in full")
    return None
