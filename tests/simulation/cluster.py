"""The production services and clients, each in a simulated process on a host of its own."""

import asyncio
from random import Random

from emberfs.chains.chunks import Chunks
from emberfs.chains.managers import Managers
from emberfs.chains.router import Router
from emberfs.errors import RpcError, SetupError
from emberfs.manager.service import ManagerService
from emberfs.manager.settings import ManagerSettings
from emberfs.meta.service import MetaService
from emberfs.meta.settings import MetaSettings
from emberfs.net.client import FrameChannels
from emberfs.net.server import FrameServer
from emberfs.proto import manager_pb2
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks
from emberfs.storage.service import StorageService
from tests.simulation.disk import Disk
from tests.simulation.network import Interface, Network
from tests.simulation.scheduler import Loop
from tests.simulation.store import Database, Store

TOKEN = "simulated"
RESTART_SECONDS = 0.5

# The fastest clock against the slowest: just within manager.liveness.DRIFT for leases on disks,
# and meta.expiry.CLOCK_RATE_MARGIN for sessions.
_DRIFT = {"storage": 0.047, "manager": 0.047, "meta": 0.009, "client": 0.009}


class Process(Loop):
    def __init__(self, cluster, name, rate=1.0):
        super().__init__(cluster.scheduler, name, rate)
        random = Random(cluster.scheduler.random.getrandbits(64))
        self.runtime = Runtime(self, Interface(cluster.network, self), random)
        self.dead = False
        self.service = None
        self._tasks = Tasks()

    def spawn(self, function, *args):
        self.call_soon(lambda: self._tasks.spawn(function(*args)))

    def on_exception(self, error, *, abandoned):
        # The answer to a call whose caller has given up is no fault, here or in production.
        if not (abandoned and isinstance(error, RpcError | OSError)):
            super().on_exception(error, abandoned=abandoned)


class Host:
    """Runs one process at a time."""

    def __init__(self, cluster, role, number, main):
        self.role = role
        self.name = f"{role}{number}"
        self.address = f"{self.name}:1"
        self.process = None
        self.lost = False
        self.disk = cluster.new_disk() if role == "storage" else None
        self._cluster = cluster
        self._main = main
        self._rate = 1 + _DRIFT[role] * cluster.scheduler.random.choice((-1, 0, 1))
        self._stops = 1

    def start(self):
        """Undoes one `kill`."""
        self._stops -= 1
        if not self._stops:
            self._cluster.network.dark_hosts.discard(self.name)
            self.process = Process(self._cluster, self.name, self._rate)
            self.process.spawn(self._main, self)

    def kill(self):
        self._stops += 1
        if not self.process.dead:
            self.process.dead = True
            self.process.halt()
            self._cluster.network.forget(self.process)

    def cut_power(self):
        self._cluster.network.dark_hosts.add(self.name)
        self.kill()
        if self.disk:
            self.disk.lose_power()


class Cluster:
    def __init__(self, scheduler, plan):
        self.scheduler = scheduler
        self.plan = plan
        self.loop = Loop(scheduler, "world")
        self.network = Network(scheduler, plan.network_seconds)
        self.database = Database(self.loop, self.network, plan.kv_seconds)
        self.hosts = []
        self.managers = [h.address for h in self.add("manager", plan.managers, self._manager)]
        self.add("meta", plan.metas, self._meta)
        self.storage = self.add("storage", plan.disks, self._storage)

    def add(self, role, count, main):
        hosts = [Host(self, role, number, main) for number in range(1, count + 1)]
        self.hosts += hosts
        for host in hosts:
            host.start()
        return hosts

    def join(self):
        host = Host(self, "storage", len(self.storage) + 1, self._storage)
        self.hosts.append(host)
        self.storage.append(host)
        host.start()
        return host

    def new_disk(self):
        return Disk(self.scheduler, self.plan.capacity_blocks, self.plan.disk_seconds)

    def chains(self):
        """As the KV has them now."""
        rows = self.database.table.range(b"M/chain/", b"M/chain0", None)
        return [manager_pb2.Chain.FromString(value) for _, value in rows]

    async def _manager(self, host):
        plan, runtime = self.plan, host.process.runtime
        settings = ManagerSettings(
            plan.replicas,
            plan.disks,
            plan.quorum,
            plan.lease_seconds,
            heal_after_seconds=plan.heal_after_seconds,
            move_bytes_per_second=plan.move_bytes_per_second,
        )
        store, channels = Store(self.database, host.process), FrameChannels(runtime, TOKEN)
        await _serve(host, ManagerService(runtime, store, channels, _identity(host), settings))

    async def _meta(self, host):
        runtime = host.process.runtime
        settings = MetaSettings(self.plan.session_seconds, grace_seconds=0.2)
        managers = self._managers(runtime)
        router = Router(runtime, managers)
        chunks = Chunks(runtime, FrameChannels(runtime, TOKEN), router, 3 * self.plan.lease_seconds)
        store, identity = Store(self.database, host.process), _identity(host)
        await _serve(
            host, MetaService(runtime, store, managers, router, chunks, identity, settings)
        )

    async def _storage(self, host):
        runtime, disk = host.process.runtime, host.disk
        disk.reopen()
        channels, managers = FrameChannels(runtime, TOKEN), self._managers(runtime)
        service = StorageService(runtime, disk, channels, managers, _identity(host))
        disk.id = service.node.engine.disk_id
        try:
            await _serve(host, service)
        except (OSError, SetupError) as error:
            if not ("simulated disk" in str(error) or "file system is full" in str(error)):
                raise
            self.scheduler.note("storage: stopped by its disk, and restarted")
            host.kill()
            self.loop.call_later(RESTART_SECONDS, host.start)

    def _managers(self, runtime):
        return Managers(runtime, FrameChannels(runtime, TOKEN), self.managers)


def _identity(host):
    role = manager_pb2.Role.Value(host.role.upper())
    return manager_pb2.Service(role=role, name=host.name, address=host.address)


async def _serve(host, service):
    process = asyncio.get_running_loop()
    process.service = service
    await FrameServer(process.runtime, TOKEN, service.handlers()).listen(host.address)
    await service.run()
    raise AssertionError("the service's background work ended")
