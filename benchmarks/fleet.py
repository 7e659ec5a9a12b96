"""A real manager's load at the size of 3FS's published cluster. Disks and clients are played.

python -m benchmarks.fleet [--hosts 180] [--disks 16] [--clients 500] [--grpc]
"""

import argparse
import asyncio
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvloop

from emberfs.chains.table import Table
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.net.grpc_carrier import GrpcChannels
from emberfs.proto import manager_pb2 as pb
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Empty
from emberfs.runtime import Runtime

ADDRESS = "127.0.0.1:7419"
TOKEN = os.urandom(16).hex()
CHAIN_BYTES = 300 << 30
SYNC_SECONDS = 5
"""What a played resync takes. A real one takes an hour, so the table changes far less often."""
PHASE_SECONDS = 15


class Fleet:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.counts: Counter[str] = Counter()
        self.slowest_seconds = 0.0
        self.dead_host = -1
        self.filled = False
        self.runtime = Runtime()
        self.admin = FrameChannels(self.runtime, TOKEN)
        self.grpc = GrpcChannels(TOKEN) if options.grpc else None

    async def call(self, channels, method, request):
        while True:
            try:
                return (await channels.call(ADDRESS, method, request, timeout_seconds=30)).message
            except RpcError:
                await asyncio.sleep(0.5)

    async def disk(self, host: int, number: int) -> None:
        channels = self.grpc or FrameChannels(self.runtime, TOKEN)
        report = pb.DiskReport(incarnation=1)
        service = report.service
        service.role, service.disk = pb.STORAGE, random.getrandbits(63)
        service.name = f"storage-{host}:/srv/nvme{number}"
        service.address, service.data_dir = f"storage-{host}:{7500 + number}", f"/srv/nvme{number}"
        service.capacity_bytes, service.free_bytes = 14 << 40, 7 << 40
        sending: list[pb.ChainEvent] = []
        resigned: list[pb.ChainEvent] = []
        chains: list[int] = []
        synced_at = 0.0
        await asyncio.sleep(random.uniform(0, 10))
        while host != self.dead_host:
            began = time.monotonic()
            del report.events[:]
            report.events.extend(sending if began > synced_at else ())
            report.events.extend(resigned)
            report.commits += 100
            if self.filled and not report.chain_bytes:
                report.chain_bytes.update(dict.fromkeys(chains, CHAIN_BYTES))
            lease = await self.call(channels, methods.DISK_HEARTBEAT, report)
            self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began)
            self.counts.update(beats=1, beat_bytes=report.ByteSize() + lease.ByteSize())
            resigned = [
                pb.ChainEvent(chain=order.chain, chain_version=order.chain_version, kind="BROKEN")
                for order in lease.resign
            ]
            if lease.HasField("routing"):
                report.routing_version = lease.routing.version
                routes = Table(lease.routing).routes.values()
                chains = [route.chain for route in routes]
                report.chain_bytes.clear()
                sending = [
                    pb.ChainEvent(chain=r.chain, chain_version=r.version, kind="SYNCED")
                    for r in routes
                    if r.syncing and r.serving[-1] == service.disk
                ]
                synced_at = began + SYNC_SECONDS
            else:
                await asyncio.sleep(max(lease.lease_seconds / 10, lease.beat_seconds))

    async def client(self, version: int) -> None:
        """Asks twice a second, as one does whose reads keep showing it a newer version."""
        channels = FrameChannels(self.runtime, TOKEN)
        while True:
            await asyncio.sleep(random.uniform(0, 1))
            request = pb.RoutingRequest(known_version=version, takes_changes=True)
            reply = await self.call(channels, methods.GET_ROUTING, request)
            version = reply.routing.version or version
            self.counts.update(asks=1, ask_bytes=reply.ByteSize())

    async def status(self) -> pb.Status:
        return await self.call(self.admin, methods.GET_STATUS, Empty())

    @asynccontextmanager
    async def phase(self, name: str, pid: int):
        self.counts.clear()
        self.slowest_seconds = 0
        began, used = time.monotonic(), cpu_seconds(pid)
        yield
        seconds, counts = time.monotonic() - began, self.counts
        print(
            f"{name}: {seconds:.0f} s, {(cpu_seconds(pid) - used) / seconds:.0%} of a core, "
            f"{counts['beats'] / seconds:,.0f} heartbeats/s of "
            f"{counts['beat_bytes'] // counts['beats']} bytes, "
            f"slowest {self.slowest_seconds:.2f} s, "
            f"{counts['asks'] / seconds:,.0f} clients' requests/s of "
            f"{counts['ask_bytes'] // max(counts['asks'], 1)} bytes",
            flush=True,
        )

    async def run(self, pid: int) -> None:
        options = self.options
        places = [(h, d) for h in range(options.hosts) for d in range(options.disks)]
        tasks = [asyncio.create_task(self.disk(*place)) for place in places]
        while not ((status := await self.status()).healthy and status.copying.settled):
            print(f"{len(status.services) - 1} disks, waiting for the table", file=sys.stderr)
            await asyncio.sleep(3)
        self.filled = True
        routing, began = status.routing, time.process_time()
        Table(pb.Routing.FromString(routing.SerializeToString()))
        print(
            f"table: {len(routing.chains):,} chains, {routing.ByteSize():,} bytes, "
            f"{time.process_time() - began:.2f} CPU s for a new client to read",
            flush=True,
        )
        tasks += [asyncio.create_task(self.client(routing.version)) for _ in range(options.clients)]
        await asyncio.sleep(3)
        async with self.phase("steady", pid):
            await asyncio.sleep(PHASE_SECONDS)
        async with self.phase("a host dies and is rebuilt", pid):
            self.dead_host = 0
            await asyncio.sleep(10)
            while not (status := await self.status()).healthy:
                await asyncio.sleep(5)
        before = {chain.id: chain.version for chain in routing.chains}
        dead = {s.disk for s in status.services if s.state == "down"}
        stricken = {c.id for c in routing.chains if any(r.disk in dead for r in c.replicas)}
        others = sum(
            c.version != before[c.id] for c in status.routing.chains if c.id not in stricken
        )
        print(f"{len(stricken)} chains were rebuilt, and {others} others changed")
        for task in tasks:
            task.cancel()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("hosts", 180), ("disks", 16), ("clients", 500)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--grpc", action="store_true", help="send the heartbeats by gRPC")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "emberfs", "serve", "manager", f"--listen={ADDRESS}"]
        command += [f"--data-dir={directory}", f"--disks={options.hosts * options.disks}"]
        manager = subprocess.Popen(
            [*command, "--heal-after=1s"],
            env=os.environ | {"EMBERFS_TOKEN": TOKEN},
            stderr=subprocess.DEVNULL,
        )

        async def run() -> None:
            await Fleet(options).run(manager.pid)

        try:
            with suppress(KeyboardInterrupt):
                uvloop.run(run())
        finally:
            manager.kill()
            manager.wait()


if __name__ == "__main__":
    main()
