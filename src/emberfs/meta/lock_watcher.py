"""Tells waiting clients when to ask for a lock again. It only hints: SetLock decides.

A change made through this server is seen at once. For the others' it reads one counter per watched
file, however many clients wait there: often while locks move, and seldom while they do not.
"""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from emberfs.errors import RpcError
from emberfs.kv.interface import Store, Transaction
from emberfs.meta import keys
from emberfs.meta.lock_rows import LockRows
from emberfs.meta.lock_rules import LockTable
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import LockWatch, LockWatchReply
from emberfs.runtime.tasks import Signal, Tasks, settle

HOLD_SECONDS = 1.0
"""Less than a client's patience with a server."""
FIRST_PAUSE_SECONDS = 0.002
LONGEST_PAUSE_SECONDS = 0.05
MAX_WAITS = 10_000
"""In one watch."""
_PAUSE_GROWTH = 1.25
_LOADED_PER_LOOK = 256

_FileKey = tuple[int, bool]
"""An inode, and whether its flocks are meant."""


@dataclass(slots=True, eq=False)
class _Watch:
    session: int
    ready: asyncio.Future[list[int]]


@dataclass(slots=True)
class _File:
    watches: dict[_Watch, list[LockWatch.Wait]] = field(default_factory=dict)
    unchecked: list[_Watch] = field(default_factory=list)
    version: bytes | None = None
    table: LockTable | None = None


class LockWatcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: dict[int, _Watch] = {}
        self._files: dict[_FileKey, _File] = {}
        self._tasks = Tasks()
        self._running = False
        self._due = False
        self._wake = Signal()

    @property
    def watching(self) -> bool:
        return bool(self._files)

    def look_soon(self) -> None:
        self._due = True
        self._wake.notify()

    async def watch(self, request: LockWatch) -> LockWatchReply:
        if len(request.waits) > MAX_WAITS:
            raise RpcError(Code.INVALID, f"a client waits for at most {MAX_WAITS} locks")
        loop = asyncio.get_running_loop()
        if earlier := self._latest.get(request.session):
            settle(earlier.ready, [])
        watch = self._latest[request.session] = _Watch(request.session, loop.create_future())
        by_file: dict[_FileKey, list[LockWatch.Wait]] = {}
        for wait in request.waits:
            by_file.setdefault((wait.inode, wait.flock), []).append(wait)
        for key, waits in by_file.items():
            file = self._files.setdefault(key, _File())
            file.watches[watch] = waits
            file.unchecked.append(watch)
        self.look_soon()
        if not self._running:
            self._running = True
            self._tasks.spawn(self._run())
        timer = loop.call_later(HOLD_SECONDS, settle, watch.ready, list[int]())
        try:
            return LockWatchReply(waits=await watch.ready)
        finally:
            timer.cancel()
            if self._latest.get(watch.session) is watch:
                del self._latest[watch.session]
            for key in by_file:
                del self._files[key].watches[watch]

    async def close(self) -> None:
        await self._tasks.close()

    async def _run(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        try:
            while self._files:
                self._due = False
                if await self._look():
                    pause = FIRST_PAUSE_SECONDS
                if self._due:
                    await asyncio.sleep(0)
                else:
                    await self._wake.wait(pause)
                pause = min(pause * _PAUSE_GROWTH, LONGEST_PAUSE_SECONDS)
                # After the pause, so that a watch which is renewed finds its table still loaded.
                self._files = {key: file for key, file in self._files.items() if file.watches}
        finally:
            self._running = False

    async def _look(self) -> bool:
        """Returns whether any locks have changed."""
        # A watch is judged only by a read that began after it came, and so has its waits.
        files = {
            key: (file, list(file.watches), len(file.unchecked))
            for key, file in self._files.items()
        }
        try:
            loaded = await self._store.transact(partial(self._load_changed, list(files)))
        except RpcError:
            return False  # The watches run out and come again. The other loops report the outage.
        ready: dict[_Watch, list[int]] = {}
        for key, (file, watches, unchecked) in files.items():
            if key in loaded:
                file.version, file.table = loaded[key]
            elif len(loaded) == _LOADED_PER_LOOK:
                self._due = True
                continue
            else:
                watches = file.unchecked[:unchecked]
            del file.unchecked[:unchecked]
            for watch in watches:
                for wait in file.watches.get(watch, ()):
                    if file.table and file.table.should_ask(
                        watch.session, wait.wait, overtake=wait.overtake
                    ):
                        ready.setdefault(watch, []).append(wait.wait)
        for watch, waits in ready.items():
            settle(watch.ready, waits)
        return bool(loaded)

    async def _load_changed(
        self, files: list[_FileKey], transaction: Transaction
    ) -> dict[_FileKey, tuple[bytes | None, LockTable]]:
        versions = await transaction.get_many([keys.lock_version(inode) for inode, _ in files])
        loaded: dict[_FileKey, tuple[bytes | None, LockTable]] = {}
        for key, version in zip(files, versions, strict=True):
            file = self._files[key]
            if (not file.table or version != file.version) and len(loaded) < _LOADED_PER_LOOK:
                rows = LockRows(transaction, *key)
                loaded[key] = version, await rows.table(await rows.queue(), with_shared=True)
        return loaded
