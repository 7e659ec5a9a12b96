"""For a user's token: keeps the grants that meta issues, and shows them where they are needed."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from emberfs.chunk import KEY, RANGE
from emberfs.errors import RpcError
from emberfs.net.grants import GRANT_SECONDS, peek
from emberfs.net.rpc import Buffer, Channels, Reply, Sink
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Batch, BatchReply, Location, Stat
from emberfs.proto.methods import EXECUTE, Method, ReplyT, RequestT
from emberfs.proto.operations import locations
from emberfs.proto.storage_pb2 import ListRequest, ReadRequest, WriteRequest
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks

if TYPE_CHECKING:
    from emberfs.client.meta_servers import MetaServers
    from emberfs.client.session import Sessions

MAX_REMEMBERED = 1 << 16
"""Of each kind, besides those of open files."""
MAX_RENEWALS = 3
"""For one call. A reply that overtakes another can replace a grant with an older one."""
REFRESH_SECONDS = GRANT_SECONDS / 6
_REFRESHED_AT_ONCE = 256
_REFRESH_PATIENCE_SECONDS = 60.0


@dataclass(slots=True)
class _Opened:
    content: int
    read: bytes = b""
    write: bytes = b""


class GrantingChannels:
    """Stands between the client and the network, so that nothing else needs to know of grants."""

    def __init__(self, runtime: Runtime, channels: Channels) -> None:
        self._now = runtime.clock.monotonic
        self._channels = channels
        self._reached: OrderedDict[int, bytes] = OrderedDict()
        self._opened: OrderedDict[int, _Opened] = OrderedDict()
        self._inode_of: dict[int, int] = {}
        self._tasks = Tasks()
        self._closed = False

    def renew_through(
        self, servers: "MetaServers", sessions: "Sessions", open_ids: Collection[int]
    ) -> None:
        """Before the first call. They cannot be given earlier, since they call through this."""
        self._servers, self._sessions, self._open_ids = servers, sessions, open_ids

    def of(self, inode_id: int) -> list[bytes]:
        opened = self._opened.get(inode_id) or _Opened(0)
        found = (opened.read, opened.write, self._reached.get(inode_id))
        return [signed for signed in dict.fromkeys(found) if signed]

    def keep(self, signed: bytes) -> None:
        grant = peek(signed)
        number = grant.inode
        if not (grant.read or grant.write):
            self._reached[number] = signed
            self._reached.move_to_end(number)
            if len(self._reached) > MAX_REMEMBERED:
                self._reached.popitem(last=False)
            return
        opened = self._opened.setdefault(number, _Opened(grant.content.id))
        self._opened.move_to_end(number)
        self._inode_of[opened.content] = number
        opened.read = signed if grant.read else opened.read
        opened.write = signed if grant.write else opened.write
        # Two for each that comes, so that the table shrinks again once many files are closed.
        self._forget_oldest()
        self._forget_oldest()
        if not (self._tasks or self._closed):
            self._tasks.spawn(self._keep_fresh())

    async def _keep_fresh(self) -> None:
        """An expired grant ends with its session, which even a short outage can end."""
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            inodes = list(self._open_ids)
            with suppress(RpcError):  # They outlast several more rounds.
                for start in range(0, len(inodes), _REFRESHED_AT_ONCE):
                    some = inodes[start : start + _REFRESHED_AT_ONCE]
                    await self._renew(None, some, self._now() + _REFRESH_PATIENCE_SECONDS)

    def _forget_oldest(self) -> None:
        if len(self._opened) > MAX_REMEMBERED + len(self._open_ids):
            number = next(iter(self._opened))
            if number in self._open_ids:
                self._opened.move_to_end(number)
            else:
                self._inode_of.pop(self._opened.pop(number).content, None)

    async def call(
        self,
        address: str,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        timeout_seconds: float,
        payload: Sequence[Buffer] = (),
        sink: Sink | None = None,
    ) -> Reply[ReplyT]:
        deadline = self._now() + timeout_seconds
        renewals = 0
        while True:
            inodes = self._show(request)
            try:
                reply = await self._channels.call(
                    address,
                    method,
                    request,
                    timeout_seconds=deadline - self._now(),
                    payload=payload,
                    sink=sink,
                )
            except RpcError as error:
                if error.code != Code.NO_GRANT or renewals == MAX_RENEWALS:
                    raise
            else:
                if isinstance(reply.message, BatchReply):
                    self._collect(reply.message)
                return reply
            renewals += 1
            await self._renew(request, inodes, deadline)
            deadline = self._now() + timeout_seconds

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        await self._channels.close()

    def _show(self, request: object) -> list[int]:
        """Returns the inodes whose chunks the request is about."""
        contents: Iterable[int]
        match request:
            case Batch():
                for operation in request.operations:
                    for at in locations(operation):
                        if at.base:
                            at.grants[:] = self.of(at.base)
                return []
            case ReadRequest():
                contents = set(np.frombuffer(request.ranges, RANGE)["content"].tolist())
            case WriteRequest():
                contents = {write.content for write in request.writes}
            case ListRequest():
                contents = [KEY.unpack(request.begin)[1]]
            case _:
                return []
        inodes = [self._inode_of[content] for content in contents if content in self._inode_of]
        if isinstance(request, ListRequest):
            request.grants[:] = [signed for number in inodes for signed in self.of(number)]
        elif isinstance(request, WriteRequest):
            request.grants[:] = [self._opened[number].write for number in inodes]
        else:
            request.grants[:] = [self._opened[number].read for number in inodes]
        return inodes

    def _collect(self, reply: BatchReply) -> None:
        for result in reply.results:
            for signed in result.grant, *(entry.grant for entry in result.entries):
                if signed:
                    self.keep(signed)

    async def _renew(self, request: object, inodes: Sequence[int], deadline: float) -> None:
        session = self._sessions.latest
        number = session.id if session and not session.expired else 0
        if isinstance(request, WriteRequest) and request.writes[0].session != number:
            raise RpcError(Code.SESSION_EXPIRED, "the session ended before the write arrived")
        batch = Batch(session=number)
        for inode_id in inodes:
            batch.operations.add(at=Location(base=inode_id), stat=Stat())
        await self._servers.call(EXECUTE, batch, deadline)
