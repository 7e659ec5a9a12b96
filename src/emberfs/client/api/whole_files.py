"""Many files read or written whole. Each step of a group shares its frames."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import numpy as np

from emberfs.client.api.arguments import Data, Name, Naming, Path, bytes_of, located
from emberfs.client.api.ranges import Batch, RangeError, Ranges
from emberfs.client.core import Core
from emberfs.client.handle import Handle
from emberfs.proto.meta_pb2 import Caller

Files: TypeAlias = Mapping[Any, Data] | Iterable[tuple[Path, Data]]
Group: TypeAlias = list[tuple[Name, memoryview]]

GROUP_FILES = 1024
GROUP_BYTES = 32 << 20


def names_of(paths: Iterable[Path]) -> list[Name]:
    if isinstance(paths, str | bytes):
        raise TypeError("expected a sequence of paths, not one path; put it in a list")
    return [os.fspath(path) for path in paths]


def groups_of(files: Files) -> Iterator[Group]:
    """Takes from `files` no more than one group ahead."""
    group: Group = []
    size = 0
    mapping = isinstance(files, Mapping)
    for path, data in files.items() if isinstance(files, Mapping) else files:
        view = bytes_of(data)
        size += len(view)
        full = size >= GROUP_BYTES or len(group) + 1 == GROUP_FILES
        if not (mapping or full or type(data) is bytes):
            view = memoryview(bytes(view))  # A generator may fill the same buffer again.
        group.append((os.fspath(path), view))
        if full:
            yield group
            group, size = [], 0
    if group:
        yield group


@asynccontextmanager
async def reading(core: Core, caller: Caller, names: Sequence[Name]) -> AsyncIterator[list[Handle]]:
    handles: dict[int, Handle] = {}

    async def open_one(index: int) -> None:
        with Naming(names[index]):
            handles[index] = await core.open(caller, located(names[index]), os.O_RDONLY)

    try:
        for start in range(0, len(names), GROUP_FILES):
            opening = map(open_one, range(start, min(start + GROUP_FILES, len(names))))
            _raise_first(await asyncio.gather(*opening, return_exceptions=True))
        yield [handles[index] for index in range(len(names))]
    finally:
        for handle in handles.values():
            await handle.close()


async def read_files(core: Core, caller: Caller, names: Sequence[Name]) -> list[bytes]:
    contents: list[bytes] = []
    for start in range(0, len(names), GROUP_FILES):
        group = names[start : start + GROUP_FILES]
        async with reading(core, caller, group) as handles:
            sizes = np.array([handle.size for handle in handles], np.int64)
            ranges = Ranges(np.arange(len(sizes)), np.zeros_like(sizes), sizes)
            try:
                contents += await Batch(core.context, handles, group, ranges).read()
            except RangeError:
                for handle, name in zip(handles, group, strict=True):
                    with Naming(name):
                        contents.append(bytes(await handle.read(0, handle.size, ahead=False)))
    return contents


async def write_group(core: Core, caller: Caller, group: Group, mode: int) -> None:
    async def write_one(name: Name, data: memoryview) -> None:
        with Naming(name):
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            handle = await core.open(caller, located(name), flags, mode)
            try:
                await handle.write(0, data)
            finally:
                await handle.close()

    writing = (write_one(name, data) for name, data in dict(group).items())
    _raise_first(await asyncio.gather(*writing, return_exceptions=True))


def _raise_first(outcomes: Iterable[object]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
