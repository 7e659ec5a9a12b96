"""Open files, where a plain `emberfs.File` is not enough."""

import errno
import io
import os
import posixpath
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from emberfs import Client, File

T = TypeVar("T")

is_staged = re.compile(r"\.ember-staged-[0-9a-f]{32}").fullmatch


def with_parents(client: Client, path: str, create: Callable[[], T]) -> T:
    """Programs that were written for object stores make no directories."""
    try:
        return create()
    except FileNotFoundError:
        client.makedirs(posixpath.dirname(path), exist_ok=True)
        return create()


def open_binary(client: Client, path: str, mode: str, permissions: int = 0o666) -> File:
    def attempt() -> File:
        file = client.open(path, mode, permissions=permissions)
        assert isinstance(file, File)
        return file

    return attempt() if "r" in mode else with_parents(client, path, attempt)


class Text(io.TextIOWrapper):
    def __del__(self) -> None:
        """Leaves the closing to the file beneath, which reports a failure. `io` would hide it."""


class Writer(io.BufferedIOBase):
    """Closes the file beneath a compressor too, which gzip leaves to the garbage collector.

    There, a failure to store the data would reach nobody.
    """

    def __init__(self, file: File, compress: Callable[[File], Any] | None) -> None:
        self._file = file
        self._stream: Any = file
        self._closed = False
        self.mode = file.mode
        if compress:
            self._stream = compress(file)

    @property
    def closed(self) -> bool:
        return self._closed

    def readable(self) -> bool:
        return self._stream is self._file and self._file.readable()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream is self._file

    def write(self, data: Any, /) -> int:
        return int(self._stream.write(data))

    def read(self, size: int | None = -1, /) -> bytes:
        return bytes(self._stream.read(size))

    def read1(self, size: int = -1, /) -> bytes:
        return bytes(self._stream.read1(size))

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return int(self._stream.seek(offset, whence))

    def tell(self) -> int:
        return int(self._stream.tell())

    def truncate(self, size: int | None = None, /) -> int:
        return int(self._stream.truncate(size))

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                self._stream.close()
            finally:
                self._file.close()

    def __del__(self) -> None:
        """As for `Text`."""


class StagedWriter(Writer):
    """Written under a temporary name beside `path`, which it takes at `commit`."""

    def __init__(
        self, client: Client, path: str, mode: str, compress: Callable[[File], Any] | None = None
    ) -> None:
        if "a" in mode or "r" in mode:
            raise ValueError(
                f"mode {mode!r} changes {path!r} in place, which cannot wait for a commit; "
                "use mode w or x, or autocommit=True"
            )
        permissions = _permissions_to_keep(client, path, mode)
        self.name = self.path = path
        self._client = client
        self._replaces = "x" not in mode
        self._temporary = posixpath.join(posixpath.dirname(path), f".ember-staged-{token_hex(16)}")
        self._outcome: str | None = None
        self._failure: BaseException | None = None
        first_permissions = 0o666 if permissions is None else 0o600
        super().__init__(open_binary(client, self._temporary, mode, first_permissions), compress)
        self._permissions = permissions

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._failure = error
            raise

    def close(self) -> None:
        try:
            super().close()
        except BaseException as error:
            self._failure = error
            raise

    def commit(self) -> None:
        if self._outcome == "committed":
            return
        if self._outcome:
            raise ValueError(f"{self.path!r} was discarded; write it again")
        self.close()
        if self._failure:
            # Also when the caller has caught that error: a part must not replace a whole.
            message = "not committed, since writing it failed; discard it and write it again"
            raise OSError(errno.EIO, message, self.path) from self._failure
        if self._permissions is not None:
            self._client.chmod(self._temporary, self._permissions)
        self._client.rename(self._temporary, self.path, overwrite=self._replaces)
        self._outcome = "committed"

    def discard(self) -> None:
        if not self._outcome:
            with suppress(OSError):
                self.close()
            with suppress(FileNotFoundError):
                self._client.remove(self._temporary)
            self._outcome = "discarded"


def _permissions_to_keep(client: Client, path: str, mode: str) -> int | None:
    """Raises now what opening the file itself would, rather than after all the writing."""
    try:
        found = client.stat(path).st_mode
    except FileNotFoundError:
        return None
    if "x" in mode:
        refusal = errno.EEXIST
    elif stat.S_ISDIR(found):
        refusal = errno.EISDIR
    elif not client.access(path, os.W_OK):
        refusal = errno.EACCES
    else:
        return found & 0o777
    raise OSError(refusal, os.strerror(refusal), path)


class CachedReader(AbstractBufferedFile):
    """For callers that ask for one of fsspec's own caches, as `blockcache::` does."""

    def __init__(self, fs: Any, file: File, **options: Any) -> None:
        self._file = file
        super().__init__(fs, file.name, "rb", size=file.stat().st_size, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.pread(max(end - start, 0), start)

    def close(self) -> None:
        super().close()
        self._file.close()
