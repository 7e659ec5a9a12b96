"""flock and fcntl locks. The kernel keeps none of its own once these handlers exist."""

import asyncio
import errno
import fcntl
from functools import partial

from emberfs.chunk import LOCK_END
from emberfs.client.locks import LockRefusedError
from emberfs.fuse._libfuse import Request
from emberfs.fuse.context import Context
from emberfs.fuse.handles import FileHandle, Handles
from emberfs.fuse.interrupts import PATIENCE_SECONDS
from emberfs.proto.meta_pb2 import Lock
from emberfs.runtime.tasks import settle

RELEASE_PAUSES_SECONDS = (0.005, 0.015, 0.03, 0.07, 0.13)
"""`close` returns before its flock is released, so a refused flock looks again after each."""
GUARD_SECONDS = 0.5

_FLOCK_MODES = {
    fcntl.LOCK_SH: Lock.SHARED,
    fcntl.LOCK_EX: Lock.EXCLUSIVE,
    fcntl.LOCK_UN: Lock.UNLOCKED,
}
_RANGE_MODES = {
    fcntl.F_RDLCK: Lock.SHARED,
    fcntl.F_WRLCK: Lock.EXCLUSIVE,
    fcntl.F_UNLCK: Lock.UNLOCKED,
}


class Locks:
    """FLUSH releases a process's locks. Those of an open file go when its handle is closed."""

    def __init__(self, context: Context, handles: Handles) -> None:
        self._core = context.core
        self._pages = context.pages
        self._handles = handles
        self._guarded: dict[FileHandle, None] = {}

    async def flock(self, request: Request, number: int, owner: int, operation: int) -> None:
        handle, wait = self._handles[number], not operation & fcntl.LOCK_NB
        lock = Lock(mode=_FLOCK_MODES[operation & ~fcntl.LOCK_NB], flock=True, pid=request.pid)
        pauses = iter(RELEASE_PAUSES_SECONDS)
        while True:
            try:
                return await self._set(request, handle, lock, wait)
            except LockRefusedError:
                for pause in pauses:
                    await asyncio.sleep(pause)
                    if not await handle.client.test_lock(lock):
                        break
                else:
                    raise

    async def setlk(
        self,
        request: Request,
        number: int,
        owner: int,
        kind: int,
        start: int,
        length: int,
        pid: int,
        wait: bool,
    ) -> None:
        lock = _range(owner, kind, start, length)
        lock.pid = pid
        await self._set(request, self._handles[number], lock, wait)

    async def getlk(
        self, request: Request, number: int, owner: int, kind: int, start: int, length: int
    ) -> None:
        client = self._handles[number].client
        held = await client.test_lock(_range(owner, kind, start, length))
        if held is None:
            request.reply_lock(fcntl.F_UNLCK, 0, 0, 0)
            return
        request.reply_lock(
            fcntl.F_RDLCK if held.mode == Lock.SHARED else fcntl.F_WRLCK,
            held.start,
            0 if held.end == LOCK_END else held.end - held.start,
            # Another host's pid would name a stranger here, whom the caller might then signal.
            held.pid if held.session == client.shared.session.id else 0,
        )

    async def _set(self, request: Request, handle: FileHandle, lock: Lock, wait: bool) -> None:
        if lock.mode == Lock.UNLOCKED:
            await handle.client.unlock(lock)
            request.reply()
            return
        interrupt = None
        if wait:
            interrupt = asyncio.get_running_loop().create_future()
            request.end_wait = partial(_end_wait, request, interrupt)
        accept = partial(self._accept, request, handle)
        try:
            await handle.client.lock(lock, wait=wait, interrupt=interrupt, accept=accept)
        finally:
            request.end_wait = None

    async def _accept(self, request: Request, handle: FileHandle) -> None:
        await self._pages.catch_up(handle.file, handle.client.inode)
        # Replying here makes the lock the program's exactly if the program hears that it is.
        if not request.reply():
            raise InterruptedError(errno.EINTR, "the program no longer waits")
        if not self._guarded:
            self._core.context.tasks.spawn(self._guard())
        self._guarded[handle] = None

    async def _guard(self) -> None:
        """Cached reads never reach us, so a lock that is in doubt takes the pages with it."""
        while self._guarded:
            await asyncio.sleep(GUARD_SECONDS)
            for handle in list(self._guarded):
                client = handle.client
                if client.locked and not (client.closed or client.shared.session.valid):
                    await self._pages.drop(handle.file)
            self._guarded = {
                handle: None
                for handle in self._guarded
                if handle.client.locked and not handle.client.closed
            }


def _range(owner: int, kind: int, start: int, length: int) -> Lock:
    end = start + length if length else LOCK_END
    return Lock(mode=_RANGE_MODES[kind], owner=owner, start=start, end=end)


def _end_wait(request: Request, interrupt: asyncio.Future[None]) -> None:
    # An attempt that is under way may finish, or a fast timer would keep a program from ever
    # getting a free lock. But not if the cluster is away.
    settle(interrupt, None)
    asyncio.get_running_loop().call_later(2 * PATIENCE_SECONDS, request.reply, errno.EINTR)
