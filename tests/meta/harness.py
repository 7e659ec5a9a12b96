"""Meta servers on a real store, with a manager and chains whose answers a test can hold back."""

import asyncio
import os
import stat
from contextlib import suppress

from emberfs.chains.router import Router
from emberfs.errors import RpcError
from emberfs.meta.service import MetaService
from emberfs.meta.settings import MetaSettings
from emberfs.proto import manager_pb2 as manager
from emberfs.proto import meta_pb2 as meta
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.runtime import Runtime

QUICK = MetaSettings(session_seconds=3600, grace_seconds=0)
DISKS = 3


class SteppedClock:
    """Stands still until a test moves it, so that no outcome depends on the machine's speed."""

    def __init__(self):
        self.seconds = 0.0
        self._wall_ns = 1_700_000_000 * 10**9

    def monotonic(self):
        return self.seconds

    def wall_ns(self):
        self._wall_ns += 1001
        return self._wall_ns


class Manager:
    addresses = ("manager:1",)

    def __init__(self):
        self.routing = manager.Routing(default_replicas=DISKS)
        self.add_chains(DISKS, 24)
        self.fences = []
        self.drained = True
        self.down = False

    def add_chains(self, replicas, count):
        self.routing.version += 1
        for _ in range(count):
            number = len(self.routing.chains) + 1
            self.routing.chains.add(id=number, replicas=[manager.Replica()] * replicas)

    async def call(self, method, request, **_):
        if self.down:
            raise RpcError(Code.UNAVAILABLE, "connection refused")
        if method is methods.SERVICE_HEARTBEAT:
            if request.cluster_id not in ("", "test"):
                raise RpcError(Code.INVALID, "the store belongs to another cluster")
            return Empty()
        if method is methods.GET_STATUS:
            return manager.Status(cluster_id="test")
        if method is methods.SET_FENCE:
            self.fences.append(request)
            return manager.FenceReply(drained=self.drained)
        if method is methods.ENSURE_CHAINS:
            if request.replicas > DISKS:
                raise RpcError(Code.INVALID, f"{request.replicas} replicas, but {DISKS} disks")
            if all(len(chain.replicas) != request.replicas for chain in self.routing.chains):
                self.add_chains(request.replicas, 6)
        return manager.RoutingReply(routing=self.routing)


class Chains:
    def __init__(self):
        self.cuts = []
        self.removed = []
        self.cutting = asyncio.Event()
        self.may_cut = asyncio.Event()
        self.may_cut.set()
        self.down = False

    async def truncate(self, content, size):
        self.cutting.set()
        await self.may_cut.wait()
        self._check()
        self.cuts.append((content.id, content.epoch, size))

    async def remove(self, contents):
        self._check()
        self.removed += [content.id for content in contents]

    def _check(self):
        if self.down:
            raise RpcError(Code.TIMED_OUT, "the chain is down")


class CountingStore:
    """Counts the transactions that wrote, and the attempts that they took."""

    def __init__(self, store):
        self._store = store
        self.commits = self.attempts = 0

    def glance(self):
        return self._store.glance()

    async def transact(self, body, **options):
        async def counted(kv):
            outcome = await body(kv)
            self.attempts += kv.wrote
            return outcome, kv.wrote

        outcome, wrote = await self._store.transact(counted, **options)
        self.commits += wrote
        return outcome


class OvertakenStore:
    """Runs `meanwhile` once, between the body and the commit of the next transaction to write."""

    def __init__(self, store):
        self._store = store
        self.meanwhile = None

    def glance(self):
        return self._store.glance()

    async def transact(self, body, **options):
        async def overtaken(kv):
            outcome = await body(kv)
            if self.meanwhile and kv.wrote:
                meanwhile, self.meanwhile = self.meanwhile, None
                await meanwhile()
            return outcome

        return await self._store.transact(overtaken, **options)


class Server:
    def __init__(self, world, settings, store):
        runtime = Runtime(clock=world.clock)
        self.router = Router(runtime, world.manager)
        self.service = MetaService(
            runtime, store, world.manager, self.router, world.chains, manager.Service(), settings
        )
        self._handlers = self.service.handlers()

    async def call(self, method, request):
        reply, _ = await self._handlers.dispatch(None, method.number, request.SerializeToString())
        return method.reply.FromString(reply)

    async def tick(self):
        """One turn of each background loop."""
        service, collector = self.service, self.service._collector
        for step in (
            service._expiry.watch,
            service._fencer.publish,
            service._truncator.adopt_abandoned,
            collector.dismantle,
            collector.advance_round,
            collector.reap,
            collector.free,
        ):
            with suppress(RpcError):
                await step()

    async def stop(self):
        await self.service._lock_watcher.close()
        await self.service._truncator.close()
        await self.service._batcher.close()
        await self.router.close()


class World:
    def __init__(self, store):
        self.store = CountingStore(store)
        self.clock = SteppedClock()
        self.manager = Manager()
        self.chains = Chains()
        self.servers = []
        self.clients = []

    def server(self, settings=QUICK, store=None):
        self.servers.append(Server(self, settings, store or self.store))
        return self.servers[-1]

    async def client(self, server=None, **caller):
        server = server or (self.servers[0] if self.servers else self.server())
        lease = await server.call(methods.OPEN_SESSION, meta.OpenSessionRequest(client="test"))
        self.clients.append(Client(server, lease, meta.Caller(**caller)))
        return self.clients[-1]

    async def settle(self, renewing=None):
        """Enough ticks and renewals for the collector to do all that it may."""
        for _ in range(4):
            await asyncio.gather(*(server.tick() for server in self.servers))
            for client in self.clients if renewing is None else renewing:
                await client.renew()

    async def keys(self):
        return [key for key, _ in await self.store.transact(lambda kv: kv.range(b"", b"\xff"))]

    def commits(self):
        return self.store.commits


def at(where):
    """A path, an inode number, or both."""
    if isinstance(where, int):
        where = (where, "")
    base, path = where if isinstance(where, tuple) else (0, where)
    return meta.Location(base=base, path=os.fsencode(path))


def op(where, **kind):
    return meta.Operation(at=at(where), **kind)


def create(where, mode=0o644, **flags):
    return op(where, open=meta.Open(create=True, write=True, mode=mode, **flags))


def mkdir(where, mode=0o755, **flags):
    return op(where, make=meta.Make(mode=stat.S_IFDIR | mode, parents_mode=0o755, **flags))


def link(source, where):
    return op(where, link=meta.Link(source=at(source)))


def rename(where, to, **flags):
    return op(where, rename=meta.Rename(to=at(to), **flags))


def unlink(where):
    return op(where, remove=meta.Remove())


def rmdir(where):
    return op(where, remove=meta.Remove(kind=meta.Remove.EMPTY_DIRECTORY))


def rmtree(where):
    return op(where, remove=meta.Remove(kind=meta.Remove.TREE))


def change(where, **attributes):
    return op(where, set_attributes=meta.SetAttributes(**attributes))


def publish(where, size, epoch=0):
    return op(where, publish=meta.Publish(size=size, epoch=epoch))


def lstat(where):
    return op(where, stat=meta.Stat())


def reopen(where):
    return op(where, open=meta.Open())


class Client:
    def __init__(self, server, lease, caller):
        self.server = server
        self.session = lease.session
        self.round = lease.round
        self.caller = caller
        self.held = []
        self.requests = 0
        self.sequence = 0

    def batch(self, *operations):
        batch = meta.Batch(session=self.session, caller=self.caller, operations=operations)
        for operation in batch.operations:
            operation.request_id = self.requests = self.requests + 1
        return batch

    async def send(self, batch, server=None):
        return list((await (server or self.server).call(methods.EXECUTE, batch)).results)

    async def results(self, *operations):
        return await self.send(self.batch(*operations))

    async def errno(self, operation):
        return (await self.results(operation))[0].errno

    async def do(self, *operations):
        """All must succeed. Returns the last one's inode."""
        results = await self.results(*operations)
        assert [result.errno for result in results] == [0] * len(operations)
        return results[-1].inode

    async def names(self, where):
        (result,) = await self.results(op(where, list=meta.List(limit=4096)))
        assert not result.errno and not result.more
        return [os.fsdecode(entry.name) for entry in result.entries]

    async def renew(self):
        self.sequence += 1
        renewal = meta.Renewal(
            session=self.session,
            sequence=self.sequence,
            round=self.round,
            held=self.held,
            finished_below=self.requests + 1,
        )
        self.round = (await self.server.call(methods.RENEW_SESSION, renewal)).round

    async def close(self):
        request = meta.CloseSessionRequest(session=self.session)
        await self.server.call(methods.CLOSE_SESSION, request)
