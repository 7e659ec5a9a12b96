"""The calls that a check makes. It needs no session, so it writes nothing to the metadata."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from emberfs.chains.chunks import Chunks
from emberfs.chains.managers import Managers
from emberfs.chains.router import Router
from emberfs.chains.table import Route, Table
from emberfs.client.meta_servers import MetaServers
from emberfs.client.probe import probe
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from emberfs.proto.chains import replica_count
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.manager_pb2 import SERVING, STORAGE, Chain, Status
from emberfs.proto.meta_pb2 import ExamineRequest, InodeFacts, ScanReply, ScanRequest
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff, Tasks

EXAMINED_AT_ONCE = 512
_POLL_SECONDS = 0.2
_REFRESH_SECONDS = 2.0


class MovedError(Exception):
    """The replica has left its chain, and another has taken its place."""


class Cluster:
    """An async context manager. Each call retries for `timeout_seconds`, then raises RpcError."""

    def __init__(
        self, runtime: Runtime, addresses: Sequence[str], token: str, timeout_seconds: float
    ) -> None:
        self.status = Status()
        self.table = Table(self.status.routing)
        """Both are as of the last `look`."""
        self._runtime = runtime
        self._timeout_seconds = timeout_seconds
        self._tasks = Tasks()
        self._channels = FrameChannels(runtime, token)
        self._managers = Managers(runtime, self._channels, addresses)
        self._router = Router(runtime, self._managers)
        self._meta = MetaServers(runtime, self._channels, self._router, self._tasks)
        self._silent: dict[int, str] = {}
        self.chunks = Chunks(runtime, self._channels, self._router, timeout_seconds)

    async def __aenter__(self) -> "Cluster":
        try:
            addresses = self._managers.addresses
            await probe(self._runtime, self._channels, addresses, self._timeout_seconds)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.chunks.close()
        await self._tasks.close()
        await self._router.close()
        await self._channels.close()

    # Managers

    async def ask_manager(self, method: Method[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await self._managers.call(method, request, timeout_seconds=self._timeout_seconds)

    async def look(self) -> Status:
        self.status = await self.ask_manager(methods.GET_STATUS, Empty())
        self.table = Table(self.status.routing)
        return self.status

    async def await_health(self) -> None:
        """Gives replicas that are coming back the timeout to do so."""
        deadline = self._deadline()
        while not (await self.look()).healthy and self._runtime.clock.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def name_of(self, disk: int) -> str:
        names = (s.name for s in self.status.services if s.role == STORAGE and s.disk == disk)
        return next(names, f"disk {disk:016x}")

    def absences(self) -> Counter[int]:
        """By disk, how many of its replicas do not serve."""
        return Counter(disk for chain in self.status.routing.chains for disk in _absent(chain))

    async def refresh(self) -> None:
        """Brings `route` up to date, if a manager answers."""
        with suppress(RpcError):
            await self._router.update(min(_REFRESH_SECONDS, self._timeout_seconds))
            if not self._router.table.addresses.keys() <= self.table.addresses.keys():
                await self.look()  # For the new disks' names.

    def route(self, chain: int) -> Route:
        """The latest known."""
        return self._latest().routes[chain]

    def _latest(self) -> Table:
        return max(self.table, self._router.table, key=lambda table: table.version)

    # Storage

    async def ask_replica(
        self,
        chain: int,
        disk: int,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *peers: int,
    ) -> ReplyT:
        """Raises MovedError if this replica, or one of the `peers` that it needs, has left.

        A disk that has once been silent for the whole timeout is not waited for again.
        """
        deadline = self._deadline()
        backoff = Backoff(self._runtime.random)
        while True:
            if any(self._has_left(chain, each) for each in (disk, *peers)):
                raise MovedError
            if disk in self._silent:
                raise RpcError(Code.UNAVAILABLE, self._silent[disk])
            address = self._latest().addresses.get(disk) or self.table.addresses[disk]
            left_seconds = max(deadline - self._runtime.clock.monotonic(), 0.1)
            try:
                reply = await self._channels.call(
                    address, method, request, timeout_seconds=left_seconds
                )
            except RpcError as error:
                if not error.transient:
                    raise
                if self._runtime.clock.monotonic() >= deadline:
                    self._silent[disk] = f"{self.name_of(disk)} does not answer ({error})"
                self._router.refresh_soon()
                await backoff.pause()
            else:
                return reply.message

    def _has_left(self, chain: int, disk: int) -> bool:
        table = self._latest()
        if disk in table.routes[chain].serving:
            return False
        found = next(each for each in table.routing.chains if each.id == chain)
        return disk not in _absent(found)

    # Meta

    async def scan(
        self,
        part: ScanRequest.Part,
        *,
        check: bool,
        method: Method[ScanRequest, ScanReply] = methods.SCAN,
    ) -> AsyncIterator[ScanReply]:
        request = ScanRequest(part=part, check=check)
        while True:
            page = await self._meta.call(method, request, self._deadline())
            yield page
            if not page.resume:
                return
            request.resume = page.resume

    async def examine(self, numbers: Sequence[int]) -> dict[int, InodeFacts]:
        found: dict[int, InodeFacts] = {}
        for start in range(0, len(numbers), EXAMINED_AT_ONCE):
            request = ExamineRequest(inodes=numbers[start : start + EXAMINED_AT_ONCE])
            reply = await self._meta.call(methods.EXAMINE, request, self._deadline())
            found |= {facts.id: facts for facts in reply.inodes}
        return found

    def _deadline(self) -> float:
        return self._runtime.clock.monotonic() + self._timeout_seconds


def _absent(chain: Chain) -> list[int]:
    """The disks that should serve and do not. A move's extra replica is owed by nobody."""
    resting = [replica.disk for replica in chain.replicas if replica.state != SERVING]
    if len(chain.replicas) - len(resting) >= replica_count(chain):
        return []
    return [disk for disk in resting if disk != chain.move.target]
