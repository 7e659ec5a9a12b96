"""Shared syncs: whatever arrives during one sync goes into the next, together."""

import asyncio
from collections.abc import Mapping

from emberfs.runtime.tasks import Signal, all_of, settle
from emberfs.storage.disk import Disk, DiskFullError
from emberfs.storage.seals import seal, unseal

COMMITS_KEY = b"\xffcommits"
LAZY_SECONDS = 0.5

_Entries = Mapping[bytes, bytes | None]
_Waiting = list[tuple[_Entries, asyncio.Future[None]]]


class Committer:
    """Two stages that overlap: the data of one group is synced while the last one is indexed."""

    def __init__(self, disk: Disk) -> None:
        # A damaged count reads as 0, so the disk passes for an older copy and is resynced.
        self.commits = int.from_bytes(unseal(disk.get_many([COMMITS_KEY])[0] or b""))
        self._disk = disk
        self._to_sync: _Waiting = []
        self._to_index: _Waiting = []
        self._lazy: dict[bytes, bytes | None] = {}
        self._sync_wanted = Signal()
        self._index_wanted = Signal()

    async def commit(self, entries: _Entries, *, after_sync: bool) -> None:
        """Durable on return. With `after_sync`, the data written so far is durable first."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        (self._to_sync if after_sync else self._to_index).append((entries, done))
        (self._sync_wanted if after_sync else self._index_wanted).notify()
        await done

    def set_lazily(self, key: bytes, value: bytes | None) -> None:
        """With the next commit, which may be one of its own a moment later. None deletes."""
        if not self._lazy:
            self._index_wanted.notify()
        self._lazy[key] = value

    async def run(self) -> None:
        """Raises OSError if the disk fails. After a failed sync the kernel may have dropped dirty
        pages and will not say so again, so the process has to end."""
        await all_of(self._sync_data(), self._index())

    async def _sync_data(self) -> None:
        while True:
            while not self._to_sync:
                await self._sync_wanted.wait()
            group, self._to_sync = self._to_sync, []
            await self._disk.sync()
            self._to_index += group
            self._index_wanted.notify()

    async def _index(self) -> None:
        while True:
            while not self._to_index:
                if not await self._index_wanted.wait(LAZY_SECONDS if self._lazy else None):
                    break
            group, self._to_index = self._to_index, []
            lazy, self._lazy = self._lazy, {}
            entries = dict(lazy)
            for some, _ in group:
                entries.update(some)
            entries[COMMITS_KEY] = seal((self.commits + 1).to_bytes(8))
            try:
                await self._disk.commit(entries)
            except DiskFullError:
                self._lazy = lazy | self._lazy
                for _, done in group:
                    settle(done, DiskFullError())
                continue
            self.commits += 1
            for _, done in group:
                settle(done, None)
