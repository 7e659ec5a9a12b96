"""Batched reads of files that are named by path."""

import asyncio
import errno
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import numpy as np

from emberfs.client.api.arguments import Name, Naming, Path
from emberfs.client.api.connection import Connection
from emberfs.client.api.ranges import Batch, HandleBatch, RangeError, Ranges
from emberfs.client.api.steps import open_each, raise_first
from emberfs.client.context import Context
from emberfs.client.handle import Handle
from emberfs.client.session import Session
from emberfs.proto.common_pb2 import Content
from emberfs.proto.meta_pb2 import Inode, Open
from emberfs.runtime.tasks import all_of

T = TypeVar("T")

GROUP_FILES = 512
GROUPS_AT_ONCE = 3
"""So that meta, storage and this client all have work."""
MAX_GLIMPSED_GRANTS = 4096
"""With a user's token a wider batch opens its files, whose grants then cannot be forgotten."""


class _NeedsHandlesError(Exception):
    """The files are changing, or the session has ended."""


class _GlimpsedBatch(Batch):
    """Files as one look at meta found them. A handle costs more than reading a small file."""

    def __init__(
        self,
        context: Context,
        names: Sequence[Name],
        ranges: Ranges | None,
        session: Session,
        inodes: Sequence[Inode],
    ) -> None:
        self._session = session
        self._known_sizes = [inode.size for inode in inodes]
        self._known_contents = [inode.content for inode in inodes]
        super().__init__(context, names, ranges or _whole(self._known_sizes))

    async def _sizes(self, *, refresh: bool) -> list[int]:
        return self._known_sizes

    def _contents(self) -> Sequence[Content]:
        return self._known_contents

    async def _vouch(self, *, holes: bool) -> None:
        if holes and not await self._session.confirm(self._context.timeout_seconds):
            raise _NeedsHandlesError

    def _allow_retry(self) -> None:
        raise _NeedsHandlesError


def names_of(paths: Iterable[Path]) -> list[Name]:
    if isinstance(paths, str | bytes):
        raise TypeError("expected a sequence of paths, not one path; put it in a list")
    return [os.fspath(path) for path in paths]


async def read_batch(
    connection: Connection,
    names: Sequence[Name],
    already_open: Mapping[int, Handle],
    ranges: Ranges,
    read: Callable[[Batch], Awaitable[T]],
) -> T:
    too_wide = connection.core().grants and len(names) > MAX_GLIMPSED_GRANTS
    if not (already_open or too_wide):
        with suppress(_NeedsHandlesError):
            async with _glimpsed(connection, names, ranges) as batch:
                return await read(batch)
    async with _opened(connection, names, already_open) as handles:
        return await read(HandleBatch(connection.core().context, names, ranges, handles))


async def read_files(connection: Connection, names: Sequence[Name]) -> list[bytes]:
    starts = iter(range(0, len(names), GROUP_FILES))
    groups: dict[int, list[bytes]] = {}
    errors: dict[int, Exception] = {}

    async def work() -> None:
        while not errors and (start := next(starts, None)) is not None:
            try:
                groups[start] = await _read_group(connection, names[start : start + GROUP_FILES])
            except (OSError, ValueError) as error:
                errors[start] = error

    await all_of(*(work() for _ in range(min(GROUPS_AT_ONCE, -(-len(names) // GROUP_FILES)))))
    if errors:
        raise errors[min(errors)]
    return [data for start in sorted(groups) for data in groups[start]]


async def _read_group(connection: Connection, names: Sequence[Name]) -> list[bytes]:
    with suppress(_NeedsHandlesError):
        async with _glimpsed(connection, names, None) as batch:
            return await batch.read()
    async with _opened(connection, names, {}) as handles:
        ranges = _whole([handle.size for handle in handles])
        with suppress(RangeError):  # One has shrunk meanwhile.
            return await HandleBatch(connection.core().context, names, ranges, handles).read()
        return await all_of(*map(_read_whole, handles, names))


async def _read_whole(handle: Handle, name: Name) -> bytes:
    with Naming(name):
        return bytes(await handle.read(0, handle.size, ahead=False))


def _whole(sizes: Sequence[int]) -> Ranges:
    return Ranges(np.arange(len(sizes)), np.zeros(len(sizes), np.int64), np.array(sizes, np.int64))


@asynccontextmanager
async def _glimpsed(
    connection: Connection, names: Sequence[Name], ranges: Ranges | None
) -> AsyncIterator[Batch]:
    core = connection.core()
    session = await core.sessions.current()
    inodes: list[Inode] = []
    with session.pinned():
        for start in range(0, len(names), step := GROUP_FILES * GROUPS_AT_ONCE):
            some = names[start : start + step]
            results = await open_each(connection, session, some, Open(read=True))
            for name, result in zip(some, results, strict=True):
                if isinstance(result, Exception):
                    with Naming(name):
                        raise result
                inodes.append(result.inode)
                if stat.S_ISDIR(inodes[-1].mode):  # Meta itself refuses all else but regular files.
                    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        # Only a handle knows of this client's writes that meta has not heard of, or had not then.
        if core.inodes.written() and any(core.inodes.find(session, each.id) for each in inodes):
            raise _NeedsHandlesError
        yield _GlimpsedBatch(core.context, names, ranges, session, inodes)


@asynccontextmanager
async def _opened(
    connection: Connection, names: Sequence[Name], already_open: Mapping[int, Handle]
) -> AsyncIterator[list[Handle]]:
    ours: dict[int, Handle] = {}

    async def open_one(index: int) -> None:
        ours[index] = await connection.open(names[index], os.O_RDONLY)

    missing = [index for index in range(len(names)) if index not in already_open]
    try:
        for start in range(0, len(missing), GROUP_FILES):
            some = missing[start : start + GROUP_FILES]
            found = await asyncio.gather(*map(open_one, some), return_exceptions=True)
            raise_first([names[index] for index in some], found)
        yield [ours.get(index) or already_open[index] for index in range(len(names))]
    finally:
        for handle in ours.values():
            await handle.close()
