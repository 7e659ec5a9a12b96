"""Where large reads go, and how long they are given, over links of a set delay."""

import asyncio
from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np

from emberfs.chains.reads import ATTEMPT_SECONDS, SLOW_MEMORY_SECONDS, Reader
from emberfs.chains.table import Table
from emberfs.chunk import Outcome
from emberfs.errors import RpcError
from emberfs.net.rpc import Reply
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.manager_pb2 import SERVING, Chain, Replica, Routing
from emberfs.proto.storage_pb2 import ReadReply
from emberfs.runtime import Runtime
from emberfs.runtime.checksums import block_checksums

CHUNK = bytes(256 << 10)
CONTENT = Content(id=1, chunk_bytes=len(CHUNK), chains=[1, 2])


class Links:
    """Also the clock. Disk 1 is in both chains."""

    def __init__(self, seed=0):
        self.now = self.delay_seconds = 0.0
        self.asked, self.given_seconds = Counter(), []
        chains = [
            Chain(id=chain, replicas=[Replica(disk=disk, state=SERVING) for disk in disks])
            for chain, disks in ((1, (1, 2, 3)), (2, (1, 4, 5)))
        ]
        addresses = {disk: f"host{disk}:1" for disk in range(1, 6)}
        table = Table(Routing(version=1, chains=chains, disk_addresses=addresses))
        router = SimpleNamespace(table=table, refresh_soon=lambda: None)
        self._reader = Reader(Runtime(clock=self, random=Random(seed)), self, router, 60)

    def monotonic(self):
        return self.now

    async def call(self, address, method, request, *, timeout_seconds, sink):
        self.asked[address] += 1
        self.given_seconds.append(timeout_seconds)
        await asyncio.sleep(0)
        self.now += min(self.delay_seconds, timeout_seconds)
        if self.delay_seconds > timeout_seconds:
            raise RpcError(Code.TIMED_OUT, "too slow")
        checksums = bytes(block_checksums(CHUNK))
        return Reply(ReadReply(outcomes=bytes([Outcome.DATA]), checksums=checksums), sink)

    async def read(self, chunks):
        out = memoryview(bytearray(chunks * len(CHUNK)))
        await self._reader.read([CONTENT], None, np.array([0]), np.array([len(out)]), out)


async def test_a_disk_in_more_of_a_files_chains_is_not_swamped_by_its_reads():
    for seed in range(20):
        links = Links(seed)
        await links.read(10)
        assert len(links.asked) == 5 and max(links.asked.values()) <= 3


async def test_reads_over_a_slow_link_are_not_repeated_once_one_has_got_through():
    links = Links()
    links.delay_seconds = 2.0
    await links.read(1)
    links.asked.clear()
    for _ in range(20):
        await links.read(1)
    assert links.asked.total() == 20

    links.delay_seconds = 0.0
    links.now += SLOW_MEMORY_SECONDS + 1
    await links.read(1)
    assert links.given_seconds[-1] == ATTEMPT_SECONDS


async def test_one_stall_is_forgotten_though_the_link_stays_slow():
    links = Links()
    for links.delay_seconds in (8.0, *[0.6] * 40):
        await links.read(1)
    assert links.given_seconds[-1] < 2
