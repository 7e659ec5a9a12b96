"""For a user's token: keeps the grants that meta issues, and shows them where they are needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from emberfs.chunk import KEY, RANGE
from emberfs.errors import RpcError
from emberfs.net.grants import peek
from emberfs.net.rpc import Buffer, Channels, Reply
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Batch, BatchReply, Location, Stat
from emberfs.proto.methods import EXECUTE, Method, ReplyT, RequestT
from emberfs.proto.operations import locations
from emberfs.proto.storage_pb2 import ListRequest, ReadRequest, WriteRequest
from emberfs.runtime import Runtime

if TYPE_CHECKING:
    from emberfs.client.meta_servers import MetaServers
    from emberfs.client.session import Sessions

MAX_REMEMBERED = 1 << 16
"""Of each kind, besides those of open files."""
MAX_RENEWALS = 3
"""For one call. A reply that overtakes another can replace a grant with an older one."""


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

    def renew_through(self, servers: "MetaServers", sessions: "Sessions") -> None:
        """Before the first call. They cannot be given earlier, since they call through this."""
        self._servers, self._sessions = servers, sessions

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

    def _forget_oldest(self) -> None:
        session = self._sessions.latest
        held = session.held if session else {}
        if len(self._opened) > MAX_REMEMBERED + len(held):
            number = next(iter(self._opened))
            if number in held:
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
        sink: memoryview | None = None,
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
