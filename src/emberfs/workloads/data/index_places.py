"""Where an index may be kept: in the cluster, or in this machine's cache."""

import errno
import fcntl
import hashlib
import os
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from emberfs import Client

FOLDER = ".emberfs-index"

_UNUSABLE = frozenset(
    {
        *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT),
        *(errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENOLCK),
    }
)


def is_unusable(error: OSError) -> bool:
    """Whether the error is about this place only, as opposed to an outage."""
    return error.errno in _UNUSABLE


@dataclass(frozen=True)
class Place:
    """A path in the cluster or, without a client, on this machine."""

    fs: Client | None
    path: str

    def read(self) -> bytes:
        """Empty if there is nothing that this user can read."""
        try:
            if self.fs:
                return self.fs.read_files([self.path])[0]
            with open(self.path, "rb") as file:
                return file.read()
        except OSError as error:
            if not is_unusable(error):
                raise
            return b""

    def write(self, data: bytes) -> None:
        partial = f"{self.path}.{secrets.token_hex(4)}.partial"
        try:
            with self._open(partial, "xb") as file:
                file.write(data)
            self._system.replace(partial, self.path)
        except BaseException:
            with suppress(OSError):
                self._system.remove(partial)
            raise

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        """Raises BlockingIOError rather than wait. The lock only saves work, and guards nothing."""
        self._system.makedirs(posixpath.dirname(self.path), exist_ok=True)
        path, operation = f"{self.path}.lock", fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
        with self._open(path, "ab") as file:
            if self.fs:
                file.flock(operation)
            else:
                fcntl.flock(file, operation)
            try:
                yield
            finally:
                with suppress(OSError):
                    self._system.remove(path)

    @property
    def _system(self) -> Any:
        return self.fs or os

    def _open(self, path: str, mode: str) -> Any:
        return self.fs.open(path, mode) if self.fs else open(path, mode)


def places_for(fs: Client, name: str, kind: str, index_dir: str | None) -> list[Place]:
    """The best first."""
    directory, base = posixpath.split(name)
    whole = posixpath.normpath(posixpath.join("/", name))
    if index_dir is not None:
        return [Place(fs, posixpath.join(index_dir, _file_name(whole, kind)))]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [
        Place(fs, posixpath.join(directory, FOLDER, _file_name(base, kind))),
        Place(None, os.path.join(cache, "emberfs", "indexes", _file_name(fs.url + whole, kind))),
    ]


def _file_name(name: str, kind: str) -> str:
    """Hashed, since a shard's own name may already be as long as a name can be."""
    return f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.{kind}-index"
