"""The half of the driver that lists, makes, moves and removes names. It caches nothing."""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from glob import escape, has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import other_paths

from emberfs import Client, DirEntry
from emberfs.workloads.filesystem.batches import for_each, outermost, raise_first
from emberfs.workloads.filesystem.files import is_staged, with_parents
from emberfs.workloads.filesystem.transfers import refuse_losses
from emberfs.workloads.filesystem.urls import PathLike, path_on, split_url

Info = dict[str, Any]
Paths = PathLike | Iterable[PathLike]

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class _StripProtocol:
    """fsspec calls this on the class too. An instance also refuses another cluster's URL."""

    def __get__(self, instance: "Names | None", owner: type) -> Callable[[Any], Any]:
        def strip(url: Any) -> Any:
            if isinstance(url, list):
                return list(map(strip, url))
            return split_url(url)[1] if instance is None else instance._path(url)

        return strip


class Names(AbstractFileSystem):
    root_marker = "/"
    _client: Client
    _strip_protocol = _StripProtocol()

    def _path(self, url: PathLike) -> str:
        return path_on(self._client.url, url)

    def info(self, path: PathLike, **kwargs: Any) -> Info:
        path = self._path(path)
        try:
            found = self._client.lstat(path)
        except NotADirectoryError:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
        link = stat.S_ISLNK(found.st_mode)
        return _info(path, self._client.stat(path) if link else found, link)

    def ls(self, path: PathLike, detail: bool = True, **kwargs: Any) -> list[Any]:
        path = self._path(path)
        try:
            with self._client.scandir(path) as entries:
                shown = (entry for entry in entries if not is_staged(entry.name))
                return [_entry_info(entry) if detail else entry.path for entry in shown]
        except NotADirectoryError:
            info = self.info(path)
            return [info if detail else path]

    def walk(
        self,
        path: PathLike,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **kwargs: Any,
    ) -> Any:
        """By default only a missing directory is passed over: half a data set is no answer."""
        # fsspec hands `kwargs` down to the next level, but not `on_error`.
        on_error = kwargs.setdefault("_on_error", on_error or _raise_unless_missing)
        return super().walk(path, maxdepth, topdown, on_error, **kwargs)

    def glob(self, path: PathLike, maxdepth: int | None = None, **kwargs: Any) -> Any:
        """A leading directory that exists means itself, so "run[1]/*" is never within "run1"."""
        pattern = directory = self._path(path)
        while has_magic(directory := posixpath.dirname(directory)):
            if self._client.isdir(directory):
                pattern = escape(directory) + pattern.removeprefix(directory)
                break
        slash = "/" if os.fsdecode(path).endswith("/") and pattern != "/" else ""
        return super().glob(pattern + slash, maxdepth=maxdepth, **kwargs)

    # fsspec's own versions of these four answer False during an outage.
    def exists(self, path: PathLike, **kwargs: Any) -> bool:
        return self._client.exists(self._path(path))

    def lexists(self, path: PathLike, **kwargs: Any) -> bool:
        return self._client.lexists(self._path(path))

    def isdir(self, path: PathLike) -> bool:
        return self._client.isdir(self._path(path))

    def isfile(self, path: PathLike) -> bool:
        return self._client.isfile(self._path(path))

    def sizes(self, paths: Iterable[PathLike]) -> list[Any]:
        raise_first(sizes := for_each(self._client.getsize, list(map(self._path, paths))))
        return sizes

    def modified(self, path: PathLike) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def mkdir(self, path: PathLike, create_parents: bool = True, **kwargs: Any) -> None:
        make = self._client.makedirs if create_parents else self._client.mkdir
        make(self._path(path))

    def makedirs(self, path: PathLike, exist_ok: bool = False) -> None:
        self._client.makedirs(self._path(path), exist_ok=exist_ok)

    def rmdir(self, path: PathLike) -> None:
        self._client.rmdir(self._path(path))

    def rm_file(self, path: PathLike) -> None:
        self._client.remove(self._path(path))

    def rm(self, path: Paths, recursive: bool = False, maxdepth: int | None = None) -> None:
        """A tree goes in one call. All that can be removed is, before the first error is raised."""
        if "/" in self._paths(path):
            raise OSError(errno.EBUSY, "the root cannot be removed; name what is in it", "/")
        if not recursive:
            raise_first(for_each(self._client.remove, self._matches(path, maxdepth)))
        elif maxdepth is None:
            raise_first(for_each(self._remove_tree, outermost(self._matches(path))))
        elif maxdepth < 1:
            raise ValueError(f"maxdepth={maxdepth} reaches nothing; give at least 1")
        else:
            given = set(self._paths(path))
            for each in outermost(self._matches(path, maxdepth)):
                # As in fsspec, matching a pattern uses up one level.
                self._remove_levels(each, maxdepth if each in given else maxdepth - 1)

    def _remove_levels(self, path: str, levels: int) -> None:
        if not stat.S_ISDIR(self._client.lstat(path).st_mode):
            self._client.remove(path)
            return
        for each in self.ls(path, detail=False) if levels else ():
            self._remove_levels(each, levels - 1)
        if not self._client.listdir(path):
            self._client.rmdir(path)

    def _remove_tree(self, path: str) -> None:
        try:
            self._client.remove(path)
        except IsADirectoryError:
            self._client.rmtree(path)

    def mv(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """One atomic rename for each source, a directory included. No data is copied."""
        if maxdepth is not None:
            raise ValueError("a rename moves a whole directory; leave out maxdepth")
        moves = self._moves(path1, path2, recursive)
        refuse_losses(moves)
        for source, target in moves:
            if self._leads_to(source, target):
                raise ValueError(
                    f"{source!r} is a link to {target!r}, and would replace its data; "
                    "remove the link instead"
                )
        for source, target in moves:
            try:
                self._client.rename(source, target)
            except FileNotFoundError:
                self._client.lstat(source)  # A missing source must not leave directories behind.
                with_parents(self._client, target, partial(self._client.rename, source, target))

    def _leads_to(self, link: str, file: str) -> bool:
        client = self._client
        if not (client.islink(link) and client.isfile(link) and client.isfile(file)):
            return False
        return client.stat(link).st_ino == client.lstat(file).st_ino

    def _moves(self, sources: Paths, target: Paths, recursive: bool) -> list[tuple[str, str]]:
        if not isinstance(target, str | bytes | os.PathLike):
            old, new = self._paths(sources), self._paths(target)
            if len(old) != len(new):
                raise ValueError(f"{len(old)} sources have {len(new)} targets; give one for each")
            return list(zip(old, new, strict=True))
        into, old = self._path(target), self._matches(sources)
        single = isinstance(sources, str | bytes | os.PathLike)
        if single and old == self._paths(sources):
            if old == [into] or not (os.fsdecode(target).endswith("/") or self.isdir(into)):
                return [(old[0], into)]
        else:
            named = set(old if recursive else self._paths(sources))
            old = outermost(each for each in old if each in named or not self.isdir(each))
            if single and len(old) > 1:
                return list(zip(old, other_paths(old, into), strict=True))
        return [(each, posixpath.join(into, posixpath.basename(each))) for each in old]

    def _paths(self, paths: Paths) -> list[str]:
        if isinstance(paths, str | bytes | os.PathLike):
            return [self._path(paths)]
        return list(map(self._path, paths))

    def _matches(self, paths: Paths, maxdepth: int | None = None) -> list[str]:
        """A name that exists means itself, so that removing "a[1]" never removes "a1"."""
        found: list[str] = []
        given = self._paths(paths)
        for path in given:
            pattern = has_magic(path) and not self._client.lexists(path)
            found += self.glob(path, maxdepth=maxdepth) if pattern else [path]
        if given and not found:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), given[0])
        return list(dict.fromkeys(found))


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _entry_info(entry: DirEntry[str]) -> Info:
    # A link to a directory stays a link here, so that no walk goes in circles or leaves its tree.
    return _info(entry.path, entry.stat(follow_symlinks=entry.is_file()), entry.is_symlink())


def _info(path: str, found: os.stat_result, link: bool) -> Info:
    return {
        "name": path,
        "size": 0 if stat.S_ISDIR(found.st_mode) else found.st_size,
        "type": _TYPES.get(stat.S_IFMT(found.st_mode), "other"),
        "islink": link,
        "mtime": found.st_mtime,
        "mode": found.st_mode,
        "uid": found.st_uid,
        "gid": found.st_gid,
        "ino": found.st_ino,
        "nlink": found.st_nlink,
    }
