"""The server's end of a queue pair. It starts every transfer, and grants its peer nothing."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from emberfs.errors import RpcError
from emberfs.net.frames import MAX_PAYLOAD_BYTES, FrameError
from emberfs.net.rdma.binding import Opcode
from emberfs.net.rdma.gather import Gather
from emberfs.net.rdma.host import Host
from emberfs.net.rdma.limits import MAX_WINDOW_SLOTS, PROBE_BYTES, SLOT_BYTES
from emberfs.net.rdma.mover import MAX_BATCH, Mover, Piece
from emberfs.net.rdma.queue_pair import CHECK_FABRIC, QueuePair
from emberfs.net.rdma.settings import RdmaError
from emberfs.net.rdma.slots import Loan, Slots, piece_sizes
from emberfs.net.rpc import Buffer
from emberfs.proto.common_pb2 import Code, Failure
from emberfs.proto.rdma_pb2 import RdmaOffer, RdmaPieces, RdmaSignal, RdmaWindow
from emberfs.runtime import Runtime
from emberfs.runtime.buffers import allocate
from emberfs.runtime.tasks import Signal, Tasks

MAX_UNSENT_BYTES = 8 << 20
"""Of replies to one connection; beyond it no more are made."""

_ADDRESS_END = (1 << 64) - MAX_PAYLOAD_BYTES


class Gateway:
    """What the connections of one server share."""

    def __init__(self, runtime: Runtime) -> None:
        self.host = Host(runtime)
        self._mover: Mover | None = None

    def mover(self) -> Mover:
        """Raises RdmaError."""
        self._mover = self._mover or Mover(self.host.device())
        return self._mover

    def rehearse(self) -> str:
        """Sets up all that a first connection would, and names the port. Raises RdmaError."""
        try:
            mover = self.mover()
            mover.new_queue_pair().close()
            return str(mover.device.port)
        finally:
            self.close()

    def close(self) -> None:
        if self._mover:
            self._mover.close()
            self._mover = None


class Answerer:
    """For one connection, whose token has been accepted."""

    def __init__(
        self,
        gateway: Gateway,
        admit: Callable[[], Awaitable[None]],
        send: Callable[[int, RdmaSignal], None],
        drop: Callable[[str], None],
    ) -> None:
        """`admit` raises RpcError if the token is no longer in force."""
        self.ready = False
        self._gateway = gateway
        self._admit = admit
        self._send = send
        self._drop = drop
        self._pair: QueuePair | None = None
        self._setup = Tasks()
        self._asked = self._joined = False
        self._offer: RdmaOffer | None = None
        self._copies: deque[asyncio.Future[bool]] = deque()  # At most one for each slot.
        self._unsent_bytes = 0
        self._sent = Signal()

    def receive(self, signal: RdmaSignal) -> None:
        """Raises FrameError."""
        match step := signal.WhichOneof("step"):
            case "copied" if self._copies:
                self._copies.popleft().set_result(signal.copied)
            case "offer" if self.ready and not self._offer:
                offer = signal.offer
                if offer.payload_bytes > MAX_PAYLOAD_BYTES or offer.target_address > _ADDRESS_END:
                    raise FrameError("its RDMA offer is over the limits")
                self._offer = offer
            case "ask" if not self._asked:
                self._asked = True
                self._setup.spawn(self._accept())
            case "join" if self._pair and not self._joined:
                self._join(self._pair, signal.join)
            case "give_up" if not self._joined:
                self.close()
            case _:
                raise FrameError(f"it sent the RDMA signal {step} out of turn")

    def take_offer(self) -> RdmaOffer | None:
        """For the request that has just arrived."""
        offer, self._offer = self._offer, None
        return offer

    def close(self) -> None:
        self._setup.cancel()
        self._retire()

    def _retire(self) -> None:
        pair, self._pair = self._pair, None
        self.ready = self._asked = self._joined = False
        if pair:
            self._mover.retire(pair, "the connection was closed")
        while self._copies:
            self._copies.popleft().set_result(False)

    async def _accept(self) -> None:
        try:
            await self._admit()
            self._mover = self._gateway.mover()
            self._pair = self._mover.new_queue_pair()
        except RdmaError as error:
            self._give_up(str(error), Code.INVALID)
        except RpcError as error:
            self._give_up(error.message, error.code)
        else:
            self._send(0, RdmaSignal(accept=self._pair.endpoint))

    def _join(self, pair: QueuePair, window: RdmaWindow) -> None:
        if not 0 < window.slots <= MAX_WINDOW_SLOTS or window.address > _ADDRESS_END:
            raise FrameError("its RDMA window is over the limits")
        self._joined, self._window, self._slots = True, window, Slots(window.slots)
        # Half, so that one call's bytes can travel while another's are copied.
        batch_slots = min(MAX_BATCH, max(window.slots // 2, 1), self._mover.slots.count)
        self._batch_bytes = batch_slots * SLOT_BYTES
        try:
            pair.connect(window.endpoint)
        except RdmaError as error:
            self._give_up(str(error), Code.UNAVAILABLE)
        else:
            self._setup.spawn(self._probe(pair))

    async def _probe(self, pair: QueuePair) -> None:
        """Copies the window's first bytes to just after them. Connecting alone sends nothing."""
        with await self._mover.slots.take(1) as staging:
            for opcode, offset in (Opcode.READ, 0), (Opcode.WRITE, PROBE_BYTES):
                piece = Piece(staging.numbers[0], self._window.address + offset, PROBE_BYTES)
                completion = self._mover.post(pair, opcode, self._window.key, [piece])
                if cause := await asyncio.shield(staging.keep_until(completion)):
                    self._give_up(f"a probe failed, as {cause}; {CHECK_FABRIC}", Code.UNAVAILABLE)
                    return
        self.ready = True
        self._send(0, RdmaSignal(ready=True))

    def _give_up(self, cause: str, code: Code) -> None:
        self._retire()
        self._send(0, RdmaSignal(give_up=Failure(code=code, message=cause)))

    async def wait_for_room(self) -> None:
        while self._unsent_bytes > MAX_UNSENT_BYTES:
            await self._sent.wait()

    async def pull(self, call: int, total_bytes: int) -> memoryview:
        """A request's payload. Raises RpcError."""
        payload = allocate(total_bytes)
        for start in range(0, total_bytes, self._batch_bytes):
            sizes = piece_sizes(min(self._batch_bytes, total_bytes - start))
            with await self._slots.take(len(sizes)) as window:
                want = RdmaPieces(slots=window.numbers, size_bytes=sum(sizes))
                if not await asyncio.shield(self._tell(call, RdmaSignal(want=want), window)):
                    raise RpcError(Code.UNAVAILABLE, "the call has ended")
                with await self._mover.slots.take(len(sizes)) as staging:
                    await self._move(Opcode.READ, staging, window, sizes)
                    for index, (slot, size) in enumerate(zip(staging.numbers, sizes, strict=True)):
                        at = start + index * SLOT_BYTES
                        payload[at : at + size] = self._mover.staging.slot(slot, size)
        return payload

    async def push(self, call: int, offer: RdmaOffer, data: Sequence[Buffer]) -> Sequence[Buffer]:
        """Delivers a reply's payload, or returns it for the frame. Raises RpcError."""
        source = Gather(data)
        total_bytes = source.left_bytes
        direct = total_bytes == offer.target_bytes
        if not total_bytes or (total_bytes <= offer.inline_bytes and not direct):
            return data
        self._unsent_bytes += total_bytes
        try:
            for start in range(0, total_bytes, self._batch_bytes):
                sizes = piece_sizes(min(self._batch_bytes, source.left_bytes))
                target = (offer.target_key, offer.target_address + start) if direct else None
                # Taken for a target too, since they bound what is in the send queue.
                with await self._slots.take(len(sizes)) as window:
                    with await self._mover.slots.take(len(sizes)) as staging:
                        for slot, size in zip(staging.numbers, sizes, strict=True):
                            source.fill(self._mover.staging.slot(slot, size))
                        await self._move(Opcode.WRITE, staging, window, sizes, target)
                    if not direct:
                        filled = RdmaPieces(
                            slots=window.numbers, size_bytes=sum(sizes), total_bytes=total_bytes
                        )
                        self._tell(call, RdmaSignal(filled=filled), window)
        finally:
            self._unsent_bytes -= total_bytes
            self._sent.notify()
        if direct:
            self._send(call, RdmaSignal(landed=True))
        return ()

    def _tell(self, call: int, signal: RdmaSignal, window: Loan) -> asyncio.Future[bool]:
        self._connected()
        self._copies.append(asyncio.get_running_loop().create_future())
        self._send(call, signal)
        return window.keep_until(self._copies[-1])

    async def _move(
        self,
        opcode: Opcode,
        staging: Loan,
        window: Loan,
        sizes: list[int],
        target: tuple[int, int] | None = None,
    ) -> None:
        key, base = target or (self._window.key, self._window.address)
        places = range(len(sizes)) if target else window.numbers
        pieces = [
            Piece(slot, base + place * SLOT_BYTES, size)
            for slot, place, size in zip(staging.numbers, places, sizes, strict=True)
        ]
        completion = self._mover.post(self._connected(), opcode, key, pieces)
        completion.add_done_callback(self._check)  # Also if this request is cancelled meanwhile.
        staging.keep_until(completion)
        if await asyncio.shield(window.keep_until(completion)):
            # Now, since a post that failed at once has not run its callback yet. A reply would
            # tell the caller that its buffer is safe, with packets still on their way to it.
            self._check(completion)
            raise RpcError(Code.UNAVAILABLE, "an RDMA transfer failed")
        self._mover.device.moved_bytes += sum(sizes)

    def _check(self, completion: asyncio.Future[str | None]) -> None:
        if cause := completion.result():
            self.close()
            self._drop(f"an RDMA transfer failed, as {cause}")

    def _connected(self) -> QueuePair:
        if not self._pair:
            raise RpcError(Code.UNAVAILABLE, "the RDMA connection has ended")
        return self._pair
