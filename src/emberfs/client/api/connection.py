"""A client's tie to its cluster, which is made anew in each process that the client reaches."""

import asyncio
import ctypes
import errno
import math
import os
import socket
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

from emberfs.address import SCHEME
from emberfs.client import recording
from emberfs.client.api.arguments import Naming, Path, located
from emberfs.client.api.unsaved import Unsaved
from emberfs.client.core import Core
from emberfs.client.credentials import resolve
from emberfs.client.failures import NetworkSetupError, failure
from emberfs.client.handle import Handle
from emberfs.errors import SetupError
from emberfs.proto.meta_pb2 import Caller
from emberfs.runtime import Runtime
from emberfs.runtime.tcp import TcpNetwork
from emberfs.runtime.tls import Tls

_connected: "WeakSet[Connection]" = WeakSet()
_closing: set[asyncio.Task[None]] = set()


class UrlError(SetupError, ValueError):
    """The cluster's URL is malformed."""


class Connection:
    def __init__(
        self,
        url: str,
        token: str | None,
        timeout_seconds: float,
        given: bool,
        tls: Tls | None = None,
    ) -> None:
        """Without a token, it is looked for on first use. `given`: the program itself named it."""
        self.url = url
        self.closed = False
        self.caller = Caller()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.writing_whole: dict[int, asyncio.Task[Any]] = {}
        """By inode id, the files that `write_files` is writing without a handle."""
        self.unsaved = Unsaved()
        self._token = token
        self._timeout_seconds = timeout_seconds
        self._given = given
        self._tls = Tls.from_environment() if tls is None else tls
        self._core: Core | None = None

    @classmethod
    def find(cls, url: str | None, token: str | None, timeout_seconds: float) -> "Connection":
        if not 0 < timeout_seconds < math.inf:
            raise ValueError(f"the timeout must be a positive number, not {timeout_seconds}")
        try:
            addresses, found = resolve(url, token)
        except SetupError as error:
            raise error if isinstance(error, OSError) else UrlError(error) from None
        return cls(SCHEME + ",".join(addresses), found, timeout_seconds, bool(token))

    def core(self) -> Core:
        """The one for this process and the running loop."""
        loop = asyncio.get_running_loop()
        if self._core and loop is self.loop:
            return self._core
        if self.closed:
            raise failure(errno.ENOTCONN, "the client is closed")
        if self._core and self.loop and not self.loop.is_closed():
            raise RuntimeError("this client belongs to another event loop; connect in each loop")
        addresses, self._token = resolve(self.url, self._token)
        name = f"{socket.gethostname()}:{os.getpid()}"
        self.caller = Caller(uid=os.geteuid(), gid=os.getegid(), groups=os.getgroups())
        try:
            runtime = Runtime(network=TcpNetwork(self._tls))
            self._core = Core(runtime, addresses, self._token, self._timeout_seconds, name=name)
        except SetupError as error:
            raise NetworkSetupError(errno.EINVAL, str(error)) from None
        self.loop, self.writing_whole = loop, {}
        _connected.add(self)
        return self._core

    async def open(self, path: Path, flags: int, mode: int = 0) -> Handle:
        with Naming(path):
            handle = await self.core().open(self.caller, located(path), flags, mode)
        # A session may have only one write to a chunk in flight.
        if handle.writable and (writing := self.writing_whole.get(handle.id)):
            try:
                await asyncio.wait([writing])
            except asyncio.CancelledError:
                await handle.close()
                raise
        return handle

    def uses(self, core: Core | None) -> bool:
        return core is not None and core is self._core

    @property
    def active(self) -> bool:
        return self._core is not None

    async def save_writes(self) -> None:
        """Leaves failures for each file's own `fsync` or `close` to report."""
        written = self._core.inodes.written() if self._core else []
        await asyncio.gather(*(shared.sync() for shared in written), return_exceptions=True)

    async def disconnect(self) -> None:
        """Ends the session. Unless `closed` is set, the next call begins another."""
        if self._core and self.loop and not self.loop.is_closed():
            core, self._core = self.core(), None
            await core.close()

    def __del__(self) -> None:
        if self._core and self.loop and not (self.loop.is_closed() or sys.is_finalizing()):
            self.loop.call_soon_threadsafe(_close_unused, self._core)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles end up in checkpoints. A token that was found can be found again instead.
        token = self._token if self._given else None
        return Connection, (self.url, token, self._timeout_seconds, self._given)

    def _reduce_with_token(self) -> tuple[Any, ...]:
        arguments = self.url, self._token, self._timeout_seconds, self._given, self._tls
        return Connection, arguments, recording.spool and recording.spool.path

    def __setstate__(self, spool_path: str) -> None:
        recording.join(spool_path)


def _close_unused(core: Core) -> None:
    task = asyncio.create_task(core.close())
    _closing.add(task)
    task.add_done_callback(_closing.discard)


def keep_for_ever(inherited: object) -> None:
    """For a forked child: finalizers would act on the sockets and epoll set of the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _leave_to_parent() -> None:
    for connection in _connected:
        keep_for_ever((connection._core, connection.loop))
        connection._core = connection.loop = None
        connection.unsaved = Unsaved()
    _connected.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
# What multiprocessing pickles goes down a pipe, to a process whose environment may be older.
ForkingPickler.register(Connection, Connection._reduce_with_token)
