"""libfuse3's low-level API, for an event loop.

A handler is called with a Request and then:

    lookup, unlink, rmdir   parent, name
    getattr                 inode, handle or None
    readlink                inode
    setattr                 inode, changes, handle or None
    mknod                   parent, name, mode, device
    mkdir                   parent, name, mode
    symlink                 parent, name, target
    link                    inode, parent, name
    rename                  parent, name, new parent, new name, flags
    open                    inode, flags
    create                  parent, name, mode, flags
    read                    handle, offset, size
    write                   handle, offset, data (the handler's to keep), flags, from a mapping?
    flush                   handle, lock owner
    release                 handle, owner of the flock to release or None
    fsync, releasedir       handle
    fallocate               handle, mode, offset, length
    lseek                   handle, offset, whence
    opendir                 inode
    readdir, readdirplus    handle, offset, size
    statfs                  nothing more
    setxattr                inode, name, value, flags
    getxattr                inode, name, size
    listxattr               inode, size
    removexattr             inode, name
    getlk                   handle, owner, kind, start, length
    setlk                   handle, owner, kind, start, length, pid, wait?
    flock                   handle, owner, operation

The kernel is told that an operation without a handler does not exist.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict, final

CAP_AUTO_INVAL_DATA: int
CAP_CACHE_SYMLINKS: int
CAP_EXPLICIT_INVAL_DATA: int
CAP_HANDLE_KILLPRIV: int

class Changes(TypedDict, total=False):
    """For annotations only. Times are {"seconds": ..., "nanoseconds": ...}."""

    mode: int
    uid: int
    gid: int
    size: int
    atime: dict[str, int]
    mtime: dict[str, int]
    atime_now: bool
    mtime_now: bool

@final
class Stat:
    view: int
    """Of a directory, where the reply gives it a name; see views.py."""

    def __init__(
        self,
        inode: int,
        mode: int,
        links: int,
        uid: int,
        gid: int,
        device: int,
        size: int,
        block_bytes: int,
        atime: int,
        atime_ns: int,
        mtime: int,
        mtime_ns: int,
        ctime: int,
        ctime_ns: int,
        allocated_bytes: int = 0,
    ) -> None: ...

@final
class Request:
    """Only the first reply is sent, and one that is dropped unanswered replies EIO.

    Each reply but `reply_data` says whether the kernel took it.
    """

    end_wait: Callable[[], object] | None
    """Set by a handler that may wait for ever, and has the program's leave to give up."""

    @property
    def view(self) -> int:
        """Of the directory, for `opendir` and for the calls that find, make or move a name."""

    @property
    def target_view(self) -> int:
        """Of a rename's new parent."""

    @property
    def uid(self) -> int: ...
    @property
    def gid(self) -> int: ...
    @property
    def pid(self) -> int:
        """The calling thread; 0 if it is outside this process's pid namespace."""

    @property
    def answered(self) -> bool: ...
    @property
    def operation(self) -> str: ...
    @property
    def age_seconds(self) -> float: ...
    def groups(self) -> list[int]:
        """The caller's supplementary groups, from /proc; none if they cannot be read."""

    def reply(self, errno: int = 0) -> bool: ...
    def reply_entry(self, stat: Stat | None, name_seconds: float, stat_seconds: float) -> bool:
        """Without `stat`: there is no such name."""

    def reply_stat(self, stat: Stat, seconds: float) -> bool: ...
    def reply_open(self, handle: int, direct: bool = False, keep_pages: bool = False) -> bool: ...
    def reply_create(
        self,
        stat: Stat,
        name_seconds: float,
        stat_seconds: float,
        handle: int,
        direct: bool,
        keep_pages: bool,
    ) -> bool: ...
    def reply_data(self, data: bytes | bytearray | memoryview) -> None:
        """For read, readlink, getxattr and listxattr. Much data may go later: do not change it."""

    def reply_written(self, count: int) -> bool: ...
    def reply_listing(
        self,
        size: int,
        entries: Iterable[tuple[bytes, int, int, Stat | None, int]],
        plus: bool,
        name_seconds: float,
        stat_seconds: float,
    ) -> bool:
        """Sends as many as fit of: name, inode, type, attributes, the offset of what follows."""

    def reply_statfs(
        self,
        block_bytes: int,
        blocks: int,
        free_blocks: int,
        files: int,
        free_files: int,
        name_bytes: int,
    ) -> bool: ...
    def reply_xattr_size(self, size: int) -> bool: ...
    def reply_lock(self, kind: int, start: int, length: int, pid: int) -> bool: ...
    def reply_offset(self, offset: int) -> bool: ...

@final
class Entry:
    """An operation's handler, and the counts of its answered requests."""

    def __init__(
        self,
        handler: Callable[..., object],
        run: Callable[[Request, Any], object],
        fail: Callable[[Request, Exception], object],
        bounds_seconds: Sequence[float],
    ) -> None:
        """`run` is given what the handler returns, unless that is None; `fail`, what it raises."""

    @property
    def buckets(self) -> list[int]:
        """Requests that took up to each bound, and then the rest."""

    @property
    def seconds(self) -> float: ...
    @property
    def moved_bytes(self) -> int:
        """By `reply_data` and `reply_written`."""

@final
class Session:
    """One mount. All but `invalidate` and `raise_size` belongs to one thread."""

    refusing: bool
    """Once it is set, new requests get ENOTCONN and reach no handler."""

    def __init__(
        self,
        *,
        on_interrupt: Callable[[Request], object],
        allocate: Callable[[int], memoryview],
        enable: int,
        disable: int,
        max_write: int,
        max_background: int,
    ) -> None:
        """`enable` and `disable` change libfuse's default capabilities, where the kernel can."""

    @property
    def started(self) -> bool:
        """Whether the kernel's first request has been answered."""

    def mount(self, mountpoint: bytes, options: str, handlers: dict[str, Entry]) -> bool:
        """If it fails, libfuse has said why on standard error."""

    def fileno(self) -> int: ...
    def process(self, limit: int) -> bool:
        """Handles up to `limit` waiting requests, without blocking. False once unmounted."""

    def unanswered(self) -> list[Request]: ...
    def invalidate(self, inode: int, offset: int, length: int) -> None:
        """Drops cached attributes, and pages from `offset` unless that is negative.

        A length of 0 reaches to the end. Blocks behind reads of those pages, without the GIL.
        """

    def raise_size(self, inode: int, size: int) -> None:
        """Makes the kernel's size of the file at least `size`, by storing no bytes there."""

    def close(self) -> None:
        """Unmounts. No other thread may be in a call."""
