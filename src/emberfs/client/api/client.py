"""The client for asyncio."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, AnyStr, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from emberfs.client.api.arguments import (
    Data,
    Mode,
    Name,
    Naming,
    Path,
    masked,
    writable_bytes_of,
)
from emberfs.client.api.connection import Connection
from emberfs.client.api.file import File
from emberfs.client.api.listing import Listing, walk_steps
from emberfs.client.api.namespace import Namespace
from emberfs.client.api.path_reads import names_of, read_batch, read_files
from emberfs.client.api.path_writes import Files, Group, groups_of, write_group
from emberfs.client.api.ranges import Batch, Numbers, Ranges
from emberfs.client.api.values import DirEntry
from emberfs.client.handle import Handle

T = TypeVar("T")
P = ParamSpec("P")

TIMEOUT_SECONDS = 60.0


async def connect(
    url: str | None = None, *, token: str | None = None, timeout: float = TIMEOUT_SECONDS
) -> "Client":
    """Connects to `url`, else to EMBERFS_CLUSTER, else to the running local cluster.

    A call that makes no progress for `timeout` seconds raises TimeoutError.
    """
    client = Client(Connection.find(url, token, timeout))
    try:
        await client._connection.core().connect()
    except BaseException:
        await client.close()
        raise
    return client


class Client(Namespace):
    """From `connect`. It serves one event loop at a time, and any call may be cancelled."""

    @property
    def url(self) -> str:
        return self._connection.url

    @property
    def closed(self) -> bool:
        return self._connection.closed

    async def close(self) -> None:
        """Makes the files that are still open durable, and ends the session."""
        self._connection.closed = True
        await self._connection.disconnect()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<emberfs.aio.Client {self.url}>"

    async def open(self, path: Path, mode: str = "rb", *, permissions: int = 0o666) -> File:
        """Opens a file in a binary mode. A new one gets `permissions`, less the umask."""
        access, connection = Mode.parse(mode), self._connection
        if not access.binary:
            raise ValueError(f"emberfs.aio opens files as bytes only; add 'b' to the mode {mode!r}")
        permissions = masked(permissions) if access.flags & os.O_CREAT else 0
        with Naming(path):
            core = connection.core()
        handle = await connection.open(path, access.flags, permissions)
        position = handle.size if access.appends else 0
        file = File(connection, os.fspath(path), mode, handle.id, position)
        file._attach(core, handle)
        if access.writable:
            connection.unsaved.opened(
                file.name, emptied=bool(access.flags & os.O_TRUNC) or handle.created
            )
        return file

    async def listdir(self, path: AnyStr | os.PathLike[AnyStr]) -> list[AnyStr]:
        """The names, in byte order."""
        listing = Listing(self._connection, os.fspath(path))
        names = await listing.names()
        while listing.more:
            names += await listing.names()
        return names

    async def scandir(self, path: AnyStr | os.PathLike[AnyStr]) -> AsyncIterator[DirEntry[AnyStr]]:
        """The entries with their attributes, in byte order, a page at a time."""
        listing = Listing(self._connection, os.fspath(path))
        while listing.more:
            for entry in await listing.entries():
                yield entry

    async def walk(
        self,
        top: AnyStr | os.PathLike[AnyStr],
        topdown: bool = True,
        onerror: Callable[[OSError], Any] | None = None,
        followlinks: bool = False,
    ) -> AsyncIterator[tuple[AnyStr, list[AnyStr], list[AnyStr]]]:
        for level in walk_steps(os.fspath(top), topdown, onerror, followlinks):
            if level.listed:
                yield level.path, level.directories, level.files
            else:
                await level.read(self._connection)

    async def read_files(self, paths: Iterable[Path]) -> list[bytes]:
        """The files' contents, in order. Raises the error of the first that cannot be opened."""
        return await read_files(self._connection, names_of(paths))

    async def write_files(self, files: Files, *, permissions: int = 0o666) -> None:
        """Creates or overwrites files, durably, from a mapping or from (path, data) pairs.

        It is not atomic: after an error, some of the other files have been written.
        """
        for group in groups_of(files):
            await self._write_group(group, permissions)

    async def read_ranges(
        self,
        files: Sequence[Path | File],
        offsets: Numbers,
        lengths: Numbers | int,
        *,
        which: Numbers | None = None,
    ) -> list[bytes]:
        """One batch over paths or open files. Range i is of files[i], or of files[which[i]]."""
        return await self._read_ranges(*distinct_files(files, offsets, lengths, which))

    async def readinto_ranges(
        self,
        out: Data,
        files: Sequence[Path | File],
        offsets: Numbers,
        lengths: Numbers | int,
        *,
        which: Numbers | None = None,
    ) -> int:
        """As `read_ranges`, packed back to back into `out`. Returns the number of bytes."""
        return await self._readinto_ranges(out, *distinct_files(files, offsets, lengths, which))

    async def unsaved_files(self) -> list[Name]:
        """The paths, as given to `open`, of files that are open for writing or failed to close."""
        return self._connection.unsaved.names()

    async def run_async(
        self,
        function: Callable[Concatenate["Client", P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Awaits `function(self, ...)`, as the blocking client's call of this name does."""
        return await function(self, *args, **kwargs)

    @asynccontextmanager
    async def register_buffer(self, buffer: Data) -> AsyncIterator[None]:
        """Within the block, RDMA reads land in `buffer`, or any part of it, with no copy.

        Over TCP it changes nothing.
        """
        with self._registered(buffer):
            yield

    def _registered(self, buffer: Data) -> AbstractContextManager[None]:
        return self._connection.core().frames.registered(writable_bytes_of(buffer))

    async def _write_group(self, group: Group, permissions: int) -> None:
        await write_group(self._connection, group, masked(permissions))

    async def _read_ranges(self, distinct: list[Path | File], ranges: Ranges) -> list[bytes]:
        return await self._run_batch(distinct, ranges, Batch.read)

    async def _readinto_ranges(self, out: Data, distinct: list[Path | File], ranges: Ranges) -> int:
        view = writable_bytes_of(out)
        return await self._run_batch(distinct, ranges, lambda batch: batch.readinto(view))

    async def _run_batch(
        self, files: list[Path | File], ranges: Ranges, read: Callable[[Batch], Awaitable[T]]
    ) -> T:
        handles: dict[int, Handle] = {}
        for index, file in enumerate(files):
            if isinstance(file, File):
                if file._connection is not self._connection:
                    raise ValueError(f"{file.name!r} was opened by another client; use that one")
                file._require(read=True)
                with file._naming:
                    handles[index] = await file._opened()
        names = [file.name if isinstance(file, File) else os.fspath(file) for file in files]
        return await read_batch(self._connection, names, handles, ranges, read)


def distinct_files(
    files: Sequence[Any], offsets: Numbers, lengths: Numbers | int, which: Numbers | None
) -> tuple[list[Any], Ranges]:
    """The files that a batch touches, each once, and the ranges with indexes into those."""
    if isinstance(files, str | bytes):
        raise TypeError("expected a sequence of files, not one path; put it in a list")
    if which is None:
        slots = {file: slot for slot, file in enumerate(dict.fromkeys(files))}
        which = np.fromiter(map(slots.__getitem__, files), np.int64)
        return list(slots), Ranges.parse(offsets, lengths, which)
    ranges = Ranges.parse(offsets, lengths, which)
    used, slot_of = np.unique(np.asarray(ranges.which), return_inverse=True)
    if len(used) and not 0 <= used[0] <= used[-1] < len(files):
        raise ValueError(f"`which` must hold indexes into the {len(files)} files")
    return [files[i] for i in used.tolist()], Ranges(slot_of, ranges.offsets, ranges.lengths)
