"""What must come true once the faults have ended, with nobody's help."""

import asyncio
import errno
import os

from emberfs.admin.cluster import Cluster as Admin
from emberfs.admin.fsck import fsck
from emberfs.admin.report import Report
from emberfs.admin.scrub import scrub
from emberfs.chunk import KEY
from emberfs.client.core import Core
from emberfs.meta import keys
from emberfs.proto import methods
from emberfs.proto.manager_pb2 import SERVING, HoldRequest
from emberfs.runtime.tasks import all_of
from tests.simulation.cluster import TOKEN
from tests.simulation.workload import COUNTER, DIRECTORY, ROOT, Worker, at

PATIENCE_SECONDS = 90.0


class UnmetError(Exception):
    """The checks that follow would only repeat it."""


class Ending:
    """Runs in a process of its own, which no fault touches."""

    def __init__(self, cluster, workload):
        self._cluster = cluster
        self._workload = workload
        self._scheduler = cluster.scheduler
        self._runtime = asyncio.get_running_loop().runtime

    async def check(self):
        try:
            await self._until(self._unprepared)
            self._workload.stop()
            await self._until(self._busy_clients)
            await self._come_to_rest()
            await self._until(self._unhealed)
            await self._use_every_file()
            await self._until(self._uncollected)
            await self._run_admin_checks()
            await self._until(self._divergent)
            await self._until(self._leaked)
        except UnmetError as error:
            self._scheduler.fail(str(error))

    async def _until(self, complaint):
        deadline = self._scheduler.now + PATIENCE_SECONDS
        while text := complaint():
            if self._scheduler.now > deadline:
                raise UnmetError(text)
            await asyncio.sleep(0.1)

    async def _come_to_rest(self):
        deadline = self._scheduler.now + PATIENCE_SECONDS
        async with Admin(self._runtime, self._cluster.managers, TOKEN, PATIENCE_SECONDS) as admin:
            while not ((status := await admin.look()).copying.settled and status.healthy):
                if status.copying.obstacle and not status.copying.running:
                    # Every disk that is left may be draining, or full.
                    self._cluster.join()
                    await asyncio.sleep(2 * self._cluster.plan.lease_seconds)
                held = [service.disk for service in status.services if service.held_until]
                if held and self._scheduler.now > deadline - PATIENCE_SECONDS / 2:
                    # A hold ends by the leader's wall clock, and here those differ by hours.
                    await admin.ask_manager(methods.HOLD, HoldRequest(disks=held))
                if self._scheduler.now > deadline:
                    what = f"{status.hindrance} {status.copying} {self._unhealed()}"
                    raise UnmetError(f"it never comes to rest: {' '.join(what.split())}")
                await asyncio.sleep(0.2)

    def _unprepared(self):
        return not self._workload.prepared and "the cluster never starts"

    def _busy_clients(self):
        return not self._workload.stopped and "a client's call never returns"

    def _nodes(self):
        services = [h.process.service for h in self._cluster.storage if not h.process.dead]
        return [service.node for service in services if service]

    def _unhealed(self):
        nodes = {node.engine.disk_id: node for node in self._nodes()}
        for chain in self._cluster.chains():
            if len(chain.replicas) != self._cluster.plan.replicas:
                return f"a move never ends: {' '.join(str(chain).split())}"
            for replica in chain.replicas:
                node = nodes.get(replica.disk)
                route = node and node.table.routes.get(chain.id)
                current = route and route.version == chain.version and node.has_lease()
                if replica.state != SERVING or not current:
                    return f"chain {chain.id} never heals: {' '.join(str(chain).split())}"
        return any(node.pending_keys for node in nodes.values()) and "an update never commits"

    async def _use_every_file(self):
        """The reads complete the history, and so show whatever was acknowledged and then lost."""
        core = Core(self._runtime, self._cluster.managers, TOKEN, PATIENCE_SECONDS)
        worker = Worker(self._workload, core, "last")

        async def use(path):
            handle = await worker.open(path, os.O_RDWR)
            await worker.read_from(handle)
            try:
                if path == COUNTER:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await worker.count()
                elif path.startswith("shared"):
                    await worker.write_to(handle, [(0, 1024)])
            except OSError as error:
                if error.errno != errno.ENOSPC or self._cluster.plan.capacity_blocks > 1000:
                    raise

        try:
            paths = [f"{DIRECTORY}/{e.name.decode()}" for e in (await worker.list()).entries]
            paths += [e.name.decode() for e in (await core.list(ROOT, at(""))).entries]
            await all_of(*(use(path) for path in paths if path != DIRECTORY))
            await core.close()
        except OSError as error:
            raise UnmetError(f"a file is unusable after the faults: {error!r}") from None

    def _uncollected(self):
        table = self._cluster.database.table
        for name in ("ORPHANS", "GARBAGE", "TRUNCATING"):
            if rows := table.range(*getattr(keys, name), 1):
                return f"meta never finishes its {name.lower()}: {rows[0][0]}"
        return None

    async def _run_admin_checks(self):
        rotted = any(what.endswith("rotted") for what in self._scheduler.counts)
        async with Admin(self._runtime, self._cluster.managers, TOKEN, PATIENCE_SECONDS) as admin:
            for name, check in [("scrub", scrub)] * rotted + [("fsck", fsck)]:
                await check(admin, report := Report())
                # Scrub is there to mend rot. It has no business with replicas that disagree.
                findings = [f for f in report.findings if not f.repaired or f.kind != _ROT]
                if findings:
                    raise UnmetError(f"{name} finds {findings[0]}")

    def _divergent(self):
        """Down to the bytes, where fsck trusts versions and checksums."""
        disks = {node.engine.disk_id: node.engine.disk for node in self._nodes()}
        contents = {disk_id: _contents(disk) for disk_id, disk in disks.items()}
        for chain in self._cluster.chains():
            first, *others = [contents[r.disk].get(chain.id, {}) for r in chain.replicas]
            for other in others:
                for key in sorted(first | other):
                    if first.get(key) != other.get(key):
                        return f"replicas never converge on chunk {KEY.unpack(key)}"
        return None

    def _leaked(self):
        table = self._cluster.database.table
        for node in self._nodes():
            records = node.engine.disk.records()
            for chain, content, index in map(KEY.unpack, records):
                if chain not in node.table.routes:
                    return f"space never returns: a disk keeps chain {chain}, which it has left"
                if table.get(keys.inode(content)) is None:
                    return f"space never returns: chunk {chain, content, index} has no file"
            named = sum(extent.blocks for record in records.values() for extent in record.extents)
            used = node.engine.space.allocator.used_blocks
            # Nothing tells which blocks a rotted entry named, so they return at the next start.
            if not named <= used <= named + node.engine.disk.nameless_blocks:
                return f"space never returns: {used} blocks are in use for {named} of data"
        return None


_ROT = "damaged-chunk"


def _contents(disk):
    chains = {}
    for key, record in disk.records().items():
        blocks = {
            extent.first + n: disk.block(extent.place + n)
            for extent in record.extents
            for n in range(extent.blocks)
        }
        copy = record.version, record.epoch, record.writers, record.digest, blocks
        chains.setdefault(KEY.unpack(key)[0], {})[key] = copy
    return chains
