"""Shared syncs: whatever arrives during one commit goes into the next, together."""

import asyncio

from emberfs.runtime.tasks import Signal, settle
from emberfs.storage.disk import Disk, DiskFullError, Entries, Pieces
from emberfs.storage.seals import seal, unseal

COMMITS_KEY = b"\xffcommits"
LAZY_SECONDS = 0.5

_Waiting = list[tuple[Entries, Pieces, asyncio.Future[None]]]


class Committer:
    def __init__(self, disk: Disk) -> None:
        # A damaged count reads as 0, so the disk passes for an older copy and is resynced.
        self.commits = int.from_bytes(unseal(disk.get_many([COMMITS_KEY])[0] or b""))
        self._disk = disk
        self._waiting: _Waiting = []
        self._lazy: dict[bytes, bytes | None] = {}
        self._lazy_timer: asyncio.TimerHandle | None = None
        self._wanted = Signal()

    async def commit(self, entries: Entries, pieces: Pieces = ()) -> None:
        """As `Disk.commit`, but for any number of callers at once."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((entries, pieces, done))
        self._wanted.notify()
        await done

    def set_lazily(self, key: bytes, value: bytes | None) -> None:
        """With the next commit, which may be one of its own a moment later. None deletes."""
        self._lazy[key] = value
        self._remember_lazy()

    def _remember_lazy(self) -> None:
        if not self._lazy_timer:
            self._lazy_timer = asyncio.get_running_loop().call_later(LAZY_SECONDS, self._ring)

    def _ring(self) -> None:
        self._lazy_timer = None
        if self._lazy:
            self._wanted.notify()
            self._remember_lazy()

    async def run(self) -> None:
        """Raises OSError if the disk fails. After a failed sync the kernel may have dropped dirty
        pages and will not say so again, so the process has to end."""
        while True:
            if not self._waiting:
                await self._wanted.wait()
            group, self._waiting = self._waiting, []
            await self._commit(group)
            del group  # An idle disk must not keep its payloads.

    async def _commit(self, group: _Waiting) -> None:
        lazy, self._lazy = self._lazy, {}
        entries = dict(lazy)
        for some, _, _ in group:
            entries.update(some)
        entries[COMMITS_KEY] = seal((self.commits + 1).to_bytes(8))
        try:
            await self._disk.commit(entries, [piece for _, some, _ in group for piece in some])
        except DiskFullError:
            self._lazy = lazy | self._lazy
            self._remember_lazy()
            if len(group) == 1:
                settle(group[0][2], DiskFullError())
                return
            for one in group:  # A delete must not fail for the write beside it.
                await self._commit([one])
            return
        self.commits += 1
        for _, _, done in group:
            settle(done, None)
