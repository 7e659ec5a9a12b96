"""The driver: its options, and all that reads or writes data."""

import io
import os
import posixpath
import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem

from emberfs import Client
from emberfs.address import SCHEME
from emberfs.workloads.filesystem import instances
from emberfs.workloads.filesystem.batches import for_each, raise_first, read_slices
from emberfs.workloads.filesystem.files import (
    CachedReader,
    StagedWriter,
    Text,
    Writer,
    open_binary,
    with_parents,
)
from emberfs.workloads.filesystem.names import Names, Paths
from emberfs.workloads.filesystem.transfers import settled
from emberfs.workloads.filesystem.urls import PathLike, split_url

Bounds = int | Iterable[int | None] | None

TIMEOUT_SECONDS = 60.0
# What libraries pass to every driver. Any other option is a slip, and may be meant as `cluster`.
_IGNORED_OPTIONS = frozenset(
    {"asynchronous", "auto_mkdir", "listings_expiry_time", "max_paths", "use_listings_cache"}
)
_CREATE_MODES = {"overwrite": "wb", "create": "xb"}


class EmberFileSystem(Names, metaclass=instances.Instances):
    """emberfs for fsspec: on `client`, or on one made as `emberfs.connect` does."""

    protocol = "ember"
    _extra_tokenize_attributes = ("_environment",)

    def __init__(
        self,
        client: Client | None = None,
        *,
        cluster: str | None = None,
        token: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() - _IGNORED_OPTIONS):
            raise TypeError(
                f"ember:// has no storage option {unknown[0]!r}; use cluster, token or timeout"
            )
        super().__init__(use_listings_cache=False)
        by_default = client is None and not cluster
        if client is None:
            seconds = TIMEOUT_SECONDS if timeout is None else float(timeout)
            client = instances.shared_client(cluster, token, seconds)
        elif not isinstance(client, Client):
            raise TypeError("the first argument is an emberfs.Client; pass a URL as cluster=")
        elif (cluster, token, timeout) != (None, None, None):
            raise TypeError("a client has its own cluster, token and timeout; leave those out")
        self._client = client
        self._prefix = SCHEME if by_default else client.url

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        cluster = split_url(path)[0]
        return {"cluster": cluster} if cluster else {}

    def unstrip_protocol(self, name: str) -> str:
        return self._prefix + self._path(name)

    @classmethod
    def current(cls) -> Self:
        """The default instance. The latest one, which fsspec gives, may hold another's token."""
        return cls()

    @classmethod
    def clear_instance_cache(cls) -> None:
        super().clear_instance_cache()
        instances.clients.clear()

    def to_dict(self, **options: Any) -> dict[str, Any]:
        described: dict[str, Any] = super().to_dict(**options)
        if not options.get("include_password", True):
            described.pop("token", None)
        return described

    def __repr__(self) -> str:
        return f"<EmberFileSystem {self._client.url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # With the client, since the receiver's default cluster may be another.
        return type(self), (self._client,), {"_fs_token_": self._fs_token, "_prefix": self._prefix}

    def open(
        self,
        path: PathLike,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        path = self._path(path)
        if "b" not in mode:
            text = [kwargs.pop(name, None) for name in ("encoding", "errors", "newline")]
            text[0] = text[0] or "utf-8"
            io.TextIOWrapper(io.BytesIO(), *text)  # Checked first: opening may empty the file.
            binary_mode = mode.replace("t", "") + "b"
            binary = self.open(path, binary_mode, block_size, cache_options, compression, **kwargs)
            # Written through, so that a commit or the process's exit finds all of it beneath.
            return Text(binary, text[0], text[1], text[2], write_through=True)
        codec = get_compression(path, compression)
        kwargs.setdefault("autocommit", not self._intrans)
        compress = partial(compr[codec], mode=mode.strip("b")[:1]) if codec else None
        return self._open(path, mode, block_size, cache_options, compress=compress, **kwargs)

    def _open(
        self,
        path: PathLike,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        *,
        autocommit: bool = True,
        cache_type: str | None = None,
        compress: Any = None,
        **kwargs: Any,
    ) -> Any:
        path = self._path(path)
        reading = "r" in mode and "+" not in mode
        if not (reading or autocommit):
            staged = StagedWriter(self._client, path, mode, compress)
            if self._intrans:
                self.transaction.files.append(staged)
            return staged
        file: Any = open_binary(self._client, path, mode)
        file.fs, file.path = self, path
        if not reading:
            return Writer(file, compress) if compress else file
        if cache_type:
            file = CachedReader(
                self,
                file,
                block_size=block_size,
                cache_type=cache_type,
                cache_options=cache_options,
            )
        else:
            file.size = file.stat().st_size
        return compress(file) if compress else file

    def cat_file(
        self, path: PathLike, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> Any:
        return self.cat_ranges([path], [start], [end], on_error="raise")[0]

    def cat_ranges(
        self,
        paths: Iterable[PathLike],
        starts: Bounds,
        ends: Bounds,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[bytes | OSError]:
        """One batch. Bounds are those of a slice. An outage raises, whatever `on_error` says."""
        if isinstance(paths, str | bytes):
            raise TypeError("expected a list of paths, not one path; put it in a list")
        given = list(paths)
        stripped = {each: self._path(each) for each in set(given)}
        count = len(given)
        names = [stripped[each] for each in given]
        pieces = read_slices(self._client, names, _bounds(starts, count), _bounds(ends, count))
        if on_error != "return":
            raise_first(pieces)
        return list(pieces)

    def cat(
        self,
        path: Paths,
        recursive: bool = False,
        on_error: str = "raise",
        start: int | None = None,
        end: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """One batch. Directories that a pattern or the recursion finds are left out."""
        single = isinstance(path, str | bytes | os.PathLike)
        given = self._paths(path)
        paths = self._matches(given, kwargs.get("maxdepth"))
        if recursive:
            below = (self.find(each, kwargs.get("maxdepth")) or [each] for each in paths)
            paths = [each for found in below for each in found]
        if single and paths == given and not (recursive and self.isdir(paths[0])):
            return self.cat_file(paths[0], start, end)
        named = set() if recursive else set(given)
        contents = {
            each: piece
            for each, piece in zip(paths, self.cat_ranges(paths, start, end), strict=True)
            if each in named or not isinstance(piece, IsADirectoryError)
        }
        if on_error == "raise":
            raise_first(contents.values())
        if on_error == "omit":
            return {each: data for each, data in contents.items() if isinstance(data, bytes)}
        return contents

    def pipe_file(self, path: PathLike, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        path, file_mode = self._path(path), _file_mode(mode)
        if file_mode == "wb" and not self._intrans:
            with_parents(self._client, path, partial(self._client.write_files, {path: value}))
        else:
            self._write_whole(path, file_mode, lambda file: file.write(value))

    def pipe(self, path: Any, value: Any = None, mode: str = "overwrite", **kwargs: Any) -> None:
        """A mapping of paths to contents is one batch."""
        if not isinstance(path, Mapping):
            self.pipe_file(path, value, mode)
        elif _file_mode(mode) == "xb" or self._intrans:
            for each, data in path.items():
                self.pipe_file(each, data, mode)
        else:
            files = {self._path(each): data for each, data in path.items()}
            parents = list(set(map(posixpath.dirname, files)))
            raise_first(for_each(partial(self._client.makedirs, exist_ok=True), parents))
            self._client.write_files(files)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: Any,
    ) -> None:
        paths = settled(self, path1, self, path2, recursive, maxdepth)
        super().copy(*paths, recursive, maxdepth, on_error, **kwargs)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        paths = settled(self, rpath, LocalFileSystem(), lpath, recursive, maxdepth)
        super().get(*paths, recursive, callback, maxdepth, **kwargs)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        paths = settled(LocalFileSystem(), lpath, self, rpath, recursive, maxdepth)
        super().put(*paths, recursive, callback, maxdepth, **kwargs)

    def put_file(
        self,
        lpath: str,
        rpath: PathLike,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        with open(lpath, "rb") as source:

            def copy(target: StagedWriter) -> None:
                while piece := source.read(self.blocksize):
                    callback.relative_update(target.write(piece))

            callback.set_size(os.fstat(source.fileno()).st_size)
            self._write_whole(self._path(rpath), _file_mode(mode), copy)

    def cp_file(self, path1: PathLike, path2: PathLike, **kwargs: Any) -> None:
        try:
            source = self._client.open(self._path(path1), "rb")
        except IsADirectoryError:
            self.makedirs(path2, exist_ok=True)
            return
        with source:
            copy = partial(shutil.copyfileobj, source, length=self.blocksize)
            self._write_whole(self._path(path2), "wb", copy)

    def _write_whole(self, path: str, mode: str, write: Any) -> None:
        """Staged, so that a failure, or a source that is the target itself, loses nothing."""
        file = StagedWriter(self._client, path, mode)
        try:
            write(file)
            file.close()
            self.transaction.files.append(file) if self._intrans else file.commit()
        except BaseException:
            file.discard()
            raise

    def touch(self, path: PathLike, truncate: bool = True, **kwargs: Any) -> None:
        if truncate or (self._intrans and not self.exists(path)):
            self.pipe_file(path, b"")
            return
        try:
            self._client.utime(self._path(path))
        except FileNotFoundError:
            open_binary(self._client, self._path(path), "ab").close()


def _bounds(bounds: Bounds, count: int) -> list[int | None]:
    if not isinstance(bounds, Iterable):
        return [bounds] * count
    if len(listed := list(bounds)) != count:
        raise ValueError(f"there are {count} paths but {len(listed)} bounds; give one for each")
    return listed


def _file_mode(mode: str) -> str:
    if mode not in _CREATE_MODES:
        raise ValueError(f"there is no mode {mode!r}; use 'overwrite' or 'create'")
    return _CREATE_MODES[mode]
