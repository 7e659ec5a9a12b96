"""A frame server and its callers in one process, on the real device."""

import asyncio
import os
import time
from pathlib import Path
from random import Random
from unittest import mock

from emberfs.net.client import FrameChannels
from emberfs.net.rdma.mover import Mover
from emberfs.net.rpc import Handlers
from emberfs.net.server import FrameServer
from emberfs.proto import methods, storage_pb2
from emberfs.runtime import Runtime

TOKEN = "the-token"
MIB = 1 << 20
PACKET_BYTES = 4096
COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
LONGEST_TICK_SECONDS = 0.01
PATIENCE_SECONDS = 120
"""It only keeps a broken test from hanging."""


def sent_packets():
    """The kernel repeats its last answer for `lifespan` milliseconds, rounded up to a tick."""
    time.sleep(int((COUNTERS / "lifespan").read_text()) / 1000 + 2 * LONGEST_TICK_SECONDS)
    return int((COUNTERS / "sent_pkts").read_text())


def pattern(size, seed=0):
    return Random(seed).randbytes(size)


def transport(mode):
    return mock.patch.dict(os.environ, EMBERFS_TRANSPORT=mode)


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


class Rig:
    def __init__(self, mode="rdma", runtime=None):
        self.written = []
        self.reads = 0
        self.gate = asyncio.Event()
        """Handlers wait for it."""
        self.gate.set()
        handlers = Handlers()
        handlers.add(methods.READ, self._read)
        handlers.add(methods.WRITE, self._write)
        handlers.add(methods.FORWARD, self._write)
        with transport(mode):
            self.server = FrameServer(runtime or Runtime(), TOKEN, handlers)
        self._dialled = []

    async def __aenter__(self):
        await self.server.listen("127.0.0.1:0")
        return self

    async def __aexit__(self, *_):
        for channels in self._dialled:
            await channels.close()
        await self.server.close()

    @property
    def mover(self):
        return self.server.gateway.mover()

    def idle(self):
        return len(self.mover.slots.free) == self.mover.slots.count

    def dial(self, mode="rdma", token=TOKEN, runtime=None):
        with transport(mode):
            self._dialled.append(FrameChannels(runtime or Runtime(), token))
        return self._dialled[-1]

    def caller(self, channels):
        return channels._connections[self.server.address, False].rdma

    async def why_not_rdma(self, channels):
        return await channels.why_not_rdma(self.server.address, PATIENCE_SECONDS)

    async def read(self, channels, size, seed=0, sink=None, seconds=PATIENCE_SECONDS):
        request = storage_pb2.ReadRequest(ranges=f"{size} {seed}".encode())
        reply = await channels.call(
            self.server.address, methods.READ, request, timeout_seconds=seconds, sink=sink
        )
        return reply.payload

    async def write(self, channels, *payload, method=methods.WRITE):
        await channels.call(
            self.server.address,
            method,
            method.request(),
            timeout_seconds=PATIENCE_SECONDS,
            payload=payload,
        )

    def expire_requests(self):
        """As their deadlines would, but at a moment that the test chooses."""
        for connection in self.server.connections:
            connection._requests.cancel()

    async def _read(self, call):
        self.reads += 1
        await self.gate.wait()
        call.reply_payload = [pattern(*map(int, call.request.ranges.split()))]
        return storage_pb2.ReadReply()

    async def _write(self, call):
        self.written.append(bytes(call.payload))
        await self.gate.wait()
        return storage_pb2.WriteReply()


class SlowCard:
    """Holds back the next `count` batches that the server posts, as a congested fabric would."""

    def __init__(self, mover, count=1):
        self.held = []
        self._mover, self._count = mover, count
        mover._submit = self._hold

    def _hold(self, *batch):
        self.held.append(batch)
        if len(self.held) == self._count:
            del self._mover._submit

    async def reached(self):
        await until(lambda: len(self.held) == self._count)

    def release(self):
        for batch in self.held:
            if not batch[0].closed:
                Mover._submit(self._mover, *batch)

    def finish(self):
        """Blocks the loop, so that the server hears nothing from its caller meanwhile."""
        self.release()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(batch[1] in self._mover._posted for batch in self.held):
            assert time.monotonic() < deadline
            time.sleep(0.01)
            self._mover._drain()
