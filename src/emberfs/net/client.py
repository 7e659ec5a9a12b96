"""The calling end of frame connections."""

import asyncio
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from google.protobuf.message import DecodeError

from emberfs.errors import RpcError
from emberfs.net.frames import Decoder, FrameError, Header, Kind, encode
from emberfs.net.rdma.calling import Caller
from emberfs.net.rdma.host import Host
from emberfs.net.rdma.registry import Registry
from emberfs.net.rdma.settings import RdmaError
from emberfs.net.rpc import Buffer, Reply, Sink
from emberfs.net.tokens import WRONG_TOKEN, token_is_sendable
from emberfs.proto.common_pb2 import Code, Failure, Hello
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.proto.rdma_pb2 import RdmaSignal
from emberfs.runtime import Runtime
from emberfs.runtime.buffers import allocate
from emberfs.runtime.tasks import Signal, Tasks, settle

MAX_CALLS = 4096
"""In flight on one connection."""
CONNECT_SECONDS = 5.0
_MAX_TIMEOUT_SECONDS = (1 << 32) // 1000

_Answer = asyncio.Future[tuple[bytes, memoryview]]
_Call = tuple[_Answer, Sink | None, float, int]
"""With its sink, its deadline, and the connection's count of receipts when it began."""


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, address: str, token: str) -> None:
        self.address = address
        self.failure: RpcError | None = None
        self.rdma: Caller | None = None
        self.changed = Signal()
        """Notified when the connection fails, and at each step of setting up RDMA."""
        self._token = token
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder(self)
        self._transport: asyncio.Transport | None = None
        self._calls: dict[int, _Call] = {}
        self._unsent: dict[int, list[Buffer]] = {}  # Until the server has accepted the token.
        self._unsent_signal: RdmaSignal | None = None
        self._last_call = 0
        self._receipts = 0
        # One timer serves all calls, since nearly every call ends long before its deadline.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    async def open(self, runtime: Runtime) -> None:
        if not token_is_sendable(self._token):
            self.fail(Code.UNAUTHENTICATED, f"{self.address} {WRONG_TOKEN}")
            return
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await runtime.network.connect(self.address, self)
        except OSError as error:
            known = error.errno and error.errno > 0
            cause = os.strerror(error.errno or 0) if known else str(error) or "no answer"
            self.fail(Code.UNAVAILABLE, f"cannot connect to {self.address}: {cause}")

    async def call(
        self,
        method: Method[Any, Any],
        message: bytes,
        payload: Sequence[Buffer],
        sink: Sink | None,
        timeout_seconds: float,
    ) -> tuple[bytes, memoryview]:
        if len(self._calls) >= MAX_CALLS:
            raise RpcError(Code.UNAVAILABLE, f"{MAX_CALLS} calls already wait for {self.address}")
        self._last_call = call = self._last_call + 1
        if not 0.001 <= timeout_seconds <= _MAX_TIMEOUT_SECONDS:
            timeout_seconds = min(max(timeout_seconds, 0.001), _MAX_TIMEOUT_SECONDS)
        timeout_ms = int(timeout_seconds * 1000)
        try:
            frame = encode(Kind.REQUEST, call, message, payload, method.number, timeout_ms)
        except ValueError as error:
            raise RpcError(Code.INVALID, str(error)) from None
        rdma = self.rdma if method.bulk else None
        if rdma:
            rdma.start()
            sink = None if isinstance(sink, list) else sink
            if self.failure:
                raise RpcError(self.failure.code, self.failure.message)
            if offer := rdma.begin(call, payload, sink):
                frame = encode(Kind.RDMA, call, offer.SerializeToString())
                frame += encode(Kind.REQUEST, call, message, (), method.number, timeout_ms)
        if (
            self._transport
            and self._decoder.trusted
            and not self._transport.is_closing()
            and not (rdma and rdma.holding)
        ):
            self._transport.writelines(frame)
        else:
            self._unsent[call] = frame
        answer: _Answer = self._loop.create_future()
        deadline = self._loop.time() + timeout_ms / 1000
        self._calls[call] = answer, sink, deadline, self._receipts
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        try:
            return await answer
        finally:
            del self._calls[call]
            self._unsent.pop(call, None)
            self._decoder.abandon(call)
            if rdma:
                rdma.end(call)

    def signal(self, signal: RdmaSignal) -> None:
        if not self._decoder.trusted:
            self._unsent_signal = signal
        elif self._transport and not self._transport.is_closing():
            self._transport.writelines(encode(Kind.RDMA, 0, signal.SerializeToString()))

    def _flush(self) -> None:
        if self._transport and not (self.rdma and self.rdma.holding):
            while self._unsent and not self._transport.is_closing():
                self._transport.writelines(self._unsent.pop(next(iter(self._unsent))))

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = when
        self._alarm = None if when == math.inf else self._loop.call_at(when, self._ring)

    def _ring(self) -> None:
        now, following = max(self._alarm_at, self._loop.time()), math.inf
        for answer, _, deadline, receipts in list(self._calls.values()):
            if deadline > now:
                following = min(following, deadline)
            elif not answer.done():
                self._expire(answer, receipts)
        self._set_alarm(math.inf if self.failure else following)

    def _expire(self, answer: _Answer, receipts_at_start: int) -> None:
        message = f"{self.address} did not answer in time"
        if self.rdma and self.rdma.holding and self._decoder.trusted:
            message = self.rdma.stalled()
        settle(answer, RpcError(Code.TIMED_OUT, message))
        if self._receipts == receipts_at_start:
            # After a partition TCP may back off for minutes; a new connection recovers at once.
            self.fail(Code.UNAVAILABLE, message)

    def fail(self, code: Code, message: str) -> None:
        if self.failure:
            return
        self.failure = RpcError(code, message)
        if self.rdma:
            self.rdma.close()
            self.changed.notify()
        self._set_alarm(math.inf)
        for answer, *_ in self._calls.values():
            settle(answer, RpcError(code, message))
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.failure:
            self._transport.abort()
            return
        hello = Hello(token=self._token).SerializeToString()
        self._transport.writelines(encode(Kind.HELLO, 0, hello))

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(Code.UNAVAILABLE, f"lost the connection to {self.address}")

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._decoder.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self._receipts += 1
        try:
            self._decoder.received(nbytes)
        except (FrameError, DecodeError) as error:
            self.fail(Code.UNAVAILABLE, f"{self.address}: {error}")

    def place_payload(self, header: Header) -> Sink:
        waiting = self._calls.get(header.call)
        if waiting and (sink := waiting[1]) and not waiting[0].done():
            size = sum(map(len, sink)) if isinstance(sink, list) else len(sink)
            if size == header.payload_bytes:
                return sink
        return allocate(header.payload_bytes)

    def frame_received(self, header: Header, message: bytes, payload: memoryview) -> None:
        waiting = self._calls.get(header.call)
        if self.rdma and header.kind in (Kind.REPLY, Kind.FAILURE):
            payload = self.rdma.answered(header.call) or payload
        if header.kind == Kind.REPLY:
            if waiting and not waiting[0].done():
                waiting[0].set_result((message, payload))
        elif header.kind == Kind.FAILURE:
            failure = Failure.FromString(message)
            if waiting:
                settle(waiting[0], RpcError(failure.code, failure.message))
            elif header.call == 0:
                self.fail(failure.code, f"{self.address} {failure.message}")
        elif header.kind == Kind.HELLO and self._transport:
            self._decoder.trusted = True
            if self._unsent_signal:
                self.signal(self._unsent_signal)
            self._flush()
        elif header.kind == Kind.RDMA and self.rdma and self._decoder.trusted:
            self.rdma.receive(header.call, RdmaSignal.FromString(message))
            if not header.call:
                self._flush()
                self.changed.notify()
        else:
            raise FrameError(f"a server cannot send a frame of kind {header.kind}")


class FrameChannels:
    def __init__(self, runtime: Runtime, token: str) -> None:
        """Raises SetupError if the transport's settings cannot be met."""
        self._host = Host(runtime)
        self._registry = Registry()
        self._runtime = runtime
        self._token = token
        self._connections: dict[tuple[str, bool], _Connection] = {}
        self._tasks = Tasks()
        self._closed = False

    async def call(
        self,
        address: str,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        timeout_seconds: float,
        payload: Sequence[Buffer] = (),
        sink: Sink | None = None,
    ) -> Reply[ReplyT]:
        # Payloads go out on a connection of their own, so that a read never queues behind them.
        lane = address, bool(payload)
        connection = self._connections.get(lane)
        if connection is None or connection.failure:
            connection = self._connect(lane)
        message, received = await connection.call(
            method, request.SerializeToString(), payload, sink, timeout_seconds
        )
        try:
            return Reply(method.reply.FromString(message), received)
        except DecodeError:
            raise RpcError(Code.UNAVAILABLE, f"{address} sent a malformed reply") from None

    def _connect(self, lane: tuple[str, bool]) -> _Connection:
        if self._closed:
            raise RpcError(Code.INVALID, "the client is closed")
        address = lane[0]
        connection = self._connections[lane] = _Connection(address, self._token)
        if self._host.worth_trying:
            connection.rdma = Caller(
                self._host, self._registry, address, connection.signal, connection.fail
            )
        self._tasks.spawn(connection.open(self._runtime))
        return connection

    def registered(self, buffer: memoryview) -> AbstractContextManager[None]:
        """Within the block, RDMA writes a reply's payload straight to a sink in `buffer`."""
        return self._registry.holding(buffer)

    async def why_not_rdma(self, address: str, timeout_seconds: float) -> str | None:
        """Sets up RDMA for reads from there, and returns None if that works."""
        try:
            self._host.device()
        except RdmaError as error:
            return str(error)
        connection = self._connections.get((address, False))
        if connection is None or connection.failure:
            connection = self._connect((address, False))
        if not (rdma := connection.rdma):
            return "the connection is older than this host's RDMA device; connect again"
        rdma.start()
        while not (rdma.ready or rdma.refusal or connection.failure):
            if not await connection.changed.wait(timeout_seconds):
                return rdma.stalled()
        return connection.failure.message if connection.failure else rdma.refusal

    async def close(self) -> None:
        self._closed = True
        for connection in self._connections.values():
            connection.fail(Code.INVALID, "the client is closed")
        await self._tasks.close()
