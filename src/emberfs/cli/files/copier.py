"""Walks the sources of a copy, checks each target, and keeps several transfers going."""

import asyncio
import errno
import os
import posixpath
import stat
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from emberfs.cli.files.progress import Tally
from emberfs.cli.files.session import Failures
from emberfs.cli.files.side import Side, look_up
from emberfs.cli.files.transfer import Item, Transfer
from emberfs.runtime.tasks import all_of

T = TypeVar("T")

SMALL_BYTES = 1 << 20
BATCH_BYTES = 8 << 20
BATCH_FILES = 256
DIRECTORIES_AT_ONCE = 16


class Copier:
    def __init__(self, to: Side, jobs: int, tally: Tally, failures: Failures) -> None:
        self._to = to
        self._jobs = jobs
        self._tally = tally
        self._failures = failures
        self._transfer = Transfer(to, tally, failures)
        self._queue: asyncio.Queue[Callable[[], Awaitable[None]] | None] = asyncio.Queue(jobs)
        self._batch: list[Item] = []
        self._batch_bytes = 0
        self._directories: list[tuple[int, Item]] = []

    async def copy(self, items: Sequence[Item]) -> None:
        await all_of(self._find_work(items), *(self._work() for _ in range(self._jobs)))
        # Last, since filling a directory changes its time and its mode may forbid it; deepest
        # first, since that mode may also bar the way to those below.
        self._directories.sort(key=lambda each: -each[0])
        for _, level in groupby(self._directories, key=lambda each: each[0]):
            await self._each(self._finish, [item for _, item in level], BATCH_FILES)
        parents = {posixpath.dirname(item.target.rstrip("/")) or "." for item in items}
        if self._tally.copied_files or self._directories:
            await self._each(self._to.sync, sorted(parents), 1)

    async def _work(self) -> None:
        while job := await self._queue.get():
            await job()

    async def _find_work(self, items: Sequence[Item]) -> None:
        trees = [item for item in items if stat.S_ISDIR(item.found.st_mode)]
        files = [item for item in items if not stat.S_ISDIR(item.found.st_mode)]
        await self._each(self._add_file_unless_barred, files, BATCH_FILES)
        await self._each(self._walk, trees, 1)
        await self._send_batch()
        for _ in range(self._jobs):
            await self._queue.put(None)

    async def _walk(self, root: Item) -> None:
        await self._refuse_target_within(root)
        level = await self._enter(root, None)
        self._directories.append((0, root))
        made = await self._to.stat(root.target, follow=True)
        depth = 0
        while level:
            depth += 1
            below: list[Item] = []

            async def enter(item: Item, depth: int = depth, below: list[Item] = below) -> None:
                # The source may hold a mount that leads to the target.
                if self._same(item.side, item.found, made):
                    raise _into_itself(item.source)
                below.extend(await self._enter(item, root))
                self._directories.append((depth, item))

            await self._each(enter, level, DIRECTORIES_AT_ONCE)
            level = below

    async def _refuse_target_within(self, root: Item) -> None:
        path = root.target
        if not await look_up(self._to, path, follow=True):
            path = posixpath.dirname(path.rstrip("/")) or "."
        below = None
        # By "..", so that no symbolic link on the way can hide an ancestor.
        while True:
            try:
                here = await self._to.stat(path, follow=True)
            except PermissionError:
                return
            if self._same(root.side, root.found, here):
                raise _into_itself(root.source)
            if below and os.path.samestat(here, below):
                return
            below, path = here, posixpath.join(path, "..")

    async def _enter(self, item: Item, root: Item | None) -> list[Item]:
        """Makes the directory, queues its files, and returns its directories."""
        entries = await item.side.entries(item.source)
        existing = await look_up(self._to, item.target, follow=root is None)
        if not existing:
            await self._to.mkdir(item.target)
        elif not stat.S_ISDIR(existing.st_mode):
            raise OSError(errno.EEXIST, "a directory cannot replace this; remove it", item.target)
        elif root and self._same(root.side, root.found, existing):
            raise OSError(errno.EINVAL, "this is the source; copy it elsewhere", item.target)
        directories: list[Item] = []
        files: list[Item] = []
        for name, found in entries:
            source, target = posixpath.join(item.source, name), posixpath.join(item.target, name)
            kind = directories if stat.S_ISDIR(found.st_mode) else files
            kind.append(Item(item.side, source, found, target))
        if existing:
            await self._each(self._add_file_unless_barred, files, BATCH_FILES)
        else:
            for each in files:
                with self._failures.noted():
                    await self._add_file(each)
        return directories

    async def _add_file_unless_barred(self, item: Item) -> None:
        existing = await look_up(self._to, item.target, follow=False)
        if existing and stat.S_ISDIR(existing.st_mode):
            raise OSError(errno.EISDIR, "a file cannot replace a directory; remove it", item.target)
        if existing and not _copyable(existing):
            cause = "this is a device, pipe or socket; write to it with `emberfs cat`"
            raise OSError(errno.EINVAL, cause, item.target)
        if existing and await self._is_source(item, existing):
            raise OSError(errno.EINVAL, "this is the source; copy it elsewhere", item.target)
        await self._add_file(replace(item, replaces=existing is not None))

    async def _is_source(self, item: Item, existing: os.stat_result) -> bool:
        if self._same(item.side, item.found, existing):
            return True
        # A link that replaced the file that it names would leave nothing.
        if stat.S_ISLNK(item.found.st_mode):
            try:
                named = await item.side.stat(item.source, follow=True)
            except OSError:
                return False
            return self._same(item.side, named, existing)
        return False

    async def _add_file(self, item: Item) -> None:
        if not _copyable(item.found):
            cause = "devices, pipes and sockets are not copied; move it out of the way"
            raise OSError(errno.EINVAL, cause, item.source)
        is_link = stat.S_ISLNK(item.found.st_mode)
        self._tally.found_files += 1
        self._tally.found_bytes += 0 if is_link else item.found.st_size
        if is_link or item.found.st_size > SMALL_BYTES:
            await self._queue.put(partial(self._transfer.copy_one, item))
            return
        while self._batch and (
            self._batch[0].side is not item.side
            or len(self._batch) >= BATCH_FILES
            or self._batch_bytes >= BATCH_BYTES
        ):
            await self._send_batch()
        self._batch.append(item)
        self._batch_bytes += item.found.st_size

    async def _send_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            await self._queue.put(partial(self._transfer.copy_batch, batch))

    async def _finish(self, item: Item) -> None:
        await self._to.sync(item.target)
        if not item.contents_only:
            await self._to.keep_attributes(item.target, item.found)

    def _same(self, side: Side, source: os.stat_result, target: os.stat_result) -> bool:
        if side is self._to:
            return os.path.samestat(source, target)
        # A local path may lead into a mount of the cluster. That shows the cluster's inode numbers,
        # and access times, which neither reading nor filling a directory changes.
        return (source.st_ino, source.st_atime_ns) == (target.st_ino, target.st_atime_ns)

    async def _each(
        self, step: Callable[[T], Coroutine[Any, Any, None]], things: Sequence[T], at_once: int
    ) -> None:
        async def noting(thing: T) -> None:
            with self._failures.noted():
                await step(thing)

        for first in range(0, len(things), at_once):
            await all_of(*map(noting, things[first : first + at_once]))


def _copyable(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)


def _into_itself(source: str) -> OSError:
    return OSError(errno.EINVAL, "a directory cannot be copied into itself; copy elsewhere", source)
