"""Reshapes the cluster while the faults go on, so that they strike in the middle of moves."""

import asyncio

from emberfs.chains.managers import Managers
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from emberfs.proto.manager_pb2 import ClusterRecord, DrainRequest, HoldRequest
from tests.simulation.cluster import TOKEN

MOST_DISKS = 6
_CLUSTER = b"M/cluster"
_TABLE = [(b"M/chain/", b"M/chain0"), (b"M/disk/", b"M/disk0")]


class Operator:
    def __init__(self, cluster, workload, faults):
        self._cluster = cluster
        self._workload = workload
        self._faults = faults
        self._scheduler = cluster.scheduler
        self._random = cluster.scheduler.random
        runtime = asyncio.get_running_loop().runtime
        self._managers = Managers(runtime, FrameChannels(runtime, TOKEN), cluster.managers)
        self._backup = None
        self._restores = 0

    async def run(self):
        plan, random = self._cluster.plan, self._random
        while plan.reshapings and not self._cluster.chains():
            await asyncio.sleep(0.1)
        self._backup = self._cluster.database.table
        for _ in range(plan.reshapings):
            await asyncio.sleep(random.choice((0.05, 0.3, 1.0)) * plan.lease_seconds)
            (kind,) = random.choices(list(plan.reshapes), list(plan.reshapes.values()))
            try:
                if await getattr(self, f"_{kind}")():
                    self._scheduler.note(f"operator: {kind}")
            except RpcError as error:
                self._scheduler.note("operator: refused", error.message)
            self._workload.stir(1)

    async def _join(self):
        return len(self._cluster.storage) < MOST_DISKS and self._cluster.join()

    def _some_disk(self):
        return [self._random.choice(self._cluster.storage).disk.id or 1]

    async def _drain(self):
        request = DrainRequest(disks=self._some_disk(), allow_fewer_hosts=True)
        await self._managers.call(methods.DRAIN, request, timeout_seconds=2)
        if self._scheduler.chance(0.3):
            await asyncio.sleep(self._random.random() * self._cluster.plan.lease_seconds)
            request.cancel = True
            await self._managers.call(methods.DRAIN, request, timeout_seconds=2)
        return True

    async def _hold(self):
        request = HoldRequest(disks=self._some_disk(), seconds=self._cluster.plan.lease_seconds)
        await self._managers.call(methods.HOLD, request, timeout_seconds=2)
        return True

    async def _lose(self):
        """For good. Another disk joins, so that its replicas have somewhere to go."""
        host = self._faults.bad_host
        if host.lost or not self._faults.may_destroy():
            return False
        host.lost = True
        host.cut_power()
        return self._cluster.join()

    async def _restore(self):
        """Puts the chain table back to when it was first laid out, as `emberfs load` would."""
        database = self._cluster.database
        managers = [host for host in self._cluster.hosts if host.role == "manager"]
        for host in managers:
            host.kill()
        await asyncio.sleep(1)  # Their last commits may still be on the way.
        table = database.table.copy()
        for bounds in _TABLE:
            table.delete_range(*bounds)
            for key, value in self._backup.range(*bounds, None):
                table.put(key, value)
        record = ClusterRecord.FromString(table.get(_CLUSTER))
        self._restores += 1
        record.routing_version, record.restored = self._restores << 40, True
        table.put(_CLUSTER, record.SerializeToString())
        database.table = table
        for host in managers:
            host.start()
        return True
