"""Records client operations while a trace is on, as lines in a file that child processes share.

When it is off, the asyncio client and the network are not wrapped at all, and a blocking call pays
for one look at `spool`.
"""

import inspect
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

from emberfs.proto import methods

MAX_SPOOL_BYTES = 256 << 20
LOOP_THREAD = "emberfs"
"""The name of the thread that serves blocking calls, which their callers have recorded already."""

_IO_METHODS = (methods.EXECUTE, methods.READ, methods.WRITE, methods.LIST_CHUNKS)
_NAMES = {"read_at": "read", "readinto_at": "readinto", "write_at": "write"}
_NAMES |= {"write_group": "write_files", "entries": "scandir", "empty_outbox": "flush"}
_QUALIFIED_NAMES = {"Level.read": "walk"}

spool: "Spool | None" = None
_originals: list[tuple[type, str, Any]] = []
_switching = threading.RLock()


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path
        # Never closed by hand: another thread may be about to write.
        self._file = open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0)  # noqa: SIM115
        self._numbers = itertools.count()

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()

    @contextmanager
    def span(self, kind: str, name: str, details: dict[str, Any]) -> Iterator[None]:
        start_ns = time.time_ns()  # The clock that PyTorch's profiler reports in.
        try:
            yield
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            where = os.getpid(), threading.get_native_id(), next(self._numbers)
            self._append([kind, name, start_ns, time.time_ns(), *where, details])

    def _append(self, row: list[Any]) -> None:
        # A full disk must cost the trace, and not the program's I/O.
        with suppress(OSError):
            status = os.fstat(self._file.fileno())
            if not status.st_nlink:  # The trace has ended, perhaps in our parent.
                stop(self)
            elif status.st_size < MAX_SPOOL_BYTES:
                self._file.write(json.dumps(row).encode() + b"\n")

    def call(self, wait: Callable[[], Any], work: Coroutine[Any, Any, Any]) -> Any:
        """For a blocking call. `work` has not started, so its frame holds just its arguments."""
        name, details = _describe(work)
        with self.span("call", name, details):
            return _measured(wait(), name, details)


def start(path: str) -> Spool:
    global spool
    # Not at the top, since they import this module.
    from emberfs.client.api.client import Client
    from emberfs.client.api.file import File
    from emberfs.client.api.namespace import Namespace
    from emberfs.net.client import FrameChannels

    with _switching:
        if spool:
            raise RuntimeError("a trace is already being recorded; end it first")
        spool = Spool(path)
        for owner in Namespace, Client, File:
            for name, method in list(vars(owner).items()):
                if inspect.iscoroutinefunction(method) and not name.startswith("_"):
                    _replace(owner, name, _operation(spool, method))
        _replace(FrameChannels, "call", _request(spool, FrameChannels.call))
        return spool


def stop(which: Spool) -> None:
    global spool
    with _switching:
        if spool is which:
            spool = None
            while _originals:
                setattr(*_originals.pop())


def join(path: str) -> None:
    """For a child that was not forked. The trace may have ended by now."""
    with _switching, suppress(OSError):
        if spool and spool.path != path:
            stop(spool)
        if not spool:
            start(path)


def _replace(owner: type, name: str, wrapper: Any) -> None:
    _originals.append((owner, name, vars(owner)[name]))
    setattr(owner, name, wrapper)


def _operation(into: Spool, method: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
    @wraps(method)
    async def recorded(*arguments: Any, **options: Any) -> Any:
        work = method(*arguments, **options)
        if threading.current_thread().name == LOOP_THREAD:
            return await work
        name, details = _describe(work)
        with into.span("task", name, details):
            return _measured(await work, name, details)

    return recorded


def _request(into: Spool, call: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
    @wraps(call)
    async def recorded(self: Any, address: str, method: Any, request: Any, **options: Any) -> Any:
        if method not in _IO_METHODS:
            return await call(self, address, method, request, **options)
        sent_bytes = sum(map(len, options.get("payload", ())))
        details = {"server": address, "bytes": sent_bytes}
        with into.span("request", f"{method.service.rpartition('.')[2]}/{method.name}", details):
            reply = await call(self, address, method, request, **options)
            details["bytes"] = sent_bytes + len(reply.payload)
            return reply

    return recorded


def _describe(work: Coroutine[Any, Any, Any]) -> tuple[str, dict[str, Any]]:
    name = getattr(work, "__name__", "call").strip("_")
    given: Mapping[str, Any] = inspect.getcoroutinelocals(work)
    # One that `_operation` has wrapped shows its own arguments instead.
    subject, first = [*(given.get("arguments") or given.values()), None, None][:2]
    details: dict[str, Any] = {}
    path = getattr(subject, "name", first)  # A file's own, or a client's first argument.
    if isinstance(path, str | bytes | os.PathLike):
        details["path"] = os.fsdecode(path)
    if isinstance(view := given.get("view"), memoryview):
        details["bytes"] = len(view)
    name = _QUALIFIED_NAMES.get(getattr(work, "__qualname__", ""), name)
    return _NAMES.get(name, name), details


def _measured(result: Any, name: str, details: dict[str, Any]) -> Any:
    if isinstance(result, bytes) and name != "readlink":
        details["bytes"] = len(result)
    elif name in ("read_ranges", "read_files"):
        details["bytes"] = sum(map(len, result))
    elif isinstance(result, int) and ("read" in name or "write" in name):
        details.setdefault("bytes", result)
    return result


def _after_fork() -> None:
    global _switching
    _switching = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
