"""Clients that share files and names, and record all that they ask and see.

They work in rounds, each with a directory and a history of its own. That keeps the checker's task
small, and lets finished histories wait on disk.
"""

import asyncio
import errno
import itertools
import os
import stat
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from emberfs.proto.meta_pb2 import Caller, Layout, Location, Make, Operation, Remove, SetLayout
from tests.simulation.history import History, NameCall, Read, Size, Truncate, Write

CELL_BYTES = 1024
CHUNK_BYTES = 8 * CELL_BYTES
SHARED_FILES = 3
SHARED_CELLS = 32
NAMES = ("a", "b", "c")
READ_PATIENCE_SECONDS = 0.5
"""Short, so that a client that is cut off keeps asking whichever replica it still reaches."""

_ROOT = Caller()
_tags = itertools.count(1)
now = time.monotonic


@dataclass
class Round:
    path: str
    history: History = field(default_factory=lambda: History(CELL_BYTES))
    files: dict[str, int] = field(default_factory=dict)
    """Inode numbers by name."""
    over: bool = False

    def at(self, name):
        return Location(path=f"{self.path}/{name}".encode())


class Client:
    def __init__(self, name, core, random):
        self.name = name
        self.core = core
        self.done, self.failed = Counter(), Counter()
        self.surprises = []
        """Errors that no outage explains."""
        self._random = random

    async def prepare(self, round_, clients):
        """Safe to repeat."""
        directory = Make(mode=stat.S_IFDIR | 0o755, parents=True, parents_mode=0o755, exist_ok=True)
        await self.core.make(_ROOT, round_.at("names"), directory)
        layout = SetLayout(layout=Layout(chunk_bytes=CHUNK_BYTES, stripe=3))
        await self.core.execute(_ROOT, Operation(at=round_.at(""), set_layout=layout))
        logs = [client.name for client in clients]
        for name in [*map(str, range(SHARED_FILES)), *logs]:
            async with self._open(round_.at(name), os.O_WRONLY | os.O_CREAT) as handle:
                round_.files[name] = handle.id
                round_.history.chunk_bytes[handle.id] = CHUNK_BYTES
        round_.history.logs = {round_.files[name] for name in logs}

    async def take_part(self, round_):
        writes = {"overwrite": 8, "append": 4, "truncate": 1}
        names = {"create": 4, "rename": 3, "remove": 2, "stat": 2, "list": 1}
        await asyncio.gather(
            self._loop(round_, 0.25, writes),
            self._loop(round_, 0.5, {"open and read": 1}),
            self._loop(round_, 0.5, names),
            self._keep_reading(round_),
        )

    async def read_everything(self, round_):
        for name in round_.files:
            await self._open_and_read(round_, name, whole=True)
        await self._name_call(round_, "list")

    async def _loop(self, round_, mean_pause_seconds, weights):
        calls = {
            "overwrite": self._overwrite,
            "append": self._append,
            "truncate": self._truncate,
            "open and read": self._open_and_read,
        }
        while not round_.over:
            (kind,) = self._random.choices(list(weights), list(weights.values()))
            async with self._attempt(kind, mean_pause_seconds):
                await (calls[kind](round_) if kind in calls else self._name_call(round_, kind))

    async def _keep_reading(self, round_):
        """Through handles that stay open, and so need neither meta nor a manager."""
        handles = {}
        async with AsyncExitStack() as opened:
            while not round_.over:
                name = self._shared()
                async with self._attempt("read", 0.08):
                    if name not in handles:
                        opening = self._open(round_.at(name), os.O_RDONLY)
                        handles[name] = await opened.enter_async_context(opening)
                    async with asyncio.timeout(READ_PATIENCE_SECONDS):
                        await self._read(round_, handles[name])

    @asynccontextmanager
    async def _attempt(self, kind, mean_pause_seconds):
        try:
            yield
            self.done[kind] += 1
        except OSError as error:
            self.failed[kind] += 1
            ended = error.errno == errno.EIO and "session ended" in str(error)
            if not (isinstance(error, TimeoutError) or ended):
                self.surprises.append(f"{self.name}: {kind} failed with {error!r}")
        await asyncio.sleep(self._random.uniform(0, 2 * mean_pause_seconds))

    @asynccontextmanager
    async def _open(self, at, flags):
        handle = await self.core.open(_ROOT, at, flags)
        try:
            yield handle
        finally:
            await handle.close()

    def _shared(self):
        return str(self._random.randrange(SHARED_FILES))

    async def _overwrite(self, round_):
        async with self._open(round_.at(self._shared()), os.O_WRONLY) as handle:
            await self._write(round_, handle, self._random.randrange(SHARED_CELLS) * CELL_BYTES)

    async def _append(self, round_):
        async with self._open(round_.at(self.name), os.O_WRONLY) as handle:
            await self._write(round_, handle, handle.size)

    async def _write(self, round_, handle, offset):
        length = self._random.choice((1, 2, 4, 5, 8, 12)) * CELL_BYTES
        write = Write(handle.id, offset, length, next(_tags), who=self.name, start=now())
        round_.history.add(write)
        await handle.write(offset, round_.history.data_of(write))
        await handle.sync()
        write.finish(now())

    async def _truncate(self, round_):
        async with self._open(round_.at(self._shared()), os.O_WRONLY) as handle:
            size = self._random.randrange(SHARED_CELLS) * CELL_BYTES
            truncate = round_.history.add(Truncate(handle.id, size, who=self.name, start=now()))
            await handle.truncate(size)
            truncate.finish(now())

    async def _open_and_read(self, round_, name=None, whole=False):
        start, name = now(), name or self._random.choice(list(round_.files))
        async with self._open(round_.at(name), os.O_RDONLY) as handle:
            size = Size(round_.files[name], handle.size, who=self.name, start=start)
            round_.history.add(size).finish(now())
            await self._read(round_, handle, whole)

    async def _read(self, round_, handle, whole=False):
        offset, length = 0, handle.size
        if not whole:
            offset = self._random.randrange(handle.size // CELL_BYTES or 1) * CELL_BYTES
            length = min(self._random.randint(1, 16) * CELL_BYTES, length - offset or CELL_BYTES)
        read = Read(handle.id, offset, who=self.name, start=now())
        read.tags = round_.history.tags_in(await handle.read(offset, length, ahead=False), offset)
        round_.history.add(read).finish(now())

    async def _name_call(self, round_, kind):
        name, other = self._random.sample(NAMES, 2)
        call = round_.history.add(NameCall("names", kind, name, other, who=self.name, start=now()))
        at, core, made = round_.at(f"names/{name}"), self.core, None
        try:
            if kind == "create":
                made = await core.open(_ROOT, at, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                call.result = made.id
            elif kind == "rename":
                await core.rename(_ROOT, at, round_.at(f"names/{other}"))
            elif kind == "remove":
                await core.remove(_ROOT, at, Remove.FILE)
            elif kind == "stat":
                call.result = (await core.stat(_ROOT, at)).id
            else:
                page = await core.list(_ROOT, round_.at("names"))
                call.result = tuple((entry.name.decode(), entry.id) for entry in page.entries)
        except (FileNotFoundError, FileExistsError) as error:
            call.result = errno.errorcode[error.errno]
        call.finish(now())
        if made:
            # Chunks for the collector to free, and for fsck to find if it does not.
            try:
                await made.write(0, bytes(CHUNK_BYTES + 1))
            finally:
                await made.close()
