"""The answering end of frame connections."""

import asyncio
import logging
import mmap
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from google.protobuf.message import DecodeError

from emberfs.errors import RpcError
from emberfs.net.file_parts import DirectSender, in_memory
from emberfs.net.frames import STAGING_BYTES, Decoder, FrameError, Header, Kind, encode
from emberfs.net.rdma.answering import Answerer, Gateway
from emberfs.net.rpc import NO_PAYLOAD, Buffer, FilePart, Handlers, Part
from emberfs.net.tokens import User, identify
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Failure, Hello
from emberfs.proto.rdma_pb2 import RdmaOffer, RdmaSignal
from emberfs.runtime import Listener, Runtime, eager
from emberfs.runtime.buffers import allocate
from emberfs.runtime.polling import SMALL_BYTES
from emberfs.runtime.tasks import Signal, Tasks, settle

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16384
MAX_REQUESTS = 1024
"""Running for one connection; beyond it the server stops reading from that connection.

With RDMA it refuses further ones instead, since those that run need to hear from their caller.
"""
MAX_HELD_BYTES = 64 << 20
"""Of clients' large payloads, over all connections; further senders wait their turn."""
HELLO_SECONDS = 10.0
PAYLOAD_SECONDS = 30.0


class _Intake:
    """Admits large payloads in order of arrival, within MAX_HELD_BYTES."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._waiting: dict[Callable[[], None], int] = {}

    def request(self, size: int, admit: Callable[[], None]) -> None:
        self._waiting[admit] = size
        self.release(0)

    def withdraw(self, admit: Callable[[], None]) -> None:
        self._waiting.pop(admit, None)

    def release(self, size: int) -> None:
        self._held_bytes -= size
        while self._waiting:
            admit, wanted = next(iter(self._waiting.items()))
            if self._held_bytes and self._held_bytes + wanted > MAX_HELD_BYTES:
                return
            del self._waiting[admit]
            self._held_bytes += wanted
            admit()

    @contextmanager
    def turn(self, size: int) -> Iterator[asyncio.Future[None]]:
        """Once the future is done, `size` is held until the block ends."""
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def admit() -> None:
            settle(admitted, None)

        self.request(size, admit)
        try:
            yield admitted
        finally:
            self.release(size if self._waiting.pop(admit, None) is None else 0)


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, server: "FrameServer") -> None:
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder(self)
        self._user: User | None = None
        self._requests = Tasks()
        self._running = 0
        self._reading = True
        self._congested = False
        self._drained = Signal()
        self._wanted_bytes = 0  # Of the payload that is arriving, until it is admitted.
        self._admitted_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._rdma: Answerer | None = None
        self._direct: DirectSender | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=1 << 20)
        self._server.connections[self] = None
        if len(self._server.connections) > MAX_CONNECTIONS:
            self.drop(f"there are over {MAX_CONNECTIONS} connections")
        self._timer = self._loop.call_later(HELLO_SECONDS, self.drop, "it sent no hello")

    def connection_lost(self, exc: Exception | None) -> None:
        del self._server.connections[self]
        self._stop_timer()
        self._server.intake.withdraw(self._admit)
        self._server.intake.release(self._admitted_bytes)
        self._requests.cancel()
        if self._direct:
            self._direct.stop()
        if self._rdma:
            self._rdma.close()

    def drop(self, reason: str | None) -> None:
        if reason and not self._transport.is_closing():
            peer = self._transport.get_extra_info("peername")
            log.warning("closing the connection from %s: %s", peer, reason)
        self._transport.abort()
        if self._rdma:
            self._rdma.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._decoder.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._decoder.received(nbytes)
        except (FrameError, DecodeError) as error:
            self.drop(str(error))

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._drained.notify()

    def _must_wait_turn(self, method: int, payload_bytes: int) -> bool:
        # Forwarding is exempt: it has one update in flight per chain, and holding it back behind
        # the writes that wait for it would deadlock. A user cannot forward.
        exempt = method == methods.FORWARD.number and not self._user
        return payload_bytes > STAGING_BYTES and not exempt

    def place_payload(self, header: Header) -> memoryview:
        if self._must_wait_turn(header.method, header.payload_bytes):
            self._wanted_bytes = header.payload_bytes
            self._server.intake.request(header.payload_bytes, self._admit)
            self._throttle()
            if self._wanted_bytes:
                # Untouched pages cost nothing while it waits, whereas a pooled buffer is resident.
                return memoryview(mmap.mmap(-1, header.payload_bytes, mmap.MAP_PRIVATE))
        return allocate(header.payload_bytes)

    def _admit(self) -> None:
        self._admitted_bytes, self._wanted_bytes = self._wanted_bytes, 0
        self._timer = self._loop.call_later(PAYLOAD_SECONDS, self.drop, "it stopped in mid-frame")
        self._throttle()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _throttle(self) -> None:
        has_room = self._running < MAX_REQUESTS or bool(self._rdma and self._rdma.ready)
        wanted = has_room and not self._wanted_bytes
        if wanted != self._reading and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def frame_received(self, header: Header, message: bytes, payload: memoryview) -> None:
        if self._transport.is_closing():
            return
        if not self._decoder.trusted:
            self._greet(header, message)
            return
        if header.kind != Kind.REQUEST:
            if header.kind != Kind.RDMA or payload:
                raise FrameError(f"a client cannot send a frame of kind {header.kind}")
            self._rdma = self._rdma or Answerer(
                self._server.gateway, self._check_token, self._signal, self.drop
            )
            self._rdma.receive(RdmaSignal.FromString(message))
            return
        if self._timer:
            self._stop_timer()
        held_bytes, self._admitted_bytes = self._admitted_bytes, 0
        offer = None
        if self._rdma and self._rdma.ready:
            offer = self._rdma.take_offer()
            if self._running >= MAX_REQUESTS:
                self._server.intake.release(held_bytes)
                self._refuse(header.call, Code.UNAVAILABLE, f"{MAX_REQUESTS} requests are running")
                return
        work: Coroutine[Any, Any, None] = self._answer(header, message, payload, offer)
        # Admitting a user may take a call to the manager, and that needs a task.
        if header.method in self._server.handlers.eager and not (self._user or self._rdma):
            if (rest := eager.begin(work)) is None:
                if held_bytes:
                    self._server.intake.release(held_bytes)
                return
            work = rest
        request = self._requests.spawn(work)
        # A little later than the caller's own timer, which tells it all that it needs to know.
        deadline = self._loop.call_later(header.timeout_ms / 1000 + 0.05, request.cancel)

        def finished(_: object) -> None:
            deadline.cancel()
            self._running -= 1
            if held_bytes:
                self._server.intake.release(held_bytes)
            if not self._reading:
                self._throttle()

        request.add_done_callback(finished)
        self._running += 1
        if self._running >= MAX_REQUESTS:
            self._throttle()

    def _greet(self, header: Header, message: bytes) -> None:
        if header.kind != Kind.HELLO:
            raise FrameError("its first frame was not a hello")
        self._stop_timer()
        try:
            self._user = identify(self._server.token, Hello.FromString(message).token)
        except RpcError as error:
            self._refuse(0, error.code, error.message)
            self._transport.close()
        else:
            self._decoder.trusted = True
            self._send(Kind.HELLO, 0, b"")

    async def _check_token(self) -> None:
        if self._user:
            await self._server.handlers.admit(self._user)

    async def _answer(
        self, header: Header, message: bytes, payload: memoryview, offer: RdmaOffer | None
    ) -> None:
        # A peer that does not read gets no more replies made for it.
        while self._congested or (self._direct and self._direct.backlog):
            await self._drained.wait()
        try:
            if offer is not None and self._rdma:
                moved_bytes = await self._answer_by_rdma(self._rdma, header, message, offer)
            else:
                reply, data = await self._server.handlers.dispatch(
                    self._user, header.method, message, payload
                )
                self._send(Kind.REPLY, header.call, reply, data)
                moved_bytes = len(payload) + len(reply) + sum(map(len, data))
            if moved_bytes <= SMALL_BYTES:
                self._server.on_small_call()
        except RpcError as error:
            self._refuse(header.call, error.code, error.message)
        except ValueError as error:
            self._refuse(header.call, Code.INVALID, str(error))
        except DecodeError:
            self.drop("it sent a malformed message")

    async def _answer_by_rdma(
        self, rdma: Answerer, header: Header, message: bytes, offer: RdmaOffer
    ) -> int:
        """Returns the bytes moved, both ways."""
        with ExitStack() as held:
            payload = NO_PAYLOAD
            if offer.payload_bytes:
                if self._must_wait_turn(header.method, offer.payload_bytes):
                    await held.enter_context(self._server.intake.turn(offer.payload_bytes))
                timer = self._loop.call_later(PAYLOAD_SECONDS, self.drop, "its payload stalled")
                try:
                    payload = await rdma.pull(header.call, offer.payload_bytes)
                finally:
                    timer.cancel()
            await rdma.wait_for_room()
            handlers = self._server.handlers
            reply, data = await handlers.dispatch(self._user, header.method, message, payload)
            inline = await rdma.push(header.call, offer, list(map(in_memory, data)))
        self._send(Kind.REPLY, header.call, reply, inline)
        return len(payload) + len(reply) + sum(map(len, data))

    def _signal(self, call: int, signal: RdmaSignal) -> None:
        self._send(Kind.RDMA, call, signal.SerializeToString())

    def _refuse(self, call: int, code: Code, text: str) -> None:
        self._send(Kind.FAILURE, call, Failure(code=code, message=text).SerializeToString())

    def _send(self, kind: int, call: int, message: bytes, payload: Sequence[Part] = ()) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        frame = encode(kind, call, message, payload)
        if not ((self._direct and self._direct.backlog) or FilePart in map(type, payload)):
            transport.writelines(cast("list[Buffer]", frame))
        elif self._server.encrypted:
            transport.writelines(list(map(in_memory, frame)))
        else:
            self._direct = self._direct or DirectSender(transport, self._drained.notify)
            self._direct.send(frame)


class FrameServer:
    def __init__(self, runtime: Runtime, token: str, handlers: Handlers) -> None:
        self.token = token
        self.handlers = handlers
        self.address = ""
        self.encrypted = runtime.network.encrypted
        self.connections: dict[_Connection, None] = {}
        self.intake = _Intake()
        self.gateway = Gateway(runtime)
        self.on_small_call: Callable[[], None] = lambda: None
        self._runtime = runtime
        self._listener: Listener | None = None

    def accept(self) -> asyncio.BufferedProtocol:
        return _Connection(self)

    async def listen(self, address: str) -> None:
        self._listener = await self._runtime.network.listen(address, self.accept)
        self.address = self._listener.address

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for connection in list(self.connections):
            connection.drop(None)
        self.gateway.close()
        await asyncio.sleep(0)
