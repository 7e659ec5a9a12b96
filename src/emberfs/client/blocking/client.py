"""The blocking client."""

import io
import operator
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, AnyStr, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, overload

from emberfs.client.api import client as aio
from emberfs.client.api.arguments import Data, Mode, Path
from emberfs.client.api.listing import Listing, walk_steps
from emberfs.client.api.path_reads import names_of
from emberfs.client.api.path_writes import Files, groups_of
from emberfs.client.api.ranges import Numbers
from emberfs.client.api.values import DirEntry
from emberfs.client.blocking import ending
from emberfs.client.blocking.file import File, close_together
from emberfs.client.blocking.loop import blocking, can_wait, run
from emberfs.client.blocking.stream import BUFFER_BYTES
from emberfs.client.blocking.text import TextFile

T = TypeVar("T")
P = ParamSpec("P")

BinaryMode = Literal["rb", "wb", "xb", "ab", "r+b", "w+b", "x+b", "a+b", "rb+", "wb+", "xb+", "ab+"]
TextMode = Literal["r", "w", "x", "a", "r+", "w+", "x+", "a+", "rt", "wt", "xt", "at"]


def connect(
    url: str | None = None, *, token: str | None = None, timeout: float = aio.TIMEOUT_SECONDS
) -> "Client":
    """Connects to `url`, else to EMBERFS_CLUSTER, else to the running local cluster.

    A call that makes no progress for `timeout` seconds raises TimeoutError.
    """
    return Client(run(aio.connect(url, token=token, timeout=timeout)))


class Entries(Generic[AnyStr]):
    """What `scandir` returns: an iterator and, like that of `os`, a context manager."""

    def __init__(self, client: "Client", path: AnyStr) -> None:
        self._client: Client = client
        self._listing: Listing[AnyStr] = Listing(client._aio._connection, path)
        self._page: Iterator[DirEntry[AnyStr]] = iter(run(self._listing.entries()))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry[AnyStr]:
        while (entry := next(self._page, None)) is None:
            if not self._listing.more:
                raise StopIteration
            self._page = iter(run(self._listing.entries()))
        return entry

    def close(self) -> None:
        self._page, self._listing.more = iter(()), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    """From `connect`. Threads may share it; it survives fork, and pickles."""

    def __init__(self, client: aio.Client) -> None:
        self._aio = client
        ending.clients.add(self)

    @property
    def url(self) -> str:
        return self._aio.url

    @property
    def closed(self) -> bool:
        return self._aio.closed

    stat = blocking(aio.Client.stat)
    lstat = blocking(aio.Client.lstat)
    exists = blocking(aio.Client.exists)
    lexists = blocking(aio.Client.lexists)
    isdir = blocking(aio.Client.isdir)
    isfile = blocking(aio.Client.isfile)
    islink = blocking(aio.Client.islink)
    access = blocking(aio.Client.access)
    getsize = blocking(aio.Client.getsize)
    mkdir = blocking(aio.Client.mkdir)
    makedirs = blocking(aio.Client.makedirs)
    symlink = blocking(aio.Client.symlink)
    link = blocking(aio.Client.link)
    rename = blocking(aio.Client.rename)
    replace = blocking(aio.Client.replace)
    remove = unlink = blocking(aio.Client.remove)
    rmdir = blocking(aio.Client.rmdir)
    rmtree = blocking(aio.Client.rmtree)
    chmod = blocking(aio.Client.chmod)
    chown = blocking(aio.Client.chown)
    utime = blocking(aio.Client.utime)
    truncate = blocking(aio.Client.truncate)
    getxattr = blocking(aio.Client.getxattr)
    listxattr = blocking(aio.Client.listxattr)
    setxattr = blocking(aio.Client.setxattr)
    removexattr = blocking(aio.Client.removexattr)
    statvfs = blocking(aio.Client.statvfs)
    layout = blocking(aio.Client.layout)
    set_layout = blocking(aio.Client.set_layout)
    unsaved_files = blocking(aio.Client.unsaved_files)

    def readlink(self, path: AnyStr | os.PathLike[AnyStr]) -> AnyStr:
        return run(self._aio.readlink(path))

    def listdir(self, path: AnyStr | os.PathLike[AnyStr]) -> list[AnyStr]:
        """The names, in byte order."""
        return run(self._aio.listdir(path))

    def scandir(self, path: AnyStr | os.PathLike[AnyStr]) -> Entries[AnyStr]:
        """The entries with their attributes, in byte order, a page at a time."""
        return Entries(self, os.fspath(path))

    def walk(
        self,
        top: AnyStr | os.PathLike[AnyStr],
        topdown: bool = True,
        onerror: Callable[[OSError], Any] | None = None,
        followlinks: bool = False,
    ) -> Iterator[tuple[AnyStr, list[AnyStr], list[AnyStr]]]:
        for level in walk_steps(os.fspath(top), topdown, onerror, followlinks):
            if level.listed:
                yield level.path, level.directories, level.files
            else:
                run(level.read(self._aio._connection))

    @overload
    def open(
        self, path: Path, mode: BinaryMode, buffering: int = -1, *, permissions: int = 0o666
    ) -> File: ...

    @overload
    def open(
        self,
        path: Path,
        mode: TextMode = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        permissions: int = 0o666,
    ) -> TextFile: ...

    @overload
    def open(self, path: Path, mode: str, *args: Any, **options: Any) -> File | TextFile: ...

    def open(
        self,
        path: Path,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *,
        permissions: int = 0o666,
    ) -> File | TextFile:
        """As the built-in, with UTF-8 by default. A new file gets `permissions`, less the umask."""
        # All is checked first, since opening may empty the file.
        binary, buffering = Mode.parse(mode).binary, operator.index(buffering)
        if binary and (encoding, errors, newline) != (None, None, None):
            raise ValueError("binary mode takes no encoding, errors or newline")
        if not binary and not buffering:
            raise ValueError("can't have unbuffered text I/O")
        encoding = encoding or "utf-8"
        if not binary:
            io.TextIOWrapper(io.BytesIO(), encoding, errors, newline)
        buffer_bytes = BUFFER_BYTES if buffering < 0 or buffering == 1 else buffering
        binary_mode = mode if binary else mode.replace("t", "") + "b"
        opened = run(self._aio.open(path, binary_mode, permissions=permissions))
        file = File(self, opened, buffer_bytes)
        return file if binary else TextFile(file, mode, encoding, errors, newline, buffering == 1)

    def read_files(self, paths: Iterable[Path]) -> list[bytes]:
        """The files' contents, in order. Raises the error of the first that cannot be opened."""
        return run(self._aio.read_files(names_of(paths)))

    def write_files(self, files: Files, *, permissions: int = 0o666) -> None:
        """Creates or overwrites files, durably, from a mapping or from (path, data) pairs.

        It is not atomic: after an error, some of the other files have been written.
        """
        # `files` is consumed on this thread, since a generator may block, or call this client.
        for group in groups_of(files):
            run(self._aio._write_group(group, permissions))

    def read_ranges(
        self,
        files: Sequence[Path | File],
        offsets: Numbers,
        lengths: Numbers | int,
        *,
        which: Numbers | None = None,
    ) -> list[bytes]:
        """One batch over paths or open files. Range i is of files[i], or of files[which[i]]."""
        distinct, ranges = aio.distinct_files(files, offsets, lengths, which)
        return run(self._aio._read_ranges(_unwrapped(distinct), ranges))

    def readinto_ranges(
        self,
        out: Data,
        files: Sequence[Path | File],
        offsets: Numbers,
        lengths: Numbers | int,
        *,
        which: Numbers | None = None,
    ) -> int:
        """As `read_ranges`, packed back to back into `out`. Returns the number of bytes."""
        distinct, ranges = aio.distinct_files(files, offsets, lengths, which)
        return run(self._aio._readinto_ranges(out, _unwrapped(distinct), ranges))

    def run_async(
        self,
        function: Callable[Concatenate[aio.Client, P], Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Awaits `function(client, ...)`, where `client` is this one as `emberfs.aio` has it.

        It runs on the thread that all of the process's clients share, so it must not block.
        """
        return run(function(self._aio, *args, **kwargs))

    @contextmanager
    def register_buffer(self, buffer: Data) -> Iterator[None]:
        """Within the block, RDMA reads land in `buffer`, or any part of it, with no copy.

        Over TCP it changes nothing.
        """
        registration, process = ExitStack(), os.getpid()

        async def begin() -> None:
            registration.enter_context(self._aio._registered(buffer))

        async def end() -> None:
            registration.close()

        try:
            run(begin())
            yield
        finally:
            if process == os.getpid() and can_wait():
                run(end(), see_through=True)

    def close(self) -> None:
        """Closes the client's files, durably, and ends its session."""
        files = self._open_files()

        def close_files() -> None:
            if errors := close_together(files):
                raise errors[0]

        with ExitStack() as steps:
            steps.callback(self._disconnect, for_good=True)
            steps.callback(close_files)
            for file in files:
                steps.callback(file._stop_writing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<emberfs.Client {self.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._aio,)

    def _open_files(self) -> list[File]:
        files = [file for file in ending.members(ending.files) if isinstance(file, File)]
        return [f for f in files if f._aio._connection is self._aio._connection and not f.closed]

    def _disconnect(self, *, for_good: bool) -> None:
        connection = self._aio._connection
        connection.closed |= for_good
        if connection.active:
            run(connection.disconnect(), see_through=True)

    def _before_exit(self) -> None:
        if self._aio._connection.active:
            run(self._aio._connection.save_writes(), see_through=True)

    def _at_exit(self) -> None:
        unsettled = [f for f in self._open_files() if f._aio.writable() or f._aio._locked()]
        for error in close_together(unsettled):
            ending.report(error)
        self._disconnect(for_good=False)  # A worker's exit handlers may still use the client.


def _unwrapped(files: list[Path | File]) -> list[Any]:
    for file in files:
        if isinstance(file, File) and file._accepts_writes:
            file.flush()
    return [file._aio if isinstance(file, File) else file for file in files]
