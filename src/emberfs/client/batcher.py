"""Namespace operations that arise in one turn of the loop share a frame."""

import asyncio
import errno
from dataclasses import dataclass, field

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
    weight: int = 0
    request_ids: list[int] = field(default_factory=list)
    waiters: list[asyncio.Future[Result]] = field(default_factory=list)


class Batcher:
    def __init__(
        self, runtime: Runtime, servers: MetaServers, tasks: Tasks, timeout_seconds: float
    ) -> None:
        self._now = runtime.clock.monotonic
        self._servers = servers
        self._tasks = tasks
        self._timeout_seconds = timeout_seconds
        self._filling: dict[tuple[int, bytes], _Frame] = {}
        self._slots = asyncio.Semaphore(MAX_FRAMES_IN_FLIGHT)
        self.closed = False

    def submit(
        self, session: Session | None, caller: Caller, operation: Operation
    ) -> asyncio.Future[Result]:
        """The future fails with OSError. Cancelling it does not withdraw the operation.

        A caller that sets the request id itself may submit the operation again, and finishes it.
        """
        waiter: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if self.closed:
            waiter.set_exception(failure(errno.ENOTCONN, "the client is closed"))
            return waiter
        # Refused here, since an oversized frame would fail its neighbours too.
        if (size := operation.ByteSize()) > 3 * MAX_PATH_BYTES:
            value_bytes = len(operation.set_xattr.value)
            if value_bytes > MAX_VALUE_BYTES or size - value_bytes > 3 * MAX_PATH_BYTES:
                number = errno.E2BIG if value_bytes > MAX_VALUE_BYTES else errno.ENAMETOOLONG
                waiter.set_exception(failure(number))
                return waiter
        key = (session.id if session else 0, caller.SerializeToString())
        frame = self._filling.get(key)
        if frame is None or frame.weight >= MAX_OPERATIONS:
            batch = Batch(session=key[0], caller=caller)
            frame = self._filling[key] = _Frame(session, batch, self._now() + self._timeout_seconds)
            self._tasks.spawn(self._send(key, frame))
        frame.batch.operations.append(operation)
        if session and not operation.request_id and mutates(operation):
            frame.request_ids.append(session.begin_request())
            frame.batch.operations[-1].request_id = frame.request_ids[-1]
        frame.weight += _WEIGHTS.get(operation.WhichOneof("kind"), 1)
        frame.waiters.append(waiter)
        return waiter

    async def _send(self, key: tuple[int, bytes], frame: _Frame) -> None:
        try:
            async with self._slots:
                if self._filling.get(key) is frame:
                    del self._filling[key]
                reply = await self._servers.call(EXECUTE, frame.batch, frame.deadline)
            for waiter, result in zip(frame.waiters, reply.results, strict=True):
                settle(waiter, failure(result.errno, result.message) if result.errno else result)
        except RpcError as error:
            if frame.session and error.code == Code.SESSION_EXPIRED:
                frame.session.expire()
            for waiter in frame.waiters:
                settle(waiter, os_error(error))
        finally:
            for waiter in frame.waiters:
                if not waiter.done():
                    waiter.set_exception(failure(errno.ENOTCONN, "the client is closed"))
            if frame.session:
                for request_id in frame.request_ids:
                    frame.session.finish_request(request_id)
