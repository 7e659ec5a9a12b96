"""This machine's files, as one side of a copy. Bulk work runs in threads."""

import asyncio
import errno
import os
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from io import FileIO
from typing import TypeVar

from emberfs.cli.files.side import Data, Reader, Writer, kept_mode

T = TypeVar("T")
_FILES_PER_SYNC = 16


class LocalSide:
    async def stat(self, path: str, *, follow: bool) -> os.stat_result:
        return os.stat(path, follow_symlinks=follow)

    async def entries(self, path: str) -> list[tuple[str, os.stat_result]]:
        return await _in_thread(path, lambda: _entries(path))

    async def readlink(self, path: str) -> str:
        return os.readlink(path)

    async def read_files(self, paths: Sequence[str]) -> Sequence[Data]:
        return await _in_thread(paths[0], lambda: [_read_file(path) for path in paths])

    @asynccontextmanager
    async def reading(self, path: str) -> AsyncIterator[Reader]:
        with FileIO(path) as file:
            yield _File(path, file)

    async def write_files(self, files: Mapping[str, Data]) -> None:
        await _in_thread(next(iter(files)), lambda: _write_files(list(files.items())))

    @asynccontextmanager
    async def writing(self, path: str) -> AsyncIterator[Writer]:
        with _create(path) as file:
            yield _File(path, file)
            await _in_thread(path, lambda: os.fsync(file.fileno()))

    async def symlink(self, target: str, path: str) -> None:
        os.symlink(target, path)

    async def mkdir(self, path: str) -> None:
        os.mkdir(path, 0o700)

    async def keep_attributes(self, path: str, source: os.stat_result) -> None:
        is_link = stat.S_ISLNK(source.st_mode)
        os.utime(path, ns=(time.time_ns(), source.st_mtime_ns), follow_symlinks=not is_link)
        if not is_link:
            os.chmod(path, kept_mode(source))

    async def rename(self, path: str, to: str) -> None:
        os.rename(path, to)

    async def remove(self, path: str) -> None:
        os.remove(path)

    async def sync(self, directory: str) -> None:
        await _in_thread(directory, lambda: _sync_directory(directory))


class _File:
    def __init__(self, path: str, file: FileIO) -> None:
        self._path = path
        self._file = file

    async def readinto(self, buffer: memoryview, /) -> int:
        return await _in_thread(self._path, lambda: self._file.readinto(buffer)) or 0

    async def write(self, data: Data, /) -> int:
        await _in_thread(self._path, lambda: write_all(self._file, data))
        return len(data)

    async def skip(self, length: int, /) -> None:
        with _naming(self._path):
            self._file.truncate(self._file.seek(length, os.SEEK_CUR))


async def _in_thread(path: str, work: Callable[[], T]) -> T:
    running = asyncio.get_running_loop().run_in_executor(None, work)
    with _naming(path):
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the clean-up must not close or remove files under it.
            await asyncio.gather(running, return_exceptions=True)
            raise


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def _entries(path: str) -> list[tuple[str, os.stat_result]]:
    with os.scandir(path) as listing:
        found = []
        for entry in listing:
            # Removed since it was listed, which is no different from just before.
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.stat(follow_symlinks=False)))
    return found


def _read_file(path: str) -> bytes:
    with _naming(path), FileIO(path) as file:
        return file.readall()


def _create(path: str) -> FileIO:
    return FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w")


def write_all(file: FileIO, data: Data) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


def _write_files(files: list[tuple[str, Data]]) -> None:
    # Syncs that follow one another share a journal commit.
    for first in range(0, len(files), _FILES_PER_SYNC):
        with ExitStack() as stack:
            written = []
            for path, data in files[first : first + _FILES_PER_SYNC]:
                with _naming(path):
                    written.append((path, stack.enter_context(_create(path))))
                    write_all(written[-1][1], data)
            for path, file in written:
                with _naming(path):
                    os.fsync(file.fileno())


def _sync_directory(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        # A directory that may be written but not read cannot be opened to sync it alone.
        os.sync()
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
