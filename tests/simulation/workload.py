"""What the clients do, through the production client core, and the record of what they saw."""

import asyncio
import errno
import itertools
import os
import stat
from contextlib import suppress
from functools import partial

from emberfs.client.core import Core
from emberfs.proto import meta_pb2 as meta
from emberfs.runtime.tasks import Signal, all_of
from tests.simulation.cluster import TOKEN
from tests.simulation.counter import Turn
from tests.simulation.history import HOLE, History, NameCall, Punch, Read, Size, Truncate, Write
from tests.simulation.probe import Probe

ROOT = meta.Caller()
DIRECTORY = "names"
COUNTER = "counter"
NAMES = ("a", "b", "c")
CHUNKS_PER_FILE = 3
WORKERS_PER_CLIENT = 2
MAX_CREDIT = 3
_LOCK = meta.Lock(mode=meta.Lock.EXCLUSIVE, flock=True)
_FAILURES = (errno.ETIMEDOUT, errno.EIO, errno.ENOSPC, errno.ESTALE)


def at(path):
    return meta.Location(path=path.encode())


class Workload:
    """Workers sit idle until they are stirred, so that the work happens where the faults do."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.scheduler = cluster.scheduler
        self.plan = cluster.plan
        self.history = History(cell_bytes=1024)
        self.tags = itertools.count(1)
        self.probe = Probe(cluster, self.history)
        self.turns = []
        self.workers = {}
        self.prepared = False
        self.stopping = False
        self.stirred = Signal()
        self._clients = cluster.add("client", self.plan.clients, self._client)
        self._finished = set()

    def stir(self, operations):
        for worker in self.workers.values():
            worker.credit = min(worker.credit + operations, MAX_CREDIT)
        self.stirred.notify()

    async def warm_up(self):
        while not self.prepared:
            await asyncio.sleep(0.05)
        self.stir(2)
        await asyncio.sleep(0.1)

    def stop(self):
        self.stopping = True
        self.stirred.notify()

    @property
    def stopped(self):
        return all(host.name in self._finished for host in self._clients)

    async def _client(self, host):
        runtime, timeout_seconds = host.process.runtime, self.plan.timeout_seconds
        core = Core(runtime, self.cluster.managers, TOKEN, timeout_seconds, name=host.name)
        while not self.prepared:
            if host is self._clients[0]:
                with suppress(OSError):
                    await self._prepare(core)
            await asyncio.sleep(0.05)
        workers = [Worker(self, core, f"{host.name}.{n}") for n in range(WORKERS_PER_CLIENT)]
        self.workers |= {worker.name: worker for worker in workers}
        await all_of(*(worker.run() for worker in workers))
        with suppress(OSError):
            await core.close()
        self._finished.add(host.name)

    async def _prepare(self, core):
        layout = meta.Layout(chunk_bytes=self.plan.chunk_bytes, stripe=self.plan.stripe)
        await core.execute(ROOT, meta.Operation(set_layout=meta.SetLayout(layout=layout)))
        await core.make(ROOT, at(DIRECTORY), meta.Make(mode=stat.S_IFDIR | 0o755, exist_ok=True))
        self.prepared = True


class Worker:
    """One thread of a program. It keeps its files open until one of its calls fails."""

    def __init__(self, workload, core, name):
        self.name = name
        self.credit = 0
        self._workload = workload
        self._core = core
        self._plan = workload.plan
        self._history = workload.history
        self._scheduler = workload.scheduler
        self._random = workload.scheduler.random
        self._handles = {}
        self._cell = self._history.cell_bytes
        self._cells = CHUNKS_PER_FILE * self._plan.chunk_bytes // self._cell

    async def run(self):
        workload, weights = self._workload, self._plan.operations
        while not workload.stopping:
            if not self.credit:
                await workload.stirred.wait()
                continue
            self.credit -= 1
            await asyncio.sleep(self._random.random() ** 2 * 20 * self._plan.network_seconds)
            (kind,) = self._random.choices(list(weights), list(weights.values()))
            try:
                await getattr(self, kind)()
            except OSError as error:
                if error.errno not in _FAILURES:
                    raise
                self._scheduler.note(f"client: {errno.errorcode[error.errno]}", f"{kind} {error}")
                await self._close_all()
            else:
                self._scheduler.note(f"done: {kind}")
        await self._close_all()

    async def _close_all(self):
        while self._handles:
            with suppress(OSError):
                await self._handles.popitem()[1].close()

    def _begin(self, kind, *args):
        event = self._history.add(kind(*args, who=self.name, start=self._scheduler.stamp()))
        if self._scheduler.trace:
            self._scheduler.say(f"begins {event}")
        return event

    def _finish(self, *events):
        for event in events:
            event.finish(self._scheduler.stamp())
            if self._scheduler.trace:
                self._scheduler.say(f"finished {event}")

    # Files that stay

    async def open(self, path, flags=os.O_RDWR | os.O_CREAT):
        if path not in self._handles:
            start = self._scheduler.stamp()
            handle = self._handles[path] = await self._core.open(ROOT, at(path), flags)
            self._saw(handle.inode, start)
            if path.startswith("log"):
                self._history.logs.add(handle.id)
        return self._handles[path]

    def _saw(self, inode, start):
        self._history.chunk_bytes[inode.id] = inode.content.chunk_bytes
        self._finish(self._history.add(Size(inode.id, inode.size, who=self.name, start=start)))

    def _shared_path(self):
        return f"shared{self._random.randrange(self._plan.files)}"

    def _range(self):
        first = self._random.randrange(self._cells)
        most = self._random.choice((2, self._cells // 2, self._cells))
        return first * self._cell, self._random.randint(
            1, min(most, self._cells - first)
        ) * self._cell

    async def write_to(self, handle, ranges):
        writes = []
        for offset, length in ranges:
            write = self._begin_write(handle, offset, length)
            for earlier in writes:
                earlier.followed_by += (write.tag,)
            writes.append(write)
            await handle.write(offset, self._history.data_of(write))
        await handle.sync()
        self._finish(*writes)

    def _begin_write(self, handle, offset, length):
        write = self._begin(Write, handle.id, offset, length, next(self._workload.tags))
        if handle is not self._handles.get("held") and handle.id not in self._history.logs:
            self._workload.probe.watch(write, handle.inode.content, offset)
        return write

    async def read_from(self, handle, offset=0, length=1 << 20):
        read = self._begin(Read, handle.id, offset)
        read.tags = self._history.tags_in(await handle.read(offset, length, ahead=False), offset)
        self._finish(read)
        return read.tags

    async def overwrite(self):
        ranges = [self._range() for _ in range(self._random.choice((1, 1, 2)))]
        await self.write_to(await self.open(self._shared_path()), ranges)

    async def read(self):
        span = self._range() if self._scheduler.chance(0.3) else ()
        await self.read_from(await self.open(self._shared_path()), *span)

    async def punch(self):
        handle = await self.open(self._shared_path())
        punch = self._begin(Punch, handle.id, *self._range())
        await handle.punch(punch.offset, punch.length)
        await handle.sync()
        self._finish(punch)

    async def truncate(self):
        handle = await self.open(path := self._shared_path())
        size = self._random.choice((0, *self._range()))
        truncate = self._begin(Truncate, handle.id, size)
        self._workload.probe.watch(truncate, handle.inode.content, size)
        if self._scheduler.chance(0.5):
            await handle.truncate(size)
        else:
            await self._core.set_attributes(ROOT, at(path), meta.SetAttributes(size=size))
        self._finish(truncate)

    async def stat(self):
        await self.open(path := self._shared_path())
        start = self._scheduler.stamp()
        self._saw(await self._core.stat(ROOT, at(path)), start)

    async def append(self):
        """Each client's first worker has a log of its own."""
        if not self.name.endswith(".0"):
            return await self.tail()
        handle = await self.open(f"log-{self.name}")
        length = self._random.randint(1, self._cells // 2) * self._cell
        return await self.write_to(handle, [(handle.size, length)])

    async def tail(self):
        path = f"log-client{self._random.randint(1, self._plan.clients)}.0"
        await self.read_from(await self.open(path))

    async def count(self):
        """The unlock stands in for fsync."""
        handle = await self.open(COUNTER)
        await handle.lock(_LOCK, wait=True)
        self._workload.turns.append(turn := Turn(self.name))
        (turn.saw,) = await self.read_from(handle) or (HOLE,)
        turn.write = self._begin_write(handle, 0, self._cell)
        await handle.write(0, self._history.data_of(turn.write))
        await handle.unlock(_LOCK)
        self._finish(turn.write)

    # Files that come and go

    async def _name_call(self, kind, call, name="", other=""):
        """The call's result, or None if it was refused."""
        event = self._begin(NameCall, DIRECTORY, kind, name, other)
        paths = [at(f"{DIRECTORY}/{each}") for each in (name, other) if each] or [at(DIRECTORY)]
        try:
            result = await call(ROOT, *paths)
        except (FileNotFoundError, FileExistsError) as error:
            event.result, result = errno.errorcode[error.errno], None
        else:
            if kind == "list":
                event.result = tuple((entry.name.decode(), entry.id) for entry in result.entries)
            elif kind in ("create", "stat"):
                event.result = result.id
        self._finish(event)
        return result

    async def _hold(self, kind, flags):
        """The file stays open while others rename and remove it, until the next takes its place."""
        start, name = self._scheduler.stamp(), self._random.choice(NAMES)
        handle = await self._name_call(kind, partial(self._core.open, flags=flags), name)
        if handle:
            self._saw(handle.inode, start)
            previous, self._handles["held"] = self._handles.get("held"), handle
            if previous:
                await previous.close()
        return handle

    async def create(self):
        if handle := await self._hold("create", os.O_RDWR | os.O_CREAT | os.O_EXCL):
            await self.write_to(handle, [(0, self._range()[1])])

    async def visit(self):
        if "held" not in self._handles or self._scheduler.chance(0.3):
            await self._hold("stat", os.O_RDONLY)
        if handle := self._handles.get("held"):
            session = handle.shared.session
            try:
                # Within the known size a read does not ask meta, which would notice the loss.
                await self.read_from(handle, 0, self._random.choice((handle.size, 1 << 20)))
            except OSError as error:
                if error.errno == errno.ESTALE and session.valid:
                    self._scheduler.fail(f"an open file was collected: {self.name}, {handle.id}")
                raise

    async def rename(self):
        kind, call = self._random.choice(
            [
                ("rename", self._core.rename),
                ("rename_no_replace", partial(self._core.rename, no_replace=True)),
                ("exchange", partial(self._core.rename, exchange=True)),
                ("link", self._core.link),
            ]
        )
        await self._name_call(kind, call, *self._random.sample(NAMES, 2))

    async def remove(self):
        call = partial(self._core.remove, kind=meta.Remove.FILE)
        await self._name_call("remove", call, self._random.choice(NAMES))

    async def list(self):
        return await self._name_call("list", self._core.list)
