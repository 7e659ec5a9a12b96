"""The cluster's files, as one side of a copy."""

import os
import stat
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from emberfs.cli.files.side import Data, Reader, Writer, kept_mode

if TYPE_CHECKING:
    from emberfs.aio import Client, File


class ClusterSide:
    def __init__(self, fs: "Client") -> None:
        self._fs = fs

    async def stat(self, path: str, *, follow: bool) -> os.stat_result:
        return await (self._fs.stat(path) if follow else self._fs.lstat(path))

    async def entries(self, path: str) -> list[tuple[str, os.stat_result]]:
        listing = self._fs.scandir(path)
        return [(entry.name, entry.stat(follow_symlinks=False)) async for entry in listing]

    async def readlink(self, path: str) -> str:
        return await self._fs.readlink(path)

    async def read_files(self, paths: Sequence[str]) -> Sequence[Data]:
        return await self._fs.read_files(paths)

    @asynccontextmanager
    async def reading(self, path: str) -> AsyncIterator[Reader]:
        async with await self._fs.open(path, "rb") as file:
            yield file

    async def write_files(self, files: Mapping[str, Data]) -> None:
        await self._fs.write_files(files, permissions=0o600)

    @asynccontextmanager
    async def writing(self, path: str) -> AsyncIterator[Writer]:
        async with await self._fs.open(path, "xb", permissions=0o600) as file:
            yield _Writer(file)

    async def symlink(self, target: str, path: str) -> None:
        await self._fs.symlink(target, path)

    async def mkdir(self, path: str) -> None:
        await self._fs.mkdir(path, 0o700)

    async def keep_attributes(self, path: str, source: os.stat_result) -> None:
        is_link = stat.S_ISLNK(source.st_mode)
        times = (time.time_ns(), source.st_mtime_ns)
        await self._fs.utime(path, ns=times, follow_symlinks=not is_link)
        if not is_link:
            await self._fs.chmod(path, kept_mode(source))

    async def rename(self, path: str, to: str) -> None:
        await self._fs.rename(path, to)

    async def remove(self, path: str) -> None:
        await self._fs.remove(path)

    async def sync(self, directory: str) -> None:
        """A change of names is durable as soon as it returns."""


class _Writer:
    def __init__(self, file: "File") -> None:
        self._file = file

    async def write(self, data: Data, /) -> int:
        return await self._file.write(data)

    async def skip(self, length: int, /) -> None:
        await self._file.truncate(await self._file.seek(length, os.SEEK_CUR))
