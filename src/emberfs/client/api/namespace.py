"""The calls on names and attributes, as `os` has them."""

import errno
import math
import operator
import os
import stat
from typing import AnyStr

from emberfs.chunk import MAX_FILE_BYTES
from emberfs.client.api.arguments import (
    Data,
    Name,
    Naming,
    Path,
    bytes_of,
    encoded,
    is_about_path,
    located,
    masked,
)
from emberfs.client.api.connection import Connection
from emberfs.client.api.values import (
    MAX_NAME_BYTES,
    NANOSECONDS,
    Layout,
    stat_result,
    statvfs_result,
)
from emberfs.client.failures import failure
from emberfs.proto import meta_pb2 as meta
from emberfs.proto.meta_pb2 import Inode, Make, Operation, Remove, SetAttributes, Time

_UNCHANGED_IDS = (-1, (1 << 32) - 1)


class Namespace:
    """Every change is atomic, and durable on return. Relative paths start at the root."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def stat(self, path: Path, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat_result(await self._inode(path, follow=follow_symlinks))

    async def lstat(self, path: Path) -> os.stat_result:
        return stat_result(await self._inode(path, follow=False))

    async def exists(self, path: Path) -> bool:
        """Unlike os.path.exists, this and its like raise if the cluster cannot tell."""
        return bool(await self._type(path))

    async def lexists(self, path: Path) -> bool:
        return bool(await self._type(path, follow=False))

    async def isdir(self, path: Path) -> bool:
        return await self._type(path) == stat.S_IFDIR

    async def isfile(self, path: Path) -> bool:
        return await self._type(path) == stat.S_IFREG

    async def islink(self, path: Path) -> bool:
        return await self._type(path, follow=False) == stat.S_IFLNK

    async def access(self, path: Path, mode: int) -> bool:
        return bool(await self._type(path, access=mode))

    async def getsize(self, path: Path) -> int:
        return (await self._inode(path)).size

    async def readlink(self, path: AnyStr | os.PathLike[AnyStr]) -> AnyStr:
        inode = await self._inode(path, follow=False)
        name = os.fspath(path)
        if not stat.S_ISLNK(inode.mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), name)
        return inode.target if isinstance(name, bytes) else os.fsdecode(inode.target)

    async def mkdir(self, path: Path, mode: int = 0o777) -> None:
        await self._change(path, Operation(make=Make(mode=stat.S_IFDIR | masked(mode))))

    async def makedirs(self, path: Path, mode: int = 0o777, exist_ok: bool = False) -> None:
        make = Make(
            mode=stat.S_IFDIR | masked(mode),
            parents=True,
            parents_mode=masked(0o777),
            exist_ok=bool(exist_ok),
        )
        await self._change(path, Operation(make=make))

    async def symlink(self, src: Path, dst: Path) -> None:
        with Naming(src, dst):
            await self._change(dst, Operation(make=Make(mode=stat.S_IFLNK, target=encoded(src))))

    async def link(self, src: Path, dst: Path, *, follow_symlinks: bool = False) -> None:
        with Naming(src, dst):
            link = meta.Link(source=located(src), follow=follow_symlinks)
            await self._change(dst, Operation(link=link))

    async def rename(self, src: Path, dst: Path, *, overwrite: bool = True) -> None:
        """Replaces `dst`, as on Linux; or without `overwrite`, raises FileExistsError."""
        with Naming(src, dst):
            rename = meta.Rename(to=located(dst), no_replace=not overwrite)
            await self._change(src, Operation(rename=rename))

    async def replace(self, src: Path, dst: Path) -> None:
        await self.rename(src, dst)

    async def remove(self, path: Path) -> None:
        await self._change(path, Operation(remove=Remove(kind=Remove.FILE)))

    unlink = remove

    async def rmdir(self, path: Path) -> None:
        await self._change(path, Operation(remove=Remove(kind=Remove.EMPTY_DIRECTORY)))

    async def rmtree(self, path: Path, ignore_errors: bool = False) -> None:
        """Removes a directory and all below it in one call. The space returns a little later."""
        try:
            await self._change(path, Operation(remove=Remove(kind=Remove.TREE)))
        except OSError as error:
            if not (ignore_errors and is_about_path(error)):
                raise

    async def chmod(self, path: Path, mode: int) -> None:
        await self._set(path, SetAttributes(follow=True, mode=operator.index(mode) & 0o7777))

    async def chown(self, path: Path, uid: int, gid: int, *, follow_symlinks: bool = True) -> None:
        change = SetAttributes(
            follow=follow_symlinks,
            uid=None if uid in _UNCHANGED_IDS else uid,
            gid=None if gid in _UNCHANGED_IDS else gid,
        )
        await self._set(path, change)

    async def utime(
        self,
        path: Path,
        times: tuple[float, float] | None = None,
        *,
        ns: tuple[int, int] | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        if times is not None and ns is not None:
            raise ValueError("utime takes either `times` or `ns`, not both")
        if times is not None:
            ns = _nanoseconds(times[0]), _nanoseconds(times[1])
        if ns is None:
            change = SetAttributes(follow=follow_symlinks, atime_now=True, mtime_now=True)
        else:
            atime, mtime = map(_time, ns)
            change = SetAttributes(follow=follow_symlinks, atime=atime, mtime=mtime)
        await self._set(path, change)

    async def truncate(self, path: Path, length: int) -> None:
        with Naming(path):
            if not 0 <= operator.index(length) <= MAX_FILE_BYTES:
                raise failure(errno.EINVAL if length < 0 else errno.EFBIG)
        await self._set(path, SetAttributes(follow=True, size=length))

    async def getxattr(self, path: Path, attribute: Name, *, follow_symlinks: bool = True) -> bytes:
        with Naming(path):
            core, name = self._connection.core(), _attribute_name(attribute)
            caller = self._connection.caller
            return await core.get_xattr(caller, located(path), name, follow=follow_symlinks)

    async def listxattr(self, path: Path, *, follow_symlinks: bool = True) -> list[str]:
        with Naming(path):
            core, caller = self._connection.core(), self._connection.caller
            names = await core.list_xattrs(caller, located(path), follow=follow_symlinks)
        return [os.fsdecode(name) for name in names]

    async def setxattr(
        self,
        path: Path,
        attribute: Name,
        value: Data,
        flags: int = 0,
        *,
        follow_symlinks: bool = True,
    ) -> None:
        await self._set_xattr(path, attribute, bytes(bytes_of(value)), flags, follow_symlinks)

    async def removexattr(
        self, path: Path, attribute: Name, *, follow_symlinks: bool = True
    ) -> None:
        await self._set_xattr(path, attribute, None, 0, follow_symlinks)

    async def statvfs(self, path: Path = "/") -> os.statvfs_result:
        """The whole cluster's space, for files with its default number of replicas."""
        await self._inode(path)
        with Naming(path):
            return statvfs_result(await self._connection.core().space())

    async def layout(self, path: Path) -> Layout:
        found = (await self._inode(path)).layout
        return Layout(found.chunk_bytes, found.stripe, found.replicas)

    async def set_layout(
        self,
        path: Path,
        *,
        chunk_bytes: int | None = None,
        stripe: int | None = None,
        replicas: int | None = None,
    ) -> None:
        """Sets what a directory's new files and directories get. None leaves a field as it is."""
        with Naming(path):
            if any(n is not None and not 0 < n < 1 << 32 for n in (chunk_bytes, stripe, replicas)):
                raise failure(errno.EINVAL, "a layout's numbers must be positive, and below 2**32")
        layout = meta.Layout(chunk_bytes=chunk_bytes, stripe=stripe, replicas=replicas)
        await self._change(path, Operation(set_layout=meta.SetLayout(layout=layout)))

    async def _inode(self, path: Path, *, follow: bool = True, access: int = 0) -> Inode:
        with Naming(path):
            core = self._connection.core()
            caller = self._connection.caller
            return await core.stat(caller, located(path), follow=follow, access=access)

    async def _type(self, path: Path, *, follow: bool = True, access: int = 0) -> int:
        """0 if there is nothing at `path`."""
        try:
            return stat.S_IFMT((await self._inode(path, follow=follow, access=access)).mode)
        except ValueError:
            return 0
        except OSError as error:
            if is_about_path(error):
                return 0
            raise

    async def _set_xattr(
        self, path: Path, attribute: Name, value: bytes | None, flags: int, follow: bool
    ) -> None:
        with Naming(path):
            core, name = self._connection.core(), _attribute_name(attribute)
            caller = self._connection.caller
            await core.set_xattr(caller, located(path), name, value, flags, follow=follow)

    async def _change(self, path: Path, operation: Operation) -> None:
        with Naming(path):
            operation.at.path = encoded(path)
            await self._connection.core().execute(self._connection.caller, operation)

    async def _set(self, path: Path, change: SetAttributes) -> None:
        with Naming(path):
            core = self._connection.core()
            await core.set_attributes(self._connection.caller, located(path), change)


def _attribute_name(attribute: Name) -> bytes:
    name = os.fsencode(attribute)
    if 0 in name:
        raise ValueError("embedded null byte")
    if not 0 < len(name) <= MAX_NAME_BYTES:
        raise failure(errno.ERANGE)
    return name


def _nanoseconds(seconds: float) -> int:
    whole = math.floor(seconds)
    return whole * NANOSECONDS + math.floor((seconds - whole) * NANOSECONDS)


def _time(nanoseconds: int) -> Time:
    seconds, rest = divmod(operator.index(nanoseconds), NANOSECONDS)
    return Time(seconds=seconds, nanoseconds=rest)
