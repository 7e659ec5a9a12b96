"""One disk's part in one chain.

A chain carries one update at a time; an update holds all the changes that queued at the head
meanwhile. So replicas differ by at most that update, and a single lock orders writes, truncates,
resync and repair. Throughput comes from the many chains that share each disk and its syncs.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from emberfs.chains.table import Route
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import ChainEvent
from emberfs.proto.storage_pb2 import ForwardRequest, Hop, ReserveRequest, Update
from emberfs.storage.disk import DiskFullError
from emberfs.storage.engine import Step
from emberfs.storage.link import Link
from emberfs.storage.node import Node
from emberfs.storage.record import pairs

log = logging.getLogger(__name__)
T = TypeVar("T")

ROUTING_WAIT_SECONDS = 1.0


class Replica:
    def __init__(self, node: Node, chain: int) -> None:
        self.node = node
        self.chain = chain
        self.route = Route(chain, 0, (), None, 1, False)
        self.link: Link | None = None
        self.serving = False
        self.syncing = False
        self.broken = False
        self.synced_version = 0
        """The chain version under which the syncing successor caught up."""
        self.fence_in_use: int | None = None
        """The fence under which the update in hand was admitted."""
        self._lock = asyncio.Lock()
        self._pending: Update | None = None
        self._noted = False  # Whether the disk has a note of the pending update.
        self._passed_version = 0  # The chain version under which all successors had it.
        self._newest_hop = 0

    # What the manager says, and is told

    def reroute(self, route: Route) -> None:
        disk = self.node.engine.disk_id
        if self.link:
            self.link.cut()
        self.route = route
        # Once it is out of the serving replicas, the only way back in is through a resync.
        self.broken = self.broken and disk in route.serving
        self.serving = disk in route.serving and not self.broken
        self.syncing = disk == route.syncing
        self.link = Link(self.node, route) if disk in route.members[:-1] else None
        self._newest_hop = 0
        if self._pending is not None:
            self.node.tasks.spawn(self._settle_unasked())

    def leave(self) -> None:
        """The chain no longer lists this disk, which hears nothing more of it."""
        self.reroute(Route(self.chain, max(self.route.version, 1), (), None, 1, False))

    def give_up(self, reason: str) -> None:
        if self.route.version and self.node.engine.disk_id not in self.route.members:
            return  # It is out already, and only a new version would end the complaint.
        if not self.broken:
            log.warning("leaving chain %d to be resynced: %s", self.chain, reason)
        self.resign()

    def resign(self) -> None:
        self.broken, self.serving, self.syncing = True, False, False
        if self.link:
            self.link.cut()
        self.node.news.notify()

    def event(self) -> ChainEvent | None:
        route = self.route
        if self.broken:
            kind = ChainEvent.BROKEN
        elif self.link and self.link.stuck:
            kind = ChainEvent.SUCCESSOR_STUCK
        elif self.serving and self.synced_version == route.version:
            kind = ChainEvent.SYNCED
        elif self.serving and self._pending is not None and not route.may_commit:
            kind = ChainEvent.UNSETTLED
        else:
            return None
        return ChainEvent(chain=self.chain, chain_version=route.version, kind=kind)

    def recover(self, update: Update | None) -> None:
        """Takes up the update that was pending when the process ended; None if it is unreadable."""
        self._hold(update or Update())
        self._noted = True
        if update is None:
            self.give_up("its note of a pending update is damaged")

    # Turns

    async def in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` alone and to its end, once every earlier update has been passed on."""
        await self._lock.acquire()

        async def run() -> T:
            try:
                await self._settle()
                return await work()
            finally:
                self._lock.release()

        return await self.node.tasks.see_through(run())

    async def from_predecessor(self, hop: Hop, work: Callable[[], Awaitable[T]]) -> T:
        await self.catch_up(hop.chain_version)
        self.check_version(hop.chain_version)
        self._newest_hop = max(self._newest_hop, hop.sequence)

        async def run() -> T:
            self.check_version(hop.chain_version)
            # A message that was overtaken may describe a state that the chain has since left.
            if hop.sequence != self._newest_hop:
                raise RpcError(Code.UNAVAILABLE, "a newer message has arrived")
            result = await work()
            self.check_version(hop.chain_version)
            return result

        return await self.in_turn(run)

    async def catch_up(self, version: int) -> None:
        if version > self.route.version:
            self.node.news.notify()
            await self.node.rerouted.wait(ROUTING_WAIT_SECONDS)

    def check_version(self, version: int) -> None:
        if version != self.route.version or not (self.serving or self.syncing):
            raise RpcError(Code.STALE_ROUTING, f"chain {self.chain} has been reconfigured")

    # Updates

    async def reserve(self, blocks: int) -> None:
        """Makes sure that every replica has room, since an update cannot be taken back."""
        space, link = self.node.engine.space, self.link
        # A syncing replica that runs out of room drops out; it must not hold back the others.
        if self.serving and not space.reserve(self.chain, blocks):
            raise RpcError(Code.NO_SPACE, "a storage disk is full")
        if link and not self.node.tight_disks.isdisjoint(link.downstream):
            try:
                await link.call(methods.RESERVE, ReserveRequest(blocks=blocks))
            except RpcError:
                space.unreserve(self.chain)
                raise

    async def carry(self, update: Update, payload: Sequence[Buffer], steps: Sequence[Step]) -> None:
        """In turn: makes `steps` durable here, then has all successors take `update`.

        Raises DiskFullError if nothing was done.
        """
        note = self.serving and (self.link is not None or not self.route.writable)
        self._hold(update)
        try:
            if steps or note:
                await self.node.engine.apply(self.chain, steps, update if note else None)
        except DiskFullError:
            self._commit()
            raise
        self._noted |= note
        await self._settle(payload)

    def _hold(self, update: Update) -> None:
        self._commit()  # The predecessor sends no update while another is unfinished.
        self._pending, self._passed_version = update, 0
        self.fence_in_use = update.fence_version
        self.node.pending_keys.update(change.key for change in update.changes)

    def _commit(self) -> None:
        if self._pending is None:
            return
        self.node.pending_keys.difference_update(change.key for change in self._pending.changes)
        self._pending = self.fence_in_use = None
        if self._noted:
            self.node.engine.mark_committed(self.chain)
            self._noted = False
        self.node.committed.notify()

    async def _settle_unasked(self) -> None:
        async with self._lock:
            await self._settle()

    async def _settle(self, payload: Sequence[Buffer] | None = None) -> None:
        """Drives the pending update down the chain, however often that is reconfigured."""
        while (update := self._pending) is not None and self.route.version:
            route, link = self.route, self.link
            if self.node.engine.disk_id not in route.serving:
                # A resync will compare its chunks, or it restarts the chain and they stand.
                self._commit()
            elif self.broken:
                return
            elif self._passed_version != route.version:
                if link and payload is None and (payload := await self._reread(update)) is None:
                    return
                try:
                    if link:
                        request = ForwardRequest(update=update)
                        await link.call(methods.FORWARD, request, payload or ())
                    self._passed_version = route.version
                except RpcError as error:  # Unless it is a refusal, the link was cut.
                    if error.code == Code.DAMAGED:
                        self.give_up("it has lost a chunk that its successor holds")
            elif route.may_commit:
                self._commit()
            else:
                self.node.news.notify()
                return

    async def _reread(self, update: Update) -> list[Buffer] | None:
        engine = self.node.engine
        payload: list[Buffer] = []
        checksums = b""
        for change in update.changes:
            if change.written:
                (record,) = engine.records([change.key])
                blocks = await engine.read(record.within(pairs(change.written)))
                payload.append(blocks.data)
                checksums += b"" if blocks.bad else blocks.checksums
        if checksums != update.checksums:
            self.give_up("its pending update is damaged")
            return None
        return payload
