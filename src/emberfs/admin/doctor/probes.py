"""Writes a block through each chain, and reads it back from each serving replica.

The blocks belong to files that never have a name, so the collector frees them when the session
ends, however this process does.
"""

import asyncio
import errno
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from emberfs.chains.table import Route, Table
from emberfs.chunk import BLOCK_BYTES, KEY, MAX_STRIPE, RANGE, Outcome, chain_bounds, key_after
from emberfs.client.core import Core
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import Status
from emberfs.proto.meta_pb2 import Caller, MakeProbe, Operation
from emberfs.proto.storage_pb2 import ChunkList, ListRequest, ReadRequest, WriteRequest
from emberfs.runtime import Runtime
from emberfs.runtime.checksums import block_checksums
from emberfs.runtime.tasks import Backoff, all_of

PROBED_AT_ONCE = 512
PROBED_PER_HEAD = 16
"""So that a disk with very many chains is not swamped, and then taken for a stalled one."""
ROUNDS = 4
"""A chain is probed again only if it was reconfigured meanwhile."""
_KNOWN_SECONDS = 5.0
"""Within which a meta server hears of a new chain."""


@dataclass(slots=True)
class Probe:
    route: Route
    content: int
    index: int
    cut_off: bool = False
    """This host cannot use its head, so nothing was tried."""
    refusal: RpcError | None = None
    """Of the write."""
    pending: set[int] = field(default_factory=set)
    """After a failed write: the disks with an unfinished update, be it this one or an earlier."""
    stored: dict[int, bool] = field(default_factory=dict)
    """For those on which it is this one, whether they have stored it."""
    unread: dict[int, str] = field(default_factory=dict)
    """By disk, why the block did not come back."""
    verified: int = 0


class Prober:
    def __init__(
        self, runtime: Runtime, core: Core, status: Status, unusable: Container[int]
    ) -> None:
        self._runtime = runtime
        self._core = core
        self._table = Table(status.routing)
        self._unusable = unusable
        self._seconds = core.context.timeout_seconds
        self._slots = asyncio.Semaphore(PROBED_AT_ONCE)
        self._head_slots: dict[int, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, PROBED_PER_HEAD)
        )
        self._session = self._sequence = 0

    async def run(self) -> list[Probe]:
        """Of the chains that have their quorum. Raises OSError if meta makes no file."""
        routes = [route for route in self._table.routes.values() if route.writable]
        probes: list[Probe] = []
        for start in range(0, len(routes), MAX_STRIPE):
            some = routes[start : start + MAX_STRIPE]
            content = await self._make_file(some)
            probes += [Probe(route, content, index) for index, route in enumerate(some)]
        await all_of(*map(self._probe, probes))
        for _ in range(ROUNDS - 1):
            failed = [at for at, probe in enumerate(probes) if probe.refusal or probe.unread]
            if failed:
                with suppress(OSError):
                    self._table = Table((await self._core.status()).routing)
            again = []
            for at in failed:
                old = probes[at]
                route = self._table.routes[old.route.chain]
                if route.version != old.route.version:
                    probes[at] = Probe(route, old.content, old.index)
                    again.append(probes[at])
            await all_of(*map(self._probe, again))
        return probes

    async def _make_file(self, routes: Sequence[Route]) -> int:
        operation = Operation(make_probe=MakeProbe(chains=[route.chain for route in routes]))
        deadline = self._now() + max(_KNOWN_SECONDS, self._seconds)
        session = await self._core.sessions.current()
        self._session = session.id
        while True:
            with session.pinned():
                try:
                    inode = (await self._core.execute(Caller(), operation)).inode
                except OSError as error:
                    if error.errno != errno.EINVAL or self._now() >= deadline:
                        raise
                else:
                    session.held[inode.id] = None
                    return inode.content.id
            await asyncio.sleep(0.2)

    async def _probe(self, probe: Probe) -> None:
        route = probe.route
        if not route.writable:
            probe.refusal = RpcError(Code.UNAVAILABLE, route.shortage())
            return
        if route.serving[0] in self._unusable:
            probe.cut_off = True
            return
        disks = [disk for disk in route.serving if disk not in self._unusable]
        async with self._head_slots[route.serving[0]], self._slots:
            block = self._runtime.random.randbytes(BLOCK_BYTES)
            self._sequence += 1
            probe.refusal = await self._persist(partial(self._write, probe, self._sequence, block))
            if probe.refusal:
                if probe.refusal.code != Code.NO_SPACE:
                    await all_of(*(self._trace(probe, disk) for disk in disks))
                return
            reads = (self._persist(partial(self._read, probe, disk, block)) for disk in disks)
            for disk, error in zip(disks, await all_of(*reads), strict=True):
                if error:
                    probe.unread[disk] = error.message
                else:
                    probe.verified += 1

    async def _persist(self, attempt: Callable[[float], Awaitable[None]]) -> RpcError | None:
        deadline = self._now() + self._seconds
        backoff = Backoff(self._runtime.random, 0.05, 1.0)
        while True:
            try:
                await attempt(max(deadline - self._now(), self._seconds / 2))
            except RpcError as error:
                if not error.transient or self._now() >= deadline:
                    return error
            else:
                return None
            await backoff.pause()

    async def _write(self, probe: Probe, sequence: int, block: bytes, seconds: float) -> None:
        route = probe.route
        request = WriteRequest(
            chain=route.chain, chain_version=route.version, checksums=block_checksums(block)
        )
        write = request.writes.add(
            content=probe.content, index=probe.index, session=self._session, sequence=sequence
        )
        write.spans.add(length=len(block))
        head = self._table.addresses[route.serving[0]]
        reply = await self._core.frames.call(
            head, methods.WRITE, request, timeout_seconds=seconds, payload=[block]
        )
        if code := reply.message.results[0].code:
            raise RpcError(code, f"refused as {Code.Name(code).lower().replace('_', ' ')}")

    async def _read(self, probe: Probe, disk: int, block: bytes, seconds: float) -> None:
        where = (probe.content, probe.index, probe.route.chain, 0, 0, len(block))
        request = ReadRequest(ranges=np.array([where], RANGE).tobytes())
        reply = await self._core.frames.call(
            self._table.addresses[disk], methods.READ, request, timeout_seconds=seconds
        )
        if reply.message.outcomes[0] in (Outcome.PENDING, Outcome.NOT_SERVING):
            raise RpcError(Code.UNAVAILABLE, "it does not serve what its chain has acknowledged")
        if reply.message.outcomes[0] != Outcome.DATA or reply.payload != block:
            raise RpcError(Code.DAMAGED, "it does not return the bytes that were written")

    async def _trace(self, probe: Probe, disk: int) -> None:
        async def ask(begin: bytes, end: bytes) -> ChunkList:
            request = ListRequest(
                chain=probe.route.chain, begin=begin, end=end, limit=1, with_pending=True
            )
            address = self._table.addresses[disk]
            reply = await self._core.frames.call(
                address, methods.LIST_CHUNKS, request, timeout_seconds=self._seconds
            )
            return reply.message

        key = KEY.pack(probe.route.chain, probe.content, probe.index)
        with suppress(RpcError):
            if pending := (await ask(*chain_bounds(probe.route.chain))).pending:
                probe.pending.add(disk)
            if key in pending:
                probe.stored[disk] = bool((await ask(key, key_after(key))).chunks)

    def _now(self) -> float:
        return self._runtime.clock.monotonic()
