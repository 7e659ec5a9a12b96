"""A storage service: one disk, and its replicas of many chains."""

from emberfs.chains.managers import Managers
from emberfs.chains.revocations import Revocations
from emberfs.chunk import EPOCH_INDEX, KEY, MAX_CHUNK_BYTES, MAX_UPDATE_CHUNKS
from emberfs.errors import RpcError, SetupError
from emberfs.net.rpc import Call, Channels, Handlers
from emberfs.proto import methods
from emberfs.proto import storage_pb2 as pb
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.manager_pb2 import Service
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import all_of
from emberfs.storage import resync, rights
from emberfs.storage.disk import Disk, DiskFullError
from emberfs.storage.engine import Engine
from emberfs.storage.head import Head
from emberfs.storage.heartbeat import Heartbeat
from emberfs.storage.node import Node
from emberfs.storage.reads import Reads
from emberfs.storage.repair import answer_fetch, restore
from emberfs.storage.replica import ROUTING_WAIT_SECONDS, Replica
from emberfs.storage.requests import check_forward, parse_writes, require
from emberfs.storage.scrub import Scrubber, scrub_slice
from emberfs.storage.successor import take_update


class StorageService:
    def __init__(
        self,
        runtime: Runtime,
        disk: Disk,
        channels: Channels,
        managers: Managers,
        service: Service,
    ) -> None:
        self.node = node = Node(runtime, Engine(runtime, disk), channels)
        self._replicas: dict[int, Replica] = {}
        self._heads: dict[int, Head] = {}
        for chain, update in node.engine.pending_updates().items():
            self._replicas[chain] = Replica(node, chain)
            self._replicas[chain].recover(update)
        self._heartbeat = Heartbeat(node, self._replicas, managers, service)
        self._scrubber = Scrubber(node, self._replicas)
        self._reads = Reads(node, self._replicas, self._scrubber)
        self._revocations = Revocations(runtime, managers)

    def handlers(self) -> Handlers:
        handlers = Handlers(self._revocations.admit)
        handlers.add(methods.READ, self._reads.read, eager=True)
        handlers.add(methods.LIST_CHUNKS, self._reads.list_chunks)
        handlers.add(methods.WRITE, self._write, eager=True)
        handlers.add(methods.TRUNCATE, self._truncate)
        handlers.add(methods.REMOVE_CONTENTS, self._remove)
        handlers.add(methods.RESERVE, self._reserve)
        handlers.add(methods.FORWARD, self._forward, eager=True)
        handlers.add(methods.COMPARE, self._compare)
        handlers.add(methods.DIGEST, self._digest)
        handlers.add(methods.FETCH, self._fetch)
        handlers.add(methods.SCRUB, self._scrub)
        handlers.add(methods.RESTORE, self._restore)
        return handlers

    async def run(self) -> None:
        try:
            await all_of(self.node.engine.run(), self._take_part(), self._scrubber.run())
        finally:
            self.node.lease_end = float("-inf")
            self.node.tasks.cancel()

    async def _take_part(self) -> None:
        try:
            await self.node.engine.open()
            await self._heartbeat.run()
        except DiskFullError:
            raise SetupError("the disk's file system is full; free some space on it") from None

    async def _replica(self, chain: int) -> Replica:
        if chain not in self._replicas:
            self.node.news.notify()
            await self.node.rerouted.wait(ROUTING_WAIT_SECONDS)
        if chain not in self._replicas:
            raise RpcError(Code.STALE_ROUTING, f"this disk has no replica of chain {chain}")
        return self._replicas[chain]

    async def _successor(self, hop: pb.Hop) -> Replica:
        # A later replica would take the update, and the chain acknowledge it without this one.
        if hop.disk != self.node.engine.disk_id:
            raise RpcError(Code.STALE_ROUTING, "another disk has this address now")
        return await self._replica(hop.chain)

    async def _head(self, chain: int, chain_version: int) -> Head:
        replica = await self._replica(chain)
        if chain not in self._heads:
            self._heads[chain] = Head(replica)
        await self._heads[chain].admit(chain_version)
        return self._heads[chain]

    async def _write(self, call: Call[pb.WriteRequest]) -> pb.WriteReply:
        if call.user:
            rights.check_write(call.user, call.request, self.node.runtime.clock)
        head = await self._head(call.request.chain, call.request.chain_version)
        return pb.WriteReply(results=await head.write(parse_writes(call.request, call.payload)))

    async def _truncate(self, call: Call[pb.TruncateRequest]) -> pb.Progress:
        request = call.request
        require(request.offset < MAX_CHUNK_BYTES and request.index != EPOCH_INDEX, "no such place")
        return await (await self._head(request.chain, request.chain_version)).truncate(request)

    async def _remove(self, call: Call[pb.RemoveRequest]) -> pb.Progress:
        request = call.request
        require(len(request.contents) <= MAX_UPDATE_CHUNKS, f"at most {MAX_UPDATE_CHUNKS} contents")
        head = await self._head(request.chain, request.chain_version)
        return await head.remove(request.contents)

    async def _reserve(self, call: Call[pb.ReserveRequest]) -> Empty:
        hop = call.request.hop
        replica = await self._successor(hop)
        await replica.catch_up(hop.chain_version)
        replica.check_version(hop.chain_version)
        await replica.reserve(call.request.blocks)
        return Empty()

    async def _forward(self, call: Call[pb.ForwardRequest]) -> Empty:
        request, payload = call.request, call.payload
        replica = await self._successor(request.hop)
        check_forward(request, payload)
        await replica.from_predecessor(request.hop, lambda: take_update(replica, request, payload))
        return Empty()

    async def _compare(self, call: Call[pb.CompareRequest]) -> pb.ChunkList:
        request = call.request
        replica = await self._successor(request.hop)
        return await replica.from_predecessor(
            request.hop, lambda: resync.answer_compare(replica, request)
        )

    async def _digest(self, call: Call[pb.DigestRequest]) -> pb.ChunkList:
        request = call.request
        require(all(len(key) == KEY.size for key in request.keys), "no such key")
        replica = await self._successor(request.hop)
        return await replica.from_predecessor(
            request.hop, lambda: resync.answer_digest(replica, request)
        )

    async def _fetch(self, call: Call[pb.FetchRequest]) -> pb.Update:
        require(len(call.request.key) == KEY.size, "no such key")
        return await answer_fetch(await self._replica(call.request.chain), call)

    async def _restore(self, call: Call[pb.RestoreRequest]) -> Empty:
        key, chain = call.request.key, call.request.chain
        require(len(key) == KEY.size and KEY.unpack(key)[0] == chain, "no such key")
        replica = await self._replica(chain)
        await replica.in_turn(lambda: restore(replica, key, call.request.source))
        return Empty()

    async def _scrub(self, call: Call[pb.ScrubRequest]) -> pb.ScrubReply:
        require(len(call.request.begin) <= KEY.size + 1, "no such key")
        replica = await self._replica(call.request.chain)
        if not replica.serving:
            raise RpcError(Code.STALE_ROUTING, f"this disk does not serve chain {replica.chain}")
        return await scrub_slice(replica, call.request.begin)
