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
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks, settle

MAX_OPERATIONS = 256
MAX_FRAMES_IN_FLIGHT = 16
MAX_PATH_BYTES = 4095
LISTING_WEIGHT = 64
"""A listing's reply is large, so few of them share a frame."""


def mutates(operation: Operation) -> bool:
    kind = operation.WhichOneof("kind")
    if kind == "open":
        return operation.open.create or operation.open.truncate
    return kind not in ("stat", "list")


@dataclass(slots=True)
class _Frame:
    session: Session | None
    batch: Batch
    deadline: float
    weight: int = 0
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
        """The future fails with OSError. Cancelling it does not withdraw the operation."""
        waiter: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if self.closed:
            waiter.set_exception(failure(errno.ENOTCONN, "the client is closed"))
            return waiter
        # Refused here, since an oversized frame would fail its neighbours too.
        if operation.ByteSize() > 3 * MAX_PATH_BYTES:
            waiter.set_exception(failure(errno.ENAMETOOLONG))
            return waiter
        key = (session.id if session else 0, caller.SerializeToString())
        frame = self._filling.get(key)
        if frame is None or frame.weight >= MAX_OPERATIONS:
            batch = Batch(session=key[0], caller=caller)
            frame = self._filling[key] = _Frame(session, batch, self._now() + self._timeout_seconds)
            self._tasks.spawn(self._send(key, frame))
        frame.batch.operations.append(operation)
        if session and mutates(operation):
            frame.batch.operations[-1].request_id = session.begin_request()
        frame.weight += LISTING_WEIGHT if operation.HasField("list") else 1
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
                for operation in frame.batch.operations:
                    frame.session.finish_request(operation.request_id)
