"""Many files written whole: they are opened, then written, then given their lengths."""

import asyncio
import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from emberfs.chunk import whole_blocks
from emberfs.client.api.arguments import Data, Name, Path, bytes_of
from emberfs.client.api.connection import Connection
from emberfs.client.api.steps import open_each, outcomes, raise_first, run_each
from emberfs.client.core import Core
from emberfs.client.failures import failure, os_error
from emberfs.client.session import Session
from emberfs.errors import RpcError, StaleEpochError
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.meta_pb2 import Caller, Open, Operation

Files: TypeAlias = Mapping[Any, Data] | Iterable[tuple[Path, Data]]
Group: TypeAlias = list[tuple[Name, memoryview]]

GROUP_FILES = 2048
GROUP_BYTES = 32 << 20
PART_FILES = 256
"""Opened at a time, so that meta works on one part while storage works on the last."""
SMALL_BYTES = 1 << 20
RUN_BYTES = 256 << 10
"""Of new files that share a chain. An update costs a chain as much as 25 small files in it."""
RUNS_FROM_FILES = 256
"""A smaller group is spread file by file, or it would be read back from only a few disks."""


@dataclass(slots=True)
class _Small:
    """A file of one chunk, which needs no pipeline."""

    index: int
    id: int
    content: Content
    data: memoryview


_Failed: TypeAlias = list[tuple[_Small, Exception]]


def groups_of(files: Files) -> Iterator[Group]:
    """Takes from `files` no more than one group ahead."""
    group: Group = []
    size = 0
    mapping = isinstance(files, Mapping)
    for path, data in files.items() if isinstance(files, Mapping) else files:
        view = bytes_of(data)
        size += len(view)
        full = size >= GROUP_BYTES or len(group) + 1 == GROUP_FILES
        # A small write may outlive a cancelled call, and a generator may fill its buffer again.
        if type(view.obj) is not bytes and (len(view) <= SMALL_BYTES or not (mapping or full)):
            view = memoryview(bytes(view))
        group.append((os.fspath(path), view))
        if full:
            yield group
            group, size = [], 0
    if group:
        yield group


async def write_group(connection: Connection, group: Group, mode: int) -> None:
    """Writes every file that can be written, then raises the error of the first that could not."""
    core = connection.core()
    session = await core.sessions.current()
    names = [name for name, _ in group]
    # Our own earlier writes must land before a cut. A handle sees to that.
    truncate = not core.inodes.unsynced()
    request = Open(write=True, create=True, truncate=truncate, mode=mode)
    request.truncate_later = not truncate
    errors: list[BaseException | None] = [None] * len(group)
    latest: dict[int, int] = {}  # Of several names for one file, the last decides what it holds.
    by_handle: set[int] = set()
    parts: list[asyncio.Task[_Failed]] = []
    with session.pinned():
        for start in range(0, len(group), PART_FILES):
            part = group[start : start + PART_FILES]
            beside = _within_runs(part) if len(group) >= RUNS_FROM_FILES else ()
            opened = await open_each(
                connection, session, names[start : start + PART_FILES], request, beside
            )
            small: dict[int, _Small] = {}
            for index, result in enumerate(opened, start):
                if isinstance(result, Exception):
                    errors[index] = result
                    continue
                inode, data = result.inode, group[index][1]
                number, content = inode.id, inode.content
                if (
                    len(data) > min(SMALL_BYTES, content.chunk_bytes)
                    or not (truncate or result.created)
                    or number in latest
                    or number in connection.writing_whole
                    or core.inodes.find(session, number)
                ):
                    by_handle.add(number)
                    small.pop(number, None)
                elif data:
                    small[number] = _Small(index, number, content, data)
                latest[number] = index
            if small:
                parts.append(_write_registered(connection, session, list(small.values())))
        if parts:
            await asyncio.wait(parts)
    for task in parts:
        if task.cancelled():
            raise failure(errno.ENOTCONN, "the client is closed")
        for file, error in task.result():
            if isinstance(error, StaleEpochError):
                by_handle.add(file.id)
            else:
                errors[file.index] = os_error(error)
    others = sorted(latest[number] for number in by_handle)
    writing = (_write_by_handle(connection, *group[index], mode) for index in others)
    for index, outcome in zip(
        others, await asyncio.gather(*writing, return_exceptions=True), strict=True
    ):
        errors[index] = outcome
    raise_first(names, errors)


def _within_runs(part: Group) -> set[int]:
    """The files that are to go on the same chain as the one before."""
    within: set[int] = set()
    room = 0
    for index, (_, data) in enumerate(part):
        size = whole_blocks(len(data))
        # An empty one gains nothing, and may be about to grow large.
        if 0 < size <= room:
            within.add(index)
            room -= size
        else:
            room = RUN_BYTES - size
    return within


def _write_registered(
    connection: Connection, session: Session, files: list[_Small]
) -> asyncio.Task[_Failed]:
    """Keeps handles away from the files until the writes have ended, even if nobody waits."""
    core, registry = connection.core(), connection.writing_whole

    async def write() -> _Failed:
        try:
            with session.pinned():
                return await _write_small(core, connection.caller, session, files)
        finally:
            for file in files:
                del registry[file.id]

    task = core.context.tasks.spawn(write())
    registry.update(dict.fromkeys([file.id for file in files], task))
    return task


async def _write_small(
    core: Core, caller: Caller, session: Session, files: list[_Small]
) -> _Failed:
    context = core.context
    size = sum(len(file.data) for file in files)
    await context.write_budget.take(size)
    try:
        epochs = await outcomes(
            [context.chunks.write(session.id, f.content, 0, [(0, f.data)]) for f in files]
        )
    finally:
        context.write_budget.give(size)
    failed, written = [], []
    for file, epoch in zip(files, epochs, strict=True):
        if isinstance(epoch, Exception):
            if isinstance(epoch, RpcError) and epoch.code == Code.SESSION_EXPIRED:
                session.expire()
            failed.append((file, epoch))
        else:
            written.append((file, epoch))
    published = await run_each(core, caller, session, written, _fill_publish)
    for (file, _), result in zip(written, published, strict=True):
        if isinstance(result, Exception):
            failed.append((file, result))
        elif shared := core.inodes.find(session, file.id):
            shared.record.observe(result.inode)
    return failed


def _fill_publish(operation: Operation, written: tuple[_Small, int]) -> None:
    file, epoch = written
    publish = operation.publish
    operation.at.base, publish.epoch, publish.size = file.id, epoch, len(file.data)


async def _write_by_handle(connection: Connection, name: Name, data: memoryview, mode: int) -> None:
    handle = await connection.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        await handle.write(0, data)
    finally:
        await handle.close()
