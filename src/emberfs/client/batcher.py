"""Namespace operations that arise in one turn of the loop share a frame."""

import asyncio
import errno
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from emberfs.client.failures import failure, os_error
from emberfs.client.meta_servers import MetaServers
from emberfs.client.session import Session
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Batch, Caller, Operation, Result
from emberfs.proto.methods import EXECUTE
from emberfs.proto.operations import mutates
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks, settle
from emberfs.xattr import MAX_VALUE_BYTES

MAX_OPERATIONS = 256
MAX_FRAMES_IN_FLIGHT = 16
MAX_PATH_BYTES = 4095
_WEIGHTS: dict[str | None, int] = {"list": 64, "get_xattr": 4, "list_xattrs": 4, "set_xattr": 4}
"""These, or their replies, can be large, so fewer of them share a frame."""


@dataclass(slots=True)
class _Frame:
    session: Session | None
    batch: Batch
    deadline: float
    waiters: list[asyncio.Future[Any]]
    """One for each operation; or without a key, one for all."""
    key: tuple[int, bytes] | None
    weight: int = 0
    request_ids: list[int] = field(default_factory=list)


class Batcher:
    def __init__(
        self, runtime: Runtime, servers: MetaServers, tasks: Tasks, timeout_seconds: float
    ) -> None:
        self._now = runtime.clock.monotonic
        self._servers = servers
        self._tasks = tasks
        self._timeout_seconds = timeout_seconds
        self._filling: dict[tuple[int, bytes] | None, _Frame] = {}
        self._queue: deque[_Frame] = deque()
        self._senders = 0
        self.closed = False

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Asking asyncio costs a system call each time."""
        return asyncio.get_running_loop()

    def submit(
        self, session: Session | None, caller: Caller, operation: Operation
    ) -> asyncio.Future[Result]:
        """The future fails with OSError. Cancelling it does not withdraw the operation.

        A caller that sets the request id itself may submit the operation again, and finishes it.
        """
        waiter: asyncio.Future[Result] = self._loop.create_future()
        if self.closed:
            waiter.set_exception(_closed())
            return waiter
        # Refused here, since an oversized frame would fail its neighbours too.
        if (size := len(raw := operation.SerializeToString())) > 3 * MAX_PATH_BYTES:
            value_bytes = len(operation.set_xattr.value)
            if value_bytes > MAX_VALUE_BYTES or size - value_bytes > 3 * MAX_PATH_BYTES:
                number = errno.E2BIG if value_bytes > MAX_VALUE_BYTES else errno.ENAMETOOLONG
                waiter.set_exception(failure(number))
                return waiter
        key = (session.id if session else 0, caller.SerializeToString())
        frame = self._filling.get(key)
        if frame is None or frame.weight >= MAX_OPERATIONS:
            frame = self._filling[key] = self._enqueue(session, caller, Batch(), key)
        added = frame.batch.operations.add()
        added.MergeFromString(raw)
        if session and not operation.request_id and mutates(operation):
            added.request_id = request_id = session.begin_request()
            frame.request_ids.append(request_id)
        frame.weight += _WEIGHTS.get(operation.WhichOneof("kind"), 1)
        frame.waiters.append(waiter)
        return waiter

    def submit_alike(
        self, session: Session, caller: Caller, batch: Batch
    ) -> asyncio.Future[Sequence[Result]]:
        """A frame of 1 to MAX_OPERATIONS small operations, of which all or none are mutations.

        As `submit`, but an operation that fails only has an errno in its result.
        """
        waiter: asyncio.Future[Sequence[Result]] = self._loop.create_future()
        if self.closed:
            waiter.set_exception(_closed())
            return waiter
        self._filling.clear()  # So that what is submitted later also leaves later.
        frame = self._enqueue(session, caller, batch, None)
        frame.waiters.append(waiter)
        if mutates(batch.operations[0]):
            for operation in batch.operations:
                operation.request_id = request_id = session.begin_request()
                frame.request_ids.append(request_id)
        return waiter

    def _enqueue(
        self, session: Session | None, caller: Caller, batch: Batch, key: tuple[int, bytes] | None
    ) -> _Frame:
        batch.caller.MergeFromString(key[1] if key else caller.SerializeToString())
        if session:
            batch.session = session.id
        frame = _Frame(session, batch, self._now() + self._timeout_seconds, [], key)
        self._queue.append(frame)
        if self._senders < MAX_FRAMES_IN_FLIGHT:
            self._senders += 1
            self._tasks.spawn(self._send_queued())
        return frame

    async def _send_queued(self) -> None:
        """It starts in the next turn of the loop, and until then its frame can fill."""
        try:
            while self._queue:
                frame = self._queue.popleft()
                if self._filling.get(frame.key) is frame:
                    del self._filling[frame.key]
                try:
                    reply = await self._servers.call(EXECUTE, frame.batch, frame.deadline)
                except RpcError as error:
                    _fail(frame, error)
                except BaseException:
                    _fail(frame, _closed())
                    while self._queue and self._senders == 1:
                        _fail(self._queue.popleft(), _closed())
                    raise
                else:
                    _answer(frame, reply.results)
        finally:
            self._senders -= 1


def _answer(frame: _Frame, results: Sequence[Result]) -> None:
    if len(results) != len(frame.batch.operations):
        _fail(frame, failure(errno.EIO, "a meta server answered for other operations than asked"))
        return
    if frame.key is None:
        settle(frame.waiters[0], results)
    else:
        for waiter, result in zip(frame.waiters, results, strict=True):
            settle(waiter, failure(result.errno, result.message) if result.errno else result)
    _finish(frame)


def _fail(frame: _Frame, error: Exception) -> None:
    if frame.session and isinstance(error, RpcError) and error.code == Code.SESSION_EXPIRED:
        frame.session.expire()
    for waiter in frame.waiters:
        settle(waiter, os_error(error))
    _finish(frame)


def _finish(frame: _Frame) -> None:
    if frame.session:
        for request_id in frame.request_ids:
            frame.session.finish_request(request_id)


def _closed() -> OSError:
    return failure(errno.ENOTCONN, "the client is closed")
